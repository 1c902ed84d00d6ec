"""Phase estimation for times that lie on, or close to, a grid with a known stride."""

from dataclasses import replace
from typing import Any

import numpy as np

from hf_ts.data.time_index.calendars import DAY, HOUR, MINUTE, Calendar, ClockCalendar, to_wall_clock
from hf_ts.data.time_index.timeline import Timeline

# Rows are aligned to a grid if `_MIN_ALIGNED_FRACTION` of them lie within `MAX_JITTER` steps of it.
MAX_JITTER = 0.2
_MIN_ALIGNED_FRACTION = 0.95


def assign_phases(timeline: Timeline, calendar: Calendar) -> tuple[Calendar, np.ndarray]:
    """Return `calendar` with its phase and tolerance set, and the `(num_series,)` phase of each series."""
    ticks, stride = calendar.to_ticks(timeline.unique_times), calendar.stride
    intervals = timeline.compute_intervals(ticks)
    phases = None
    if intervals.gcd % stride == 0:
        phases = ticks[timeline.codes[timeline.offsets[:-1]]] % stride
    elif intervals.median > stride / 2:
        phases = estimate_phases(timeline, ticks, stride)
    if phases is not None:
        return replace(calendar, phase=int(phases[0]), tolerance=stride // 2), phases
    # The rows are finer than the requested step and are aggregated into periods that start at local midnight.
    if isinstance(calendar, ClockCalendar) and calendar.timezone is not None:
        calendar = replace(calendar, phase=int(ticks[-1] - to_wall_clock(timeline.unique_times)[-1]) % stride)
    return calendar, np.full(len(timeline.offsets) - 1, calendar.phase)


def estimate_phases(timeline: Timeline, ticks: np.ndarray, stride: int) -> np.ndarray | None:
    """Return phases that align the rows, shared between series where possible; None if there are none."""
    lengths, row_ticks = np.diff(timeline.offsets), ticks[timeline.codes]

    def is_aligned(row_phases: np.ndarray | int) -> bool:
        distances = _compute_circular_distance(row_ticks - row_phases, stride)
        return bool(np.mean(distances <= MAX_JITTER * stride) >= _MIN_ALIGNED_FRACTION)

    shared_phase = _estimate_shared_phase(ticks, stride)
    if len(lengths) == 1 and is_aligned(shared_phase):
        return np.full(1, shared_phase)
    phasors = np.add.reduceat(_to_phasors(ticks, stride)[timeline.codes], timeline.offsets[:-1])
    phases = _round_phases(phasors, stride)
    phases[_compute_circular_distance(phases - shared_phase, stride) <= MAX_JITTER * stride] = shared_phase
    return phases if is_aligned(np.repeat(phases, lengths)) else None


def estimate_day_fields(timeline: Timeline) -> dict[str, Any]:
    """Return the time zone and time-of-day fields of a `DayCalendar`, for data with at most one row a day."""
    wall_clock = to_wall_clock(timeline.unique_times)
    fields: dict[str, Any] = {"timezone": timeline.unique_times.tz}
    times_of_day = np.unique(wall_clock % DAY)
    # Two values are one time of day on either side of a daylight saving transition; the future continues the later.
    time_of_day = int(wall_clock[-1] % DAY) if len(times_of_day) <= 2 else _estimate_shared_phase(wall_clock, DAY)
    if (_compute_circular_distance(times_of_day - time_of_day, DAY) <= HOUR).all():
        fields |= {"time_of_day": time_of_day, "time_of_day_tolerance": 2 * HOUR}
    return fields


def _estimate_shared_phase(ticks: np.ndarray, stride: int) -> int:
    phases, counts = np.unique(ticks % stride, return_counts=True)
    if 2 * counts.max() > len(ticks):
        return int(phases[counts.argmax()])
    return int(_round_phases(_to_phasors(ticks, stride).sum(keepdims=True), stride)[0])


def _to_phasors(ticks: np.ndarray, stride: int) -> np.ndarray:
    return np.exp(2j * np.pi * (ticks % stride) / stride)


def _round_phases(phasors: np.ndarray, stride: int) -> np.ndarray:
    """Return the circular mean phase, rounded so that a logger's latency of a few seconds gives phase 0."""
    mean_phases = np.angle(phasors) / (2 * np.pi) * stride
    resolution = max(1, stride // 12 if stride < DAY else 5 * MINUTE)
    rounded = (np.round(mean_phases / resolution) * resolution).astype(np.int64) % stride
    return np.where(np.abs(mean_phases) <= min(MAX_JITTER / 2 * stride, 5 * MINUTE), 0, rounded)


def _compute_circular_distance(ticks: np.ndarray, stride: int) -> np.ndarray:
    return np.abs((ticks + stride // 2) % stride - stride // 2)
