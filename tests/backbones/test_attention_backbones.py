"""Transformer, Informer, Performer and Autoformer against their papers' equations."""

import math

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter1d
from torch.nn import functional as F

from hf_ts import InputError
from hf_ts.backbones import BackboneConfig, build_backbone
from hf_ts.backbones.attention import TransformerBlock
from hf_ts.backbones.autoformer import DecompositionBlock, apply_auto_correlation, decompose
from hf_ts.backbones.informer import ProbSparseAttention
from hf_ts.backbones.performer import RandomFeatureAttention, sample_orthogonal_rows
from hf_ts.backbones.transformer import compute_positional_encoding
from hf_ts.models.autoformer import AutoformerNetwork
from hf_ts.models.forecast_networks import NetworkInput, NetworkShape

BACKBONE_NAMES = ["transformer", "informer", "performer", "autoformer"]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def build_config(name="transformer", **fields):
    return BackboneConfig(**{"name": name, "width": 16, "ffn_width": 24, "num_heads": 2, "patch_length": 1} | fields)


def test_block_equals_torchs_pre_norm_encoder_layer():
    block = TransformerBlock(build_config())
    reference = torch.nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=True)
    attention = block.attention
    reference.self_attn.in_proj_weight.data = torch.cat([attention.query.weight, attention.key_value.weight])
    reference.self_attn.in_proj_bias.data = torch.cat([attention.query.bias, attention.key_value.bias])
    reference.self_attn.out_proj.load_state_dict(attention.output.state_dict())
    reference.linear1, _, reference.linear2 = block.feed_forward
    tokens = torch.randn(3, 7, 16)
    torch.testing.assert_close(block(tokens), reference(tokens))


def test_positions_follow_the_published_formula():
    table = compute_positional_encoding(torch.zeros(9, 16))
    assert table[7, 4:6].tolist() == pytest.approx([f(7 / 10000 ** (4 / 16)) for f in (math.sin, math.cos)], abs=1e-6)


@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_heads_that_do_not_divide_the_width_are_rejected(name):
    with pytest.raises(InputError, match="must divide"):
        build_backbone(build_config(name, num_heads=3), 8)


@pytest.mark.parametrize("training", [True, False])
def test_probsparse_gives_full_attention_to_peaked_queries_and_the_mean_to_the_rest(training):
    query, key, value = torch.randn(3, 2, 2, 100, 8)
    peaked = torch.randperm(100) < 25  # 5 * ceil(ln 100)
    query[:, :, ~peaked] *= 0.01
    output = ProbSparseAttention().train(training)(query, key, value)
    full = (query @ key.mT / 8**0.5).softmax(-1) @ value
    torch.testing.assert_close(output, torch.where(peaked[:, None], full, value.mean(2, keepdim=True)))


def test_informer_halves_its_tokens_between_blocks():
    backbone = build_backbone(build_config("informer", depth=3), 30)
    lengths = []
    for block in backbone.blocks[::2]:
        block.register_forward_hook(lambda module, inputs, output: lengths.append(output.shape[1]))
    backbone(torch.randn(1, 30, 1), torch.ones(1, 30, 1, dtype=torch.bool))
    assert lengths == [30, 15, 8]


def test_random_feature_attention_equals_the_normalized_kernel_product():
    attention = RandomFeatureAttention(8, 20)
    query, key, value = torch.randn(3, 2, 2, 11, 8)

    def compute_features(x):
        x = x.double() / 8**0.25
        return (x @ attention.directions.double().T - x.square().sum(-1, keepdim=True) / 2).exp()

    kernel = compute_features(query) @ compute_features(key).mT
    torch.testing.assert_close(attention(query, key, value), (kernel / kernel.sum(-1, keepdim=True)).float() @ value)
    assert attention(100 * query, 100 * key, value).isfinite().all()


