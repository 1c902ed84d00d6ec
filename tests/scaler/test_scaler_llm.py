"""How the LLM is saved and loaded, in each of the paper's variants."""

import json
import shutil

import pytest
import torch
from hub_stand_in import use_hub
from safetensors.torch import load_file, save_file
from tiny_models import (
    LLM_COMMIT,
    LLM_ID,
    LLMS,
    assert_same_outputs,
    backbone_config,
    cache_llm,
    outputs_of,
    save_llm,
    scaler_config,
    tiny_adaptive_scale,
    tiny_scaler,
    windows,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModel, BitsAndBytesConfig, PreTrainedTokenizerFast

from hf_ts import InputError, ScalerForPrediction
from hf_ts.models.checkpoint_io import use_load_options

VARIANTS = {
    "no Stage I": {"use_shape": False},
    "full-resolution Stage I": {"shape_scale": 1.0},
    "Stage I that mixes channels": {"shape_config": backbone_config("itransformer")},
    "projected prototypes": {"project_prototypes": True, "use_shortcuts": False},
    "description": {"description": "hourly load"},
    "reward model": {"num_candidates": 3},
    "prompt tuning": {"tuning": "prompt"},
    "LoRA": {"tuning": "lora"},
    "full fine-tuning": {"tuning": "full", "project_prototypes": True},
    "no refinement loss": {"refine_loss_weight": 0.0},
    "PatchTST refiner": {"refiner": "patchtst"},
    "iTransformer refiner": {"refiner": "itransformer"},
    "no LLM": {"refiner": "none"},
    "random LLM": {"llm_pretrained": False},
    "one layer in bfloat16": {"llm_layers": 1, "llm_dtype": "bfloat16"},
    "five uneven steps": {"patch_length": 6, "scales": [0.125, 0.25, 0.5, 0.75, 1]},
    "horizon 2160": {"prediction_length": 2160, "patch_length": 120},
}


@pytest.fixture
def llm_directory(tmp_path):
    """The files of `LLM_ID`, in a cache that replaces the Hub."""
    with use_load_options(cache_dir=tmp_path / "cache", local_files_only=True):
        yield cache_llm(tmp_path / "cache")


def read_llm_keys(directory):
    return {key for key in load_file(directory / "model.safetensors") if ".llm.model." in key}


def get_trainable_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)
def test_each_variant_trains_saves_and_reloads_exactly(fields, llm_directory, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "hourly": 1, "load": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(llm_directory)
    model = tiny_scaler(llm=LLM_ID, **fields).train()
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    batch = {"past_values": windows(), "future_values": windows(length=model.config.prediction_length, seed=1)}
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert {name for name, weight in model.named_parameters() if not weight.equal(before[name])} == get_trainable_names(
        model
    )

    model.eval().save_pretrained(tmp_path / "out")
    loaded = AutoModel.from_pretrained(tmp_path / "out")
    assert_same_outputs(model, loaded)
    assert get_trainable_names(loaded) == get_trainable_names(model)
    is_stored = fields.get("tuning") == "full" or "llm_pretrained" in fields
    assert any(".lora_" not in key for key in read_llm_keys(tmp_path / "out")) == is_stored
    assert loaded.config.description_ids == ([1, 2] if "description" in fields else None)


@pytest.mark.parametrize("family", LLMS)
def test_hub_llm_is_saved_by_commit_and_is_loaded_frozen_inside_another_model(family, tmp_path):
    source = cache_llm(tmp_path / "cache", family, max_shard_size="10kB")
    with use_load_options(cache_dir=tmp_path / "cache", local_files_only=True):
        model = tiny_adaptive_scale(scaler_config(llm=LLM_ID, llm_layers=1))
    model.save_pretrained(tmp_path / "out")
    assert not read_llm_keys(tmp_path / "out") and model.config.forecaster_config.llm_revision is None
    (source.parents[1] / "refs" / "main").write_text("f" * 40)  # A newer commit.

    loaded = AutoModel.from_pretrained(tmp_path / "out", cache_dir=tmp_path / "cache", local_files_only=True)
    assert loaded.config.forecaster_config.llm_revision == LLM_COMMIT
    assert_same_outputs(model, loaded)
    llm, original = loaded.train().network.refiner.llm.model, AutoModel.from_pretrained(source).state_dict()
    assert not llm.training and not get_trainable_names(llm)
    assert all(weight.equal(original[name]) for name, weight in llm.state_dict().items())


def test_llm_from_a_directory_is_saved_in_full_without_its_path(tmp_path):
    directory = save_llm(tmp_path / "private-llm", "llama")
    model = tiny_scaler(llm=directory)
    model.save_pretrained(tmp_path / "out")
    shutil.rmtree(directory)
    assert "private-llm" not in (tmp_path / "out" / "config.json").read_text()
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path / "out"))


def test_llm_weight_that_the_user_unfroze_survives_two_saves(llm_directory, tmp_path):
    model = tiny_scaler(llm=LLM_ID)
    model.network.refiner.llm.model.ln_f.bias.requires_grad_().data[0] += 1
    model.save_pretrained(tmp_path / "first")
    AutoModel.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path / "second"))


