import pytest
import torch
from torch import nn
from transformers import AutoModel

from hf_ts import WinoTSConfig, WinoTSForecastConfig, WinoTSForPrediction, WinoTSForPreTraining, WinoTSModel
from hf_ts.models.winots.encoder import AttentionPooling
from hf_ts.models.winots.objectives import OBJECTIVES, sample_block_mask
from hf_ts.models.winots.views import make_views

BACKBONE = {"width": 8, "ffn_width": 8, "patch_length": 4}


def build_tiny_model(model_class=WinoTSForPreTraining, **fields):
    torch.manual_seed(0)
    sizes = {"context_length": 32, "projection_width": 16, "bottleneck_width": 8, "num_prototypes": 12}
    model = model_class(WinoTSConfig(**{"backbone": BACKBONE} | sizes | fields))
    with torch.no_grad():  # Or the teacher would equal the student, and the pooling would be a mean.
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def make_windows():
    return torch.randn(5, 32, 3, generator=torch.Generator().manual_seed(1))


def call_with_seed(function, *arguments):
    torch.manual_seed(2)
    return function(*arguments)


@pytest.mark.parametrize(
    ("fields", "pairs"),
    [
        ({}, [(0, 1)]),
        ({"num_easy_views": 2, "num_hard_views": 2}, [(0, 1), (1, 0), (0, 2), (0, 3), (1, 2), (1, 3)]),
        ({"pairing": "same_view"}, [(0, 0), (0, 1)]),
        ({"pairing": "symmetric", "num_hard_views": 2}, [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]),
    ],
)
def test_loss_equals_equation_14_written_out(fields, pairs):
    model, values = build_tiny_model(**fields), make_windows()
    objective = model.objective
    objective.center.normal_(std=0.1)
    views = call_with_seed(make_views, model.config, values, values == values)

    def compute_distribution(encoder, head, view, center, temperature):
        bottleneck = head.layers(encoder(view.values).pooler_output).double()
        prototypes = head.prototypes.double()
        logits = bottleneck @ prototypes.T / bottleneck.norm(dim=-1, keepdim=True) / prototypes.norm(dim=-1)
        weights = torch.exp((logits - center) / temperature)
        return weights / weights.sum(-1, keepdim=True)

    total = 0
    for teacher_view, student_view in pairs:
        teacher = compute_distribution(
            model.encoder, objective.teacher_head, views[teacher_view], objective.center, 0.04
        )
        student = compute_distribution(objective.student, objective.student_head, views[student_view], 0, 0.1)
        total += -(teacher * student.log()).sum(-1).mean().item()
    assert call_with_seed(model, values).loss.item() == pytest.approx(total / len(pairs), rel=1e-5)


def test_student_does_not_read_a_view_that_no_pair_uses():
    model, batches = build_tiny_model(), []
    model.objective.student.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    model(make_windows())
    assert batches == [5]


def test_teacher_and_center_move_by_equations_15_to_17():
    model, logits = build_tiny_model(), []
    objective = model.objective
    objective.center.fill_(1.0)
    objective.teacher_head.register_forward_hook(lambda _, __, output: logits.append(output.flatten(0, 1)))
    for part in make_windows().split([1, 4]):
        model(part)
    teacher = nn.ModuleList([model.encoder, objective.teacher_head])
    student = nn.ModuleList([objective.student, objective.student_head])
    expected = [0.75 * a + 0.25 * b for a, b in zip(teacher.parameters(), student.parameters(), strict=True)]
    objective.update_teacher(model.encoder, 0.75, lambda totals: totals)
    torch.testing.assert_close(list(teacher.parameters()), expected)
    torch.testing.assert_close(objective.center, 0.9 + 0.1 * torch.cat(logits).mean(0))


def test_hybrid_loss_equals_equation_43():
    model, values = build_tiny_model(objective="distillation_mae"), make_windows()
    objective, observed = model.objective, values == values
    distillation = objective.compute_matching_loss(
        model.encoder, call_with_seed(make_views, model.config, values, observed)
    )
    reconstruction = objective.reconstruction(objective.student, values, observed)
    torch.testing.assert_close(call_with_seed(model, values).loss, 0.6 * distillation + 0.4 * reconstruction)


