"""WinoTS's classifier."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils import ModelOutput

from hf_ts.errors import InputError
from hf_ts.estimators.logit_blending import LogitBlender
from hf_ts.estimators.rocket_classifier import RocketClassifier, compute_segment_weights
from hf_ts.layers.channel_normalizer import ChannelNormalizer
from hf_ts.layers.dropout import Dropout
from hf_ts.layers.normalization import get_observed_mask, standardize_window
from hf_ts.models.modeling_utils import TimeSeriesModel
from hf_ts.models.winots.configuration_winots import WinoTSClassificationConfig
from hf_ts.models.winots.encoder import WinoTSEncoder

_WARP_KNOTS = 6


@dataclass
class WinoTSClassificationOutput(ModelOutput):
    """
    Attributes:
        loss: The cross-entropy, if there were labels.
        logits: `(batch, labels)`, in the order of `config.id2label`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None


class WinoTSForClassification(TimeSeriesModel):
    """Classifies cases of any length up to `context_length`. `Classifier` trains it.

    The logits are a weighted sum of the fine-tuned network's and, with `use_anchor`, a `RocketClassifier`'s. That one
    fits its training cases exactly and leaves no residual to learn, so training mode uses the network alone.
    """

    config_class = WinoTSClassificationConfig

    def __init__(self, config: WinoTSClassificationConfig) -> None:
        super().__init__(config)
        self.encoder = WinoTSEncoder(config)
        self.normalizer = ChannelNormalizer(config.num_channels)
        width = config.num_channels * self.encoder.width
        self.mixer = nn.Sequential()
        if config.mixer_width:
            self.mixer = nn.Sequential(
                *_build_mixing_layer(width, config.mixer_width, kernel_size=1),
                *_build_mixing_layer(config.mixer_width, config.mixer_width, kernel_size=3, dilation=4, padding=4),
            )
        self.dropout = Dropout(config.head_dropout)
        self.classifier = nn.Linear((config.mixer_width or width) * (1 + config.num_segments), config.num_labels)
        if config.use_anchor:
            self.rocket = RocketClassifier(
                config.num_channels,
                config.context_length,
                config.num_kernels,
                config.num_segments,
                config.num_labels,
                config.use_differences,
            )
        self.blender = LogitBlender()
        self.post_init()

    def freeze(self) -> None:
        self.encoder.pooling.requires_grad_(False)  # Unused here, but kept for `WinoTSModel`.
        self.encoder.backbone.requires_grad_(not self.config.linear_probe)

    def load_encoder_weights(self, encoder: WinoTSEncoder) -> None:
        """Copy the weights of a pre-trained encoder."""
        self.encoder.load_state_dict(encoder.state_dict())

    def forward(
        self, past_values: Tensor, past_observed_mask: Tensor | None = None, labels: Tensor | None = None
    ) -> WinoTSClassificationOutput:
        """Classify `(batch, time, channels)`. NaN counts as missing, and padding may be on either side."""
        values, valid_mask = self.preprocess_cases(past_values, past_observed_mask)
        if self.training:
            logits = self.compute_network_logits(augment_cases(values, valid_mask, self.config.distortion), valid_mask)
        else:
            rocket_weight, network_weight = self.blender.weights.tolist()
            logits = self.blender(
                self.rocket(values, valid_mask) if rocket_weight else 0.0,
                self.compute_network_logits(values, valid_mask) if network_weight else 0.0,
            )
        if labels is None:
            return WinoTSClassificationOutput(logits=logits)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.config.label_smoothing)
        return WinoTSClassificationOutput(loss, logits)

    def preprocess_cases(self, past_values: Tensor, past_observed_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return right-aligned, standardized and imputed `(batch, channels, context)` cases, and their valid mask."""
        length, observed = self.config.context_length, get_observed_mask(past_values, past_observed_mask)
        if past_values.ndim == 3:
            has_value = observed.any(-1)
            steps = torch.arange(has_value.shape[1], device=has_value.device)
            order = (steps - has_value.flip(1).byte().argmax(1, keepdim=True)) % len(steps)
            past_values, observed = (part.take_along_dim(order[..., None], 1) for part in (past_values, observed))
            if observed[:, :-length].any():
                raise InputError(
                    f"A case in `past_values` is longer than `context_length`, which is {length}. "
                    "Use `Classifier`, which downsamples such cases."
                )
        values, observed = self.encoder.fit_to_context(past_values, observed)
        window = standardize_window(self.normalizer(values).mT, observed.mT)
        return window.values.float() * window.valid_mask, window.valid_mask.any(1)

    def compute_network_logits(self, values: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the network's `(batch, labels)` logits for the result of `preprocess_cases`."""
        tokens = self.encoder.backbone(values.mT, valid_mask[..., None].expand_as(values.mT))
        token_mask = self.encoder.split_into_tokens(valid_mask[..., None]).any(-1)  # (batch, 1, tokens)
        mixed = self.mixer(tokens.mT.flatten(1, 2) * token_mask)  # (batch, width, tokens)
        pooled = mixed @ compute_segment_weights(token_mask[:, 0], self.config.num_segments)
        return self.classifier(self.dropout(pooled.flatten(1)))


def _build_mixing_layer(
    in_channels: int, out_channels: int, kernel_size: int, dilation: int = 1, padding: int = 0
) -> list[nn.Module]:
    return [
        nn.Conv1d(in_channels, out_channels, kernel_size, 1, padding, dilation),
        nn.BatchNorm1d(out_channels),
        nn.GELU(),
    ]


def augment_cases(values: Tensor, valid_mask: Tensor, strength: float) -> Tensor:
    """Apply a smooth random time warp, a small random crop and a random gain per channel to preprocessed cases."""
    if not strength:
        return values
    batch, channels, length = values.shape
    knots = strength * torch.randn(batch, 1, _WARP_KNOTS, device=values.device)
    speed = F.interpolate(knots, size=length, mode="linear", align_corners=True)[:, 0].exp()
    elapsed = (speed * F.pad(valid_mask[:, :-1], (1, 0))).cumsum(1)  # 0 up to each case's first step
    start_shift, end_shift = 0.15 * strength * torch.randn(2, batch, 1, device=values.device)
    relative_position = (start_shift + elapsed / elapsed[:, -1:].clamp(min=1e-6) * (1 + end_shift - start_shift)).clamp(
        0, 1
    )
    last_step = (valid_mask.sum(1, keepdim=True) - 1).clamp(min=0)
    source_positions = (length - 1 - (1 - relative_position) * last_step)[:, None].expand_as(values)
    warped = torch.lerp(
        values.gather(2, source_positions.long()),
        values.gather(2, source_positions.ceil().long()),
        source_positions.frac(),
    )
    gains = (0.5 * strength * torch.randn(batch, channels, 1, device=values.device)).exp()
    return warped * gains * valid_mask[:, None]
