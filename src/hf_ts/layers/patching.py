"""Division of a window into non-overlapping patches."""

import torch
from torch import Tensor
from torch.nn import functional as F


def count_patches(length: int, patch_length: int) -> int:
    """Return the number of patches that `cut_patches` makes of `length` steps."""
    return -(-length // patch_length)


def cut_patches(series: Tensor, patch_length: int) -> Tensor:
    """`(..., length)` to `(..., patches, patch_length)`. Zeros pad the start, so the last patch is complete."""
    return F.pad(series, (-series.shape[-1] % patch_length, 0)).unflatten(-1, (-1, patch_length))


def cut_patches_with_mask(values: Tensor, observed_mask: Tensor, patch_length: int) -> Tensor:
    """`(batch, context, channels)` to `(batch * channels, patches, 2 * patch_length)`: values, then 1 where missing."""
    parts = (values, (~observed_mask).to(values.dtype))
    return torch.cat([cut_patches(part.mT.flatten(0, 1), patch_length) for part in parts], dim=-1)
