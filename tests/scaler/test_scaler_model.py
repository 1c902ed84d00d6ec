import math

import pytest
import torch
from scaler_oracle import LiteralScaler
from tiny_models import CONTEXT, HORIZON, LLMS, backbone_config, scaler_config, tiny_scaler, windows

from hf_ts import InputError, ScalerForPrediction
from hf_ts.models.forecast_networks import NetworkInput
from hf_ts.models.scaler.tokens import downscale_series

PAPER = {"project_prototypes": True, "use_shortcuts": False, "downscaling": "linear", "loss": "mse"}


@torch.no_grad()
def compute_forecast(model, past=None):
    return model(past_values=windows() if past is None else past).prediction_outputs


def build_network_input(past, future=None):
    side_features = tiny_scaler().preprocess_inputs(past).side_features
    return NetworkInput(past, past.isfinite(), side_features, future, None if future is None else future.isfinite())


def compute_gradients(model):
    model.train().zero_grad()
    horizon = model.config.prediction_length
    model(past_values=windows(), future_values=windows(length=horizon, seed=1)).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("family", LLMS)
@pytest.mark.parametrize(
    "fields",
    [{}, PAPER, {"context_length": 31, "prediction_length": 13}, {"tuning": "prompt", "description_ids": [5, 7, 9]}],
    ids=["default", "paper", "odd lengths", "prefix"],
)
def test_fast_path_equals_algorithm_2_read_literally(family, fields):
    model = tiny_scaler(llm_config=LLMS[family], **fields)
    past = windows(length=model.config.context_length)
    with torch.no_grad():
        torch.testing.assert_close(compute_forecast(model, past), LiteralScaler(model)(past), rtol=0, atol=1e-4)


