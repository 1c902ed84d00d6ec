"""Informer's encoder (Zhou et al., 2021): ProbSparse attention, and distilling between its blocks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.backbones.attention import AttentionFunction
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.backbones.transformer import Transformer

SAMPLING_FACTOR = 5  # c in the paper


def compute_sample_size(length: int) -> int:
    return min(length, SAMPLING_FACTOR * max(1, math.ceil(math.log(length))))


class ProbSparseAttention(nn.Module):
    """Only the `c ln L` queries whose scores are furthest from uniform attend; the others get the mean value.

    That distance is estimated on `c ln L` keys: random ones in training, and evenly spaced ones otherwise, so that
    inference is deterministic.
    """

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length, sample_size = key.shape[2], compute_sample_size(key.shape[2])
        if self.training:
            key_indices = torch.randperm(length, device=key.device)[:sample_size]
        else:
            key_indices = torch.arange(sample_size, device=key.device) * length // sample_size
        scores = query.detach() @ key.detach()[:, :, key_indices].mT
        sparsity = scores.amax(-1) - scores.mean(-1)  # Eq. 4
        query_indices = sparsity.topk(compute_sample_size(query.shape[2]), sorted=False).indices
        query_indices = query_indices[..., None].expand(-1, -1, -1, query.shape[-1])
        attended = F.scaled_dot_product_attention(query.gather(2, query_indices), key, value)
        return value.mean(2, keepdim=True).expand_as(query).scatter(2, query_indices, attended)


class Distilling(nn.Module):
    """Halves the number of tokens (Eq. 5)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(width, width, kernel_size=3, padding=1)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.max_pool1d(F.elu(self.convolution(tokens.mT)), kernel_size=3, stride=2, padding=1).mT


class Informer(Transformer):
    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        for position in reversed(range(1, config.depth)):
            self.blocks.insert(position, Distilling(config.width))
            self.num_tokens = (self.num_tokens + 1) // 2

    def build_attention_function(self, config: BackboneConfig) -> AttentionFunction:
        return ProbSparseAttention()
