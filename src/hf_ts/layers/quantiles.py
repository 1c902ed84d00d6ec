"""Probabilistic forecasts before calibration, and the head that gives a network's prediction interval."""

from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_ts.layers.losses import compute_pinball_loss

UPPER_LEVEL = 0.9
DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# The deciles of a normal distribution whose 0.9 quantile is 1.
DECILE_DISTANCES = tuple(NormalDist().inv_cdf(level) / NormalDist().inv_cdf(UPPER_LEVEL) for level in DECILES)


@torch.compiler.assume_constant_result
def compute_normal_score(level: float) -> float:
    """Return the standard normal quantile at `level`, which is a constant of a compiled graph."""
    return NormalDist().inv_cdf(level)


class QuantileForecast(NamedTuple):
    """A forecast in the data's units.

    Attributes:
        point: `(..., horizon)` median or mean.
        offsets: `(..., horizon, 9)` `DECILES` minus `point`, or None from a member that has no quantiles.
    """

    point: Tensor
    offsets: Tensor | None = None

    @classmethod
    def from_deciles(cls, point: Tensor, deciles: Tensor) -> QuantileForecast:
        return cls(point, deciles - point[..., None])


class PredictionInterval(NamedTuple):
    """An 80 % interval around a point forecast. Each tensor is `(..., horizon)`.

    Attributes:
        shift: The median minus the point forecast.
        lower_width, upper_width: The distances from the median to the 0.1 and 0.9 quantiles.
    """

    shift: Tensor
    lower_width: Tensor
    upper_width: Tensor

    def multiply_by(self, factor: Tensor) -> PredictionInterval:
        return PredictionInterval(*(tensor * factor for tensor in self))

    def to_offsets(self) -> Tensor:
        """Return the `(..., horizon, 9)` `DECILES` minus the point forecast, with a normal shape on each side."""
        distances = self.shift.new_tensor(DECILE_DISTANCES)
        widths = torch.where(distances < 0, self.lower_width[..., None], self.upper_width[..., None])
        return self.shift[..., None] + widths * distances

    def compute_loss(self, error: Tensor) -> Tensor:
        """Return the summed pinball loss of the three quantiles, given `error = target - point forecast`."""
        error = error - self.shift
        loss = compute_pinball_loss(error + self.lower_width, 1 - UPPER_LEVEL) + compute_pinball_loss(error, 0.5)
        return loss + compute_pinball_loss(error - self.upper_width, UPPER_LEVEL)


class QuantileHead(nn.Module):
    """Maps a network's features to a `PredictionInterval`, in multiples of the window's naive error."""

    def __init__(self, feature_width: int, prediction_length: int, point_is_median: bool) -> None:
        super().__init__()
        self.prediction_length, self.point_is_median = prediction_length, point_is_median
        output = nn.Linear(64, (2 if point_is_median else 3) * prediction_length)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.norm = nn.LayerNorm(feature_width, elementwise_affine=False)
        self.layers = nn.Sequential(nn.Linear(feature_width, 64), nn.ReLU(), output)

    def forward(self, features: Tensor) -> PredictionInterval:
        """Map `(..., feature_width)` to an interval of `(..., horizon)`."""
        outputs = self.layers(self.norm(features)).float().unflatten(-1, (-1, self.prediction_length))
        lower_width, upper_width = outputs[..., :2, :].clamp(-8.0, 4.0).exp().unbind(-2)
        shift = torch.zeros_like(lower_width) if self.point_is_median else outputs[..., 2, :]
        return PredictionInterval(shift, lower_width, upper_width)
