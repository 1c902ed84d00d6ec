"""What every model class promises of its checkpoints."""

import json
import os
import re
import subprocess
import sys
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import pytest
import tiny_models
import torch
from hub_stand_in import serve_hub
from safetensors.torch import load_file, save_file
from tiny_models import (
    LLM_ID,
    LLMS,
    assert_same_outputs,
    backbone_config,
    outputs_of,
    save_llm,
    scaler_config,
    scramble,
    tiny_adaptive_scale,
    tiny_scaler,
)
from transformers import AutoModel

import hf_ts
from hf_ts import InputError
from hf_ts.models.migration import FORMAT_VERSION
from hf_ts.models.registry import get_method


def build_with_default_config(model_class):
    torch.manual_seed(0)
    sizes = {name: size for name, size in {"num_channels": 2}.items() if hasattr(model_class.config_class, name)}
    return scramble(model_class(model_class.config_class(**sizes)))


# Every exported model class: its tiny variants if it has any, or else one model with the default config.
CLASSES_WITH_VARIANTS = {*tiny_models.MODELS, "ScalerForPrediction", "AdaptiveScaleForPrediction"}
# These have their own checkpoint tests: one needs a horizon, and the other has no output without its local state.
EXCLUDED_CLASSES = {"CurveTransformerForPrediction", "KnnForAnomalyDetection"}
MODELS = tiny_models.MODELS | {
    name: partial(build_with_default_config, getattr(hf_ts, name))
    for name in hf_ts.__all__
    if re.search(r"[a-zA-Z]For[A-Z]", name) and name not in CLASSES_WITH_VARIANTS | EXCLUDED_CLASSES
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function that returns a named model and the directory that it is saved in."""
    root = tmp_path_factory.mktemp("checkpoints")

    @cache
    def save(name):
        model = MODELS[name]()
        model.save_pretrained(root / name)
        return model, root / name

    return save


@pytest.fixture
def directory(tmp_path):
    tiny_adaptive_scale(backbone_config()).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_config(directory, change):
    fields = json.loads((directory / "config.json").read_text())
    change(fields)
    (directory / "config.json").write_text(json.dumps(fields))


def edit_weights(directory, change):
    weights = {key: value.clone() for key, value in load_file(directory / "model.safetensors").items()}
    change(weights)
    save_file(weights, directory / "model.safetensors")


def pickle_weights(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "adapter_model.bin")
    (directory / "model.safetensors").unlink()
    (directory / "pytorch_model.bin").write_bytes((directory / "adapter_model.bin").read_bytes())
    edit_config(directory, lambda fields: fields.update(transformers_weights="adapter_model.bin"))


@pytest.mark.parametrize("name", MODELS)
def test_reload_is_exact_silent_and_leaves_the_random_state_unchanged(name, saved, capfd):
    model, directory = saved(name)
    state = torch.get_rng_state()
    loaded = type(model).from_pretrained(directory)
    assert torch.equal(torch.get_rng_state(), state) and not loaded.training
    assert_same_outputs(model, loaded)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [weight.requires_grad for weight in loaded.parameters()] == [w.requires_grad for w in model.parameters()]
    names = {file.name for file in directory.iterdir()} - {"local_state.safetensors"}
    assert names == {"config.json", "model.safetensors", "hf_ts_classes.py"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", MODELS)
def test_a_copy_is_independent_of_its_original(name, saved):
    model, directory = saved(name)
    copy = deepcopy(model)
    assert_same_outputs(model, copy)
    for weight in copy.parameters():
        weight.data.zero_()
    assert_same_outputs(model, type(model).from_pretrained(directory))


@pytest.mark.parametrize("name", MODELS)
def test_newer_format_is_refused(name, saved, tmp_path):
    model, _ = saved(name)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda fields: fields.update(format_version=FORMAT_VERSION + 1))
    for loader in (type(model), AutoModel):
        with pytest.raises(InputError, match="Upgrade hf_ts"):
            loader.from_pretrained(tmp_path)


@pytest.mark.slow
def test_a_new_process_loads_every_model_from_a_directory_and_through_the_hub(saved, tmp_path):
    directories = [saved(name)[1] for name in MODELS]
    for name, directory in zip(MODELS, directories, strict=True):
        model = saved(name)[0]
        # `AutoModel` opens the encoder of every WinoTS checkpoint.
        has_encoder = get_method(model.config).has_encoder(type(model.config))
        opened = AutoModel.from_pretrained(directory) if has_encoder else model
        save_file(
            {key: value.contiguous().clone() for key, value in outputs_of(opened).items()}, f"{directory}.expected"
        )
    with serve_hub() as hub:
        hub.publish(LLM_ID, save_llm(tmp_path / "llm"))
        script = Path(__file__).with_name("new_process.py")
        environment = hub.environment(tmp_path / "home") | {"PYTHONPATH": os.pathsep.join(sys.path)}
        run = subprocess.run(
            [sys.executable, script, *directories], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.split() == list(MODELS)
    pushed = {name: repository.private for name, repository in hub.repositories.items() if name != LLM_ID}
    assert pushed == {f"org/{name}": True for name in [*MODELS, "scaler-etth1"]} | {"org/public": False}
    files = hub.repositories["org/scaler-etth1"].files
    assert json.loads(files["config.json"])["llm_revision"] == hub.repositories[LLM_ID].commit
    assert b"llm.model" not in files["model.safetensors"] and "hf_ts_classes.py" in files


DAMAGE = {
    "lacks weights": lambda directory: edit_weights(directory, lambda weights: weights.pop("network.head.bias")),
    "unexpected weights": lambda directory: edit_config(
        directory, lambda fields: fields["forecaster_config"].update(depth=0)
    ),
    "another shape": lambda directory: edit_weights(
        directory, lambda weights: weights.update({"ridge.bias": torch.ones(3)})
    ),
    "shape or type": lambda directory: edit_weights(
        directory, lambda w: w.update({"ridge.bias": w["ridge.bias"].long()})
    ),
    "NaN": lambda directory: edit_weights(
        directory, lambda weights: weights["network.head.weight"][2, 3].fill_(torch.nan)
    ),
    "infinite": lambda directory: edit_weights(
        directory, lambda weights: weights["ridge.weight"][2, 3].fill_(-torch.inf)
    ),
    "cannot be opened": lambda directory: (file := directory / "model.safetensors").write_bytes(file.read_bytes()[:-9]),
    "model.safetensors is missing": lambda directory: (directory / "model.safetensors").unlink(),
    "pickled": pickle_weights,
    "config.json is damaged": lambda directory: (directory / "config.json").write_text('{"model_type": "adap'),
    "is damaged": lambda directory: (directory / "config.json").write_text("[]"),
    "no config.json": lambda directory: (directory / "config.json").unlink(),
    "of type 'gpt2'": lambda directory: edit_config(directory, lambda fields: fields.update(model_type="gpt2")),
    "must be an integer": lambda directory: edit_config(
        directory, lambda fields: fields["forecaster_config"].update(width="8")
    ),
    "`trained_on`": lambda directory: edit_config(directory, lambda fields: fields.update(trained_on={"a": 1})),
    "`training_summary`": lambda directory: edit_config(directory, lambda fields: fields.update(training_summary=[1])),
    "no such directory": lambda directory: directory.rename(directory.with_name("elsewhere")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_one_input_error(message, directory):
    DAMAGE[message](directory)
    with pytest.raises(InputError, match=message) as raised:
        hf_ts.AdaptiveScaleForPrediction.from_pretrained(directory)
    assert "\n" not in str(raised.value)


def test_sharded_checkpoint_loads_and_keywords_change_only_known_fields(tmp_path):
    model = tiny_scaler()
    tiny_scaler(num_candidates=2).save_pretrained(tmp_path)  # An earlier, unsharded checkpoint.
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path))
    assert AutoModel.from_pretrained(tmp_path, inference_steps=1).config.num_steps == 1
    with pytest.raises(InputError, match="inference_step`"):
        AutoModel.from_pretrained(tmp_path, inference_step=1)


@pytest.mark.parametrize("size", [{"width": 10**6, "ffn_width": 10**6}, {"width": 10**18}, {"depth": 10**9}], ids=str)
def test_an_oversized_model_is_refused_when_building_and_when_loading(size, directory, monkeypatch):
    monkeypatch.setattr("hf_ts.models.size.MAX_MODULES", 200)
    with pytest.raises(InputError, match="The config"):
        tiny_adaptive_scale(backbone_config().to_dict() | size)
    edit_config(directory, lambda fields: fields["forecaster_config"].update(size))
    with pytest.raises(InputError, match="The config"):
        AutoModel.from_pretrained(directory)


@pytest.mark.parametrize("size", [{"hidden_size": 10**6}, {"num_hidden_layers": 10**9}], ids=str)
def test_an_oversized_llm_is_refused(size):
    with pytest.raises(InputError, match="more than"):
        hf_ts.ScalerForPrediction(scaler_config(llm_config=LLMS["llama"] | size))
