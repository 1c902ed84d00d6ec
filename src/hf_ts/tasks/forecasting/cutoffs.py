"""The cutoffs of a backtest, and the data that is available for training at the first of them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import compute_series_means
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.validation import check_range

MAX_BACKTEST_ROWS = 10_000_000
_DEFAULT_NUM_WINDOWS = 3
_MIN_HISTORY = 3


@dataclass(frozen=True)
class BacktestWindows:
    """The forecasts of a backtest: one for each pair of a series and a cutoff with rows on both sides.

    Attributes:
        all_origins: `(cutoffs, series)` counts of rows up to each cutoff, earliest cutoff first.
        series_indices, cutoff_indices: `(forecasts,)` indices into `all_origins`.
        cutoff_times: `(forecasts,)` time of the last row before each forecast.
    """

    horizon: int
    all_origins: np.ndarray
    series_indices: np.ndarray
    cutoff_indices: np.ndarray
    cutoff_times: pd.Index

    @property
    def origins(self) -> np.ndarray:
        """`(forecasts,)` row counts before each forecast."""
        return self.all_origins[self.cutoff_indices, self.series_indices]

    @property
    def train_lengths(self) -> np.ndarray:
        """`(series,)` row counts up to the first cutoff."""
        return self.all_origins[self.cutoff_indices.min()]

    def select_forecasts(self, mask: np.ndarray) -> Self:
        names = ("series_indices", "cutoff_indices", "cutoff_times")
        return replace(self, **{name: getattr(self, name)[mask] for name in names})


def plan_windows(
    table: SeriesTable, horizon: int, n_windows: int | None, step_size: int | None, align_ends: bool
) -> BacktestWindows:
    """Return the forecasts for the options of `Forecaster.backtest`. The last window ends with the data."""
    series = table.series
    distances = _compute_cutoff_distances(int(series.lengths.max()), horizon, n_windows, step_size)
    if (row_count := len(distances) * len(series) * series.num_channels * horizon) > MAX_BACKTEST_ROWS:
        raise InputError(
            f"This backtest would make {row_count:,} forecasts, but the limit is {MAX_BACKTEST_ROWS:,}. "
            f"Lower {format_option('n_windows')} or {format_option('prediction_length')}, or sample the series."
        )
    origins = (series.lengths - distances[:, None]).clip(0) if align_ends else _align_origins(table, distances)
    series_indices, cutoff_indices = np.nonzero(((origins > 0) & (origins < series.lengths)).T)
    if not len(series_indices):
        raise InputError(f"No series has values on both sides of a cutoff. {_format_remedy()}")
    cutoff_times = table.get_times(series_indices, origins[cutoff_indices, series_indices] - 1)
    return BacktestWindows(horizon, origins, series_indices, cutoff_indices, cutoff_times)


def _compute_cutoff_distances(length: int, horizon: int, n_windows: int | None, step_size: int | None) -> np.ndarray:
    """Return each cutoff's distance from the end of the data, earliest cutoff first."""
    for name, value in (("n_windows", n_windows), ("step_size", step_size)):
        if value is not None:
            check_range(name, value, 1)
    step = step_size or horizon
    count = n_windows or min(_DEFAULT_NUM_WINDOWS, max(1, (length // 2 - horizon) // step + 1))
    if (min_length := horizon + (count - 1) * step + _MIN_HISTORY) > length:
        raise InputError(
            f"{count:,} window(s) of {horizon:,} steps, {step:,} apart, need {min_length:,} steps of data, but there "
            f"are {length:,}. {_format_remedy()}"
        )
    return horizon + min(step, length) * np.arange(count)[::-1]


def _align_origins(table: SeriesTable, distances: np.ndarray) -> np.ndarray:
    """Return `(cutoffs, series)` row counts up to cutoff times that all series share.

    Cutoffs relative to each series' own end would leak one series' test period through a series that ends later.
    """
    stride, lengths = table.calendar.stride, table.series.lengths
    first_ticks = table.starts * stride + table.phases
    cutoff_ticks = (first_ticks + (lengths - 1) * stride).max() - distances[:, None] * stride
    return ((cutoff_ticks - first_ticks) // stride + 1).clip(0, lengths)


def encode_series_at_origins(table: SeriesTable, origins: np.ndarray) -> tuple[SeriesSet, list[Covariate]]:
    """Return the series and covariates with levels and roles inferred only from the rows before `origins`."""
    series = table.series
    if series.covariates is None:
        return series, []
    values, covariates = series.covariates.copy(), []
    is_training = series.row_positions < np.repeat(origins, series.lengths)
    for column, covariate in zip(values.T, table.covariates, strict=True):
        levels, role = covariate["levels"], covariate["role"]
        if levels is not None:
            level_indices = np.unique(column[is_training & ~np.isnan(column)]).astype(int)
            column[:] = np.where(np.isin(column, level_indices), np.searchsorted(level_indices, column), np.nan)
            levels = [levels[index] for index in level_indices]
        by_series = pd.Series(column[is_training]).groupby(series.row_series_indices[is_training])
        if role == "past" and (by_series.nunique() <= 1).all():
            role = "static"
        covariates.append(covariate | {"role": role, "levels": levels})
    return replace(series, covariates=values), covariates


def select_training_rows(series: SeriesSet, origins: np.ndarray) -> SeriesSet:
    """Return the rows before `origins`, omitting series that have no observed value there."""
    head = series.head(origins)
    series_indices = np.flatnonzero(~np.isnan(compute_series_means(head, head.values)).all(1))
    if not len(series_indices):
        raise InputError(f"No series has a value before the first cutoff. {_format_remedy()}")
    return head.select(series_indices)


def _format_remedy() -> str:
    return f"Lower {format_option('prediction_length')}, {format_option('n_windows')} or {format_option('step_size')}."
