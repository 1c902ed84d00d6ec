"""Turns future tokens into curve weights, corrections and quantiles."""

from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.backbones.curve_transformer import FUTURE_PATCHES, PATCH_LENGTHS, STEP_WIDTH, group_patches
from hf_ts.layers.curve_features import CORRECTION_COUNT, CurveFeatures
from hf_ts.layers.forecast_curves import CURVE_COUNT

QUANTILE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
QUANTILE_SCORES = tuple(NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS)
MAX_STEPS = sum(FUTURE_PATCHES)
HIDDEN_WIDTH = 96
OFFSET_WIDTH = 8
# Curve weights, correction weights, gaps between quantiles, then the residual, spread, mean and expected loss.
OUTPUT_SIZES = (CURVE_COUNT, CORRECTION_COUNT, 8, 1, 1, 1, 1)


class StepForecast(NamedTuple):
    """Tensors of shape `(series, horizon, 1)`, except `quantiles`, which has a column for each level."""

    quantiles: Tensor
    mean: Tensor
    expected_loss: Tensor


class CurveHead(nn.Module):
    """A per-step MLP that reads the step's features and its patch's token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.token_projection = nn.Linear(width, HIDDEN_WIDTH)
        self.offset_projections = nn.ModuleList(nn.Linear(width, length * OFFSET_WIDTH) for length in PATCH_LENGTHS)
        self.step_projection = nn.Linear(STEP_WIDTH + OFFSET_WIDTH, HIDDEN_WIDTH, bias=False)
        self.hidden = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.readout = nn.Linear(HIDDEN_WIDTH, sum(OUTPUT_SIZES))
        nn.init.zeros_(self.readout.weight)
        nn.init.zeros_(self.readout.bias)

    def forward(self, tokens: Tensor, steps: Tensor, features: CurveFeatures, patches: tuple[int, ...]) -> StepForecast:
        """Forecast in normalized units from the future's `tokens` and `steps`.

        Curves that extend beyond `steps` are combined with the mean outputs of the last patch.
        """
        groups = group_patches(patches)
        shared, offsets = [], []
        for (length, _), group in zip(groups, tokens.split([count for _, count in groups], dim=1), strict=True):
            shared.append(self.token_projection(group)[:, :, None].expand(-1, -1, length, -1).flatten(1, 2))
            projection = self.offset_projections[PATCH_LENGTHS.index(length)]
            offsets.append(projection(group).unflatten(2, (length, -1)).flatten(1, 2))
        hidden = torch.cat(shared, 1) + self.step_projection(torch.cat([steps, torch.cat(offsets, 1)], 2))
        outputs = self.readout(hidden + F.gelu(self.hidden(F.gelu(hidden)))).float()
        extra_count = features.forecasts.shape[-1] - outputs.shape[1]
        if extra_count:
            outputs = torch.cat(
                [outputs, outputs[:, -patches[-1] :].mean(1, keepdim=True).expand(-1, extra_count, -1)], 1
            )
        logits, weights, gaps, residual, log_spread, mean_offset, log_loss = outputs.split(OUTPUT_SIZES, dim=2)

        error_scale = features.error_scale
        spread = error_scale * log_spread.clamp(-12, 10).exp()
        mixture = ((logits + features.prior_logits.mT).softmax(2) * features.forecasts.mT).sum(2, keepdim=True)
        # Corrections vanish when a curve has been exact.
        correction = (weights * features.corrections.mT).sum(2, keepdim=True) * error_scale / (error_scale + 0.005)
        median = mixture + 0.3 * correction + 0.3 * residual * error_scale
        lower, upper = (0.5 * spread * F.softplus(2 * gaps)).chunk(2, dim=2)
        quantiles = torch.cat([median - _accumulate(lower).flip(2), median, median + _accumulate(upper)], 2)
        mean = quantiles.mean(2, keepdim=True).detach() + 0.3 * mean_offset * (spread.detach() + error_scale)
        expected_loss = error_scale * log_loss.clamp(-12, 10).exp()
        return StepForecast(_widen_extrapolation(quantiles) if extra_count else quantiles, mean, expected_loss)


def _accumulate(gaps: Tensor) -> Tensor:
    """The cumulative sum over 4 columns, for which the `cumsum` kernel of a GPU is slow."""
    first, second, third, fourth = gaps.unbind(2)
    second = first + second
    third = second + third
    return torch.stack([first, second, third, third + fourth], 2)


def _widen_extrapolation(quantiles: Tensor) -> Tensor:
    """Beyond `MAX_STEPS`, continue the power law by which the interval width grew from the second to the last third."""
    third = MAX_STEPS // 3
    widths = (quantiles[:, third:MAX_STEPS, -1] - quantiles[:, third:MAX_STEPS, 0]).unflatten(1, (2, third)).mean(2)
    exponent = (((widths[:, 1:] + 1e-9) / (widths[:, :1] + 1e-9)).log() / 0.51).clamp(0, 1)  # log(2.5 / 1.5) = 0.51
    steps = torch.arange(1, quantiles.shape[1] + 1, device=quantiles.device)
    median = quantiles[..., 4:5]
    return median + (quantiles - median) * ((steps / MAX_STEPS).clamp(min=1) ** exponent)[..., None]
