"""TimeMixer's past-decomposable mixing (Wang et al., 2024), with independent channels.

Activations are laid out as `(tokens, series, width)`. Mixing over time is then a matrix product from the left and
mixing over features one from the right, so nothing is transposed between them.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.layers.dropout import Dropout
from hf_ts.layers.matmul import Linear, matmul
from hf_ts.layers.patching import count_patches, cut_patches

MAX_SCALES = 4


def build_moving_average_matrix(length: int, window: int, reference: Tensor) -> Tensor:
    """Return the matrix of a centered moving average that repeats the first and last values beyond the ends."""
    offsets = torch.arange(-(window // 2), window // 2 + 1, device=reference.device)
    indices = (torch.arange(length, device=reference.device)[:, None] + offsets).clamp(0, length - 1)
    return reference.new_zeros(length, length).scatter_add(
        1, indices, reference.new_full(indices.shape, 1 / len(offsets))
    )


def apply_left_linear(columns: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return matmul(weight, columns).add_(bias[:, None])


class TimeMLP(nn.Module):
    """Two linear layers along time, which map one scale to an adjacent one."""

    def __init__(self, source_length: int, target_length: int) -> None:
        super().__init__()
        self.first = nn.Linear(source_length, target_length)
        self.second = nn.Linear(target_length, target_length)

    def forward(self, source: Tensor, trend_matrix: Tensor | None = None) -> Tensor:
        """Map `(source_length, columns)` to `(target_length, columns)`, less `trend_matrix @ source` if given."""
        weight = self.first.weight
        if trend_matrix is not None:
            weight = weight - weight @ trend_matrix
        hidden = F.gelu(apply_left_linear(source, weight, self.first.bias))
        return apply_left_linear(hidden, self.second.weight, self.second.bias)


class MixingBlock(nn.Module):
    """Passes seasons from fine scales to coarse and trends from coarse to fine, then mixes features.

    A scale is the sum of its season and trend, so its mixed form is the scale plus the updates from adjacent scales.
    The finest scale has no seasonal update, so a block with `finest_only` has no seasonal path.
    """

    def __init__(self, config: BackboneConfig, lengths: list[int], finest_only: bool) -> None:
        super().__init__()
        self.up = nn.ModuleList(TimeMLP(coarse, fine) for fine, coarse in pairwise(lengths))
        self.down = nn.ModuleList([] if finest_only else (TimeMLP(fine, coarse) for fine, coarse in pairwise(lengths)))
        self.features = nn.Sequential(
            Linear(config.width, config.ffn_width), nn.GELU(), Linear(config.ffn_width, config.width)
        )

    def forward(self, scales: list[Tensor], averages: list[Tensor]) -> list[Tensor]:
        flat = [scale.flatten(1) for scale in scales]
        trends = {level: matmul(averages[level], flat[level]) for level in range(1, len(flat))}
        mixed = flat[: len(self.down) + 1]

        trend_update = None
        for level in reversed(range(len(self.up))):
            trend_update = self.up[level](
                trends[level + 1] if trend_update is None else trends[level + 1] + trend_update
            )
            if level < len(mixed):
                mixed[level] = mixed[level] + trend_update

        seasons: list[Tensor] = []
        for level, down in enumerate(self.down):
            # At the finest scale, subtracting the trend from the weight matrix is cheaper than from the batch.
            season_update = (
                down(flat[level] - trends[level] + seasons[-1]) if level else down(flat[0], trend_matrix=averages[0])
            )
            seasons.append(season_update)
            mixed[level + 1] = mixed[level + 1] + season_update

        return [scale + self.features(mix.view_as(scale)) for scale, mix in zip(scales, mixed, strict=False)]


class TimeMixer(Backbone):
    """Mixes a window with its averages over 2, 4 and 8 steps, and returns the finest scale.

    With `patch_length=1` this is the published network, one token per step. Longer patches shorten every scale and the
    moving average by that factor, and the cost falls by at least as much.
    """

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.patch_length = config.patch_length
        self.window = max(3, config.moving_average // config.patch_length)
        steps = [context_length >> level for level in range(MAX_SCALES)]
        self.lengths = [count_patches(n, self.patch_length) for n in steps if n >= min(self.patch_length, steps[0])]
        self.num_tokens = self.lengths[0]
        # A circular convolution over three patches, plus a term for missing steps that is zero when there are none.
        self.embedding = Linear(4 * self.patch_length, config.width, bias=False)
        nn.init.normal_(self.embedding.weight, std=(2 / (3 * self.patch_length)) ** 0.5)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            MixingBlock(config, self.lengths, finest_only=index == config.depth - 1) for index in range(config.depth)
        )

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        batch, _, channels = values.shape
        series = torch.stack([values.mT, (~observed_mask).mT.to(values.dtype)]).flatten(1, 2)  # (2, series, context)
        scales = [self._embed_patches(series)]
        for _ in self.lengths[1:]:
            even_length = series[..., series.shape[-1] % 2 :]
            series = (even_length[..., ::2] + even_length[..., 1::2]) / 2
            scales.append(self._embed_patches(series))
        averages = [build_moving_average_matrix(length, self.window, scales[0]) for length in self.lengths]
        for block in self.blocks:
            scales = block(scales, averages)
        return scales[0].unflatten(1, (batch, channels)).permute(1, 2, 0, 3)

    def _embed_patches(self, series: Tensor) -> Tensor:
        """Map values and missing fractions `(2, series, length)` to `(tokens, series, width)`."""
        patches, missing = cut_patches(series, self.patch_length).transpose(1, 2)
        neighborhood = torch.cat([patches.roll(1, 0), patches, patches.roll(-1, 0), missing], dim=-1)
        return self.dropout(self.embedding(neighborhood))
