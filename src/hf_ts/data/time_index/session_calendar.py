"""Opening and trading hours: a calendar whose ticks are a fixed set of time slots in each week."""

import re
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd

from hf_ts.data.time_index.calendars import (
    DAY,
    DAY_NAMES,
    EPOCH_WEEKDAY,
    HOUR,
    MINUTE,
    WEEK,
    Calendar,
    format_alias,
    format_duration,
    from_wall_clock,
    to_wall_clock,
)
from hf_ts.data.time_index.timeline import Timeline

BUSINESS_HOUR_SLOTS = tuple(day * DAY + hour * HOUR for day in range(5) for hour in range(9, 17))

_MONDAY_OFFSET = EPOCH_WEEKDAY * DAY
# A slot counts as closed only if the data spans about this many of its occurrences.
_MIN_OCCURRENCES = 3
_MIN_CLOSED_FRACTION = 0.03
_MAX_DAILY_SESSIONS = 4
_DAY_PATTERN = "|".join(DAY_NAMES)
_SESSION_PATTERN = re.compile(
    rf"\s*({_DAY_PATTERN})(?:-({_DAY_PATTERN}))? ([01]?\d|2[0-3]):([0-5]\d)-([01]?\d|2[0-3]):([0-5]\d)\s*"
)


@dataclass(frozen=True, kw_only=True)
class SessionCalendar(Calendar):
    """A tick for each open slot. A time in a closed period maps to the preceding slot.

    Attributes:
        slots: Increasing wall-clock microseconds after Monday 00:00.
        interval: Microseconds between the slots of one session.
    """

    slots: tuple[int, ...]
    interval: int
    timezone: tzinfo | None = None

    @cached_property
    def freq(self) -> str:
        if self.slots == BUSINESS_HOUR_SLOTS:
            return format_alias(self.stride, "bh")
        ranges = []
        for sessions, group in groupby(range(7), self.get_sessions):
            names = [DAY_NAMES[weekday].title() for weekday in group]
            days = "-".join(dict.fromkeys([names[0], names[-1]]))
            ranges += [f"{days} {_format_slot(first)}-{_format_slot(last)}" for first, last in sessions]
        return f"{format_duration(self.interval)} {','.join(ranges)}"

    @property
    def season_lengths(self) -> list[int]:
        daily_counts = set(np.bincount(np.array(self.slots) // DAY).tolist()) - {0}
        return self._to_season_lengths(*sorted({len(self.slots), *(daily_counts if len(daily_counts) == 1 else ())}))

    @property
    def has_closed_periods(self) -> bool:
        return True

    def get_sessions(self, weekday: int) -> list[tuple[int, int]]:
        """Return the first and last slot of each session of `weekday`, in microseconds after midnight."""
        slots = np.array(self.slots)
        slots = slots[slots // DAY == weekday] % DAY
        sessions = np.split(slots, np.flatnonzero(np.diff(slots) != self.interval) + 1)
        return [(int(session[0]), int(session[-1])) for session in sessions if len(session)]

    def get_closed_mask(self, times: pd.Index) -> np.ndarray:
        return to_wall_clock(times) - to_wall_clock(self.to_times(self.to_ticks(times))) >= self.interval

    def to_ticks(self, times: pd.Index) -> np.ndarray:
        weeks, offsets = np.divmod(to_wall_clock(times) + _MONDAY_OFFSET, WEEK)
        return weeks * len(self.slots) + np.searchsorted(self.slots, offsets, "right") - 1

    def to_times(self, ticks: np.ndarray) -> pd.Index:
        weeks, slot_indices = np.divmod(ticks, len(self.slots))
        offsets = np.array(self.slots)[slot_indices] - _MONDAY_OFFSET
        return from_wall_clock(7 * weeks + offsets // DAY, offsets % DAY, self.timezone)


def infer_session_calendar(timeline: Timeline) -> SessionCalendar | None:
    """Return the calendar of the observed slots, if closed periods explain most of the absent rows."""
    wall_clock = to_wall_clock(timeline.unique_times)
    intervals = timeline.compute_intervals(wall_clock)
    if len(intervals.sizes) < 2 or (wall_clock % MINUTE).any():
        return None
    days, times_of_day = np.divmod(wall_clock + _MONDAY_OFFSET, DAY)
    day_count, daily_slots = days.max() - days.min() + 1, np.unique(times_of_day)
    if day_count > 7 * (_MIN_OCCURRENCES - 1) + 4:
        slots = np.unique(days % 7 * DAY + times_of_day)
    elif len(np.unique(days)) >= _MIN_OCCURRENCES:
        # There are too few weeks to estimate each weekday's hours, so only a weekend day can be closed.
        weekdays = np.union1d(np.arange(5), days % 7)
        slots = (weekdays[:, None] * DAY + daily_slots).ravel()
    else:
        return None
    slot_intervals, counts = np.unique(np.diff(slots), return_counts=True)
    if len(daily_slots) < 2 or 2 * len(daily_slots) > len(wall_clock):
        return None
    interval = int(slot_intervals[counts.argmax()])
    calendar = SessionCalendar(slots=tuple(slots.tolist()), interval=interval, timezone=timeline.unique_times.tz)
    absent_per_row = intervals.mean / interval - 1
    slot_distribution = timeline.compute_intervals(calendar.to_ticks(timeline.unique_times))
    is_explained = slot_distribution.get_fraction(1) >= 0.75 and slot_distribution.mean - 1 < absent_per_row / 2
    has_closed_slots = len(slots) * interval <= (1 - _MIN_CLOSED_FRACTION) * WEEK
    if is_explained and has_closed_slots and interval < DAY:
        return calendar if all(len(calendar.get_sessions(day)) <= _MAX_DAILY_SESSIONS for day in range(7)) else None
    return None


def parse_sessions(text: str, interval: int) -> tuple[int, ...] | None:
    """Return the slots of `text` such as `Mon-Fri 09:00-16:30,Sat 09:00-12:00`; None if it is invalid."""
    slots: set[int] = set()
    for session in text.upper().split(","):
        if not (match := _SESSION_PATTERN.fullmatch(session)) or interval % MINUTE:
            return None
        first_day, last_day = DAY_NAMES.index(match[1]), DAY_NAMES.index(match[2] or match[1])
        first_slot, last_slot = (int(match[group]) * HOUR + int(match[group + 1]) * MINUTE for group in (3, 5))
        if last_slot < first_slot:
            return None
        for day in range(first_day, first_day + (last_day - first_day) % 7 + 1):
            slots.update(range(day % 7 * DAY + first_slot, day % 7 * DAY + last_slot + 1, interval))
    return tuple(sorted(slots))


def _format_slot(time_of_day: int) -> str:
    return f"{time_of_day // HOUR:02}:{time_of_day % HOUR // MINUTE:02}"
