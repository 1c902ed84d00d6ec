"""The encoder sizes and the pre-training budget of each preset, for every task that pre-trains a WinoTS encoder."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_ts.data.series import SeriesSet
from hf_ts.data.standardising import standardised
from hf_ts.errors import InputError, format_option
from hf_ts.models.winots import WinoTSConfig, WinoTSForPreTraining
from hf_ts.models.winots.configuration_winots import DEFAULT_BACKBONE, PAPER_BACKBONE, PAPER_HEAD
from hf_ts.tasks.base import supports_bfloat16
from hf_ts.tasks.checkpoints import require_trained_encoder
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.distillation import PAPER_EPOCHS, DistillationArguments, pretrain

PAPER_CONTEXT = 336
PAPER_BATCH_SIZE = 128
_DEFAULT_TOKEN_COUNT = 21
_ENCODER_FIELDS = ("context_length", "backbone", "normalize_windows")
# The paper reduces its batch size on wide data, to about the equivalent of 128 windows with this many channels.
_MAX_BATCH_CHANNELS = 40
# GPU memory reserved for one channel of 128 windows: twice what the paper's model needs in float32.
_BYTES_PER_BATCH_CHANNEL = 4 * 2**30


def compute_paper_budget(epochs: int, num_values: int, channels: int, device: torch.device) -> dict[str, Any]:
    """Return training arguments for `epochs` in batches of 128 windows, split into micro-batches that fit in memory."""
    channels = min(channels, _MAX_BATCH_CHANNELS)
    batch_size, micro_batch_size = PAPER_BATCH_SIZE * channels, 32
    if device.type == "cuda":  # Kernel launches would dominate the time of small micro-batches.
        max_channels = torch.cuda.get_device_properties(device).total_memory // _BYTES_PER_BATCH_CHANNEL
        divisors = (count for count in range(1, max_channels + 1) if channels % count == 0)
        micro_batch_size = PAPER_BATCH_SIZE * max(divisors, default=1)
    return {
        "max_steps": epochs * math.ceil(num_values / batch_size),
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": batch_size // micro_batch_size,
        "bf16": supports_bfloat16(device),
    }


def _get_default_fields(context_length: int) -> dict[str, Any]:
    """The token count is fixed, so the cost of a window is nearly independent of `context_length`."""
    return {"backbone": DEFAULT_BACKBONE | {"patch_length": max(1, round(context_length / _DEFAULT_TOKEN_COUNT))}}


def _get_default_arguments(series: SeriesSet, device: torch.device, is_main_phase: bool) -> dict[str, Any]:
    step_count = np.clip(series.values.size**0.5, 100, 600) * (3 if is_main_phase else 1)
    return {"max_steps": int(step_count), "per_device_train_batch_size": PAPER_BATCH_SIZE}


def _get_paper_arguments(series: SeriesSet, device: torch.device, is_main_phase: bool) -> dict[str, Any]:
    learning_rate = 5e-4 * PAPER_BATCH_SIZE / 256 * int(os.environ.get("WORLD_SIZE", "1"))  # Eq. 40
    budget = compute_paper_budget(PAPER_EPOCHS, series.values.size, series.num_channels, device)
    return budget | {"learning_rate": learning_rate, "teacher_momentum": 0.9996}


@dataclass(frozen=True)
class _Preset:
    get_fields: Callable[[int], dict[str, Any]]
    get_arguments: Callable[[SeriesSet, torch.device, bool], dict[str, Any]]


_PRESETS = {
    "default": _Preset(_get_default_fields, _get_default_arguments),
    "paper": _Preset(lambda _: {"backbone": dict(PAPER_BACKBONE), **PAPER_HEAD}, _get_paper_arguments),
}


def get_encoder_fields(preset: str, context_length: int) -> dict[str, Any]:
    """Return the fields of `WinoTSConfig` that set the size of a preset's encoder."""
    return {"context_length": context_length, **_PRESETS[preset].get_fields(context_length)}


def load_encoder_fields(run_context: RunContext) -> dict[str, Any]:
    """Return the config fields that define the encoder in `run_context.init`. The settings must not change them."""
    source, init_option = run_context.load_init_config(), format_option("init")
    if not isinstance(source, WinoTSConfig):
        raise InputError(
            f"{init_option} is a {source.model_type!r} model, but it must be a WinoTS checkpoint: see `hf-ts pretrain`."
        )
    require_trained_encoder(source)
    conflicts = [key for key in run_context.settings if key.split(".")[0] in _ENCODER_FIELDS and "dropout" not in key]
    if conflicts:
        raise InputError(f"`{conflicts[0]}` is fixed by the encoder in {init_option}. Omit one of the two.")
    return {name: getattr(source, name) for name in _ENCODER_FIELDS}


def run_pretraining(
    run_context: RunContext, model: WinoTSForPreTraining, series: SeriesSet, phase: str = "", time_fraction: float = 1.0
) -> dict[str, float]:
    """Pre-train `model` in place on `series`, and return the step count and the teacher's statistics.

    Args:
        phase: The settings prefix, if pre-training precedes another phase. Its default budget is then smaller.
        time_fraction: The fraction of the run's `time_limit` to use.
    """
    defaults = _PRESETS[run_context.preset].get_arguments(series, run_context.device, not phase)
    if model.encoder.backbone.mixes_channels:  # A window then holds all the channels.
        defaults["per_device_train_batch_size"] = max(8, defaults["per_device_train_batch_size"] // series.num_channels)
    args = run_context.build_training_arguments(DistillationArguments, defaults, phase, time_fraction)
    return pretrain(model, standardised(series), args, run_context.resume, run_context.get_callbacks())
