"""Construction of the model that a fit starts from: new, with a pre-trained encoder, or a trained forecaster."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import AutoModel, AutoModelForTimeSeriesPrediction

from hf_ts.backbones import Backbone, BackboneConfig
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import choose_season, list_season_lengths
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.lag_regression.features import Seasons
from hf_ts.estimators.lag_regression.regression import compute_lag_context
from hf_ts.layers.calendar_features import select_calendar_features
from hf_ts.models.configuration import MAX_CONTEXT
from hf_ts.models.forecast_members import read_base_config, resolve_external_revision
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.registry import get_method
from hf_ts.tasks.checkpoints import is_forecaster, require_trained_encoder
from hf_ts.tasks.forecasting.presets import DEFAULT_METHOD, DatasetStatistics, TrainingPlan, build_training_plan
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.arguments import ForecastTrainingArguments

_DEFAULT_MAX_CONTEXT = 672
_MAX_LENGTH = 3000


def compute_dataset_statistics(
    run_context: RunContext, series: SeriesSet, horizon: int, season_lengths: Sequence[int]
) -> DatasetStatistics:
    """Return the sizes of `series` and the lengths that suit it. `season_lengths` are those of its calendar."""
    season = run_context.settings.get("season_length")
    season = season if isinstance(season, int) and season > 0 else choose_season(series, season_lengths)
    season = season if 2 * season <= _MAX_LENGTH else 1
    # A longer horizon has no training targets or needs too large a layer, and is forecast autoregressively.
    horizon = int(min(horizon, _MAX_LENGTH, max(series.lengths.max(), 24)))
    two_seasons = 2 * max(season_lengths, default=1)
    target_context = max(7 * horizon, 8 * season, two_seasons, 32)
    # The ridge forecaster has a weight for each context step, and needs about 40 values to estimate each.
    supported_context = max(128, series.values.size // 40, two_seasons)
    max_context = min(max(min(max(_DEFAULT_MAX_CONTEXT, horizon), supported_context), 2 * season), _MAX_LENGTH)
    return DatasetStatistics(
        prediction_length=horizon,
        context_length=int(max(8, min(target_context, max_context, series.lengths.max()))),
        season_length=season,
        num_series=len(series) * series.num_channels,
        median_length=int(np.median(series.lengths)),
        num_values=series.values.size,
        device=run_context.device,
        settings=run_context.settings,
    )


def select_season_fields(
    series: SeriesSet, season_lengths: Sequence[int], statistics: DatasetStatistics
) -> dict[str, Any]:
    """Return the config's `season_lengths`, `lag_context_length` and `calendar_features`."""
    lengths = list_season_lengths(series, season_lengths, statistics.season_length)
    if statistics.settings.get("season_length") == 1:
        lengths = []
    lengths, max_length = [length for length in lengths if length <= MAX_CONTEXT], int(series.lengths.max())
    context = compute_lag_context(Seasons.select(lengths, max_length), statistics.prediction_length)
    calendar_features = []
    # Over 20 steps, weekends and closed hours do not distort the mean step.
    if (days := series.get_wall_clock_days(np.zeros(1, int), np.array([-20, 0]))) is not None:
        step_days = float(np.diff(days)[0]) / 20
        calendar_features = select_calendar_features(step_days, step_days * max_length)
    return {
        "season_lengths": lengths,
        "lag_context_length": min(context, max_length),
        "calendar_features": calendar_features,
    }


def build_forecaster(
    run_context: RunContext,
    method: str | None,
    statistics: DatasetStatistics,
    series: SeriesSet,
    data_fields: dict[str, Any],
) -> tuple[ForecastModel, TrainingPlan]:
    """Return the initial model and its training plan.

    Args:
        method: Defaults to the method of `run_context.init`, or else to `DEFAULT_METHOD`.
        data_fields: The config fields that follow from the data, such as `covariates` and `non_negative`.
    """
    init_config = run_context.load_init_config()
    init_method = init_config and get_method(init_config)
    is_other_method = init_method and method not in (None, init_method.name)
    # Another method can take the encoder of a method that has one, but not its forecaster.
    if is_other_method and init_method.encoder_class is None:
        raise InputError(
            f"{run_context.init} is a {init_method.name} forecaster, not {method}. Omit {format_option('method')}."
        )
    method = method or (init_method.name if init_method else DEFAULT_METHOD)
    plan = build_training_plan(method, statistics, run_context.preset)
    config_class = plan.model_class.config_class
    phases = {"": plan.arguments_class or ForecastTrainingArguments, **plan.phases}

    if init_config is not None and is_forecaster(init_config) and not is_other_method:
        if (init_config.covariates or None) != data_fields["covariates"]:
            raise InputError(
                f"{run_context.init} was trained with other covariates. Use the same ones, or train a new model."
            )
        saved_fields = init_config.to_dict()
        requested_fields = run_context.begin_run(config_class, saved_fields, phases, series).to_dict()
        for key in run_context.settings:
            if requested_fields.get(field := key.split(".")[0]) != saved_fields.get(field):
                names = {"loss": f"{format_option('point')} (the setting `loss`)"}
                name = (names | {"external_model": format_option("ensemble_with")}).get(key, f"`{key}`")
                raise InputError(f"{name} cannot change in a trained model. Omit it or {format_option('init')}.")
        model = run_context.load_init(AutoModelForTimeSeriesPrediction)
        model.config.non_negative = data_fields["non_negative"]
        return model, plan

    lengths = {name: getattr(statistics, name) for name in ("context_length", "prediction_length", "season_length")}
    defaults = lengths | data_fields | plan.config
    if init_config is None:
        return _build_new_model(run_context, plan, defaults, phases, series), plan

    require_trained_encoder(init_config)
    source = run_context.load_init(AutoModel)
    backbone_config = next(value for value in vars(init_config).values() if isinstance(value, BackboneConfig))
    defaults |= {plan.backbone_field: backbone_config, "context_length": init_config.context_length}
    model = _build_new_model(run_context, plan, defaults, phases, series)
    try:
        _find_backbone(model).load_state_dict(_find_backbone(source).state_dict())
        # The WinoTS network also uses the encoder's pooling.
        if load_encoder_weights := getattr(model.network, "load_encoder_weights", None):
            load_encoder_weights(source.encoder)
    except (RuntimeError, StopIteration) as error:
        raise InputError(
            f"The encoder in {run_context.init} does not match the settings. "
            "Do not override its size or `context_length`."
        ) from error
    return model, plan


def _build_new_model(
    run_context: RunContext, plan: TrainingPlan, defaults: dict[str, Any], phases: dict[str, type], series: SeriesSet
) -> ForecastModel:
    """Build a model whose only trained weights are those of `base`, and pin the commit of an external model."""
    config = run_context.begin_run(plan.model_class.config_class, defaults, phases, series)
    config.base_config = read_base_config() if config.use_base else None
    if config.external_model is not None:
        config.external_revision = resolve_external_revision(config.external_model, config.external_revision)
    model = plan.model_class(config)
    if config.use_base:
        model.members["base"].load_packaged_weights()
    return model


def _find_backbone(model: Any) -> Backbone:
    return next(module for module in model.modules() if isinstance(module, Backbone))
