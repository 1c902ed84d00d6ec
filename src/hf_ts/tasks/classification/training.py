"""Fitting a classifier: the `RocketClassifier`, the network, and the cross-validation that blends them."""

import json
import math
import warnings
from copy import copy, deepcopy
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hf_ts.data.segments import downsample_series
from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option
from hf_ts.models.report import TrainingReport
from hf_ts.models.winots import WinoTSClassificationConfig, WinoTSForClassification
from hf_ts.tasks.classification.batching import LabeledCases, build_case_windows, compute_case_batch_size
from hf_ts.tasks.classification.presets import PRESETS
from hf_ts.tasks.encoder_initialization import (
    begin_adaptation,
    check_channels,
    get_training_time_fraction,
    initialize_encoder,
)
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.arguments import TimeSeriesTrainingArguments
from hf_ts.training.trainer import TimeSeriesTrainer

MAX_LABELS = 1000
_FOLD_COUNT = 4
_SUFFICIENT_VALIDATION_CASES = 300
# The ridge solution is cubic in the number of cases, and the convolutions are linear in their steps and cells.
_MAX_ROCKET_CASES, _MAX_ROCKET_STEPS, _MAX_ROCKET_CELLS = 3000, 2**20, 2**25
# With fewer leave-one-out errors, a gain from the network would not be statistically significant.
_MIN_ERROR_COUNT, _MIN_ERROR_RATE = 20, 0.02
# On fewer cases, cross-validation cannot resolve a difference in accuracy of less than about 10 points.
_MIN_NETWORK_CASES = 100


class ClassifierRun(TypedDict):
    """The `run` section of a classifier's report.

    Attributes:
        network: Whether the network was `trained`, `dropped` after cross-validation, or `skipped` without training.
        steps: Training steps of the final network.
        context: Time steps that the model reads.
        rocket_weight, network_weight: Multipliers of the two components' logits.
        validation_cases: Held-out cases in the `validation` scores.
    """

    network: Literal["trained", "dropped", "skipped"]
    steps: int
    context: int
    rocket_weight: float
    network_weight: float
    validation_cases: int


def fit_classifier(
    run_context: RunContext, series: SeriesSet, labels: Any, names: list[str] | None
) -> tuple[WinoTSForClassification, TrainingReport]:
    """Return the model trained on one label for each case of `series`, and its report. `names` label the channels."""
    check_channels(series, names)
    label_indices, label_fields = _encode_labels(labels, len(series))
    model = _build_model(run_context, series, label_indices, label_fields)
    config, preset = model.config, PRESETS[run_context.preset]
    series = downsample_series(series, config.context_length)
    model.normalizer.fit(series.values)

    required_folds = math.ceil(_FOLD_COUNT * _SUFFICIENT_VALIDATION_CASES / len(series))
    fold_count = min(_FOLD_COUNT, required_folds, len(series)) if config.use_anchor else 0
    args = run_context.build_training_arguments(
        TimeSeriesTrainingArguments,
        preset.get_arguments(len(series), series.num_channels * model.encoder.num_tokens),
        time_fraction=get_training_time_fraction(run_context) / (fold_count + 1),
    )
    if not args.max_steps and not config.use_anchor:
        raise InputError(
            f"With {format_option('use_anchor', False)}, 0 steps would leave the classifier untrained. "
            f"Increase {format_option('max_steps')}."
        )
    targets = torch.from_numpy(label_indices)
    validation_logits: dict[str, Tensor] = {}
    needs_network = preset.always_trains_network or _is_network_requested(run_context) or not config.use_anchor
    if config.use_anchor:
        validation_logits["rocket"] = _fit_rocket(model, series, label_indices)
        model.blender.fit(validation_logits["rocket"], None, targets)
        error_count = int((validation_logits["rocket"].argmax(1) != targets).sum())
        has_enough_errors = error_count >= max(_MIN_ERROR_COUNT, _MIN_ERROR_RATE * len(series))
        needs_network |= has_enough_errors and len(series) >= _MIN_NETWORK_CASES
    trains_network = needs_network and bool(args.max_steps)
    pretraining = initialize_encoder(run_context, model, series) if trains_network or run_context.init else {}

    if config.use_anchor and trains_network:
        cases, network_logits = _cross_validate(run_context, model, args, series, label_indices, fold_count)
        rocket_logits, targets = validation_logits["rocket"][cases], targets[cases]
        model.blender.fit(rocket_logits, network_logits, targets)
        blended_logits = model.blender(rocket_logits, network_logits)
        validation_logits = {"rocket": rocket_logits, "winots": network_logits, "blend": blended_logits}
    rocket_weight, network_weight = model.blender.weights.tolist()
    step_count = _train_network(run_context, model, args, series, label_indices) if network_weight else 0
    config.encoder_is_trained = bool(step_count or pretraining.get("steps") or run_context.init)

    run = ClassifierRun(
        network="trained" if step_count else "dropped" if trains_network else "skipped",
        steps=step_count,
        context=config.context_length,
        rocket_weight=rocket_weight,
        network_weight=network_weight,
        validation_cases=len(targets) if validation_logits else 0,
    )
    return model, TrainingReport(
        components=[name for name, weight in (("rocket", rocket_weight), ("winots", network_weight)) if weight],
        data={"series": len(series), "channels": series.num_channels, "rows": len(series.values)},
        run=run,
        pretraining=pretraining,
        validation=[
            {"model": name, "accuracy": (logits.argmax(1) == targets).double().mean().item()}
            for name, logits in validation_logits.items()
        ],
    )


