"""Fiscal periods of 4, 4 and 5 weeks, in any order."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hf_ts.data.time_index.calendars import DayCalendar, from_wall_clock

FISCAL_FREQ = "4-4-5"

_QUARTER_DAYS = 91
_MIN_PERIODS = 7


@dataclass(frozen=True, kw_only=True)
class FiscalCalendar(DayCalendar):
    """A tick for each period. Only the 53rd weeks that occur in the data are represented.

    Attributes:
        first_day: The day of tick 0, counted from 1970-01-01.
        period_offsets: The days of ticks 0, 1 and 2 after `first_day`.
        leap_ticks: The ticks that follow a 53rd week.
    """

    first_day: int
    period_offsets: tuple[int, ...]
    leap_ticks: tuple[int, ...] = ()

    @property
    def freq(self) -> str:
        return FISCAL_FREQ

    @property
    def season_lengths(self) -> list[int]:
        return [12]

    @property
    def year_length(self) -> float:
        return 12.0

    def to_ticks(self, times: pd.Index) -> np.ndarray:
        days = self.to_days(times).astype(np.int64)
        days = days - 7 * np.searchsorted(self._get_days(np.array(self.leap_ticks, np.int64)), days, "right")
        quarters, offsets = np.divmod(days - self.first_day, _QUARTER_DAYS)
        return 3 * quarters + np.searchsorted(self.period_offsets, offsets, "right") - 1

    def to_times(self, ticks: np.ndarray) -> pd.Index:
        return from_wall_clock(self._get_days(ticks), self.time_of_day, self.timezone)

    def _get_days(self, ticks: np.ndarray) -> np.ndarray:
        quarters, periods = np.divmod(ticks, 3)
        leap_days = 7 * np.searchsorted(self.leap_ticks, ticks, "right")
        return self.first_day + _QUARTER_DAYS * quarters + np.array(self.period_offsets)[periods] + leap_days


def infer_fiscal_calendar(times: pd.Index, day_fields: dict[str, Any]) -> FiscalCalendar | None:
    """Return the calendar of which `times` are consecutive periods, with at most one 53rd week in five years."""
    days = np.unique(DayCalendar(**day_fields).to_days(times).astype(np.int64))
    if len(days) < _MIN_PERIODS:
        return None
    period_lengths = np.diff(days)
    cycle = np.array([period_lengths[period::3].min() for period in range(3)])
    extra_days = period_lengths - np.resize(cycle, len(period_lengths))
    leap_ticks = np.flatnonzero(extra_days) + 1
    if sorted(cycle) != [28, 28, 35] or not np.isin(extra_days, (0, 7)).all() or (np.diff(leap_ticks) < 60).any():
        return None
    return FiscalCalendar(
        **day_fields,
        first_day=int(days[0]),
        period_offsets=(0, int(cycle[0]), int(cycle[0] + cycle[1])),
        leap_ticks=tuple(leap_ticks.tolist()),
    )
