"""The mean of a cycle that is too long for the Gaussian detector's window."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hf_ts.data.segments import split_into_segments
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import compute_series_means

# Cycles over which one phase and one level are estimated, so that a single anomalous cycle is a minority.
_PHASE_CYCLES, _LEVEL_CYCLES = 4, 3
_SEGMENTS_PER_CYCLE = 16
_ALIGNMENT_ROUNDS, _FITTING_ROUNDS = 5, 3
# Tolerated changes of a cycle's phase and amplitude, as fractions.
_PHASE_TOLERANCE, _AMPLITUDE_TOLERANCE = 1 / 48, 0.15


class Deviations(NamedTuple):
    """`(rows, channels)` persistent deviations from the profile, standardized and in multiples of the tolerance."""

    values: np.ndarray
    ratios: np.ndarray


class SeasonalProfile(nn.Module):
    """
    Attributes:
        profile: `(cycle_length, channels)` mean cycle of standardized data.
    """

    profile: Tensor

    def __init__(self, cycle_length: int, num_channels: int) -> None:
        super().__init__()
        self.register_buffer("profile", torch.zeros(cycle_length, num_channels, dtype=torch.float64))

    def fit(self, series: SeriesSet, period: float) -> None:
        """Estimate the mean cycle of standardized `series`. `period` is its length in rows, and may be fractional."""
        length = len(self.profile)
        detrended = series.values - compute_local_level(series, series.values, length, "mean")
        # Series may differ in phase, so the longest one alone gives the initial profile.
        rows = detrended[series.row_series_indices == series.lengths.argmax()]
        profile = average_by_phase(rows, compute_phases(np.arange(len(rows)), period, length), length)
        for _ in range(_FITTING_ROUNDS):
            phases, residuals = align_profile(series, profile, period)
            profile = average_by_phase(profile[phases] + residuals, phases, length)
        self.profile.copy_(torch.from_numpy(profile))

    def forward(self, series: SeriesSet, period: float, tolerance: np.ndarray, series_mask: np.ndarray) -> Deviations:
        """Return the deviations of the standardized series in `series_mask`, and 0 for the others.

        `tolerance` is the `(channels,)` deviation that normal data stays within, or 0 for a channel without the cycle.
        """
        length = len(self.profile)
        result = Deviations(np.zeros_like(series.values), np.zeros_like(series.values))
        # Less than half a cycle matches too many phases.
        series_mask, is_cyclic = series_mask & (2 * series.lengths >= length), tolerance > 0
        if is_cyclic.any() and series_mask.any():
            selected = SeriesSet(series.values[:, is_cyclic], series.offsets).select(np.flatnonzero(series_mask))
            profile = self.profile.cpu().numpy()[:, is_cyclic]
            phases, residuals = align_profile(selected, profile, period)
            local = apply_median_filter(selected, residuals, length)
            # A shift over most of a short series moves the local level, so the training level is tried as well.
            absolute = local + selected.values - profile[phases] - residuals
            deviations = np.nan_to_num(np.where(abs(absolute) < abs(local), absolute, local))
            indices = np.ix_(np.repeat(series_mask, series.lengths), is_cyclic)
            result.values[indices] = deviations
            result.ratios[indices] = abs(deviations) / (
                tolerance[is_cyclic] + _compute_shape_tolerance(profile)[phases]
            )
        return result


def _compute_shape_tolerance(profile: np.ndarray) -> np.ndarray:
    """Return the change at each phase that the tolerated changes of phase and amplitude cause."""
    radius = max(1, round(2 * _PHASE_TOLERANCE * len(profile)))
    totals = np.concatenate([profile[-radius - 1 :], profile, profile[:radius]]).cumsum(0)
    means = (totals[radius:] - totals[:-radius]) / radius
    return np.hypot((means[radius:-1] - means[: -radius - 1]) / 2, _AMPLITUDE_TOLERANCE * (profile - profile.mean(0)))


def align_profile(series: SeriesSet, profile: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """Fit the profile's phase to every few cycles by iteratively reweighted least squares.

    Returns:
        Each row's index into `profile`, and its residual after the profile and the local level are subtracted.
    """
    length = len(profile)
    spans, _ = split_into_segments(series, (series.lengths // (_PHASE_CYCLES * length)).clip(min=1))
    segments, span_indices = _split_cycles(spans, length)
    phases = compute_phases(spans.row_positions, period, length)
    bins = spans.row_series_indices * length + phases
    spectrum, square_spectrum = np.fft.rfft(profile, axis=0), np.fft.rfft(profile**2, axis=0)
    level, weights = compute_local_level(series, series.values, length, "mean"), ~np.isnan(series.values)
    for _ in range(_ALIGNMENT_ROUNDS):
        sums, counts = (
            np.fft.rfft(sum_by_bin(rows, bins, len(spans) * length).reshape(len(spans), length, -1), axis=1).conj()
            for rows in (weights * (series.values - level), weights)
        )
        # The weighted squared error at every shift of the profile, up to a constant.
        shifts = np.fft.irfft((counts * square_spectrum - 2 * sums * spectrum).sum(-1), length).argmin(1)
        shifted_phases = (phases + np.repeat(shifts, spans.lengths)) % length
        residuals = series.values - profile[shifted_phases]
        level = compute_local_level(series, residuals, length, "median")
        residuals -= level
        errors = compute_series_means(segments, residuals) ** 2 + 1e-12
        median_errors = pd.DataFrame(errors).groupby(span_indices).transform("median").to_numpy()
        weights = np.repeat(np.nan_to_num((1 + errors / (4 * median_errors)) ** -2), segments.lengths, axis=0)
        weights *= ~np.isnan(residuals)
    return shifted_phases, residuals


def compute_phases(positions: np.ndarray, period: float, length: int) -> np.ndarray:
    """Return the index of each position in a profile of `length` rows."""
    return np.rint(positions * (length / period)).astype(np.int64) % length


def sum_by_bin(rows: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the `(bin_count, channels)` sums of `rows`, ignoring NaN."""
    return np.column_stack([np.bincount(bins, np.where(np.isnan(column), 0, column), bin_count) for column in rows.T])


