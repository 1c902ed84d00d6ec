"""Unpivoting of tables whose header contains the time, or a part of it."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from hf_ts.data.io.columns import Columns, normalize_name
from hf_ts.data.time_index.date_parsing import (
    DATE_PATTERN,
    MAX_YEAR,
    MIN_YEAR,
    MONTH_NAME_PATTERN,
    TIME_OF_DAY_PATTERN,
)
from hf_ts.formatting import format_count

_MIN_TIME_COLUMNS = 3
_NUMBERED_NAME_PATTERN = re.compile(r"([^\W\d]*)(\d{1,9})")
_YEAR_NAME_PATTERN = re.compile(r"(?:f?y|x|yr)? ?(\d{4})(?:\.0| ?[(\[].*[)\]])?", re.IGNORECASE)
# Header cells that subdivide the period of a row, by the name of the column that they become.
_SUBPERIOD_PATTERNS = {"month": MONTH_NAME_PATTERN, "quarter": r"q[1-4]", "time": TIME_OF_DAY_PATTERN}


def unpivot_time_columns(columns: Columns) -> Columns:
    """Return a long table with a `target` column if the header contains times; otherwise return `columns`.

    The header may hold whole times (`id, 2024-01, 2024-02`; `id, 1990, 1995`; `id, V2, V3`), the months or quarters
    of a row's year, the years of a row's month, or the times of day of a row's date.
    """
    names = [name for name in columns.names if not columns.is_padding(name)]
    if len(names) < _MIN_TIME_COLUMNS or columns.declared_roles.targets:
        return columns
    if times := _find_header_times(columns, names):
        has_years = all(isinstance(time, int) and time >= MIN_YEAR for time in times.values())
        if has_years and (field := _find_subperiod_field(columns, names[0])):
            return _unpivot_columns(columns, names, times, "year", {names[0]: field}, "one column for each year")
        return _unpivot_columns(columns, names, times, "timestamp", {}, "one series a row")
    for field, pattern in _SUBPERIOD_PATTERNS.items():
        subperiods = {name: name for name in names if re.fullmatch(pattern, name.strip(), re.IGNORECASE)}
        if len(subperiods) < _MIN_TIME_COLUMNS:
            continue
        other_names = [name for name in names if name not in subperiods]
        note = f"one column for each {field}"
        if field == "time" and any(columns.infer_type(name) == "date" for name in other_names):
            return _unpivot_columns(columns, names, subperiods, field, {}, note)
        if field != "time" and (year := next((name for name in other_names if _holds_years(columns, name)), None)):
            return _unpivot_columns(columns, names, subperiods, field, {year: "year"}, note)
    return columns


def _find_header_times(columns: Columns, names: list[str]) -> dict[str, str] | dict[str, int]:
    """Return the time of each column whose name is a date, a year or a step number, if each row is a series."""
    if len(dates := {name: name for name in names if DATE_PATTERN.fullmatch(name)}) >= _MIN_TIME_COLUMNS:
        return dates
    years = {name: int(match[1]) for name in names if (match := _YEAR_NAME_PATTERN.fullmatch(name.strip()))}
    if len(years) >= _MIN_TIME_COLUMNS and all(MIN_YEAR <= year <= MAX_YEAR for year in years.values()):
        other_types = {columns.infer_type(name) for name in names if name not in years}
        is_monotonic = abs(np.sign(np.diff(list(years.values()))).sum()) == len(years) - 1
        has_key = "text" in other_types or any(normalize_name(name).endswith("id") for name in names)
        has_key = has_key or bool(_find_subperiod_field(columns, names[0]))
        return years if is_monotonic and has_key and "date" not in other_types else {}
    key_name, *other_names = names
    matches = {name: match for name in other_names if (match := _NUMBERED_NAME_PATTERN.fullmatch(name))}
    numbers = [int(match[2]) for match in matches.values()]
    if (
        len(matches) < _MIN_TIME_COLUMNS
        or other_names[-len(matches) :] != list(matches)
        or len({match[1] for match in matches.values()}) > 1
        or (np.diff(numbers) != 1).any()
        or columns.infer_type(key_name) != "text"
        or len(columns.factorize(key_name)[1]) < len(columns)
    ):
        return {}
    return dict(zip(matches, range(len(numbers)) if numbers[0] < 1000 else numbers, strict=True))


def _find_subperiod_field(columns: Columns, name: str) -> str | None:
    """Return the part of the year that a column's name or cells denote, if any."""
    if (key := normalize_name(name)) in ("month", "quarter", "week"):
        return key
    texts = columns.factorize(name)[1].astype("str").str.strip().str.lower()
    fields = (field for field in ("month", "quarter") if texts.str.fullmatch(_SUBPERIOD_PATTERNS[field]).all())
    return next(fields, None) if len(texts) >= 4 else None


def _holds_years(columns: Columns, name: str) -> bool:
    if columns.infer_type(name) != "number":
        return False
    years = pd.to_numeric(columns.factorize(name)[1], errors="coerce")
    is_key = name == columns.names[0] or normalize_name(name) == "year"
    return is_key and bool(((years >= MIN_YEAR) & (years <= MAX_YEAR) & (years % 1 == 0)).all())


def _unpivot_columns(
    columns: Columns,
    names: list[str],
    times: dict[str, str] | dict[str, int],
    time_name: str,
    renames: dict[str, str],
    note: str,
) -> Columns:
    values = np.column_stack([columns.parse_numbers(name) for name in times])
    observed_mask = ~np.isnan(values)
    # Empty cells before the first and after the last value of a row are padding.
    valid_mask = np.maximum.accumulate(observed_mask, axis=1)
    valid_mask &= np.maximum.accumulate(observed_mask[:, ::-1], axis=1)[:, ::-1]
    if not valid_mask.any():
        return columns
    rows, positions = np.nonzero(valid_mask)
    cells = {}
    for name in names:
        if name not in times:
            codes, unique_values = columns.factorize(name)
            is_reserved = name in (time_name, "target")
            new_name = renames.get(name, f"{name}.1" if is_reserved else name)
            cells[new_name] = unique_values.array.take(codes[rows], allow_fill=True)
    cells |= {time_name: pd.Index(list(times.values())).take(positions), "target": values[valid_mask]}
    notes = [*columns.notes, note, *columns.describe_conversions(times)]
    if empty_row_count := np.count_nonzero(~valid_mask.any(1)):
        notes.append(f"skipped {format_count(empty_row_count, 'row')} without values")
    return replace(
        columns, frame=pd.DataFrame(cells), delimiter=None, read_raw_column=None, notes=notes, is_reshaped=True
    )