def test_llm_can_be_loaded_in_bfloat16_or_offloaded_by_a_device_map(llm_directory, tmp_path):
    model = tiny_scaler(llm=LLM_ID, project_prototypes=True)
    model.save_pretrained(tmp_path / "out")
    in_bfloat16 = AutoModel.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert in_bfloat16.network.refiner.llm.model.dtype == torch.bfloat16 and in_bfloat16.dtype == torch.float32
    torch.testing.assert_close(outputs_of(in_bfloat16), outputs_of(model), rtol=0.02, atol=0.1)

    device_map = dict.fromkeys(["wte", "wpe", "drop", "h.0", "ln_f"], "cpu") | {"h.1": "disk"}
    offloaded = AutoModel.from_pretrained(tmp_path / "out", device_map=device_map, offload_folder=tmp_path / "disk")
    assert offloaded.network.refiner.llm.model.h[1].mlp.c_fc.weight.is_meta
    torch.testing.assert_close(outputs_of(offloaded), outputs_of(model))


@pytest.mark.parametrize("loader", [AutoModel, ScalerForPrediction])
def test_attention_implementation_and_float16_reach_the_llm(loader, llm_directory, tmp_path):
    model = tiny_scaler(llm=LLM_ID)
    model.save_pretrained(tmp_path / "out")
    loaded = loader.from_pretrained(tmp_path / "out", attn_implementation="eager", dtype="float16")
    llm = loaded.network.refiner.llm.model
    assert (llm.config._attn_implementation, llm.dtype) == ("eager", torch.float16)
    torch.testing.assert_close(outputs_of(loaded), outputs_of(model), rtol=0.01, atol=0.02)


def test_quantization_config_quantizes_the_llm_which_is_still_saved_by_reference(llm_directory, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = tiny_scaler(llm=LLM_ID)
    model.save_pretrained(tmp_path / "out")
    quantization = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    quantized = AutoModel.from_pretrained(tmp_path / "out", **quantization)
    assert quantized.network.refiner.llm.model.h[0].mlp.c_fc.weight.dtype == torch.uint8
    torch.testing.assert_close(outputs_of(quantized), outputs_of(model), rtol=0.1, atol=0.5)
    quantized.save_pretrained(tmp_path / "again")
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path / "again"))


def test_quantization_config_is_refused_for_an_llm_that_the_checkpoint_stores(tmp_path):
    tiny_scaler().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="quantization_config"):
        AutoModel.from_pretrained(tmp_path, quantization_config={"quant_method": "bitsandbytes"})


@pytest.mark.parametrize("family", ["phi3", "olmo2"])
def test_lora_adapts_a_family_that_peft_has_no_targets_for(family, tmp_path):
    model = tiny_scaler(llm_config=LLMS["llama"] | {"model_type": family, "pad_token_id": 0}, tuning="lora")
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert "layers.0.self_attn.o_proj" in loaded.config.lora_target_modules
    assert_same_outputs(model, loaded)


def test_the_error_for_a_gated_llm_says_to_log_in(tmp_path, monkeypatch):
    with use_hub(tmp_path / "home") as hub:
        hub.publish(LLM_ID, save_llm(tmp_path / "llm"))
        monkeypatch.setattr(hub.RequestHandlerClass, "do_HEAD", lambda handler: handler._refuse(401, "", "GatedRepo"))
        with pytest.raises(InputError, match=r"accept its terms.*hf auth login"):
            tiny_scaler(llm=LLM_ID)


def drop_weight(directory):
    weights = load_file(directory / "model.safetensors")
    save_file(
        {key: value.clone() for key, value in weights.items() if key != "ln_f.bias"}, directory / "model.safetensors"
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda directory: shutil.rmtree(directory.parents[1]),
        drop_weight,
        lambda directory: (directory / "config.json").write_text("{"),
        lambda directory: edit_json(directory / "config.json", n_inner=10**12),
    ],
    ids=["gone", "incomplete", "broken config", "absurd config"],
)
def test_llm_that_cannot_be_fetched_is_one_error_when_building_and_when_loading(damage, llm_directory, tmp_path):
    tiny_scaler(llm=LLM_ID).save_pretrained(tmp_path / "out")
    damage(llm_directory)
    with pytest.raises(InputError, match=LLM_ID):
        tiny_scaler(llm=LLM_ID)
    with pytest.raises(InputError, match=LLM_ID):
        AutoModel.from_pretrained(tmp_path / "out")


def test_pickled_llm_is_opened_only_on_request(tmp_path):
    directory = save_llm(tmp_path / "llm")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"pickled.*trust_remote_code"):
        tiny_scaler(llm=directory)
    assert outputs_of(ScalerForPrediction(scaler_config(llm=directory), trust_remote_code=True).eval())


def test_code_that_an_llm_names_is_not_run(llm_directory, tmp_path):
    marker = tmp_path / "ran"
    (llm_directory / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    model = tiny_scaler(llm=LLM_ID)
    model.save_pretrained(tmp_path / "out")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    edit_json(llm_directory / "config.json", auto_map=auto_map, attn_implementation="org/kernel")
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path / "out"))
    edit_json(llm_directory / "config.json", model_type="custom")
    with pytest.raises(InputError, match="trust_remote_code"):
        AutoModel.from_pretrained(tmp_path / "out")
    assert not marker.exists()
