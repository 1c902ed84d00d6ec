"""A set of series of unequal length, stored in one array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hf_ts.data.time_index.calendars import DAY, TimeIndex, to_wall_clock


@dataclass(frozen=True)
class SeriesSet:
    """Concatenated regular series. Series `i` is `values[offsets[i] : offsets[i + 1]]`.

    Attributes:
        values: `(rows, channels)` float64, NaN where unobserved.
        offsets: `(num_series + 1,)` int64.
        covariates: `(rows, covariates)` float64 or None. A category is its level index, and NaN is missing.
        time_index: The times of the series; None if they have no dates.
    """

    values: np.ndarray
    offsets: np.ndarray
    covariates: np.ndarray | None = None
    time_index: TimeIndex | None = None

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> Self:
        """Concatenate series of shape `(length,)` or `(length, channels)`."""
        values = np.concatenate(arrays, dtype=np.float64)
        return cls(values.reshape(len(values), -1), compute_offsets(np.array([len(array) for array in arrays])))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        """`(num_series,)` row count of each series."""
        return np.diff(self.offsets)

    @property
    def num_channels(self) -> int:
        return self.values.shape[1]

    @property
    def row_series_indices(self) -> np.ndarray:
        """`(rows,)` series index of each row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def row_positions(self) -> np.ndarray:
        """`(rows,)` position of each row within its series."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def select(self, series_indices: np.ndarray, lengths: np.ndarray | None = None) -> Self:
        """Return a copy of the given series, in that order, each truncated to its first `lengths` rows."""
        lengths = self.lengths[series_indices] if lengths is None else lengths
        offsets = compute_offsets(lengths)
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[series_indices] - offsets[:-1], lengths)
        return replace(
            self,
            values=self.values[rows],
            offsets=offsets,
            covariates=None if self.covariates is None else self.covariates[rows],
            time_index=self.time_index and self.time_index.select_series(series_indices),
        )

    def head(self, lengths: np.ndarray) -> Self:
        """Return a copy with each series truncated to its first `lengths` rows."""
        return self.select(np.arange(len(self)), lengths)

    def mask_before_last(self, row_count: int) -> Self:
        """Return a copy with NaN in the values and covariates before the last `row_count` rows of each series."""
        is_masked = (self.row_positions < self.lengths[self.row_series_indices] - row_count)[:, None]
        covariates = None if self.covariates is None else np.where(is_masked, np.nan, self.covariates)
        return replace(self, values=np.where(is_masked, np.nan, self.values), covariates=covariates)

    def get_wall_clock_days(self, series_indices: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
        """Return local wall-clock times as float64 days since 1970-01-01, or None if the series have no dates.

        The arguments are broadcast to the shape of the result. A position may be negative or past the series' end.
        """
        if self.time_index is None:
            return None
        days = to_wall_clock(self.time_index.get_times(series_indices, positions)) / DAY
        return days.reshape(np.broadcast_shapes(np.shape(series_indices), np.shape(positions)))


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the `(num_series + 1,)` int64 cumulative sum of `lengths`, starting at 0."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
