"""Estimates of the covariances that `GaussianDetector` inverts. All series are standardized by channel."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hf_ts.data.segments import split_into_segments
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import choose_season, compute_series_means, compute_series_stds
from hf_ts.data.windows import Windows
from hf_ts.layers.normalization import standardize_window

_MAX_FIT_VALUES = 2**22
_WINDOWS_PER_SEGMENT = 32
# Diagonal regularization, as a fraction of the variance of a channel's differences and of its levels.
_DIFFERENCE_REGULARIZATION, _LEVEL_REGULARIZATION = 0.05, 1e-3
_DIFFUSE_LEVEL_VARIANCE = 100.0
_FOLD_COUNT, _SHORT_SEGMENT_COUNT = 8, 64
_MIN_SEGMENT_LENGTH = 16
# The R-squared of a line through the means of that many segments. White noise exceeds it with a probability of 0.5 %.
_TREND_SEGMENT_COUNT, _MIN_TREND_R2 = 16, 0.45
# The drift between folds is estimated from few levels, and is more often too small than too large.
_DRIFT_WEIGHT = 3.0


def find_nonstationary_channels(series: SeriesSet) -> np.ndarray:
    """Return a `(channels,)` mask of the channels without a stationary mean, such as trends and random walks.

    Either the means of 8 segments vary by more than half of the variance within them, or the means of 64 segments
    do so, are autocorrelated, and are not periodic, or there is a significant linear trend.
    """
    means, within_variance = _compute_segment_means(series, _FOLD_COUNT)
    varies_slowly = ((means.quantile(0.75) - means.quantile(0.25)) / 1.35).pow(2).mean() > within_variance / 2
    means, within_variance = _compute_segment_means(series, _SHORT_SEGMENT_COUNT)
    between_variance = means.var().mean()
    variogram = pd.DataFrame([means.diff(lag).pow(2).mean() for lag in range(1, _SHORT_SEGMENT_COUNT // 2)])
    # A mean squared difference below the variance is an autocorrelation above 0.5.
    is_persistent = (variogram.iloc[0] < between_variance) & (variogram.iloc[0] < 2 * variogram.min())
    return (
        _find_trends(series) | (varies_slowly | (is_persistent & (between_variance > within_variance / 2))).to_numpy()
    )


def _find_trends(series: SeriesSet) -> np.ndarray:
    """Return a `(channels,)` mask of the channels whose means over 16 segments of each series have a linear trend."""
    segments, _ = split_into_segments(series, np.full(len(series), _TREND_SEGMENT_COUNT))
    positions = (segments.row_positions + 0.5) / np.repeat(segments.lengths, segments.lengths)
    weights = np.where(np.isnan(series.values), np.nan, np.sin(np.pi * positions)[:, None] ** 2)
    # Plain means have the least noise, and Hann-weighted ones the least bias from an incomplete cycle.
    hann_means = compute_series_means(segments, weights * series.values) / compute_series_means(segments, weights)
    means = np.hstack([compute_series_means(segments, series.values), hann_means])
    means = np.ma.masked_invalid(means.reshape(len(series), _TREND_SEGMENT_COUNT, -1))
    times = np.ma.array(np.broadcast_to(np.arange(_TREND_SEGMENT_COUNT)[:, None], means.shape), mask=means.mask)
    means, times = (values - values.mean(1, keepdims=True) for values in (means, times))
    explained = (means * times).sum(1) ** 2 / (times**2).sum(1)
    return (explained.sum(0) > _MIN_TREND_R2 * (means**2).sum((0, 1)) + 1e-12).filled(False).reshape(2, -1).any(0)


def _compute_segment_means(series: SeriesSet, count: int) -> tuple[Any, pd.Series]:
    """Return the means of `count` segments, grouped by series, and each channel's variance within segments."""
    segments, series_indices = split_into_segments(series, np.minimum(series.lengths, count))
    means = pd.DataFrame(compute_series_means(segments, series.values)).groupby(series_indices)
    return means, pd.DataFrame(compute_series_stds(segments) ** 2).mean()


