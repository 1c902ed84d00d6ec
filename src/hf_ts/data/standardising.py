"""Standardization to mean 0 and standard deviation 1, of tensors and of a `SeriesSet`, with one test for constants."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import compute_series_means, compute_series_stds

# A standard deviation of at most this fraction of the absolute mean is float64 rounding error.
CONSTANT_TOLERANCE = 1e-14


def is_constant(std: Any, mean: Any) -> Any:
    """Return where `std` is only the rounding error of values near `mean`. Takes arrays or tensors; False for NaN."""
    return std <= CONSTANT_TOLERANCE * abs(mean)


def standardize_tensor(values: Tensor, observed_mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Standardize the last dimension in float64, which preserves a small signal on a large offset.

    Args:
        values: `(..., time)`.
        observed_mask: `(..., time)`, True for the values to use. Defaults to those that are not NaN.

    Returns:
        The standardized values, which are 0 where unobserved or constant, and the `(..., 1)` mean and population
        standard deviation. The standard deviation of a constant is exactly 0. All three are float64.
    """
    observed_mask = ~values.isnan() if observed_mask is None else observed_mask
    is_complete = not torch.compiler.is_compiling() and bool(observed_mask.all())
    values = values.double() if is_complete else values.double().where(observed_mask, 0.0)
    count = values.shape[-1] if is_complete else observed_mask.sum(-1, keepdim=True).clamp(min=1)
    mean = values.sum(-1, keepdim=True) / count
    centered = values - mean if is_complete else (values - mean).mul_(observed_mask)
    std = torch.linalg.vector_norm(centered, dim=-1, keepdim=True) / count**0.5
    std = std.masked_fill(is_constant(std, mean), 0.0)
    return centered * torch.where(std > 0, 1 / std, 0.0), mean, std


def compute_series_moments(series: SeriesSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(series, channels)` mean and population standard deviation, ignoring NaN.

    The standard deviation of a constant is exactly 0. Both are NaN for a channel with no observed value.
    """
    means, stds = compute_series_means(series, series.values), compute_series_stds(series)
    return means, np.where(is_constant(stds, means), 0.0, stds)


def standardize_series(series: SeriesSet, means: np.ndarray, stds: np.ndarray) -> SeriesSet:
    """Return `(values - means) / stds` for `(series, channels)` statistics. A std of 0 or NaN counts as 1."""
    values = series.values - np.repeat(means, series.lengths, axis=0)
    values /= np.repeat(np.where(stds > 0, stds, 1.0), series.lengths, axis=0)
    return replace(series, values=values)


def standardised(series: SeriesSet) -> SeriesSet:
    """Return each channel of each series with mean 0 and standard deviation 1. A constant channel becomes 0."""
    means, stds = compute_series_moments(series)
    return standardize_series(SeriesSet(series.values, series.offsets), means, np.where(stds > 0, stds, np.inf))
