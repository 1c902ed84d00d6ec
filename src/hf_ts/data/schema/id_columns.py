"""Inference of the id columns of a table."""

import re
from collections.abc import Sequence
from enum import IntEnum
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from hf_ts.data.io.columns import Columns, normalize_name
from hf_ts.data.schema.rows import combine_codes
from hf_ts.data.time_index.row_times import RowTimes

TARGET_NAMES = ("y", "target")
KEY_NAME_PATTERN = re.compile(r"(?:.*_)?(?:id|code|sku|nbr)")
SAMPLE_ROWS = 200_000
# Above this fraction of rows with a repeated time, a missed id column is more likely than duplicate records.
MAX_DUPLICATE_FRACTION = 0.02

_STANDARD_ID_NAMES = ("unique_id", "item_id", "series_id")
_ENTITY_NAME_PATTERN = re.compile(
    r"id|(?:series|store|shop|item|product|sku|sensor|device|station|site|meter|machine|host|ticker|symbol|case|fund)"
    r"(?:_?(?:id|code|name|no|nbr|number))?"
)
_MAX_CANDIDATES = 8
_MAX_INFERRED_COLUMNS = 3


class _Rank(IntEnum):
    """The evidence that a column is an id, strongest first."""

    STANDARD_NAME = 0
    ENTITY_NAME = 1
    TEXT = 2
    KEY_NAME = 3
    INTEGER = 4


class _Grouping(NamedTuple):
    """The result of grouping rows by some columns. Smaller tuples are preferred."""

    duplicate_count: int
    series_count: int
    rank: _Rank
    names: list[str]
    has_duplicated_series: bool


def infer_id_columns(
    columns: Columns, candidates: list[str], times: RowTimes | None, group_names: Sequence[str] = ()
) -> list[str]:
    """Return the fewest columns among `candidates` under which no series repeats its times, with all `group_names`."""
    standard_names = [name for name in candidates if normalize_name(name) in _STANDARD_ID_NAMES][:1]
    required = [name for name in candidates if name in (*standard_names, *columns.declared_roles.ids, *group_names)]
    if times is None:
        return required or _infer_ids_without_times(columns, candidates)
    if np.count_nonzero(times.codes >= 0) == len(times.unique_times):
        return required or [name for name in candidates if _is_entity_column(columns, name)][:1]

    ranks = {name: _Rank.STANDARD_NAME if name in required else _rank_column(columns, name) for name in candidates}
    ranked = sorted(((name, rank) for name, rank in ranks.items() if rank is not None), key=lambda entry: entry[1])
    top_ranks = dict(ranked[:_MAX_CANDIDATES])
    if set(top_ranks) <= set(required):
        return required
    names = _search_groupings(columns, top_ranks, required, times)
    names = names or [name for name in top_ranks if _is_entity_column(columns, name)][:1]
    return sorted(names, key=candidates.index)


