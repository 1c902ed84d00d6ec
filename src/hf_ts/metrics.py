"""Metrics and naive baselines, each under its name in the literature.

Forecast metrics take `(actual, forecast)` arrays that broadcast together. A NaN in `actual` is an unobserved value and
is excluded; a NaN in `forecast` makes the result NaN, as does an input with no observed value. sMAPE, WMAPE, RSE and
PMAE are in percent. Anomaly metrics take `(labels, scores)` or `(labels, flags)`, with one value per time step.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
lazy from sklearn.metrics import average_precision_score, f1_score

from hf_ts.errors import InputError

# The M4 competition's seasonality test is two-sided at 90 %.
SEASONALITY_Z = 1.645


def mse(actual: ArrayLike, forecast: ArrayLike) -> float:
    """Mean squared error."""
    actual, forecast = _select_observed(actual, forecast)
    return _compute_mean(np.square(actual - forecast))


def mae(actual: ArrayLike, forecast: ArrayLike) -> float:
    """Mean absolute error."""
    actual, forecast = _select_observed(actual, forecast)
    return _compute_mean(np.abs(actual - forecast))


def smape(actual: ArrayLike, forecast: ArrayLike) -> float:
    """Symmetric mean absolute percentage error, from 0 to 200. A forecast of 0 for an actual 0 has error 0."""
    actual, forecast = _select_observed(actual, forecast)
    magnitude = np.abs(actual) + np.abs(forecast)
    return 200 * _compute_mean(np.abs(actual - forecast) / np.where(magnitude == 0, 1, magnitude))


def wmape(actual: ArrayLike, forecast: ArrayLike) -> float:
    """Total absolute error over total absolute value."""
    actual, forecast = _select_observed(actual, forecast)
    return 100 * _divide_or_nan(np.abs(actual - forecast).sum(), np.abs(actual).sum())


def rse(actual: ArrayLike, forecast: ArrayLike) -> float:
    """Root squared error relative to that of forecasting the mean of `actual`."""
    actual, forecast = _select_observed(actual, forecast)
    return (
        100 * _divide_or_nan(np.square(actual - forecast).sum(), np.square(actual - _compute_mean(actual)).sum()) ** 0.5
    )


def pmae(actual: ArrayLike, forecast: ArrayLike) -> float:
    """The mean WMAPE of the windows along the first axis, excluding windows whose actual values are all 0."""
    actual, forecast = _broadcast_floats(actual, forecast)
    window_axes = tuple(range(1, actual.ndim))
    errors = np.where(np.isnan(actual), 0, np.abs(actual - forecast)).sum(window_axes)
    magnitudes = np.nansum(np.abs(actual), window_axes)
    return 100 * _compute_mean(errors[magnitudes > 0] / magnitudes[magnitudes > 0])


def mase(actual: ArrayLike, forecast: ArrayLike, naive_error: ArrayLike) -> float:
    """Mean absolute error over `naive_error`, the in-sample seasonal-naive error. Excludes where that is 0 or NaN."""
    actual, forecast, naive_error = _select_observed(actual, forecast, naive_error)
    valid_mask = naive_error > 0
    return _compute_mean(np.abs(actual - forecast)[valid_mask] / naive_error[valid_mask])


def owa(smape: float, mase: float, naive2_smape: float, naive2_mase: float) -> float:
    """The M4 competition's overall weighted average; Naive2 scores 1."""
    return (_divide_or_nan(smape, naive2_smape) + _divide_or_nan(mase, naive2_mase)) / 2


