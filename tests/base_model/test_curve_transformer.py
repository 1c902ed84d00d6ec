import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoModel

from hf_ts import CurveTransformerConfig, CurveTransformerForPrediction, InputError
from hf_ts.data.synthetic import SyntheticSeries, generate_batch
from hf_ts.training.base_pretraining import BasePretrainer, BasePretrainingArguments


def build_model():
    torch.manual_seed(0)
    config = CurveTransformerConfig(backbone={"width": 16, "depth": 1, "ffn_width": 16, "num_heads": 2})
    model = CurveTransformerForPrediction(config).eval()
    torch.nn.init.normal_(model.network.curve_head.readout.weight, std=0.1)
    return model


@pytest.fixture(scope="module")
def model():
    return build_model().requires_grad_(False)


@pytest.fixture(scope="module")
def batch():
    batch = generate_batch(torch.Generator().manual_seed(0), 24, 0, covariate_count=2)
    return {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in batch.items()}


def assert_same_forecast(actual, expected):
    scale = expected.abs().amax((1, 2, 3), keepdim=True) + 1e-12
    torch.testing.assert_close(actual / scale, expected / scale, atol=1e-4, rtol=0)


@pytest.mark.parametrize("window_index", range(3))
def test_generator_is_seeded_and_every_series_has_a_finite_target(window_index):
    first, second, other = (
        generate_batch(torch.Generator().manual_seed(seed), 8, window_index, 1) for seed in (0, 0, 1)
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0, equal_nan=True)
    assert not torch.equal(first["future_values"][:, 0], other["future_values"][:, 0])
    assert first["future_values"][:, 0].isfinite().all()
    assert not first["past_values"].isinf().any()


@pytest.mark.parametrize("factor", [1e-200, 3.7, 1e200, -2.0])
def test_forecast_is_scale_equivariant(model, batch, factor):
    scaled = model(**batch | {"past_values": factor * batch["past_values"]}).quantile_outputs / factor
    assert_same_forecast(scaled if factor > 0 else scaled.flip(-1), model(**batch).quantile_outputs)


def test_forecast_does_not_depend_on_the_batch_padding_or_targets(model, batch):
    expected = model(**batch).quantile_outputs[:3]
    inputs = {name: tensor[:3] for name, tensor in batch.items() if name != "future_values"}
    inputs |= {name: F.pad(inputs[name], (0, 0, 700, 0), value=torch.nan) for name in inputs if name.startswith("past")}
    assert_same_forecast(model(**inputs).quantile_outputs, expected)


def test_forecast_does_not_depend_on_the_horizon(model, batch):
    short, long = (model(batch["past_values"], horizon, (12,)).quantile_outputs for horizon in (8, 500))
    assert_same_forecast(long[:, :8], short)
    assert long.isfinite().all()


def test_channels_are_forecast_independently(model, batch):
    together = model(batch["past_values"].transpose(0, 2), 5, (12,)).quantile_outputs
    assert_same_forecast(together.transpose(0, 2), model(batch["past_values"], 5, (12,)).quantile_outputs)


def test_constant_covariates_have_no_effect(model, batch):
    covariates = {"past_covariates": torch.full((24, 128, 2), 0.1), "future_covariates": torch.ones(24, 8, 2)}
    expected = model(batch["past_values"], 8, (12,)).quantile_outputs
    assert_same_forecast(model(batch["past_values"], 8, (12,), **covariates).quantile_outputs, expected)


@pytest.mark.parametrize(
    "history",
    [
        [5.0],
        [0.0],
        [np.nan],
        [3.0] * 50,
        [1.0, 2.0] * 30,
        [1.7e308, -1.7e308] * 5,
        [1e30] + [1e-30] * 600,
        [5e-324, 0.0],
    ],
    ids=range(8),
)
def test_quantiles_are_finite_and_ordered_for_degenerate_histories(model, history):
    values = torch.tensor(history, dtype=torch.float64)[None, :, None]
    output = model(values, 400, (7, 365), quantile_levels=[0.001, 0.05, 0.1, 0.33, 0.5, 0.9, 0.999])
    assert output.quantile_outputs.isfinite().all() and output.mean_outputs.isfinite().all()
    assert (output.quantile_outputs[..., 1:] >= output.quantile_outputs[..., :-1]).all()


def test_interpolated_levels_match_the_trained_ones(model, batch):
    output = model(**batch)
    assert_same_forecast(
        model(**batch, quantile_levels=[0.1, 0.5, 0.9]).quantile_outputs, output.quantile_outputs[..., ::4]
    )
    assert torch.equal(output.prediction_outputs, output.quantile_outputs[..., 4])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"past_values": torch.ones(4, 2)}, "past_values"),
        ({"prediction_length": None}, "prediction_length"),
        ({"season_lengths": (7, 30, 365)}, "two seasons"),
        ({"season_lengths": (0,)}, "season_lengths"),
        ({"past_covariates": torch.ones(1, 9, 2)}, "future_covariates"),
        ({"future_values": torch.ones(1, 4, 1)}, "future_values"),
        ({"quantile_levels": [1.0]}, "quantile_levels"),
    ],
)
def test_invalid_arguments_are_named(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model(**{"past_values": torch.ones(1, 9, 1), "prediction_length": 3} | arguments)


def test_lora_adapter_receives_gradients(batch):
    model = get_peft_model(build_model(), LoraConfig(r=2, target_modules=["query_key_value", "expansion"]))
    model(**batch).loss.backward()
    gradients = [parameter.grad for name, parameter in model.named_parameters() if "lora_B" in name]
    assert len(gradients) == 2
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_pretraining_lowers_the_loss_and_saves_a_checkpoint(tmp_path, batch):
    model = build_model()
    initial_loss, initial_weight = model(**batch).loss, model.network.backbone.blocks[0].expansion.weight.clone()
    arguments = BasePretrainingArguments(str(tmp_path), max_steps=10, per_device_train_batch_size=4, use_cpu=True)
    trainer = BasePretrainer(model, arguments, train_dataset=SyntheticSeries())
    trainer.train()
    trainer.save_model()
    reloaded = AutoModel.from_pretrained(tmp_path)
    assert reloaded(**batch).loss < initial_loss
    assert not torch.equal(reloaded.network.backbone.blocks[0].expansion.weight, initial_weight)
    assert torch.equal(reloaded(**batch).quantile_outputs, model(**batch).quantile_outputs)
