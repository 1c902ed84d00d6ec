"""Large float32 matrix products through oneDNN.

On x86 torch dispatches them to MKL, which runs at half the speed on AMD cores with AVX-512. Without it,
MKL is faster. The results agree to rounding.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this many multiplications, the call overhead exceeds the speedup.
_MIN_MULTIPLICATIONS = 2**21


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A differentiable equivalent of `F.linear`."""
    if torch.compiler.is_compiling():  # A graph's backend selects its own kernel.
        return F.linear(inputs, weight, bias)
    is_cpu_float32 = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (_HAS_ONEDNN and is_cpu_float32 and inputs.numel() * len(weight) >= _MIN_MULTIPLICATIONS):
        return F.linear(inputs, weight, bias)
    outputs = _OneDNNLinear.apply(inputs.flatten(0, -2), weight, bias)
    return outputs if inputs.ndim == 2 else outputs.view(*inputs.shape[:-1], -1)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices."""
    return linear(left, right.T)


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, dense, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        needs_inputs, needs_weight, needs_bias = context.needs_input_grad
        weight_gradient = None
        if needs_weight:
            # oneDNN copies a transposed left operand, so the narrower of the two is that operand.
            inputs_are_narrower = inputs.shape[1] < gradient.shape[1] and not gradient.T.is_contiguous()
            weight_gradient = matmul(inputs.T, gradient).T if inputs_are_narrower else matmul(gradient.T, inputs)
        return (
            matmul(gradient, weight) if needs_inputs else None,
            weight_gradient,
            gradient.sum(0) if needs_bias else None,
        )
