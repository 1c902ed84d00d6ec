"""SCALER through `Forecaster`, the command line and the example."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hub_stand_in import serve_hub
from tiny_models import CONTEXT, HORIZON, LLM_ID, cache_llm, save_llm, tiny_scaler, tiny_winots

from hf_ts import Forecaster, SeriesSet, TimeSeriesTrainer, TimeSeriesTrainingArguments, Windows
from hf_ts.cli.main import main
from hf_ts.models.checkpoint_io import use_load_options

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_scaler.py"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return str(save_llm(tmp_path_factory.mktemp("llm")))


@pytest.fixture
def table(tmp_path):
    load = 10 + np.sin(np.arange(120) * 2 * np.pi / 7) + np.random.default_rng(0).normal(0, 0.1, 120)
    pd.DataFrame({"date": pd.date_range("2024-01-01", periods=120), "load": load}).to_csv(
        tmp_path / "load.csv", index=False
    )
    return str(tmp_path / "load.csv")


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_each_preset_forecasts_a_table_and_its_checkpoint_agrees(preset, llm, table, tmp_path):
    forecaster = Forecaster(6, "scaler", llm=llm, preset=preset, max_steps=1).fit(table)
    config = forecaster.model.config
    assert (config.use_anchor, config.project_prototypes) == (preset == "default", preset == "paper")
    assert preset == "default" or (config.shape_config.width, config.shape_config.depth) == (16, 1)
    forecaster.save_pretrained(tmp_path / "out")
    assert not any(llm in file.read_text() for file in (tmp_path / "out").iterdir() if file.suffix != ".safetensors")
    forecast = Forecaster.from_pretrained(tmp_path / "out").predict_df(table)
    pd.testing.assert_frame_equal(forecast, forecaster.predict_df(table), check_exact=True)


def test_stage_one_starts_from_a_winots_encoder(llm, table, tmp_path):
    encoder = tiny_winots("WinoTSModel")
    encoder.save_pretrained(tmp_path / "encoder")
    model = Forecaster(6, "scaler", llm=llm, init=tmp_path / "encoder", max_steps=0).fit(table).model
    weights = model.network.shape_forecaster.backbone.state_dict()
    torch.testing.assert_close(weights, encoder.encoder.backbone.state_dict(), rtol=0, atol=0, check_device=False)


def test_resumed_training_with_a_referenced_llm_and_adapters_ends_with_the_same_weights(tmp_path):
    cache_llm(tmp_path / "cache")
    series = SeriesSet.from_arrays([np.sin(np.arange(100.0))])
    windows = Windows(series, CONTEXT, HORIZON, np.array([CONTEXT]), np.array([80]))

    def train(resume):
        with use_load_options(cache_dir=tmp_path / "cache", local_files_only=True):
            model = tiny_scaler(llm=LLM_ID, tuning="lora")
        settings = {"max_steps": 4, "per_device_train_batch_size": 4, "save_seconds": 0, "use_cpu": True}
        args = TimeSeriesTrainingArguments(tmp_path / "run", activation_checkpointing=True, **settings)
        TimeSeriesTrainer(model, args, train_dataset=windows).train(resume_from_checkpoint=resume)
        return model.state_dict()

    uninterrupted = train(None)
    torch.testing.assert_close(train(str(tmp_path / "run" / "checkpoint-2")), uninterrupted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--llm", "./no/such/llm"], "cannot be loaded"), (["--set", "context_length=999"], "64 positions")],
)
def test_an_unusable_llm_gives_exit_2_and_no_output(options, message, llm, table, tmp_path, capsys):
    command = ["forecast", table, "--horizon", "6", "--method", "scaler", "--save", str(tmp_path / "out"), "--llm", llm]
    with pytest.raises(SystemExit, match="2"):
        main([*command, *options])
    output, errors = capsys.readouterr()
    assert message in " ".join(errors.split()) and not output
    assert [entry.name for entry in tmp_path.iterdir()] == ["load.csv"]


@pytest.mark.slow
def test_example_trains_and_pushes_a_private_model_without_its_llm(llm, table, tmp_path):
    options = ["--horizon", "6", "--max-steps", "2", "--llm", LLM_ID, "--push-to-hub", "org/scaler-etth1"]
    with serve_hub() as hub:
        hub.publish(LLM_ID, Path(llm))
        subprocess.run(
            [sys.executable, EXAMPLE, table, *options], env=hub.environment(tmp_path), cwd=tmp_path, check=True
        )
    pushed = hub.repositories["org/scaler-etth1"]
    assert pushed.private and b"llm.model" not in pushed.files["model.safetensors"]
    saved = {file.name: file.read_bytes() for file in (tmp_path / "scaler-etth1").iterdir()}
    assert pushed.files == saved | {"README.md": pushed.files["README.md"]}  # The pushed card names the repository.
