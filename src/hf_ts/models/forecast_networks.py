"""Forecast networks, which map a normalized window to features and a point forecast."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch

from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_ts.backbones import Backbone, BackboneConfig, build_backbone
from hf_ts.errors import InputError


@dataclass(frozen=True)
class NetworkShape:
    """The sizes that `ForecastModel` requires. They override any lengths in the network's config.

    With `residual` the forecast is added to the ridge forecast, so it must be initialized to exactly zero.
    """

    context_length: int
    prediction_length: int
    num_side_features: int
    residual: bool


@dataclass
class NetworkInput:
    """A normalized window. Values are 0 where their mask is False.

    Attributes:
        values, observed_mask: `(batch, context, channels)`.
        side_features: `(batch, channels, features)` context and covariate features.
        target, target_mask: `(batch, horizon, channels)`: the normalized target, or with `use_anchor` the ridge
            forecaster's error. Set only in training mode, for the network's auxiliary loss.
    """

    values: Tensor
    observed_mask: Tensor
    side_features: Tensor
    target: Tensor | None = None
    target_mask: Tensor | None = None


@dataclass
class NetworkOutput:
    """The result of `ForecastNetwork.forward`.

    Attributes:
        forecast: `(batch, horizon, channels)`.
        features: `(batch, channels, feature_width)`, for the quantile head.
        loss: An auxiliary loss, added to the forecaster's.
        stages: `(batch, horizon, channels, stages)` intermediate forecasts.
    """

    forecast: Tensor
    features: Tensor
    loss: Tensor | None = None
    stages: Tensor | None = None


class ForecastNetwork(nn.Module):
    """The interface between `ForecastModel` and a method's network.

    Attributes:
        feature_width: The last dimension of `NetworkOutput.features`.
        mixes_channels: Whether one channel's forecast depends on the other channels.
        point_loss_weight: Weight of the forecaster's point loss relative to the auxiliary loss.
        cost: Approximate number of activations for one channel of one window, which sets inference batch sizes.
    """

    feature_width: int
    cost: int
    mixes_channels = False
    point_loss_weight = 1.0

    def forward(self, inputs: NetworkInput) -> NetworkOutput:
        raise NotImplementedError


def build_output_layer(width: int, length: int, residual: bool) -> nn.Linear:
    """Return a network's output layer, zero-initialized if `residual`."""
    layer = nn.Linear(width, length)
    if residual:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    return layer


# The networks of backbones that have a decoder instead of the linear head, by backbone name.
BACKBONE_NETWORKS: dict[str, Callable[[BackboneConfig, NetworkShape], ForecastNetwork]] = {}


class BackboneNetwork(ForecastNetwork):
    """A backbone and one linear head over all its tokens, shared by the channels."""

    def __init__(self, backbone: Backbone, shape: NetworkShape, head_dropout: float = 0.0) -> None:
        super().__init__()
        self.backbone = backbone
        self.feature_width = backbone.width
        self.cost = 8 * backbone.num_tokens * backbone.width
        self.mixes_channels = backbone.mixes_channels
        self.side = nn.Linear(shape.num_side_features, backbone.width, bias=False)
        nn.init.zeros_(self.side.weight)  # A pre-trained backbone initially receives unchanged inputs.
        self.dropout = nn.Dropout(head_dropout)
        self.head = build_output_layer(backbone.num_tokens * backbone.width, shape.prediction_length, shape.residual)

    def forward(self, inputs: NetworkInput) -> NetworkOutput:
        tokens = self.backbone.encode_conditioned(inputs.values, inputs.observed_mask, self.side(inputs.side_features))
        forecast = self.head(self.dropout(tokens.flatten(2)))  # (batch, channels, horizon)
        return NetworkOutput(forecast.transpose(1, 2), tokens[:, :, -1])


@singledispatch
def build_forecast_network(config: PreTrainedConfig, shape: NetworkShape) -> ForecastNetwork:
    """Return the network that `config` describes. A method adds its own with `@build_forecast_network.register`."""
    raise InputError(
        f"A {config.model_type!r} config describes no forecaster that can be wrapped. "
        "Use a BackboneConfig, ScalerConfig, WinoTSConfig, PatchTSTConfig or PatchTSMixerConfig."
    )


@build_forecast_network.register(BackboneConfig)
def _build_backbone_network(config: BackboneConfig, shape: NetworkShape) -> ForecastNetwork:
    if config.name in BACKBONE_NETWORKS:
        return BACKBONE_NETWORKS[config.name](config, shape)
    return BackboneNetwork(build_backbone(config, shape.context_length), shape)
