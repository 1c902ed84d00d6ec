"""Adapters, new heads, changed LLM weights and local state: no path returns or saves other weights than expected."""

import json
from contextlib import contextmanager

import pytest
import torch
from hub_stand_in import use_hub
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny_models import (
    HORIZON,
    LLM_ID,
    assert_same_outputs,
    backbone_config,
    cache_llm,
    outputs_of,
    tiny_adaptive_scale,
    tiny_scaler,
    tiny_winots,
    windows,
)
from transformers import AutoModel, AutoModelForTimeSeriesPrediction, Trainer, TrainingArguments

import hf_ts
from hf_ts import InputError
from hf_ts.models.checkpoint_io import use_load_options
from hf_ts.models.referenced_module import compute_checksum


def train_briefly(model, **labels):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(past_values=windows(), **labels or {"future_values": windows(length=HORIZON)}).loss.backward()
        optimizer.step()
    return model.eval()


@pytest.fixture
def cached_llm(tmp_path):
    cache_llm(tmp_path / "cache")
    with use_load_options(cache_dir=tmp_path / "cache", local_files_only=True):
        yield


@pytest.fixture
def adapted(tmp_path):
    """A trained `PeftModel`, saved in `adapter`, whose base is saved in `base`."""
    tiny_adaptive_scale(backbone_config()).save_pretrained(tmp_path / "base")
    config = LoraConfig(target_modules=["head"], modules_to_save=["quantile_head"])
    model = train_briefly(get_peft_model(AutoModel.from_pretrained(tmp_path / "base"), config))
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.parametrize("loader", [AutoModel, AutoModelForTimeSeriesPrediction, hf_ts.AdaptiveScaleForPrediction])
def test_an_adapter_directory_loads_with_its_adapter_and_saves_it_again(loader, adapted, tmp_path):
    base = outputs_of(AutoModel.from_pretrained(tmp_path / "base"))
    assert not base["prediction_outputs"].allclose(outputs_of(adapted)["prediction_outputs"], atol=1e-3)
    loaded = loader.from_pretrained(tmp_path / "adapter")
    assert_same_outputs(adapted, loaded)
    loaded.save_pretrained(tmp_path / "again")
    assert_same_outputs(adapted, loader.from_pretrained(tmp_path / "again"))


def test_buffers_do_not_change_under_an_adapter(adapted, tmp_path):
    base = AutoModel.from_pretrained(tmp_path / "base")
    expected = {name: buffer for name, buffer in base.named_buffers() if "quantile_head" not in name}
    assert any("running_" in name for name in expected)
    torch.testing.assert_close({name: adapted.get_base_model().get_buffer(name) for name in expected}, expected)


def test_an_adapter_that_does_not_match_its_base_is_refused(adapted, tmp_path):
    path = tmp_path / "adapter" / "adapter_config.json"
    fields = json.loads(path.read_text())
    for change in ({"r": 2}, {"target_modules": ["side"]}, {"target_modules": "all-linear"}):
        path.write_text(json.dumps(fields | change))
        with pytest.raises(InputError, match="adapter"):
            AutoModel.from_pretrained(tmp_path / "adapter")


def test_a_merged_model_is_not_saved_beside_the_adapter_that_it_contains(adapted, tmp_path):
    with pytest.raises(InputError, match="holds a PEFT adapter"):
        adapted.merge_and_unload().save_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("tuning", ["none", "lora"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_merged_into_a_hub_llm_is_saved(tuning, cached_llm, tmp_path):
    model = get_peft_model(tiny_scaler(llm=LLM_ID, tuning=tuning), LoraConfig(target_modules=["c_fc"]))
    merged = train_briefly(model).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert_same_outputs(merged, AutoModel.from_pretrained(tmp_path / "merged"))
    saved = [key for key in load_file(tmp_path / "merged" / "model.safetensors") if ".llm.model." in key]
    assert any("c_fc.weight" in key for key in saved) and not any("wte" in key for key in saved)


@pytest.mark.parametrize("edit", [torch.neg, lambda weight: weight.flip(0), lambda weight: weight * 1.000001])
def test_any_change_to_a_frozen_llm_weight_survives_two_saves(edit, cached_llm, tmp_path):
    model = tiny_adaptive_scale(tiny_scaler(llm=LLM_ID).config)
    key, weight = next((key, weight) for key, weight in model.named_parameters() if key.endswith("c_proj.weight"))
    weight.data.copy_(edit(weight.data))
    model.save_pretrained(tmp_path / "first")
    AutoModel.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert [name for name in load_file(tmp_path / "second" / "model.safetensors") if ".llm.model." in name] == [key]
    assert AutoModel.from_pretrained(tmp_path / "second").get_parameter(key).equal(weight)


def test_checksum_covers_every_chunk_of_a_large_tensor():
    tensor = torch.zeros(2**19 + 3)
    checksums = {compute_checksum([tensor])}
    for index in (0, 2**18, -1):
        checksums.add(compute_checksum([tensor.index_fill(0, torch.tensor(index), 1.0)]))
    assert len(checksums) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dtype_conversion_applies_to_the_llm_alone_and_keeps_it_by_reference(dtype, cached_llm, tmp_path):
    model = tiny_scaler(llm=LLM_ID, tuning="lora")
    expected = outputs_of(model)
    torch.nn.Sequential(model).to(dtype)
    for name, weight in model.named_parameters():
        assert weight.dtype == (dtype if ".llm.model." in name and ".lora_" not in name else torch.float32)
    torch.testing.assert_close(outputs_of(model), expected, rtol=0.05, atol=0.2)
    model.save_pretrained(tmp_path / "model")
    assert not any("wte" in key for key in load_file(tmp_path / "model" / "model.safetensors"))
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path / "model"))
    model.float().save_pretrained(tmp_path / "rounded")
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path / "rounded"))


