"""Checkpoints that release 0.1.0 wrote in format 1 give the outputs that it recorded."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForTimeSeriesPrediction

import hf_ts

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
CASES = json.loads((FIXTURES / "cases.json").read_text())
ENCODER_OUTPUTS = {"last_hidden_state", "pooler_output"}
# Allows for float32 rounding, which depends on the CPU's instruction set.
TOLERANCES = {"rtol": 2e-4, "atol": 2e-4}


def load_model(model_class, directory):
    return model_class.from_pretrained(directory, cache_dir=FIXTURES / "hub_cache", local_files_only=True)


def assert_task_outputs(task, name):
    for index, call in enumerate(CASES[name]["calls"]):
        paths = {key: FIXTURES / "inputs" / f"{value}.csv" for key, value in call.items() if key.endswith("df")}
        result = task.predict_df(**call | paths)
        expected = pd.read_csv(FIXTURES / "expected" / f"{name}.{index}.csv")
        assert list(result.columns) == list(expected.columns)
        floats = expected.select_dtypes(float).columns
        pd.testing.assert_frame_equal(result[floats], expected[floats], check_dtype=False, **TOLERANCES)
        pd.testing.assert_frame_equal(*(frame.drop(columns=floats).astype(str) for frame in (result, expected)))
    if "threshold" in CASES[name]:
        assert task.threshold == pytest.approx(CASES[name]["threshold"], rel=1e-5)


@torch.no_grad()
def assert_model_outputs(model, name, output_names):
    expected = load_file(FIXTURES / "expected" / f"{name}.safetensors")
    outputs = dict(model(past_values=expected["past_values"]))
    outputs["anchor_outputs"] = outputs.get("ridge_outputs")  # The name in release 0.1.0.
    torch.testing.assert_close(
        {key: outputs[key] for key in output_names}, {key: expected[key] for key in output_names}, **TOLERANCES
    )


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["calls"]])
def test_task_gives_the_recorded_table(name):
    task_class = getattr(hf_ts, CASES[name]["task"])
    assert_task_outputs(task_class.from_pretrained(FIXTURES / "checkpoints" / name), name)


# Release 0.1.0's `forward` omitted the per-series normalization of `detector_hosts`, so only its table is a reference.
@pytest.mark.parametrize(
    "name",
    [name for name, case in CASES.items() if set(case["outputs"]) - ENCODER_OUTPUTS and name != "detector_hosts"],
)
def test_model_gives_the_recorded_tensors(name):
    case = CASES[name]
    model_class = AutoModelForTimeSeriesPrediction if case["task"] == "Forecaster" else getattr(hf_ts, case["model"])
    model = load_model(model_class, FIXTURES / "checkpoints" / name)
    assert_model_outputs(model, name, set(case["outputs"]) - ENCODER_OUTPUTS)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "pooler_output" in case["outputs"]])
def test_auto_model_gives_the_recorded_encoder_outputs(name):
    assert_model_outputs(load_model(AutoModel, FIXTURES / "checkpoints" / name), name, ENCODER_OUTPUTS)


@pytest.mark.parametrize("name", ["winots_pretraining", "winots_pretraining_jepa"])
def test_pretraining_model_loads_every_saved_tensor(name):
    directory = FIXTURES / "checkpoints" / name
    loaded = hf_ts.WinoTSForPreTraining.from_pretrained(directory).state_dict().values()
    for key, saved in load_file(directory / "model.safetensors").items():
        assert any(torch.equal(saved, tensor) for tensor in loaded), key


@pytest.mark.parametrize(
    "name",
    [
        "forecaster_default",
        "forecaster_covariates",
        "adaptive_scale_scaler",
        "scaler_lora",
        "winots_forecaster",
        "winots_encoder",
        "detector_hosts",
        "detector_paper",
        "classifier_rocket",
        "classifier_network",
    ],
)
def test_checkpoint_saved_again_gives_the_recorded_table(name, tmp_path):
    task_class = getattr(hf_ts, CASES[name]["task"])
    task_class.from_pretrained(FIXTURES / "checkpoints" / name).save_pretrained(tmp_path / "model")
    assert_task_outputs(task_class.from_pretrained(tmp_path / "model"), name)
