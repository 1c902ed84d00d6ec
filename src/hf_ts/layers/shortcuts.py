"""Data-dependent shortcuts for eager execution. A compiled or exported graph takes the general path instead."""

from collections.abc import Callable

import torch
from torch import Tensor


def can_skip(mask: Tensor) -> bool:
    """Return whether work for the True elements of `mask` can be skipped: there are none, and no graph is traced."""
    return not torch.compiler.is_compiling() and not mask.any()


def update_rows(target: Tensor, row_mask: Tensor, compute_rows: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `target`, `(..., time)`, with `compute_rows(*inputs)` in the rows where `row_mask`, `(...)`, is True.

    Eager execution computes only those rows, and modifies `target` in place.
    """
    if torch.compiler.is_compiling():
        return torch.where(row_mask[..., None], compute_rows(*inputs), target)
    if row_mask.any():
        target[row_mask] = compute_rows(*(tensor[row_mask] for tensor in inputs))
    return target
