"""The calendar that a value of the `freq` option names."""

import re
from dataclasses import replace

import pandas as pd

from hf_ts.data.time_index.calendars import (
    ALL_DAYS_MASK,
    BUSINESS_DAYS_MASK,
    EPOCH_WEEKDAY,
    HOUR,
    MONTH_END,
    Calendar,
    ClockCalendar,
    DayCalendar,
    MonthCalendar,
    build_weekmask,
)
from hf_ts.data.time_index.fiscal_calendar import FISCAL_FREQ, infer_fiscal_calendar
from hf_ts.data.time_index.phases import estimate_day_fields
from hf_ts.data.time_index.session_calendar import BUSINESS_HOUR_SLOTS, SessionCalendar, parse_sessions
from hf_ts.data.time_index.timeline import Timeline
from hf_ts.errors import InputError, format_option

# Data whose median interval exceeds this has at most one row a day.
MIN_DAILY_INTERVAL = 20 * HOUR

_LEGACY_ALIASES = {"H": "h", "T": "min", "S": "s", "L": "ms", "d": "D", "w": "W", "b": "B", "BH": "bh"}
_LEGACY_ALIASES |= {"A": "Y", "AS": "YS"}
_MONTHS_PER_UNIT = {"M": 1, "Q": 3, "Y": 12}
_MAX_MULTIPLE = 100_000


def parse_frequency(freq: str, timeline: Timeline) -> Calendar:
    """Return the calendar of `freq`, with the time zone, time of day and day of the month of `timeline`.

    Args:
        freq: A pandas alias, an alias with opening hours (`30min Mon-Fri 09:00-16:30`), or `4-4-5`.
        timeline: The dated rows that the calendar is for.
    """
    times = timeline.unique_times
    if freq == FISCAL_FREQ:
        if fiscal_calendar := infer_fiscal_calendar(times, estimate_day_fields(timeline)):
            return fiscal_calendar
        raise InputError(f"{format_option('freq', freq)} requires at least 7 consecutive periods of 4, 4 and 5 weeks.")
    alias, _, sessions = freq.strip().partition(" ")
    match = re.fullmatch(r"(\d*)([A-Za-z]+)(-\w+)?", alias)
    count, unit, anchor = match.groups("") if match else ("", alias, "")
    unit = _LEGACY_ALIASES.get(unit, unit)
    try:
        offset = pd.tseries.frequencies.to_offset(count + (unit + "S" if unit in _MONTHS_PER_UNIT else unit) + anchor)
    except (ValueError, OverflowError) as error:
        raise _build_frequency_error(freq) from error
    if offset is None or not 1 <= offset.n <= _MAX_MULTIPLE:
        raise _build_frequency_error(freq)
    duration = offset.nanos // 1_000 if isinstance(offset, pd.offsets.Tick) else 0
    if sessions:
        if not duration or not (slots := parse_sessions(sessions, duration)):
            raise _build_frequency_error(freq)
        return SessionCalendar(slots=slots, interval=duration, timezone=times.tz)
    if duration:
        return ClockCalendar(stride=duration, timezone=times.tz)
    if isinstance(offset, pd.offsets.BusinessHour):
        return SessionCalendar(slots=BUSINESS_HOUR_SLOTS, interval=HOUR, stride=offset.n, timezone=times.tz)

    intervals = timeline.compute_intervals(times.asi8)
    is_daily = not len(intervals.sizes) or intervals.median > MIN_DAILY_INTERVAL
    fields = estimate_day_fields(timeline) if is_daily else {"timezone": times.tz}
    rule = offset.rule_code.partition("-")[0]
    if rule in ("D", "B", "C"):
        return DayCalendar(**fields, stride=offset.n, weekmask=ALL_DAYS_MASK if rule == "D" else BUSINESS_DAYS_MASK)
    if rule == "W":
        # As in pandas, a week is labeled with its last day.
        phase = (offset.weekday - EPOCH_WEEKDAY) % 7
        return DayCalendar(**fields, stride=7 * offset.n, phase=phase, tolerance=7 * offset.n - 1)
    if rule in ("SMS", "SME"):
        return MonthCalendar(**fields, stride=offset.n, month_days=(1, 15) if rule == "SMS" else (15, MONTH_END))
    if rule in ("WOM", "LWOM"):
        month_day = 7 * offset.week + 1 if rule == "WOM" else MONTH_END
        weekmask = build_weekmask([offset.weekday])
        return MonthCalendar(**fields, stride=offset.n, month_days=(month_day,), weekmask=weekmask)
    if not (month_rule := re.fullmatch(r"(B?)([MQY])([SE])", rule)):
        raise _build_frequency_error(freq)
    stride, is_end = offset.n * _MONTHS_PER_UNIT[month_rule[2]], month_rule[3] == "E"
    month = getattr(offset, "startingMonth", getattr(offset, "month", 1))
    calendar = MonthCalendar(
        **fields,
        stride=stride,
        phase=(month - 1) % stride,
        tolerance=stride - 1 if is_end else 0,
        month_days=(MONTH_END if is_end else 1,),
        weekmask=BUSINESS_DAYS_MASK if month_rule[1] else ALL_DAYS_MASK,
    )
    if unit in _MONTHS_PER_UNIT and times.is_month_end.all():
        return replace(calendar, month_days=(MONTH_END,), phase=stride - 1, tolerance=stride - 1)
    return calendar


def _build_frequency_error(freq: str) -> InputError:
    return InputError(
        f"{format_option('freq')} is {freq!r}, which is not a frequency such as 30s, 15min, h, bh, D, B, W, W-MON, MS, "
        "ME, WOM-3FRI, QS, YS or '30min Mon-Fri 09:00-16:30'."
    )
