"""Equivalents of the torch operators that ONNX lacks, which replace them while a model is exported.

Each supports the arguments that this package passes, and is slower than the operator that it replaces.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class _Reduction(NamedTuple):
    values: Tensor


class _Solution(NamedTuple):
    result: Tensor


def _scan(combine: Callable[[Tensor, Tensor], Tensor], values: Tensor, dim: int) -> _Reduction:
    """The cumulative maximum or minimum, by doubling the shift."""
    values, length = values.movedim(dim, -1), values.shape[dim]
    for exponent in range((length - 1).bit_length()):
        shift = 2**exponent
        values = combine(values, torch.cat([values[..., :shift], values[..., :-shift]], -1))
    return _Reduction(values.movedim(-1, dim))


def _sort(values: Tensor, dim: int = -1) -> _Reduction:
    """Sort finite values and NaN, which comes last. ONNX does not define the rank of NaN."""
    ascending = values.masked_fill(values.isnan(), torch.inf).topk(values.shape[dim], dim, largest=False).values
    return _Reduction(ascending.masked_fill(ascending == torch.inf, torch.nan))


def _compute_nanmedian(values: Tensor, dim: int, keepdim: bool = False) -> _Reduction:
    rank = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    median = _sort(values, dim).values.gather(dim, rank)
    return _Reduction(median if keepdim else median.squeeze(dim))


def _compute_nanmean(values: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    is_nan = values.isnan()
    return values.masked_fill(is_nan, 0.0).sum(dim, keepdim=keepdim) / (~is_nan).sum(dim, keepdim=keepdim)


def _compute_hypot(first: Tensor, second: Tensor) -> Tensor:
    return (first.square() + second.square()).sqrt()


def _copy_sign(magnitude: Tensor, sign: Tensor) -> Tensor:
    return torch.where(sign < 0, -magnitude.abs(), magnitude.abs())


def _clamp(values: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """Give both bounds the dtype of `values`. The ONNX exporter rounds a number to float32, or converts only one."""
    if min is not None:
        values = values.maximum(torch.as_tensor(min, dtype=values.dtype, device=values.device))
    if max is not None:
        values = values.minimum(torch.as_tensor(max, dtype=values.dtype, device=values.device))
    return values


def _select(condition: Tensor, first: Tensor | float, second: Tensor | float) -> Tensor:
    """ONNX Runtime has no `Where` for Boolean values."""
    if isinstance(first, Tensor) and first.dtype == torch.bool:
        return (condition & first) | (~condition & second)
    return torch.where(condition, first, second)


def _add(values: Tensor, other: Tensor | float, **options: Any) -> Tensor:
    """The ONNX optimizer removes the addition of a number within 1e-8 of 0, such as the epsilon of a divisor."""
    if isinstance(other, float) and 0 < abs(other) <= 1e-8:
        return (values / other + 1) * other
    return values.add(other, **options)


def _solve(matrix: Tensor, right_side: Tensor) -> Tensor:
    """Gauss-Jordan elimination without pivoting, which is stable for this package's positive definite systems."""
    rows, size = torch.cat([matrix, right_side], -1), matrix.shape[-1]
    indices = torch.arange(size, device=matrix.device)[:, None]
    for index in range(size):
        pivot_row = rows[..., index : index + 1, :] / rows[..., index : index + 1, index : index + 1]
        rows = torch.where(indices == index, pivot_row, rows - rows[..., index : index + 1] * pivot_row)
    return rows[..., size:]


_REPLACEMENTS: dict[Callable, Callable] = {
    Tensor.cummax: partial(_scan, torch.maximum),
    Tensor.cummin: partial(_scan, torch.minimum),
    Tensor.clamp: _clamp,
    Tensor.sort: _sort,
    Tensor.nanmedian: _compute_nanmedian,
    Tensor.nanmean: _compute_nanmean,
    Tensor.copysign: _copy_sign,
    Tensor.copysign_: lambda magnitude, sign: magnitude.copy_(_copy_sign(magnitude, sign)),
    Tensor.__rsub__: lambda tensor, number: -tensor + number,  # The exporter fails on a float minus integers.
    torch.where: _select,
    Tensor.add: _add,
    F.adaptive_avg_pool1d: lambda values, size: F.adaptive_avg_pool1d(values.float(), size).to(values.dtype),
    torch.hypot: _compute_hypot,
    torch.linalg.solve: _solve,
    torch.linalg.solve_ex: lambda matrix, right_side: _Solution(_solve(matrix, right_side)),
}


class ExportableOperators(TorchFunctionMode):
    """A context in which the replacements are used."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(function, function)(*args, **kwargs or {})


def use_exportable_operators(forward: Callable) -> Callable:
    """Run a model's `forward` with `ExportableOperators` under `torch.export`, and otherwise unchanged."""

    @wraps(forward)
    def forward_for_export(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
            return forward(*args, **kwargs)
        with ExportableOperators():
            return forward(*args, **kwargs)

    return forward_for_export
