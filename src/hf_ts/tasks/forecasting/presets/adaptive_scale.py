"""Settings for adaptive scale handling, the default forecaster."""

import numpy as np

from hf_ts.models.adaptive_scale import AdaptiveScaleForPrediction
from hf_ts.tasks.forecasting.presets import DatasetStatistics, TrainingPlan


def build_plan(statistics: DatasetStatistics, preset: str) -> TrainingPlan:
    config, arguments = _PRESETS[preset](statistics)
    return TrainingPlan(AdaptiveScaleForPrediction, config, arguments, backbone_field="forecaster_config")


def _build_paper_preset(statistics: DatasetStatistics) -> tuple[dict, dict]:
    config = {
        "context_length": max(30, 3 * statistics.prediction_length),
        "forecaster_config": {
            "model_type": "hf_ts_backbone",
            **{"name": "transformer", "width": 512, "depth": 4, "ffn_width": 2048, "num_heads": 8, "dropout": 0.05},
        },
        "prior": "mean",
        "calibration": "select",
        "calibrator_filters": [128, 256, 128],
        "calibrator_context": None,
        "calibrator_sees_units": True,
        "use_anchor": False,
        "loss": "wmape",
        "loss_unit": "none",
    }
    # The paper gives no optimizer settings; these are typical for its backbones.
    steps = int(np.clip(10 * statistics.num_values / 64, 100, 20_000))
    arguments = {"max_steps": steps, "per_device_train_batch_size": 64, "learning_rate": 1e-4, "patience": 3}
    return config, arguments | {"per_device_eval_batch_size": 256, "refit_share": 0.0}


def _build_default_preset(statistics: DatasetStatistics) -> tuple[dict, dict]:
    is_long = statistics.has_long_series
    config = {
        "forecaster_config": {
            "model_type": "hf_ts_backbone",
            **{"name": "mlp", "width": 256, "depth": 2, "ffn_width": 256, "dropout": 0.2 if is_long else 0.0},
            "memory": 2 * max(statistics.prediction_length, statistics.season_length, 4),
        },
        "use_experts": True,
        "use_lag_regression": True,
        "use_base": True,
        "remove_level_shifts": True,
        "loss_unit": "std" if is_long else "naive",
    }
    arguments = {
        "max_steps": int(min(50 + 2.5 * statistics.num_values**0.5, 250 + statistics.num_values / 250, 1600)),
        "patience": 5 if is_long else 0,
        "learning_rate": 1e-3 if is_long else 2e-3,
        "ema_decay": 0.995,
        "origin_span": None if is_long else 10 * statistics.prediction_length,
    }
    return config, arguments


_PRESETS = {"default": _build_default_preset, "paper": _build_paper_preset}
