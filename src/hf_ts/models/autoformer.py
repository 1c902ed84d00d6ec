"""The complete Autoformer (Wu et al., 2021): its encoder, and the decoder that accumulates a trend."""

from torch import nn
from torch.nn import functional as F

from hf_ts.backbones import BackboneConfig
from hf_ts.backbones.autoformer import Autoformer, DecompositionBlock, decompose
from hf_ts.layers.patching import count_patches, cut_patches
from hf_ts.models.forecast_networks import (
    BACKBONE_NETWORKS,
    ForecastNetwork,
    NetworkInput,
    NetworkOutput,
    NetworkShape,
    build_output_layer,
)


class AutoformerNetwork(ForecastNetwork):
    """The decoder starts from the seasonal part of the window's second half, with zeros for the future (Eq. 2).

    It is half as deep as the encoder, as in the paper.
    """

    def __init__(self, config: BackboneConfig, shape: NetworkShape) -> None:
        super().__init__()
        self.shape = shape
        self.moving_average = config.moving_average
        self.encoder = Autoformer(config, shape.context_length)
        patch_length = self.encoder.patch_length
        self.future_tokens = count_patches(shape.prediction_length, patch_length)
        self.feature_width = config.width
        self.cost = 16 * (self.encoder.num_tokens + self.future_tokens) * config.width
        self.embedding = nn.Linear(patch_length, config.width)
        self.side = nn.Linear(shape.num_side_features, config.width, bias=False)
        self.blocks = nn.ModuleList(
            DecompositionBlock(config, self.encoder.window, attends_to_memory=True)
            for _ in range(max(1, config.depth // 2))
        )
        self.trend_heads = nn.ModuleList(
            build_output_layer(config.width, patch_length, shape.residual) for _ in self.blocks
        )
        self.norm = nn.LayerNorm(config.width)
        self.season_head = build_output_layer(config.width, patch_length, shape.residual)

    def forward(self, inputs: NetworkInput) -> NetworkOutput:
        values, observed_mask = inputs.values, inputs.observed_mask
        memory = self.encoder(values, observed_mask).flatten(0, 1)  # (series, tokens, width)
        season, _ = decompose(values, self.moving_average)
        recent = cut_patches(season[:, values.shape[1] // 2 :].mT.flatten(0, 1), self.encoder.patch_length)
        tokens = self.embedding(F.pad(recent, (0, 0, 0, self.future_tokens)))
        tokens = tokens + self.side(inputs.side_features).flatten(0, 1)[:, None]

        trends = []
        for block, head in zip(self.blocks, self.trend_heads, strict=True):
            tokens, trend = block(tokens, memory)
            trends.append(head(trend[:, -self.future_tokens :]))
        future = self.norm(tokens[:, -self.future_tokens :])
        forecast = sum(trends, self.season_head(future)).flatten(1)[:, : self.shape.prediction_length]
        forecast = forecast.unflatten(0, (len(values), -1)).mT  # (batch, horizon, channels)
        if not self.shape.residual:  # The trend starts from the window's mean, unless the ridge forecast replaces it.
            forecast = forecast + values.sum(1, keepdim=True) / observed_mask.sum(1, keepdim=True).clamp(min=1)
        features = future[:, 0] + trend[:, -self.future_tokens]
        return NetworkOutput(forecast, features.unflatten(0, (len(values), -1)))


BACKBONE_NETWORKS["autoformer"] = AutoformerNetwork
