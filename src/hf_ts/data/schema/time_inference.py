"""Inference of the time columns of a table."""

import re

import numpy as np
import pandas as pd

from hf_ts.data.io.columns import CALENDAR_FIELDS, Columns, normalize_name
from hf_ts.data.schema.id_columns import KEY_NAME_PATTERN, SAMPLE_ROWS, sample_numbers
from hf_ts.data.schema.rows import combine_codes
from hf_ts.data.schema.time_columns import DATE_TEMPLATES, WEEK_NAME_PATTERN, count_daily_periods, get_calendar_field
from hf_ts.data.time_index.date_parsing import parse_date_texts, parse_epoch_dates, parse_packed_dates

_TIME_NAMES = ("ds", "timestamp", "datetime", "date_time", "time_stamp", "date", "datum", "fecha", "time")
_TIME_WORD_PATTERN = re.compile(
    r"(?:^|_)(?:date|datetime|timestamp|epoch|unix|unixtime|ts|time|at|year_?month|yyyymm)(?:_|$)"
)
_STEP_NAMES = ("time", "t", "step", "time_step", "timestep", "time_idx", "time_index", "period", *CALENDAR_FIELDS)
_NONZERO_TIME_OF_DAY_PATTERN = r":(?:[1-9]|0[1-9])|[1-9]0?:\d\d:|[ T]0?[1-9]\d?:"


def infer_time_columns(columns: Columns, candidates: list[str]) -> list[str]:
    """Return the time column among `candidates`, the columns that a date is split over, or an empty list."""
    names = {get_calendar_field(name): name for name in reversed(candidates)}
    standard_names = [names[key] for key in _TIME_NAMES if key in names]
    subdaily_names = [names[field] for field in ("hour", "minute", "second") if field in names and "hour" in names]
    date_names = [name for name in dict.fromkeys([*standard_names, *candidates]) if columns.infer_type(name) == "date"]
    if date_names:
        date_name = date_names[0]
        for other_name in date_names[1:]:
            date_name = other_name if _is_refinement(columns, other_name, date_name) else date_name
    else:
        likely_names = [*standard_names, *filter(_has_time_name, names.values()), *candidates[:3]]
        date_name = next((name for name in likely_names if _holds_numeric_dates(columns, name)), "")

    def find_subdaily_columns() -> list[str]:
        time_of_day_names = [name for name in candidates if columns.infer_type(name) == "time_of_day"]
        return time_of_day_names[:1] or subdaily_names or [n for n in candidates if count_daily_periods(columns, n)][:1]

    if date_name:
        extra_names = find_subdaily_columns()
        return [date_name, *extra_names] if extra_names and _has_repeated_days(columns, date_name) else [date_name]
    for fields in DATE_TEMPLATES:
        if set(fields) <= set(names) and _is_valid_field(columns, names[fields[-1]], fields):
            has_days = fields[-1].startswith("day")
            return [names[field] for field in fields] + (find_subdaily_columns() if has_days else [])
    if unambiguous_names := [name for name in standard_names if normalize_name(name) != "time"]:
        return unambiguous_names[:1]
    step_names = [name for key, name in names.items() if key in _STEP_NAMES or key.startswith("timestamp")]
    return [name for name in reversed(step_names) if _holds_step_numbers(columns, name)][:1]


def _has_time_name(name: str) -> bool:
    key = normalize_name(name)
    return key in (*_TIME_NAMES, *_STEP_NAMES) or bool(_TIME_WORD_PATTERN.search(key) or WEEK_NAME_PATTERN.search(key))


def _is_valid_field(columns: Columns, name: str, fields: tuple[str, ...]) -> bool:
    """Without a month, `day` is the day of the year only above 31, and `week` the week of the year only above 6."""
    limits: dict[tuple[str, ...], int] = {("year", "day"): 31, ("year", "week"): 6}
    min_maximum = limits.get(fields)
    if min_maximum is None or (fields[-1] == "week" and "month" not in map(get_calendar_field, columns.names)):
        return True
    return bool(sample_numbers(columns, name).max(initial=0) > min_maximum)


