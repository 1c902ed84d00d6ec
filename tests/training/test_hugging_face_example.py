"""`examples/fine_tune_and_share.py`, against the stand-in for the Hub."""

import runpy
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hub_stand_in import use_hub
from tiny_models import tiny_winots

from hf_ts import WinoTSForPrediction

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune_and_share.py"


@pytest.mark.slow
def test_example_learns_and_pushes_the_model_that_it_evaluated(tmp_path, monkeypatch, capsys):
    values = np.stack([10 * level + np.sin(np.arange(100) * np.pi / 4 + level) for level in range(4)])
    datasets.Dataset.from_dict({"target": values}).to_parquet(tmp_path / "series" / "train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "org/encoder", "series", "org/model", "--horizon", "4", "--max-steps", "30"])
    with use_hub(tmp_path / "home") as hub:
        tiny_winots("WinoTSModel").push_to_hub("org/encoder")
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        pushed = WinoTSForPrediction.from_pretrained("org/model")
    initial_mae, final_mae = map(float, capsys.readouterr().out.split()[-2:])
    assert final_mae < initial_mae / 2 and hub.repositories["org/model"].private
    past, future = torch.tensor(values)[..., None].split([96, 4], dim=1)
    assert (pushed(past_values=past).prediction_outputs - future).abs().mean().item() == pytest.approx(
        final_mae, rel=1e-2
    )
