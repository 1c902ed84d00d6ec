"""A push uploads only the checkpoint and its card, publishes only on request, and loses nothing if it fails."""

import re
from pathlib import Path

import pandas as pd
import pytest
from hub_stand_in import READ_TOKEN, WRITE_TOKEN, Repository
from transformers import pipeline

from hf_ts import Forecaster, InputError
from hf_ts.models import hub as hub_module

CHECKPOINT_NAMES = {"README.md", "config.json", "hf_ts_classes.py", "model.safetensors"}
FORECAST = ("forecast", "sales.csv", "--horizon", 3, "--max-steps", 0)


@pytest.fixture(params=["task", "task save", "pipeline", "model", "model save"])
def push(request, forecaster, tmp_path):
    """Each entry point that pushes, as a function of the repository id and the options."""

    def save_and_push(target):
        return lambda repo_id, **options: target.save_pretrained(tmp_path, push_to_hub=True, repo_id=repo_id, **options)

    return {
        "task": forecaster.push_to_hub,
        "task save": save_and_push(forecaster),
        "pipeline": pipeline("time-series-forecasting", model=forecaster.model).push_to_hub,
        "model": forecaster.model.push_to_hub,
        "model save": save_and_push(forecaster.model),
    }[request.param]


def test_only_the_checkpoint_and_its_card_are_uploaded(hub, push, forecaster, sales, tmp_path, monkeypatch):
    save = type(forecaster.model).save_pretrained

    def save_with_private_files(model, directory, **options):
        save(model, directory, **options)
        Path(directory, "training_args.bin").write_text(WRITE_TOKEN)
        Path(directory, "local_state.safetensors").write_text("per-series statistics")

    monkeypatch.setattr(type(forecaster.model), "save_pretrained", save_with_private_files)
    (tmp_path / ".env").write_text("secret")
    push("org/sales", token=WRITE_TOKEN, commit_message="Retrain")
    repository = hub.repositories["org/sales"]
    [(message, files)] = repository.history
    assert (repository.private, message, set(files)) == (True, "Retrain", CHECKPOINT_NAMES)
    assert not any(secret.encode() in data for secret in (WRITE_TOKEN, str(tmp_path)) for data in files.values())
    assert b"'org/sales'" in files["README.md"]
    pd.testing.assert_frame_equal(
        Forecaster.from_pretrained("org/sales").predict_df(sales), forecaster.predict_df(sales)
    )


def test_a_public_repository_takes_only_a_public_push(hub, push):
    repository = hub.repositories["org/open"] = Repository(private=False)
    with pytest.raises(InputError, match=r"is public.*`private=False`"):
        push("org/open")
    assert not repository.files
    push("org/open", private=False)
    assert set(repository.files) == CHECKPOINT_NAMES


def test_a_readme_that_someone_wrote_on_the_hub_is_kept(hub, push):
    repository = hub.repositories["org/sales"] = Repository(True, {"README.md": b"# Ask Ann", "notes.txt": b"mine"})
    with pytest.warns(UserWarning, match="README.md was edited"):
        push("org/sales")
    assert (repository.files["README.md"], set(repository.files)) == (b"# Ask Ann", CHECKPOINT_NAMES | {"notes.txt"})


def test_a_repository_that_appears_after_the_check_is_refused_if_public(hub, forecaster, monkeypatch):
    check_push = hub_module.check_push

    def check_then_create(repo_id, **options):
        check_push(repo_id, **options)
        hub.repositories[repo_id] = Repository(private=False)
        return repo_id

    monkeypatch.setattr(hub_module, "check_push", check_then_create)
    with pytest.raises(InputError, match="is public"):
        forecaster.push_to_hub("org/sales")
    assert not hub.repositories["org/sales"].files


