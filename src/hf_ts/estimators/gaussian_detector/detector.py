"""Anomaly scores from the conditional distributions of two Gaussian models."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hf_ts.data.series import SeriesSet
from hf_ts.estimators.gaussian_detector.estimation import (
    estimate_autocovariance,
    estimate_level_covariance,
    find_nonstationary_channels,
)
from hf_ts.layers.patching import count_patches, cut_patches

_MAX_SOLVE_ENTRIES = 2**22
# A value over 5 conditional standard deviations from its prediction is not used to predict the others.
_OUTLIER_ENERGY = 25.0
_OUTLIER_ROUNDS = 6
_BLOCK_GAIN_RATIO = 1.2


class Residuals(NamedTuple):
    """
    Attributes:
        block_errors: Each value minus its conditional mean with its whole block masked.
        point_energies: Each value's squared error, in conditional standard deviations, with only itself masked.
        imputed: The values, with each missing one replaced by its conditional mean.
    """

    block_errors: Tensor
    point_energies: Tensor
    imputed: Tensor


def impute_conditional_mean(values: Tensor, observed_mask: Tensor, precision: Tensor) -> Tensor:
    """Replace unobserved values by their conditional mean under a centered Gaussian.

    `values` and `observed_mask` are `(groups, vectors, size)`, and `precision` is `(groups, size, size)`.
    """
    imputed = values.where(observed_mask, 0.0)
    missing_counts = (~observed_mask).sum(-1) * observed_mask.any(-1)
    if not missing_counts.any():
        return imputed
    gradient = imputed @ precision
    # Systems of similar size are solved in one batch, padded with the identity.
    buckets = (2 * missing_counts.log2()).ceil()
    for bucket in buckets[missing_counts > 0].unique():
        size = int(missing_counts[buckets == bucket].max())
        identity = torch.eye(size, dtype=precision.dtype, device=precision.device)
        for batch in (buckets == bucket).nonzero().split(max(1, _MAX_SOLVE_ENTRIES // size**2)):
            group, vector = batch[:, :1], batch[:, 1:]
            indices = observed_mask[batch.unbind(1)].byte().topk(size, largest=False).indices
            is_padding = observed_mask[group, vector, indices]
            system = precision[group[..., None], indices[..., None], indices[:, None]]
            system = identity.where(is_padding[..., None] | is_padding[:, None], system)
            right_side = gradient[group, vector, indices] * ~is_padding
            imputed[group, vector, indices] -= torch.linalg.solve(system, right_side)
    return imputed


class GaussianDetector(nn.Module):
    """Two Gaussian models of standardized data, fitted in closed form.

    The window model of each channel predicts any part of a window from the rest. The level model is the joint
    distribution of the channels in one row, which detects a shift that fills a whole window. Both are float64,
    because the variances of a noise-free signal span more orders of magnitude than float32 resolves.

    Attributes:
        precision: `(channels, context, context)` inverse covariance of a window.
        block_covariance: `(channels, blocks, block_length, block_length)` of a block, given the rest of its window.
        level_precision: `(channels, channels)` inverse covariance of a row; 0 for a nonstationary channel.
    """

    precision: Tensor
    block_covariance: Tensor
    level_precision: Tensor

    def __init__(self, num_channels: int, context_length: int, num_blocks: int) -> None:
        super().__init__()
        self.block_length = count_patches(context_length, num_blocks)
        self.num_blocks = count_patches(context_length, self.block_length)
        window, block = (torch.eye(size, dtype=torch.float64) for size in (context_length, self.block_length))
        self.register_buffer("precision", window.repeat(num_channels, 1, 1))
        self.register_buffer("block_covariance", block.repeat(num_channels, self.num_blocks, 1, 1))
        self.register_buffer("level_precision", window.new_zeros(num_channels, num_channels))

    def fit(self, series: SeriesSet) -> None:
        """Fit both models to standardized `series`."""
        is_stationary, length = ~find_nonstationary_channels(series), self.precision.shape[1]
        self.set_autocovariance(estimate_autocovariance(series, length, is_stationary).to(self.precision.device))
        self._set_level_covariance(estimate_level_covariance(series, is_stationary, include_drift=False), is_stationary)

    def add_level_drift(self, series: SeriesSet) -> None:
        """Widen the level model by the drift within the standardized training `series`, which later rows will have."""
        is_stationary = self.is_stationary.cpu().numpy()
        self._set_level_covariance(estimate_level_covariance(series, is_stationary, include_drift=True), is_stationary)

    def _set_level_covariance(self, covariance: np.ndarray, is_stationary: np.ndarray) -> None:
        precision = np.zeros(self.level_precision.shape)
        precision[np.ix_(is_stationary, is_stationary)] = np.linalg.inv(covariance)
        self.level_precision.copy_(torch.from_numpy(precision))

    def set_autocovariance(self, autocovariance: Tensor) -> None:
        """Set the window model from `(channels, context)` covariances at lags 0 and up."""
        time = torch.arange(autocovariance.shape[1], device=autocovariance.device)
        covariance = autocovariance[:, (time[:, None] - time).abs()]
        self.precision.copy_(torch.cholesky_inverse(torch.linalg.cholesky(covariance)))
        indices = cut_patches(time + 1, self.block_length) - 1  # -1 pads the first block.
        blocks = self.precision[:, indices[..., None], indices[:, None]]
        identity = torch.eye(self.block_length, dtype=blocks.dtype, device=blocks.device)
        blocks = identity.where((indices[..., None] < 0) | (indices[:, None] < 0), blocks)
        self.block_covariance.copy_(torch.linalg.inv(blocks))

    @property
    def block_indices(self) -> Tensor:
        """`(context,)` block of each step. The first block may be shorter than the others."""
        steps_from_end = torch.arange(self.precision.shape[1], device=self.precision.device).flip(0)
        return self.num_blocks - 1 - steps_from_end // self.block_length

    @property
    def block_std(self) -> Tensor:
        """`(channels, 1, context)` standard deviation of a value's error with its block masked."""
        return self.block_covariance.diagonal(dim1=2, dim2=3).flatten(1)[:, None, -self.precision.shape[1] :].sqrt()

    @property
    def is_stationary(self) -> Tensor:
        """`(channels,)` mask of the channels in the level model."""
        return self.level_precision.diagonal() > 0

    def forward(self, values: Tensor, observed_mask: Tensor) -> Residuals:
        """Return the window model's residuals. Arguments and results are `(channels, batch, context)`.

        An outlier biases the predictions of its neighbors. Likely outliers are therefore masked too,
        and each value keeps the smaller of its errors with and without them.
        """
        diagonal = self.precision.diagonal(dim1=1, dim2=2)[:, None]
        imputed = impute_conditional_mean(values, observed_mask, self.precision)
        gradient, block_errors = self._compute_block_errors(imputed)
        errors, energies = block_errors, gradient.square() / diagonal
        inlier_mask = observed_mask
        for _ in range(_OUTLIER_ROUNDS):
            outlier_mask = self._find_outliers(gradient.square() / diagonal, gradient * block_errors)
            if not outlier_mask.any():
                break
            inlier_mask = inlier_mask & ~outlier_mask
            is_unchanged = ~outlier_mask.any(-1, keepdim=True)  # Such a window needs no new solution.
            imputed = impute_conditional_mean(imputed, inlier_mask | is_unchanged, self.precision)
            gradient, block_errors = self._compute_block_errors(imputed)
        if inlier_mask is not observed_mask:
            excess = values - imputed
            block_errors = excess + block_errors
            errors = errors.where(errors.abs() < block_errors.abs(), block_errors)
            energies = energies.minimum((excess + gradient / diagonal).square() * diagonal)
        return Residuals(errors * observed_mask, energies * observed_mask, values.where(observed_mask, imputed))

    def compute_level_distances(self, values: Tensor, observed_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's squared Mahalanobis distance, and its decrease if each channel were left out.

        The arguments are `(..., channels)`, and the results `(...)` and `(..., channels)`.
        """
        invertible = self.level_precision + torch.diag(~self.is_stationary)
        shape = (1, -1, values.shape[-1])
        rows = impute_conditional_mean(values.reshape(shape), observed_mask.reshape(shape), invertible[None])
        gradient = (rows @ self.level_precision).view_as(values)
        return torch.linalg.vecdot(rows.view_as(values), gradient), gradient.square() / invertible.diagonal()

    def _compute_block_errors(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of the negative log-likelihood, and each block's error given the other blocks."""
        gradient = values @ self.precision
        errors = cut_patches(gradient, self.block_length).transpose(1, 2) @ self.block_covariance
        return gradient, errors.transpose(1, 2).flatten(2)[..., -values.shape[-1] :]

    def _find_outliers(self, point_gains: Tensor, block_terms: Tensor) -> Tensor:
        """Return a mask of the values, or else the block, whose removal reduces a window's distance most."""
        point_gain = point_gains.amax(-1, keepdim=True).clamp(min=2 * _OUTLIER_ENERGY)
        block_gain, block_index = cut_patches(block_terms, self.block_length).sum(-1).max(-1, keepdim=True)
        use_block = block_gain > 2 * self.block_length + _BLOCK_GAIN_RATIO * point_gain
        return (self.block_indices == block_index).where(use_block, point_gains > point_gain / 2)
