"""A residual MLP over the whole window: the cheapest backbone, and the default."""

import torch
from torch import Tensor, nn

from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.layers.dropout import Dropout
from hf_ts.layers.matmul import Linear


class ResidualMLP(Backbone):
    num_tokens = 1

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.memory = config.memory
        self.embedding = Linear(context_length + 1, config.width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                Linear(config.width, config.ffn_width),
                nn.ReLU(),
                Dropout(config.dropout),
                Linear(config.ffn_width, config.width),
            )
            for _ in range(config.depth)
        )

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        return self.encode_conditioned(values, observed_mask, values.new_zeros(()))

    def encode_conditioned(self, values: Tensor, observed_mask: Tensor, condition: Tensor) -> Tensor:
        values = values.transpose(1, 2)  # (batch, channels, context)
        if self.memory:
            values = values / (1 + (torch.arange(self.context_length, 0, -1, device=values.device) / self.memory) ** 2)
        # The observed fraction locates the end of the padding; the whole mask would double the input size.
        observed_fraction = observed_mask.transpose(1, 2).sum(-1, keepdim=True) / self.context_length
        hidden = self.embedding(torch.cat([values, 4 * (1 - observed_fraction)], dim=-1)) + condition
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden[:, :, None]