def estimate_autocovariance(series: SeriesSet, length: int, is_stationary: np.ndarray) -> Tensor:
    """Return the regularized `(channels, length)` autocovariance, from the periodograms of Hann-tapered segments."""
    segments, _ = split_into_segments(series, -(-series.lengths // (_WINDOWS_PER_SEGMENT * length)))
    max_length = int(segments.lengths.max())
    windows = Windows(segments, max_length, 0, segments.lengths, segments.lengths + 1)
    windows = windows.subsample(max(2, _MAX_FIT_VALUES // (max_length * series.num_channels)))
    values = windows.gather_batch(np.arange(len(windows)))["past_values"].mT  # (segments, channels, time)
    window = standardize_window(values, ~values.isnan(), choose_season(series, ()) if values.isnan().any() else 1)
    relative_positions = (window.valid_mask.cumsum(-1) - 0.5) / window.valid_mask.sum(-1, keepdim=True).clamp(min=1)
    taper = torch.sin(torch.pi * relative_positions.double()) ** 2 * window.valid_mask
    is_nonstationary = torch.tensor(~is_stationary)[:, None]
    # The offset of a nonstationary segment from the overall mean would leak through the taper into every frequency.
    tapered = (window.values - window.mean * is_nonstationary) * taper
    power = torch.fft.rfft(tapered, max_length + length).abs().square().sum(0)
    taper_energy = taper.square().sum((0, 2)).clamp(min=1)[:, None]
    autocovariance = torch.fft.irfft(power, max_length + length)[:, :length] / taper_energy
    difference_variance = 2 * (autocovariance[:, 0] - autocovariance[:, 1])
    noise_variance = (_DIFFERENCE_REGULARIZATION * difference_variance).clamp(min=1e-8)
    autocovariance[:, 0] += noise_variance.where(difference_variance > 1e-12, _LEVEL_REGULARIZATION)
    return autocovariance + _DIFFUSE_LEVEL_VARIANCE * is_nonstationary


def estimate_level_covariance(series: SeriesSet, channel_mask: np.ndarray, include_drift: bool) -> np.ndarray:
    """Return the regularized covariance of the channels in `channel_mask`.

    With `include_drift`, it adds the covariance of the drift between folds of whole seasons.
    """
    rows = series.values[:, channel_mask]
    missing_mask = np.isnan(rows)
    is_complete, is_used = ~missing_mask.any(1), ~missing_mask.all(1)
    # Filling gaps with the mean attenuates correlations, so only complete rows are used if there are enough.
    is_used = is_complete if 4 * is_complete.sum() >= is_used.sum() else is_used
    rows = np.nan_to_num(rows[is_used], copy=False)
    row_count = max(len(rows), 1)
    regularization = max(_LEVEL_REGULARIZATION, rows.shape[1] / row_count / 2) * np.eye(rows.shape[1])
    covariance = rows.T @ rows / row_count + regularization
    if not include_drift:
        return covariance
    seasons = _split_into_seasons(series)
    fold_indices = (seasons.row_series_indices * _FOLD_COUNT // len(seasons))[is_used]
    folds = np.split(rows, np.flatnonzero(np.diff(fold_indices)) + 1)
    return covariance + _DRIFT_WEIGHT * _estimate_drift_covariance(folds, regularization)


def _split_into_seasons(series: SeriesSet) -> SeriesSet:
    """Split series into segments of at least 16 rows that are about a whole number of seasons."""
    season_length = choose_season(series, ())
    segment_length = season_length * -(-_MIN_SEGMENT_LENGTH // season_length)
    return split_into_segments(series, (series.lengths // segment_length).clip(min=1))[0]


def _estimate_drift_covariance(folds: list[np.ndarray], regularization: np.ndarray) -> np.ndarray:
    """Return the covariance of the difference between a fold's mean and its prediction from the other folds.

    Slow channels have few independent levels, so their sample variance is too small and they correlate by chance.
    Only a correlation that also holds in a held-out fold keeps a small variance.
    """
    drift_covariance = np.zeros_like(regularization)
    if len(folds) == 1:
        return drift_covariance
    row_count, total = sum(map(len, folds)), sum(fold.sum(0) for fold in folds)
    gram = sum(fold.T @ fold for fold in folds)
    for fold in folds:
        other_count = row_count - len(fold)
        mean = (total - fold.sum(0)) / other_count
        precision = np.linalg.inv((gram - fold.T @ fold) / other_count - np.outer(mean, mean) + regularization)
        shift = fold.mean(0) - mean
        conditional_shift = precision @ shift / precision.diagonal()
        drift_covariance += np.outer(shift, shift) + np.diag(conditional_shift**2)
    return drift_covariance / len(folds)
