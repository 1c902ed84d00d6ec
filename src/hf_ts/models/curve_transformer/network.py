"""The forecast network of the `base` checkpoint: normalization, curves, transformer and head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.backbones.curve_transformer import FUTURE_PATCHES, PAST_PATCHES, CurveTransformer, select_patches
from hf_ts.layers.causal_filters import compute_weighted_mean, fill_forward
from hf_ts.layers.covariate_effects import find_closures, standardize_covariates
from hf_ts.layers.curve_features import compute_features
from hf_ts.layers.losses import compute_masked_mean
from hf_ts.models.curve_transformer.head import CurveHead, StepForecast

MAX_NORMALIZED_VALUE = 1e4
MIN_EXPECTED_LOSS = 0.004
# A series' loss grows logarithmically beyond this multiple of its expected loss.
LOSS_SATURATION = 12.0
MEAN_LOSS_WEIGHT = 0.03


class Normalization(NamedTuple):
    """`value = (normalized * scale + location) * unit`, with float64 tensors of shape `(series, 1, 1)`."""

    unit: Tensor  # The largest magnitude, with the sign of the series' sum.
    location: Tensor
    scale: Tensor

    def normalize(self, values: Tensor) -> Tensor:
        normalized = (values / self.unit.where(self.unit != 0, 1.0) - self.location) / self.scale
        return normalized.clamp(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE).float()


def compute_normalization(values: Tensor, observed_mask: Tensor) -> Normalization:
    """The recency-weighted mean and absolute deviation of `(series, 1, length)` values, which are 0 where missing."""
    magnitude = values.abs().amax(-1, keepdim=True)
    scaled = values / magnitude.where(magnitude > 0, 1.0)
    sign = torch.where(scaled.sum(-1, keepdim=True) < -1e-9, -1.0, 1.0)
    scaled = scaled * sign
    age = torch.arange(values.shape[-1] - 1, -1, -1, device=values.device, dtype=torch.float64)
    weights = observed_mask / (1 + age / 32) ** 2
    # Deviations from the last value are exactly 0 for a constant series.
    last = fill_forward(scaled, observed_mask, 1)[..., -1:]
    location = last + compute_weighted_mean(scaled - last, weights)
    scale = compute_weighted_mean((scaled - location).abs(), weights)
    return Normalization(magnitude * sign, location, scale.where(scale > 1e-14, 0.2))


class CurveForecast(NamedTuple):
    """A normalized forecast, with what maps it to the units of the data."""

    steps: StepForecast
    normalization: Normalization
    closed_mask: Tensor  # (series, horizon, 1), True where a covariate implies a value of 0
    is_single_signed: Tensor  # (series, 1, 1), True if the history never crossed 0
    max_mean: Tensor  # (series, 1, 1), the normalized recent mean of an intermittent series, and otherwise infinite

    def denormalize(self, normalized: Tensor) -> Tensor:
        """Map `(series, horizon, columns)` to float64 values. A series that never crossed 0 is not forecast to."""
        unit, location, scale = self.normalization
        scaled = normalized.double() * scale + location
        scaled = scaled.masked_fill(self.closed_mask | (self.is_single_signed & (scaled < 0)), 0.0)
        return (scaled * unit).nan_to_num(nan=torch.nan)

    def get_quantiles(self) -> Tensor:
        """`(series, horizon, 9)` quantiles at the levels 0.1 to 0.9, in the units of the data."""
        quantiles = self.denormalize(self.steps.quantiles)
        return quantiles.where(self.normalization.unit >= 0, quantiles.flip(2))

    def get_mean(self) -> Tensor:
        """`(series, horizon)` means, in the units of the data.

        The mean of an intermittent series lies in the tail beyond the 0.9 quantile, which the network overestimates.
        So it exceeds the series' recent mean only as far as the average of the quantiles does.
        """
        limit = self.steps.quantiles.mean(2, keepdim=True).maximum(self.max_mean)
        return self.denormalize(self.steps.mean.minimum(limit))[..., 0]

    def compute_loss(self, future_values: Tensor) -> Tensor:
        """The training loss on `(series, horizon)` targets, which are NaN where missing.

        A series contributes `quantile_loss / expected_loss + log(expected_loss)`. The minimum over `expected_loss` is
        the logarithm of the expected quantile loss, so easy and hard series count equally.
        """
        quantiles, mean, expected_loss = self.steps
        is_target = future_values.isfinite()[..., None] & ~self.closed_mask & (self.normalization.unit != 0)
        targets = self.normalization.normalize(future_values[..., None].double()).where(is_target, 0.0)
        weights = is_target / (torch.arange(targets.shape[1], device=targets.device)[:, None] + 6.0).sqrt()
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-6)
        errors = targets - quantiles
        levels = torch.arange(1, 10, device=targets.device) / 10
        quantile_loss = (2 * weights * errors * (levels - 1.0 * (errors < 0))).sum(1).mean(1)
        unit = (weights * expected_loss).sum((1, 2)) + MIN_EXPECTED_LOSS
        losses = LOSS_SATURATION * (quantile_loss / unit / LOSS_SATURATION).log1p() + unit.log()
        mean_errors = (targets - mean) / unit.detach()[:, None, None]
        mean_loss = (weights * F.huber_loss(mean_errors, torch.zeros_like(mean), "none", delta=30.0)).sum((1, 2))
        mean_loss = 100 * (mean_loss / 100).log1p()
        return compute_masked_mean(losses + MEAN_LOSS_WEIGHT * mean_loss, is_target.any(1)[:, 0])


class CurveNetwork(nn.Module):
    """Forecasts univariate series of any length, seasons and horizon."""

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__()
        self.context_length = context_length
        self.backbone = CurveTransformer(config, context_length)
        self.curve_head = CurveHead(config.width)

    def forward(self, values: Tensor, horizon: int, seasons: Tensor, covariates: Tensor | None = None) -> CurveForecast:
        """
        Args:
            values: `(series, length)`, NaN where missing. The latest `context_length` steps are read.
            horizon: The number of steps to forecast.
            seasons: `(series, 2)` integers, the short and the long season; 1 means none.
            covariates: `(series, length + horizon, covariates)`, NaN where missing.
        """
        length = min(values.shape[1], self.context_length)
        past_patches, future_patches = select_patches(PAST_PATCHES, length), select_patches(FUTURE_PATCHES, horizon)
        past_length, future_length = sum(past_patches), sum(future_patches)
        left_padding, padded_horizon = max(past_length - length, 0), max(future_length, horizon)
        with torch.autocast(values.device.type, enabled=False):
            values = F.pad(values[:, None, -length:].double(), (left_padding, 0), value=torch.nan)
            observed_mask = values.isfinite()
            closed_mask = observed_mask.new_zeros(values.shape[0], 1, horizon)
            if covariates is not None:
                padding = (left_padding, padded_horizon - horizon)
                covariates = F.pad(covariates[:, -length - horizon :].mT.double(), padding, value=torch.nan)
                closures = find_closures(standardize_covariates(covariates, observed_mask), values == 0, observed_mask)
                observed_mask = observed_mask & ~closures[..., :-padded_horizon]
                closed_mask = closures[..., -padded_horizon:][..., :horizon]
                covariates = standardize_covariates(covariates, observed_mask)
            values = values.where(observed_mask, 0.0)
            normalization = compute_normalization(values, observed_mask)
            normalized = normalization.normalize(values) * observed_mask
            zero_level = normalization.normalize(torch.zeros_like(values[..., :1]))
            features = compute_features(
                normalized, observed_mask, zero_level, seasons, past_length, padded_horizon, covariates
            )
        features = features._replace(step_features=features.step_features[..., : past_length + future_length])
        tokens, steps = self.backbone.encode(features, past_patches, future_patches)
        forecast = self.curve_head(tokens[:, len(past_patches) :], steps[:, past_length:], features, future_patches)
        is_single_signed = (values * normalization.unit.sign() >= 0).all(-1, keepdim=True)
        forecast = StepForecast._make(part[:, :horizon] for part in forecast)
        is_intermittent = 2 * (observed_mask & (values == 0)).sum(-1, keepdim=True) > observed_mask.sum(
            -1, keepdim=True
        )
        max_mean = torch.where(is_intermittent, 0.0, torch.inf)  # The recent mean is the location.
        return CurveForecast(forecast, normalization, closed_mask.mT, is_single_signed, max_mean)