def average_by_phase(rows: np.ndarray, phases: np.ndarray, length: int) -> np.ndarray:
    """Return the `(length, channels)` means of `rows`, interpolated where a phase has no value."""
    with np.errstate(invalid="ignore"):
        means = sum_by_bin(rows, phases, length) / sum_by_bin(~np.isnan(rows), phases, length)
    return pd.DataFrame(means).interpolate(limit_direction="both").fillna(0).to_numpy(copy=True)


def compute_local_level(series: SeriesSet, rows: np.ndarray, length: int, statistic: str) -> np.ndarray:
    """Return the rolling `mean` or `median` of `rows` over a few cycles of `length` rows."""
    segments, series_indices = _split_cycles(series, length)
    means = compute_series_means(segments, rows)
    levels = _compute_rolling(means, series_indices, _LEVEL_CYCLES * _SEGMENTS_PER_CYCLE, statistic)
    return np.repeat(levels, segments.lengths, axis=0)


def apply_median_filter(series: SeriesSet, rows: np.ndarray, length: int) -> np.ndarray:
    """Return a short rolling median of `rows`, which removes noise and spikes but preserves edges."""
    medians = _compute_rolling(rows, series.row_series_indices, length // (2 * _SEGMENTS_PER_CYCLE) | 1, "median")
    return np.where(np.isnan(rows), np.nan, medians)


def _split_cycles(series: SeriesSet, length: int) -> tuple[SeriesSet, np.ndarray]:
    return split_into_segments(series, (series.lengths * min(_SEGMENTS_PER_CYCLE, length) // length).clip(min=1))


def _compute_rolling(rows: np.ndarray, series_indices: np.ndarray, window_length: int, statistic: str) -> np.ndarray:
    # Rows of NaN between the series keep each window within one series.
    indices = np.arange(len(rows)) + window_length * series_indices
    padded = np.full((indices[-1] + 1, rows.shape[1]), np.nan)
    padded[indices] = rows
    return pd.DataFrame(padded).rolling(window_length, min_periods=1, center=True).agg(statistic).to_numpy()[indices]