@pytest.mark.parametrize(
    ("class_name", "fields", "labels"),
    [
        ("WinoTSForPrediction", {"prediction_length": HORIZON}, {}),
        ("WinoTSForClassification", {"num_labels": 3, "num_channels": 2}, {"labels": torch.tensor([0, 1, 2])}),
    ],
)
@pytest.mark.parametrize("source_name", ["WinoTSModel", "WinoTSForPreTraining"])
def test_a_new_head_has_the_encoder_and_refuses_inference_until_trained(
    class_name, fields, labels, source_name, tmp_path
):
    source, model_class = tiny_winots(source_name), getattr(hf_ts, class_name)
    source.save_pretrained(tmp_path / "encoder")
    model, info = model_class.from_pretrained(tmp_path / "encoder", output_loading_info=True, **fields)
    assert info["missing_keys"] and not any(".backbone." in key for key in info["missing_keys"])
    model.save_pretrained(tmp_path / "untrained")
    torch.testing.assert_close(
        AutoModel.from_pretrained(tmp_path / "untrained").encoder.state_dict(), source.encoder.state_dict()
    )
    for untrained in (model, model_class.from_pretrained(tmp_path / "untrained")):
        with pytest.raises(InputError, match="no trained head"):
            outputs_of(untrained)
    train_briefly(model, **labels).save_pretrained(tmp_path / "trained")
    assert_same_outputs(model, model_class.from_pretrained(tmp_path / "trained"))


def test_ignore_mismatched_sizes_gives_an_untrained_head(tmp_path):
    model = tiny_adaptive_scale(backbone_config(), prediction_length=3)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="another shape"):
        AutoModel.from_pretrained(tmp_path, prediction_length=HORIZON)
    resized, info = AutoModel.from_pretrained(
        tmp_path, prediction_length=HORIZON, ignore_mismatched_sizes=True, output_loading_info=True
    )
    mismatched = {key for key, _, _ in info["mismatched_keys"]}
    assert all(
        tensor.equal(resized.state_dict()[key]) != (key in mismatched) for key, tensor in model.state_dict().items()
    )
    with pytest.raises(InputError, match="no trained head"):
        outputs_of(resized)
    assert outputs_of(train_briefly(resized))["prediction_outputs"].shape[1] == HORIZON


@contextmanager
def add_local_state(loaded_states):
    with pytest.MonkeyPatch.context() as patch:
        model_class = hf_ts.AdaptiveScaleForPrediction
        patch.setattr(model_class, "get_local_state", lambda model: {"levels": torch.tensor([7.0])})
        patch.setattr(model_class, "load_local_state", lambda model, state: loaded_states.append(state))
        yield


def test_local_state_is_saved_locally_and_never_uploaded(tmp_path):
    model, states = tiny_adaptive_scale(backbone_config()), []
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "sales.csv").write_text("private")
    with add_local_state(states), use_hub(tmp_path / "home") as hub:
        model.save_pretrained(tmp_path / "model", push_to_hub=True, repo_id="org/model", commit_message="Add")
        assert set(hub.repositories["org/model"].files) == {
            *("README.md", "config.json", "hf_ts_classes.py", "model.safetensors")
        }
        AutoModel.from_pretrained(tmp_path / "model")
        AutoModel.from_pretrained("org/model")
        Trainer(model, TrainingArguments(tmp_path / "run", use_cpu=True)).save_model()  # It uploads this directory.
        AutoModel.from_pretrained(tmp_path / "run")
    assert states == [{"levels": torch.tensor([7.0])}, {}, {}]
    model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model" / "local_state.safetensors").exists()


def test_an_adapter_is_refused_as_init_because_saving_would_omit_the_fitted_base(adapted, tmp_path):
    forecaster = hf_ts.Forecaster(HORIZON, init=tmp_path / "adapter", max_steps=0)
    with pytest.raises(InputError, match=r"PEFT adapter.*merge_and_unload"):
        forecaster.fit_series(hf_ts.SeriesSet.from_arrays([torch.arange(200.0).sin().numpy()]))


def test_the_model_inside_a_peft_model_does_not_overwrite_a_checkpoint(adapted, tmp_path):
    expected = (tmp_path / "base" / "model.safetensors").read_bytes()
    for target in (adapted.get_base_model(), hf_ts.Forecaster.from_model(adapted.get_base_model())):
        with pytest.raises(InputError, match="Save the `PeftModel`"):
            target.save_pretrained(tmp_path / "base")
    assert (tmp_path / "base" / "model.safetensors").read_bytes() == expected
    merged = adapted.merge_and_unload()
    merged.save_pretrained(tmp_path / "base")
    assert_same_outputs(merged, AutoModel.from_pretrained(tmp_path / "base"))


def test_a_model_names_the_config_class_that_it_requires():
    with pytest.raises(InputError, match="WinoTSForPrediction requires a WinoTSForecastConfig"):
        hf_ts.WinoTSForPrediction(hf_ts.WinoTSConfig())
