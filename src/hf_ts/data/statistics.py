"""Statistics of whole series: moments, naive errors and the season length."""

from collections.abc import Sequence

import numpy as np

from hf_ts.data.series import SeriesSet

_MAX_SAMPLED_SERIES = 512
_MAX_SAMPLED_STEPS = 4096
_MAX_UNDATED_SEASON = 400


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the ratio, or 0 where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def compute_series_means(series: SeriesSet, rows: np.ndarray) -> np.ndarray:
    """Return the `(series, channels)` means of `(rows, channels)`, ignoring NaN; NaN if no value is observed."""
    observed_mask = ~np.isnan(rows)
    is_nonempty = series.lengths > 0
    starts = series.offsets[:-1][is_nonempty]
    means = np.full((len(series), rows.shape[1]), np.nan)
    with np.errstate(invalid="ignore"):
        total = np.add.reduceat(np.where(observed_mask, rows, 0.0), starts)
        means[is_nonempty] = total / np.add.reduceat(observed_mask, starts, dtype=np.int64)
    return means


def compute_series_stds(series: SeriesSet) -> np.ndarray:
    """Return the `(series, channels)` population standard deviations, ignoring NaN."""
    centered = series.values - np.repeat(compute_series_means(series, series.values), series.lengths, axis=0)
    return np.sqrt(compute_series_means(series, np.square(centered, out=centered)))


def naive_errors(series: SeriesSet, season_length: int, power: int = 1) -> np.ndarray:
    """Return the `(series, channels)` in-sample mean absolute error of seasonal naive: the divisor of MASE.

    With `power` 2, it is the root mean squared error: the divisor of RMSSE.
    """
    errors = np.full_like(series.values, np.nan)
    errors[season_length:] = np.abs(series.values[season_length:] - series.values[:-season_length])
    errors[series.row_positions < season_length] = np.nan
    return compute_series_means(series, errors**power) ** (1 / power)


def find_first_negatives(series: SeriesSet) -> np.ndarray:
    """Return the `(series, channels)` position of the first negative value, or infinity."""
    first = np.full((len(series), series.num_channels), np.inf)
    negative = series.values < 0
    if negative.any():
        positions = np.where(negative, series.row_positions.astype(np.int32)[:, None], np.iinfo(np.int32).max)
        first_positions = np.minimum.reduceat(positions, series.offsets[:-1])
        first = np.where(first_positions < series.lengths[:, None], first_positions, first)
    return first


def choose_season(series: SeriesSet, candidates: Sequence[int]) -> int:
    """Return the first of `candidates` of which some series has a full cycle, or 1; if empty, use autocorrelation."""
    median_length = np.median(series.lengths)
    if candidates:
        return next((season for season in candidates if season <= series.lengths.max()), 1)
    max_lag = int(min(median_length // 3, _MAX_UNDATED_SEASON))
    if max_lag < 3:
        return 1
    tails = _sample_tails(series)
    # Differences reveal short, sharp seasons under a trend; detrended values reveal smooth ones under noise.
    return max(_find_autocorrelation_peak(values, max_lag) for values in (np.diff(tails), _detrend_rows(tails)))[1]


def list_season_lengths(series: SeriesSet, candidates: Sequence[int], season_length: int = 1) -> list[float]:
    """Return the shortest and the longest season, whether or not the series hold a cycle of them.

    Args:
        candidates: The calendar's seasons. The year is added for dated series with steps of a day or more.
        season_length: If above 1, the shortest season.
    """
    lengths = [float(length) for length in candidates]
    if series.time_index is not None and (year := series.time_index.calendar.year_length or 0) >= 2:
        lengths = [*(length for length in lengths if length < year / 1.5), float(year)]
    if season_length > 1 and not (lengths and int(lengths[0]) == season_length):
        lengths = [float(season_length), *(length for length in lengths if length > 1.5 * season_length)]
    return sorted({*lengths[:1], *lengths[-1:]})


def _sample_tails(series: SeriesSet) -> np.ndarray:
    count = len(series) * series.num_channels
    sample = np.random.default_rng(0).choice(count, min(count, _MAX_SAMPLED_SERIES), replace=False)
    index, channel = np.divmod(sample, series.num_channels)
    rows = series.offsets[index + 1, None] + np.arange(-min(series.lengths.max(), _MAX_SAMPLED_STEPS), 0)
    valid_mask = rows >= series.offsets[index, None]
    return np.where(valid_mask, series.values[rows.clip(0), channel[:, None]], np.nan)


def _center_rows(values: np.ndarray) -> np.ndarray:
    observed_mask = ~np.isnan(values)
    return values - np.nansum(values, 1, keepdims=True) / observed_mask.sum(1, keepdims=True).clip(1)


def _detrend_rows(values: np.ndarray) -> np.ndarray:
    values = _center_rows(values)
    time = _center_rows(np.where(np.isnan(values), np.nan, np.arange(values.shape[1])))
    return values - time * (np.nansum(time * values, 1) / np.nansum(time**2, 1).clip(1))[:, None]


def _find_autocorrelation_peak(values: np.ndarray, max_lag: int) -> tuple[float, int]:
    """Return the height and lag of the first significant peak in the pooled autocorrelation, or `(0, 1)`."""
    values = _center_rows(values)
    count = np.isfinite(values).sum()
    power = np.abs(np.fft.rfft(np.nan_to_num(values), 2 * values.shape[1])) ** 2
    covariance = np.fft.irfft(power)[:, : max_lag + 2]
    has_variance = covariance[:, 0] > 0
    if not has_variance.any():
        return 0.0, 1
    correlation = (covariance[has_variance] / covariance[has_variance, :1]).mean(0)
    lags = np.arange(2, max_lag + 1)
    peak = (correlation[lags] > correlation[lags - 1]) & (correlation[lags] >= correlation[lags + 1])
    # A random walk also has local maxima, but they barely exceed the preceding minimum.
    running_minimum = np.minimum.accumulate(correlation)[lags].clip(0)
    height = np.where(peak, correlation[lags] - running_minimum, 0.0)
    if height.max() < max(0.15, 3.5 / np.sqrt(count)):
        return 0.0, 1
    best = np.argmax(height >= 0.8 * height.max())
    return float(height[best]), int(lags[best])
