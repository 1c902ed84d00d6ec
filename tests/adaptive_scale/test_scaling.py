import numpy as np
import pytest
import torch
import transformers
from transformers import PatchTSMixerConfig, PatchTSTConfig

from hf_ts import AdaptiveScaleConfig, AdaptiveScaleForPrediction, BackboneConfig, InputError
from hf_ts.layers.normalization import standardize_window
from hf_ts.models.forecast_networks import NetworkInput


def build_model(**fields):
    torch.manual_seed(0)
    small = {"forecaster_config": BackboneConfig(width=8, ffn_width=8, depth=1), "use_anchor": False}
    return AdaptiveScaleForPrediction(AdaptiveScaleConfig(context_length=8, prediction_length=3, **small | fields))


def compute_loc_and_scale(model, values):
    values = values.double().transpose(1, 2)
    return model.normalization(standardize_window(values, ~values.isnan()))


def make_amounts(batch=16):
    return torch.rand(batch, 8, 2, generator=torch.Generator().manual_seed(1)) * 10 ** torch.rand(batch, 1, 2).mul(4)


def test_prior_is_one_plus_the_mean_of_the_non_zero_steps():
    values = torch.tensor([0, 3, 0, -5, torch.nan, 10, 0, 0])[None, :, None]
    loc, scale = compute_loc_and_scale(build_model(prior="mean", calibration="none"), values)
    assert (loc.item(), scale.item()) == pytest.approx((0, 1 + 18 / 3))


@pytest.mark.parametrize(
    ("prior", "expected"), [("none", (0, 1)), ("global-standard", (4, 26**0.5 / 3**0.5)), ("global-minmax", (1, 7))]
)
def test_global_priors_come_from_the_training_values(prior, expected):
    model = build_model(prior=prior, calibration="none")
    model.normalization.fit(np.array([1, 3, np.nan, 8]))
    assert [part.unique().item() for part in compute_loc_and_scale(model, make_amounts())] == pytest.approx(expected)


def test_calibrating_multiplies_the_prior_by_the_batch_mean_and_tracks_its_running_mean():
    model, values, coefficients = build_model(prior="mean", calibration="always").train(), make_amounts(), []
    model.normalization.calibrator.register_forward_hook(
        lambda *call: coefficients.append(call[2].sigmoid().mean().item())
    )
    prior = 1 + values.mean(1)[..., None]
    torch.testing.assert_close(compute_loc_and_scale(model, values)[1].float(), prior * coefficients[0])
    for _ in range(200):
        compute_loc_and_scale(model, values)
    torch.testing.assert_close(compute_loc_and_scale(model.eval(), values[:1])[1].float(), prior[:1] * coefficients[0])


@pytest.mark.parametrize(("bias", "factor"), [((9.0, -9.0), 1.0), ((-9.0, 9.0), 0.5)])
def test_selection_keeps_either_the_prior_or_the_calibrated_scale(bias, factor):
    model, values = build_model(prior="mean").eval(), make_amounts()
    model.normalization.selector[-1].bias.data = torch.tensor(bias)
    torch.testing.assert_close(
        compute_loc_and_scale(model, values)[1].float(), factor * (1 + values.mean(1)[..., None])
    )


def test_training_choice_is_hard_and_has_gradients_for_selector_calibrator_and_convolutions():
    model, values = build_model(prior="mean").train(), make_amounts(64)
    ratios = compute_loc_and_scale(model, values)[1] / (1 + values.double().mean(1)[..., None])
    assert len(ratios.round(decimals=4).unique()) == 2
    model(values, future_values=values[:, :3]).loss.backward()
    parts = model.normalization
    assert all(part[0].weight.grad.abs().sum() > 0 for part in (parts.selector, parts.calibrator, parts.encoder))


@pytest.mark.parametrize(
    "wrapped",
    [
        BackboneConfig(width=8),
        PatchTSTConfig(d_model=8, ffn_dim=8, num_hidden_layers=1, patch_length=2, scaling="std"),
        PatchTSMixerConfig(num_layers=1, patch_length=2, patch_stride=2, scaling="std"),
    ],
    ids=["mlp", "patchtst", "patchtsmixer"],
)
def test_forecast_is_the_network_on_the_scaled_window_times_the_scale(wrapped):
    model, values = build_model(prior="mean", calibration="always", forecaster_config=wrapped).eval(), make_amounts()
    scale = 0.5 * (1 + values.mean(1, keepdim=True))
    side, mask = model.preprocess_inputs(values).side_features, torch.ones_like(values, dtype=torch.bool)
    inner = model.network(NetworkInput(values / scale, mask, side)).forecast
    torch.testing.assert_close(model(values).prediction_outputs, inner * scale, rtol=1e-3, atol=1e-3)
    # A network that normalized its own input would undo the scale exactly.
    assert not torch.allclose(
        model.network(NetworkInput(2 * values / scale, mask, side)).forecast, 2 * inner, atol=1e-3
    )


@pytest.mark.parametrize("mode", ["common_channel", "mix_channel"])
def test_wrapped_patchtsmixer_equals_the_transformers_model_with_its_weights(mode):
    fields = {"num_layers": 1, "patch_length": 3, "patch_stride": 2, "num_input_channels": 2, "mode": mode}
    network = build_model(forecaster_config=PatchTSMixerConfig(**fields)).network.eval()
    config = PatchTSMixerConfig(context_length=8, prediction_length=3, scaling=None, **fields)
    reference, values = transformers.PatchTSMixerForPrediction(config).eval(), torch.randn(4, 8, 2)
    reference.load_state_dict(network.state_dict())
    forecast = network(NetworkInput(values, values.isfinite(), torch.zeros(4, 2, 4))).forecast
    torch.testing.assert_close(forecast, reference(values).prediction_outputs)


def test_wrapped_patchtsmixer_refuses_a_long_patch_and_another_channel_count():
    with pytest.raises(InputError, match="patch_length` is 8"):
        build_model(forecaster_config=PatchTSMixerConfig(patch_length=8))
    model = build_model(forecaster_config=PatchTSMixerConfig(patch_length=2, mode="mix_channel"))
    with pytest.raises(InputError, match="num_input_channels` is 1"):
        model(make_amounts())
