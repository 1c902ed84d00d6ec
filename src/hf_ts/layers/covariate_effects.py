"""Estimates the effect of known covariates on one window, in closed form."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.layers.causal_filters import compute_seasonal_means, compute_weighted_mean

# A flag marks closures if the chance of its zeros under independence is below `exp(-MIN_CLOSURE_EVIDENCE)`.
MIN_CLOSURE_EVIDENCE = 7.0
# Future covariates are clipped to this multiple of their largest past deviation.
MAX_EXTRAPOLATION = 1.5
CAUCHY_SCALE = 3.0
ROBUST_ITERATIONS = 2
# Terms with a t-statistic below about `2 * sqrt(SHRINKAGE)` tend to 0.
SHRINKAGE = 3.0


def standardize_covariates(covariates: Tensor, observed_mask: Tensor) -> Tensor:
    """Standardize `(series, covariates, length + horizon)` on the steps in `observed_mask`, `(series, 1, length)`.

    Missing values, and covariates that are constant on those steps, become 0.
    """
    is_finite = covariates.isfinite()
    weights = is_finite & F.pad(observed_mask, (0, covariates.shape[-1] - observed_mask.shape[-1]))
    covariates = covariates.double().where(is_finite, 0.0)
    covariates = covariates / (covariates.abs() * weights).amax(-1, keepdim=True).clamp(min=1e-300)
    covariates = covariates.clamp(-1e6, 1e6)
    centered = (covariates - compute_weighted_mean(covariates, weights.double())) * is_finite
    deviation = compute_weighted_mean(centered.square(), weights.double()).sqrt()
    standardized = (centered / deviation.clamp(min=1e-12) * (deviation > 1e-12)).float()
    limit = MAX_EXTRAPOLATION * (standardized.abs() * weights).amax(-1, keepdim=True)
    return standardized.clamp(-limit, limit)


def find_closures(covariates: Tensor, zero_mask: Tensor, observed_mask: Tensor) -> Tensor:
    """A `(series, 1, length + horizon)` mask of steps at which a covariate has an extreme that implies a value of 0."""
    length = observed_mask.shape[-1]
    signed = torch.cat([covariates, -covariates], dim=1)
    maximum = signed[..., :length].where(observed_mask, 0.0).amax(-1, keepdim=True)
    is_extreme = (signed >= maximum) & (maximum > 0)
    inside, outside = is_extreme[..., :length] & observed_mask, ~is_extreme[..., :length] & observed_mask
    inside_count = inside.sum(-1, keepdim=True)
    outside_rate = ((outside & zero_mask).sum(-1, keepdim=True) + 0.5) / (outside.sum(-1, keepdim=True) + 1)
    is_closure = (inside & zero_mask).sum(-1, keepdim=True) >= 0.99 * inside_count
    is_closure = is_closure & (outside_rate < 0.5) & (-inside_count * outside_rate.log() > MIN_CLOSURE_EVIDENCE)
    return (is_extreme & is_closure).any(1, keepdim=True)


def estimate_covariate_effects(values: Tensor, weights: Tensor, covariates: Tensor, period: Tensor) -> Tensor:
    """Regress `values` on the covariates, their magnitudes and their products with the seasonal profile.

    The same-phase mean is removed from both sides first, so a shared trend or season is not taken for an effect.

    Args:
        values: `(series, 1, length)`, normalized.
        weights: 1 at observed steps and otherwise 0, with the shape of `values`.
        covariates: `(series, covariates, length + horizon)`, standardized.
        period: `(series, 1, 1)` season length.

    Returns:
        `(series, 3, length + horizon)`: the effect under AR(1) errors with weak terms shrunk to 0; that effect minus
        its same-phase mean; and the difference to it of the plain ridge estimate.
    """
    length = values.shape[-1]
    horizon = covariates.shape[-1] - length
    period = period.where(weights.sum(-1, keepdim=True) >= 1.8 * period, 1)
    profile, profile_weight = compute_seasonal_means(values, weights, period, [0.85], horizon, 3)
    # The part of the magnitude that is linear in the covariate is removed, which leaves 0 for a binary one.
    magnitudes = covariates.abs() - compute_weighted_mean(covariates[..., :length].abs(), weights)
    magnitudes = magnitudes - covariates * compute_weighted_mean((magnitudes * covariates)[..., :length], weights)
    interactions = covariates * (profile - compute_weighted_mean(values, weights)).clamp(-4, 4)
    terms = torch.cat([covariates, 0.5 * magnitudes, 0.3 * interactions], dim=1)
    filtered = terms - compute_seasonal_means(terms[..., :length], weights, period, [0.85], horizon, 3)[0]

    is_valid = weights * (profile_weight[..., :length] > 0)
    age = torch.arange(length - 1, -1, -1, device=values.device)
    row_weights = age_weights = (is_valid / (1 + age / 256).sqrt()).double()
    design, target = filtered[..., :length].double(), (values - profile[..., :length]).double()
    ridge, residuals = _solve_ridge(design, target, row_weights, torch.ones_like(design[..., :1]))

    # Cauchy weights keep outliers from dominating the fit.
    for _ in range(ROBUST_ITERATIONS):
        typical = compute_weighted_mean(residuals.abs(), row_weights) + 1e-3
        row_weights = age_weights / (1 + (residuals / (CAUCHY_SCALE * typical)).square())
        ridge, residuals = _solve_ridge(design, target, row_weights, torch.ones_like(ridge))

    previous = F.pad((residuals * is_valid).clamp(-4 * typical, 4 * typical), (1, -1))
    correlation = compute_weighted_mean(residuals * previous, row_weights) / (
        compute_weighted_mean(previous.square(), row_weights) + 1e-12
    )
    correlation = correlation.clamp(0, 0.95) * F.pad(is_valid, (1, -1))
    row_weights = row_weights.minimum(F.pad(row_weights.where(is_valid > 0, 1.0), (1, -1), value=1.0))
    design, target = (part - correlation * F.pad(part, (1, -1)) for part in (design, target))
    # Adaptive ridge: each penalty is the noise variance over the squared coefficient of the previous iteration.
    coefficients, residuals = _solve_ridge(design, target, row_weights, torch.full_like(ridge, 0.3))
    row_count = is_valid.sum(-1, keepdim=True)
    active_count = (design.abs() * is_valid > 1e-4).any(-1, keepdim=True).sum(1, keepdim=True)
    inflation = (row_count + 1) / (row_count - active_count).clamp(min=1)
    variance = compute_weighted_mean(residuals.square(), row_weights) * inflation
    for _ in range(2):
        penalties = SHRINKAGE * variance / (coefficients.square() + 1e-8) + 1e-5
        coefficients, _ = _solve_ridge(design, target, row_weights, penalties)
    coefficients, ridge = coefficients.mT.float(), ridge.mT.float()
    return torch.cat([coefficients @ terms, coefficients @ filtered, (ridge - coefficients) @ filtered], dim=1)


def _solve_ridge(design: Tensor, target: Tensor, weights: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """`(series, terms, 1)` coefficients and `(series, 1, length)` residuals."""
    weighted = design * weights
    gram = weighted @ design.mT + torch.diag_embed(penalties[..., 0])
    coefficients = torch.linalg.solve_ex(gram, weighted @ target.mT).result
    return coefficients, target - coefficients.mT @ design
