"""Calendars: the two-way mapping between times and the integer steps of a regular grid.

A calendar counts ticks (microseconds, days or months), and one step is `stride` ticks. The `phase` of a series is the
tick within a step on which its rows fall, so one calendar serves weekly series of different weekdays.
"""

from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import pandas as pd

from hf_ts.errors import InputError, format_option

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
ALL_DAYS_MASK = "1111111"
BUSINESS_DAYS_MASK = "1111100"
MONTH_END = 31
DAY_NAMES = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
MONTH_NAMES = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
# Day 0, 1970-01-01, was a Thursday.
EPOCH_WEEKDAY = 3

_DAYS_PER_YEAR = 365.2425
_EPOCH = np.datetime64(0, "D")
_MAX_DAY = np.datetime64("9999-12-31").astype(np.int64)
# `np.busday_count` is asymmetric around its start date, so counting starts this many weeks before the epoch.
_WEEKS_BEFORE_EPOCH = 200_000


@dataclass(frozen=True, kw_only=True)
class Calendar:
    """The calendar of step numbers, and the base class of the dated calendars.

    Attributes:
        stride: Ticks per step.
        phase: The phase of the first series, which determines the anchor in `freq`.
        tolerance: The number of ticks by which a time may precede the step that it belongs to.
        decimals: One tick of a step number is `10 ** -decimals`.
        declared_season_lengths: The season lengths that the `freq` option gives to data without dates.
    """

    stride: int = 1
    phase: int = 0
    tolerance: int = 0
    decimals: int = 0
    declared_season_lengths: tuple[int, ...] = ()

    @property
    def freq(self) -> str | None:
        """The value of the `freq` option that selects this calendar; None for step numbers."""
        return None

    @property
    def is_dated(self) -> bool:
        return self.freq is not None

    @property
    def season_lengths(self) -> list[int]:
        """Candidate season lengths in steps, in increasing order."""
        return list(self.declared_season_lengths)

    @property
    def year_length(self) -> float | None:
        """Mean steps per year; None for step numbers and for steps shorter than a day."""
        return None

    @property
    def has_closed_periods(self) -> bool:
        """Whether the calendar skips weekdays or hours, so that public holidays are expected to have no rows."""
        return False

    def get_closed_mask(self, times: pd.Index) -> np.ndarray:
        """Return a mask of the `times` that lie in a closed period."""
        return np.zeros(len(times), bool)

    def to_ticks(self, times: pd.Index) -> np.ndarray:
        """Return the int64 tick of each time."""
        return np.round(times.to_numpy() * 10**self.decimals).astype(np.int64)

    def to_times(self, ticks: np.ndarray) -> pd.Index:
        """Return the time of each tick in a one-dimensional array."""
        return pd.Index(ticks / 10**self.decimals if self.decimals else ticks)

    def to_steps(self, ticks: np.ndarray, phases: np.ndarray | int) -> np.ndarray:
        """Return the step that contains each tick, for series with the given `phases`."""
        return (ticks - (phases - self.tolerance)) // self.stride

    def _to_season_lengths(self, *tick_counts: int) -> list[int]:
        return [count // self.stride for count in tick_counts if count % self.stride == 0 and count > self.stride]


@dataclass(frozen=True, kw_only=True)
class ClockCalendar(Calendar):
    """Steps shorter than a day. Ticks are microseconds of elapsed time, or of wall-clock time if `uses_wall_clock`."""

    timezone: tzinfo | None = None
    uses_wall_clock: bool = False

    @property
    def freq(self) -> str:
        return format_duration(self.stride)

    @property
    def season_lengths(self) -> list[int]:
        if self.stride < MINUTE:
            return self._to_season_lengths(MINUTE, HOUR)
        return self._to_season_lengths(HOUR, DAY) if self.stride < 5 * MINUTE else self._to_season_lengths(DAY, WEEK)

    def to_ticks(self, times: pd.Index) -> np.ndarray:
        return to_wall_clock(times) if self.uses_wall_clock else times.asi8

    def to_times(self, ticks: np.ndarray) -> pd.Index:
        if self.timezone is None or self.uses_wall_clock:
            return from_wall_clock(ticks // DAY, ticks % DAY, self.timezone)
        return from_wall_clock(ticks // DAY, ticks % DAY, None).tz_localize("UTC").tz_convert(self.timezone)


@dataclass(frozen=True, kw_only=True)
class DayCalendar(Calendar):
    """Steps of days or weeks, at one time of day.

    Attributes:
        time_of_day: Microseconds after local midnight.
        time_of_day_tolerance: The microseconds by which a time may precede `time_of_day` and belong to that day.
        weekmask: The weekdays that are ticks, Monday first, as in `np.busday_offset`.
    """

    timezone: tzinfo | None = None
    time_of_day: int = 0
    time_of_day_tolerance: int = 0
    weekmask: str = ALL_DAYS_MASK

    @property
    def freq(self) -> str:
        if self.has_closed_periods:
            return format_alias(self.stride, "B" if self.weekmask == BUSINESS_DAYS_MASK else "C")
        if self.stride % 7:
            return format_alias(self.stride, "D")
        return format_alias(self.stride // 7, f"W-{DAY_NAMES[(self.phase + EPOCH_WEEKDAY) % 7]}")

    @property
    def season_lengths(self) -> list[int]:
        return self._to_season_lengths(self.weekmask.count("1") if self.stride % 7 else 52 * 7)

    @property
    def year_length(self) -> float:
        return _DAYS_PER_YEAR * self.weekmask.count("1") / 7 / self.stride

    @property
    def has_closed_periods(self) -> bool:
        return self.weekmask != ALL_DAYS_MASK

    def get_closed_mask(self, times: pd.Index) -> np.ndarray:
        return ~np.is_busday(self.to_days(times), self.weekmask)

    def to_days(self, times: pd.Index) -> np.ndarray:
        """Return the `datetime64[D]` day that each time belongs to."""
        return ((to_wall_clock(times) - self.time_of_day + self.time_of_day_tolerance) // DAY).astype("datetime64[D]")

    def to_ticks(self, times: pd.Index) -> np.ndarray:
        if not self.has_closed_periods:
            return self.to_days(times).astype(np.int64)
        # A closed day maps to the preceding open day.
        days = np.busday_offset(self.to_days(times), 0, "backward", self.weekmask)
        origin = _EPOCH - np.timedelta64(_WEEKS_BEFORE_EPOCH, "W")
        return np.busday_count(origin, days, self.weekmask) - self.weekmask.count("1") * _WEEKS_BEFORE_EPOCH

    def to_times(self, ticks: np.ndarray) -> pd.Index:
        if self.has_closed_periods:
            ticks = np.busday_offset(_EPOCH, ticks, "forward", self.weekmask).astype(np.int64)
        return from_wall_clock(ticks, self.time_of_day, self.timezone)


@dataclass(frozen=True, kw_only=True)
class MonthCalendar(DayCalendar):
    """Steps of months, quarters or years on one day of the month, or of half months on two.

    Attributes:
        month_days: The days of the month. A day past the end of a month means its last day.
        weekmask: A day outside it rolls forward, or backward from `MONTH_END`, to the nearest day inside it. With a
            single weekday this gives week-of-month calendars: the third Friday is day 15 rolled forward.
    """

    month_days: tuple[int, ...] = (1,)

    @property
    def freq(self) -> str:
        edge = "E" if self.month_days[-1] == MONTH_END else "S"
        if len(self.month_days) > 1:
            return format_alias(self.stride, f"SM{edge}")
        if self.weekmask.count("1") == 1:
            prefix = "LWOM-" if edge == "E" else f"WOM-{self.month_days[0] // 7 + 1}"
            return format_alias(self.stride, prefix + DAY_NAMES[self.weekmask.index("1")])
        prefix = "B" if self.has_closed_periods else ""
        if self.stride % 12 == 0:
            return format_alias(self.stride // 12, f"{prefix}Y{edge}-{MONTH_NAMES[self.phase % 12]}")
        if self.stride % 3 == 0:
            month = self.phase % 3 + (9 if edge == "E" else 0)
            return format_alias(self.stride // 3, f"{prefix}Q{edge}-{MONTH_NAMES[month]}")
        return format_alias(self.stride, f"{prefix}M{edge}")

    @property
    def season_lengths(self) -> list[int]:
        return self._to_season_lengths(12 * len(self.month_days))

    @property
    def year_length(self) -> float:
        return 12 * len(self.month_days) / self.stride

    def get_closed_mask(self, times: pd.Index) -> np.ndarray:
        return np.zeros(len(times), bool)

    def to_ticks(self, times: pd.Index) -> np.ndarray:
        days = self.to_days(times)
        months = days.astype("datetime64[M]")
        if len(self.month_days) == 1:
            return months.astype(np.int64)
        first_day, second_day = self.month_days
        day_of_month = (days - months).astype(np.int64) + 1
        is_second_half = day_of_month > first_day if second_day == MONTH_END else day_of_month >= second_day
        return 2 * months.astype(np.int64) + is_second_half

    def to_times(self, ticks: np.ndarray) -> pd.Index:
        months, day_indices = np.divmod(ticks, len(self.month_days))
        starts, ends = ((months + offset).astype("datetime64[M]").astype("datetime64[D]") for offset in (0, 1))
        month_days = np.array(self.month_days, "timedelta64[D]")[day_indices]
        days = np.minimum(starts + month_days, ends) - np.timedelta64(1, "D")
        if self.has_closed_periods:
            is_month_end = self.month_days == (MONTH_END,)
            days = np.busday_offset(days, 0, "backward" if is_month_end else "forward", self.weekmask)
        return from_wall_clock(days.astype(np.int64), self.time_of_day, self.timezone)


@dataclass(frozen=True, eq=False)
class TimeIndex:
    """The times of a set of regular series.

    Attributes:
        calendar: The calendar of all series.
        starts: `(num_series,)` calendar step of the first row of each series.
        phases: `(num_series,)` phase of each series.
    """

    calendar: Calendar
    starts: np.ndarray
    phases: np.ndarray

    def select_series(self, series_indices: np.ndarray) -> TimeIndex:
        """Return the index of the given series, in that order."""
        return TimeIndex(self.calendar, self.starts[series_indices], self.phases[series_indices])

    def get_times(self, series_indices: np.ndarray, positions: np.ndarray) -> pd.Index:
        """Return the flattened times of the broadcast arguments. A position may lie outside its series."""
        ticks = (self.starts[series_indices] + positions) * self.calendar.stride + self.phases[series_indices]
        codes, unique_ticks = pd.factorize(np.ravel(ticks).astype(np.int64, copy=False))
        return self.calendar.to_times(unique_ticks).take(codes)


def to_wall_clock(times: pd.Index) -> np.ndarray:
    """Return microseconds since 1970-01-01 in local wall-clock time."""
    return (times if times.tz is None else times.tz_localize(None)).asi8


def from_wall_clock(days: np.ndarray, time_of_day: np.ndarray | int, timezone: tzinfo | None) -> pd.DatetimeIndex:
    """Return the timestamps of `days` since 1970-01-01 plus `time_of_day` microseconds, local to `timezone`."""
    if days.max(initial=0) > _MAX_DAY:
        raise InputError(f"The dates exceed the year 9999. Reduce {format_option('prediction_length')}.")
    times = pd.DatetimeIndex((days * DAY + time_of_day).view("datetime64[us]"))
    if timezone is None:
        return times
    return times.tz_localize(timezone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")


def format_alias(count: int, unit: str) -> str:
    """Return the pandas alias of `count` times `unit`."""
    return unit if count == 1 else f"{count}{unit}"


def format_duration(microseconds: int) -> str:
    """Return the pandas alias of a fixed duration, in the largest unit that divides it."""
    units = {"h": HOUR, "min": MINUTE, "s": SECOND, "ms": 1_000, "us": 1}
    return next(format_alias(microseconds // size, unit) for unit, size in units.items() if microseconds % size == 0)


def build_weekmask(weekdays: np.ndarray | list[int]) -> str:
    """Return the weekmask that contains `weekdays`, where Monday is 0."""
    return "".join(str(int(count > 0)) for count in np.bincount(weekdays, minlength=7))
