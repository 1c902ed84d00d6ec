"""A transformer over patches of closed-form forecasts. It is the backbone of the `base` checkpoint."""

from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.errors import InputError
from hf_ts.layers.curve_features import SERIES_FEATURE_COUNT, STEP_FEATURE_COUNT, CurveFeatures, compute_features

# Patch lengths, in order of their distance from the forecast origin.
PAST_PATCHES = (4,) * 4 + (8,) * 4 + (16,) * 5 + (32,) * 12
FUTURE_PATCHES = (4,) * 2 + (8,) * 3 + (16,) * 2 + (32,) * 10
PATCH_LENGTHS = (4, 8, 16, 32)
STEP_WIDTH = 48


def select_patches(patches: tuple[int, ...], step_count: int) -> tuple[int, ...]:
    """The shortest prefix of `patches` that covers `step_count` steps, or all of them."""
    return tuple(length for index, length in enumerate(patches) if sum(patches[:index]) < step_count)


def group_patches(patches: tuple[int, ...]) -> list[tuple[int, int]]:
    """The `(patch_length, patch_count)` of each run of equal lengths."""
    return [(length, len(list(run))) for length, run in groupby(patches)]


class PatchEmbedding(nn.Module):
    """Reduces each step to a width that is inversely proportional to `patch_length`, and joins the steps of a patch."""

    def __init__(self, patch_length: int, width: int) -> None:
        super().__init__()
        self.patch_length = patch_length
        step_width = min(32, 256 // patch_length)
        self.reduction = nn.Linear(STEP_WIDTH, step_width)
        self.projection = nn.Linear(step_width * patch_length, width)

    def forward(self, steps: Tensor) -> Tensor:
        return self.projection(self.reduction(steps).unflatten(1, (-1, self.patch_length)).flatten(2))


class MaskedBlock(nn.Module):
    """A pre-norm transformer block with an attention mask."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        if config.width % config.num_heads:
            raise InputError(f"`num_heads` is {config.num_heads}, but it must divide `width`, which is {config.width}.")
        self.num_heads = config.num_heads
        self.attention_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.query_key_value = nn.Linear(config.width, 3 * config.width, bias=False)
        self.output = nn.Linear(config.width, config.width, bias=False)
        self.feed_forward_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.expansion = nn.Linear(config.width, config.ffn_width, bias=False)
        self.contraction = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        heads = self.query_key_value(self.attention_norm(tokens)).unflatten(-1, (3, self.num_heads, -1))
        query, key, value = (part.transpose(1, 2) for part in heads.unbind(2))
        tokens = tokens + self.output(
            F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        )
        return tokens + self.contraction(F.gelu(self.expansion(self.feed_forward_norm(tokens))))


class CurveTransformer(Backbone):
    """Self-attention over patches that grow with their distance from the forecast origin.

    Tokens cover the latest 512 steps. Earlier steps are read through the curves alone.
    """

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.num_tokens = -(-context_length // config.patch_length)
        self.step_embedding = nn.Linear(STEP_FEATURE_COUNT, STEP_WIDTH)
        self.patch_embeddings = nn.ModuleList(PatchEmbedding(length, config.width) for length in PATCH_LENGTHS)
        self.series_embedding = nn.Sequential(
            nn.Linear(SERIES_FEATURE_COUNT, config.width), nn.GELU(), nn.Linear(config.width, config.width)
        )
        self.positions = nn.Parameter(0.1 * torch.randn(len(PAST_PATCHES) + len(FUTURE_PATCHES), config.width))
        self.blocks = nn.ModuleList(MaskedBlock(config) for _ in range(config.depth))
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.RMSNorm(config.width, eps=1e-6)

    def encode(
        self, features: CurveFeatures, past_patches: tuple[int, ...], future_patches: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Return `(series, patches, width)` tokens and `(series, steps, STEP_WIDTH)` step embeddings, in time order.

        Past patches without an observation are not attended to, and a future patch attends to no later one. So
        neither left padding nor the number of future patches changes a token.
        """
        past_count = len(past_patches)
        steps = F.gelu(self.step_embedding(features.step_features.mT))
        groups = group_patches(past_patches[::-1] + future_patches)
        segments = steps.split([length * count for length, count in groups], dim=1)
        embeddings = [self.patch_embeddings[PATCH_LENGTHS.index(length)] for length, _ in groups]
        tokens = torch.cat([embed(segment) for embed, segment in zip(embeddings, segments, strict=True)], dim=1)
        positions = self.positions[len(PAST_PATCHES) - past_count :][: tokens.shape[1]]
        tokens = self.dropout(tokens + positions + self.series_embedding(features.series_features)[:, None])

        groups = group_patches(past_patches[::-1])
        masks = features.observed_mask.split([length * count for length, count in groups], dim=1)
        is_key = [mask.unflatten(1, (count, -1)).any(2) for mask, (_, count) in zip(masks, groups, strict=True)]
        key_mask = F.pad(torch.cat(is_key, dim=1), (0, len(future_patches)), value=True)[:, None, None]
        indices = torch.arange(tokens.shape[1], device=tokens.device)
        mask = (key_mask & (indices <= indices.clamp(min=past_count - 1)[:, None])) | (indices == indices[:, None])
        for block in self.blocks:
            tokens = block(tokens, mask)
        return self.norm(tokens), steps

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        """Encode a window whose seasons are not given, and average its tokens onto `num_tokens` equal intervals.

        The curves are fixed features, so no gradient reaches `values`.
        """
        batch_size, length, _ = values.shape
        patches = select_patches(PAST_PATCHES, length)
        padding = (max(sum(patches) - length, 0), 0)
        series, mask = (F.pad(part.mT.flatten(0, 1)[:, None], padding) for part in (values.float(), observed_mask))
        series = series.detach()
        seasons = torch.ones(len(series), 2, dtype=torch.long, device=values.device)
        with torch.autocast(values.device.type, enabled=False):
            features = compute_features(series, mask, torch.zeros_like(series[..., :1]), seasons, sum(patches), 1)
        tokens, _ = self.encode(features._replace(step_features=features.step_features[..., :-1]), patches, ())
        patch_indices = [index for index, size in enumerate(patches[::-1]) for _ in range(size)]
        assignment = F.one_hot(
            torch.tensor(([0] * length + patch_indices)[-length:], device=values.device), len(patches)
        )
        pooling = F.adaptive_avg_pool1d(assignment.T.to(tokens.dtype), self.num_tokens).T
        return (pooling @ tokens).unflatten(0, (batch_size, -1))
