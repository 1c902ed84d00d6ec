"""Losses over the observed targets only."""

import torch
from torch import Tensor

from hf_ts.layers.normalization import safe_divide, to_bounded_float32

POINT_LOSSES = ("mae", "mse", "wmape")


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where the broadcast `mask` is True, or 0 if it is all False."""
    mask = mask.expand_as(values)
    return values.where(mask, 0.0).sum() / mask.sum().clamp(min=1)


def compute_point_loss(name: str, forecast: Tensor, target: Tensor, mask: Tensor, scale: Tensor) -> Tensor:
    """Return the loss `name`. `mae` and `mse` divide errors by `scale`; `wmape` divides by the sum of |target|."""
    error = forecast - target
    if name == "wmape":
        return safe_divide(compute_masked_mean(error.abs(), mask), compute_masked_mean(target.abs(), mask)).float()
    error = to_bounded_float32(error / scale)
    return compute_masked_mean(error.square() if name == "mse" else error.abs(), mask)


def compute_pinball_loss(error: Tensor, level: float) -> Tensor:
    """Return the pinball loss of `error = target - quantile` at `level`."""
    return torch.maximum(level * error, (level - 1) * error)
