"""The steps of a forecaster's fit: the members, the stacking, the calibration, and a refit on all rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import choose_season, list_season_lengths
from hf_ts.data.windows import Windows
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.ridge_forecaster import Regularization
from hf_ts.models.curve_transformer import CurveTransformerForPrediction
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.report import TrainingReport
from hf_ts.tasks.forecasting.base_finetuning import fine_tune_base
from hf_ts.tasks.forecasting.holdout import WindowFactory, compute_loss_scales, compute_rmsse_scales
from hf_ts.tasks.forecasting.prediction import (
    compute_inference_batch_size,
    compute_window_length,
    cut_batch,
    read_long_history,
)
from hf_ts.tasks.forecasting.presets import TrainingPlan
from hf_ts.tasks.forecasting.report import ForecastRun, list_components, list_notes
from hf_ts.tasks.forecasting.validation import RollingOrigins
from hf_ts.tasks.forecasting.zero_shot import encode_known_covariates
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.arguments import ForecastTrainingArguments, TimeSeriesTrainingArguments
from hf_ts.training.trainer import TimeSeriesTrainer

# Limits on the rolling origins, by the slowest member.
_MAX_ORIGINS = {"lag_regression": 512, "base": 384, "external": 128}
# The network learns the ridge forecaster's residual, which rarely removes more of its loss than this ratio.
_MAX_RIDGE_LOSS_RATIO = 1.1
# Under a time limit, lag regression takes this many optimizer steps for each second of the limit.
_LAG_STEPS_PER_SECOND = 40


def fit_forecaster(
    run_context: RunContext,
    plan: TrainingPlan,
    model: ForecastModel,
    series: SeriesSet,
    masked_series: SeriesSet,
    train_lengths: np.ndarray,
    refit: bool,
) -> TrainingReport:
    """Fit `model` in place and return its entries of the report.

    Args:
        masked_series: `series` without spikes, for the ridge forecaster and the network. Lag regression, the stacking,
            the calibration and the reported errors keep the spikes as targets.
        train_lengths: `(series,)` counts of training rows. The later rows are the validation set.
        refit: Finish by training on the validation rows too, unless the plan's `refit_share` is 0.
    """
    config, training = model.config, masked_series.head(train_lengths)
    pretrain = plan.prepare if run_context.init is None else None
    args = run_context.build_training_arguments(
        plan.arguments_class or ForecastTrainingArguments,
        plan.arguments,
        time_fraction=1 - plan.pretraining_time_fraction * (pretrain is not None),
    )
    refit = refit and args.refit_share > 0
    if args.time_limit and refit:
        args.time_limit /= 1 + args.refit_share
    model.to(args.device).stacking.reset_weights()
    loss_scales = compute_loss_scales(training, config.loss_unit, config.season_length)
    factory = WindowFactory(model, loss_scales, args.origin_span, config.context_length)
    long_factory = _build_stack_factory(model, training, series)
    validation = factory.build_validation_windows(masked_series, train_lengths)

    if run_context.init is None:
        model.normalization.fit(training.values)
    regularization = _fit_regressions(model, factory.build_ridge_windows(training), validation)
    members = model.list_members()
    if "lag_regression" in members and not _fit_lag_regression(run_context, long_factory, series.head(train_lengths)):
        members.remove("lag_regression")
    if pretrain is not None:
        pretrain(run_context, model, training)

    # The counts of windows are of channels, and a window of a channel-mixing network has all of them.
    num_channels = series.num_channels if model.network.mixes_channels else 1
    origins = None
    # Scales from the training rows alone would let the few series that grew most since then decide the weights.
    if windows := _build_stack_factory(model, masked_series, series).build_validation_windows(series, train_lengths):
        mase_scales = compute_loss_scales(masked_series, "naive", config.season_length)
        count = min([args.validation_windows, *(_MAX_ORIGINS[name] for name in model.members)])
        origins = RollingOrigins(model, windows.subsample(max(1, count // num_channels)), mase_scales)
        origins = origins if origins.targets.size.window_count else None
    if origins:
        origins.add_forecasts([name for name in members if name != "network"])

    steps = best_step = 0
    if not (origins and _can_skip_network(run_context, origins, members, args.world_size)):
        validation = validation and validation.subsample(max(1, args.validation_windows // num_channels))
        batch_size = compute_inference_batch_size(model, series, ["network"])
        args.per_device_eval_batch_size = min(args.per_device_eval_batch_size, batch_size)
        windows = factory.build_training_windows(training)
        if validation is None or not len(windows):
            args.max_steps = 0
        trainer = _train_network(run_context, plan, model, args, windows, validation)
        steps, best_step = trainer.state.global_step, trainer.best_weights.best_step
        if origins:
            origins.add_forecasts(["network"])
    if config.use_anchor and not _has_residual(model, origins):
        members.remove("network")

    model.stacking.fit(members, origins.forecasts if origins else {}, origins.targets if origins else None)
    if origins:
        origins.fit_calibration()
        config.step_correlations = origins.fit_step_correlations()
    weights = model.stacking.get_point_weights()
    if refit and validation is not None:
        _fit_regressions(model, factory.build_ridge_windows(masked_series), None, regularization)
        if "lag_regression" in model.stacking.list_active_members():
            _fit_lag_regression(run_context, long_factory, series)
        if best_step > 0 and "network" in weights:
            windows = factory.build_training_windows(masked_series)
            _train_network(run_context, plan, model, _build_refit_arguments(args, best_step), windows, None)
    run = ForecastRun(
        horizon=config.prediction_length,
        context=config.context_length,
        season=config.season_length,
        point_forecast="median" if config.point_is_median else "mean",
        steps=steps,
        best_step=best_step,
        validation_windows=len(origins.targets.values) if origins else 0,
        zero_fraction=origins.compute_zero_fraction() if origins else 0.0,
        device=args.device.type,
    )
    scores = origins.compute_scores(members) if origins else []
    return TrainingReport(
        components=list_components(model), validation=scores, run=run, blend=weights, notes=list_notes(run)
    )


def fit_curve_transformer(
    run_context: RunContext, series: SeriesSet, horizon: int, season_lengths: Sequence[int], covariates: list[Covariate]
) -> tuple[CurveTransformerForPrediction, TrainingReport]:
    """Fine-tune the curve transformer `run_context.init`, such as `base`. Return it and its entries of the report."""
    settings = dict(run_context.settings)
    point = "mean" if settings.pop("loss", None) == "mse" else "median"
    config_class, fields = CurveTransformerForPrediction.config_class, run_context.load_init_config().to_dict()
    if fixed := [key for key in settings if key == "external_model" or key.split(".")[0] in fields]:
        name = format_option("ensemble_with") if fixed[0] == "external_model" else f"`{fixed[0]}`"
        raise InputError(f"{name} cannot change in a trained model. Omit it or {format_option('init')}.")
    run_context = replace(run_context, settings=settings)
    run_context.begin_run(config_class, fields, {"": TimeSeriesTrainingArguments}, series)
    model = run_context.load_init(CurveTransformerForPrediction)
    if series.covariates is not None:
        series = replace(series, covariates=encode_known_covariates(series.covariates, covariates))
    trainer = fine_tune_base(run_context, model, series, horizon, list_season_lengths(series, season_lengths))
    run = ForecastRun(
        horizon=horizon,
        context=model.config.context_length,
        season=choose_season(series, season_lengths),
        point_forecast=point,
        steps=trainer.state.global_step if trainer else 0,
        best_step=trainer.best_weights.best_step if trainer else 0,
        validation_windows=0,
        zero_fraction=0.0,
        device=run_context.device.type,
    )
    return model, TrainingReport(components=["base"], validation=[], run=run)


def _build_stack_factory(model: ForecastModel, scale_rows: SeriesSet, series: SeriesSet) -> WindowFactory:
    """Return a factory of windows of `series` for every member, with MASE or RMSSE scales from `scale_rows`."""
    season_length = model.config.season_length
    if model.config.point_is_median:
        scales = compute_loss_scales(scale_rows, "naive", season_length)
    else:
        scales = compute_rmsse_scales(scale_rows, season_length)
    return WindowFactory(model, scales, None, compute_window_length(model, series))


def _fit_lag_regression(run_context: RunContext, factory: WindowFactory, series: SeriesSet) -> bool:
    """Train lag regression within the run's budget, and return whether it has trained weights."""
    model, time_limit = factory.model, run_context.time_limit
    limits = [run_context.max_steps, time_limit and round(_LAG_STEPS_PER_SECOND * time_limit)]

    def read_history(windows: Windows, indices: np.ndarray) -> Any:
        batch = cut_batch(model, windows, indices, windows.prediction_length)
        targets = batch["future_values"].mT
        if model.covariate_regression is not None:  # The model itself forecasts 0 at a closed step.
            targets = targets.masked_fill(
                model.covariate_regression.find_closures(batch["future_covariates"].mT), np.nan
            )
        return read_long_history(model, batch), targets

    regression, max_steps = model.members["lag_regression"], min((x for x in limits if x is not None), default=None)
    regression.fit(factory.build_lag_windows(series), read_history, run_context.seed, max_steps)
    return bool(regression.is_fitted)


