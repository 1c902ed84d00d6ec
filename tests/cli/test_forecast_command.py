import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster
from hf_ts.training.callbacks import BestWeightsCallback

SMALL_RUN = ("--horizon", 3, "--max-steps", 10, "--set", "forecaster_config.width=16")


@pytest.fixture(autouse=True)
def sales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days = pd.date_range("2024-01-01", periods=70).strftime("%Y-%m-%d")
    values = 987_654 + 5 * (np.arange(140) % 7) + np.random.default_rng(0).normal(size=140).round(2)
    frame = pd.DataFrame({"shop": np.repeat(["secret-north", "007"], 70), "day": np.tile(days, 2), "sales": values})
    frame.to_csv("sales.csv", index=False)
    return frame


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_table_goes_to_standard_output_and_the_report_to_standard_error(command, tmp_path):
    status, out, err = command("forecast", "sales.csv", *SMALL_RUN, "--save", "out", "--plot", "plot.png")
    forecast = pd.read_csv(io.StringIO(out), dtype={"shop": str})
    assert status == 0
    assert list(forecast.columns) == ["shop", "day", "target_name", "predictions", "0.1", "0.5", "0.9"]
    assert forecast[["shop", "day"]].to_numpy().tolist()[2:4] == [["secret-north", "2024-03-13"], ["007", "2024-03-11"]]
    np.testing.assert_allclose(forecast["predictions"], 987_654 + np.tile([0, 5, 10], 2), atol=3)
    assert all(name in err for name in ("frequency D", "this model", "linear-anchor", "seasonal-naive"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "plot.png", "sales.csv"]
    assert command("forecast", "sales.csv", "--model", "out")[1] == out


def test_checkpoint_holds_no_ids_rows_paths_or_tokens(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    assert command("forecast", tmp_path / "sales.csv", *SMALL_RUN, "--save", tmp_path / "out")[0] == 0
    saved = read_files(tmp_path / "out")
    assert sorted(saved) == ["README.md", "config.json", "hf_ts_classes.py", "model.safetensors"]
    for private in ("secret-north", "987654", "98766", str(tmp_path), "sales.csv", "hf_abcdefgh"):
        assert not any(private.encode() in content[:100_000] for content in saved.values())
    assert b"linear-anchor" in saved["README.md"]


def test_column_names_stay_text_on_the_card_and_in_the_report(command, sales, tmp_path):
    names = {"sales": "<b>$x^{ | `a` \x1b[31m"}
    sales.rename(columns=names).to_csv("odd.csv", index=False)
    status, _, err = command("forecast", "odd.csv", *SMALL_RUN, "--save", "out")
    assert status == 0
    assert "\x1b" not in err
    assert "`` <b>$x^{ | `a` " in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv", "--horizon", 3], "absent.csv"),
        (["sales.csv", "--horizon", 3, "--target", "turnover"], "turnover"),
        (["text.csv", "--horizon", 3, "--target", "sales"], "lots"),
        (["sales.csv", "--horizon", 0], "horizon"),
        (["sales.csv", "--horizon", 10**9], "horizon"),
        (["sales.csv"], "--horizon"),
        (["sales.csv", "--horizon", 3, "--method", "arima"], "adaptive-scale"),
        (["sales.csv", "--horizon", 3, "--set", "dropuot=1"], "dropuot"),
        (["sales.csv", "--horizon", 3, "--set", "max_steps=1"], "--set"),
        (["sales.csv", "--horizon", 3, "--set", "forecaster_config.width=100000000"], "limit"),
        (["sales.csv", "--horizon", 3, "--quantile-levels", "10,90"], "between 0 and 1"),
        (["sales.csv", "--horizon", 3, "--method", "scaler", "--llm", "./absent-llm"], "absent-llm"),
        (["sales.csv", "--horizon", 3, "--device", "abacus"], "cpu"),
        (["sales.csv", "--model", "./absent-model"], "absent-model"),
        (["sales.csv", "--model", "notes", "--max-steps", 5], "--init"),
        (["sales.csv", "--model", "notes", "--metrics", "scores.csv"], "backtest"),
        (["sales.csv", "--horizon", 3, "--output", "./sales.csv"], "also an input"),
        (["sales.csv", "--horizon", 3, "--save", "notes"], "mine.txt"),
        (["sales.csv", "--horizon", 3, "--save", "sales.csv"], "is a file"),
        (["sales.csv", "--horizon", 3, "--save", "sales.csv/model"], "sales.csv"),
        (["sales.csv", "--horizon", 3, "--output", "out/forecast.csv"], "inside the --save"),
        (["sales.csv", "--horizon", 3, "--plot", "plot.docx"], ".png"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(command, sales, tmp_path, monkeypatch, arguments, message):
    sales.assign(sales=["lots", *sales["sales"][1:]]).to_csv("text.csv", index=False)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("keep")
    before = sorted(tmp_path.rglob("*")), read_files(tmp_path)
    monkeypatch.setattr(BestWeightsCallback, "__init__", lambda *_: pytest.fail("training began"))
    status, out, err = command("forecast", "--output", "result.csv", "--save", "out", *arguments)
    assert (status, out, err.count("hf-ts: error:")) == (2, "", 1)
    assert message in err.split("hf-ts: error:")[1]
    assert (sorted(tmp_path.rglob("*")), read_files(tmp_path)) == before


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_damaged_checkpoint_is_one_message(command, tmp_path, name):
    command("forecast", "sales.csv", *SMALL_RUN, "--save", "out")
    (tmp_path / "out" / name).write_bytes((tmp_path / "out" / name).read_bytes()[:200])
    status, out, err = command("forecast", "sales.csv", "--model", "out")
    assert (status, out, len(err.splitlines())) == (2, "", 1)


def test_interrupted_run_keeps_the_old_checkpoint_and_resumes_to_the_same_forecast(command, tmp_path, monkeypatch):
    arguments = ("forecast", "sales.csv", *SMALL_RUN, "--set", "use_anchor=false", "--save", "out")
    expected = command(*arguments)[1]
    old, steps, update = read_files(tmp_path / "out"), [], BestWeightsCallback.on_step_end

    def interrupt_once(self, args, state, *rest, **kwargs):
        steps.append(state.global_step)
        if steps == [1, 2, 3, 4]:
            raise KeyboardInterrupt
        update(self, args, state, *rest, **kwargs)

    monkeypatch.setattr("hf_ts.tasks.run_context._SAVE_SECONDS", 1e-9)
    monkeypatch.setattr(BestWeightsCallback, "on_step_end", interrupt_once)
    assert command(*arguments)[0] == 130
    assert read_files(tmp_path / "out") == old
    assert "other data or settings" in command(*arguments, "--resume", "--seed", 1)[2]
    assert command(*arguments, "--resume")[1] == expected
    assert steps[3:6] == [4, 4, 5]
    assert not (tmp_path / "out.partial").exists()


def test_init_may_be_the_directory_that_is_saved_into(command, tmp_path):
    command("forecast", "sales.csv", *SMALL_RUN, "--save", "out")
    assert command("forecast", "sales.csv", "--horizon", 3, "--max-steps", 4, "--init", "out", "--save", "out")[0] == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["forecaster_config"]["width"], Forecaster.from_pretrained("out").report["run"]["steps"]) == (16, 4)


@pytest.mark.parametrize(("option", "name"), [("--save", "out"), ("--output", "forecast.csv")])
def test_full_disk_is_one_message_and_keeps_the_earlier_result(command, tmp_path, option, name):
    resource = pytest.importorskip("resource")
    assert command("forecast", "sales.csv", *SMALL_RUN, "--save", "out", "--output", "forecast.csv")[0] == 0
    before, limits = read_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        status, _, err = command("forecast", "sales.csv", "--model", "out", "--horizon", 200, option, name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "too large" in err
    assert option == "--save" or name in err
    assert read_files(tmp_path) == before


def test_init_forecasts_the_checkpoints_horizon_by_default(command):
    assert command("forecast", "sales.csv", *SMALL_RUN, "--save", "out")[0] == 0
    status, out, _ = command("forecast", "sales.csv", "--init", "out", "--max-steps", 0)
    assert (status, len(pd.read_csv(io.StringIO(out)))) == (0, 2 * 3)


def test_the_error_is_all_that_the_process_prints():
    # The finalizer stands for a library that reports leaks while the interpreter shuts down.
    script = "import atexit, os; atexit.register(os.write, 2, b'leak'); from hf_ts.cli.main import main; main()"
    arguments = ["forecast", "absent.csv", "--horizon", "3"]
    run = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    [line] = run.stderr.splitlines()
    assert run.returncode == 2 and line.startswith("hf-ts: error:") and "absent.csv" in line
