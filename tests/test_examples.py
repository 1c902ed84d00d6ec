"""The examples that need no launcher or Hub server."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoModel

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_script


@pytest.mark.slow
def test_adaptive_scale_example_learns_and_saves(run_example, tmp_path, capsys):
    run_example("train_adaptive_scale.py", "--max-steps", 100, "--output-dir", tmp_path)
    assert float(capsys.readouterr().out.split()[-1]) < 1.5  # Each window's mean scores about 2.
    assert AutoModel.from_pretrained(tmp_path).config.prediction_length == 18


def test_demo_data_is_all_of_m3_monthly(run_example, tmp_path):
    run_example("write_m3.py", tmp_path / "m3.csv")
    assert pd.read_csv(tmp_path / "m3.csv")["series"].nunique() == 1428