def test_random_feature_attention_converges_to_softmax_attention():
    query, key, value = 0.6 * torch.randn(3, 1, 1, 12, 8)
    exact = F.scaled_dot_product_attention(query, key, value)
    small_sample_error, large_sample_error = (
        (RandomFeatureAttention(8, count)(query, key, value) - exact).norm() for count in (16, 8192)
    )
    assert large_sample_error < small_sample_error / 5
    assert large_sample_error < (value.mean(2, keepdim=True) - exact).norm() / 5


def test_random_directions_are_orthogonal_within_a_block():
    block = sample_orthogonal_rows(20, 8)[8:16]
    torch.testing.assert_close(block @ block.T, block.square().sum(1).diag())


def test_decomposition_is_a_moving_average_with_repeated_ends():
    series = torch.randn(2, 30, 3)
    season, trend = decompose(series, 7)
    np.testing.assert_allclose(trend, uniform_filter1d(series.numpy(), 7, axis=1, mode="nearest"), atol=1e-6)
    torch.testing.assert_close(season + trend, series)


@pytest.mark.parametrize("key_length", [12, 21, 30])
def test_auto_correlation_equals_a_loop_over_lags(key_length):
    query, (key, value) = torch.randn(3, 2, 21, 4), torch.randn(2, 3, 2, key_length, 4)
    output = apply_auto_correlation(query, key, value)
    key, value = (F.pad(part, (0, 0, 0, 21 - key_length)) for part in (key, value))
    for window in range(3):
        correlation = torch.stack([(query[window] * key[window].roll(lag, 1)).mean() for lag in range(21)])
        best, lags = correlation.topk(int(3 * math.log(21)))
        rolled = torch.stack([value[window].roll(-lag, 1) for lag in lags.tolist()], dim=-1)
        torch.testing.assert_close(output[window], rolled @ best.softmax(0))


def test_decoder_block_season_and_trend_sum_to_input_plus_updates():
    block = DecompositionBlock(build_config(), 5, attends_to_memory=True)
    updates = []
    for branch in (block.self_correlation, block.cross_correlation, block.feed_forward):
        branch.register_forward_hook(lambda module, inputs, output: updates.append(output))
    tokens = torch.randn(2, 12, 16)
    season, trend = block(tokens, torch.randn(2, 9, 16))
    assert len(updates) == 3
    torch.testing.assert_close(season + trend, tokens + sum(updates))


@pytest.mark.parametrize("name", BACKBONE_NAMES)
@pytest.mark.parametrize(("context", "patch_length"), [(2, 16), (30, 4), (90, 1)])
def test_tokens_depend_on_the_window_and_its_scale_but_not_on_batch_or_seed(name, context, patch_length):
    backbone = build_backbone(build_config(name, patch_length=patch_length, dropout=0.2), context).eval()
    values, observed = torch.randn(4, context, 3), torch.ones(4, context, 3, dtype=torch.bool)
    tokens = backbone(values, observed)
    assert tokens.shape == (4, 3, backbone.num_tokens, 16)
    torch.testing.assert_close(
        backbone(values[2:3, :, 1:2], observed[2:3, :, 1:2]), tokens[2:3, 1:2], atol=1e-4, rtol=0
    )
    assert (backbone(3 * values, observed) - tokens).abs().max() > 0.01


@pytest.mark.parametrize("residual", [True, False])
def test_autoformer_learns_to_continue_a_wave_and_starts_at_zero_as_a_residual(residual):
    network = AutoformerNetwork(build_config("autoformer", patch_length=3, depth=1), NetworkShape(24, 7, 2, residual))
    waves = torch.sin(torch.arange(31)[:, None] * math.tau / 12 + math.tau * torch.rand(16, 1, 2))
    inputs = NetworkInput(waves[:, :24], torch.ones(16, 24, 2, dtype=torch.bool), torch.zeros(16, 2, 2))
    assert network(inputs).forecast.any() != residual
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        loss = F.mse_loss(network(inputs).forecast, waves[:, 24:])
        loss.backward()
        optimizer.step()
    assert loss < 0.1 * waves.var()
    assert network(inputs).features.shape == (16, 2, network.feature_width)
