"""`torch.compile`, `torch.export` and ONNX. Graphs are traced on clean windows and checked on irregular ones."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from tiny_models import HORIZON, backbone_config, tiny_adaptive_scale, tiny_winots, windows

from hf_ts import CurveTransformerForPrediction, get_checkpoint_path
from hf_ts.estimators.stacking import MEMBERS
from hf_ts.layers.calendar_features import compute_calendar_features
from hf_ts.layers.exportable_operators import ExportableOperators

LENGTH = 64
DYNAMIC_BATCH = ({0: torch.export.Dim("batch")},)
COVARIATES = [
    {"name": "price", "role": "known", "levels": None},
    {"name": "event", "role": "known", "levels": ["a", "b"]},
    {"name": "region", "role": "static", "levels": ["a", "b"]},
]


def make_irregular_windows():
    values = 30 + windows(8, 2, LENGTH, seed=1)
    values[0, : LENGTH // 2] = torch.nan
    values[1, ::5] = torch.nan
    values[2, -9] = 3000
    values[3] = 7
    values[4, -35:, 0] = torch.nan
    values[5, -25:] += 400
    values[6] *= values[6] > values[6].median()
    values[7, :-2] = torch.nan
    return values


def make_forecaster_inputs():
    covariates = torch.rand(8, LENGTH + HORIZON, 3, generator=torch.Generator().manual_seed(0))
    covariates[..., 1], covariates[..., 2] = covariates[..., 1].round(), 1
    covariates[0, 40:44] = torch.nan
    return {
        "past_values": make_irregular_windows(),
        "past_covariates": covariates[:, :LENGTH],
        "future_covariates": covariates[:, LENGTH:],
        "future_times": 20_000 + torch.arange(8 * HORIZON, dtype=torch.float64).view(8, HORIZON),
    }


def build_stack(covariates=None):
    """Every member of the default forecaster. The network has no weight, so only a graph runs it."""
    members = {"use_experts": True, "use_lag_regression": True, "use_base": True, "remove_level_shifts": True}
    seasons = {"season_length": 7, "season_lengths": [7, 28.5], "calendar_features": ["weekday", "day_of_month"]}
    model = tiny_adaptive_scale(backbone_config(), covariates=covariates, mask_spikes=True, **members, **seasons)
    for layer in model.members["lag_regression"]._get_layers():
        layer.normal_(0, 0.1)
    has_weight = torch.tensor([name not in ("network", "external") for name in MEMBERS])
    model.stacking.point_weights.copy_(has_weight / has_weight.sum())
    model.stacking.interval_weights.copy_(torch.tensor([name in model.members for name in MEMBERS]) / 2)
    model.stacking.dispersion_weight.fill_(0.5)
    if covariates:
        model.covariate_regression.effect_variance.fill_(0.1)
        model.covariate_regression.level_codes.normal_()
        model.covariate_regression.is_logarithmic[0] = True
    return model.requires_grad_(False)


def assert_outputs_close(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("covariates", [None, COVARIATES], ids=["plain", "covariates"])
def test_the_general_path_with_exportable_operators_equals_eager_execution(covariates, monkeypatch):
    model, inputs = build_stack(covariates), make_forecaster_inputs()
    expected = model(**inputs)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    with ExportableOperators():
        assert_outputs_close(model(**inputs), expected)


def test_day_of_month_equals_numpy_for_a_whole_gregorian_cycle():
    dates = np.arange("1800-01-01", "2201-01-01", dtype="datetime64[D]")
    angles = 2 * np.pi * (dates - dates.astype("datetime64[M]")).astype(float) / 30.5
    features = compute_calendar_features(torch.from_numpy(dates.astype(float)), ["day_of_month"])
    np.testing.assert_allclose(features[:, [0, 2]], np.stack([np.sin(angles), np.cos(angles)], 1), atol=1e-6)


@pytest.mark.slow
def test_the_encoder_compiles_and_exports_to_onnx_with_a_dynamic_batch_size():
    model, values = tiny_winots("WinoTSModel").requires_grad_(False), make_irregular_windows()
    values[0, :, 0] = torch.nan
    expected = model(values)
    torch.compiler.reset()
    assert_outputs_close(torch.compile(model, fullgraph=True, backend="eager")(values), expected)
    program = torch.export.export(model, (windows(length=LENGTH),), dynamic_shapes=DYNAMIC_BATCH)
    assert_outputs_close(program.module()(values), expected)
    evaluator = ReferenceEvaluator(torch.onnx.export(program, verbose=False).model_proto)
    outputs = map(torch.from_numpy, evaluator.run(None, {"past_values": values.numpy()}))
    assert_outputs_close(zip(expected, outputs, strict=True), expected)


@pytest.mark.slow
def test_the_base_model_compiles_as_one_graph():
    model = CurveTransformerForPrediction.from_pretrained(get_checkpoint_path("base")).requires_grad_(False)
    arguments = {"past_values": make_irregular_windows(), "prediction_length": 4, "quantile_levels": (0.05, 0.25)}
    torch.compiler.reset()
    assert_outputs_close(torch.compile(model, fullgraph=True, backend="eager")(**arguments), model(**arguments))


@pytest.mark.slow
def test_the_default_forecaster_exports_with_a_dynamic_batch_size():
    model, values = build_stack(), make_irregular_windows()
    program = torch.export.export(model, (windows(length=LENGTH),), dynamic_shapes=DYNAMIC_BATCH)
    assert_outputs_close(program.module()(values), model(values))
