"""The base of the classes that `transformers.pipeline` returns for the time series tasks."""

from os import PathLike
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from huggingface_hub import CommitInfo
from transformers import Pipeline

from hf_ts.errors import InputError
from hf_ts.models.model_card import get_task_name
from hf_ts.models.modeling_utils import TimeSeriesModel
from hf_ts.tasks.base import Task
from hf_ts.tasks.devices import resolve_device

_ID_COLUMN, _STEP_COLUMN = "input_series", "step"


class TimeSeriesPipeline(Pipeline):
    """Runs a task class's `predict_df`, whose keywords the constructor and each call accept.

    Attributes:
        predictor: The instance of `task_class` that wraps the model.
    """

    task_name: ClassVar[str]
    task_class: ClassVar[type[Task]]
    # Keywords of `predict_df` that take a second table, for which an array input needs an array.
    array_keywords: ClassVar[tuple[str, ...]] = ()

    _load_processor = _load_image_processor = _load_video_processor = False
    _load_feature_extractor = _load_tokenizer = False

    def __init__(self, model: Any, device: Any = None, **kwargs: Any) -> None:
        unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not isinstance(unwrapped, TimeSeriesModel) or get_task_name(unwrapped) != self.task_name:
            raise InputError(
                f"A {type(unwrapped).__name__} is not a model of hf_ts for {self.task_name!r}. "
                f"Train one with `{self.task_class.__name__}.fit`."
            )
        if device is not None or not getattr(model, "hf_device_map", None):
            # The default of transformers may be Apple's MPS, which has no float64.
            device = resolve_device(device)
        super().__init__(model, device=device, **kwargs)
        self.predictor: Any = self.task_class.from_model(model, device)

    def __call__(self, inputs: Any, **options: Any) -> pd.DataFrame | list[pd.DataFrame]:
        """Return the result table of one input, or a list with one for each of several inputs.

        Args:
            inputs: One input is a table, in any form that `predict_df` reads, or one series: a list of numbers, or
                an array or tensor of shape `(time,)` or `(time, channels)`. Several inputs are a list of those, or
                an array of shape `(batch, time, channels)`. Arrays run as one batch, and their steps count from 0.
            options: Keywords of `predict_df`.
        """
        # The base class would iterate over a `Dataset` by row, and batch tables instead of windows.
        options = self._forward_params | options
        if _is_series(inputs):
            options |= {name: [options[name]] for name in self.array_keywords if options.get(name) is not None}
            return self._predict_arrays([inputs], options)[0]
        if not (isinstance(inputs, list | tuple) or _is_array(inputs)):
            return self.run_single(inputs, {}, options, {})
        if len(inputs) and all(map(_is_series, inputs)):
            return self._predict_arrays(inputs, options)
        return [self(item, **options) for item in inputs]

    def save_pretrained(self, save_directory: str | PathLike, **options: Any) -> None:
        """Save the checkpoint and its card, with the keywords of `Task.save_pretrained`."""
        self.predictor.save_pretrained(save_directory, **options)

    def push_to_hub(self, repo_id: str, **options: Any) -> CommitInfo | None:
        """Upload the checkpoint and its card, with the keywords of `Task.push_to_hub`."""
        return self.predictor.push_to_hub(repo_id, **options)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        return {}, options, {}

    def preprocess(self, table: Any) -> Any:
        return table

    def _forward(self, table: Any, **options: Any) -> pd.DataFrame:
        return self.predictor.predict_df(table, **options)

    def postprocess(self, result: pd.DataFrame) -> pd.DataFrame:
        return result

    def _predict_arrays(self, arrays: Any, options: dict[str, Any]) -> list[pd.DataFrame]:
        target_names = (self.model.config.trained_on or {}).get("target_names") or None
        table = _build_table(arrays, target_names)
        target_names = list(table.columns.drop([_ID_COLUMN, _STEP_COLUMN]))
        for name in self.array_keywords:
            if options.get(name) is not None:
                options = options | {name: _build_preceding_table(name, options[name], target_names, len(arrays))}
        columns = {"id_column": _ID_COLUMN, "timestamp_column": _STEP_COLUMN, "target": target_names}
        result = self.run_single(table, {}, options | columns, {})
        results = dict(iter(result.drop(columns=_ID_COLUMN).groupby(result[_ID_COLUMN])))
        ids = _build_ids(len(arrays))
        if missing := [series_id for series_id in ids if series_id not in results]:
            raise InputError(f"The series {missing[0]!r} has no observed values.")
        return [results[series_id].reset_index(drop=True) for series_id in ids]


def _build_ids(series_count: int) -> list[str]:
    """Return an id for each array. A bare index could equal the id of a series that a detector was trained on."""
    return [f"inputs[{index}]" for index in range(series_count)]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def _is_series(value: Any) -> bool:
    """Return whether `value` is one series without dates."""
    if isinstance(value, pd.Series):
        return not isinstance(value.index, pd.DatetimeIndex | pd.PeriodIndex)
    if isinstance(value, list | tuple):
        return bool(value) and all(item is None or pd.api.types.is_number(item) for item in value)
    return _is_array(value) and value.ndim <= 2


def _convert_to_array(series: Any) -> np.ndarray:
    """Return `(time, channels)` float64 values, with NaN for None."""
    if isinstance(series, torch.Tensor):
        series = series.detach().cpu().double()
    try:
        values = np.asarray(np.ma.filled(np.ma.asarray(series, dtype=np.float64), np.nan))
    except (TypeError, ValueError) as error:
        raise InputError(f"A series must hold only numbers: {error}.") from error
    if not (values.ndim and values.size):
        raise InputError(f"A series has the shape {values.shape}, but it must have at least one time step.")
    return values.reshape(len(values), -1)


def _build_table(arrays: Any, target_names: list[str] | None) -> pd.DataFrame:
    """Return the long table of `arrays`. Without `target_names`, the first array determines the channel count."""
    arrays = [_convert_to_array(series) for series in arrays]
    if target_names is None:
        step_count, channel_count = arrays[0].shape
        # More channels than steps is most likely `(batch, time)`, which the check below then refuses.
        is_multivariate = 1 < channel_count <= step_count
        target_names = [f"channel_{index}" for index in range(channel_count)] if is_multivariate else ["target"]
    for array in arrays:
        if array.shape[1] != len(target_names):
            raise InputError(
                f"A series has the shape {array.shape}, but the model expects (time, {len(target_names)}). "
                "Pass several series as a list, or as an array of shape (batch, time, channels)."
            )
    lengths = [len(array) for array in arrays]
    table = pd.DataFrame(np.concatenate(arrays), columns=target_names)
    table[_ID_COLUMN] = pd.Index(_build_ids(len(arrays))).repeat(lengths)
    table[_STEP_COLUMN] = np.concatenate([np.arange(length) for length in lengths])
    return table


def _build_preceding_table(name: str, arrays: Any, target_names: list[str], series_count: int) -> pd.DataFrame:
    """Return the long table of arrays that each end at step -1, just before the input at the same index."""
    if not (isinstance(arrays, list | tuple) or _is_array(arrays)) or len(arrays) != series_count:
        raise InputError(f"`{name}` must hold one array for each of the {series_count} input series.")
    table = _build_table(arrays, target_names)
    table[_STEP_COLUMN] -= table.groupby(_ID_COLUMN)[_STEP_COLUMN].transform("size")
    return table
