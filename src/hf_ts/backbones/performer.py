"""Performer (Choromanski et al., 2021): attention in linear time through FAVOR+."""

import math

import torch
from torch import Tensor, nn

from hf_ts.backbones.attention import AttentionFunction
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.backbones.transformer import Transformer


def sample_orthogonal_rows(count: int, width: int) -> Tensor:
    """Return `(count, width)` rows that are each standard normal, and orthogonal within each block of `width`."""
    blocks = [nn.init.orthogonal_(torch.empty(width, width, dtype=torch.float32)) for _ in range(-(-count // width))]
    return torch.cat(blocks)[:count] * torch.randn(count, width).norm(dim=1, keepdim=True)


class RandomFeatureAttention(nn.Module):
    """Estimates the softmax kernel by the positive features `exp(w . x - |x|^2 / 2)` (Lemma 1).

    The directions `w` are drawn once and saved with the weights, so that inference is deterministic.
    """

    directions: Tensor

    def __init__(self, head_width: int, num_features: int) -> None:
        super().__init__()
        self.register_buffer("directions", sample_orthogonal_rows(num_features, head_width))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key = (part * part.shape[-1] ** -0.25 for part in (query, key))
        log_key = self.directions @ key.mT - key.square().sum(-1)[..., None, :] / 2  # (batch, heads, features, tokens)
        # Eq. 4 as two softmaxes, which can neither overflow nor divide by zero. A query's own norm cancels.
        feature_weights = (query @ self.directions.T + log_key.logsumexp(-1)[..., None, :]).softmax(-1)
        return feature_weights @ (log_key.softmax(-1) @ value)


class Performer(Transformer):
    def build_attention_function(self, config: BackboneConfig) -> AttentionFunction:
        head_width = max(1, config.width // max(1, config.num_heads))
        # The paper's error bound requires d ln d features.
        return RandomFeatureAttention(head_width, max(16, round(head_width * math.log(head_width))))
