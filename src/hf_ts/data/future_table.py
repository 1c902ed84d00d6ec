"""The future table: values of the known covariates, indexed by series and step."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hf_ts.data.grid import Reduction, compute_sort_order, reduce_groups
from hf_ts.data.io.columns import Columns
from hf_ts.data.options import ReadOptions
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.schema.roles import ColumnRoles
from hf_ts.data.schema.rows import RowIndex, build_row_index, format_series_name
from hf_ts.data.schema.time_columns import parse_row_times
from hf_ts.data.time_index.calendars import TimeIndex
from hf_ts.data.time_index.row_times import localize_times
from hf_ts.errors import InputError
from hf_ts.formatting import format_time, quote_value


@dataclass(frozen=True)
class FutureTable:
    """The rows of a future table.

    Attributes:
        series_groups: `(num_series,)` group of rows of each series, or -1. Series share a group if the table lacks
            an id column.
        index: The `(group, step)` of each row.
        values: `(rows, known covariates)`.
        is_relative: Whether steps count from the end of each series, because the table has no times.
    """

    series_groups: np.ndarray
    index: pd.MultiIndex
    values: np.ndarray
    is_relative: bool

    def find_rows(self, series_indices: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the row of each pair of series and step, or -1 if the table has none."""
        return self.index.get_indexer(pd.MultiIndex.from_arrays([self.series_groups[series_indices], steps]))


def get_reduction(covariate: Covariate) -> Reduction:
    """Return the reduction that merges duplicate rows of `covariate`."""
    return "mean" if covariate["levels"] is None else "max"


def index_future_rows(future: Columns, roles: ColumnRoles, history: RowIndex, options: ReadOptions) -> RowIndex:
    """Return the keys of the rows of `future`, with times in the time zone of `history`."""
    times = parse_row_times(future, roles.future_times, options, history.times) if roles.future_times else None
    names = [match for name in roles.known if (match := future.find_name(name))] or future.names
    markers = [np.where(future.factorize(name)[0] < 0, np.nan, 0.0) for name in names]
    rows = build_row_index(future, list(roles.future_keys.values()), roles.future_times, times, markers)
    if rows.times.is_dated != history.times.is_dated:
        raise InputError(f"Only one of {future.source_name} and the history has dates. Use one time format in both.")
    timezone = history.times.unique_times.tz if rows.times.is_dated else None
    return RowIndex(
        rows.selection, rows.series_indices, localize_times(rows.times, timezone, rows.series_indices), rows.ids
    )


def build_future_table(
    rows: RowIndex,
    columns: list[np.ndarray],
    covariates: list[Covariate],
    *,
    source_name: str,
    roles: ColumnRoles,
    history_ids: pd.DataFrame,
    time_index: TimeIndex,
    merge_conflicts: bool,
) -> FutureTable:
    """Map the rows of a future table to the series and steps of the history.

    Args:
        rows: The keys of the future rows.
        columns: The encoded values of each known covariate in those rows.
        covariates: The known covariates.
        source_name: The name of the future table in messages.
        roles: The roles of the columns of both tables.
        history_ids: One row for each series of the history.
        time_index: The times of the history.
        merge_conflicts: Whether different values for one series and step are merged instead of refused.
    """
    calendar = time_index.calendar
    # A row applies to every series that matches it in the id columns that the future table has.
    series_groups = np.zeros(len(history_ids), np.int64)
    if roles.future_keys:
        frames = (rows.ids, history_ids[list(roles.future_keys)])
        group_ids, series_ids = (pd.MultiIndex.from_frame(frame.astype("str")) for frame in frames)
        series_groups = group_ids.get_indexer(series_ids)
    groups, steps = rows.series_indices, rows.times.codes.astype(np.int64)
    if roles.future_times:
        phases = np.full(len(rows.ids), calendar.phase)
        phases[series_groups[series_groups >= 0]] = time_index.phases[series_groups >= 0]
        steps = calendar.to_steps(calendar.to_ticks(rows.times.unique_times)[rows.times.codes], phases[groups])
        # A calendar of all days also has rows for the days that the history skips.
        is_open = ~calendar.get_closed_mask(rows.times.unique_times)[rows.times.codes]
        if is_open.any():
            groups, steps, columns = groups[is_open], steps[is_open], [column[is_open] for column in columns]
    if (order := compute_sort_order(groups, steps)) is not None:
        groups, steps, columns = groups[order], steps[order], [column[order] for column in columns]

    starts = np.flatnonzero(np.concatenate([[True], (np.diff(groups) != 0) | (np.diff(steps) != 0)]))
    merged = []
    for column, covariate in zip(columns, covariates, strict=True):
        is_conflict = np.fmax.reduceat(column, starts) > np.fmin.reduceat(column, starts)
        if is_conflict.any() and not merge_conflicts:
            row = starts[is_conflict.argmax()]
            time = calendar.to_times(steps[[row]] * calendar.stride + calendar.phase)[0]
            raise InputError(
                f"{source_name} has several values of {quote_value(covariate['name'])} for "
                f"{format_series_name(rows.ids, groups[row])} at {format_time(time)}. Keep one row for each."
            )
        merged.append(reduce_groups(column, starts, get_reduction(covariate)))
    index = pd.MultiIndex.from_arrays([groups[starts], steps[starts]])
    return FutureTable(series_groups, index, np.column_stack(merged), not roles.future_times)
