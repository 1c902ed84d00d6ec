import pytest
import torch
from torch.nn import functional as F

from hf_ts.layers.matmul import linear


@pytest.mark.parametrize("layout", ["plain", "transposed", "sliced", "expanded"])
@pytest.mark.parametrize(("width", "outputs"), [(96, 200), (200, 96)])
def test_large_linear_and_its_gradients_equal_torch_in_any_layout(layout, width, outputs, monkeypatch):
    monkeypatch.setattr("hf_ts.layers.matmul._HAS_ONEDNN", torch.backends.mkldnn.is_available())  # on any CPU

    def make_matrix(rows):
        return {
            "plain": torch.randn(rows, width),
            "transposed": torch.randn(width, rows).T,
            "sliced": torch.randn(rows, 2 * width)[:, ::2],
            "expanded": torch.randn(1, width).expand(rows, width),
        }[layout]

    torch.manual_seed(0)
    leaves = [
        leaf.requires_grad_()
        for leaf in (make_matrix(300).unflatten(0, (3, 100)), make_matrix(outputs), torch.randn(outputs))
    ]
    results = []
    for function in (linear, F.linear):
        output = function(*leaves)
        losses = output.sum(), output.sin().mean()
        results.append([output, *(torch.autograd.grad(loss, leaves, retain_graph=True) for loss in losses)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
