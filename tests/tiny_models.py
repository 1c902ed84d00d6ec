"""Tiny models of every class, with random weights everywhere: a zero residual would hide a broken network."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, PatchTSMixerConfig, PatchTSTConfig

import hf_ts
from hf_ts.backbones import BACKBONES, BackboneConfig
from hf_ts.models.checkpoint_io import suppress_logging
from hf_ts.models.referenced_module import ReferencedModule

CONTEXT, HORIZON = 32, 16
LENGTHS = {"context_length": CONTEXT, "prediction_length": HORIZON}
LLM_ID, LLM_COMMIT = "org/tiny-llm", "c0ffee" + "0" * 34

_VOCABULARY_FIELDS = {"vocab_size": 200, "max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
_LAYER_FIELDS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **_VOCABULARY_FIELDS}
LLMS = {
    "gpt2": {"model_type": "gpt2", "initializer_range": 0.2, **_LAYER_FIELDS},
    "llama": {"model_type": "llama", "initializer_range": 0.2, "intermediate_size": 32, "num_key_value_heads": 1}
    | _LAYER_FIELDS,
    # Like opt-350m, its embeddings are narrower than its layers.
    "opt": {"model_type": "opt", "init_std": 0.2, "ffn_dim": 32, "word_embed_proj_dim": 8, **_LAYER_FIELDS},
}


def save_llm(directory: Path, family: str = "gpt2", **save_options) -> Path:
    torch.manual_seed(1)
    with suppress_logging():
        AutoModel.from_config(AutoConfig.for_model(**LLMS[family])).save_pretrained(directory, **save_options)
    return directory


def cache_llm(cache: Path, family: str = "gpt2", **save_options) -> Path:
    """Put an LLM into a Hub cache as if `LLM_ID` had been downloaded, and return its directory."""
    repository = cache / f"models--{LLM_ID.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(LLM_COMMIT)
    return save_llm(repository / "snapshots" / LLM_COMMIT, family, **save_options)


def backbone_config(name: str = "mlp") -> BackboneConfig:
    return BackboneConfig(name=name, width=8, depth=1, ffn_width=16, num_heads=2, patch_length=8, moving_average=5)


def scaler_config(**fields) -> hf_ts.ScalerConfig:
    """With a random GPT-2, unless `llm` or `llm_config` names another."""
    sizes = {"patch_length": 4, "num_prototypes": 10, "encoder_width": 8, "refiner_width": 8, "refiner_depth": 1}
    llm = {} if "llm" in fields else {"llm_config": LLMS["gpt2"]}
    defaults = {"shape_config": backbone_config(), "use_anchor": False, **LENGTHS, **sizes, **llm}
    return hf_ts.ScalerConfig(**defaults | fields)


def winots_config(config_class=hf_ts.WinoTSForecastConfig, **fields) -> hf_ts.WinoTSConfig:
    sizes = {"projection_width": 8, "bottleneck_width": 4, "num_prototypes": 8, "num_channels": 2, "num_kernels": 16}
    sizes = {name: value for name, value in (sizes | LENGTHS).items() if hasattr(config_class, name)}
    return config_class(**{"backbone": backbone_config("timemixer"), **sizes} | fields)


def scramble(model: torch.nn.Module, seed: int = 0) -> torch.nn.Module:
    """Add noise to every weight, except those of a frozen LLM, and switch to eval mode."""
    generator = torch.Generator().manual_seed(seed)
    llm = {weight for part in model.modules() if isinstance(part, ReferencedModule) for weight in part.parameters()}
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad or weight not in llm:
                weight += 0.1 * torch.randn(weight.shape, generator=generator)
        if hasattr(model, "ridge"):
            model.ridge.weight += 0.05 * torch.randn(model.ridge.weight.shape, generator=generator)
    return model.eval()


def tiny_scaler(**fields) -> torch.nn.Module:
    torch.manual_seed(0)
    return scramble(hf_ts.ScalerForPrediction(scaler_config(**fields)))


def tiny_adaptive_scale(forecaster_config, **fields) -> torch.nn.Module:
    torch.manual_seed(0)
    config = hf_ts.AdaptiveScaleConfig(forecaster_config=forecaster_config, **LENGTHS | fields)
    return scramble(hf_ts.AdaptiveScaleForPrediction(config))


def tiny_winots(class_name: str, **fields) -> torch.nn.Module:
    torch.manual_seed(0)
    model_class = getattr(hf_ts, class_name)
    return scramble(model_class(winots_config(model_class.config_class, **fields)))


def _make_patchtst_config() -> PatchTSTConfig:
    return PatchTSTConfig(patch_length=8, patch_stride=8, d_model=8, ffn_dim=16, num_hidden_layers=1, context_length=32)


FORECASTERS: dict[str, Callable[[], torch.nn.Module]] = {
    **{f"scaler-{family}": partial(tiny_scaler, llm_config=fields) for family, fields in LLMS.items()},
    **{f"adaptive-{name}": lambda name=name: tiny_adaptive_scale(backbone_config(name)) for name in BACKBONES},
    "adaptive-scaler": lambda: tiny_adaptive_scale(scaler_config()),
    "adaptive-winots": lambda: tiny_adaptive_scale(winots_config()),
    "adaptive-PatchTSTConfig": lambda: tiny_adaptive_scale(_make_patchtst_config()),
    "adaptive-PatchTSMixerConfig": lambda: tiny_adaptive_scale(PatchTSMixerConfig(num_layers=1, context_length=64)),
    "WinoTSForPrediction": partial(tiny_winots, "WinoTSForPrediction"),
}
_OTHERS = ("WinoTSModel", "WinoTSForPreTraining", "WinoTSForAnomalyDetection", "WinoTSForClassification")
MODELS = FORECASTERS | {name: partial(tiny_winots, name) for name in _OTHERS}


def windows(batch: int = 3, channels: int = 2, length: int = CONTEXT, seed: int = 0) -> torch.Tensor:
    """Random walks around different levels."""
    steps = torch.randn(batch, length, channels, generator=torch.Generator().manual_seed(seed))
    return steps.cumsum(1) + 5 * steps[:, :1]


@torch.no_grad()
def outputs_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Every tensor that the model gives for fixed windows. The seed fixes the views of pre-training."""
    torch.manual_seed(0)
    return {name: value for name, value in model(past_values=windows()).items() if isinstance(value, torch.Tensor)}


def assert_same_outputs(model: torch.nn.Module, other: torch.nn.Module) -> None:
    expected = outputs_of(model)
    assert expected
    torch.testing.assert_close(outputs_of(other), expected, rtol=0, atol=0)
