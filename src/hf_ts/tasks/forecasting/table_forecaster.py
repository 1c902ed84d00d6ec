"""The steps of `Forecaster` on tables that are already read, and on arrays."""

import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from transformers import AutoModelForTimeSeriesPrediction

from hf_ts.data.hierarchy import Hierarchy, expand_hierarchy, find_discontinued_series
from hf_ts.data.limits import check_horizon
from hf_ts.data.options import ReadOptions
from hf_ts.data.partitioning import read_partitions
from hf_ts.data.reading import read_table
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.series import SeriesSet
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.holiday_adjustment import HolidayAdjustment
from hf_ts.layers.spikes import find_series_spikes, has_regular_peaks
from hf_ts.models.checkpoint_io import use_load_options
from hf_ts.models.report import DataSummary
from hf_ts.tasks.base import FORECAST_READ_OPTIONS, Task, build_read_options
from hf_ts.tasks.checkpoints import is_forecaster
from hf_ts.tasks.forecasting.backtest import (
    BACKTEST_COLUMNS,
    Backtest,
    describe_in_sample_cutoffs,
    has_season_mismatch,
    run_backtest,
)
from hf_ts.tasks.forecasting.cutoffs import (
    BacktestWindows,
    encode_series_at_origins,
    plan_windows,
    select_training_rows,
)
from hf_ts.tasks.forecasting.explanation import (
    CovariateEffect,
    build_effect_frame,
    check_explainable,
    summarize_effects,
)
from hf_ts.tasks.forecasting.holdout import compute_training_lengths
from hf_ts.tasks.forecasting.prediction import (
    Prediction,
    check_magnitude,
    resolve_quantile_levels,
    validate_quantile_levels,
)
from hf_ts.tasks.forecasting.predictor import ForecastInputs, Predictor, iterate_forecast_frames
from hf_ts.tasks.forecasting.presets import MASK_SPIKES
from hf_ts.tasks.forecasting.zero_shot import is_curve_transformer
from hf_ts.tasks.training_period import compute_last_training_time, is_in_sample
from hf_ts.validation import check_reserved_columns

# `Trainer` takes a second to import, and inference does not need it.
lazy from hf_ts.tasks.forecasting.model_building import (
    build_forecaster,
    compute_dataset_statistics,
    select_season_fields,
)
lazy from hf_ts.tasks.forecasting.training import fit_curve_transformer, fit_forecaster

POINT_LOSSES = {"median": "mae", "mean": "mse"}

type ColumnNames = str | Sequence[str] | None


