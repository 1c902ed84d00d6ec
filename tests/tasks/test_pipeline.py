"""Checkpoints in other libraries: the transformers pipeline and fev."""

import json
import runpy
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import pipeline

from hf_ts import Forecaster

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def frame():
    days, rng = pd.date_range("2024-01-01", periods=60), np.random.default_rng(0)
    levels = {"z": 1, "10": 100, "9": 10_000}  # Not in the order in which fev sorts them.
    parts = [
        pd.DataFrame({"id": name, "timestamp": days, "target": level * (9 + days.day_of_week + rng.normal(size=60))})
        for name, level in levels.items()
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.fixture(scope="module")
def checkpoint(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pipeline") / "model"
    Forecaster(5, max_steps=0).fit(frame.groupby("id").head(50)).save_pretrained(directory)
    return str(directory)


def test_the_pipeline_gives_what_predict_df_gives(checkpoint, frame):
    options = {"prediction_length": 9, "quantile_levels": [0.25]}
    expected = Forecaster.from_pretrained(checkpoint).predict_df(frame, batch_size=2, **options)
    pipe = pipeline("time-series-forecasting", model=checkpoint, prediction_length=9, batch_size=2)
    for forecast in pipe([frame, datasets.Dataset.from_pandas(frame)], quantile_levels=[0.25]):
        pd.testing.assert_frame_equal(forecast, expected)
    assert len(pipe(frame, prediction_length=2)) == 3 * 2


def test_a_saved_pipeline_is_a_plain_checkpoint(checkpoint, frame, tmp_path):
    pipe = pipeline("time-series-forecasting", model=checkpoint)
    pipe.save_pretrained(tmp_path / "again")
    pd.testing.assert_frame_equal(pipeline("time-series-forecasting", model=tmp_path / "again")(frame), pipe(frame))


def test_the_pipeline_does_not_select_mps(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("transformers.pipelines.base.is_torch_mps_available", lambda: True)
    assert pipeline("time-series-forecasting", model=checkpoint).device.type == "cpu"


def test_fev_gives_the_same_mase_as_our_backtest(checkpoint, frame, tmp_path, monkeypatch, capsys):
    frame.to_parquet(tmp_path / "data.parquet")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    arguments = [checkpoint, str(tmp_path / "data.parquet"), "--horizon", "5", "--seasonality", "7"]
    monkeypatch.setattr(sys, "argv", ["evaluate_with_fev.py", *arguments])
    runpy.run_path(str(EXAMPLES / "evaluate_with_fev.py"), run_name="__main__")
    scores = Forecaster.from_pretrained(checkpoint).backtest(frame, n_windows=1).scores
    assert json.loads(capsys.readouterr().out)["MASE"] == pytest.approx(scores["mase"][0], rel=1e-4)
