"""Dropout with fewer random number draws on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Splits each 64-bit random number into four samples, as sampling otherwise costs more than a small layer."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and inputs.is_cpu and 0 < self.p < 1):
            return super().forward(inputs)
        random_bits = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = random_bits.view(torch.int16)[: inputs.numel()].view(inputs.shape)
        return inputs * (draws >= int((self.p - 0.5) * 2**16)).to(inputs.dtype).div_(1 - self.p)
