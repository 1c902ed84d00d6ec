"""The encoder that WinoTS pre-trains: window normalization, a backbone and pooling."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils import ModelOutput

from hf_ts.backbones import build_backbone
from hf_ts.errors import InputError
from hf_ts.layers.normalization import get_observed_mask, standardize_window
from hf_ts.layers.patching import count_patches, cut_patches
from hf_ts.models.winots.configuration_winots import WinoTSConfig


@dataclass
class WinoTSModelOutput(ModelOutput):
    """
    Attributes:
        last_hidden_state: `(batch, channels, tokens, width)`.
        pooler_output: `(batch, channels, width)`, pooled over the tokens that are not padding.
        loc, scale: `(batch, 1, channels)`: the mean and standard deviation that were removed from each window.
    """

    last_hidden_state: Tensor
    pooler_output: Tensor | None = None
    loc: Tensor | None = None
    scale: Tensor | None = None


class AttentionPooling(nn.Module):
    """Multi-head attention from one learned query (Table A2).

    With a fixed query, a head's key projection and query collapse into one vector, and its value projection can
    follow the weighted sum. So no token is ever projected. It is initialized as the mean over tokens, which it
    remains under an objective that does not pool.
    """

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(num_heads, width // num_heads))
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        nn.init.eye_(self.value.weight)
        nn.init.eye_(self.output.weight)

    def forward(self, tokens: Tensor, token_mask: Tensor) -> Tensor:
        """Pool `(batch, channels, tokens, width)` over the tokens where `token_mask` is True."""
        keys, values = (layer.weight.unflatten(0, self.query.shape) for layer in (self.key, self.value))
        projected_queries = torch.einsum("he,hew->hw", self.query, keys) / self.query.shape[1] ** 0.5
        scores = F.linear(tokens, projected_queries).mT.masked_fill(~token_mask[..., None, :], -torch.inf)
        pooled = scores.softmax(-1) @ tokens  # (batch, channels, heads, width)
        return self.output(torch.einsum("bchw,hew->bche", pooled, values).flatten(2))


class WinoTSEncoder(nn.Module):
    """Every WinoTS model keeps this as `encoder`, which lets `WinoTSModel` open the checkpoint of any of them.

    Attributes:
        token_span: Time steps in a token. Tokens are aligned to the end of the window.
    """

    def __init__(self, config: WinoTSConfig) -> None:
        super().__init__()
        self.normalize_windows = config.normalize_windows
        self.context_length = context = config.context_length
        self.backbone = build_backbone(config.backbone, context)
        self.width, self.num_tokens = self.backbone.width, self.backbone.num_tokens
        uses_patches = count_patches(context, config.backbone.patch_length) == self.num_tokens
        self.token_span = config.backbone.patch_length if uses_patches else count_patches(context, self.num_tokens)
        self.pooling = AttentionPooling(self.width, config.backbone.num_heads)

    def forward(self, values: Tensor, observed_mask: Tensor | None = None) -> WinoTSModelOutput:
        """Encode the last `context_length` steps of `(batch, time, channels)`. Shorter windows are padded."""
        values, observed_mask, loc, scale = self.normalize(*self.fit_to_context(values, observed_mask))
        tokens = self.backbone(values, observed_mask)
        token_mask = self.split_into_tokens(observed_mask).any(-1)
        # The softmax of an empty window needs one unmasked token.
        token_mask = token_mask | F.pad(~token_mask.any(-1, keepdim=True), (self.num_tokens - 1, 0))
        return WinoTSModelOutput(tokens, self.pooling(tokens, token_mask), loc, scale)

    def fit_to_context(self, values: Tensor, observed_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the values and mask, truncated or padded on the left to `context_length`. NaN is masked."""
        if values.ndim != 3:
            raise InputError(
                f"`past_values` has shape {tuple(values.shape)}, but it must be (batch, time, channels). "
                "For one series `x`, pass `x[None, :, None]`."
            )
        observed_mask = get_observed_mask(values, observed_mask)
        if padding := self.context_length - values.shape[1]:
            return F.pad(values, (0, 0, padding, 0)), F.pad(observed_mask, (0, 0, padding, 0))
        return values, observed_mask

    def normalize(self, values: Tensor, observed_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the backbone's input values with gaps imputed, its mask, and `(batch, 1, channels)` loc and scale."""
        if not self.normalize_windows:
            loc = torch.zeros_like(values[:, :1])
            return values.where(observed_mask, 0.0).float(), observed_mask, loc, loc + 1
        window = standardize_window(values.mT, observed_mask.mT)
        return window.standardized.mT, window.valid_mask.mT, window.mean.mT, window.std.mT

    def split_into_tokens(self, steps: Tensor) -> Tensor:
        """Reshape `(batch, context, channels)` to `(batch, channels, tokens, token_span)`, left-padded with 0."""
        return cut_patches(F.pad(steps.mT, (self.num_tokens * self.token_span - steps.shape[1], 0)), self.token_span)
