"""The series and the time of each row of a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hf_ts.data.io.columns import Columns
from hf_ts.data.time_index.row_times import RowTimes
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list, quote_value

# An empty part of a composite id is a value if at least this many rows have that id; otherwise it is an omission.
_MIN_ROWS_WITH_EMPTY_PART = 3


@dataclass(frozen=True)
class RowIndex:
    """The keys of the rows that hold data.

    Attributes:
        selection: The selected rows of the table.
        series_indices: The series of each selected row.
        times: The time of each selected row.
        ids: One row for each series, in order of first appearance.
    """

    selection: np.ndarray | slice
    series_indices: np.ndarray
    times: RowTimes
    ids: pd.DataFrame


def build_row_index(
    columns: Columns, id_names: list[str], time_names: list[str], times: RowTimes | None, values: list[np.ndarray]
) -> RowIndex:
    """Number the series and drop the empty rows. A row that has `values` but no id or time is an `InputError`.

    Without `times`, the rows of each series are numbered from 0.
    """
    id_columns = _factorize_ids(columns, id_names)
    keys = {name: codes for name, (codes, _) in id_columns.items()}
    if times is not None:
        keys[time_names[0]] = times.codes
    selection: np.ndarray | slice = slice(None)
    if any(codes.min() < 0 for codes in keys.values()):
        has_value = np.logical_or.reduce([~np.isnan(column) for column in values])
        for name, codes in keys.items():
            if (lacks_key := has_value & (codes < 0)).any():
                raise InputError(
                    f"{columns.format_location(name, lacks_key.argmax())} is empty, but the row has values. Fill in "
                    f"its {'id' if name in id_names else 'time'}, or remove the row."
                )
        selection = np.flatnonzero(np.logical_and.reduce([codes >= 0 for codes in keys.values()]))
        if not len(selection):
            raise InputError(f"No row of {columns.source_name} has a value in each of {format_list(keys)}.")
        times = None if times is None else times.select_rows(selection)

    id_codes = [keys[name][selection] for name in id_names] or [np.zeros(len(columns), np.int32)[selection]]
    if not isinstance(selection, slice):
        id_codes[0] = pd.factorize(id_codes[0])[0]
    series_indices, first_rows = combine_codes(id_codes)
    ids = {name: unique.array.take(codes[selection][first_rows]) for name, (codes, unique) in id_columns.items()}
    if times is None:
        steps = np.arange(len(series_indices))
        if id_names:
            steps = pd.Series(series_indices).groupby(series_indices).cumcount().to_numpy()
        times = RowTimes(steps, pd.RangeIndex(steps.max() + 1))
    return RowIndex(selection, series_indices, times, pd.DataFrame(ids, index=pd.RangeIndex(len(first_rows))))


def combine_codes(code_columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the code of each row's combination in order of appearance (-1 if a part is -1), and its first row.

    A single column must already be coded in order of appearance.
    """
    codes = code_columns[0]
    for column in code_columns[1:]:
        is_complete = (codes >= 0) & (column >= 0)
        pairs = codes[is_complete].astype(np.int64) * (int(column.max()) + 1) + column[is_complete]
        codes = np.full(len(column), -1, np.int32)
        codes[is_complete] = pd.factorize(pairs)[0]
    return codes, np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=np.int32(-1)))


def format_series_name(ids: pd.DataFrame, series_index: int | np.integer) -> str:
    """Return `series store='north'`, or `the series` if `ids` has no columns."""
    if ids.columns.empty:
        return "the series"
    parts = (f"{quote_value(name)[1:-1]}={quote_value(cells.iloc[series_index])}" for name, cells in ids.items())
    return "series " + ", ".join(parts)


def check_id_variants(columns: Columns, rows: RowIndex) -> None:
    """Refuse a text file in which ids such as `North` and `north.` appear to be two parts of one series."""
    if columns.delimiter is None or rows.ids.columns.empty:
        return
    normalized = rows.ids.apply(lambda cells: cells.str.normalize("NFKC").str.casefold().str.rstrip("."))
    groups = normalized.groupby(list(normalized.columns), sort=False).ngroup().to_numpy()
    group_sizes = np.bincount(groups)
    if group_sizes.max() == 1:
        return
    variant_rows = np.flatnonzero(group_sizes[groups][rows.series_indices] > 1)
    keys = pd.DataFrame({"group": groups[rows.series_indices[variant_rows]], "time": rows.times.codes[variant_rows]})
    overlapping_groups = keys["group"][keys.duplicated()].unique()
    if len(split_groups := np.setdiff1d(np.flatnonzero(group_sizes > 1), overlapping_groups)):
        first, second = (" ".join(rows.ids.iloc[index]) for index in np.flatnonzero(groups == split_groups[0])[:2])
        raise InputError(
            f"In {columns.source_name}, the ids {quote_value(first)} and {quote_value(second)} differ only in letter "
            "case or form, and have no time in common. Make them equal, or keep them separate by naming "
            f"{format_list(rows.ids.columns)} with {format_option('id_column')}."
        )


def _factorize_ids(columns: Columns, id_names: list[str]) -> dict[str, tuple[np.ndarray, pd.Index]]:
    """Factorize the id columns. An empty text part of a composite id becomes the empty string."""
    id_columns = {name: columns.factorize(name) for name in id_names}
    if len(id_names) < 2 or all(codes.min() >= 0 for codes, _ in id_columns.values()):
        return id_columns
    combinations, _ = combine_codes([codes + 1 for codes, _ in id_columns.values()])
    is_valid = np.logical_or.reduce([codes >= 0 for codes, _ in id_columns.values()])
    is_valid &= np.bincount(combinations)[combinations] >= _MIN_ROWS_WITH_EMPTY_PART
    for name, (codes, values) in id_columns.items():
        if codes.min() < 0 and values.dtype.kind == "O":
            values = pd.Index([*values, ""]) if "" not in values else values
            id_columns[name] = np.where(is_valid & (codes < 0), values.get_loc(""), codes), values
    return id_columns
