"""Parsing of row times from one column, or from several columns that a date is split over."""

import re

import numpy as np
import pandas as pd

from hf_ts.data.io.columns import CALENDAR_FIELDS, Columns, normalize_name
from hf_ts.data.options import ReadOptions
from hf_ts.data.schema.rows import combine_codes
from hf_ts.data.time_index.date_parsing import (
    parse_date_texts,
    parse_epoch_dates,
    parse_packed_dates,
    parse_serial_dates,
)
from hf_ts.data.time_index.row_times import RowTimes, parse_timezone
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list, quote_value

# The combinations of fields that determine a day, most specific first, and the text that they are joined into.
DATE_TEMPLATES = {
    ("year", "month", "day"): "{}-{}-{}",
    ("year", "day_of_year"): "{}{:0>3}",
    ("year", "week"): "{}w{}",
    ("year", "month"): "{}-{}-1",
    ("year", "quarter"): "{}q{}",
    ("year", "day"): "{}{:0>3}",
}
WEEK_NAME_PATTERN = re.compile(r"week|(?:^|_)(?:wk|kw|yrwk|y+ww)(?:_|$)")

_FIELD_ALIASES = {
    "year": r"yr|yyyy|(?:iso|epi|mmwr)_?year",
    "month": r"mo|month_(?:no|num|number|name)",
    "week": r"wk|week_(?:no|num|number|of_year)|(?:iso|epi|mmwr)_?week",
    "day": r"dy|day_of_month",
    "day_of_year": r"yday|doy|dayofyear|jday|julian_day",
    "hour": r"hr|hour_ending",
}
_TIME_UNITS = {"hour": "h", "minute": "min", "second": "s"}
_SERIAL_DATE_NAME_PATTERN = re.compile(r"date|datum|fecha|month|^ds$")
_PERIOD_NAME_PATTERN = re.compile(r"(?:^|_)(?:period|interval|slot|half_hour|quarter_hour)(?:_|$)")
_PERIODS_PER_DAY = (24, 48, 96, 144, 288)


def get_calendar_field(name: str) -> str:
    """Return the calendar field that a column name denotes (`DOY` gives `day_of_year`), or the normalized name."""
    key = normalize_name(name)
    return next((field for field, pattern in _FIELD_ALIASES.items() if re.fullmatch(pattern, key)), key)