def test_fast_path_has_the_gradients_of_algorithm_2():
    model = tiny_scaler(**PAPER)
    weights = [model.network.encoder.prototypes.projection.weight, model.network.shape_forecaster.head.weight]
    fast = torch.autograd.grad(model(past_values=windows()).prediction_outputs.sum(), weights)
    literal = torch.autograd.grad(LiteralScaler(model)(windows()).sum(), weights)
    assert all(gradient.abs().max() > 1e-3 for gradient in literal)
    torch.testing.assert_close(fast, literal, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", LLMS)
def test_changing_one_llm_weight_changes_the_forecast(family):
    model = tiny_scaler(llm_config=LLMS[family], **PAPER)
    before = compute_forecast(model)
    *_, weight = (weight for weight in model.network.refiner.parameters() if weight.ndim == 2)
    weight.data[0, 0] += 1
    assert (compute_forecast(model) - before).abs().max() > 1e-3


def test_llm_reads_each_token_once_and_skips_the_last_layer_for_the_history():
    model, records = tiny_scaler(), []
    for layer in model.network.refiner.llm.model.h:
        layer.mlp.register_forward_pre_hook(lambda module, inputs: records.append(inputs[0].shape[1]))
    compute_forecast(model)
    assert records == [CONTEXT // 4 + 1, 1, 1, 1, 1, 2, 2, 4, 4]


def test_projected_prototypes_are_computed_once_but_never_stale():
    model = tiny_scaler(**PAPER)
    prototypes, calls = model.network.encoder.prototypes, []
    project = prototypes._project_embeddings
    prototypes._project_embeddings = lambda words: calls.append(1) or project(words)
    before = compute_forecast(model)
    compute_forecast(model)
    assert len(calls) == 1
    for weight in (prototypes.projection.weight, model.network.refiner.get_word_embeddings()):
        weight.data[3] += 1
        stale, before = before, compute_forecast(model)
        assert not torch.equal(stale, before)
        with torch.no_grad():
            torch.testing.assert_close(before, LiteralScaler(model)(windows()), rtol=0, atol=1e-4)


@pytest.mark.parametrize("fields", [{}, PAPER], ids=["default", "paper"])
def test_without_the_ridge_forecaster_it_fits_a_season_far_better_than_the_mean(fields):
    torch.manual_seed(0)
    sizes = {"encoder_width": 32, "num_prototypes": 32, "llm_config": LLMS["gpt2"] | {"hidden_size": 32}}
    # Stage I has two steps for two periods, so it cannot represent this season: the LLM stage must.
    model = ScalerForPrediction(scaler_config(**fields | sizes | {"llm_layers": 1, "loss": "mse"})).train()
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 250)

    def sample_batch():
        time = torch.arange(CONTEXT + HORIZON) + 8 * torch.rand(32, 1)
        signal = 10 + torch.sin(2 * math.pi * time / 8) + 0.05 * torch.randn(time.shape)
        return signal[..., None].split([CONTEXT, HORIZON], dim=1)

    for _ in range(250):
        past, future = sample_batch()
        optimizer.zero_grad()
        model(past_values=past, future_values=future).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    past, future = sample_batch()
    stages = model.eval()(past_values=past).stage_outputs
    errors = (stages - future[..., None]).square().mean((0, 1, 2)) / future.var()
    assert errors[-1] < 0.2 and errors[0] > 0.9


def test_with_use_anchor_an_untrained_model_equals_the_ridge_forecaster():
    model = ScalerForPrediction(scaler_config(use_anchor=True)).eval()
    model.ridge.weight.normal_()
    output = model(past_values=windows())
    assert torch.equal(output.prediction_outputs, output.ridge_outputs)


def test_network_loss_is_the_weighted_sum_of_equation_20():
    def compute_loss(**weights):
        network = tiny_scaler(**PAPER | {"downscaling": "area", "scales": [1.0], "shape_scale": 0.25} | weights).network
        return network, network.train()(inputs).loss

    past, future = windows(), windows(length=HORIZON, seed=1)
    inputs = build_network_input(past, future)
    network, shape_loss = compute_loss(refine_loss_weight=0.0)
    coarse = future.unflatten(1, (4, 4)).mean(2)
    torch.testing.assert_close(shape_loss, (network.shape_forecaster(inputs).forecast - coarse).square().mean())
    refine_loss = compute_loss(shape_loss_weight=0.0)[1]
    torch.testing.assert_close(compute_loss(refine_loss_weight=3.0)[1], shape_loss + 3 * refine_loss)


def test_refinement_targets_pass_no_gradient():
    past, future = windows(), windows(length=HORIZON, seed=1).requires_grad_()
    inputs = build_network_input(past, future)
    loss = tiny_scaler(shape_loss_weight=0.0, scales=[1.0]).network.train()(inputs).loss
    assert loss > 0 and torch.autograd.grad(loss, future, allow_unused=True) == (None,)


@pytest.mark.parametrize("mode", ["area", "linear"])
def test_downscaling_ignores_missing_steps(mode):
    values, observed = torch.tensor([[1.0, 3, 0, 5, 0, 0]]), torch.tensor([[1, 1, 0, 1, 0, 0]]).bool()
    coarse, mask = downscale_series(values, observed, 3, mode)
    assert coarse.tolist() == [[2, 5, 0]] and mask.tolist() == [[True, True, False]]


def test_masked_values_reach_neither_forecast_nor_loss():
    model, past, future = tiny_scaler(num_candidates=2).train(), windows(), windows(length=HORIZON, seed=1)
    masks = {"past_observed_mask": past.sin() > -0.5, "future_observed_mask": future.sin() > -0.5}
    masks["past_observed_mask"][0, :20] = masks["future_observed_mask"][1] = False
    corrupted = past.where(masks["past_observed_mask"], 1e6), future.where(masks["future_observed_mask"], torch.nan)
    first, second = (model(past_values=x, future_values=y, **masks) for x, y in [(past, future), corrupted])
    assert first.loss.isfinite() and first.loss == second.loss
    assert torch.equal(first.prediction_outputs, second.prediction_outputs)


@pytest.mark.parametrize(("context", "horizon"), [(2, 1), (5, 6), (30, 13), (7, 18), (40, 48)])
def test_any_context_and_horizon_give_a_forecast_at_each_stage(context, horizon):
    model = tiny_scaler(context_length=context, prediction_length=horizon)
    output = model(past_values=windows())
    assert output.stage_outputs.shape == (3, horizon, 2, 5) and output.stage_outputs.isfinite().all()
    assert torch.equal(output.stage_outputs[..., -1], output.prediction_outputs)


def test_stopping_early_gives_that_stage_and_skips_the_later_steps():
    model, passes = tiny_scaler(), []
    stages = model(past_values=windows()).stage_outputs
    model.network.refiner.llm.model.register_forward_pre_hook(lambda *_: passes.append(1))
    for steps, expected_passes in [(0, 0), (2, 3)]:
        model.config.inference_steps = steps
        passes.clear()
        assert torch.equal(compute_forecast(model), stages[..., steps]) and len(passes) == expected_passes


def test_series_beyond_refined_per_batch_stop_after_stage_one_in_training_only():
    model = tiny_scaler(refined_per_batch=2)
    stages = model(past_values=windows()).stage_outputs
    assert torch.equal(stages, tiny_scaler()(past_values=windows()).stage_outputs)
    torch.testing.assert_close(compute_forecast(model.train()), torch.cat([stages[:1, ..., -1], stages[1:, ..., 0]]))


def test_reward_model_chooses_the_candidate_that_it_scores_highest():
    model, records = tiny_scaler(num_candidates=3), {}
    model.network.reward.register_forward_hook(
        lambda _, inputs, scores: records.update(forecasts=inputs[1], scores=scores)
    )
    past = windows(batch=8, channels=1)
    selected = model.network(build_network_input(past)).forecast[..., 0]
    assert torch.equal(selected, records["forecasts"][torch.arange(8), records["scores"].argmax(1)])
    assert records["forecasts"].std(1).min() > 0


@pytest.mark.parametrize("family", LLMS)
def test_activation_checkpointing_recomputes_layers_and_gives_the_same_gradients(family):
    model, calls = tiny_scaler(llm_config=LLMS[family], tuning="lora", description_ids=[1, 2]), []
    expected = compute_gradients(model)
    model.activation_checkpointing_enable()
    adapter = next(module for name, module in model.named_modules() if name.endswith("lora_A.default"))
    adapter.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(compute_gradients(model), expected, rtol=1e-3, atol=1e-5)
    assert len(calls) == 2 * len(model.config.scales)


def test_bfloat16_llm_trains_in_float32_around_it():
    model = tiny_scaler(llm_dtype="bfloat16", tuning="lora", project_prototypes=True)
    assert model.network.refiner.get_word_embeddings().dtype == torch.bfloat16
    assert {gradient.dtype for gradient in compute_gradients(model).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"context_length": 400}, "109 tokens, but the LLM has 64 positions"),
        ({"description_ids": [1] * 60}, "LLM has 64 positions"),
        ({"description_ids": [200]}, "from 0 to 199"),
        ({"scales": [0.5, 0.25, 1]}, "rise to 1"),
        ({"scales": []}, "rise to 1"),
        ({"inference_steps": 5}, "from 0 to 4"),
        ({"patch_length": 0}, "patch_length"),
        ({"refiner": "none", "tuning": "lora"}, "need an LLM"),
        ({"llm": None}, "`llm` is empty"),
        ({"llm_config": {"model_type": "t5"}}, "not a decoder"),
        ({"shape_config": backbone_config("lstm")}, "no backbone"),
    ],
)
def test_impossible_settings_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        ScalerForPrediction(scaler_config(**fields))
