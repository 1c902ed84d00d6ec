"""The Transformer encoder (Vaswani et al., 2017), with independent channels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.backbones.attention import AttentionFunction, TransformerBlock
from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.layers.patching import count_patches, cut_patches_with_mask


def compute_positional_encoding(tokens: Tensor) -> Tensor:
    """Return the `(length, width)` position table for `(..., length, width)` tokens."""
    length, width = tokens.shape[-2:]
    frequencies = 1e4 ** -(torch.arange(0, width, 2, device=tokens.device) / width)
    angles = torch.arange(length, device=tokens.device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].to(tokens.dtype)


class Transformer(Backbone):
    """Self-attention over each channel's patches. With `patch_length=1` there is one token per step, as published."""

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.patch_length = config.patch_length
        self.num_tokens = count_patches(context_length, config.patch_length)
        self.embedding = nn.Linear(2 * config.patch_length, config.width)
        self.dropout = nn.Dropout(config.dropout)
        blocks = [TransformerBlock(config, self.build_attention_function(config)) for _ in range(config.depth)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(config.width)

    def build_attention_function(self, config: BackboneConfig) -> AttentionFunction:
        """Return the attention function of one block. Subclasses override it."""
        return F.scaled_dot_product_attention

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        return self.encode_conditioned(values, observed_mask, values.new_zeros(values.shape[0], values.shape[2], 1))

    def encode_conditioned(self, values: Tensor, observed_mask: Tensor, condition: Tensor) -> Tensor:
        tokens = self.embedding(
            cut_patches_with_mask(values, observed_mask, self.patch_length)
        )  # (series, tokens, width)
        tokens = self.dropout(tokens + compute_positional_encoding(tokens) + condition.flatten(0, 1)[:, None])
        return self.norm(self.blocks(tokens)).unflatten(0, (values.shape[0], -1))
