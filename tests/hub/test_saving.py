"""Saving and resumable state delete only what the package wrote."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import torch
from filelock import FileLock
from peft import LoraConfig, get_peft_model

from hf_ts import Embedder, Forecaster, InputError
from hf_ts.tasks.run_state import STATE_DIRECTORY_NAME

CHECKPOINT_NAMES = {"README.md", "config.json", "hf_ts_classes.py", "model.safetensors"}
STEP_SAVES = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}


def list_files(directory):
    return {str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file()}


def write_files(directory, names):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text("mine")


@contextmanager
def hold_lock(checkpoint_dir):
    """A lock that is not the package's own instance excludes it just as another process does."""
    Path(checkpoint_dir, STATE_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    with FileLock(Path(checkpoint_dir, STATE_DIRECTORY_NAME, "lock").resolve()):
        yield


def test_saving_inside_checkpoint_dir_keeps_the_checkpoint_and_the_users_files(workspace, sales):
    write_files("run", ["notes.txt", "training/checkpoint-1/mine.bin"])
    forecaster = Forecaster(3, checkpoint_dir="run", **STEP_SAVES).fit(sales)
    assert any(name.endswith("trainer_state.json") for name in list_files("run"))
    write_files("run", ["later.txt"])
    forecaster.save_pretrained("run/final")
    expected = {"notes.txt", "training/checkpoint-1/mine.bin", "later.txt"}
    assert list_files("run") == expected | {f"final/{name}" for name in CHECKPOINT_NAMES}
    pd.testing.assert_frame_equal(
        Forecaster.from_pretrained("run/final").predict_df(sales), forecaster.predict_df(sales)
    )


@pytest.mark.parametrize("destination", ["run", f"run/{STATE_DIRECTORY_NAME}/final"])
def test_the_destination_may_overlap_the_run_state(workspace, sales, destination):
    Forecaster(3, checkpoint_dir="run", **STEP_SAVES).fit(sales).save_pretrained(destination)
    assert list_files(destination) == CHECKPOINT_NAMES


def test_checkpoint_dir_is_removed_only_if_the_run_created_it(workspace, sales):
    Path("existing").mkdir()
    for checkpoint_dir in ("existing", "new/nested"):
        Forecaster(3, checkpoint_dir=checkpoint_dir, max_steps=1).fit(sales).save_pretrained("model")
    assert {path.name for path in workspace.iterdir()} == {"sales.csv", "existing", "model"}


def test_step_saves_do_not_rotate_checkpoints_in_the_temporary_directory(sales, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = {f"checkpoint-{step}/mine.bin" for step in (0, 1)}
    write_files(tmp_path, names)
    Forecaster(3, **STEP_SAVES).fit(sales)
    assert {name for name in list_files(tmp_path) if name.startswith("checkpoint")} == names


def test_saving_does_not_delete_the_state_of_a_later_run(workspace, sales):
    first = Forecaster(3, checkpoint_dir="run", max_steps=1).fit(sales)
    Forecaster(3, checkpoint_dir="run", seed=1, **STEP_SAVES).fit(sales)
    state = list_files("run")
    first.save_pretrained("model")
    assert list_files("run") == state and any(name.endswith("trainer_state.json") for name in state)


def test_a_second_run_on_the_same_save_is_refused_before_it_trains(command, workspace, forbid_training):
    with hold_lock("out.partial"):
        write_files("out.partial", [f"{STATE_DIRECTORY_NAME}/training/checkpoint-1/optimizer.pt"])
        before = list_files(workspace)
        status, _, errors = command("forecast", "sales.csv", "--horizon", 3, "--save", "out")
        assert (status, list_files(workspace)) == (2, before)
    assert "Another run is in progress" in errors and "--save" in errors


def test_a_second_fit_in_the_same_checkpoint_dir_is_refused(workspace, sales):
    with hold_lock("run"), pytest.raises(InputError, match=r"Another run .* `checkpoint_dir`"):
        Forecaster(3, checkpoint_dir="run").fit(sales)


def test_a_command_holds_the_lock_while_it_trains(command, workspace, monkeypatch):
    def fit_series(*_, **__):
        FileLock(workspace / "out.partial" / STATE_DIRECTORY_NAME / "lock").acquire(blocking=False)

    monkeypatch.setattr(Forecaster, "fit_series", fit_series)
    assert "could not be acquired" in command("forecast", "sales.csv", "--horizon", 3, "--save", "out")[2]
    assert list(workspace.iterdir()) == [workspace / "sales.csv"]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_hidden_and_system_files_neither_block_saving_nor_are_deleted(forecaster, tmp_path, has_checkpoint):
    if has_checkpoint:
        forecaster.save_pretrained(tmp_path)
        write_files(tmp_path, ["local_state.safetensors", "model-00001-of-00002.safetensors"])
    names = {".DS_Store", "._config.json", ".git/HEAD", "Thumbs.db", "LICENSE"}
    write_files(tmp_path, names)
    forecaster.save_pretrained(tmp_path)
    assert list_files(tmp_path) == names | CHECKPOINT_NAMES


@pytest.mark.parametrize(
    ("has_checkpoint", "name"),
    [(True, "model_backup.safetensors"), (True, "notes.txt"), (False, "config.json"), (False, "model.safetensors")],
)
def test_a_directory_with_other_files_is_refused(forecaster, tmp_path, has_checkpoint, name):
    if has_checkpoint:
        forecaster.save_pretrained(tmp_path)
    write_files(tmp_path, [name])
    with pytest.raises(InputError, match=name):
        forecaster.save_pretrained(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_saving_into_the_working_directory_keeps_it_usable(forecaster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forecaster.save_pretrained(".")
    assert list_files(".") == CHECKPOINT_NAMES


def test_a_generated_card_is_replaced_and_an_edited_one_is_kept(forecaster, tmp_path):
    card = tmp_path / "README.md"
    for license in ("mit", "apache-2.0", None):
        forecaster.save_pretrained(tmp_path, license=license)
        assert f"license: {license or 'apache-2.0'}\n" in card.read_text()
    generated = card.read_text()
    for edited in (generated.replace("## Use", "Ask Ann first.\n\n## Use"), generated + "Ask Ann.\n", "Ask Ann."):
        card.write_text(edited)
        with pytest.warns(UserWarning, match="README.md was edited"):
            forecaster.save_pretrained(tmp_path)
        assert card.read_text() == edited


def test_an_adapter_loads_as_a_task_and_never_replaces_its_base_model(fit_task, sensors, tmp_path):
    fit_task("feature-extraction").save_pretrained(tmp_path / "base")
    base = Embedder.from_pretrained(tmp_path / "base")
    table = sensors.drop(columns="label")
    unadapted = base.predict_df(table)
    names = [name for name, module in base.model.named_modules() if isinstance(module, torch.nn.Linear)]
    get_peft_model(base.model, LoraConfig(target_modules=names, init_lora_weights=False)).eval().save_pretrained(
        tmp_path / "adapter"
    )
    adapted = Embedder.from_pretrained(tmp_path / "adapter")
    pd.testing.assert_frame_equal(adapted.predict_df(table), base.predict_df(table))
    assert not adapted.predict_df(table).equals(unadapted)
    with pytest.raises(InputError, match="full checkpoint"):
        adapted.save_pretrained(tmp_path / "base")
    assert list_files(tmp_path / "base") == CHECKPOINT_NAMES
