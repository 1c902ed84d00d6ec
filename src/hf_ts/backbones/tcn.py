"""The dilated convolutional encoder of TS2Vec (Yue et al., 2022), with independent channels."""

from torch import Tensor, nn

from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.layers.patching import count_patches, cut_patches_with_mask


class DilatedTCN(Backbone):
    """Residual blocks of two centered convolutions, whose dilation doubles from block to block.

    The receptive field is `2 * (2 ** depth - 1)` tokens to each side. With `patch_length=1` there is one token per
    step, as in TS2Vec.
    """

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.patch_length = config.patch_length
        self.num_tokens = count_patches(context_length, config.patch_length)
        self.embedding = nn.Linear(2 * config.patch_length, config.width)
        # A dilation of `num_tokens` or more reads only padding, so larger ones are equivalent.
        dilations = [min(2**level, self.num_tokens) for level in range(config.depth)]
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GELU(), self._build_convolution(dilation), nn.GELU(), self._build_convolution(dilation))
            for dilation in dilations
        )
        self.dropout = nn.Dropout(config.dropout)
        # With torch's smaller default initialization the blocks are nearly linear, and self-distillation collapses.
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d) and layer.bias is not None:
                nn.init.kaiming_uniform_(layer.weight, a=0.7)
                nn.init.zeros_(layer.bias)

    def _build_convolution(self, dilation: int) -> nn.Conv1d:
        return nn.Conv1d(self.width, self.width, kernel_size=3, padding=dilation, dilation=dilation)

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        patches = cut_patches_with_mask(values, observed_mask, self.patch_length)
        hidden = self.embedding(patches).mT.contiguous()  # (series, width, tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.dropout(hidden).mT.unflatten(0, (values.shape[0], -1))
