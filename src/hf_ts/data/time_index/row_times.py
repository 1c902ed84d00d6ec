"""The time of each row of a table, stored as a code into the sorted distinct times."""

import zoneinfo
from dataclasses import dataclass, replace
from datetime import tzinfo

import numpy as np
import pandas as pd

from hf_ts.errors import InputError, format_option


@dataclass(frozen=True)
class RowTimes:
    """Row `i` is at `unique_times[codes[i]]`, or has no time if its code is -1.

    Attributes:
        codes: `(rows,)` integers.
        unique_times: Increasing timestamps with microsecond resolution, or step numbers.
        date_format: The inferred date format or week numbering.
        periods_per_day: The number of periods in a day, if a column numbers them.
    """

    codes: np.ndarray
    unique_times: pd.Index
    date_format: str | None = None
    periods_per_day: int | None = None

    @classmethod
    def from_codes(
        cls, codes: np.ndarray, values: pd.Index, date_format: str | None = None, periods_per_day: int | None = None
    ) -> RowTimes:
        """Build the record from codes into `values`, which may be unsorted, repeated or unused."""
        if isinstance(values, pd.DatetimeIndex):
            values = values.as_unit("us")
        is_used = np.zeros(len(values) + 1, bool)
        is_used[codes] = True
        if not (is_used[:-1].all() and values.is_monotonic_increasing and values.is_unique):
            ranks, values = values.where(is_used[:-1]).factorize(sort=True)
            codes = np.append(ranks, -1).astype(np.int32)[codes]
        return cls(codes, values, date_format, periods_per_day)

    @property
    def is_dated(self) -> bool:
        return isinstance(self.unique_times, pd.DatetimeIndex)

    def select_rows(self, rows: np.ndarray) -> RowTimes:
        """Return the times of the given rows."""
        return self.from_codes(self.codes[rows], self.unique_times, self.date_format, self.periods_per_day)


def parse_timezone(name: str) -> tzinfo:
    """Return the IANA time zone that the `timezone` option names."""
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(
            f"{format_option('timezone')} is {name!r}, which is not a time zone such as 'Europe/Berlin' or 'UTC'."
        ) from error


def localize_times(times: RowTimes, timezone: str | tzinfo | None, series_indices: np.ndarray) -> RowTimes:
    """Convert aware times to `timezone`, or interpret naive times as its wall clock.

    `series_indices` gives the series of each row, to resolve the hour that repeats when daylight saving time ends.
    """
    if timezone is None or not times.is_dated:
        return times
    timezone = parse_timezone(timezone) if isinstance(timezone, str) else timezone
    unique_times = times.unique_times
    if unique_times.tz is not None:
        return replace(times, unique_times=unique_times.tz_convert(timezone))
    daylight_times, standard_times = (
        unique_times.tz_localize(timezone, ambiguous=np.full(len(unique_times), is_dst), nonexistent="shift_forward")
        for is_dst in (True, False)
    )
    # The second row of a series with an ambiguous time is in standard time.
    rows = np.flatnonzero((daylight_times != standard_times)[times.codes])
    is_descending = np.sign(np.diff(times.codes)).sum() < 0
    ambiguous_keys = pd.DataFrame({"series": series_indices[rows], "time": times.codes[rows]})
    codes = times.codes.copy()
    codes[rows[ambiguous_keys.duplicated(keep="last" if is_descending else "first")]] += len(unique_times)
    return RowTimes.from_codes(codes, daylight_times.append(standard_times), times.date_format, times.periods_per_day)
