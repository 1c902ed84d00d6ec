"""The classifier's config fields and training arguments under each preset."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.tasks.pretraining import get_encoder_fields

_MIN_CONTEXT, _MAX_CONTEXT = 8, 2048
_EPOCHS = 20
_DEFAULT_BATCH_SIZE, _PAPER_BATCH_SIZE = 32, 16


@dataclass(frozen=True)
class ClassifierPreset:
    """
    Attributes:
        get_fields: Maps the training cases and the label count to fields of `WinoTSClassificationConfig`.
        get_arguments: Maps the case count and the tokens in a case, over all channels, to training arguments.
        always_trains_network: Train the network even if the `RocketClassifier` makes almost no errors.
    """

    get_fields: Callable[[SeriesSet, int], dict[str, Any]]
    get_arguments: Callable[[int, int], dict[str, Any]]
    always_trains_network: bool


def _compute_max_length(series: SeriesSet) -> int:
    return int(np.clip(series.lengths.max(), _MIN_CONTEXT, _MAX_CONTEXT))


def _get_default_fields(series: SeriesSet, num_labels: int) -> dict[str, Any]:
    # A few very long cases are downsampled, so that the others are not mostly padding.
    length = min(_compute_max_length(series), max(_MIN_CONTEXT, 2 * int(np.quantile(series.lengths, 0.9))))
    token_count = int(np.clip(1000 // series.num_channels, 4, 40))
    # More kernels improve accuracy only with many labels or many channels.
    kernel_count = np.clip(128 * max(num_labels, series.num_channels), 2048, 4096)
    return {
        "context_length": length,
        "normalize_windows": False,
        "backbone": {"name": "tcn", "width": 32, "depth": 2, "patch_length": math.ceil(length / token_count)},
        "head_dropout": 0.2,
        "num_kernels": int(np.clip(2**18 // series.num_channels, 256, kernel_count)),
    }


def _get_default_arguments(case_count: int, token_count: int) -> dict[str, Any]:
    step_count = int(np.clip(_EPOCHS * case_count // _DEFAULT_BATCH_SIZE, 400, 3000))
    return {
        "max_steps": max(100, min(step_count, 10**6 // token_count)),
        "per_device_train_batch_size": _DEFAULT_BATCH_SIZE,
        "learning_rate": 4e-3,
        "warmup_steps": 0.1,
        "weight_decay": 0.05,
    }


def _get_paper_fields(series: SeriesSet, num_labels: int) -> dict[str, Any]:
    linear_head = {"mixer_width": 0, "num_segments": 0, "distortion": 0.0, "label_smoothing": 0.0, "head_dropout": 0.0}
    encoder = get_encoder_fields("paper", _compute_max_length(series))
    return encoder | linear_head | {"use_anchor": False, "normalize_windows": False}


def _get_paper_arguments(case_count: int, token_count: int) -> dict[str, Any]:
    return {
        "max_steps": _EPOCHS * math.ceil(case_count / _PAPER_BATCH_SIZE),
        "per_device_train_batch_size": _PAPER_BATCH_SIZE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
    }


PRESETS = {
    "default": ClassifierPreset(_get_default_fields, _get_default_arguments, always_trains_network=False),
    "paper": ClassifierPreset(_get_paper_fields, _get_paper_arguments, always_trains_network=True),
}