def find_duplicated_series(duplicate_counts: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return a `(num_series,)` mask of the series that repeat too many times to be one series."""
    return duplicate_counts > np.maximum(2, MAX_DUPLICATE_FRACTION * row_counts)


def sample_numbers(columns: Columns, name: str) -> np.ndarray:
    """Return the finite values among the first rows of a numeric column, or an empty array for another type."""
    if columns.infer_type(name) != "number":
        return np.empty(0)
    numbers = pd.to_numeric(columns.cells[name].iloc[:SAMPLE_ROWS], errors="coerce").to_numpy(float, na_value=np.nan)
    return numbers[np.isfinite(numbers)]


def holds_integers(columns: Columns, name: str) -> bool:
    """Whether the column is numeric and its first rows have no fractional part."""
    numbers = sample_numbers(columns, name)
    return len(numbers) > 0 and not (numbers % 1).any()


def _search_groupings(columns: Columns, ranks: dict[str, _Rank], required: list[str], times: RowTimes) -> list[str]:
    # Every time shows whether the ids separate its rows, so a large table is sampled by time.
    sampling_interval = len(times.codes) // SAMPLE_ROWS + 1
    rows = np.flatnonzero((times.codes >= 0) & (times.codes % sampling_interval == 0))
    sample = times.select_rows(rows)
    codes = {name: pd.factorize(_get_codes(columns, name)[rows])[0] for name in ranks}
    initial_count = len(rows) - len(sample.unique_times)
    max_duplicate_count = MAX_DUPLICATE_FRACTION * len(rows)

    def group_rows(names: list[str]) -> tuple[_Grouping, np.ndarray]:
        series_indices, first_rows = combine_codes([codes[name] for name in names] or [np.zeros(len(rows), np.int32)])
        row_counts = np.bincount(series_indices)
        duplicates = row_counts - np.bincount(series_indices[combine_codes([series_indices, sample.codes])[1]])
        is_duplicated = find_duplicated_series(duplicates * sampling_interval, row_counts * sampling_interval)
        rank = max((ranks[name] for name in names), default=_Rank.STANDARD_NAME)
        return _Grouping(int(duplicates.sum()), len(first_rows), rank, names, bool(is_duplicated.any())), series_indices

    best, _ = group_rows(required)
    for size in range(len(required) + 1, max(_MAX_INFERRED_COLUMNS, len(required) + 1) + 1):
        if best.names and best.duplicate_count <= max_duplicate_count and not best.has_duplicated_series:
            break
        improvements = []
        for names in (names for names in combinations(ranks, size) if set(required) <= set(names)):
            grouping, series_indices = group_rows(list(names))
            removed_count = best.duplicate_count - grouping.duplicate_count
            # A column that removes few duplicates must not also split the series that had none.
            is_targeted = best.has_duplicated_series and (
                grouping.series_count - best.series_count <= removed_count * min(1, sampling_interval / 3)
            )
            is_useful = removed_count > 0 and (not best.names or removed_count > max_duplicate_count or is_targeted)
            min_length = 3 if grouping.rank == _Rank.INTEGER else 1.5
            has_long_series = grouping.series_count * min_length <= len(rows) or 2 * len(rows) < len(columns)
            is_likely = grouping.rank <= _Rank.ENTITY_NAME or (
                grouping.rank < _Rank.INTEGER and initial_count > 0.1 * len(rows)
            )
            if (
                is_useful
                and has_long_series
                and (is_likely or (initial_count > 1 and _is_dense(series_indices, sample)))
            ):
                improvements.append(grouping)
        best = min(improvements, key=lambda grouping: grouping[:3], default=best)
    return best.names


def _rank_column(columns: Columns, name: str) -> _Rank | None:
    """Return the evidence that the column is an id, or None if it cannot be one."""
    key, is_text = normalize_name(name), not columns.has_numeric_dtype(name)
    column_type = columns.infer_type(name)
    if key in TARGET_NAMES or (column_type == "empty" and (not is_text or len(columns.factorize(name)[1]) < 2)):
        return None
    if key in _STANDARD_ID_NAMES:
        return _Rank.STANDARD_NAME
    if _ENTITY_NAME_PATTERN.fullmatch(key):
        return _Rank.ENTITY_NAME
    if column_type == "text" or (is_text and columns.factorize(name)[1].astype("str").str.fullmatch(r"0\d+").any()):
        return _Rank.TEXT
    if not holds_integers(columns, name):
        return None
    return _Rank.KEY_NAME if KEY_NAME_PATTERN.fullmatch(key) else _Rank.INTEGER


def _get_codes(columns: Columns, name: str) -> np.ndarray:
    cells = columns.cells[name]
    return cells.to_numpy(na_value=-1) if cells.dtype.kind in "iu" else columns.factorize(name)[0]


def _is_dense(series_indices: np.ndarray, times: RowTimes) -> bool:
    """Whether the series have rows at most of the table's times between their first and their last."""
    spans = pd.Series(times.codes).groupby(series_indices).agg(["min", "max"])
    return bool((spans["max"] - spans["min"] + 1).sum() <= 1.25 * len(series_indices))


def _has_contiguous_groups(codes: np.ndarray) -> bool:
    run_count = int(np.count_nonzero(np.diff(codes[codes >= 0]))) + 1
    return run_count == int(codes.max()) + 1 and 2 * run_count <= len(codes)


def _is_entity_column(columns: Columns, name: str) -> bool:
    if not _ENTITY_NAME_PATTERN.fullmatch(normalize_name(name)) or columns.infer_type(name) == "empty":
        return False
    codes, values = columns.factorize(name)
    # A numeric column called `store` may instead be the sales of the store.
    return 2 * len(values) <= len(codes) if columns.infer_type(name) == "text" else _has_contiguous_groups(codes)


def _infer_ids_without_times(columns: Columns, candidates: list[str]) -> list[str]:
    if entity_names := [name for name in candidates if _is_entity_column(columns, name)]:
        return entity_names
    name = columns.names[0]
    if name in candidates and (columns.infer_type(name) == "text" or KEY_NAME_PATTERN.fullmatch(normalize_name(name))):
        codes, values = columns.factorize(name)
        return [name] if len(values) > 1 and _has_contiguous_groups(codes) else []
    return []