def _can_skip_network(run_context: RunContext, origins: RollingOrigins, members: list[str], world_size: int) -> bool:
    """Return whether the user configured nothing about the network, and it is unlikely to earn weight."""
    model = origins.model
    is_configured = (
        run_context.init is not None
        or run_context.max_steps is not None
        or run_context.callbacks
        or run_context.settings.keys() - {"loss", "external_model"}
    )
    # Only the network reads past and static covariates. Processes could disagree on a comparison of losses.
    is_required = world_size > 1 or any(covariate["role"] != "known" for covariate in model.config.covariates or ())
    if is_configured or is_required or not model.members:
        return False
    losses = origins.compute_member_losses([name for name in members if name != "network"])
    return losses["ridge"] > _MAX_RIDGE_LOSS_RATIO ** (1 if model.config.point_is_median else 2) * min(losses.values())


def _has_residual(model: ForecastModel, origins: RollingOrigins | None) -> bool:
    """Return whether the network's forecast differs from the ridge forecaster's, which it equals before training."""
    if origins is None:
        return bool(model.name_or_path)
    forecasts = origins.forecasts
    return "network" in forecasts and not forecasts["network"].point.equal(forecasts["ridge"].point)


def _fit_regressions(
    model: ForecastModel, training: Windows, validation: Windows | None, regularization: Regularization | None = None
) -> Regularization:
    """Fit the covariate regression, then the ridge forecaster on the series without the covariates' effects."""
    if model.covariate_regression is not None:
        model.covariate_regression.fit(training.series, training.split_channels)
    return model.ridge.fit(training, validation, model.preprocess_batch, regularization)


def _train_network(
    run_context: RunContext,
    plan: TrainingPlan,
    model: ForecastModel,
    args: Any,
    training: Windows,
    validation: Windows | None,
) -> Any:
    trainer_class = plan.trainer_class or TimeSeriesTrainer
    trainer = trainer_class(
        model=model, args=args, train_dataset=training, eval_dataset=validation, callbacks=run_context.get_callbacks()
    )
    trainer.train(resume_from_checkpoint=run_context.resume)
    return trainer


def _build_refit_arguments(args: Any, best_step: int) -> Any:
    """Return the arguments of a short run at a third of the learning rate, as it has no validation set."""
    return replace(
        args,
        max_steps=max(1, round(args.refit_share * best_step)),
        learning_rate=args.learning_rate / 3,
        time_limit=args.time_limit and args.time_limit * args.refit_share,
        output_dir=args.output_dir if args.save_seconds is None else f"{args.output_dir}-refit",
        seed=args.seed ^ 1,
        description="Refitting",
    )
