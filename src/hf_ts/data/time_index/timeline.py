"""The sorted times of a table's rows, and the distribution of the intervals between them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class IntervalDistribution:
    """The distinct interval `sizes` in increasing order, and the fraction of all intervals that has each size."""

    sizes: np.ndarray
    fractions: np.ndarray

    @property
    def median(self) -> int:
        return int(self.sizes[np.searchsorted(np.cumsum(self.fractions), 0.5 - 1e-9)])

    @property
    def mode(self) -> int:
        return int(self.sizes[self.fractions.argmax()])

    @property
    def mean(self) -> float:
        return float(self.sizes @ self.fractions)

    @property
    def gcd(self) -> int:
        return int(np.gcd.reduce(self.sizes))

    def get_fraction(self, size: int) -> float:
        """Return the fraction of intervals that equal `size`."""
        return float(self.fractions[self.sizes == size].sum())


@dataclass(frozen=True)
class Timeline:
    """Rows sorted by series and time. Row `i` is at `unique_times[codes[i]]`; series `s` starts at `offsets[s]`."""

    unique_times: pd.Index
    codes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_start_times(cls, start_times: pd.DatetimeIndex) -> Timeline:
        """Return the timeline with one row for each series, at its start time."""
        codes, unique_times = start_times.as_unit("us").factorize(sort=True)
        return cls(unique_times, codes, np.arange(len(codes) + 1))

    def compute_intervals(self, ticks: np.ndarray) -> IntervalDistribution:
        """Return the intervals between adjacent rows of a series, given the tick of each of `unique_times`."""
        earlier_codes, later_codes, counts = self._adjacent_pairs
        sizes, size_indices = np.unique(ticks[later_codes] - ticks[earlier_codes], return_inverse=True)
        return IntervalDistribution(sizes, np.bincount(size_indices, counts) / max(counts.sum(), 1))

    @cached_property
    def _adjacent_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The earlier and the later code of adjacent rows with different times, and the count of each pair."""
        is_pair = self.codes[1:] != self.codes[:-1]
        is_pair[self.offsets[1:-1] - 1] = False
        # Most series share their times, so pairs of consecutive codes are counted instead of listed.
        is_consecutive = is_pair & (self.codes[1:] - self.codes[:-1] == 1)
        counts = np.bincount(self.codes[:-1][is_consecutive], minlength=1)
        consecutive_codes, other_rows = np.flatnonzero(counts), np.flatnonzero(is_pair & ~is_consecutive)
        return (
            np.concatenate([consecutive_codes, self.codes[other_rows]]),
            np.concatenate([consecutive_codes + 1, self.codes[other_rows + 1]]),
            np.concatenate([counts[consecutive_codes], np.ones(len(other_rows), np.int64)]),
        )
