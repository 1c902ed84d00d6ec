"""`hf-ts forecast`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import pandas as pd

from hf_ts.cli.messages import print_message, print_table
from hf_ts.cli.options import (
    File,
    Metrics,
    Model,
    Output,
    Plot,
    ReadingOptions,
    RunOptions,
    SharingOptions,
    check_destinations,
    make_option,
    write_metrics,
)
from hf_ts.data.io.output import write_table
from hf_ts.data.limits import check_horizon
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError
from hf_ts.formatting import format_count
from hf_ts.models.report import TrainingReport
from hf_ts.tasks.forecasting.explanation import check_explainable, describe_effect
from hf_ts.tasks.forecasting.forecaster import Forecaster
from hf_ts.tasks.forecasting.prediction import validate_quantile_levels
from hf_ts.tasks.plotting import check_plot_series, check_result_options, plot_forecast


@dataclass
class ForecastOptions:
    """The options of `forecast` and `backtest`."""

    horizon: Annotated[int | None, make_option("Model", "Steps to forecast. Default: that of --model or --init.")] = (
        None
    )
    method: Annotated[str | None, make_option("Model", "adaptive-scale (default), scaler or winots.")] = None
    llm: Annotated[str | None, make_option("Model", "SCALER's LLM: a Hub id or a directory. Default: GPT-2.")] = None
    point: Annotated[str | None, make_option("Model", "median (default), or mean for totals that must add up.")] = None
    ensemble_with: Annotated[
        str | None, make_option("Model", "Add a Chronos-2 model from the Hub, such as amazon/chronos-2. Slower.")
    ] = None
    model: Model = None
    covariate: Annotated[list[str] | None, make_option("Columns", "A column that helps explain the targets.")] = None
    future: Annotated[str | None, make_option("Columns", "A file of the known covariates' future values.")] = None
    quantile_levels: Annotated[list[str] | None, make_option("Results", "Default: 0.1,0.5,0.9.")] = None
    holidays: Annotated[
        str | None, make_option("Planning", "Use the public holidays of a code such as DE or US-CA.")
    ] = None
    hierarchy: Annotated[
        list[str] | None, make_option("Planning", "Add totals by this column, which add up. Repeat it, coarsest first.")
    ] = None
    cumulative: Annotated[
        bool, make_option("Planning", "Give the running total from step 1, and its quantiles.", "--cumulative")
    ] = False
    explain: Annotated[
        Path | None, make_option("Planning", "Write each covariate's effect to this .csv or .parquet.")
    ] = None
    plot_series: Annotated[list[str] | None, make_option("Results", "An id to plot, or total. Repeatable.")] = None

    def get_reading_keywords(self, reading: ReadingOptions) -> dict[str, Any]:
        return {"covariates": self.covariate, "holidays": self.holidays, "hierarchy": self.hierarchy, **vars(reading)}

    def build_forecaster(self, run: RunOptions, save: Path | None = None) -> Forecaster:
        if self.model is None:
            forecaster = Forecaster(
                self.horizon,
                self.method,
                point=self.point,
                llm=self.llm,
                ensemble_with=self.ensemble_with,
                **run.get_task_options(save),
            )
            forecaster.resolve_horizon()  # Fails before the file is read.
            return forecaster
        if self.horizon is not None:
            check_horizon(self.horizon)
        forecaster = run.load_task(
            Forecaster, self.model, method=self.method, llm=self.llm, ensemble_with=self.ensemble_with
        )
        forecaster.select_point(self.point)
        forecaster.prediction_length = self.horizon
        forecaster.resolve_horizon()
        return forecaster

    def parse_quantile_levels(self) -> list[float] | None:
        if not self.quantile_levels:
            return None
        try:
            levels = [float(level) for level in " ".join(self.quantile_levels).replace(",", " ").split()]
        except ValueError as error:
            raise InputError("--quantile-levels takes numbers between 0 and 1, as in 0.05,0.5,0.95.") from error
        return validate_quantile_levels(levels)


def forecast(
    file: File,
    forecasting: ForecastOptions,
    run: RunOptions,
    reading: ReadingOptions,
    sharing: SharingOptions,
    output: Output = None,
    plot: Plot = None,
    metrics: Metrics = None,
) -> None:
    """Train on FILE, or load --model, and forecast past the end of every series."""
    check_destinations([file, forecasting.future], [output, metrics, forecasting.explain], plot, sharing)
    check_result_options([], forecasting.explain, plot, forecasting.plot_series)
    if metrics is not None and forecasting.model is not None:
        raise InputError("With --model nothing is scored, so there are no --metrics. Score it with `hf-ts backtest`.")
    levels = forecasting.parse_quantile_levels()
    forecaster = forecasting.build_forecaster(run, sharing.save)
    partitions = forecaster.read_partitions(file, forecasting.future, **forecasting.get_reading_keywords(reading))
    table = next(partitions)
    print_message(table.summary)
    check_plot_series(table, forecasting.plot_series)
    if forecasting.explain is not None:
        check_explainable(table)
    if forecasting.model is None:
        if table.num_parts > 1:
            print_message(
                "The table does not fit in memory. The model trains on this partition and forecasts all partitions."
            )
        table.get_future_covariates(forecaster.resolve_horizon())  # Detects missing future rows before training.
        forecaster.fit_table(table)
    sharing.save_model(forecaster)

    cumulative, effects = forecasting.cumulative, []

    def forecast_partition(partition: SeriesTable) -> Iterator[pd.DataFrame]:
        if partition is not table:
            print_message(partition.summary)
        if forecasting.explain is not None:
            effects.append(forecaster.explain_table(partition, cumulative=cumulative))
        return forecaster.predict_table(partition, quantile_levels=levels, cumulative=cumulative)

    frames: Any = forecast_partition(table)
    if plot is not None:
        frames = [pd.concat(frames, ignore_index=True)]
        plot_forecast(table, frames[0], plot, forecasting.plot_series, cumulative)
    write_table(chain(frames, chain.from_iterable(map(forecast_partition, partitions))), output)
    if effects:
        write_table(effects, forecasting.explain)
    write_metrics(forecaster.report.get("validation", []), metrics)
    if forecasting.model is None:
        _print_report(forecaster.report)
    elif effects:
        print_message("\n".join(map(describe_effect, forecaster.summarize_effects(table))))
    sharing.push_model(forecaster)


def _print_report(report: TrainingReport) -> None:
    run = report["run"]
    training = f"Trained for {run['steps']} steps and kept step {run['best_step']}"
    print_message(
        f"{training if run['steps'] else 'No network was trained'}: context {run['context']}, "
        f"season {run['season']}; predictions are the {run['point_forecast']}."
    )
    if weights := report.get("blend"):
        print_message(f"Weights: {', '.join(f'{name} {weight:.2f}' for name, weight in weights.items())}.")
    if spikes := report["data"].get("spikes"):
        print_message(
            f"Read {format_count(spikes, 'isolated outlier')} as missing; --set mask_spikes=false keeps such values."
        )
    if report["validation"]:
        print_message(
            f"Error on {run['validation_windows']:,} held-out windows, which also chose the weights (lower is better):"
        )
        print_table(report["validation"])
    elif "blend" in report:
        print_message("The series are too short for a validation split, so the intervals are not calibrated.")
    for note in [*map(describe_effect, report.get("covariate_effects", [])), *report.get("notes", [])]:
        print_message(note)
