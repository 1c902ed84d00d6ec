"""Input checks and encoder initialization for the tasks whose head has a fixed number of channels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option
from hf_ts.models.winots import WinoTSConfig, WinoTSForPreTraining, WinoTSModel
from hf_ts.tasks.pretraining import load_encoder_fields, run_pretraining
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.arguments import TimeSeriesTrainingArguments
from hf_ts.training.distillation import DistillationArguments

PRETRAINING_PHASE = "pretraining"
PRETRAINING_TIME_FRACTION = 0.3
MAX_CHANNELS = 2048
_MAX_MAGNITUDE = 1e150


def check_channels(series: SeriesSet, names: list[str] | None) -> None:
    """Refuse too many channels, values that would overflow, and empty channels. `names` label the channels."""
    target_option = format_option("target")
    if series.num_channels > MAX_CHANNELS:
        raise InputError(
            f"The data has {series.num_channels:,} channels, but the limit is {MAX_CHANNELS:,}. "
            f"Select fewer with {target_option}."
        )
    if not np.nanmax(np.abs(series.values), initial=0) < _MAX_MAGNITUDE:
        raise InputError(f"The data holds a value that is infinite or beyond {_MAX_MAGNITUDE:g}. Correct or remove it.")
    if len(empty_channels := np.flatnonzero(np.isnan(series.values).all(0))):
        name = names[empty_channels[0]] if names else int(empty_channels[0])
        raise InputError(f"The channel {name!r} has no value to train on. Select the others with {target_option}.")


def begin_adaptation(
    run_context: RunContext,
    config_class: type[WinoTSConfig],
    defaults: Mapping[str, Any],
    fixed: Mapping[str, Any],
    series: SeriesSet,
) -> Any:
    """Begin the run and return its config. With `init`, the encoder's fields are those of that checkpoint.

    Args:
        defaults: The preset's config fields, which the settings override.
        fixed: Config fields that the data determines. A setting for one of them is an error.
    """
    if conflicts := sorted(run_context.settings.keys() & fixed.keys()):
        raise InputError(f"`{conflicts[0]}` follows from the data and cannot be set. Omit it.")
    if run_context.init is not None:
        fixed = {**fixed, **load_encoder_fields(run_context)}
    phases = {"": TimeSeriesTrainingArguments, PRETRAINING_PHASE: DistillationArguments}
    return run_context.begin_run(config_class, {**defaults, **fixed}, phases, series)


def initialize_encoder(run_context: RunContext, model: Any, series: SeriesSet) -> dict[str, float]:
    """Load `model.encoder` from `init`, or else pre-train it on `series` and return the summary of that phase."""
    if run_context.init is not None:
        source, summary = run_context.load_init(WinoTSModel), {}
    else:
        source = WinoTSForPreTraining(model.config.to_encoder_config())
        summary = run_pretraining(run_context, source, series, PRETRAINING_PHASE, PRETRAINING_TIME_FRACTION)
    model.encoder.load_state_dict(source.encoder.state_dict())
    return summary


def get_training_time_fraction(run_context: RunContext) -> float:
    """Return the fraction of `time_limit` that remains after `initialize_encoder`."""
    return 1.0 if run_context.init is not None else 1 - PRETRAINING_TIME_FRACTION
