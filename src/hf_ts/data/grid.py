"""The mapping of a table's rows to regular series: sorting, merging of duplicates and insertion of gaps."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hf_ts.data.limits import MAX_ADDED_CELLS, MAX_GAP_STEPS
from hf_ts.data.options import ReadOptions
from hf_ts.data.schema.id_columns import MAX_DUPLICATE_FRACTION, find_duplicated_series
from hf_ts.data.schema.rows import RowIndex, format_series_name
from hf_ts.data.series import compute_offsets
from hf_ts.data.time_index.calendars import Calendar, TimeIndex
from hf_ts.data.time_index.frequency import select_calendar
from hf_ts.data.time_index.timeline import Timeline
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count, format_time

type Reduction = Literal["sum", "mean", "max"]

# Writing this many float64 columns at once fills one cache line of the result.
_COLUMN_BLOCK_SIZE = 8


@dataclass(frozen=True)
class TimeGrid:
    """The grid row of each input row.

    Attributes:
        time_index: The calendar, and the start and phase of each series.
        offsets: `(num_series + 1,)` first grid row of each series.
        sort_order: The input rows sorted by series and time; None if they are already sorted.
        group_starts: The first sorted row of each group with one series and step; None without duplicates.
        grid_rows: The grid row of each group; None without gaps.
        incomplete_rows: The grid rows whose sum covers only part of their period.
        changes: Descriptions of the rows that were moved, merged or masked, for the summary.
        notes: Other findings for the summary.
    """

    time_index: TimeIndex
    offsets: np.ndarray
    sort_order: np.ndarray | None
    group_starts: np.ndarray | None
    grid_rows: np.ndarray | None
    incomplete_rows: np.ndarray
    changes: list[str]
    notes: list[str]

    @property
    def present_mask(self) -> np.ndarray:
        """Whether the input has a row for each grid row."""
        mask = np.full(self.offsets[-1], self.grid_rows is None)
        if self.grid_rows is not None:
            mask[self.grid_rows] = True
        return mask

    def scatter_columns(self, columns: list[np.ndarray], reductions: list[Reduction]) -> np.ndarray:
        """Return `(grid rows, columns)` values with NaN in the gaps, merging duplicates by each column's reduction."""
        result = np.full((self.offsets[-1], len(columns)), np.nan)
        rows = slice(None) if self.grid_rows is None else self.grid_rows
        for start in range(0, len(columns), _COLUMN_BLOCK_SIZE):
            block_slice, block = slice(start, start + _COLUMN_BLOCK_SIZE), []
            for column, reduction in zip(columns[block_slice], reductions[block_slice], strict=True):
                column = column if self.sort_order is None else column[self.sort_order]
                is_unique = self.group_starts is None
                block.append(column if is_unique else reduce_groups(column, np.asarray(self.group_starts), reduction))
            result[rows, block_slice] = block[0][:, None] if len(block) == 1 else np.array(block).T
        return result


def reduce_groups(values: np.ndarray, group_starts: np.ndarray, reduction: Reduction) -> np.ndarray:
    """Reduce each contiguous group of `values`, ignoring NaN. A group without an observed value gives NaN."""
    if reduction == "max":
        return np.fmax.reduceat(values, group_starts)
    observed_mask = ~np.isnan(values)
    counts = np.add.reduceat(observed_mask, group_starts, dtype=np.int64)
    sums = np.add.reduceat(np.where(observed_mask, values, 0.0), group_starts)
    return np.where(counts > 0, sums / (np.maximum(counts, 1) if reduction == "mean" else 1), np.nan)


def compute_sort_order(series_indices: np.ndarray, times: np.ndarray) -> np.ndarray | None:
    """Return the stable order by series and then by integer time, or None if the rows are already in it."""
    is_same_series = series_indices[1:] == series_indices[:-1]
    if ((series_indices[1:] > series_indices[:-1]) | (is_same_series & (times[1:] >= times[:-1]))).all():
        return None
    return np.argsort(series_indices.astype(np.int64) * (int(np.ptp(times)) + 1) + (times - times.min()), kind="stable")


