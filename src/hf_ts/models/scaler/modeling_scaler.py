"""SCALER's Algorithms 1 and 2."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_ts.backbones import build_backbone
from hf_ts.layers.losses import compute_masked_mean
from hf_ts.layers.matmul import Linear
from hf_ts.layers.patching import count_patches, cut_patches_with_mask
from hf_ts.models.checkpoint_io import use_load_options
from hf_ts.models.forecast_networks import (
    BackboneNetwork,
    ForecastNetwork,
    NetworkInput,
    NetworkOutput,
    NetworkShape,
    build_forecast_network,
)
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.scaler.configuration_scaler import ScalerConfig
from hf_ts.models.scaler.llm import fuse_operations
from hf_ts.models.scaler.refiners import build_refiner
from hf_ts.models.scaler.reward import RewardModel
from hf_ts.models.scaler.tokens import BlockDecoder, KeyValues, PatchEncoder, downscale_series, resize_series


class ScalerNetwork(ForecastNetwork):
    """Stage I forecasts a coarse shape; Stage II refines it, one block of tokens for each scale.

    Stage II treats each channel as a series of its own, so its tensors are `(series, ...)` with channels in the batch.
    """

    def __init__(self, config: ScalerConfig, shape: NetworkShape) -> None:
        super().__init__()
        self.config = config
        self.horizon = shape.prediction_length
        self.point_loss_weight = config.forecast_loss_weight
        scales = config.scales or []
        self.lengths = [self._compute_length(scale) for scale in scales]
        self.shape_length = self._compute_length(config.shape_scale or scales[0]) if config.use_shape else 0
        self.history_tokens, *future_tokens = (
            count_patches(length, config.patch_length)
            for length in (shape.context_length, self.shape_length, *self.lengths)
        )
        num_tokens = self.history_tokens + sum(future_tokens)

        self.shape_forecaster = None
        if config.use_shape:
            backbone = build_backbone(config.shape_config, shape.context_length)
            self.shape_forecaster = BackboneNetwork(backbone, replace(shape, prediction_length=self.shape_length))
            self.mixes_channels = backbone.mixes_channels
            fuse_operations(backbone)
        self.refiner = build_refiner(config, num_tokens)
        width = self.refiner.width
        self.encoder = PatchEncoder(config, width, self.refiner.get_word_embeddings())
        self.side_projection = nn.Linear(shape.num_side_features, width, bias=False)
        self.scale_embeddings = nn.ParameterList(0.1 * torch.randn(count, width) for count in future_tokens[1:])
        self.readout = nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), Linear(width, width))
        self.adds_shape = config.use_shape and config.use_shortcuts
        self.decoders = nn.ModuleList(
            BlockDecoder(length, config.patch_length, width, shape.residual or self.adds_shape)
            for length in self.lengths
        )
        self.reward = RewardModel(config.num_candidates, width, self.horizon) if config.num_candidates > 1 else None

        self.feature_width = self.shape_forecaster.feature_width if self.shape_forecaster else width
        self.cost = num_tokens * self.refiner.cost * config.num_candidates
        self.cost += self.shape_forecaster.cost if self.shape_forecaster else 0

    def forward(self, inputs: NetworkInput) -> NetworkOutput:
        batch, _, channels = inputs.values.shape
        target = None
        if inputs.target is not None and inputs.target_mask is not None:
            target = _flatten_channels(inputs.target), _flatten_channels(inputs.target_mask)
        stages, losses, shape, features = [], [], None, None

        if self.shape_forecaster is not None:
            output = self.shape_forecaster(inputs)
            shape, features = _flatten_channels(output.forecast), output.features
            stages.append(resize_series(shape, self.horizon))
            if target is not None and self.config.shape_loss_weight:
                coarse, observed_mask = downscale_series(*target, self.shape_length, self.config.downscaling)
                losses.append(
                    self.config.shape_loss_weight
                    * compute_masked_mean(self._compute_error(shape - coarse), observed_mask)
                )

        if self.training or self.config.num_steps:
            rows = slice(self.config.refined_per_batch if self.training and self.adds_shape else None)
            key_values = self.encoder.project_prototypes(self.refiner.get_word_embeddings())
            patches = cut_patches_with_mask(inputs.values, inputs.observed_mask, self.config.patch_length)[rows]
            if shape is not None:
                # With the shortcut Stage I has a direct gradient, which that of Eq. 17 would dominate.
                shape_input = shape[rows].detach() if self.adds_shape else shape[rows]
                patches = torch.cat([patches, self._build_patches(shape_input)], dim=1)
            context = self.encoder(patches, key_values)  # Z_I, then Encoding(S^1)
            if features is None:
                features = context.mean(1).view(batch, channels, -1)
            blocks = self._refine_blocks(context, self.side_projection(inputs.side_features.flatten(0, 1)[rows]))
            refined_target = None if target is None else (target[0][rows], target[1][rows])
            refined = self._decode_blocks(blocks, stages[0][rows] if self.adds_shape else None, refined_target, losses)
            if refined_target is not None and self.config.refine_loss_weight:
                losses.append(
                    self.config.refine_loss_weight * self._compute_refinement_loss(blocks, *refined_target, key_values)
                )
            if len(context) < batch * channels:
                refined = [torch.cat([forecast, stages[0][len(context) :]]) for forecast in refined]
            stages += refined

        assert features is not None
        forecasts = torch.stack(stages, dim=-1).unflatten(0, (batch, channels)).transpose(1, 2)
        loss = torch.stack(losses).sum() if losses else None
        return NetworkOutput(forecasts[..., -1], features, loss, None if self.training else forecasts)

    def _refine_blocks(self, context: Tensor, condition: Tensor) -> list[Tensor]:
        """Eq. 15 and 16. Returns a `(series, candidates, tokens, width)` block for each step.

        A step's input is the previous block upsampled to the new length, and its output is a residual on it.
        """
        num_candidates = self.config.num_candidates
        refine_block = self.refiner.prefill(context, num_candidates)
        # Without Stage I, the last patch of the history replaces the shape.
        block = context[:, self.history_tokens if self.shape_length else -1 :, :] + condition[:, None]
        block = block[:, None] if self.reward is None else block[:, None] + self.reward.candidate_embeddings[:, None]
        blocks = []
        for embedding in list(self.scale_embeddings)[: None if self.training else self.config.num_steps]:
            old_length, new_length = block.shape[2], len(embedding)
            indices = (2 * torch.arange(new_length, device=block.device) + 1) * old_length // (2 * new_length)
            block = block[:, :, indices] + embedding
            block = block + self.readout(refine_block(block.flatten(0, 1))).view_as(block)
            blocks.append(block)
        return blocks

    def _decode_blocks(
        self, blocks: list[Tensor], baseline: Tensor | None, target: tuple[Tensor, Tensor] | None, losses: list[Tensor]
    ) -> list[Tensor]:
        """Return the best candidate's `(series, horizon)` forecast after each step (Eq. 18). Appends to `losses`."""
        forecasts = []
        for block, decoder in zip(blocks, self.decoders, strict=False):
            # The earlier decoders learn from detached inputs: they give stage forecasts and leave Eq. 20 as it is.
            maybe_detach = (lambda tensor: tensor) if decoder is self.decoders[-1] else Tensor.detach
            forecast = resize_series(decoder(maybe_detach(block).flatten(0, 1)), self.horizon).view(
                *block.shape[:2], -1
            )
            forecasts.append(forecast if baseline is None else forecast + maybe_detach(baseline)[:, None])
        if target is not None:
            errors = [self._compute_error(forecast - target[0][:, None]) * target[1][:, None] for forecast in forecasts]
            losses += [compute_masked_mean(error, target[1][:, None]) for error in errors[:-1]]
        if self.reward is None:
            return [forecast[:, 0] for forecast in forecasts]
        scores = self.reward(blocks[-1], forecasts[-1])
        if target is not None:
            losses.append(self.reward.compute_loss(scores, errors[-1].mean(-1), target[1].any(-1)))
        best_indices = scores.argmax(1)[:, None, None]
        return [forecast.take_along_dim(best_indices, dim=1)[:, 0] for forecast in forecasts]

    def _compute_refinement_loss(
        self, blocks: list[Tensor], target: Tensor, observed_mask: Tensor, key_values: KeyValues
    ) -> Tensor:
        """Eq. 17, over the tokens whose patch is fully observed."""
        losses = []
        for block, length in zip(blocks, self.lengths, strict=True):
            with torch.no_grad():  # Otherwise the encoder would collapse all patches to one token.
                patches = self._build_patches(*downscale_series(target, observed_mask, length, self.config.downscaling))
                tokens = self.encoder(patches, key_values)
            complete_mask = ~patches[..., self.config.patch_length :].any(-1)
            losses.append(
                compute_masked_mean(self._compute_error(block - tokens[:, None]).mean(-1), complete_mask[:, None])
            )
        return torch.stack(losses).sum()

    def _build_patches(self, values: Tensor, observed_mask: Tensor | None = None) -> Tensor:
        observed_mask = torch.ones_like(values, dtype=torch.bool) if observed_mask is None else observed_mask
        return cut_patches_with_mask(values[..., None], observed_mask[..., None], self.config.patch_length)

    def _compute_error(self, difference: Tensor) -> Tensor:
        return difference.float().square() if self.config.loss == "mse" else difference.float().abs()

    def _compute_length(self, scale: float) -> int:
        return math.ceil(round(scale * self.horizon, 6)) or 1


def _flatten_channels(values: Tensor) -> Tensor:
    """Reshape `(batch, time, channels)` to `(batch * channels, time)`."""
    return values.mT.flatten(0, 1)


build_forecast_network.register(ScalerConfig, ScalerNetwork)


class ScalerForPrediction(ForecastModel):
    """SCALER. `stage_outputs` holds Stage I's forecast and then that of each refinement step.

    Keywords are `LoadOptions` for the LLM, such as `token`, `device_map` and `trust_remote_code`.
    """

    config_class = ScalerConfig

    def __init__(self, config: ScalerConfig, **options: Any) -> None:
        with use_load_options(**options):
            super().__init__(config, config)
        if options.get("device_map") is not None and self.device.type != "meta":
            self.apply_device_map(options["device_map"])