def coverage(actual: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> float:
    """The fraction of values in the closed interval `[lower, upper]`."""
    actual, lower, upper = _select_observed(actual, lower, upper)
    return _compute_mean(np.where(np.isnan(lower) | np.isnan(upper), np.nan, (lower <= actual) & (actual <= upper)))


def pinball(actual: ArrayLike, quantiles: ArrayLike, levels: Sequence[float] | np.ndarray) -> float:
    """Mean quantile loss. `quantiles` has the shape of `actual` and a last axis that follows `levels`."""
    actual, quantiles, level = _select_observed(np.expand_dims(actual, -1), quantiles, levels)
    errors = actual - quantiles
    return _compute_mean(np.maximum(level * errors, (level - 1) * errors))


def accuracy(actual: ArrayLike, forecast: ArrayLike) -> float:
    """The fraction of labels, of any type, that are predicted correctly."""
    actual, forecast = np.broadcast_arrays(np.asarray(actual), np.asarray(forecast))
    return _compute_mean((actual == forecast)[actual == actual])


def seasonal_naive(history: ArrayLike, horizon: int, season_length: int = 1) -> np.ndarray:
    """Repeat the last season: `(..., time)` to `(..., horizon)`.

    A missing value is taken from the latest season that has it, or else from the last observation.
    """
    history = np.asarray(history, dtype=np.float64)
    seasons = _split_seasons(history, season_length)
    latest = _get_last_observed(seasons.swapaxes(-1, -2))
    latest = np.where(np.isnan(latest), _get_last_observed(history)[..., None], latest)
    return latest[..., np.arange(horizon) % season_length]


def naive2(history: ArrayLike, horizon: int, season_length: int = 1) -> np.ndarray:
    """The M4 competition's benchmark: `(..., time)`, left-padded with NaN, to `(..., horizon)`.

    The last value is carried forward. A series that passes an autocorrelation test is first divided by its classical
    multiplicative seasonal indices, and the forecast is multiplied by them.
    """
    history = np.asarray(history, dtype=np.float64)
    indices = np.ones((*history.shape[:-1], season_length))
    if season_length > 1 and history.shape[-1] >= 3 * season_length:
        with np.errstate(invalid="ignore", divide="ignore"):
            estimated = _compute_seasonal_indices(history, season_length)
            is_seasonal = _is_seasonal(history, season_length) & (estimated > 0).all(-1)
        indices = np.where(is_seasonal[..., None], estimated, indices)
    adjusted = history / indices[..., np.arange(-history.shape[-1], 0) % season_length]
    return _get_last_observed(adjusted)[..., None] * indices[..., np.arange(horizon) % season_length]


def auc_pr(labels: ArrayLike, scores: ArrayLike) -> float:
    """Average precision over every threshold. Random scores get the anomaly rate."""
    labels, scores = _select_labeled(labels, scores)
    if not labels.any() or np.isnan(scores).any():
        return np.nan
    _, ranks = np.unique(scores, return_inverse=True)  # scikit-learn rejects infinite scores.
    return float(average_precision_score(labels, ranks))


def vus_pr(labels: ArrayLike, scores: ArrayLike, max_buffer: int = 100, thresholds: int = 250) -> float:
    """Volume under the range-based precision-recall surface (Paparrizos et al., 2022), as TSB-AD defines it.

    A positive prediction within half a buffer of an anomaly counts as a partial true positive, and recall is multiplied
    by the fraction of anomalies with any positive prediction.

    Args:
        labels, scores: One value per time step. A label above 0 marks an anomaly.
        max_buffer: The area is averaged over buffers of 0 to this many steps.
        thresholds: Number of score quantiles at which the curve is evaluated.
    """
    labels, scores = _select_labeled(labels, scores)
    if not labels.any() or np.isnan(scores).any():
        return np.nan
    cutoffs = np.sort(-scores)[np.linspace(0, len(scores) - 1, thresholds).astype(int)]
    first_threshold = np.searchsorted(cutoffs, -scores)  # The first threshold at which each step is positive.
    positives = np.bincount(first_threshold, minlength=thresholds).cumsum()
    true_positives = np.bincount(first_threshold[labels], minlength=thresholds).cumsum()
    starts, ends = _find_runs(labels)
    padded_thresholds = np.append(first_threshold, thresholds)
    areas = []
    for buffer in range(max_buffer + 1):
        radius = buffer // 2
        offsets = np.arange(1, radius + 1)
        buffer_steps = np.concatenate([starts[:, None] - offsets, ends[:, None] - 1 + offsets])
        distances = np.broadcast_to(offsets, buffer_steps.shape)
        valid_mask = (buffer_steps >= 0) & (buffer_steps < len(labels))
        valid_mask &= ~labels[buffer_steps.clip(0, len(labels) - 1)]
        steps, step_indices = np.unique(buffer_steps[valid_mask], return_inverse=True)
        weights = np.minimum(np.bincount(step_indices, np.sqrt(1 - distances[valid_mask] / max(buffer, 1))), 1)
        partial_positives = np.bincount(first_threshold[steps], weights, thresholds).cumsum()

        is_separate = ends[:-1] + radius <= starts[1:] - radius  # Anomalies whose buffers overlap are merged.
        merged_starts, merged_ends = starts[np.append(True, is_separate)], ends[np.append(is_separate, True)]
        bounds = np.stack([merged_starts - radius, merged_ends + radius], axis=1).clip(0, len(labels))
        first_detection = np.minimum.reduceat(padded_thresholds, bounds.ravel())[::2]
        detected_fraction = np.bincount(first_detection, minlength=thresholds).cumsum() / len(bounds)

        weighted_positives = true_positives + partial_positives
        recall = np.minimum(weighted_positives / (labels.sum() + partial_positives / 2), 1) * detected_fraction
        areas.append(np.diff(recall, prepend=0) @ (weighted_positives / positives))
    return float(np.mean(areas))


def f1(labels: ArrayLike, flags: ArrayLike) -> float:
    """F1 of the flagged steps; NaN if there is neither an anomaly nor a flag."""
    labels, flags = _select_labeled(labels, flags)
    return float(f1_score(labels, flags > 0, zero_division=np.nan)) if labels.size else np.nan


def pa_f1(labels: ArrayLike, flags: ArrayLike) -> float:
    """Point-adjusted F1: one flag inside an anomaly counts for all of it, so random flags score high too."""
    labels, flags = _select_labeled(labels, flags)
    starts, ends = _find_runs(labels)
    cumulative_flags = np.append(0, np.cumsum(flags > 0))
    adjusted = flags > 0
    adjusted[labels] = np.repeat(cumulative_flags[ends] > cumulative_flags[starts], ends - starts)
    return f1(labels, adjusted)


def _broadcast_floats(*arrays: ArrayLike) -> Sequence[np.ndarray]:
    floats = [np.asarray(array, dtype=np.float64) for array in arrays]
    try:
        return np.broadcast_arrays(*floats)
    except ValueError:
        shapes = ", ".join(str(array.shape) for array in floats)
        raise InputError(f"Cannot score arrays of shapes {shapes}. Pass one forecast for each actual value.") from None


def _select_observed(*arrays: ArrayLike) -> Sequence[np.ndarray]:
    """Return the broadcast arrays at the indices where the first is not NaN."""
    broadcast = _broadcast_floats(*arrays)
    missing = np.isnan(broadcast[0])
    return [array[~missing] for array in broadcast] if missing.any() else broadcast


def _select_labeled(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    labels, scores = _select_observed(np.ravel(labels), np.ravel(scores))
    return labels > 0, scores


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else np.nan


def _compute_mean(values: np.ndarray) -> float:
    return _divide_or_nan(values.sum(), values.size)


def _find_runs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the exclusive end of each run of True."""
    edges = np.flatnonzero(np.diff(labels, prepend=False, append=False))
    return edges[::2], edges[1::2]


def _get_last_observed(values: np.ndarray) -> np.ndarray:
    age = np.argmax(~np.isnan(values[..., ::-1]), axis=-1)
    return np.take_along_axis(values, -1 - age[..., None], axis=-1)[..., 0]


def _split_seasons(values: np.ndarray, season_length: int) -> np.ndarray:
    """Reshape `(..., time)` to `(..., seasons, season_length)`, left-padded with NaN."""
    padding = [(0, 0)] * (values.ndim - 1) + [(-values.shape[-1] % season_length, 0)]
    return np.pad(values, padding, constant_values=np.nan).reshape(*values.shape[:-1], -1, season_length)


def _is_seasonal(history: np.ndarray, season_length: int) -> np.ndarray:
    count = (~np.isnan(history)).sum(-1)
    centered = np.nan_to_num(history - (np.nansum(history, -1) / count)[..., None])
    products = [np.vecdot(centered[..., lag:], centered[..., :-lag]) for lag in range(1, season_length + 1)]
    correlation = np.stack(products) / np.vecdot(centered, centered)
    limit = SEASONALITY_Z * np.sqrt((1 + 2 * np.square(correlation[:-1]).sum(0)) / count)
    return (count >= 3 * season_length) & (np.abs(correlation[-1]) > limit)


def _compute_seasonal_indices(history: np.ndarray, season_length: int) -> np.ndarray:
    """Return the mean ratio to the centered moving average, in the order of the steps that follow the history."""
    radius = season_length // 2
    weights = np.full(2 * radius + 1, 1 / season_length)
    if season_length % 2 == 0:
        weights[[0, -1]] /= 2
    trend = np.full_like(history, np.nan)
    trend[..., radius:-radius] = np.lib.stride_tricks.sliding_window_view(history, len(weights), axis=-1) @ weights
    ratios = _split_seasons(history / trend, season_length)
    indices = np.nansum(ratios, -2) / (~np.isnan(ratios)).sum(-2)
    return indices / indices.mean(-1, keepdims=True)