def build_time_grid(
    rows: RowIndex,
    targets: list[np.ndarray],
    options: ReadOptions,
    *,
    training_freq: str | None,
    column_count: int,
    has_independent_ends: bool,
) -> TimeGrid:
    """Select the calendar and map every row to it.

    Args:
        rows: The series and time of each row.
        targets: The target columns, to tell conflicting duplicates from exact ones.
        options: `freq`, `aggregate` and `fill_missing` apply.
        training_freq: The frequency of a model's training table.
        column_count: The number of columns that the grid will hold, for the size limit.
        has_independent_ends: Whether series are expected to end at different times.
    """
    times = rows.times
    sort_order = compute_sort_order(rows.series_indices, times.codes)
    codes = times.codes if sort_order is None else times.codes[sort_order]
    timeline = Timeline(times.unique_times, codes, compute_offsets(np.bincount(rows.series_indices)))
    calendar, phases = select_calendar(timeline, options.freq, training_freq, options.fill_missing != "zero")
    steps, moved_count = _compute_steps(timeline, calendar, phases)
    changes, notes = [f"{format_count(moved_count, 'time')} moved onto the grid"] if moved_count else [], []

    increments = np.diff(steps)
    increments[timeline.offsets[1:-1] - 1] = 1
    if duplicate_count := len(increments) - np.count_nonzero(increments):
        if not options.aggregate:
            _check_duplicates(rows, timeline, np.flatnonzero(increments == 0), sort_order, targets)
        changes.append(f"{format_count(duplicate_count, 'repeated timestamp')} merged ({options.aggregate or 'mean'})")

    starts, ends = steps[timeline.offsets[:-1]], steps[timeline.offsets[1:] - 1]
    early_end_count = np.count_nonzero(ends < ends.max() - (phases != phases[ends.argmax()]))
    if early_end_count and not has_independent_ends:
        # An export that omits zeros also omits the trailing ones.
        is_extended = options.fill_missing == "zero" and calendar.is_dated
        notes.append(f"{early_end_count:,} series ended early" + (" (continued with zeros)" if is_extended else ""))
        ends = np.full_like(ends, ends.max()) if is_extended else ends
    present_count = len(steps) - duplicate_count
    if absent_count := int((ends - starts + 1).sum(dtype=np.float64)) - present_count:
        _check_gap_limits(rows, timeline, increments, absent_count, column_count, options)
        if not options.fill_missing:
            _check_equal_frequencies(rows, timeline, increments)

    offsets = compute_offsets(ends - starts + 1)
    group_starts = np.flatnonzero(np.concatenate([[True], increments != 0])) if duplicate_count else None
    grid_rows = None
    if absent_count:
        grid_rows = steps + np.repeat(offsets[:-1] - starts, np.diff(timeline.offsets))
        grid_rows = grid_rows if group_starts is None else grid_rows[group_starts]
    incomplete_rows = np.empty(0, np.int64)
    if options.aggregate == "sum" and duplicate_count and calendar.is_dated:
        is_first_incomplete, is_last_incomplete = _find_incomplete_periods(timeline, calendar)
        is_long = np.diff(offsets) > 2
        first_rows = offsets[:-1][is_long & is_first_incomplete & (starts == starts.min())]
        last_rows = offsets[1:][is_long & is_last_incomplete & (ends == ends.max())] - 1
        if len(incomplete_rows := np.concatenate([first_rows, last_rows])):
            count = format_count(len(incomplete_rows), "sum")
            changes.append(f"{count} over an incomplete first or last period masked")
    time_index = TimeIndex(calendar, starts, phases)
    return TimeGrid(time_index, offsets, sort_order, group_starts, grid_rows, incomplete_rows, changes, notes)


