"""`Forecaster`: a table of series in, a dated forecast with quantiles out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self, Unpack

import pandas as pd

from hf_ts.data.holiday_calendar import parse_holiday_code
from hf_ts.data.io.output import write_table
from hf_ts.data.limits import check_horizon
from hf_ts.errors import InputError, format_option
from hf_ts.tasks.base import ReadingKeywords, expand_options
from hf_ts.tasks.forecasting.backtest import (
    Backtest,
)
from hf_ts.tasks.forecasting.presets import list_forecast_methods
from hf_ts.tasks.forecasting.table_forecaster import POINT_LOSSES, ColumnNames, TableForecaster
from hf_ts.tasks.forecasting.zero_shot import is_curve_transformer
from hf_ts.tasks.plotting import check_plot_series, check_result_options, plot_forecast
from hf_ts.validation import check_choice, check_range


class ForecastKeywords(ReadingKeywords, total=False):
    """`ReadingKeywords`, and the fields of `ReadOptions` that only a forecaster takes."""

    known_covariates: ColumnNames
    hierarchy: ColumnNames
    holidays: str | None


@expand_options
class Forecaster(TableForecaster):
    """Trains one model on all the series of a table and forecasts past the end of each.

    Args:
        prediction_length: The horizon to train for. Defaults to that of `init`. A trained model forecasts any horizon.
        method: `adaptive-scale` (the default), `scaler` or `winots`.
        point: Whether `predictions` is a `median` or a `mean`. Means are additive; medians of sparse sales are often 0.
        llm: The Hub id or directory of SCALER's LLM.
        ensemble_with: The Hub id of a Chronos-2 model to add to the stack. It needs the `ensemble` extra.
        holidays: A country or subdivision, such as `DE` or `US-CA`, whose public holidays affect the series.
        hierarchy: The columns that group the series, coarsest first. Forecasts then have rows for each aggregate and
            a `level` column, and are means that add up. A trained model keeps this option and `holidays`, and each
            method that reads a table also takes both.
        options: Those of `Task`.
    """

    def __init__(
        self,
        prediction_length: int | None = None,
        method: str | None = None,
        *,
        point: str | None = None,
        llm: str | None = None,
        ensemble_with: str | None = None,
        holidays: str | None = None,
        hierarchy: ColumnNames = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if prediction_length is not None:
            check_horizon(prediction_length)
        check_choice("method", method, [None, *list_forecast_methods()])
        check_choice("point", point, [None, *POINT_LOSSES])
        if point is not None:
            self.settings["loss"] = POINT_LOSSES[point]
        if llm is not None:
            if method != "scaler":
                raise InputError(f"{format_option('llm')} requires {format_option('method', 'scaler')}.")
            self.settings["llm"] = llm
        if ensemble_with is not None:
            self.settings["external_model"] = ensemble_with
        self.prediction_length, self.method, self.point = prediction_length, method, point
        self.holidays, self.hierarchy = None if holidays is None else parse_holiday_code(holidays), hierarchy

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike, **options: Any) -> Self:
        """Load a checkpoint directory, a Hub repository, or `base`, the pretrained model inside the package.

        Args:
            options: Those of `Task.from_pretrained`, and `point`, which only `base` can change after training.
        """
        point = options.pop("point", None)
        forecaster = super().from_pretrained(pretrained_model_name_or_path, **options)
        forecaster.select_point(point)
        return forecaster

    def select_point(self, point: str | None) -> None:
        """Make `predictions` a `median` or a `mean`, or raise `InputError` if the model was trained for the other."""
        check_choice("point", point, [None, *POINT_LOSSES])
        config, self.point = self.model.config, point
        if point and not is_curve_transformer(config) and config.point_is_median != (point == "median"):
            raise InputError(
                f"{format_option('point')} has no effect on a model that was trained for the other point forecast. "
                "Omit it, or train a new model."
            )

    def fit(
        self,
        df: Any,
        future_df: Any = None,
        *,
        id_column: ColumnNames = None,
        timestamp_column: ColumnNames = None,
        target: ColumnNames = None,
        **reading: Unpack[ForecastKeywords],
    ) -> Self:
        """Train a model, and return this forecaster.

        Args:
            df: A data frame, a dataset or the path of a file.
            future_df: A table whose columns name the known-future covariates.
            id_column, timestamp_column, target: Column names. Each is inferred by default.
            reading: `covariates` and the other fields of `ReadOptions`.
        """
        columns: dict[str, Any] = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        return self.fit_table(next(self.read_partitions(df, future_df, for_training=True, **columns, **reading)))

    def predict_df(
        self,
        df: Any,
        future_df: Any = None,
        id_column: ColumnNames = None,
        timestamp_column: ColumnNames = None,
        target: ColumnNames = None,
        prediction_length: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        batch_size: int | None = None,
        context_length: int | None = None,
        cross_learning: bool = False,
        validate_inputs: bool = True,
        *,
        cumulative: bool = False,
        explain: str | PathLike | None = None,
        plot: str | PathLike | None = None,
        plot_series: Any = None,
        **reading: Unpack[ForecastKeywords],
    ) -> pd.DataFrame:
        """Forecast past the end of each series. The table and column arguments are those of `fit`.

        Args:
            future_df: The known covariates' values over the horizon.
            prediction_length, quantile_levels: Default to the model's.
            batch_size: Windows in a forward pass. Defaults to as many as fit in memory.
            context_length: Use only this many latest steps of each series. Defaults to all that the model reads.
            cross_learning: For compatibility with Chronos-2. True is refused: the model reads one series at a time.
            validate_inputs: For compatibility with Chronos-2. The table is validated for either value.
            cumulative: Each row holds the running total from step 1, with the quantiles of that total.
            explain: A .csv or .parquet file for the table of `explain_df`.
            plot, plot_series: An image file, and the id or list of ids to draw in it. `total` is the sum of all.

        Returns:
            One row for each series, target and step: id, time, `target_name`, `predictions` and the quantiles.
        """
        columns: dict[str, Any] = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        if cross_learning:
            raise InputError(f"{format_option('cross_learning')} is True, but the model reads one series at a time.")
        if context_length is not None:
            check_range("context_length", context_length, 1)
        check_result_options([df, future_df], explain, plot, plot_series)
        frames: list[pd.DataFrame] = []
        effects = []
        for table in self.read_partitions(df, future_df, **columns, **reading):
            if context_length is not None:
                table = replace(table, series=table.series.mask_before_last(context_length))
            if explain is not None:
                effects.append(self.explain_table(table, prediction_length, batch_size, cumulative))
            forecasts = list(self.predict_table(table, prediction_length, quantile_levels, batch_size, cumulative))
            if plot is not None and not frames:
                plot_forecast(table, pd.concat(forecasts), plot, plot_series, cumulative)
            frames += forecasts
        if explain is not None:
            write_table(effects, explain)
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def predict_chunks(
        self,
        df: Any,
        future_df: Any = None,
        prediction_length: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        batch_size: int | None = None,
        *,
        cumulative: bool = False,
        **reading: Any,
    ) -> Iterator[pd.DataFrame]:
        """Yield the rows of `predict_df` in chunks of whole series, for a forecast that does not fit in memory."""
        for table in self.read_partitions(df, future_df, **reading):
            yield from self.predict_table(table, prediction_length, quantile_levels, batch_size, cumulative)

    def explain_df(
        self,
        df: Any,
        future_df: Any = None,
        *,
        prediction_length: int | None = None,
        cumulative: bool = False,
        **reading: Any,
    ) -> pd.DataFrame:
        """Return the effect of each covariate, and of the holidays, on the rows of `predict_df` with these arguments.

        Returns:
            For each `covariate`, the forecast's keys and `predictions`, the covariate's `value` and `reference`, the
            `effect` of that difference on the forecast, and the same as a relative `uplift`.
        """
        tables = self.read_partitions(df, future_df, **reading)
        frames = [self.explain_table(table, prediction_length, cumulative=cumulative) for table in tables]
        return pd.concat(frames, ignore_index=True)

    def backtest(
        self,
        df: Any,
        future_df: Any = None,
        *,
        id_column: ColumnNames = None,
        timestamp_column: ColumnNames = None,
        target: ColumnNames = None,
        prediction_length: int | None = None,
        n_windows: int | None = None,
        step_size: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        align_ends: bool = False,
        allow_in_sample: bool = False,
        refit: bool = False,
        cumulative: bool = False,
        explain: bool | str | PathLike | None = None,
        plot: str | PathLike | None = None,
        plot_series: Any = None,
        **reading: Unpack[ForecastKeywords],
    ) -> Backtest:
        """Forecast from several cutoffs and score the forecasts, without modifying this forecaster's model.

        A copy is trained on the rows up to the first cutoff, unless the model's training period ends by then. A loaded
        checkpoint is never trained: cutoffs in its training period are omitted. See `fit` for the column arguments.

        Args:
            future_df: Its columns name the known-future covariates. Their values come from `df`.
            n_windows: Number of cutoffs. Defaults to 3, or fewer if those would span over half of the data.
            step_size: Steps between cutoffs. Defaults to the horizon.
            align_ends: Count cutoffs back from each series' own end, for series that are unrelated in time.
            allow_in_sample: Also score cutoffs in a checkpoint's training period, and add an `in_sample` column.
            refit: Train again at each cutoff.
            cumulative, plot, plot_series: As in `predict_df`.
            explain: True fills `Backtest.effects`, and a path also writes that table.
            reading: As in `fit`. `known_covariates` names known-future columns without a `future_df`.
        """
        columns: dict[str, Any] = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        effects_path = None if isinstance(explain, bool) else explain
        check_result_options([df, future_df], effects_path, plot, plot_series)
        table = self.read(df, future_df, **columns, **reading)
        check_plot_series(table, plot_series)
        arguments = prediction_length, n_windows, step_size, quantile_levels, align_ends, allow_in_sample
        result = self.backtest_table(table, *arguments, refit=refit, cumulative=cumulative, explain=bool(explain))
        if effects_path is not None:
            write_table(result.effects, effects_path)
        if plot is not None:
            plot_forecast(table, result.forecasts, plot, plot_series, cumulative)
        return result
