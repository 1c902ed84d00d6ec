"""Estimates that are pooled over all training windows: closure values, level effects and the prior of the effects.

`values` is `(windows, channels, time)`, NaN where missing. `design` is `(windows, covariates, time)`, centered in time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_ts.estimators.covariate_regression.window_regression import (
    WindowRegression,
    multiply_matrix_vector,
    solve_with_prior,
)

# A value that no covariate takes. It is finite, as a checkpoint with NaN or infinity is rejected.
SENTINEL = 3e38
MAX_LEVELS = 64  # Rarer levels of a known covariate share one effect.
_MIN_CLOSURE_FRACTION, _MAX_CLOSURE_P_VALUE = 0.98, 1e-4
_ADDITIVE_PENALTY = 1.1  # Gains scale with a series and keep it positive, so shifts must fit 10 % better.
_MIN_RELATIVE_STD = 0.1  # Of a new series' coefficient around the pooled mean.
_LEVEL_EFFECT_VARIANCE = 10  # A weak prior, as level indicators are collinear.


class EffectPrior(NamedTuple):
    """The kind of effect, and the `(covariates,)` mean and variance of the coefficients."""

    is_multiplicative: bool
    mean: Tensor
    variance: Tensor


def center_in_time(values: Tensor) -> Tensor:
    """Subtract the mean over the last dimension, ignoring NaN."""
    return values - values.nanmean(-1, keepdim=True)


def find_closure_value(values: Tensor, covariate: Tensor) -> Tensor:
    """Return the value of a `(windows, 1, time)` covariate at which series are significantly often 0, or `SENTINEL`."""
    valid_mask = ~values.isnan() & ~covariate.isnan() & (values.nan_to_num() != 0).any(-1, keepdim=True)
    levels, indices, counts = covariate.expand_as(values)[valid_mask].unique(return_inverse=True, return_counts=True)
    if not 2 <= len(levels) <= MAX_LEVELS:
        return values.new_tensor(SENTINEL)
    zero_counts = indices[values[valid_mask] == 0].bincount(minlength=len(levels))
    other_zero_rates = (zero_counts.sum() - zero_counts + 1) / (counts.sum() - counts + 2)
    p_values = (other_zero_rates**zero_counts).where(zero_counts >= _MIN_CLOSURE_FRACTION * counts, 1.0)
    return levels[p_values.argmin()].where(p_values.min() < _MAX_CLOSURE_P_VALUE, SENTINEL)


def estimate_pooled_effects(values: Tensor, design: Tensor, season_length: int) -> Tensor:
    """Return the `(covariates,)` log gains of one weighted regression over all windows."""
    regression = WindowRegression(values, ~values.isnan(), design, season_length, is_multiplicative=True)
    residuals = regression.compute_residuals(design.new_zeros(*values.shape[:2], design.shape[1]))
    variances = residuals.square().sum(-1) / regression.degrees_of_freedom.clamp(min=1)
    median_variance = variances.where(variances > 0, torch.nan).nanmedian().nan_to_num(1.0)
    weights = (2 * median_variance / (variances + median_variance))[..., None]
    gram = (regression.gram * weights).sum((0, 1))
    score = (regression.design_differences * residuals * weights).sum((0, 1, 3))
    return _LEVEL_EFFECT_VARIANCE * solve_with_prior(gram, torch.full_like(score, _LEVEL_EFFECT_VARIANCE), score)


def estimate_effect_prior(
    values: Tensor, design: Tensor, season_length: int, degrees_of_freedom: Tensor
) -> EffectPrior:
    """Fit a multiplicative and an additive prior, and return the one whose base series has less total variation."""
    candidates = []
    for is_multiplicative in (True, False):
        regression = WindowRegression(values, ~values.isnan(), design, season_length, is_multiplicative)
        # One standard deviation of a covariate changes a series by at most about the series' standard deviation.
        relative_values = regression.relative_values.where(regression.observed_mask, torch.nan)
        max_variance = center_in_time(relative_values).square().nanmean().nan_to_num().expand(design.shape[1])
        coefficients = regression.solve_coefficients(0 * max_variance, max_variance, num_iterations=5)
        precision, score = (part.flatten(0, 1) for part in regression.compute_likelihood(coefficients, max_variance))
        mean, variance = _fit_random_effects(precision, score, max_variance, degrees_of_freedom)
        base = regression.compute_base(regression.solve_coefficients(mean, variance, num_iterations=2))
        total_variation = regression.compute_differences(base[:, :, None]).abs().sum().item()
        cost = total_variation * (1 if is_multiplicative else _ADDITIVE_PENALTY)
        candidates.append((cost, EffectPrior(is_multiplicative, mean, variance)))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _fit_random_effects(
    precision: Tensor, score: Tensor, max_variance: Tensor, degrees_of_freedom: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of the coefficients across windows, by Fisher scoring."""
    variance = max_variance
    for _ in range(12):
        weights, scores = solve_with_prior(precision, variance, precision), solve_with_prior(precision, variance, score)
        mean = _solve_adaptive_ridge(weights.sum(0), scores.sum(0), max_variance, degrees_of_freedom)
        diagonal = weights.diagonal(dim1=1, dim2=2)
        gradient = ((scores - multiply_matrix_vector(weights, mean)).square() - diagonal).sum(0)
        variance = (variance + (gradient / diagonal.square().sum(0)).nan_to_num()).clamp(min=0).minimum(max_variance)
    return mean, variance + (_MIN_RELATIVE_STD * mean) ** 2


def _solve_adaptive_ridge(precision: Tensor, score: Tensor, max_variance: Tensor, degrees_of_freedom: Tensor) -> Tensor:
    """Shrink to 0 each coefficient whose chi-square statistic is within two standard deviations of its null mean."""
    threshold, variance = degrees_of_freedom + 2 * (2 * degrees_of_freedom).sqrt(), max_variance
    for _ in range(20):
        mean = variance * solve_with_prior(precision, variance, score)
        variance = (4 * mean.square() / threshold).minimum(max_variance)
    return mean
