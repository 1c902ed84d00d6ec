"""Forecasts from given origins of a `SeriesSet`, in batches that fit in memory."""

from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
from torch import Tensor

from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import find_first_negatives
from hf_ts.data.table import SeriesTable
from hf_ts.data.windows import Batch, Windows
from hf_ts.errors import InputError, format_option
from hf_ts.layers.history import LongHistory
from hf_ts.models.configuration_forecast import DEFAULT_QUANTILE_LEVELS
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.rollout import roll_out
from hf_ts.validation import check_range, check_reserved_columns

MAX_MAGNITUDE = 1e150  # Sums of squares of larger values overflow float64.
# On a CPU, batches that exceed the cache are no faster.
_MAX_ACTIVATIONS = {"cpu": 20_000_000, "cuda": 500_000_000}
_BYTES_PER_ACTIVATION = 64  # Several float64 copies, with a margin.


class Prediction(NamedTuple):
    """Arrays of shape `(windows, horizon, channels)`, with a last dimension for `quantiles` and `stages`.

    They are NaN for a channel with no observed value before the origin. The `base` model has no `ridge`.
    """

    point: np.ndarray
    quantiles: np.ndarray
    ridge: np.ndarray | None
    stages: np.ndarray | None


def validate_quantile_levels(levels: Sequence[float]) -> list[float]:
    """Return `levels` sorted and without duplicates, or raise `InputError` unless all are between 0 and 1."""
    if np.ndim(levels) != 1 or len(levels) == 0 or not all(isinstance(q, Real) and 0 < q < 1 for q in levels):
        raise InputError(f"{format_option('quantile_levels')} is {levels}, but it must list numbers between 0 and 1.")
    return sorted({float(level) for level in levels})


def resolve_quantile_levels(levels: Sequence[float] | None, config: Any) -> list[float]:
    """Return the validated `levels`, or else those of a model's `config`."""
    default_levels = getattr(config, "quantile_levels", DEFAULT_QUANTILE_LEVELS)
    return validate_quantile_levels(default_levels if levels is None else levels)


def check_magnitude(series: SeriesSet) -> None:
    """Raise `InputError` if the absolute value of a target or covariate exceeds `MAX_MAGNITUDE`."""
    for values in (series.values, series.covariates):
        if values is not None and ((values > MAX_MAGNITUDE).any() or (values < -MAX_MAGNITUDE).any()):
            magnitude = np.nanmax(np.abs(values))
            raise InputError(f"The data has a value of magnitude {magnitude:.3g}, but the limit is 1e150. Rescale it.")


