"""Quantiles of a forecast's running total, from the quantiles of each step and a Gaussian copula.

The copula gives every pair of steps up to step `k` one correlation, which is fitted for each `k` on validation windows.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

_KNOTS = np.linspace(-3.0, 3.0, 25)
KNOT_LEVELS = [NormalDist().cdf(knot) for knot in _KNOTS]
DEFAULT_CORRELATION = 0.3
_CORRELATIONS = np.array([0.0, 0.05, 0.15, 0.3, 0.5, 0.75, 1.0])
_SAMPLE_COUNT, _FIT_SAMPLE_COUNT = 1000, 500
_FIT_LEVELS = np.array([0.1, 0.9])
_MAX_FIT_STEPS = 4096  # Windows times horizon.
_MIN_FIT_WINDOWS = 24
_BATCH_VALUES = 1_000_000
_PRIOR_WINDOWS = 3.0


def compute_total_quantiles(
    quantiles: np.ndarray, levels: Sequence[float], correlations: Sequence[float] | None
) -> np.ndarray:
    """Map `(windows, horizon, knots)` quantiles at `KNOT_LEVELS` to `(windows, horizon, levels)` of running totals.

    Args:
        correlations: The result of `fit_correlations`, or None for `DEFAULT_CORRELATION`.
    """
    correlations = correlations or [DEFAULT_CORRELATION]
    octaves = np.log2(np.arange(1, quantiles.shape[1] + 1))
    by_step = np.interp(octaves, np.arange(len(correlations)) + 1.5, correlations)
    totals = np.zeros((*quantiles.shape[:2], len(levels)))
    # Interpolation between simulations on a grid avoids one simulation for each step.
    for correlation, indicator in zip(_CORRELATIONS, np.eye(len(_CORRELATIONS)), strict=True):
        weights = np.interp(by_step, _CORRELATIONS, indicator)
        if stop := np.flatnonzero(weights).max(initial=-1) + 1:
            simulated = _simulate_totals(quantiles[:, :stop], np.array(levels), correlation, _SAMPLE_COUNT)
            totals[:, :stop] += weights[:stop, None] * simulated
    is_non_negative = (quantiles[..., 0] >= 0).all(1)
    totals[is_non_negative] = np.maximum.accumulate(totals[is_non_negative], axis=1)
    return totals


def fit_correlations(quantiles: np.ndarray, targets: np.ndarray, effective_count: float) -> list[float]:
    """Return the correlation with the least quantile loss for the totals up to steps 2-3, 4-7, 8-15 and so on.

    Args:
        quantiles: `(windows, horizon, knots)` out-of-sample quantiles at `KNOT_LEVELS`.
        targets: `(windows, horizon)`, NaN where missing. A missing step is omitted from the totals.
        effective_count: The number of independent windows, which sets the shrinkage toward `DEFAULT_CORRELATION`.
    """
    window_count, horizon = targets.shape
    count = min(window_count, max(_MIN_FIT_WINDOWS, _MAX_FIT_STEPS // horizon))
    indices = np.linspace(0, window_count - 1, count).round().astype(int)
    quantiles, targets = quantiles[indices], targets[indices]
    observed_mask = np.isfinite(targets) & np.isfinite(quantiles).all(-1)
    quantiles, totals = np.where(observed_mask[..., None], quantiles, 0), np.where(observed_mask, targets, 0).cumsum(1)
    # Each loss is relative to the forecast's own spread, so that no series dominates.
    spreads = np.ptp(quantiles, axis=-1).cumsum(1)
    weights = observed_mask / np.where(spreads > 0, spreads, np.inf)
    octaves, losses = np.log2(np.arange(1, horizon + 1)).astype(int), []
    for correlation in _CORRELATIONS:
        errors = totals[..., None] - _simulate_totals(quantiles, _FIT_LEVELS, correlation, _FIT_SAMPLE_COUNT)
        pinball = np.maximum(_FIT_LEVELS * errors, (_FIT_LEVELS - 1) * errors).sum(-1)
        losses.append(np.bincount(octaves, (weights * pinball).sum(0))[1:])
    weight = effective_count / (effective_count + _PRIOR_WINDOWS) * (np.ptp(losses, axis=0) > 0)
    return (weight * _CORRELATIONS[np.argmin(losses, axis=0)] + (1 - weight) * DEFAULT_CORRELATION).round(3).tolist()


def _simulate_totals(quantiles: np.ndarray, levels: np.ndarray, correlation: float, sample_count: int) -> np.ndarray:
    """Return `(windows, horizon, levels)`. All windows share fixed samples, so a result depends on no other window."""
    window_count, horizon, _ = quantiles.shape
    scores = np.array([NormalDist().inv_cdf((rank + 0.5) / sample_count) for rank in range(sample_count)])
    noise = np.random.default_rng(0).standard_normal((horizon, sample_count // 2))
    latent = np.sqrt(correlation) * scores + np.sqrt(1 - correlation) * np.concatenate([noise, -noise[:, ::-1]], 1)
    # Ranks give every step the same stratified scores, which removes the sampling error of its mean.
    positions = np.interp(scores, _KNOTS, np.arange(len(_KNOTS)))[latent.argsort(1).argsort(1)]
    ranks = (levels * sample_count - 0.5).clip(0, sample_count - 1)
    lower, upper = np.floor(ranks).astype(int), np.ceil(ranks).astype(int)
    result = np.empty((window_count, horizon, len(levels)))
    batch_size = _BATCH_VALUES // sample_count
    for start in range(0, window_count, batch_size):
        rows, totals = slice(start, start + batch_size), 0.0
        for step in range(horizon):
            interpolation = (1 - np.abs(positions[step] - np.arange(len(_KNOTS))[:, None])).clip(0)
            totals = totals + quantiles[rows, step] @ interpolation
            ordered = np.sort(totals)
            result[rows, step] = ordered[:, lower] + (ranks - lower) * (ordered[:, upper] - ordered[:, lower])
    return result
