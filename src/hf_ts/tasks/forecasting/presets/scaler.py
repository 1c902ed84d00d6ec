"""The presets of SCALER."""

import numpy as np
import torch

from hf_ts.models.scaler import ScalerConfig, ScalerForPrediction
from hf_ts.models.scaler.llm import LanguageModel
from hf_ts.tasks.base import supports_bfloat16
from hf_ts.tasks.forecasting.presets import DatasetStatistics, TrainingPlan
from hf_ts.tasks.settings import build_config


def build_plan(statistics: DatasetStatistics, preset: str) -> TrainingPlan:
    config, arguments = _PRESETS[preset](statistics)
    arguments["bf16"] = supports_bfloat16(statistics.device)
    return TrainingPlan(ScalerForPrediction, config, arguments, backbone_field="shape_config")


def get_paper_fields(config: ScalerConfig) -> dict:
    """Return the published architecture around the refiner and patch length of `config`."""
    width = config.refiner_width
    if config.refiner == "llm":
        with torch.device("meta"):
            width = LanguageModel(config).model.get_input_embeddings().embedding_dim
    return {
        # Stage I is one layer as wide as the LLM (Section 4.7.1).
        "shape_config": {
            **{"name": "patchtst", "width": width, "depth": 1, "ffn_width": 2 * width},
            **{"num_heads": int(np.gcd(width, 8)), "patch_length": config.patch_length},
        },
        "downscaling": "linear",
        "use_shortcuts": False,
        "num_prototypes": 1000,
        "project_prototypes": config.refiner == "llm",
        "encoder_width": 256,
        "encoder_heads": 8,
        "use_anchor": False,
        "loss": "mse",
    }


def _build_paper_preset(statistics: DatasetStatistics) -> tuple[dict, dict]:
    config = build_config(
        ScalerConfig, {}, {key: value for key, value in statistics.settings.items() if "." not in key}
    )
    batch_size, epochs = 256, 40
    arguments = {
        "max_steps": epochs * -(-statistics.num_values // batch_size),
        "num_evaluations": epochs,
        "patience": 3,
        # Gradient accumulation, as the whole batch would not fit in a laptop's memory.
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": batch_size // 16,
        "learning_rate": 5e-5,
        "lr_scheduler_type": "constant",
        "refit_share": 0.0,
    }
    return get_paper_fields(config), arguments


def _build_default_preset(statistics: DatasetStatistics) -> tuple[dict, dict]:
    is_long, on_cpu = statistics.has_long_series, statistics.device.type == "cpu"
    # The LLM's time follows the number of tokens, so patches grow to keep it near that of a 96-step horizon.
    patch_length = max(4, -(-statistics.prediction_length // 4), -(-statistics.context_length // 28))
    config = {
        "shape_config": {"name": "mlp", "width": 256, "depth": 3, "ffn_width": 256, "dropout": 0.2 if is_long else 0.0},
        "patch_length": patch_length,
        "llm_layers": 1 if on_cpu else 6,
        "refined_per_batch": 32 if on_cpu else None,
        "loss_unit": "std" if is_long else "naive",
    }
    arguments = {
        "max_steps": int(np.clip(1.5 * statistics.num_values**0.5, 50, 1500)),
        "learning_rate": 1e-3 if is_long else 2e-3,
        "ema_decay": 0.99,
        "num_evaluations": 5,
        "patience": 3,
        "validation_windows": 2048,
        "origin_span": None if is_long else 10 * statistics.prediction_length,
    }
    return config, arguments


_PRESETS = {"default": _build_default_preset, "paper": _build_paper_preset}
