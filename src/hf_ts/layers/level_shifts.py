"""Detection of a lasting jump to a level that a series never had, and removal of that jump from its history."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.layers.shortcuts import can_skip

_MIN_BLOCKS = 3  # On each side of the jump.
# In mean absolute differences of consecutive blocks. A random walk's two-block change has a deviation of 1.8.
_MIN_GAP = 8.0


def remove_level_shifts(values: Tensor, block_length: int) -> Tensor:
    """Return `(..., time)` with the values before a level shift moved to the level after it.

    Means over `block_length` steps, a season, are compared. A shift requires that all later blocks lie far outside the
    range of all earlier ones, so a recurring seasonal level is none, or that they are 0 and no earlier one is. A fall
    of a non-negative series scales the earlier values, and any other shift is added. The block of the jump is masked.
    """
    if values.shape[-1] < (2 * _MIN_BLOCKS + 1) * block_length:
        return values
    blocks = F.pad(values, (-values.shape[-1] % block_length, 0), value=torch.nan).unflatten(-1, (-1, block_length))
    is_complete = 2 * (~blocks.isnan()).sum(-1) > block_length
    means = blocks.nanmean(-1).where(is_complete, torch.nan)
    before, after = _summarize_preceding(means), (part.flip(-1) for part in _summarize_preceding(means.flip(-1)))
    (old_min, old_max, old_noise, old_level), (new_min, new_max, new_noise, new_level) = before, after
    gap, noise = torch.maximum(new_min - old_max, old_min - new_max), torch.maximum(old_noise, new_noise)
    is_discontinued = (new_min == 0) & (new_max == 0) & (old_min > 0)
    is_shift = (gap > _MIN_GAP * noise + 1e-9 * old_level.abs()) | is_discontinued
    gap, index = gap.where(is_shift & (old_level + new_level).isfinite(), 0.0).max(-1, keepdim=True)
    if can_skip(gap > 0):
        return values

    old_level, new_level, old_noise = (part.gather(-1, index) for part in (old_level, new_level, old_noise))
    is_fall = (new_level < old_level) & ~(values < 0).any(-1, keepdim=True)
    moved = torch.where(is_fall, values * (new_level / old_level), values + (new_level - old_level))
    ages = torch.arange(values.shape[-1] - 1, -1, -1, device=values.device)
    block_indices = means.shape[-1] - 1 - ages // block_length
    # A constant history, such as the zeros before a launch, would understate the variance at the new level.
    moved = moved.where((block_indices < index) & (old_noise > 0), torch.nan)
    return moved.where((gap > 0) & (block_indices <= index), values)


def _summarize_preceding(means: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the minimum, maximum and mean absolute difference of the earlier blocks, and the nearest ones' mean."""
    previous = F.pad(means, (_MIN_BLOCKS, -1), value=torch.nan)
    level = previous.unfold(-1, _MIN_BLOCKS, 1).mean(-1)
    differences, previous = previous.diff().abs()[..., _MIN_BLOCKS - 2 :], previous[..., _MIN_BLOCKS - 1 :]
    noise = differences.nan_to_num().cumsum(-1) / (~differences.isnan()).cumsum(-1)
    minimum, maximum = previous.nan_to_num(torch.inf).cummin(-1), previous.nan_to_num(-torch.inf).cummax(-1)
    return minimum.values, maximum.values, noise, level
