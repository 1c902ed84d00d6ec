"""Standardization by the training data's channel statistics, for models that use the absolute level."""

import numpy as np
import torch
from torch import Tensor, nn

from hf_ts.data.series import SeriesSet
from hf_ts.data.standardising import CONSTANT_TOLERANCE, compute_series_moments
from hf_ts.errors import InputError

# Standardized values are clipped to this magnitude, so that their squares fit float32.
_MAX_MAGNITUDE = 1e6
# The standardized magnitude of any change in a channel that was constant in training.
_CONSTANT_CHANGE = 0.5


class ChannelNormalizer(nn.Module):
    """
    Attributes:
        loc, scale: `(channels,)` mean and standard deviation in training. The scale of a constant channel is 0.
    """

    loc: Tensor
    scale: Tensor

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        self.register_buffer("loc", torch.zeros(num_channels, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(num_channels, dtype=torch.float64))

    def fit(self, rows: np.ndarray) -> None:
        """Estimate the statistics of `(rows, channels)`, in which every channel has a value that is not NaN."""
        # Subtracting the maximum makes the mean of a constant exact, however many rows are summed.
        maxima = np.nanmax(rows, 0)
        means, stds = compute_series_moments(SeriesSet(rows - maxima, np.array([0, len(rows)])))
        is_constant = maxima - np.nanmin(rows, 0) <= CONSTANT_TOLERANCE * np.abs(maxima)
        self.loc.copy_(torch.from_numpy(maxima + means[0] * ~is_constant))
        self.scale.copy_(torch.from_numpy(stds[0] * ~is_constant))

    def forward(self, values: Tensor) -> Tensor:
        """Standardize `(..., channels)` in float64. NaN stays NaN."""
        self.check_channel_count(values.shape[-1])
        standardized = (values - self.loc).div_(self.scale.where(self.scale > 0, 1.0))
        standardized.clamp_(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        if (is_constant := self.scale == 0).any():
            change = standardized[..., is_constant]
            tolerance = max(CONSTANT_TOLERANCE, torch.finfo(values.dtype).eps) * self.loc[is_constant].abs()
            is_changed = change.abs() > tolerance
            standardized[..., is_constant] = (_CONSTANT_CHANGE * change.sign()).where(is_changed, 0 * change)
        return standardized

    def restore(self, standardized: Tensor) -> Tensor:
        """Convert `(..., channels)` back to the units of the training data."""
        return self.loc + self.scale * standardized

    def check_channel_count(self, channel_count: int) -> None:
        """Raise `InputError` unless `channel_count` is that of the training data."""
        if channel_count != len(self.loc):
            raise InputError(
                f"The data has {channel_count} channels, but this model was trained on {len(self.loc)}. "
                "Pass the channels of training, in the same order, or for a new head set `num_channels`."
            )
