"""From the datasets that `TimeSeriesTrainer` accepts to batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import default_data_collator

from hf_ts.data.series import SeriesSet
from hf_ts.data.windows import Batch, Windows
from hf_ts.errors import InputError

_WINDOW_COLUMNS = [
    f"{side}_{name}" for side in ("past", "future") for name in ("values", "observed_mask", "covariates")
]


@runtime_checkable
class BatchSource(Protocol):
    """A dataset that draws a whole random batch in one call, as `Windows` does."""

    def __len__(self) -> int: ...
    def to(self, device: torch.device) -> Self: ...
    def sample(self, generator: np.random.Generator, size: int) -> Batch: ...


@dataclass
class RandomBatches:
    """A data loader whose batches depend only on `seed` and their index, so that a resumed run gets the same ones."""

    dataset: BatchSource
    batch_size: int
    seed: tuple[int, int]
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Batch]:
        for index in self.indices:
            yield self.dataset.sample(np.random.default_rng([*self.seed, index]), self.batch_size)


def collate_windows(examples: Sequence[Mapping[str, Any]]) -> Batch:
    """Stack windows of shape `(time,)` or `(time, channels)` in float64, where None is a missing value.

    Pasts of unequal length are padded on the left and futures on the right. Other keys, such as `label`, go to
    `default_data_collator`.
    """
    if not isinstance(examples[0], Mapping) or "past_values" not in examples[0]:
        raise InputError("Each example must be a mapping with the key `past_values`, unless `data_collator` is given.")
    batch = default_data_collator([{key: each[key] for key in each if key not in _WINDOW_COLUMNS} for each in examples])
    for key in _WINDOW_COLUMNS:
        if examples[0].get(key) is not None:
            is_mask, side = key.endswith("mask"), "left" if key.startswith("past") else "right"
            windows = [_convert_window(example[key]) for example in examples]
            padded = pad_sequence(windows, True, 0.0 if is_mask else torch.nan, side)
            batch[key] = padded > 0 if is_mask else padded
    return batch


def _convert_window(values: Any) -> Tensor:
    tensor = values.double() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float64))
    return tensor[:, None] if tensor.ndim == 1 else tensor


def read_whole_series(dataset: Any) -> SeriesSet | None:
    """Return the series in a `SeriesSet` or a `datasets.Dataset` of whole series, or None for any other dataset.

    The series are in the column `target`, or else the only list column, as `(time,)` or `(channels, time)`.
    """
    if isinstance(dataset, SeriesSet):
        return dataset
    if not isinstance(dataset, datasets.Dataset) or not len(dataset) or "past_values" in dataset[0]:
        return None
    table = dataset.with_format("arrow")[:]
    names = [field.name for field in table.schema if _is_numeric_list(field.type)]
    if "target" not in names and len(names) != 1:
        raise InputError(
            f"The dataset has the columns {', '.join(dataset.column_names)}, but it needs windows in `past_values` or "
            "a list of numbers for each series in `target`. Pass a table with one row for each time to a task class."
        )
    rows = table["target" if "target" in names else names[0]].to_numpy()
    return SeriesSet.from_arrays([np.stack(row, 1) if row.dtype == object else row for row in rows if row is not None])


def _is_numeric_list(arrow_type: Any) -> bool:
    depth = 0
    while hasattr(arrow_type, "value_type"):
        arrow_type, depth = arrow_type.value_type, depth + 1
    return depth in (1, 2) and str(arrow_type).startswith(("int", "uint", "float", "double", "halffloat"))


def build_forecast_windows(
    series: SeriesSet, context_length: int, prediction_length: int, is_training: bool, history_length: int = 0
) -> Windows:
    """Return every window of each series for training, or else the one whose future is the series' last steps.

    A window has `context_length` past steps, or up to `history_length` if a series is that long.
    """
    last = (series.lengths - prediction_length).clip(min=1)
    # A series too short for two full windows also trains on padded ones.
    first = np.minimum(context_length, last // 2 + 1) if is_training else last
    if not is_training and (series.lengths <= prediction_length).any():
        raise InputError(
            f"Series {(series.lengths <= prediction_length).argmax()} has at most {prediction_length} steps, but "
            "evaluation forecasts that many from the steps before them."
        )
    past_length = max(context_length, min(history_length, int(last.max())))
    return Windows(series, past_length, prediction_length, first, np.minimum(last + 1, series.lengths))


def build_pretraining_windows(series: SeriesSet, context_length: int, split_channels: bool = True) -> Windows:
    """Return every full window of each series, or the whole series, padded, if it is shorter."""
    first = np.minimum(series.lengths, context_length).clip(min=1)
    return Windows(series, context_length, 0, first, series.lengths + 1, split_channels=split_channels)