def test_mae_scores_the_masked_steps_and_zeroes_them_in_the_input():
    model, values, backbone_inputs = build_tiny_model(objective="mae", normalize_windows=False), make_windows(), []
    model.encoder.backbone.register_forward_pre_hook(lambda _, inputs: backbone_inputs.append(inputs[0]))
    model.objective.decoder.register_forward_hook(lambda _, __, output: 0 * output)
    block_mask = call_with_seed(sample_block_mask, model.config, values == values)
    torch.testing.assert_close(call_with_seed(model, values).loss, values[block_mask].square().mean())
    assert torch.equal(backbone_inputs[0] == 0, block_mask)
    assert torch.equal(block_mask, block_mask[:, ::8].repeat_interleave(8, dim=1))


def test_ntp_predicts_the_last_block_from_the_rest_alone():
    model, values = build_tiny_model(objective="ntp"), make_windows()
    model.objective.decoder.register_forward_hook(lambda _, __, output: 0 * output)
    expected = (values[:, -8:] - values[:, :-8].mean(1, keepdim=True)).square().mean()
    torch.testing.assert_close(model(values).loss, expected)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_gradients_are_finite_over_gaps_and_reach_no_teacher(objective, tmp_path):
    build_tiny_model(objective=objective, backbone=BACKBONE | {"dropout": 0.1}).save_pretrained(tmp_path)
    model, values = WinoTSForPreTraining.from_pretrained(tmp_path).train(), make_windows()
    values[0], values[1, :20], values[2, 10:14], values[3] = torch.nan, torch.nan, torch.nan, 7.0
    model(values).loss.backward()
    has_teacher = objective not in ("mae", "ntp")
    trained_encoder = model.objective.student if has_teacher else model.encoder
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in trained_encoder.backbone.parameters())
    assert all(weight.requires_grad != has_teacher for weight in model.encoder.parameters())
    assert model.encoder.training != has_teacher


def test_pooling_equals_multi_head_attention_from_one_query():
    torch.manual_seed(0)
    pooling, attention = AttentionPooling(8, 2), nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
    for weight in pooling.parameters():
        nn.init.normal_(weight)
    projections = torch.cat([torch.eye(8), pooling.key.weight, pooling.value.weight])
    attention.load_state_dict({"in_proj_weight": projections, "out_proj.weight": pooling.output.weight})
    tokens, mask = torch.randn(3, 6, 8), torch.arange(6) >= torch.tensor([[0], [2], [5]])
    expected, _ = attention(pooling.query.flatten().expand(3, 1, 8), tokens, tokens, key_padding_mask=~mask)
    torch.testing.assert_close(pooling(tokens[:, None], mask[:, None]), expected, atol=1e-4, rtol=1e-4)


def test_a_short_window_is_pooled_over_its_own_tokens_only():
    output = WinoTSModel(WinoTSConfig(context_length=30, backbone=BACKBONE))(make_windows()[:, :9])
    torch.testing.assert_close(output.pooler_output, output.last_hidden_state[:, :, -3:].mean(2))


@pytest.mark.parametrize("backbone", ["timemixer", "patchtst", "itransformer", "tcn", "mlp"])
def test_auto_model_gives_the_teacher_from_pretraining_and_from_a_forecaster(backbone, tmp_path):
    model = build_tiny_model(backbone=BACKBONE | {"name": backbone})
    expected = model.encoder(make_windows()).pooler_output
    forecaster = WinoTSForPrediction(WinoTSForecastConfig(context_length=32, backbone=model.config.backbone))
    forecaster.network.load_encoder_weights(model.encoder)
    for source in (model, forecaster):
        source.save_pretrained(tmp_path / "first")
        AutoModel.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "again")
        loaded = AutoModel.from_pretrained(tmp_path / "again")
        assert type(loaded) is WinoTSModel
        torch.testing.assert_close(loaded(make_windows()).pooler_output, expected)
