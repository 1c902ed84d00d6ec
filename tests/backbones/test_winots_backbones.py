import pytest
import torch
from torch.nn import functional as F

from hf_ts.backbones import BackboneConfig, build_backbone

BACKBONE_NAMES = ["timemixer", "patchtst", "itransformer", "tcn"]


def build_small_backbone(name, context, **fields):
    torch.manual_seed(0)
    config = BackboneConfig(**{"name": name, "width": 8, "ffn_width": 12, "patch_length": 4} | fields)
    return build_backbone(config, context).eval()


def run_reference_timemixer(model, values):
    """TimeMixer as its paper states it, on `(series, width, time)`, with `model`'s weights."""

    def apply_time_mlp(mlp, source):
        return mlp.second(F.gelu(mlp.first(source)))

    kernel = model.embedding.weight[:, None, :3]
    series = values.mT.flatten(0, 1)[:, None]
    scales = [F.conv1d(F.pad(F.avg_pool1d(series, 2**level), (1, 1), "circular"), kernel) for level in range(4)]
    for block in model.blocks:
        trends = [F.avg_pool1d(F.pad(scale, (12, 12), "replicate"), 25, stride=1) for scale in scales]
        seasons = [scale - trend for scale, trend in zip(scales, trends, strict=True)]
        for level, mlp in enumerate(block.down):
            seasons[level + 1] = seasons[level + 1] + apply_time_mlp(mlp, seasons[level])
        for level in (2, 1, 0):
            trends[level] = trends[level] + apply_time_mlp(block.up[level], trends[level + 1])
        scales = [x + block.features((s + t).mT).mT for x, s, t in zip(scales, seasons, trends, strict=True)]
    return scales[0].mT.unflatten(0, (len(values), -1))


def test_timemixer_and_its_gradients_equal_the_reference_implementation():
    model = build_small_backbone("timemixer", 96, patch_length=1, depth=3, width=32, ffn_width=64)
    values = torch.randn(8, 96, 3)
    outputs = model(values, values == values), run_reference_timemixer(model, values)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(output.square().mean(), list(model.parameters())) for output in outputs]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", BACKBONE_NAMES)
@pytest.mark.parametrize(("context", "patch_length"), [(2, 1), (3, 16), (29, 1), (29, 4), (100, 16)])
def test_any_context_gives_the_declared_tokens_and_trains_every_weight(name, context, patch_length):
    model, values = build_small_backbone(name, context, patch_length=patch_length), torch.randn(2, context, 3)
    tokens = model(values, values > -1)
    assert tokens.shape == (2, 3, model.num_tokens, 8)
    tokens.square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_windows_never_mix_and_channels_mix_only_where_declared(name):
    model, values = build_small_backbone(name, 32), torch.randn(2, 32, 3)
    changed = values.clone()
    changed[0, :, 0] += torch.randn(32)
    changed_mask = (model(values, values == values) - model(changed, values == values)).abs().amax((2, 3)) > 1e-6
    assert changed_mask.tolist() == [[True, model.mixes_channels, model.mixes_channels], [False] * 3]


@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_a_missing_value_is_distinguished_from_zero(name):
    model, values = build_small_backbone(name, 32), torch.randn(1, 32, 1)
    values[:, 8:16] = 0
    assert not torch.allclose(model(values, values == values), model(values, values != 0))


def test_tcn_receptive_field_follows_its_dilations():
    model, values = build_small_backbone("tcn", 64, patch_length=1, depth=3), torch.randn(1, 64, 1, requires_grad=True)
    model(values, values == values)[0, 0, 30].sum().backward()
    assert values.grad.flatten().nonzero().flatten().tolist() == list(range(30 - 14, 30 + 15))
