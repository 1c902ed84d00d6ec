"""Frequency inference: the calendar that a table's times lie on."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hf_ts.data.time_index.calendars import (
    ALL_DAYS_MASK,
    BUSINESS_DAYS_MASK,
    EPOCH_WEEKDAY,
    HOUR,
    MINUTE,
    MONTH_END,
    SECOND,
    Calendar,
    ClockCalendar,
    DayCalendar,
    MonthCalendar,
    build_weekmask,
    to_wall_clock,
)
from hf_ts.data.time_index.fiscal_calendar import FISCAL_FREQ, infer_fiscal_calendar
from hf_ts.data.time_index.frequency_parsing import MIN_DAILY_INTERVAL, parse_frequency
from hf_ts.data.time_index.phases import MAX_JITTER, assign_phases, estimate_day_fields, estimate_phases
from hf_ts.data.time_index.session_calendar import SessionCalendar, infer_session_calendar
from hf_ts.data.time_index.timeline import IntervalDistribution, Timeline
from hf_ts.errors import InputError, format_option

_STANDARD_STRIDES = np.array(
    [count * unit for unit in (1_000, 10_000, 100_000) for count in (1, 2, 5)]
    + [count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 3, 5, 10, 15, 20, 30)]
    + [count * HOUR for count in (1, 2, 3, 4, 6, 8, 12)]
)
_MIN_TIMES_FOR_INFERENCE = 8
_MAX_STEP_NUMBER = 1e12


def select_calendar(
    timeline: Timeline, freq: str | None, training_freq: str | None = None, infer_sessions: bool = True
) -> tuple[Calendar, np.ndarray]:
    """Return the calendar of `timeline` and the `(num_series,)` phase of each series.

    Args:
        timeline: The sorted rows.
        freq: The `freq` option, which overrides inference.
        training_freq: The frequency of a model's training table. It applies if the times lie on it and are too few
            for inference, and it determines whether nights and weekends are closed periods or gaps.
        infer_sessions: Whether absent rows may be explained by opening hours.
    """
    if not isinstance(timeline.unique_times, pd.DatetimeIndex):
        return assign_phases(timeline, _infer_step_calendar(timeline, freq))
    if freq:
        return assign_phases(timeline, parse_frequency(freq, timeline))
    if training_freq and training_freq != FISCAL_FREQ:
        calendar = parse_frequency(training_freq, timeline)
        is_short = len(timeline.unique_times) < _MIN_TIMES_FOR_INFERENCE
        if (is_short or isinstance(calendar, SessionCalendar)) and _is_on_calendar(timeline, calendar):
            return assign_phases(timeline, calendar)
        infer_sessions &= not isinstance(calendar, ClockCalendar)
    return assign_phases(timeline, _infer_dated_calendar(timeline, infer_sessions))


def _is_on_calendar(timeline: Timeline, calendar: Calendar) -> bool:
    ticks = calendar.to_ticks(timeline.unique_times)
    intervals = timeline.compute_intervals(ticks)
    has_stride = not len(intervals.sizes) or intervals.sizes[0] == intervals.gcd == calendar.stride
    return has_stride and calendar.to_times(ticks).equals(timeline.unique_times)


def _infer_step_calendar(timeline: Timeline, freq: str | None) -> Calendar:
    numbers = timeline.unique_times.to_numpy()
    if np.abs(numbers).max() > _MAX_STEP_NUMBER:
        raise InputError(
            f"The time {numbers.max():g} is neither a date nor a step number. Pass {format_option('date_format')}."
        )
    decimals = next((n for n in range(6) if np.allclose(np.round(numbers, n), numbers, rtol=0, atol=1e-9)), 6)
    calendar = Calendar(decimals=decimals)
    if freq:
        dated_calendar = parse_frequency(freq, Timeline.from_start_times(pd.DatetimeIndex(["2000-01-03"])))
        calendar = replace(calendar, declared_season_lengths=tuple(dated_calendar.season_lengths))
    intervals = timeline.compute_intervals(calendar.to_ticks(timeline.unique_times))
    if not len(intervals.sizes):
        return calendar
    return _fit_stride(timeline, calendar, [intervals.mode, intervals.median]) or replace(
        calendar, stride=intervals.gcd
    )


def _infer_dated_calendar(timeline: Timeline, infer_sessions: bool) -> Calendar:
    intervals = timeline.compute_intervals(timeline.unique_times.asi8)
    if not len(intervals.sizes):
        raise InputError(
            f"No series has two different times, so the frequency is unknown. Pass {format_option('freq')}."
        )
    if intervals.median > MIN_DAILY_INTERVAL and intervals.fractions[intervals.sizes <= 12 * HOUR].sum() < 0.05:
        return _infer_day_calendar(timeline)
    session_calendar = infer_session_calendar(timeline) if infer_sessions else None
    if calendar := session_calendar or _infer_clock_calendar(timeline, intervals):
        return calendar
    raise InputError(
        f"The times are not evenly spaced (the median interval is {pd.Timedelta(intervals.median, 'us')}). Set the "
        f"step with {format_option('freq')} (such as min, h or D), and merge the rows within a step with "
        f"{format_option('aggregate', 'sum')} or {format_option('aggregate', 'mean')}."
    )


def _infer_clock_calendar(timeline: Timeline, intervals: IntervalDistribution) -> Calendar | None:
    calendar = ClockCalendar(timezone=timeline.unique_times.tz)
    if calendar.timezone is not None and intervals.median > HOUR and intervals.gcd != intervals.mode:
        wall_clock_intervals = timeline.compute_intervals(to_wall_clock(timeline.unique_times))
        if wall_clock_intervals.gcd == wall_clock_intervals.mode:
            return replace(calendar, stride=wall_clock_intervals.gcd, uses_wall_clock=True)
    nearest_stride = int(_STANDARD_STRIDES[np.abs(np.log(_STANDARD_STRIDES / intervals.median)).argmin()])
    return _fit_stride(timeline, calendar, [nearest_stride, intervals.mode])


def _fit_stride(timeline: Timeline, calendar: Calendar, candidates: list[int]) -> Calendar | None:
    """Set the stride to the GCD of the intervals, or to the first candidate that aligns the rows despite jitter."""
    ticks = calendar.to_ticks(timeline.unique_times)
    intervals = timeline.compute_intervals(ticks)
    if intervals.gcd == intervals.mode > 0:
        return replace(calendar, stride=intervals.gcd)
    for stride in candidates:
        is_frequent = intervals.fractions[np.abs(intervals.sizes - stride) <= 2 * MAX_JITTER * stride].sum() >= 0.4
        if stride > intervals.gcd and is_frequent and estimate_phases(timeline, ticks, stride) is not None:
            return replace(calendar, stride=stride)
    return replace(calendar, stride=intervals.gcd) if intervals.get_fraction(intervals.gcd) >= 0.05 else None


def _infer_day_calendar(timeline: Timeline) -> Calendar:
    day_fields = estimate_day_fields(timeline)
    daily_calendar = DayCalendar(**day_fields)
    days = daily_calendar.to_days(timeline.unique_times).astype(np.int64)
    intervals = timeline.compute_intervals(days)
    if intervals.median >= 13 and (month_calendar := _infer_month_calendar(timeline, day_fields, intervals)):
        return month_calendar
    calendar = _fit_stride(timeline, daily_calendar, [intervals.mode, 7])
    calendar = calendar or replace(daily_calendar, stride=intervals.gcd)
    if calendar.stride > 1:
        return calendar
    weekmask = build_weekmask((days + EPOCH_WEEKDAY) % 7)
    # With about two weeks of data or less, only a weekend counts as closed.
    if len(days) < 15:
        if not weekmask.endswith("00"):
            return calendar
        weekmask = BUSINESS_DAYS_MASK
    open_day_calendar = replace(daily_calendar, weekmask=weekmask)
    consecutive_fraction = timeline.compute_intervals(open_day_calendar.to_ticks(timeline.unique_times)).get_fraction(1)
    is_supported = consecutive_fraction >= 0.75 or len(days) >= 60
    return open_day_calendar if is_supported and consecutive_fraction > intervals.get_fraction(1) else calendar


def _infer_month_calendar(
    timeline: Timeline, day_fields: dict[str, Any], day_intervals: IntervalDistribution
) -> Calendar | None:
    times = timeline.unique_times
    days = DayCalendar(**day_fields).to_days(times)
    month_days = (days - days.astype("datetime64[M]")).astype(np.int64) + 1
    is_monthly, has_fixed_interval = day_intervals.median >= 26, day_intervals.gcd == day_intervals.mode
    anchors: list[tuple[tuple[int, ...], str]]
    if is_monthly:
        anchors = [((int(day),), ALL_DAYS_MASK) for day in (MONTH_END, np.bincount(month_days).argmax())]
        anchors += [((int(month_days.max()),), ALL_DAYS_MASK)]
        anchors += [((MONTH_END,), BUSINESS_DAYS_MASK), ((1,), BUSINESS_DAYS_MASK)]
    else:
        anchors = [(pair, ALL_DAYS_MASK) for pair in ((1, 15), (1, 16), (15, MONTH_END))]
    weekmask = build_weekmask((days.astype(np.int64) + EPOCH_WEEKDAY) % 7)
    if is_monthly and weekmask.count("1") == 1 and not has_fixed_interval:
        anchors += [((day,), weekmask) for day in (1, 8, 15, MONTH_END, 22)]
    calendars = [MonthCalendar(**day_fields, month_days=anchor, weekmask=mask) for anchor, mask in anchors]
    match_fractions = [np.mean(each.to_days(each.to_times(each.to_ticks(times))) == days) for each in calendars]
    best_calendar = calendars[int(np.argmax(match_fractions))]
    intervals = timeline.compute_intervals(best_calendar.to_ticks(times))
    if max(match_fractions) < 1:
        if fiscal_calendar := infer_fiscal_calendar(times, day_fields):
            return fiscal_calendar
        # A varying day of the month is still monthly, unless the interval is fixed, such as 28 days.
        has_one_row_per_step = intervals.get_fraction(intervals.gcd) >= 0.8 and intervals.get_fraction(0) <= 0.02
        if not is_monthly or has_fixed_interval or not has_one_row_per_step:
            return None
    return replace(best_calendar, stride=intervals.gcd)
