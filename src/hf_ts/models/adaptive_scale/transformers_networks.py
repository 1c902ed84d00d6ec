"""Forecast networks from transformers' own PatchTST and PatchTSMixer."""

from copy import deepcopy
from typing import Any

import transformers
from torch import nn
from transformers import PatchTSMixerConfig, PatchTSTConfig

from hf_ts.errors import InputError
from hf_ts.models.forecast_networks import (
    ForecastNetwork,
    NetworkInput,
    NetworkOutput,
    NetworkShape,
    build_forecast_network,
    build_output_layer,
)


class TransformersNetwork(ForecastNetwork):
    """The `model` and `head` of a transformers forecaster, as its config describes them, without input scaling.

    Args:
        class_name: The forecaster's name in transformers, which imports it on first access.
        output_name: The name of the head's last linear layer.
        overrides: Config fields to replace, in addition to the lengths, the scaling and the loss.
    """

    def __init__(
        self,
        config: PatchTSTConfig | PatchTSMixerConfig,
        shape: NetworkShape,
        class_name: str,
        output_name: str,
        mixes_channels: bool,
        **overrides: Any,
    ) -> None:
        super().__init__()
        if config.patch_length >= shape.context_length:
            raise InputError(
                f"`forecaster_config.patch_length` is {config.patch_length}, but it must be less than "
                f"`context_length`, which is {shape.context_length}."
            )
        config = deepcopy(config)
        config.update({"context_length": shape.context_length, "prediction_length": shape.prediction_length})
        # Its own scaling would cancel ours, and the forecaster owns the loss.
        config.update({"scaling": None, "loss": "mse", **overrides})
        self.mixes_channels = mixes_channels
        config.num_input_channels = self.channel_count = config.num_input_channels if mixes_channels else 1
        forecaster = getattr(transformers, class_name)(config)
        self.model: nn.Module = forecaster.model
        self.head: nn.Module = forecaster.head
        input_width = getattr(self.head, output_name).in_features
        setattr(self.head, output_name, build_output_layer(input_width, shape.prediction_length, shape.residual))
        self.feature_width = config.d_model

    def forward(self, inputs: NetworkInput) -> NetworkOutput:
        values = inputs.values
        batch, _, channels = values.shape
        if not self.mixes_channels:
            values = values.transpose(1, 2).flatten(0, 1)[..., None]
        elif channels != self.channel_count:
            raise InputError(
                f"The input has {channels} channels, but `forecaster_config.num_input_channels` is "
                f"{self.channel_count}. They must be equal for a network that mixes channels."
            )
        tokens = self.model(past_values=values).last_hidden_state
        forecast = self.head(tokens).transpose(1, 2).reshape(batch, channels, -1)
        return NetworkOutput(forecast.transpose(1, 2), tokens[:, :, -1].reshape(batch, channels, -1))


@build_forecast_network.register(PatchTSTConfig)
def build_patchtst_network(config: PatchTSTConfig, shape: NetworkShape) -> ForecastNetwork:
    overrides = {"share_embedding": True, "share_projection": True}
    network = TransformersNetwork(
        config, shape, "PatchTSTForPrediction", "projection", config.channel_attention, **overrides
    )
    network.cost = 8 * shape.context_length // config.patch_stride * max(config.d_model, config.ffn_dim)
    return network


@build_forecast_network.register(PatchTSMixerConfig)
def build_patchtsmixer_network(config: PatchTSMixerConfig, shape: NetworkShape) -> ForecastNetwork:
    # The config derives `num_patches` from its own `context_length`, which is replaced.
    patch_count = (shape.context_length - config.patch_length) // config.patch_stride + 1
    overrides = {"num_patches": patch_count, "prediction_channel_indices": None}
    network = TransformersNetwork(
        config, shape, "PatchTSMixerForPrediction", "base_forecast_block", config.mode == "mix_channel", **overrides
    )
    network.cost = 8 * patch_count * config.d_model * config.expansion_factor
    return network
