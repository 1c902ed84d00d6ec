"""A forecaster's preprocessed input, and the conversion of future values between standardized and data units."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.layers.normalization import Window, safe_divide
from hf_ts.layers.quantiles import QuantileForecast
from hf_ts.layers.shortcuts import can_skip


class History(NamedTuple):
    """The context of a batch of forecasts.

    Attributes:
        values: `(batch, channels, context)` input values, NaN where missing.
        window: `values` without the covariates' effects and masked spikes, standardized.
        side_features: `(batch, channels, features)` context features, then covariate features.
        gain, shift: The covariates' future effects, which broadcast to `(batch, channels, horizon)`.
    """

    values: Tensor
    window: Window
    side_features: Tensor
    gain: Tensor
    shift: Tensor

    def to_data_units(self, standardized: Tensor) -> Tensor:
        """Convert a `(..., batch, channels, horizon)` forecast of `window` to data units, with covariate effects."""
        return (self.window.mean + self.window.std * standardized) * self.gain + self.shift

    def to_standard_units(self, future_values: Tensor) -> Tensor:
        """Invert `to_data_units`."""
        return safe_divide(remove_effects(future_values, self.gain, self.shift) - self.window.mean, self.window.std)


class LongHistory(NamedTuple):
    """The input of the members that read more than the network's context and handle covariates themselves.

    Attributes:
        values: `(batch, channels, time)` float64; NaN where missing, masked as a spike, or closed by a covariate.
        covariates: `(batch, known covariates, time + horizon)` as standardized numbers, or None.
        future_times: `(batch, horizon)` wall-clock times in days since 1970-01-01, or None.
    """

    values: Tensor
    covariates: Tensor | None = None
    future_times: Tensor | None = None

    def apply_constant_rule(self, forecast: QuantileForecast) -> QuantileForecast:
        """Replace the forecast of a constant history by that constant, with an interval of no width."""
        assert forecast.offsets is not None
        maximum = self.values.nan_to_num(-torch.inf).amax(-1, keepdim=True)
        is_constant = maximum == self.values.nan_to_num(torch.inf).amin(-1, keepdim=True)
        return QuantileForecast(maximum.where(is_constant, forecast.point), forecast.offsets * ~is_constant[..., None])


def crop_or_pad(values: Tensor, length: int) -> Tensor:
    """Return the last `length` steps of `(..., time)`, padded on the left with NaN if there are fewer."""
    start = values.shape[-1] - length
    return values[..., start:] if start >= 0 else F.pad(values, (-start, 0), value=torch.nan)


def skip_trailing_gaps(values: Tensor, min_length: int, season_length: int) -> tuple[Tensor, Tensor | None]:
    """Shift each row of `(..., time)` that ends in at least `min_length` missing values, by whole seasons.

    Returns:
        The values, and the `(..., 1)` shifts in steps, which are None if no row has such a gap.
    """
    if values.shape[-1] <= min_length or can_skip(has_gap := values[..., -min_length:].isnan().all(-1, True)):
        return values, None
    season_length = season_length if season_length < min_length else 1
    shifts = (~values.isnan()).flip(-1).byte().argmax(-1, keepdim=True) // season_length * season_length * has_gap
    indices = torch.arange(values.shape[-1], device=values.device) - shifts
    return values.gather(-1, indices.clamp(min=0)).masked_fill(indices < 0, torch.nan), shifts


def remove_effects(values: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Return `(values - shift) / gain`, and NaN where `gain` is 0, as the base value is then unidentified."""
    return (values - shift) / gain.where(gain > 0, torch.nan)
