"""The regression, within each window, of a series on its known covariates."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.layers.normalization import safe_divide

_MAX_LOG_GAIN = 5.0
# Differencing correlates adjacent errors, which reduces the effective sample size.
_VARIANCE_INFLATION = 2.0


class WindowRegression:
    """A regression in first differences, centered in each seasonal phase, which removes level, trend and season.

    Coefficients are dimensionless: an effect is a log gain, or a shift relative to the window's mean absolute value.

    Args:
        values, observed_mask: `(batch, channels, time)`.
        design: `(batch, covariates, time)`, centered and without NaN.
        is_multiplicative: Whether non-negative windows use gains. Other windows always use shifts.
    """

    def __init__(
        self,
        values: Tensor,
        observed_mask: Tensor,
        design: Tensor,
        season_length: int,
        is_multiplicative: Tensor | bool,
    ) -> None:
        self.observed_mask, self.design = observed_mask, design
        self.observed_count = observed_mask.sum(-1, keepdim=True).clamp(min=1).double()
        values = values.where(observed_mask, 0.0)
        self.scale = self._compute_mean(values.abs())
        self.relative_values = safe_divide(values, self.scale)
        self.is_multiplicative = (values >= 0).all(-1, keepdim=True) & (self.scale > 0) & is_multiplicative
        # With many zeros the logarithm must be nearly linear for a gain to estimate the ratio of means.
        self.log_offset = 0.05 + 10 * self._compute_mean(values == 0)

        self.period = season_length if values.shape[-1] >= 2 * season_length else 1
        pair_mask = observed_mask[..., 1:] & observed_mask[..., :-1] & (self.scale > 0)
        self.pair_mask = self._split_seasons(pair_mask[:, :, None].double())
        self.phase_counts = self.pair_mask.sum(-2, keepdim=True).clamp(min=1)
        self.degrees_of_freedom = (self.phase_counts - 1).sum((-2, -1))
        self.design_differences = self.compute_differences(design[:, None])  # (batch, channels, covariates, steps)
        self.gram = self.design_differences @ self.design_differences.mT

    def compute_differences(self, values: Tensor) -> Tensor:
        """Return the first differences of `(batch, channels, n, time)` at observed pairs, centered in each phase."""
        differences = self._split_seasons(values.diff()) * self.pair_mask
        phase_means = differences.sum(-2, keepdim=True) / self.phase_counts
        return differences.addcmul_(phase_means, self.pair_mask, value=-1).flatten(-2)

    def compute_effects(self, coefficients: Tensor, design: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(batch, channels, time)` gain and shift of `(batch, channels, covariates)` coefficients."""
        effect = coefficients @ design
        gain = (effect * self.is_multiplicative).clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN).exp()
        return gain, effect * (self.scale * ~self.is_multiplicative)

    def compute_base(self, coefficients: Tensor) -> Tensor:
        """Return `relative_values` without the effects of `coefficients`."""
        gain, shift = self.compute_effects(coefficients, self.design)
        return (self.relative_values - safe_divide(shift, self.scale)) / gain

    def compute_residuals(self, coefficients: Tensor) -> Tensor:
        """Return the `(batch, channels, 1, steps)` differences of the base, in the units of an effect."""
        base = self.compute_base(coefficients)
        offset_base = base + self.log_offset * self._compute_mean(base)
        # The divisor is the mean derivative with respect to a log gain.
        log_base = offset_base.log() / self._compute_mean(base / offset_base)
        return self.compute_differences(log_base.where(self.is_multiplicative, base)[:, :, None])

    def compute_likelihood(self, coefficients: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the precision, and the precision times the mode, of the likelihood linearized at `coefficients`."""
        residuals = self.compute_residuals(coefficients)
        degrees_of_freedom = (self.degrees_of_freedom - len(variance)).clamp(min=1)
        noise_variance = _VARIANCE_INFLATION * residuals.square().sum(-1) / degrees_of_freedom
        # Without this floor, collinear covariates on noise-free data give a singular system.
        noise_variance = noise_variance + 1e-8 * (self.gram.diagonal(dim1=-2, dim2=-1) * variance).sum(-1, keepdim=True)
        weight = torch.where(noise_variance > 0, 1 / noise_variance, 0.0)
        score = (residuals @ self.design_differences.mT)[:, :, 0] + multiply_matrix_vector(self.gram, coefficients)
        return self.gram * weight[..., None], score * weight

    def solve_coefficients(self, mean: Tensor, variance: Tensor, num_iterations: int) -> Tensor:
        """Return each window's MAP coefficients under a normal prior, by Gauss-Newton iterations from `mean`."""
        coefficients = mean.expand(*self.scale.shape[:2], -1)
        for _ in range(num_iterations):
            precision, score = self.compute_likelihood(coefficients, variance)
            gradient = score - multiply_matrix_vector(precision, mean)
            coefficients = mean + variance * solve_with_prior(precision, variance, gradient)
        return coefficients

    def _compute_mean(self, values: Tensor) -> Tensor:
        return (values * self.observed_mask).sum(-1, keepdim=True) / self.observed_count

    def _split_seasons(self, values: Tensor) -> Tensor:
        return F.pad(values, (-values.shape[-1] % self.period, 0)).unflatten(-1, (-1, self.period))


def multiply_matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector[..., None, :]).sum(-1)


def solve_with_prior(precision: Tensor, variance: Tensor, right_side: Tensor) -> Tensor:
    """Return `(I + precision @ diag(variance))^-1 @ right_side`, a form that allows a variance of 0."""
    identity = torch.eye(len(variance), dtype=precision.dtype, device=precision.device)
    if right_side.ndim == precision.ndim:
        return torch.linalg.solve(identity + precision * variance, right_side)
    return solve_with_prior(precision, variance, right_side[..., None])[..., 0]