class TableForecaster(Task):
    """The base class of `Forecaster`, whose constructor sets and documents its attributes."""

    model_class = AutoModelForTimeSeriesPrediction

    prediction_length: int | None
    method: str | None
    point: str | None
    holidays: str | None
    hierarchy: ColumnNames

    def read(self, source: Any, future: Any = None, *, for_training: bool = False, **reading: Any) -> SeriesTable:
        """Read a whole table, with the schema of the model (or of `init`, if `for_training`) where there is one."""
        config = self._get_schema_config(for_training)
        schema = config and config.trained_on
        table = read_table(
            source, self._build_read_options(reading), future=future, trained=schema, mask_sentinels=True
        )
        _warn_on_table(table, config)
        return table

    def read_partitions(
        self, source: Any, future: Any = None, *, for_training: bool = False, **reading: Any
    ) -> Iterator[SeriesTable]:
        """Like `read`, but yield a table that exceeds memory in partitions. The first is a sample of its series."""
        config, options = self._get_schema_config(for_training), self._build_read_options(reading)
        schema = config and config.trained_on
        if options.hierarchy or (options.hierarchy is None and (schema or {}).get("hierarchy")):
            yield self.read(source, future, for_training=for_training, **reading)  # A sum needs all of its series.
            return
        partitions = read_partitions(source, options, future=future, trained=schema, mask_sentinels=True)
        table = next(partitions)
        _warn_on_table(table, config)
        yield table
        del table  # Only one partition may be in memory.
        yield from partitions

    def fit_table(self, table: SeriesTable) -> Self:
        """Train on a table from `read`, and record its schema in the config."""
        self.reading_summary = table.summary
        self._fit_rows(table, expand_hierarchy(table)[0].sort_series_by_id(), table.covariates)
        init_config = self._get_schema_config(for_training=True)
        last_time = compute_last_training_time(table, init_config and init_config.trained_on)
        self.model.config.trained_on["last_time"] = last_time
        if table.covariates or table.holidays:
            self.report["covariate_effects"] = self.summarize_effects(table)
        return self

    def fit_series(
        self,
        series: SeriesSet,
        season_lengths: Sequence[int] = (),
        train_lengths: np.ndarray | None = None,
        covariates: list[Covariate] | None = None,
        point: str | None = None,
    ) -> Self:
        """Train on arrays.

        Args:
            season_lengths: The calendar's seasons. If empty, the season is estimated from the autocorrelation.
            train_lengths: `(series,)` row counts. If given, the later rows are used only for validation.
            covariates: The description of each column of `series.covariates`.
            point: Replaces the constructor's `point` for this fit.
        """
        horizon = self.resolve_horizon()
        check_horizon(horizon, len(series) * series.num_channels)
        check_magnitude(series)
        run_context, refit = self.build_run_context(), train_lengths is None
        if point is not None:
            run_context = replace(run_context, settings={**run_context.settings, "loss": POINT_LOSSES[point]})
        training = series if train_lengths is None else series.head(train_lengths)
        data = DataSummary(series=len(series), channels=series.num_channels, rows=len(series.values))
        if is_curve_transformer(run_context.load_init_config()):
            if self.method is not None:
                raise InputError(f"{self.init} is fine-tuned as it is. Omit {format_option('method')}.")
            model, report = fit_curve_transformer(run_context, training, horizon, season_lengths, covariates or [])
            self.finish_run(model, data=data, **report)
            return self
        statistics = compute_dataset_statistics(run_context, training, horizon, season_lengths)
        spike_mask = find_series_spikes(series, statistics.season_length)
        # A covariate or the calendar may explain a spike.
        mask_spikes = MASK_SPIKES[self.preset] and not covariates
        data_fields = {
            **select_season_fields(training, season_lengths, statistics),
            "covariates": covariates or None,
            "non_negative": (~(training.values < 0).any(0)).tolist(),
            "mask_spikes": mask_spikes and not has_regular_peaks(spike_mask, series, statistics.season_length),
        }
        with use_load_options(**run_context.load_options):
            model, plan = build_forecaster(run_context, self.method, statistics, series, data_fields)
        if train_lengths is None:
            train_lengths = compute_training_lengths(series, model.config.prediction_length)
        masked_series = series
        if model.config.mask_spikes and spike_mask.any():
            masked_series = replace(series, values=np.where(spike_mask, np.nan, series.values))
            data["spikes"] = int(spike_mask.sum())
        report = fit_forecaster(run_context, plan, model, series, masked_series, train_lengths, refit)
        self.finish_run(model, data=data, **report)
        return self

    def predict_table(
        self,
        table: SeriesTable,
        horizon: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        batch_size: int | None = None,
        cumulative: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """Yield the forecast of a table from `read`, in chunks of whole series."""
        levels = resolve_quantile_levels(quantile_levels, self.model.config)
        predictor, inputs, nodes = self._prepare_forecast(table, horizon, batch_size, cumulative)
        return iterate_forecast_frames(predictor, inputs, nodes, levels)

    def explain_table(
        self, table: SeriesTable, horizon: int | None = None, batch_size: int | None = None, cumulative: bool = False
    ) -> pd.DataFrame:
        """Return the result of `explain_df` for a table from `read`."""
        check_explainable(table)
        return build_effect_frame(*self._prepare_forecast(table, horizon, batch_size, cumulative))

    def summarize_effects(self, table: SeriesTable) -> list[CovariateEffect]:
        """Return the uplift or elasticity of each covariate, measured on the history of a table from `read`."""
        inputs = ForecastInputs.from_series(table.sort_series_by_id(), table.covariates, self.resolve_horizon())
        predictor = self._build_predictor(table.calendar.season_lengths, table.holidays)
        return summarize_effects(predictor, inputs, table.target_names)

    def predict_windows(
        self,
        series: SeriesSet,
        series_index: np.ndarray,
        origins: np.ndarray,
        horizon: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        season_lengths: Sequence[int] = (),
    ) -> Prediction:
        """Forecast series `series_index[i]` from row `origins[i]`, using only the values before that row.

        Args:
            season_lengths: The seasons of undated series, for `base`. Other models keep those of their training.
        """
        inputs = ForecastInputs(series, [], series_index, origins, self.resolve_horizon(horizon), None)
        levels = resolve_quantile_levels(quantile_levels, self.model.config)
        return self._build_predictor(season_lengths).predict(inputs, levels)

    def backtest_table(
        self,
        table: SeriesTable,
        horizon: int | None = None,
        n_windows: int | None = None,
        step_size: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        align_ends: bool = False,
        allow_in_sample: bool = False,
        *,
        refit: bool = False,
        cumulative: bool = False,
        explain: bool = False,
    ) -> Backtest:
        """Run `backtest` on a table from `read`."""
        self.reading_summary = table.summary
        levels = None if quantile_levels is None else validate_quantile_levels(quantile_levels)
        check_reserved_columns([*table.ids.columns, table.time_column], BACKTEST_COLUMNS)
        if explain:
            check_explainable(table)
        if refit and not self._is_trainable():
            raise InputError(
                f"{format_option('refit', True)} trains at each cutoff, but a loaded checkpoint is never trained. "
                f"Start from it with {format_option('init')}."
            )
        table, hierarchy = expand_hierarchy(table)
        windows = plan_windows(table, self.resolve_horizon(horizon), n_windows, step_size, align_ends)
        needs_training = self._model is None or refit
        if not needs_training and self._is_trainable():
            needs_training = bool(is_in_sample(windows.cutoff_times, self.model.config.trained_on).any())
        config = self._get_schema_config(for_training=needs_training)
        training_note = f"Trained only on the rows up to {'each' if refit else 'the first'} cutoff."
        notes = [training_note if needs_training else "The model was used as it is."]
        config_has_data = config is not None and not _is_pretrained_only(config)
        has_in_sample = config_has_data and (mask := is_in_sample(windows.cutoff_times, config.trained_on)).any()
        if has_in_sample:
            notes.append(describe_in_sample_cutoffs(mask, config.trained_on, allow_in_sample))
            windows = windows if allow_in_sample else windows.select_forecasts(~mask)

        def prepare_model(windows: BacktestWindows) -> tuple[Predictor, ForecastInputs]:
            forecaster, series, covariates = self, table.series, table.covariates
            if needs_training:
                if not config_has_data:
                    series, covariates = encode_series_at_origins(table, windows.train_lengths)
                forecaster, order = copy(self), table.get_id_order()
                forecaster.prediction_length = self.prediction_length or windows.horizon
                training = select_training_rows(series.select(order), windows.train_lengths[order])
                forecaster._fit_rows(table, training, covariates)
                forecaster.clear_run_state()
            inputs = ForecastInputs.from_series(series, covariates, windows.horizon)
            inputs = inputs.select_windows(windows.series_indices, windows.origins)
            predictor = forecaster._build_predictor(
                table.calendar.season_lengths, table.holidays, hierarchy, cumulative
            )
            return predictor, inputs

        result = run_backtest(table, windows, prepare_model, levels, notes, refit, explain)
        if has_in_sample and allow_in_sample:
            result.mark_in_sample(config.trained_on)
        return result

    def resolve_horizon(self, horizon: int | None = None) -> int:
        """Return `horizon`, or else `prediction_length`, or else the horizon of the model or of `init`."""
        horizon = self.prediction_length if horizon is None else horizon
        if horizon is None:
            config = self._get_schema_config(for_training=False)
            if is_curve_transformer(config):
                horizon = config.prediction_length or _get_fine_tuning_run(config).get("horizon")
            elif config is not None and is_forecaster(config):
                horizon = config.prediction_length
            if horizon is None:
                raise InputError(f"The horizon is required, as in {format_option('prediction_length', 12)}.")
        check_horizon(horizon)
        return int(horizon)

    def _fit_rows(self, table: SeriesTable, series: SeriesSet, covariates: list[Covariate]) -> None:
        """Train on `series`, which are rows of `table`, with that table's holidays and point forecast."""
        if table.hierarchy and self.settings.get("loss", "mse") != "mse":
            raise InputError(f"{_format_mean_requirement()} Omit {format_option('point')}.")
        schema = table.get_schema()
        if table.holidays:
            schema["holiday_effects"] = HolidayAdjustment.estimate(
                table.holidays, series, covariates, {}
            ).pooled_effects
            series = HolidayAdjustment.estimate(table.holidays, series, covariates, schema["holiday_effects"]).series
        point = "mean" if table.hierarchy else None
        self.fit_series(series, table.calendar.season_lengths, covariates=covariates, point=point)
        self.model.config.trained_on = schema

    def _prepare_forecast(
        self, table: SeriesTable, horizon: int | None, batch_size: int | None, cumulative: bool
    ) -> tuple[Predictor, ForecastInputs, SeriesTable]:
        """Return the predictor and inputs for the end of each series, and the table with its aggregates."""
        self.reading_summary, config, horizon = table.summary, self.model.config, self.resolve_horizon(horizon)
        table, hierarchy = expand_hierarchy(table)
        check_horizon(horizon, len(table.series) * table.series.num_channels)
        has_covariates = is_curve_transformer(config) or config.covariates
        future = (hierarchy or table).get_future_covariates(horizon) if has_covariates else None
        inputs = ForecastInputs.from_series(table.series, table.covariates, horizon, future)
        predictor = self._build_predictor(
            table.calendar.season_lengths, table.holidays, hierarchy, cumulative, batch_size
        )
        return predictor, inputs, table

    def _build_predictor(
        self,
        season_lengths: Sequence[int],
        holidays: str | None = None,
        hierarchy: Hierarchy | None = None,
        cumulative: bool = False,
        batch_size: int | None = None,
    ) -> Predictor:
        if is_curve_transformer(config := self.model.config):
            point = self.point or (
                "mean" if hierarchy else _get_fine_tuning_run(config).get("point_forecast", "median")
            )
        else:
            point = "median" if config.point_is_median else "mean"
        if hierarchy and point != "mean":
            raise InputError(
                f"{_format_mean_requirement()} Use a model that is trained with {format_option('hierarchy')} or "
                f"{format_option('point', 'mean')}."
            )
        return Predictor(self.model, season_lengths, point, holidays, hierarchy, cumulative, batch_size)

    def _build_read_options(self, reading: dict[str, Any]) -> ReadOptions:
        options = build_read_options(**{name: reading[name] for name in reading if name not in FORECAST_READ_OPTIONS})
        given = {name: reading[name] for name in FORECAST_READ_OPTIONS if reading.get(name) is not None}
        defaults: dict[str, Any] = {"holidays": self.holidays, "hierarchy": self.hierarchy}
        return replace(options, **defaults | given)

    def _get_schema_config(self, for_training: bool) -> Any:
        """Return the config of the model, or of `init` if there is no model or `for_training`, or None."""
        if self._model is not None and not for_training:
            return self._model.config
        return self.load_init_config()

    def _is_trainable(self) -> bool:
        """Return whether this object has the options to train its model again, unlike a loaded checkpoint."""
        if (model := self._model) is None:
            return True
        return self.init is not None or (self.prediction_length is not None and not model.name_or_path)


def _format_mean_requirement() -> str:
    return f"{format_option('hierarchy')} requires mean forecasts, since medians do not add up."


def _get_fine_tuning_run(config: Any) -> dict[str, Any]:
    """Return the report's `run` if a `Forecaster` trained the model of `config`, or else an empty dictionary."""
    report = config.training_summary or {}
    return report.get("run", {}) if report.get("task") == "Forecaster" else {}


def _is_pretrained_only(config: Any) -> bool:
    """Return whether the model was trained on generated series alone, so that no cutoff is in its training period."""
    return is_curve_transformer(config) and not config.trained_on and not _get_fine_tuning_run(config)


def _warn_on_table(table: SeriesTable, config: Any) -> None:
    if table.hierarchy and (count := find_discontinued_series(table).sum()):
        warnings.warn(
            f"{count:,} series ended well before the others, and count as 0 since then. "
            f"{format_option('fill_missing', 'mask')} reads those steps as unknown.",
            stacklevel=4,
        )
    if config is not None and has_season_mismatch(table, config):
        warnings.warn(
            f"The model was trained on frequency {config.trained_on['freq']} with a season of "
            f"{config.season_length} steps, which this table's frequency {table.calendar.freq} does not have. "
            "A model that is trained on this table is likely to be far more accurate.",
            stacklevel=4,
        )