def _is_refinement(columns: Columns, fine_name: str, coarse_name: str) -> bool:
    """Whether an evenly spaced date column subdivides the periods of another, as a timestamp does its date."""
    fine_codes, fine_values = columns.factorize(fine_name)
    coarse_codes, coarse_values = columns.factorize(coarse_name)
    if len(fine_values) < 1.5 * len(coarse_values) or len(combine_codes([fine_codes, coarse_codes])[1]) > len(
        fine_values
    ):
        return False
    dates = next(iter(parse_date_texts(fine_values[:SAMPLE_ROWS].astype("str"), None).values()))
    intervals = np.diff(np.unique(dates.dropna().asi8))
    return len(intervals) > 1 and _is_evenly_spaced(intervals)


def _holds_numeric_dates(columns: Columns, name: str) -> bool:
    key = normalize_name(name)
    is_week = bool(WEEK_NAME_PATTERN.search(key))
    if KEY_NAME_PATTERN.fullmatch(key) and not _has_time_name(name):
        return False
    # A spreadsheet may have added a thousands separator.
    is_grouped = is_week and columns.infer_type(name) == "number" and not columns.has_numeric_dtype(name)
    numbers = (
        columns.parse_numbers(name)
        if is_grouped and _starts_with_grouped_week(columns, name)
        else sample_numbers(columns, name)
    )
    if not len(numbers := np.unique(numbers[np.isfinite(numbers)])):
        return False
    dates = next(iter(parse_packed_dates(numbers, is_week).values()), None)
    if _has_time_name(name) and not is_week:
        return dates is not None or parse_epoch_dates(numbers) is not None
    if len(numbers) < 5:
        return dates is not None and key in _STEP_NAMES
    if dates is not None and numbers[0] < 1e7:
        # A short number may be a measurement or a counter, unless it is evenly spaced and rolls over like a date.
        return _is_evenly_spaced(np.diff(dates.asi8)) and (is_week or dates.year.nunique() > 1)
    # Under any other name, only a constant interval distinguishes Unix times from large counts.
    is_first = name == columns.names[0]
    is_regular = is_first and numbers[0] >= 1e9 and np.ptp(np.quantile(np.diff(numbers), [0.2, 0.8])) == 0
    return dates is not None or (is_regular and parse_epoch_dates(numbers) is not None)


def _starts_with_grouped_week(columns: Columns, name: str) -> bool:
    return bool(re.fullmatch(r"(?:19|20)\d\W\d[0-5]\d", str(columns.factorize(name)[1][0])))


def _has_repeated_days(columns: Columns, name: str) -> bool:
    """Whether the column repeats its dates and has no time of day, so that another column may supply that."""
    values = columns.factorize(name)[1]
    if len(values) == len(columns):
        return False
    if isinstance(values, pd.DatetimeIndex):
        return values.is_normalized
    return not values.astype("str").str.contains(_NONZERO_TIME_OF_DAY_PATTERN).any()


def _holds_step_numbers(columns: Columns, name: str) -> bool:
    """Whether a column such as `t` or `time` advances evenly, unlike a temperature or a duration."""
    numbers = sample_numbers(columns, name)
    unique_numbers, counts = np.unique(numbers, return_counts=True)
    if len(unique_numbers) < 2:
        return False
    differences = np.diff(numbers)
    is_balanced = float(np.mean(counts == counts.max())) >= 0.6
    return _is_evenly_spaced(differences[differences != 0]) or (
        is_balanced and _is_evenly_spaced(np.diff(unique_numbers))
    )


def _is_evenly_spaced(differences: np.ndarray) -> bool:
    median = np.median(differences)
    return bool(np.mean(np.abs(differences - median) <= 0.1 * np.abs(median)) >= 0.6)