def _compute_steps(timeline: Timeline, calendar: Calendar, phases: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the step of each sorted row, and the number of rows whose time differs from their step's."""
    ticks = calendar.to_ticks(timeline.unique_times)
    if (phases != phases[0]).any():
        return calendar.to_steps(ticks[timeline.codes], np.repeat(phases, np.diff(timeline.offsets))), 0
    steps, moved_count = calendar.to_steps(ticks, int(phases[0])), 0
    if calendar.is_dated:
        is_moved = calendar.to_times(steps * calendar.stride + phases[0]).asi8 != timeline.unique_times.asi8
        moved_count = int(np.count_nonzero(is_moved[timeline.codes])) if is_moved.any() else 0
    return steps[timeline.codes], moved_count


def _describe_row(rows: RowIndex, timeline: Timeline, row: int | np.integer) -> tuple[str, str]:
    """Return the series name and the time of a sorted row."""
    series_index = int(np.searchsorted(timeline.offsets, row, "right")) - 1
    return format_series_name(rows.ids, series_index), format_time(timeline.unique_times[timeline.codes[row]])


def _check_duplicates(
    rows: RowIndex, timeline: Timeline, duplicates: np.ndarray, sort_order: np.ndarray | None, targets: list[np.ndarray]
) -> None:
    """Refuse frequent duplicates in the table, and frequent conflicting duplicates in any one series.

    `duplicates` lists the sorted rows that have the same series and step as the next row.
    """
    row_count, lengths = len(timeline.codes), np.diff(timeline.offsets)
    if len(duplicates) <= max(MAX_DUPLICATE_FRACTION * row_count, min(2, row_count // 5)):
        first, second = (
            duplicates + shift if sort_order is None else sort_order[duplicates + shift] for shift in (0, 1)
        )
        is_conflict = np.logical_or.reduce([np.abs(column[first] - column[second]) > 0 for column in targets])
        series_indices = rows.series_indices[first]
        is_duplicated = find_duplicated_series(
            np.bincount(series_indices[is_conflict], minlength=len(lengths)), lengths
        )
        if not is_duplicated.any():
            return
        duplicates, row_count = duplicates[series_indices == is_duplicated.argmax()], lengths[is_duplicated.argmax()]
    series_name, time = _describe_row(rows, timeline, duplicates[0])
    merge_options = f"{format_option('aggregate', 'sum')} or {format_option('aggregate', 'mean')}"
    if (timeline.codes[duplicates] != timeline.codes[duplicates + 1]).all():
        raise InputError(
            f"The rows are finer than the frequency: {series_name} has several times within one step, such as {time}. "
            f"Read series of different frequencies from separate tables, or set one step with {format_option('freq')} "
            f"and merge its rows with {merge_options}."
        )
    raise InputError(
        f"{len(duplicates):,} of {row_count:,} rows repeat a time step, such as {time} in {series_name}. If these are "
        f"different series, an id column was missed: name every id column with {format_option('id_column')}. "
        f"Otherwise merge the rows with {merge_options}."
    )


def _check_gap_limits(
    rows: RowIndex,
    timeline: Timeline,
    increments: np.ndarray,
    absent_count: int,
    column_count: int,
    options: ReadOptions,
) -> None:
    row, present_count = increments.argmax(), np.count_nonzero(increments) + 1
    is_outlier = not options.fill_missing and increments[row] > max(1_000, 10 * present_count)
    if is_outlier or increments[row] > MAX_GAP_STEPS or absent_count * column_count > MAX_ADDED_CELLS:
        (series_name, start), (_, end) = (_describe_row(rows, timeline, row + shift) for shift in (0, 1))
        raise InputError(
            f"Filling the gaps would add {absent_count:,} rows to the {present_count:,} given (the limits are "
            f"{MAX_GAP_STEPS:,} rows in one gap and {MAX_ADDED_CELLS:,} cells in total). The longest gap is from "
            f"{start} to {end} in {series_name}. Correct or remove a wrong date, or set a longer step with "
            + format_option("freq")
            + (f"; if the gap is real, pass {format_option('fill_missing', 'mask')}." if is_outlier else ".")
        )


def _check_equal_frequencies(rows: RowIndex, timeline: Timeline, increments: np.ndarray) -> None:
    """Refuse a series with a nearly constant interval of several steps, such as monthly rows in a daily table."""
    intervals = np.append(increments, 0).astype(np.float32)
    intervals[timeline.offsets[1:] - 1] = np.nan
    minima, maxima = (reduce.reduceat(intervals, timeline.offsets[:-1]) for reduce in (np.fmin, np.fmax))
    is_coarser = (np.diff(timeline.offsets) >= 8) & (minima >= 2) & (maxima <= 1.2 * minima)
    if is_coarser.any():
        index = is_coarser.argmax()
        raise InputError(
            f"The series differ in frequency: {format_series_name(rows.ids, index)} has one row in every "
            f"{int(minima[index]):,} steps of the others. Read it from a separate table, or set one step with "
            f"{format_option('freq')} and {format_option('aggregate')}, or pass "
            f"{format_option('fill_missing', 'mask')} to treat the other steps as unknown."
        )


def _find_incomplete_periods(timeline: Timeline, calendar: Calendar) -> np.ndarray:
    """Return whether the first and the last period would contain one more row at the input's own interval."""
    head, tail = timeline.unique_times[:8], timeline.unique_times[-8:]
    if len(head) < 2:
        return np.zeros(2, bool)
    bounds = head[:1].append(tail[-1:])
    extended_bounds = (head[:1] - head.diff().max()).append(tail[-1:] + tail.diff().max())
    steps, extended_steps = (
        calendar.to_steps(calendar.to_ticks(each), calendar.phase) for each in (bounds, extended_bounds)
    )
    return (steps == extended_steps) & ~calendar.get_closed_mask(extended_bounds)
