"""The presets of WinoTS: pre-train on the training rows, then fine-tune the teacher or probe it."""

from typing import Any

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.models.winots import WinoTSForPrediction, WinoTSForPreTraining
from hf_ts.tasks.forecasting.presets import DatasetStatistics, TrainingPlan
from hf_ts.tasks.pretraining import PAPER_CONTEXT, compute_paper_budget, get_encoder_fields, run_pretraining
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.distillation import DistillationArguments
from hf_ts.training.finetuning import FineTuningArguments, FineTuningTrainer

_PHASE = "pretraining"
_PRETRAINING_TIME_FRACTION = 0.25
_PAPER_EPOCHS = 20


def build_plan(statistics: DatasetStatistics, preset: str) -> TrainingPlan:
    config, arguments = _PRESETS[preset](statistics)
    return TrainingPlan(
        WinoTSForPrediction,
        config,
        arguments,
        backbone_field="backbone",
        prepare=_pretrain,
        pretraining_time_fraction=_PRETRAINING_TIME_FRACTION,
        phases={_PHASE: DistillationArguments},
        trainer_class=FineTuningTrainer,
        arguments_class=FineTuningArguments,
    )


def _pretrain(run_context: RunContext, model: Any, series: SeriesSet) -> None:
    pretraining = WinoTSForPreTraining(model.config.to_encoder_config())
    run_pretraining(run_context, pretraining, series, _PHASE, _PRETRAINING_TIME_FRACTION)
    model.network.load_encoder_weights(pretraining.encoder)


def _build_paper_preset(statistics: DatasetStatistics) -> tuple[dict, dict]:
    config = get_encoder_fields("paper", PAPER_CONTEXT) | {"use_anchor": False, "loss": "mse", "loss_unit": "std"}
    arguments = {
        "learning_rate": 2e-5 if statistics.settings.get("linear_probe") else 1e-4,
        "weight_decay": 1e-4,
        "max_grad_norm": 0.0,
        "num_evaluations": _PAPER_EPOCHS,
        "patience": 3,
        "refit_share": 0.0,
    }
    return config, arguments | compute_paper_budget(
        _PAPER_EPOCHS, statistics.num_values, statistics.num_series, statistics.device
    )


def _build_default_preset(statistics: DatasetStatistics) -> tuple[dict, dict]:
    is_long = statistics.has_long_series
    max_context = max(PAPER_CONTEXT, 2 * statistics.season_length, statistics.prediction_length)
    context = statistics.settings.get("context_length")
    context = context if isinstance(context, int) else min(statistics.context_length, max_context)
    config = get_encoder_fields("default", context) | {
        "use_experts": not is_long or statistics.num_values < 20_000,
        "loss_unit": "std" if is_long else "naive",
    }
    arguments = {
        "max_steps": int(np.clip(3 * statistics.num_values**0.5, 50, 2000)),
        "learning_rate": 3e-3,
        "warmup_steps": 0.1,
        "ema_decay": 0.995,
        "origin_span": None if is_long else 10 * statistics.prediction_length,
    }
    return config, arguments


_PRESETS = {"default": _build_default_preset, "paper": _build_paper_preset}
