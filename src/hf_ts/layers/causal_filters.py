"""Weighted filters along the last axis, with one period for each series. Steps of weight 0 have no influence."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_WEIGHT = 1e-20


def compute_seasonal_means(
    values: Tensor, weights: Tensor, period: Tensor, decays: Sequence[float], horizon: int, doublings: int
) -> tuple[Tensor, Tensor]:
    """For each step, the exponentially weighted mean of earlier steps with the same phase.

    Args:
        values: `(series, rows, length)`.
        weights: Broadcasts to `values`.
        period: `(series, 1, 1)` integers. A period of 1 gives simple exponential smoothing.
        decays: For each row, or for all, the weight of a cycle relative to the next one.
        horizon: Steps after the end of `values`, over which the last cycle of means repeats.
        doublings: The mean covers `2 ** doublings` cycles.

    Returns:
        The means, which are 0 where no earlier step has weight, and the sums of weights. Both have the shape
        `(series, rows, length + horizon)`.
    """
    length = values.shape[-1]
    # Index 0 holds zeros, and indices before the start are clamped to it.
    sums = F.pad(torch.stack([values * weights, weights.expand_as(values)]), (1, 0))
    indices = torch.arange(length + horizon + 1, device=values.device)
    factors = torch.tensor(decays, dtype=values.dtype).to(values.device, non_blocking=True)[:, None]
    for doubling in range(doublings):
        lagged = (indices[: length + 1] - period * 2**doubling).clamp(min=0)
        sums = torch.addcmul(sums, sums.gather(-1, lagged.expand_as(sums)), factors)
        factors = factors.square()
    lagged = (indices[1:] - compute_seasonal_lags(period, length, horizon)).clamp(min=0)
    totals, total_weights = sums.gather(-1, lagged.expand(*sums.shape[:-1], -1))
    return totals / total_weights.clamp(min=MIN_WEIGHT), total_weights


def compute_seasonal_lags(period: Tensor, length: int, horizon: int) -> Tensor:
    """For each of `length + horizon` steps, the smallest positive multiple of `period` that leads into the history."""
    steps_ahead = torch.arange(-length, horizon, device=period.device).clamp(min=0)
    return (steps_ahead // period + 1) * period


def shift_steps(values: Tensor, lag: Tensor) -> Tensor:
    """Delay `(series, rows, length)` by `lag` steps, with zeros before the start."""
    indices = (torch.arange(1, values.shape[-1] + 1, device=values.device) - lag).clamp(min=0)
    return F.pad(values, (1, 0)).gather(-1, indices.expand_as(values))


def fill_forward(values: Tensor, observed_mask: Tensor, horizon: int) -> Tensor:
    """For each of `length + horizon` steps, the latest observed value before it, or 0."""
    positions = torch.arange(1, values.shape[-1] + 1, device=values.device)
    indices = F.pad(positions * observed_mask, (1, horizon - 1)).cummax(-1).values
    return F.pad(values, (1, 0)).gather(-1, indices.expand(*values.shape[:-1], -1))


def smooth_centered(values: Tensor, weights: Tensor, radius: Tensor) -> Tensor:
    """The weighted mean of the steps within `radius` of each step."""
    length = values.shape[-1]
    sums = _accumulate(values, weights)
    steps = torch.arange(length, device=values.device)
    return _average_range(sums, (steps - radius).clamp(min=0), (steps + radius + 1).clamp(max=length))


def estimate_trend(values: Tensor, weights: Tensor, period: Tensor) -> Tensor:
    """The centered moving average over one `period` of `(series, 1, length)`, extended linearly at both ends."""
    length = values.shape[-1]
    sums = _accumulate(values, weights)
    steps = torch.arange(length, device=values.device)
    first_start = (weights > 0).to(torch.uint8).argmax(-1, keepdim=True)
    last_start = (length - period).maximum(first_start)
    start = (steps - period // 2).clamp(first_start, last_start)
    earlier, later = (start - period).maximum(first_start), (start + period).minimum(last_start)
    means = _average_range(sums, steps.expand_as(start), (steps + period).clamp(max=length))
    slope = (means.gather(-1, later) - means.gather(-1, earlier)) / (later - earlier).maximum((period + 1) // 2)
    return means.gather(-1, start) + slope * (steps - start - (period - 1) / 2)


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean over the last axis, which is kept; 0 if all `weights` are 0."""
    return (values * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(min=MIN_WEIGHT)


def _accumulate(values: Tensor, weights: Tensor) -> Tensor:
    # Differences of float32 cumulative sums would lose the small values that follow large ones.
    return F.pad(torch.stack([values * weights, weights.expand_as(values)]).double().cumsum(-1), (1, 0))


def _average_range(sums: Tensor, start: Tensor, end: Tensor) -> Tensor:
    shape = (*sums.shape[:-1], -1)
    totals, total_weights = (sums.gather(-1, end.expand(shape)) - sums.gather(-1, start.expand(shape))).float()
    return totals / total_weights.clamp(min=1e-6)
