"""Each method's config and training arguments for a dataset.

The module that has a method's name, with underscores, defines `build_plan(statistics, preset) -> TrainingPlan`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch

from hf_ts.data.series import SeriesSet
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.registry import get_methods
from hf_ts.tasks.run_context import RunContext

DEFAULT_METHOD = "adaptive-scale"
# `ForecastConfig.mask_spikes` of each preset, for every method.
MASK_SPIKES = {"default": True, "paper": False}


@dataclass(frozen=True)
class DatasetStatistics:
    """The properties of the training data on which a preset may depend.

    Attributes:
        context_length: A context that suits the horizon, the seasons and the series' lengths.
        num_series: Series times channels.
        median_length: The median number of training rows in a series.
        num_values: Training rows times channels.
        settings: The user's settings, which override the plan, for defaults that depend on them.
    """

    prediction_length: int
    context_length: int
    season_length: int
    num_series: int
    median_length: int
    num_values: int
    device: torch.device
    settings: Mapping[str, Any]

    @property
    def has_long_series(self) -> bool:
        """Whether there are few long series, whose overlapping windows a network overfits quickly."""
        return self.median_length >= 10 * self.num_series and self.median_length >= 500


@dataclass
class TrainingPlan:
    """The model and training phases of one fit.

    Attributes:
        config: Fields of `model_class.config_class`, which override the statistics' lengths. Sub-configs may be dicts.
        arguments: Fields of `ForecastTrainingArguments`; `max_steps` is required.
        backbone_field: The config field that receives a pre-trained encoder's `BackboneConfig`.
        prepare: Pre-training, called with the run context, the new model and the training rows unless there is `init`.
        pretraining_time_fraction: The fraction of the time limit that `prepare` uses.
        phases: The arguments class of each phase that `prepare` trains, by settings prefix.
        trainer_class, arguments_class: Subclasses of `TimeSeriesTrainer` and `ForecastTrainingArguments` to use.
    """

    model_class: Any
    config: dict[str, Any]
    arguments: dict[str, Any]
    backbone_field: str
    prepare: Callable[[RunContext, Any, SeriesSet], None] | None = None
    pretraining_time_fraction: float = 0.0
    phases: dict[str, type] = field(default_factory=dict)
    trainer_class: Any = None
    arguments_class: Any = None


def list_forecast_methods() -> list[str]:
    """Return the names of the registered methods that have a forecaster to train from new weights."""
    classes = {name: method.forecaster_class for name, method in get_methods().items()}
    return sorted(
        name for name, model_class in classes.items() if model_class and issubclass(model_class, ForecastModel)
    )


def build_training_plan(method: str, statistics: DatasetStatistics, preset: str) -> TrainingPlan:
    return import_module(f"{__name__}.{method.replace('-', '_')}").build_plan(statistics, preset)
