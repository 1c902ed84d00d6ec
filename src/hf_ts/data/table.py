"""Regular series together with the ids, times and names that label results."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from hf_ts.data.future_table import FutureTable
from hf_ts.data.limits import check_horizon
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.schema.data_schema import DataSchema
from hf_ts.data.schema.rows import format_series_name
from hf_ts.data.series import SeriesSet
from hf_ts.data.time_index.calendars import Calendar, TimeIndex
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list, format_time


@dataclass(frozen=True)
class SeriesTable:
    """The result of `read_table`. A wide table is one series with many channels; a long one has a series per id.

    Attributes:
        series: The targets and covariates on a regular grid, NaN in the gaps.
        ids: One row for each series, in order of first appearance. It has no columns if the table has no id.
        target_names: The name of each channel.
        time_column: The name of the time column in results.
        calendar: The calendar of all series.
        starts: `(num_series,)` calendar step of the first row of each series.
        phases: `(num_series,)` tick within a step on which each series falls, such as its weekday.
        present: `(rows,)` mask of the grid rows that the input has.
        covariates: The description of each column of `series.covariates`.
        labels: The class of each series, if there is a label column.
        summary: One line that describes how the table was read.
        timestamp_columns: The time columns of the input.
        fill_missing: The `fill_missing` option.
        future: The future values of the known covariates.
        num_parts: The number of partitions of the source.
        level_names: For each categorical covariate, the text of the level indices that occur in the input. It is
            for display and must not be stored in a checkpoint.
        dataset_id: The id of the Hub dataset that the table was loaded from.
        hierarchy: The id columns that group the series, coarsest first.
        holidays: The code of the holiday calendar.
    """

    series: SeriesSet
    ids: pd.DataFrame
    target_names: list[str]
    time_column: str
    calendar: Calendar
    starts: np.ndarray
    phases: np.ndarray
    present: np.ndarray
    covariates: list[Covariate]
    labels: list[str] | None
    summary: str
    timestamp_columns: list[str]
    fill_missing: str | None = None
    future: FutureTable | None = None
    num_parts: int = 1
    level_names: dict[str, dict[int, str]] = field(default_factory=dict)
    dataset_id: str | None = None
    hierarchy: list[str] = field(default_factory=list)
    holidays: str | None = None

    def head(self, count: int) -> SeriesTable:
        """Return the table of the first `count` series."""
        series = self.series.select(np.arange(count))
        return replace(
            self,
            series=series,
            ids=self.ids[:count],
            starts=self.starts[:count],
            phases=self.phases[:count],
            present=self.present[: len(series.values)],
            labels=self.labels and self.labels[:count],
            future=self.future and replace(self.future, series_groups=self.future.series_groups[:count]),
        )

    def get_times(self, series_indices: np.ndarray, positions: np.ndarray) -> pd.Index:
        """Return the flattened times of the broadcast arguments. A position may lie past the end of its series."""
        return TimeIndex(self.calendar, self.starts, self.phases).get_times(series_indices, positions)

    def get_key_columns(self, series_indices: np.ndarray, positions: np.ndarray | None = None) -> dict[str, Any]:
        """Return the id columns of `series_indices` as arrays, and the time column if `positions` is given."""
        columns = {name: cells.array.take(series_indices) for name, cells in self.ids.items()}
        if positions is not None:
            columns[self.time_column] = self.get_times(series_indices, positions).array
        return columns

    def get_keys(self, series_indices: np.ndarray, positions: np.ndarray | None = None) -> pd.DataFrame:
        """Return `get_key_columns` as a frame."""
        index = pd.RangeIndex(len(series_indices))
        return pd.DataFrame(self.get_key_columns(series_indices, positions), index=index, copy=False)

    def get_id_order(self) -> np.ndarray:
        """Return the series indices sorted by id, an order that is independent of the order of the input rows."""
        return self.ids.astype(str).sort_values(list(self.ids.columns)).index.to_numpy()

    def sort_series_by_id(self) -> SeriesSet:
        """Return the series in the order of `get_id_order`."""
        order = self.get_id_order()
        return self.series if (np.diff(order) > 0).all() else self.series.select(order)

    def get_series_name(self, series_index: int | np.integer) -> str:
        """Return `series store='north'`, or `the series` if the table has no id."""
        return format_series_name(self.ids, series_index)

    def get_schema(self) -> DataSchema:
        """Return the description of this table that a checkpoint stores."""
        schema = DataSchema(
            target_names=list(self.target_names),
            covariates=[covariate.copy() for covariate in self.covariates],
            freq=self.calendar.freq,
            id_columns=list(self.ids.columns),
            timestamp_columns=list(self.timestamp_columns),
            fill_missing=self.fill_missing,
        )
        if self.dataset_id:
            schema["dataset_id"] = self.dataset_id
        if self.hierarchy:
            schema["hierarchy"] = list(self.hierarchy)
        if self.holidays:
            schema["holidays"] = self.holidays
        return schema

    def get_future_covariates(self, horizon: int) -> np.ndarray | None:
        """Return `(num_series, horizon, covariates)` values after the end of each series; None without covariates.

        Known covariates come from the future table, static ones are repeated, and past ones are NaN.
        """
        if self.series.covariates is None:
            return None
        check_horizon(horizon, len(self.series) * len(self.covariates))
        roles = np.array([covariate["role"] for covariate in self.covariates])
        last_values = self.series.covariates[self.series.offsets[1:] - 1]
        values = np.repeat(np.where(roles == "static", last_values, np.nan)[:, None], horizon, axis=1)
        if (roles == "known").any():
            values[:, :, roles == "known"] = self._get_known_values(horizon)
        return values

    def _get_known_values(self, horizon: int) -> np.ndarray:
        names = format_list(covariate["name"] for covariate in self.covariates if covariate["role"] == "known")
        if self.future is None:
            raise InputError(
                f"The model requires the future values of {names}. Pass them with {format_option('future_df')}."
            )
        lengths = self.series.lengths
        ends = self.starts + lengths
        steps = (np.zeros_like(ends) if self.future.is_relative else ends)[:, None] + np.arange(horizon)
        rows = self.future.find_rows(np.repeat(np.arange(len(ends)), horizon), steps.ravel()).reshape(steps.shape)
        if (rows < 0).any():
            index, step = np.argwhere(rows < 0)[0]
            time = self.get_times(np.array([index]), np.array([lengths[index] + step]))[0]
            advice = " That series ended before the others: if it is discontinued, remove its rows."
            raise InputError(
                f"The future table has no row for {self.get_series_name(index)} at {format_time(time)} "
                f"({np.count_nonzero(rows < 0):,} of {rows.size:,} rows are missing). It must have {names} for all "
                f"{horizon:,} steps after the end of every series.{advice if ends[index] < ends.max() else ''}"
            )
        return self.future.values[rows]