def compute_inference_batch_size(
    model: ForecastModel, series: SeriesSet, members: Collection[str] | None = None
) -> int:
    """Return the number of windows in a batch that fits in memory. `members` defaults to those with weight."""
    config, num_channels = model.config, series.num_channels
    members = model.stacking.list_active_members() if members is None else members
    cost = model.network.cost * ("network" in members) + 16 * (config.context_length + config.prediction_length)
    if any(name in model.members for name in members):
        length = compute_window_length(model, series)
        cost += (60 + 10 * len(config.covariates or ())) * length + 1000 * config.prediction_length + 10_000
    device = model.device
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    activations = min(_MAX_ACTIVATIONS.get(device.type, _MAX_ACTIVATIONS["cpu"]), free_bytes // _BYTES_PER_ACTIVATION)
    return max(1, activations // (cost * (num_channels if model.network.mixes_channels else 1)))


def compute_window_length(model: ForecastModel, series: SeriesSet) -> int:
    """Return the number of past steps to cut for all of `model`'s members, without padding that none of them needs."""
    return max(model.config.context_length, min(model.get_history_length(model.members), int(series.lengths.max())))


def cut_batch(model: ForecastModel, windows: Windows, window_indices: np.ndarray, horizon: int) -> Batch:
    """Return a batch, with `future_times` of `horizon` steps if the model reads them and there are dates."""
    batch = windows.gather_batch(window_indices)
    if model.config.use_lag_regression and model.config.calendar_features:
        series_indices, origins, _ = windows.locate(window_indices)
        days = windows.series.get_wall_clock_days(series_indices[:, None], origins[:, None] + np.arange(horizon))
        if days is not None:
            batch["future_times"] = torch.as_tensor(days, device=batch["past_values"].device)
    return batch


def read_long_history(model: ForecastModel, batch: Batch) -> LongHistory:
    """Apply `preprocess_long_history` to the result of `cut_batch`."""
    optional = (batch.get(name) for name in ("past_covariates", "future_covariates", "future_times"))
    return model.preprocess_long_history(batch["past_values"], *optional)


def find_non_negative_windows(first_negatives: np.ndarray, windows: Windows, window_indices: np.ndarray) -> np.ndarray:
    """Return a `(windows, channels)` mask of those with no negative value before the origin."""
    series_indices, origins, channels = windows.locate(window_indices)
    return first_negatives[series_indices[:, None], channels] >= origins[:, None]


def predict_windows(
    model: ForecastModel,
    series: SeriesSet,
    series_indices: np.ndarray,
    origins: np.ndarray,
    horizon: int,
    quantile_levels: Sequence[float],
    future_covariates: np.ndarray | None = None,
    batch_size: int | None = None,
) -> Prediction:
    """Forecast series `series_indices[i]` from row `origins[i]`, reading only known covariates from that row on.

    Args:
        future_covariates: `(windows, horizon, covariates)`. Defaults to those in `series`.
        batch_size: Defaults to `compute_inference_batch_size`.
    """
    if batch_size is not None:
        check_range("batch_size", batch_size, 1)
    check_magnitude(series)
    config, device = model.config, model.device
    windows = Windows(
        series,
        compute_window_length(model, series),
        horizon if config.covariates else 0,
        origins,
        origins + 1,
        series_index=series_indices,
        split_channels=not model.network.mixes_channels,
    ).to(device)
    windows_per_origin = len(windows) // len(origins)
    first_negatives = find_first_negatives(series)
    batch_size = batch_size or (compute_inference_batch_size(model, series) if len(windows) > 1 else 1)
    outputs: dict[str, list[np.ndarray]] = {}
    for start in range(0, len(windows), batch_size):
        window_indices = np.arange(start, min(start + batch_size, len(windows)))
        batch = cut_batch(model, windows, window_indices, horizon)
        known_covariates = None
        if config.covariates:
            covariates = batch["future_covariates"]
            if future_covariates is not None:
                covariates = torch.as_tensor(future_covariates[window_indices // windows_per_origin], device=device)
            is_past = torch.tensor([covariate["role"] == "past" for covariate in config.covariates], device=device)
            known_covariates = covariates.masked_fill(is_past, torch.nan)
        past_values, past_covariates = batch["past_values"], batch.get("past_covariates")
        is_empty = _fill_empty_contexts(past_values, windows, window_indices, config.season_length)
        non_negative = torch.as_tensor(
            find_non_negative_windows(first_negatives, windows, window_indices), device=device
        )
        optional = past_covariates, known_covariates, batch.get("future_times")
        output = roll_out(model, horizon, past_values, non_negative, quantile_levels, *optional)
        for name, tensor in output.items():
            values = tensor.transpose(1, 2).cpu().numpy()
            values[is_empty] = np.nan
            outputs.setdefault(name, []).append(values)

    def concatenate_batches(name: str) -> np.ndarray:
        values = np.concatenate(outputs[name])
        return values.reshape(len(origins), series.num_channels, *values.shape[2:]).swapaxes(1, 2)

    point, quantiles, ridge = map(concatenate_batches, ("prediction_outputs", "quantile_outputs", "ridge_outputs"))
    stages = concatenate_batches("stage_outputs") if "stage_outputs" in outputs else None
    return Prediction(point, quantiles, ridge, stages)


def _fill_empty_contexts(
    past_values: Tensor, windows: Windows, window_indices: np.ndarray, season_length: int
) -> np.ndarray:
    """Fill each all-NaN context with its channel's last observed values, shifted by whole seasons.

    Returns:
        A `(batch, channels)` mask of the contexts whose channel has no observed value before the origin.
    """
    is_empty = past_values.isnan().all(1).cpu().numpy()
    series_indices, origins, channels = windows.locate(window_indices)
    series, context = windows.series, past_values.shape[1]
    season = season_length if season_length < context else 1
    for row, column in zip(*np.nonzero(is_empty), strict=True):
        start = series.offsets[series_indices[row]]
        history = series.values[start : start + origins[row], channels[row, column]]
        observed_rows = np.flatnonzero(~np.isnan(history))
        end = len(history) - (len(history) - 1 - observed_rows[-1]) // season * season if len(observed_rows) else 0
        tail = history[max(0, end - context) : end] if end else np.zeros(1)
        past_values[row, -len(tail) :, column] = torch.tensor(tail)
        is_empty[row, column] = end == 0
    return is_empty


def build_forecast_frame(
    table: SeriesTable, series_indices: np.ndarray, origins: np.ndarray, prediction: Prediction, levels: Sequence[float]
) -> pd.DataFrame:
    """Return one row for each window, channel and step, in that order."""
    count, horizon, channels = prediction.point.shape
    positions = np.broadcast_to((origins[:, None] + np.arange(horizon))[:, None], (count, channels, horizon))
    keys = table.get_key_columns(np.repeat(series_indices, channels * horizon), positions.ravel())
    names = pd.array(table.target_names, dtype="str").take(np.tile(np.repeat(np.arange(channels), horizon), count))
    quantiles = prediction.quantiles.transpose(3, 0, 2, 1).reshape(len(levels), prediction.point.size)
    results = {"target_name": names, "predictions": prediction.point.swapaxes(1, 2).ravel()}
    results |= dict(zip(map(str, levels), quantiles, strict=True))
    check_reserved_columns(keys, results)
    return pd.DataFrame(keys | results, copy=False)
