"""From values to tokens and back: the patch encoder (Eq. 1 to 3), downscaling (Eq. 4) and the decoder (Eq. 18)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.layers.matmul import Linear, matmul
from hf_ts.layers.normalization import safe_divide
from hf_ts.layers.patching import count_patches
from hf_ts.models.scaler.configuration_scaler import ScalerConfig

# The prototypes' keys and values, each `(1, heads, prototypes, head_width)`.
type KeyValues = tuple[Tensor, Tensor]


def resize_series(values: Tensor, length: int, mode: str = "linear") -> Tensor:
    """Interpolate `(series, steps)` to `(series, length)`."""
    return values if values.shape[-1] == length else F.interpolate(values[None], length, mode=mode)[0]


def downscale_series(values: Tensor, observed_mask: Tensor, length: int, mode: str) -> tuple[Tensor, Tensor]:
    """Return `values` (0 where unobserved) resized to `length` from the observed steps, and the new mask."""
    weight = resize_series(observed_mask.to(values.dtype), length, mode)
    return safe_divide(resize_series(values, length, mode), weight), weight > 0


class LearnedPrototypes(nn.Module):
    """P as weights. Word embeddings have full column rank, so Eq. 2 can give any P, and this loses nothing."""

    def __init__(self, count: int, width: int, word_embeddings: Tensor | None) -> None:
        super().__init__()
        initial = torch.randn(count, width)
        if word_embeddings is not None:
            initial = word_embeddings.detach()[torch.randint(len(word_embeddings), (count,))].to(initial)
        self.weight = nn.Parameter(F.rms_norm(initial, (width,)))

    def forward(self, word_embeddings: Tensor | None) -> Tensor:
        return self.weight


class ProjectedPrototypes(nn.Module):
    """`P = Linear(W)`, Eq. 2. It costs more than a forecast, so it is cached while its inputs are unchanged."""

    def __init__(self, count: int, word_embeddings: Tensor) -> None:
        super().__init__()
        self.projection = nn.Linear(len(word_embeddings), count, bias=False)
        self._cache: tuple[Tensor, Tensor] | None = None

    def forward(self, word_embeddings: Tensor) -> Tensor:
        weight = self.projection.weight
        if torch.is_grad_enabled():
            return self._project_embeddings(word_embeddings)
        # Keyed by content, since fused optimizers and edits through `.data` do not increment a tensor's version.
        cache_key = torch.cat([weight.sum(1), word_embeddings.sum(1, dtype=weight.dtype).to(weight)])
        if self._cache is None or not torch.equal(self._cache[0].to(cache_key), cache_key):
            with torch.autocast(weight.device.type, enabled=False):
                self._cache = cache_key, self._project_embeddings(word_embeddings)
        return self._cache[1].to(weight)

    def _project_embeddings(self, word_embeddings: Tensor) -> Tensor:
        weight = self.projection.weight
        return F.rms_norm(matmul(weight, word_embeddings.to(weight)), word_embeddings.shape[1:])


class PatchEncoder(nn.Module):
    """Each patch attends to the prototypes. History, shape and targets share it, and so share one space."""

    def __init__(self, config: ScalerConfig, width: int, word_embeddings: Tensor | None) -> None:
        super().__init__()
        self.num_heads = config.encoder_heads
        self.prototypes: nn.Module
        if config.project_prototypes and word_embeddings is not None:
            self.prototypes = ProjectedPrototypes(config.num_prototypes, word_embeddings)
        else:
            self.prototypes = LearnedPrototypes(config.num_prototypes, width, word_embeddings)
        patch_width = 2 * config.patch_length  # Values, and their missing-value mask.
        self.query = nn.Linear(patch_width, config.encoder_width)
        self.key_value = Linear(width, 2 * config.encoder_width)
        self.use_shortcut = config.use_shortcuts
        self.output = Linear(config.encoder_width + self.use_shortcut * patch_width, width)

    def project_prototypes(self, word_embeddings: Tensor | None) -> KeyValues:
        """Return the keys and values that all patches of a forward pass attend to."""
        keys, values = self.key_value(self.prototypes(word_embeddings)).chunk(2, dim=-1)
        return self._split_heads(keys), self._split_heads(values)

    def forward(self, patches: Tensor, key_values: KeyValues) -> Tensor:
        """Map `(series, tokens, 2 * patch_length)` to `(series, tokens, width)`."""
        attended = F.scaled_dot_product_attention(self._split_heads(self.query(patches).flatten(0, 1)), *key_values)
        attended = attended.transpose(1, 2).reshape(*patches.shape[:2], -1)
        return self.output(torch.cat([attended, patches], dim=-1) if self.use_shortcut else attended)

    def _split_heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.num_heads, -1)).transpose(0, 1)[None]


class BlockDecoder(nn.Module):
    """Maps each token of a block to its patch, with a linear layer for each position."""

    def __init__(self, length: int, patch_length: int, width: int, residual: bool) -> None:
        super().__init__()
        self.length = length
        shape = (count_patches(length, patch_length), width, patch_length)
        self.weight = nn.Parameter(torch.zeros(shape) if residual else 0.1 * torch.randn(shape))

    def forward(self, block: Tensor) -> Tensor:
        """Map `(series, tokens, width)` to `(series, length)`."""
        # Divided here and not at initialization, so that one learning rate suits LLMs of any width.
        patches = torch.bmm(block.transpose(0, 1), self.weight).transpose(0, 1) / block.shape[-1] ** 0.5
        return patches.flatten(1)[:, -self.length :]
