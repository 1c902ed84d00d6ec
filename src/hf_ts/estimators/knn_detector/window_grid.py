"""The sliding windows of one length, and the mapping of their values back to rows."""

import numpy as np
from scipy.ndimage import minimum_filter1d

from hf_ts.data.segments import enumerate_segments
from hf_ts.data.series import SeriesSet, compute_offsets

BLOCKS_PER_WINDOW = 8
MAX_CELLS_PER_WINDOW = 32


class WindowGrid:
    """Windows of `length` rows at a stride of one block, aligned to the end of each series that is long enough.

    A window consists of 8 blocks, and is averaged over at most 32 cells of equal length.

    Attributes:
        starts: `(windows,)` first row of each window.
        window_counts, cell_counts: `(series,)` windows and cells of each series.
    """

    def __init__(self, series: SeriesSet, length: int) -> None:
        self.length, stride = length, length // BLOCKS_PER_WINDOW
        self.cells_per_block = min(length, MAX_CELLS_PER_WINDOW) // BLOCKS_PER_WINDOW
        self.window_counts = ((series.lengths - length) // stride + 1).clip(min=0)
        block_counts = (self.window_counts + BLOCKS_PER_WINDOW - 1) * (self.window_counts > 0)
        self.cell_counts = block_counts * self.cells_per_block
        first_rows = series.offsets[1:] - block_counts * stride
        series_indices, window_indices = enumerate_segments(self.window_counts)
        self.starts = first_rows[series_indices] + stride * window_indices

        # For each block: the windows that contain it, and its position in the first of its series' windows.
        series_indices, self._block_positions = enumerate_segments(block_counts)
        self._first_windows = compute_offsets(self.window_counts)[series_indices]
        self._series_window_counts = self.window_counts[series_indices]
        covering = self._block_positions[:, None] - np.arange(BLOCKS_PER_WINDOW)
        self._covering_windows = self._first_windows[:, None] + covering.clip(
            0, self._series_window_counts[:, None] - 1
        )

        # For each row: its fractional block position, which is negative in a series without windows.
        row_series = series.row_series_indices
        positions = (np.arange(len(row_series)) - first_rows[row_series] + 0.5) / stride
        self._is_covered = positions > 0
        first_blocks, row_block_counts = compute_offsets(block_counts)[row_series], block_counts[row_series]
        self._has_windows = row_block_counts > 0
        self._row_block_positions = first_blocks + (positions - 0.5).clip(0, row_block_counts - 1)
        self._row_cells = ((first_blocks + positions) * self.cells_per_block).astype(np.int32)
        self._row_cells[~self._is_covered] = -1
        first_cells, cell_counts = (self.cells_per_block * blocks for blocks in (first_blocks, row_block_counts))
        self._row_inner_cells = self._row_cells.clip(first_cells + 1, first_cells + cell_counts - 2).astype(np.int32)

    def average_over_windows(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the mean of `(windows,)` values over the windows that contain it, or 0 without any."""
        if not len(values):
            return np.zeros(len(self._row_cells), np.float32)
        means = values[self._covering_windows].mean(1)
        return (np.interp(self._row_block_positions, np.arange(len(means)), means) * self._has_windows).astype(
            np.float32
        )

    def erode_windows(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the minimum of `(windows,)` values over the 10 windows around it, or 0 with fewer.

        One block is in only 8 windows, so the result is high only in the interior of an anomaly of 3 blocks or more.
        """
        size = BLOCKS_PER_WINDOW + 2
        first = (self._block_positions - BLOCKS_PER_WINDOW).clip(0, self._series_window_counts - size)
        centers = np.where(self._series_window_counts >= size, self._first_windows + first + size // 2, -1)
        block_values = np.pad(minimum_filter1d(values, size), (0, 1))[centers]
        return np.pad(block_values, (0, 1))[self._row_cells // self.cells_per_block].astype(np.float32)

    def erode_cells(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the minimum of `(cells,)` values over the 3 cells around it, or 0 without any."""
        eroded = np.pad(minimum_filter1d(values, 3), (0, 1)).astype(np.float32)
        return eroded[np.where(self._is_covered, self._row_inner_cells, -1)]

    def select_cells(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return for each cell the containing window with the lowest of `distances`, and its index in that window."""
        best = distances[self._covering_windows].argmin(1)[:, None]
        windows = np.take_along_axis(self._covering_windows, best, 1)
        blocks = (self._block_positions + self._first_windows)[:, None] - windows
        cells = blocks * self.cells_per_block + np.arange(self.cells_per_block)
        return windows.repeat(self.cells_per_block), cells.ravel()

    def expand_cells(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the value of each of `rows`' cell, or 0 for a row that is in no window."""
        return np.pad(values, (0, 1))[self._row_cells[rows]]