def _build_model(
    run_context: RunContext, series: SeriesSet, label_indices: np.ndarray, label_fields: dict[str, Any]
) -> WinoTSForClassification:
    defaults = PRESETS[run_context.preset].get_fields(series, len(label_fields["id2label"]))
    fixed = {"num_channels": series.num_channels, **label_fields}
    # As covariates, the labels are part of the fingerprint that a resumed run must match.
    labeled_series = SeriesSet(series.values, series.offsets, covariates=label_indices)
    config = begin_adaptation(run_context, WinoTSClassificationConfig, defaults, fixed, labeled_series)
    if run_context.init is not None and defaults["context_length"] > 2 * config.context_length:
        warnings.warn(
            f"The encoder in {format_option('init')} reads {config.context_length} steps, so longer cases are "
            "downsampled to that length. Pre-train on series as long as the cases, or omit the encoder.",
            stacklevel=2,
        )
    return WinoTSForClassification(config).to(run_context.device)


def _is_network_requested(run_context: RunContext) -> bool:
    return run_context.max_steps is not None or "max_steps" in run_context.settings or run_context.init is not None


def _encode_labels(labels: Any, case_count: int) -> tuple[np.ndarray, dict[str, Any]]:
    """Return each case's label index, and the config fields that name the labels."""
    labels = np.asarray(labels, dtype=object)
    if labels.shape != (case_count,):
        raise InputError(f"`labels` has shape {labels.shape}, but there must be one for each of {case_count} cases.")
    indices, unique_labels = pd.factorize(labels, sort=True)
    if (indices < 0).any():
        raise InputError(f"Case {np.argmin(indices) + 1} of the training data has no label. Label it or remove it.")
    if not 2 <= len(unique_labels) <= MAX_LABELS:
        raise InputError(
            f"The training data has {len(unique_labels):,} distinct labels, but it needs from 2 to {MAX_LABELS:,}. "
            "Check that the label column holds classes, not ids or amounts."
        )
    unique_labels = [label.item() if isinstance(label, np.generic) else label for label in unique_labels]
    is_numeric = all(isinstance(label, int | float) for label in unique_labels)
    names = list(map(json.dumps if is_numeric else str, unique_labels))
    return indices.astype(np.int64), {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "numeric_labels": is_numeric,
    }


def _preprocess_batches(model: WinoTSForClassification, series: SeriesSet) -> list[tuple[Tensor, Tensor]]:
    windows = build_case_windows(series, model.config.context_length).to(model.device)
    batch_size = compute_case_batch_size(model.config.context_length, series.num_channels)
    return [model.preprocess_cases(**batch) for batch in windows.iterate_batches(batch_size)]


@torch.no_grad()
def _fit_rocket(model: WinoTSForClassification, series: SeriesSet, label_indices: np.ndarray) -> Tensor:
    """Fit `model.rocket` and return, for each case, its logits from a fit that did not have that case's label."""
    length = model.config.context_length
    max_cases = min(_MAX_ROCKET_CASES, _MAX_ROCKET_STEPS // length, _MAX_ROCKET_CELLS // (length * series.num_channels))
    # One case of every label comes first, then a uniform random sample.
    order = torch.randperm(len(series)).numpy()
    order = order[np.argsort(pd.Series(label_indices[order]).duplicated().to_numpy(), kind="stable")]
    training_cases, other_cases = np.split(order, [max(max_cases, model.config.num_labels)])
    values, valid_mask = map(torch.cat, zip(*_preprocess_batches(model, series.select(training_cases)), strict=True))
    targets = torch.tensor(label_indices[training_cases], device=model.device)
    logits = torch.empty(len(series), model.config.num_labels)
    logits[training_cases] = model.rocket.fit(values, valid_mask, targets).cpu()
    if len(other_cases):
        batches = _preprocess_batches(model, series.select(other_cases))
        logits[other_cases] = torch.cat([model.rocket(*batch) for batch in batches]).cpu()
    return logits


def _cross_validate(
    run_context: RunContext,
    model: WinoTSForClassification,
    args: Any,
    series: SeriesSet,
    label_indices: np.ndarray,
    fold_count: int,
) -> tuple[Tensor, Tensor]:
    """Return the indices of the held-out cases, and their logits from networks that were fine-tuned without them."""
    order = np.lexsort([np.random.default_rng(run_context.seed).random(len(label_indices)), label_indices])
    folds, logits = [order[index::_FOLD_COUNT] for index in range(fold_count)], []
    for index, fold in enumerate(folds):
        fold_model, fold_args, training_cases = deepcopy(model), copy(args), np.setdiff1d(order, fold)
        fold_args.description = f"Validating {index + 1} of {fold_count}"
        if run_context.state:
            fold_args.output_dir = str(Path(args.output_dir).with_name(f"fold-{index}"))
        _train_network(run_context, fold_model, fold_args, series.select(training_cases), label_indices[training_cases])
        with torch.no_grad():
            batches = _preprocess_batches(fold_model, series.select(fold))
            logits += [fold_model.compute_network_logits(*batch).cpu() for batch in batches]
    return torch.from_numpy(np.concatenate(folds)), torch.cat(logits)


def _train_network(
    run_context: RunContext, model: WinoTSForClassification, args: Any, series: SeriesSet, label_indices: np.ndarray
) -> int:
    cases = LabeledCases(build_case_windows(series, model.config.context_length), label_indices)
    trainer = TimeSeriesTrainer(model, args, train_dataset=cases, callbacks=run_context.get_callbacks())
    return trainer.train(resume_from_checkpoint=run_context.resume or None).global_step
