"""The public holidays of a country or subdivision, as labels of the steps of a series."""

import re
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy import holidays

from hf_ts.data.schema.data_schema import DataSchema
from hf_ts.data.series import SeriesSet
from hf_ts.data.time_index.calendars import EPOCH_WEEKDAY, Calendar
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import quote_value

NO_HOLIDAY = "none"
_RADIUS_DAYS = 3  # Days on each side of a holiday that have a label of their own.
_MIN_YEAR_LENGTH = 52
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()


class HolidayLabels(NamedTuple):
    """The labels of some steps, such as `Christmas Day`, `Christmas Day -1 (weekend)` or `Christmas Day 08h`.

    Attributes:
        indices: `(steps,)` indices into `names`.
        names: The labels, starting with `NO_HOLIDAY`.
        group_indices: `(labels,)`, equal for labels that differ only in their holiday.
        holiday_indices: `(labels,)` index of the holiday on which a label falls, or -1.
    """

    indices: np.ndarray
    names: list[str]
    group_indices: np.ndarray
    holiday_indices: np.ndarray


def parse_holiday_code(code: str) -> str:
    """Return `code` as `COUNTRY` or `COUNTRY-SUBDIVISION`, in the spelling of the `holidays` package."""
    country, _, subdivision = str(code).strip().replace("_", "-").partition("-")
    subdivisions = holidays.list_supported_countries().get(country.upper())
    if subdivisions is None:
        raise InputError(
            f"{format_option('holidays')} is {quote_value(code)}, but it must be the ISO 3166 code of a country or "
            "a subdivision, such as DE or US-CA."
        )
    matches = [name for name in subdivisions if name.casefold() == subdivision.casefold()]
    if subdivision and not matches:
        raise InputError(
            f"{format_option('holidays')} is {quote_value(code)}, but the subdivisions of {country.upper()} are: "
            f"{', '.join(subdivisions) or 'none'}."
        )
    return "-".join([country.upper(), *matches[:1]])


def resolve_holiday_code(code: str | None, schema: DataSchema | None, calendar: Calendar) -> str | None:
    """Return the option `code`, which must suit `calendar`, or else the code in a model's `schema` if that does."""
    is_supported = calendar.is_dated and (calendar.year_length or np.inf) >= _MIN_YEAR_LENGTH
    if code is None:
        return schema.get("holidays") if schema and is_supported else None
    code = parse_holiday_code(code)
    if not calendar.is_dated:
        raise InputError(f"The holidays of {code} require dates, but the table has none.")
    if not is_supported:
        raise InputError(
            f"The holidays of {code} require steps of at most a week, but the frequency is {calendar.freq}, whose "
            f"yearly season includes them. Forecast without {format_option('holidays')}."
        )
    return code


def count_week_steps(series: SeriesSet) -> int:
    """Return the number of steps in a week of the dated `series`."""
    assert series.time_index is not None
    calendar, time = series.time_index.calendar, series.time_index.get_times(np.zeros(1, int), np.zeros(1, int))
    tick_count = calendar.to_ticks(time + pd.Timedelta(weeks=1)) - calendar.to_ticks(time)
    return max(1, round(tick_count.item() / calendar.stride))


def label_holidays(code: str, series: SeriesSet, series_indices: np.ndarray, positions: np.ndarray) -> HolidayLabels:
    """Label each step with its holiday or its distance from the nearest one, and a step within a day with its hour."""
    times = series.get_wall_clock_days(series_indices, positions)
    assert times is not None and series.time_index is not None
    is_intraday = series.time_index.calendar.year_length is None
    hour_indices, hours = pd.factorize(np.floor(24 * times + 1e-6).astype(np.int64))
    day_indices, days = pd.factorize(hours // 24)
    day_labels = _label_days(code, days, not is_intraday and count_week_steps(series) == 1)
    labels = {("", ""): 0}  # The holiday and the qualifier of each label.
    hour_labels = []
    for day_index, hour in zip(day_indices.tolist(), (hours % 24).tolist(), strict=True):
        name, qualifier = day_labels[day_index]
        hour_labels.append(
            labels.setdefault((name, qualifier + f" {hour:02}h" * (is_intraday and bool(name))), len(labels))
        )
    names = [name + qualifier or NO_HOLIDAY for name, qualifier in labels]
    groups = pd.factorize(pd.Index([qualifier if name else NO_HOLIDAY for name, qualifier in labels]))[0]
    own_names = [name if name and not qualifier.startswith((" +", " -")) else None for name, qualifier in labels]
    return HolidayLabels(np.array(hour_labels)[hour_indices], names, groups, pd.factorize(pd.Index(own_names))[0])


def _label_days(code: str, days: np.ndarray, is_weekly: bool) -> list[tuple[str, str]]:
    """Return the nearest holiday of each day since 1970, or of the week that it stands for, and a qualifier."""
    bounds = np.array([days.min() - 31, days.max() + 31], "datetime64[D]").astype("datetime64[Y]")
    first_year, last_year = (bounds.astype(np.int64) + 1970).clip(2, 9998).tolist()
    calendars = [_load_year(code, year) for year in range(first_year, last_year + 1)]
    names = {day.toordinal() - _EPOCH_ORDINAL: name for entries, _ in calendars for day, name in entries}
    weekend, length, radius = calendars[-1][1], *((7, 1) if is_weekly else (1, _RADIUS_DAYS))
    offsets, labels = sorted(range(radius, -radius - 1, -1), key=abs), []
    for day in days.tolist():
        weekday = (day + EPOCH_WEEKDAY) % 7
        # By convention a Monday labels the start of a week, and any other weekday its end.
        period = range(day, day + length) if weekday == 0 else range(day - length + 1, day + 1)
        matches = ((names.get(each - offset * length), offset) for offset in offsets for each in period)
        name, offset = next((match for match in matches if match[0]), ("", 0))
        # The effect on a day that is already free differs from that on a working day.
        qualifier = f" {offset:+d}" * bool(offset) + " (weekend)" * (not is_weekly and weekday in weekend)
        labels.append((name, qualifier) if name else ("", ""))
    return labels


@lru_cache(maxsize=1024)
def _load_year(code: str, year: int) -> tuple[list[tuple[date, str]], frozenset[int]]:
    """Return the date and English name of each holiday of `year`, and the weekdays of the weekend."""
    country, _, subdivision = code.partition("-")
    calendar = holidays.country_holidays(country, subdivision or None, years=year, language="en_US")
    # A qualifier such as "(observed)" is removed, so that the day shares the effect of the holiday itself.
    entries = [(day, re.sub(r" \(.*", "", name.split("; ")[0])) for day, name in calendar.items() if day.year == year]
    return entries, frozenset(calendar.weekend)
