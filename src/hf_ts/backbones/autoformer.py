"""Autoformer's layers and encoder (Wu et al., 2021): series decomposition and auto-correlation."""

import math

import torch
from torch import Tensor, nn

from hf_ts.backbones.attention import MultiHeadAttention, build_feed_forward
from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.backbones.timemixer import build_moving_average_matrix
from hf_ts.layers.patching import count_patches, cut_patches_with_mask

LAG_FACTOR = 3  # c in the paper
MIN_TOKENS = 8


def decompose(series: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Return the seasonal and trend components of `(batch, time, width)` (Eq. 1)."""
    trend = build_moving_average_matrix(series.shape[1], window, series) @ series
    return series - trend, trend


def apply_auto_correlation(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Average `value` rolled by the `c ln L` lags of highest correlation between `query` and `key` (Eq. 6).

    The heads share their lags, as in the paper's fast form, but each window chooses its own.
    """
    length = query.shape[2]
    # Keys and values are truncated, or padded with zeros, to the queries' length.
    queries, keys, values = (torch.fft.rfft(part.float(), n=length, dim=2) for part in (query, key, value))
    correlation = torch.fft.irfft((queries * keys.conj()).mean((1, 3)), n=length) / length  # (batch, lags)
    top_correlations, lags = correlation.topk(min(length, max(1, int(LAG_FACTOR * math.log(length)))))
    weights = torch.zeros_like(correlation).scatter(1, lags, top_correlations.softmax(-1))
    # A weighted sum of rolls is a circular correlation too.
    return torch.fft.irfft(values * torch.fft.rfft(weights).conj()[:, None, :, None], n=length, dim=2).to(value.dtype)


class DecompositionBlock(nn.Module):
    """Residual branches that each end by splitting off the trend: Eq. 3, or with `attends_to_memory` Eq. 4."""

    def __init__(self, config: BackboneConfig, window: int, attends_to_memory: bool = False) -> None:
        super().__init__()
        self.window = window
        self.self_correlation = MultiHeadAttention(config, apply_auto_correlation)
        self.cross_correlation = MultiHeadAttention(config, apply_auto_correlation) if attends_to_memory else None
        self.feed_forward = build_feed_forward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the remaining seasonal component and the sum of the extracted trends."""
        season, trend = self._add_and_decompose(tokens, self.self_correlation(tokens))
        if self.cross_correlation is not None:
            season, branch_trend = self._add_and_decompose(season, self.cross_correlation(season, memory))
            trend = trend + branch_trend
        season, branch_trend = self._add_and_decompose(season, self.feed_forward(season))
        return season, trend + branch_trend

    def _add_and_decompose(self, tokens: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        return decompose(tokens + self.dropout(update), self.window)


class Autoformer(Backbone):
    """The encoder, which keeps the season and discards the trend. `hf_ts.models.autoformer` adds the decoder.

    With `patch_length=1` there is one token a step, as published. Patches shrink to leave at least 8 tokens, as a
    single token would be all trend.
    """

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.patch_length = max(1, min(config.patch_length, context_length // MIN_TOKENS))
        self.window = max(3, config.moving_average // self.patch_length)
        self.num_tokens = count_patches(context_length, self.patch_length)
        self.embedding = nn.Linear(2 * self.patch_length, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(DecompositionBlock(config, self.window) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        tokens = self.dropout(self.embedding(cut_patches_with_mask(values, observed_mask, self.patch_length)))
        for block in self.blocks:
            tokens, _ = block(tokens)
        return self.norm(tokens).unflatten(0, (values.shape[0], -1))
