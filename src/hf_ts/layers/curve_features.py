"""The network inputs that are derived from a window's curves."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.layers.causal_filters import compute_weighted_mean
from hf_ts.layers.covariate_effects import estimate_covariate_effects
from hf_ts.layers.forecast_curves import (
    COMPONENT_COUNT,
    CURVE_COUNT,
    INDICATOR_COUNT,
    MAX_SMOOTHING_RADIUS,
    compute_curves,
)

CORRECTION_COUNT = COMPONENT_COUNT + 3
STEP_FEATURE_COUNT = CURVE_COUNT + CORRECTION_COUNT + INDICATOR_COUNT + 11
SERIES_FEATURE_COUNT = 3 * CURVE_COUNT + 14
MIN_ERROR = 1e-4  # In normalized units; float32 rounding errors are below it.


class CurveFeatures(NamedTuple):
    """`past` is the number of history steps that become tokens."""

    step_features: Tensor  # (series, STEP_FEATURE_COUNT, past + horizon)
    series_features: Tensor  # (series, SERIES_FEATURE_COUNT)
    observed_mask: Tensor  # (series, past)
    forecasts: Tensor  # (series, CURVE_COUNT, horizon)
    corrections: Tensor  # (series, CORRECTION_COUNT, horizon)
    prior_logits: Tensor  # (series, CURVE_COUNT, 1), higher for curves with a lower past error
    error_scale: Tensor  # (series, 1, 1), the past error of the best curves


def compress(values: Tensor) -> Tensor:
    """The signed logarithm `sign(x) * log(1 + |x|)`."""
    return values.abs().log1p().copysign(values)


def compute_features(
    values: Tensor,
    observed_mask: Tensor,
    zero_level: Tensor,
    seasons: Tensor,
    past_length: int,
    horizon: int,
    covariates: Tensor | None = None,
) -> CurveFeatures:
    """Compute the curves of a window and describe them.

    Args:
        values: `(series, 1, length)`, normalized, and 0 where `observed_mask` is False.
        observed_mask: Has the shape of `values`.
        zero_level: `(series, 1, 1)`, the normalized value of 0.
        seasons: `(series, 2)` short and long season lengths; 1 means none.
        past_length: The number of latest steps to describe, at most `length`. The curves read all steps.
        horizon: The number of future steps to describe.
        covariates: `(series, covariates, length + horizon)`, standardized.
    """
    length = values.shape[-1]
    weights = observed_mask.float()
    short = seasons[:, :1, None]
    if covariates is None:
        effects = values.new_zeros(values.shape[0], 3, length + horizon)
    else:
        effects = estimate_covariate_effects(values, weights, covariates, short)
        # The effect is measured from its recent mean, so removing it keeps the distance of the series from 0.
        recency = weights / torch.arange(length + 15, 15, -1, device=values.device) ** 2
        effect = effects[:, :1] - compute_weighted_mean(effects[:, :1, :length], recency)
        effects = torch.cat([effect, effects[:, 1:]], 1)
    adjusted = (values - effects[:, :1, :length]) * weights
    curves = compute_curves(adjusted, weights, zero_level, seasons, horizon + MAX_SMOOTHING_RADIUS)

    window = slice(length - past_length, length + horizon)
    effects = effects[..., window]
    forecasts = curves.forecasts[..., window] + effects[:, :1]
    corrections = torch.cat([curves.components[..., window], effects], 1)
    observation_count = weights.sum(-1, keepdim=True)
    values, weights = values[..., -past_length:], weights[..., -past_length:]
    time = torch.arange(-past_length, horizon, device=values.device)
    age = -1.0 - time[:past_length]

    # Mean absolute errors under three weightings of age. With few samples they tend to the error of the last value.
    is_scored = curves.available_mask[..., length - past_length : length] * weights
    age_weights = torch.stack([1 / (1 + age / 48), 1 / (1 + age / 8) ** 2, torch.ones_like(age)], 1)
    error_sums = ((forecasts[..., :past_length] - values).abs() * is_scored) @ age_weights
    weight_sums = is_scored @ age_weights
    prior_weights = (weight_sums + 1e-3) * 2 * 0.5 ** weight_sums[..., 2:].clamp(max=40)
    naive_errors = (error_sums[:, :1] + prior_weights[:, :1]) / (weight_sums[:, :1] + prior_weights[:, :1])
    errors = (error_sums + prior_weights * naive_errors) / (weight_sums + prior_weights) + MIN_ERROR
    prior_logits = -3 * errors[..., :1].log()
    prior = prior_logits.softmax(1)
    error_scale = (prior * errors[..., :1]).sum(1, keepdim=True)
    unit = error_scale + 0.01

    # Curves are described relative to the observed value or, where there is none, to their weighted mean.
    is_observed = F.pad(weights, (0, horizon))
    reference = torch.lerp((prior * forecasts).sum(1, keepdim=True), F.pad(values, (0, horizon)), is_observed)
    origin_level = forecasts[:, 1:2, past_length : past_length + 1]
    indicators = curves.indicators[..., window]
    in_error_units = [forecasts - reference, corrections, indicators[:, :2], reference - origin_level]
    height = (reference - zero_level).abs()
    phase = 2 * math.pi * (time % short) / short
    feature_blocks = [
        compress(torch.cat(in_error_units, 1) / unit),
        compress(reference),
        indicators[:, 2:].log1p(),
        is_observed,
        is_observed * (height < 1e-6),
        (-height / unit).exp(),
        ((height + 0.05) / ((origin_level - zero_level).abs() + 0.05)).log().clamp(-3, 3),
        phase.sin(),
        phase.cos(),
        torch.stack([1.0 * (time >= 0), (time + 1).clamp(min=1).log() / 3, 1 / (time + 0.5)]).expand(
            values.shape[0], -1, -1
        ),
    ]
    step_features = torch.cat(feature_blocks, 1)

    changes = (values - forecasts[:, :1, :past_length]) * is_scored[:, :1]
    scalars = [
        error_scale.log() / 2,
        observation_count.log1p() / 2 - 2,
        (observation_count / short).clamp(0.1, 30).log() / 2,
        short.log() / 2,
        seasons[:, 1:, None].log() / 3,
        1.0 * (short == 1),
        curves.detected_period.log() / 2,
        (curves.detection_score + 0.01).log(),
        compress(zero_level) / 2,
        1.0 * ((values - zero_level) * weights > -1e-6).all(-1, keepdim=True),
        compute_weighted_mean(1.0 * ((values - zero_level).abs() < 1e-6), weights),
        compute_weighted_mean(1.0 * (changes.abs() < 1e-6), weights),
        compute_weighted_mean((changes / unit).tanh(), weights) * 2,
        compress(compute_weighted_mean(effects[:, 1:2, :past_length].abs(), weights) / unit),
    ]
    relative_errors = compress(4 * (errors / error_scale).log()) / 2
    return CurveFeatures(
        step_features * ((time >= 0) | (is_observed > 0)),
        torch.cat([relative_errors.flatten(1), torch.cat(scalars, 1).flatten(1)], 1),
        weights[:, 0] > 0,
        forecasts[..., past_length:],
        corrections[..., past_length:],
        prior_logits,
        error_scale,
    )
