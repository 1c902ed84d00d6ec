"""iTransformer (Liu et al., 2023)."""

from torch import Tensor, nn

from hf_ts.backbones.attention import TransformerBlock
from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.layers.patching import cut_patches_with_mask


class InvertedTransformer(Backbone):
    """Each channel's whole window is one token, and attention runs across channels."""

    num_tokens = 1
    mixes_channels = True

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.embedding = nn.Linear(2 * context_length, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.Sequential(*(TransformerBlock(config) for _ in range(config.depth)))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        windows = cut_patches_with_mask(values, observed_mask, self.context_length)
        tokens = self.dropout(self.embedding(windows)).view(values.shape[0], -1, self.width)
        return self.norm(self.blocks(tokens))[:, :, None]
