import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from hf_ts.benchmarks import runner
from hf_ts.cli.main import main
from hf_ts.training.trainer import TimeSeriesTrainer

RECIPE = """
title = "Two priors"
datasets = ["traffic", "weather"]
horizons = [4]
seeds = [0, 1]
scores = ["mse"]
max_steps = 2
settings = { context_length = 24, forecaster_config.width = 8 }
variants.standard = {}
variants.mean.settings.prior = "mean"
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(["benchmark", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return pd.read_csv(io.StringIO(out)) if out else None, err

    return run_command


def test_a_benchmark_gives_one_row_per_model_and_leaves_no_file(command, data_dir, tmp_path):
    table, _ = command("TRAFFIC", "--horizon", 12, "--max-steps", 0, "--data-dir", data_dir)
    assert list(table) == ["dataset", "model", "horizon", "windows", "mse", "mae", "components"]
    assert table["model"].tolist()[1:] == ["linear-anchor", "seasonal-naive"]
    # After 0 steps the network has no weight, so the row is not credited to the method.
    assert "ridge" in table["model"][0] and table["model"][0] == table["components"][0].replace(" ", "")
    assert table["windows"].tolist() == [69] * 3
    assert table["mse"][1] < table["mse"][2] < 0.1
    assert not list(tmp_path.iterdir())


def test_a_strided_run_reports_its_stride(command, data_dir):
    table, stderr = command("traffic", "--horizon", 12, "--max-steps", 0, "--stride", 10, "--data-dir", data_dir)
    assert table["stride"].tolist() == [10] * 3 and table["windows"].tolist() == [7] * 3 and "strided" in stderr


@pytest.mark.parametrize(
    ("name", "scores", "baselines"),
    [
        ("m4-yearly", "smape mase owa coverage", "linear-anchor seasonal-naive naive2"),
        ("psm", "auc_pr vus_pr f1 pa_f1", "pca random"),
        ("heartbeat", "accuracy", "nearest-neighbour"),
    ],
)
def test_each_protocol_has_its_scores_and_baselines(name, scores, baselines, command, data_dir):
    table, _ = command(name, "--max-steps", 0, "--data-dir", data_dir)
    assert list(table)[4:-1] == scores.split() and table["model"].tolist()[1:] == baselines.split()
    assert table.iloc[0, 4:].notna().all()
    assert table["model"][0] not in ("adaptive-scale", "winots", "linear-anchor")


def test_a_recipe_resumes_and_reruns_on_changed_data(command, data_dir, tmp_path, monkeypatch):
    shutil.copytree(data_dir / "traffic", tmp_path / "data/traffic")
    (tmp_path / "custom.toml").write_text(RECIPE)
    records, protocol, started_runs = tmp_path / "results/records.jsonl", runner.PROTOCOLS["long-horizon"], []

    def fail_on_third_run(run, *arguments):
        started_runs.append(run)
        if len(started_runs) == 3:
            raise OSError("interrupted")
        return protocol(run, *arguments)

    monkeypatch.setitem(runner.PROTOCOLS, "long-horizon", fail_on_third_run)
    command("custom.toml", "--data-dir", "data", status=2)
    table, stderr = command("custom.toml", "--data-dir", "data")
    assert len(started_runs) == 5 and started_runs[2] == started_runs[3] and "Not run" in stderr and "weather" in stderr
    assert table["model"].tolist() == ["standard", "linear-anchor", "seasonal-naive", "mean"]
    assert table["seeds"].tolist() == [2] * 4 and "mse_std" in table
    pd.testing.assert_frame_equal(command("custom.toml", "--data-dir", "data")[0], table)
    assert len(started_runs) == 5 and list(records.parent.iterdir()) == [records]

    last = json.loads(records.read_text().splitlines()[-1])
    assert last["config"]["prior"] == "mean" and last["config"]["forecaster_config"]["width"] == 8
    assert last["hardware"] and last["versions"]["torch"] and str(tmp_path) not in records.read_text()

    shutil.copy(data_dir / "weather/weather.csv", tmp_path / "data/traffic/traffic.csv")
    command("custom.toml", "--data-dir", "data", "--variant", "mean", "--seed", 1)
    assert len(started_runs) == 6
    command("report")
    assert "traffic" in (tmp_path / "docs/results.md").read_text()


def test_a_run_interrupted_in_training_resumes_and_records_no_duration(command, data_dir, tmp_path, monkeypatch):
    arguments = ["traffic", "--horizon", 4, "--max-steps", 6, "--data-dir", data_dir]
    resumable = [*arguments, "--records", "runs.jsonl", "--resume"]
    expected, _ = command(*arguments)
    training_step, steps = TimeSeriesTrainer.training_step, []

    def fail_on_fifth_step(trainer, *inputs):
        steps.append(trainer.state.global_step)
        if len(steps) == 5:
            raise OSError("interrupted")
        return training_step(trainer, *inputs)

    monkeypatch.setattr(TimeSeriesTrainer, "training_step", fail_on_fifth_step)
    monkeypatch.setattr("hf_ts.tasks.run_context._SAVE_SECONDS", 1e-9)
    command(*resumable, status=2)
    pd.testing.assert_frame_equal(command(*resumable)[0], expected)
    assert steps == [0, 1, 2, 3, 4, 4, 5]
    assert json.loads((tmp_path / "runs.jsonl").read_text())["seconds"] is None
    assert [path.name for path in tmp_path.iterdir()] == ["runs.jsonl"]


def test_a_score_that_is_not_finite_is_an_error_and_is_not_recorded(command, data_dir, tmp_path):
    shutil.copytree(data_dir / "MSL", tmp_path / "MSL")
    np.save(tmp_path / "MSL/MSL_test_label.npy", np.zeros(240))
    _, stderr = command("MSL", "--max-steps", 0, "--data-dir", ".", "--records", "runs.jsonl", status=2)
    assert "no finite scores" in stderr and not (tmp_path / "runs.jsonl").exists()


def test_list_names_datasets_pairs_and_recipes(command):
    assert {"ETTh1", "m4-hourly", "ETTh1-to-ETTh2", "scaler-table-4"} <= set(command("list")[0]["name"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("etth9", "no benchmark"),
        ("traffic --horizon 0", "at least 1"),
        ("traffic --stride 0", "at least 1"),
        ("traffic --horizon 4 --set widht=3", "no setting"),
        ("traffic --set seed=3", "cannot be a setting"),
        ("traffic --set token=secret", "settings are recorded"),
        ("traffic --variant a", "--variant selects part of a recipe"),
        ("traffic --resume", "--records"),
        ("traffic --records .", "Cannot write records"),
        ("m3-yearly --horizon 7", "holds out 6 steps"),
        ("MSL --method scaler", "only forecasts"),
        ("scaler-llm --variant nothing", "no variant"),
        ("missing.toml", "not a recipe"),
        ("report", "no records"),
    ],
)
def test_bad_input_is_one_message_and_no_output(arguments, message, command, data_dir, tmp_path):
    table, stderr = command(*arguments.split(), "--data-dir", data_dir, status=2)
    assert table is None and message in stderr and not list(tmp_path.iterdir())