def test_a_later_push_replaces_the_generated_card_and_stale_shards(hub, forecaster):
    repository = hub.repositories["user/sales"] = Repository(True, {"README.md": b"---\nlicense: mit\n---\n"})
    forecaster.push_to_hub("sales")
    assert b"license: mit" in repository.files["README.md"] and b"## Use" in repository.files["README.md"]
    forecaster.push_to_hub("sales", license="apache-2.0", max_shard_size="1KB")
    assert b"license: apache-2.0" in repository.files["README.md"] and "model.safetensors" not in repository.files
    forecaster.push_to_hub("sales")
    assert set(repository.files) == CHECKPOINT_NAMES


def test_a_push_to_a_new_branch_leaves_main_unchanged(hub, forecaster):
    forecaster.push_to_hub("org/sales", revision="trial")
    repository = hub.repositories["org/sales"]
    assert (repository.files, set(repository.branches["trial"])) == ({}, CHECKPOINT_NAMES)


@pytest.mark.parametrize(
    "setting", [{"push_to_hub": True}, {"hub_token": "secret"}, {"pretraining.push_to_hub": True}, {"output_dir": "."}]
)
def test_a_fit_cannot_be_made_to_push_or_to_write_elsewhere(hub, sales, setting):
    with pytest.raises(InputError, match="does not apply") as error:
        Forecaster(3, save_strategy="steps", **setting).fit(sales)
    assert "secret" not in str(error.value) and not hub.requests


@pytest.mark.parametrize(
    ("token", "arguments", "message"),
    [
        (None, ["org/sales"], "hf auth login"),
        ("expired", ["org/sales"], "hf auth login"),
        (READ_TOKEN, ["org/sales"], "write token"),
        (WRITE_TOKEN, ["a/b/c"], "owner/name"),
        (WRITE_TOKEN, ["stranger/sales"], "not a member"),
        (WRITE_TOKEN, ["stranger/open", "--public"], "write access"),
        (WRITE_TOKEN, ["org/open"], "--public"),
        (WRITE_TOKEN, ["org/sales", "--license", "Apache 2"], "--license is 'Apache 2'"),
    ],
)
def test_a_command_checks_the_push_before_training(
    command, hub, workspace, forbid_training, monkeypatch, token, arguments, message
):
    monkeypatch.setenv("HF_TOKEN", token or "")
    hub.repositories = {"org/open": Repository(), "stranger/open": Repository()}
    status, _, errors = command(*FORECAST, "--push-to-hub", *arguments)
    assert (status, len(errors.splitlines())) == (2, 1) and message in errors
    assert {path for method, path in hub.requests if method == "POST"} <= {"/api/validate-yaml"}


def test_a_failed_push_saves_the_trained_model(hub, sales):
    hub.commit_status = 400
    forecaster = Forecaster(3, max_steps=0).fit(sales)
    with pytest.raises(InputError, match="rejected") as error:
        forecaster.push_to_hub("org/sales")
    recovered = Forecaster.from_pretrained(re.search(r"saved in (.*)\.$", str(error.value))[1])
    pd.testing.assert_frame_equal(recovered.predict_df(sales), forecaster.predict_df(sales))


@pytest.mark.parametrize("failure", ["commit", "output"])
def test_a_command_that_fails_to_push_names_the_saved_model(command, hub, workspace, monkeypatch, failure):
    def fail_to_write(_):
        raise OSError("No space left on device")

    hub.commit_status = 403
    if failure == "output":
        monkeypatch.setattr("hf_ts.data.io.output._write_stdout", fail_to_write)
    status, _, errors = command(*FORECAST, "--push-to-hub", "org/sales")
    [directory] = re.findall(r"saved in (.*)\.", errors)
    assert (status, {path.name for path in Path(directory).iterdir()}) == (2, CHECKPOINT_NAMES)


def test_a_config_is_pushed_privately(hub, forecaster, tmp_path):
    config = forecaster.model.config
    hub.repositories["user/public"] = Repository()
    with pytest.raises(InputError, match="exists and is public"):
        config.push_to_hub("user/public")
    assert not hub.repositories["user/public"].files
    config.save_pretrained(tmp_path, push_to_hub=True, repo_id="user/new")
    assert hub.repositories["user/new"].private
    assert "config.json" in hub.repositories["user/new"].files
