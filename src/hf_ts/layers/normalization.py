"""A window's statistics and its standardized form."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.data.standardising import standardize_tensor
from hf_ts.layers.shortcuts import can_skip, update_rows

NUM_CONTEXT_FEATURES = 4
# A jump after a nearly constant period has an unbounded ratio to its scale. Squares of this limit fit float32.
MAX_RATIO = 1e12
_NOISE_STEPS = 13
_VOLATILITY_STEPS = 3
_VOLATILITY_THRESHOLD = 3.0


@dataclass
class Window:
    """A batch of context windows, with time as the last dimension.

    Attributes:
        standardized: `(..., time)` float32 with mean 0 and standard deviation 1. Gaps are imputed and padding is 0.
        observed_mask: True where the input had a value.
        valid_mask: True from the first observed value on; False marks left padding.
        mean, std: `(..., 1)` float64, over the observed values. `std` is 0 for a constant window.
    """

    standardized: Tensor
    observed_mask: Tensor
    valid_mask: Tensor
    mean: Tensor
    std: Tensor
    season_length: int

    @cached_property
    def values(self) -> Tensor:
        """The imputed window in the data's units, in float64."""
        return self.mean + self.std * self.standardized

    @cached_property
    def context_features(self) -> Tensor:
        """`(..., NUM_CONTEXT_FEATURES)` logarithms of scale-invariant statistics.

        They are `std` relative to the root mean square, the two values of `mean_absolute_difference`, and the mean
        absolute deviation of the latest differences relative to the mean absolute difference.
        """
        relative_std = safe_divide(self.std, torch.hypot(self.mean, self.std)).float().clamp(min=1e-3)
        valid_mask = self.valid_mask[..., -_NOISE_STEPS:-1]
        differences = self.standardized[..., -_NOISE_STEPS:].diff() * valid_mask
        count = valid_mask.sum(-1, keepdim=True)
        drift = differences.sum(-1, keepdim=True) / count.clamp(min=1)
        noise = ((differences - drift).abs() * valid_mask).sum(-1, keepdim=True)
        noise = (noise / self.mean_absolute_difference[..., :1] + 1) / (count + 1)
        return torch.cat([3 * relative_std.sqrt(), self.mean_absolute_difference, noise], dim=-1).log()

    @cached_property
    def mean_absolute_difference(self) -> Tensor:
        """`(..., 2)` mean absolute differences at lag 1 and at lag `season_length`, in units of `std`."""
        values, count = self.standardized, self.valid_mask.sum(-1)
        lags = (1, self.season_length if self.season_length < values.shape[-1] else 1)
        by_lag = {}
        for lag in set(lags):
            differences = (values[..., lag:] - values[..., :-lag]).abs_().mul_(self.valid_mask[..., :-lag])
            # One pseudo-observation of 1 keeps the mean positive and defined for a window shorter than the lag.
            by_lag[lag] = (differences.sum(-1) + 1) / ((count - lag).clamp(min=0) + 1)
        return torch.stack([by_lag[lag] for lag in lags], dim=-1)

    @property
    def volatility_ratio(self) -> Tensor:
        """`(..., 1)` mean of the last absolute differences over 3 times `mean_absolute_difference`; at least 1."""
        values, length = self.standardized, self.standardized.shape[-1]
        count = min(_VOLATILITY_STEPS, length - 1)
        lags = (1, self.season_length if self.season_length + count <= length else 1)
        differences = [values[..., -count:] - values[..., -count - lag : -lag] for lag in lags]
        ratios = torch.stack(differences, -1).abs().mean(-2) / self.mean_absolute_difference
        return (ratios.amin(-1, keepdim=True) / _VOLATILITY_THRESHOLD).clamp(min=1)

    def compute_naive_error(self, horizon: int) -> Tensor:
        """Return the `(..., horizon)` expected error, in the data's units, of naive or seasonal naive: the smaller."""
        trailing_gap = self.observed_mask.flip(-1).byte().argmax(-1, keepdim=True)
        steps = trailing_gap + torch.arange(1, horizon + 1, device=self.std.device)
        step_error, season_error = self.mean_absolute_difference.split(1, dim=-1)
        error = torch.minimum(step_error * steps.sqrt(), season_error * (steps / self.season_length).ceil().sqrt())
        # The last factor adds the estimation error of a random walk's drift.
        return self.std * (error * (1 + steps / self.valid_mask.sum(-1, keepdim=True).clamp(min=1)).sqrt())


def safe_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide by 1 where `denominator` is 0. An epsilon would make the result depend on the data's units."""
    return numerator / torch.where(denominator == 0, 1.0, denominator)


def to_bounded_float32(ratios: Tensor) -> Tensor:
    """Cast to float32, clipped at `MAX_RATIO`. NaN is preserved."""
    return ratios.clamp(-MAX_RATIO, MAX_RATIO).float()


def get_observed_mask(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return where `values` is not NaN and `mask`, if given, is True."""
    observed_mask = ~values.isnan()
    return observed_mask if mask is None else observed_mask & mask.bool()


def standardize_window(values: Tensor, observed_mask: Tensor, season_length: int = 1) -> Window:
    """Return the `Window` of `(..., time)` values, imputing those where `observed_mask` is False."""
    standardized, mean, std = standardize_tensor(values, observed_mask)
    standardized = standardized.float()
    if can_skip(~observed_mask):
        return Window(standardized, observed_mask, observed_mask, mean, std, season_length)
    time = torch.arange(values.shape[-1], device=values.device)
    valid_mask = time >= (~observed_mask).byte().argmin(-1, keepdim=True)
    has_gaps, impute = (valid_mask != observed_mask).any(-1), partial(_impute_gaps, season_length=season_length)
    standardized = update_rows(standardized, has_gaps, impute, standardized, observed_mask)
    valid_mask = valid_mask & observed_mask.any(-1, keepdim=True)
    return Window(standardized, observed_mask, valid_mask, mean, std, season_length)


def sum_by_phase(values: Tensor, season_length: int) -> Tensor:
    """Reduce `(..., time)` to `(..., season_length)` sums. Phase 0 is that of the first step after the window."""
    return F.pad(values, (-values.shape[-1] % season_length, 0)).unflatten(-1, (-1, season_length)).sum(-2)


def _impute_gaps(values: Tensor, observed_mask: Tensor, season_length: int) -> Tensor:
    """Forward-fill the seasonally adjusted values and add the seasonal means back. Left padding stays 0."""
    time = torch.arange(values.shape[-1], device=values.device)
    seasonal = sum_by_phase(values, season_length) / sum_by_phase(observed_mask.float(), season_length).clamp(min=1)
    seasonal = seasonal[..., (time - len(time)) % season_length]
    last_observed = time.where(observed_mask, -1).cummax(-1).values
    imputed = (values - seasonal).gather(-1, last_observed.clamp(min=0)) + seasonal
    return values.where(observed_mask | (last_observed < 0), imputed)


class WindowNormalization(nn.Module):
    """Selects the location and scale of a forecast network's input and output."""

    def fit(self, values: np.ndarray) -> None:
        """Estimate global statistics from the `(rows, channels)` training values. This class has none."""

    def forward(self, window: Window) -> tuple[Tensor, Tensor]:
        """Return the `(..., 1)` location and scale of each window."""
        return window.mean, window.std
