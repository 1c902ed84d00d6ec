"""Closed-form forecasts of a window ("curves"), which a network then weights and corrects.

Every curve is defined on past and future steps. At a past step it is the forecast from the steps before, so the
network can see how accurate the curve has been on this series.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.layers.causal_filters import (
    MIN_WEIGHT,
    compute_seasonal_lags,
    compute_seasonal_means,
    compute_weighted_mean,
    estimate_trend,
    fill_forward,
    shift_steps,
    smooth_centered,
)

CURVE_COUNT = 24
COMPONENT_COUNT = 14
INDICATOR_COUNT = 6
MAX_DETECTION_LENGTH = 1024
# Smoothed curves are truncated within this many steps of the end of the horizon.
MAX_SMOOTHING_RADIUS = 9


class Curves(NamedTuple):
    """Tensors of shape `(series, rows, length + horizon)`, except the last two, which are `(series, 1, 1)`."""

    forecasts: Tensor
    available_mask: Tensor  # False where a forecast is a fallback because no earlier cycle was observed.
    components: Tensor  # Seasonal profiles, drifts and level differences.
    indicators: Tensor  # Same-phase dispersion, fraction of zeros and sample size.
    detected_period: Tensor
    detection_score: Tensor


def detect_period(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The lag that minimizes the cumulative mean normalized difference (YIN; de Cheveigné and Kawahara, 2002).

    Returns the `(series, 1, 1)` lag and its normalized difference, which is near 0 for an exact cycle.
    """
    values, weights = (F.pad(part[..., -MAX_DETECTION_LENGTH:].double(), (8, 0)) for part in (values, weights))
    length = values.shape[-1]
    lags = torch.arange(length, device=values.device)
    time = lags - compute_weighted_mean(lags, weights)
    slope = compute_weighted_mean(values * time, weights) / (compute_weighted_mean(time.square(), weights) + 1e-6)
    values = (values - compute_weighted_mean(values, weights) - slope * time) * weights
    size = 2 ** math.ceil(math.log2(1.5 * length + 1))
    # The products of the spectra are written in real arithmetic, which ONNX requires.
    transforms = torch.fft.rfft(torch.stack([values, values.square(), weights]), size)
    real, imaginary = torch.view_as_real(transforms).unbind(-1)
    value_power, _, mask_power = real.square() + imaginary.square()
    spectra = torch.stack([2 * (real[1] * real[2] + imaginary[1] * imaginary[2] - value_power), mask_power])
    squares, pair_counts = torch.fft.irfft(torch.complex(spectra, torch.zeros_like(spectra)), size)[
        ..., 1 : length // 2
    ]
    lags, pair_counts = lags[1 : length // 2], pair_counts.round()
    differences = squares.clamp(min=0) / pair_counts.clamp(min=1) + 1e-7
    scores = differences * lags / differences.cumsum(-1)
    # The penalties prefer a lag with many pairs, and a period to its multiples.
    penalized = scores + 2 / (pair_counts + 1).sqrt() + 0.01 * lags.log()
    penalized = penalized.where((pair_counts >= lags) & (lags > 1), 1e3 + lags)
    index = penalized.argmin(-1, keepdim=True)
    return index + 1, scores.gather(-1, index).where(index > 0, 1.0).float()


def compute_curves(values: Tensor, weights: Tensor, zero_level: Tensor, seasons: Tensor, horizon: int) -> Curves:
    """Compute all curves.

    Args:
        values: `(series, 1, length)`, normalized, and 0 where missing.
        weights: 1 at observed steps and otherwise 0.
        zero_level: `(series, 1, 1)`, the normalized value of 0.
        seasons: `(series, 2)` short and long season lengths; 1 means none.
        horizon: Number of future steps, at least 1.
    """
    length = values.shape[-1]
    short, long = seasons[:, :1, None], seasons[:, 1:, None]
    has_long = long > short
    # A whole number of short seasons keeps the weekday (364 days); the length as given keeps the date (365).
    aligned = (long + short // 2) // short * short
    aligned = aligned.clamp(min=1)
    long = long.where(aligned != 364, 365)
    age = torch.arange(length - 1, -1, -1, device=values.device)
    recency = weights / (1 + age / 64)

    def get_past(curve: Tensor) -> Tensor:
        return curve[..., :length]

    def average(period: Tensor, doublings: int, *rows: tuple[Tensor, Tensor, float]) -> tuple[list[Tensor], Tensor]:
        """Same-phase means of `(values, weights, decay)` rows, and the weight sums of all rows."""
        row_values, row_weights, decays = zip(*rows, strict=True)
        means, totals = compute_seasonal_means(
            torch.cat(row_values, 1), torch.cat(row_weights, 1), period, decays, horizon, doublings
        )
        return list(means.split(1, dim=1)), totals

    def compute_robust_weights(residuals: Tensor, is_valid: Tensor) -> Tensor:
        """Cauchy weights, which discount outliers."""
        typical = compute_weighted_mean(residuals.abs(), recency * is_valid) + 1e-3
        return weights / (1 + is_valid * (residuals / (2 * typical)).square())

    # Short season.
    trend = estimate_trend(values, weights, short)
    deviations = values - trend
    height = (trend - zero_level).clamp(min=0)
    (pilot, naive, raw_mean), totals = average(
        short, 4, (deviations, weights, 0.85), (values, weights, 1e-5), (values, weights, 0.85)
    )
    has_short = totals[:, :1] > 0
    last = fill_forward(values, weights > 0, horizon)
    naive = naive.where(totals[:, 1:2] > MIN_WEIGHT, raw_mean.where(has_short, last))
    residuals = torch.where(short > 1, deviations - get_past(pilot), values - get_past(raw_mean))
    robust = compute_robust_weights(residuals, get_past(has_short))
    is_zero = 1.0 * ((values - zero_level).abs() < 1e-6)
    (fast, medium, slow, slow_height, robust_mean, short_spread, zero_fraction), totals = average(
        short,
        5,
        (deviations, weights, 0.55),
        (deviations, robust, 0.8),
        (deviations, weights, 0.93),
        (height, weights, 0.93),
        (values, robust, 0.75),
        (residuals.abs(), weights * get_past(has_short), 0.9),
        (is_zero, weights, 0.9),
    )
    short_count = totals[:, 2:3]
    factor = (1 + slow / (slow_height + 1e-2)).clamp(0, 50)
    smooth = smooth_centered(slow, 1.0 * has_short, (short // 24).clamp(1, MAX_SMOOTHING_RADIUS))

    # Long season, estimated on what the short one leaves.
    adjusted = values - get_past(medium)
    long_weights = weights * has_long
    long_deviations = adjusted - estimate_trend(adjusted, weights, long)
    (long_fast, long_slow, long_raw), totals = average(
        aligned,
        3,
        (long_deviations, long_weights, 0.4),
        (long_deviations, long_weights, 0.9),
        (values, long_weights, 0.4),
    )
    long_count = totals[:, 1:2]
    has_cycle = long_count > 0
    long_residuals = long_deviations - get_past(long_slow)
    long_robust = compute_robust_weights(long_residuals, get_past(has_cycle)) * has_long
    (long_robust_raw, long_spread, climatology), _ = average(
        aligned, 4, (values, long_robust, 0.88), (long_residuals.abs(), long_weights, 0.9), (adjusted, long_robust, 0.9)
    )
    (dated,), _ = average(long, 3, (long_deviations, long_weights, 0.85))
    long_smooth, climatology = smooth_centered(
        torch.cat([long_slow, climatology], 1), 1.0 * has_cycle, (long // 40).clamp(1, MAX_SMOOTHING_RADIUS)
    ).split(1, dim=1)

    # A cycle that the given seasons do not explain.
    detected, score = detect_period(adjusted, weights * (get_past(has_short) | (short == 1)))
    free_deviations = adjusted - estimate_trend(adjusted, weights, detected)
    (free, free_raw), totals = average(detected, 4, (free_deviations, weights, 0.88), (values, weights, 0.5))
    has_free = totals[:, :1] > 0

    # Levels of the series with each set of profiles removed, and slopes of seasonal differences.
    lagged, lagged_weights = shift_steps(torch.cat([values, weights], 1), short).split(1, dim=1)
    pair_weights = weights * lagged_weights
    slopes = (values - lagged) / short
    without_long = adjusted - get_past(long_slow)
    levels, totals = average(
        torch.ones_like(short),
        7,
        (slopes, pair_weights, 0.7),
        (slopes, pair_weights, 0.93),
        (slopes, pair_weights, 0.99),
        (values, pair_weights, 0.93),
        (lagged, pair_weights, 0.93),
        (values, weights, 0.6),
        (values, robust, 0.87),
        (values, weights, 0.975),
        (values - get_past(fast), weights, 0.6),
        (values - get_past(slow), robust, 0.87),
        (values - get_past(smooth), weights, 0.75),
        (get_past(factor), weights, 0.6),
        (without_long, weights, 0.5),
        (without_long, robust, 0.94),
        (adjusted - get_past(long_smooth), robust, 0.9),
        (adjusted - get_past(free), weights, 0.8),
    )
    fast_slope, medium_slope, slow_slope, numerator, denominator = levels[:5]
    has_level = totals[:, 5:] > MIN_WEIGHT
    plain_fast, plain_medium, plain_slow, fast_level, slow_level, smooth_level, factor_level, *other_levels = (
        torch.cat(levels[5:], 1).where(has_level, last).split(1, dim=1)
    )
    long_fast_level, long_slow_level, long_smooth_level, free_level = other_levels
    has_slope = has_short & (totals[:, 2:3] > 0)

    lags = compute_seasonal_lags(short, length, horizon)
    steps_ahead = compute_seasonal_lags(torch.ones_like(short), length, horizon)
    ratio = (numerator - zero_level).clamp(min=1e-3) / (denominator - zero_level).clamp(min=1e-3)
    growth = (ratio.log() * lags / short).clamp(-4, 2.5).expm1() * has_slope
    multiplicative = plain_fast + (plain_fast - zero_level) * (factor / factor_level.clamp(min=0.05) - 1)
    adjusted_last = fill_forward(adjusted, weights > 0, horizon)
    long_forecast = long_slow_level + medium
    overall_sums = F.pad(torch.cat([(values - get_past(slow)) * robust, robust], 1), (1, horizon - 1)).cumsum(-1)
    overall_level = overall_sums[:, :1] / overall_sums[:, 1:].clamp(min=MIN_WEIGHT)
    always = totals[:, 7:8] > 0
    rows = [
        (last, always),
        (plain_fast, always),
        (plain_medium, always),
        (plain_slow, always),
        (zero_level.clamp(-8, 8).expand_as(last), always),
        (naive, has_short),
        (robust_mean.where(has_short, last), has_short),
        (naive + slow_slope * lags, has_slope),
        (naive + (naive - zero_level) * growth, has_slope),
        (adjusted_last + medium, has_short),
        (fast_level + fast, has_short),
        (slow_level + slow, has_short),
        (smooth_level + smooth, has_short),
        (multiplicative, has_short),
        (long_fast_level + medium + long_slow, has_cycle),
        (long_forecast + long_slow, has_cycle),
        (long_forecast + dated, has_cycle),
        (long_smooth_level + medium + long_smooth, has_cycle),
        (long_raw.where(has_cycle, long_forecast), has_cycle),
        (long_robust_raw.where(has_cycle, long_forecast), has_cycle),
        ((climatology + medium).where(has_cycle, long_forecast), has_cycle),
        (overall_level + slow, has_short),
        (free_level + medium + free, has_free),
        (free_raw.where(has_free, last), has_free),
    ]
    forecasts, available_masks = zip(*rows, strict=True)

    def damp(timescale: float) -> Tensor:
        return -timescale * (-steps_ahead / timescale).expm1()

    components = [
        fast - slow,
        medium,
        slow,
        smooth,
        long_fast - long_slow,
        long_slow,
        dated,
        long_smooth,
        free,
        fast_slope * damp(6),
        medium_slope * damp(24),
        slow_slope * damp(128),
        adjusted_last - slow_level,
        plain_slow - plain_medium,
    ]
    indicators = [short_spread, long_spread, zero_fraction, short_count, long_count, 1.0 * has_free]
    return Curves(
        torch.cat(forecasts, 1).clamp(-1e4, 1e4),
        torch.cat(available_masks, 1),
        torch.cat(components, 1),
        torch.cat(indicators, 1),
        detected,
        score,
    )
