"""Training of the WinoTS paper's detector (Appendix D.3)."""

import math
from typing import Any

import numpy as np
import torch

from hf_ts.data.segments import split_into_segments
from hf_ts.data.series import SeriesSet
from hf_ts.data.windows import Windows
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.peaks_over_threshold import compute_thresholds
from hf_ts.models.winots import WinoTSAnomalyDetectionConfig, WinoTSForAnomalyDetection
from hf_ts.models.winots.configuration_winots import PAPER_BACKBONE
from hf_ts.tasks.anomaly_detection.training import DetectorFit, DetectorRun, TrainingData
from hf_ts.tasks.encoder_initialization import begin_adaptation, get_training_time_fraction, initialize_encoder
from hf_ts.tasks.pretraining import PAPER_BATCH_SIZE, get_encoder_fields
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.arguments import TimeSeriesTrainingArguments
from hf_ts.training.trainer import TimeSeriesTrainer

_WINDOW_LENGTH, _PATCH_LENGTH, _EPOCHS = 100, 10, 10
# Single-channel windows in one forward pass, which bounds the memory for data with many channels.
_MICRO_BATCH_SEQUENCES = 1024


def fit_winots_detector(run_context: RunContext, data: TrainingData) -> DetectorFit:
    """Pre-train or load the encoder, train the reconstruction, and take the thresholds from the training scores."""
    series = data.series
    defaults = get_encoder_fields("paper", _WINDOW_LENGTH) | {
        "backbone": PAPER_BACKBONE | {"patch_length": _PATCH_LENGTH}
    }
    fixed = {"num_channels": series.num_channels}
    config = begin_adaptation(run_context, WinoTSAnomalyDetectionConfig, defaults, fixed, series)
    model = WinoTSForAnomalyDetection(config).to(run_context.device)
    model.fit_local_state(series, data.id_hashes)
    normalized_series, _ = model.normalize_training_series(series)

    length = config.context_length
    segments, _ = split_into_segments(normalized_series, (series.lengths // length).clip(min=1))
    windows = Windows(segments, length, 0, segments.lengths, segments.lengths + 1)
    args = run_context.build_training_arguments(
        TimeSeriesTrainingArguments,
        _get_training_arguments(len(windows), series),
        time_fraction=get_training_time_fraction(run_context),
    )
    if not args.max_steps:
        raise InputError(f"{format_option('max_steps', 0)} would leave the paper's detector untrained. Increase it.")
    pretraining = initialize_encoder(run_context, model, normalized_series)
    trainer = TimeSeriesTrainer(model, args, train_dataset=windows, callbacks=run_context.get_callbacks())
    trainer.train(resume_from_checkpoint=run_context.resume or None)

    scores = model.detect(series, data.id_hashes).scores[~np.isnan(series.values).all(1)]
    model.thresholds.copy_(torch.from_numpy(compute_thresholds(scores)))
    steps = trainer.state.global_step
    run = DetectorRun(steps=steps, best_step=steps, context=length)
    return DetectorFit(model, {"components": ["winots"], "run": run, "pretraining": pretraining, "validation": []})


def _get_training_arguments(window_count: int, series: SeriesSet) -> dict[str, Any]:
    sequence_count = PAPER_BATCH_SIZE * series.num_channels
    accumulation_steps = min(
        PAPER_BATCH_SIZE, 2 ** math.ceil(math.log2(max(1, sequence_count / _MICRO_BATCH_SEQUENCES)))
    )
    return {
        "max_steps": _EPOCHS * math.ceil(window_count / PAPER_BATCH_SIZE),
        "per_device_train_batch_size": PAPER_BATCH_SIZE // accumulation_steps,
        "gradient_accumulation_steps": accumulation_steps,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "label_names": [],
    }