def count_daily_periods(columns: Columns, name: str) -> int | None:
    """Return the number of periods in a day if the column numbers them, as half hours from 1 to 48; else None."""
    if not _PERIOD_NAME_PATTERN.search(normalize_name(name)) or columns.infer_type(name) != "number":
        return None
    periods = pd.Series(columns.parse_numbers(name)).dropna().unique()
    if periods.min() not in (0, 1) or not np.array_equal(np.sort(periods) - periods.min(), np.arange(len(periods))):
        return None
    # The day on which daylight saving time ends has one more hour.
    return next((count for count in _PERIODS_PER_DAY if len(periods) in (count, count * 25 // 24)), None)


def parse_row_times(
    columns: Columns, names: list[str], options: ReadOptions, reference: RowTimes | None = None
) -> RowTimes:
    """Parse the time of every row.

    Args:
        columns: The table.
        names: The time column, or the columns that a date is split over.
        options: `date_format` and `timezone` apply.
        reference: Times whose format resolves an ambiguous one, as those of a history do for its future table.
    """
    preferred_format = reference.date_format if reference else None
    if len(names) == 1:
        return _parse_column(columns, names[0], options, preferred_format)
    fields = {get_calendar_field(name): name for name in names}
    if "year" in fields:
        date_fields = next((combination for combination in DATE_TEMPLATES if set(combination) <= set(fields)), None)
        if date_fields is None:
            raise _build_split_date_error(names)
        date_names = [fields[field] for field in date_fields]
        times = _assemble_dates(columns, date_names, DATE_TEMPLATES[date_fields], preferred_format)
    else:
        date_names = [next((name for name in names if columns.infer_type(name) == "date"), names[0])]
        times = _parse_column(columns, date_names[0], options, preferred_format)
    if len(date_names) == len(names):
        return times
    if not times.is_dated:
        raise _build_split_date_error(names)
    timestamps, periods_per_day = times.unique_times.array.take(times.codes, allow_fill=True), None
    for name in (name for name in names if name not in date_names):
        periods_per_day = (reference and reference.periods_per_day) or count_daily_periods(columns, name)
        if periods_per_day:
            periods = columns.parse_numbers(name)
            # Periods count elapsed time from local midnight.
            if options.timezone and timestamps.tz is None:
                timestamps = timestamps.tz_localize(parse_timezone(options.timezone), nonexistent="shift_forward")
            offsets = pd.to_timedelta(
                (periods - (np.nanmin(periods) > 0)) * (86_400 // periods_per_day), unit="s"
            ).array
        else:
            offsets = _parse_time_offsets(columns, name, names)
        timestamps = timestamps + offsets.as_unit("us")
    codes, unique_times = pd.DatetimeIndex(timestamps).factorize()
    return RowTimes.from_codes(codes, unique_times, times.date_format, periods_per_day)


def _parse_column(columns: Columns, name: str, options: ReadOptions, preferred_format: str | None) -> RowTimes:
    cells, column_type = columns.cells[name], columns.infer_type(name)
    if column_type == "empty":
        raise InputError(f"The time column {quote_value(name)} of {columns.source_name} is empty.")
    if column_type == "number" and not options.date_format:
        codes, numbers = pd.factorize(cells.to_numpy() if cells.dtype == np.int64 else columns.parse_numbers(name))
        if not np.isfinite(numbers).all():
            raise InputError(f"The time column {quote_value(name)} of {columns.source_name} has an infinite value.")
        date_format, unique_times = _parse_numeric_times(numbers, name, options.timezone, preferred_format)
        return RowTimes.from_codes(codes.astype(np.int32), unique_times, date_format)
    codes, values = columns.factorize(name)
    if isinstance(values, pd.PeriodIndex):
        return RowTimes.from_codes(codes, values.to_timestamp())
    if values.dtype.kind == "m":
        return RowTimes.from_codes(codes, pd.Index(pd.TimedeltaIndex(values).total_seconds()))
    if values.dtype.kind == "M":
        return RowTimes.from_codes(codes, pd.DatetimeIndex(values))

    candidates = parse_date_texts(values.astype("str"), options.date_format, preferred_format)
    (date_format, dates), *alternatives = candidates.items()
    if (is_invalid := dates.isna() & (values != "")).any():
        code = is_invalid.argmax()
        raise InputError(
            f"{columns.format_location(name, (codes == code).argmax())} holds {quote_value(values[code])}, which "
            f"does not match {repr(options.date_format) if options.date_format else 'the format of the other dates'}. "
            f"Correct it, set {format_option('date_format')}, or select another column with "
            f"{format_option('timestamp_column')}."
        )
    if alternatives:
        example = str(values[(dates != alternatives[0][1]).argmax()])
        time_format = {0: "", 1: " %H:%M"}.get(example.count(":"), " %H:%M:%S")
        raise InputError(
            f"In {columns.source_name}, day and month are ambiguous in dates such as {quote_value(example)} (column "
            f"{quote_value(name)}). Set {format_option('date_format')} to "
            f"{' or '.join(repr(candidate + time_format) for candidate in candidates)}."
        )
    return RowTimes.from_codes(codes, dates, date_format)


def _parse_numeric_times(
    numbers: np.ndarray, name: str, timezone: str | None, preferred_format: str | None
) -> tuple[str | None, pd.Index]:
    """Return the format and the dates of `numbers`, or None and the numbers themselves if they are not dates."""
    key = normalize_name(name)
    if candidates := parse_packed_dates(numbers, bool(WEEK_NAME_PATTERN.search(key)), preferred_format):
        return next(iter(candidates.items()))
    if (dates := parse_epoch_dates(numbers)) is not None:
        return None, dates.tz_localize("UTC") if timezone else dates
    # Hours and minutes are repeating decimals of a day, unlike the steps of a counter.
    is_whole_minute = np.abs(numbers * 1440 - np.round(numbers * 1440)) < 0.1
    has_day_fractions = is_whole_minute.all() and (np.abs(numbers - numbers.round(3)) > 1e-6).any()
    is_serial = _SERIAL_DATE_NAME_PATTERN.search(key) or has_day_fractions
    if is_serial and (dates := parse_serial_dates(numbers)) is not None:
        return None, dates
    return None, pd.Index(numbers)


def _assemble_dates(columns: Columns, names: list[str], template: str, preferred_format: str | None) -> RowTimes:
    factorized = [columns.factorize(name) for name in names]
    codes, first_rows = combine_codes([field_codes for field_codes, _ in factorized])
    if not len(first_rows):
        raise _build_split_date_error(names)
    fields = [
        values.astype("str").str.strip().str.replace(r"^[QqWw]|\.0$", "", regex=True)[field_codes[first_rows]]
        for field_codes, values in factorized
    ]
    texts = pd.Index([template.format(*date) for date in zip(*fields, strict=True)], dtype="str")
    candidates = parse_date_texts(texts, "%Y%j" if template.endswith("3}") else None, preferred_format)
    date_format, dates = next(iter(candidates.items()))
    if dates.hasnans:
        raise InputError(
            f"In {columns.source_name}, the columns {format_list(names)} give {quote_value(texts[dates.isna()][0])}, "
            f"which is not a date. Correct that row, or select other columns with {format_option('timestamp_column')}."
        )
    return RowTimes.from_codes(codes, dates, date_format)


def _parse_time_offsets(columns: Columns, name: str, time_names: list[str]) -> pd.arrays.TimedeltaArray:
    """Return the time after midnight of a column of hours, minutes, seconds or times of day."""
    if columns.infer_type(name) == "number" and (unit := _TIME_UNITS.get(get_calendar_field(name))):
        amounts = columns.parse_numbers(name)
        if not (np.abs(amounts) > 86_400).any():
            return pd.to_timedelta(amounts, unit=unit).array
    if columns.infer_type(name) != "time_of_day":
        raise _build_split_date_error(time_names)
    codes, values = columns.factorize(name)
    # Meters end the day at 24:00, which date parsers reject.
    texts = values.astype("str").str.strip()
    extra_days = pd.to_timedelta(texts.str.startswith("24:").astype(int), unit="D")
    (times,) = parse_date_texts("1970-01-01 " + texts.str.replace("^24:", "00:", regex=True), None).values()
    return (times - pd.Timestamp(0) + extra_days).array.take(codes, allow_fill=True)


def _build_split_date_error(names: list[str]) -> InputError:
    return InputError(
        f"The columns {format_list(names)} do not form one time. With {format_option('timestamp_column')}, name one "
        f"column, or a date and a time of day or period number, or columns called {', '.join(CALENDAR_FIELDS)}."
    )
