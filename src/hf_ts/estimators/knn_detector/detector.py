"""A multi-scale nearest-neighbor search against a bounded set of training windows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from hf_ts.data.segments import enumerate_segments, split_into_segments
from hf_ts.data.series import SeriesSet
from hf_ts.estimators.knn_detector.representations import (
    REPRESENTATIONS,
    Embed,
    center_rows,
    compute_window_features,
    fit_representations,
    pool_cells,
)
from hf_ts.estimators.knn_detector.window_grid import MAX_CELLS_PER_WINDOW, WindowGrid

_MAX_REFERENCE_VALUES = 2**21
_MIN_OBSERVED_FRACTION = 0.5
# A training window is compared only with windows that start at least this fraction of its series away.
_EXCLUSION_FRACTION = 0.2
_BATCH_VALUES, _BATCH_DISTANCES = 2**19, 2**17
_HASH_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)


class KnnInput(NamedTuple):
    """
    Attributes:
        series: Standardized series, whose missing values are imputed.
        despiked_values: `(rows, channels)` its values with isolated spikes replaced, from which residuals are computed.
        observed_mask: `(rows, channels)`, False for an imputed value.
        row_hashes: `(rows,)` int64 hashes of the values, by which the training rows are recognized.
    """

    series: SeriesSet
    despiked_values: np.ndarray
    observed_mask: np.ndarray
    row_hashes: np.ndarray


class WindowSearch(NamedTuple):
    """What the searches of all channels at one window length share.

    Attributes:
        grid: The query windows.
        reference_starts: `(references,)` first row of each reference window in `KnnDetector.values`.
        query_positions: `(references,)` row of the query series at which that window occurs, or -1.
        exclusion_radii: `(references,)` distance from that row within which a training window does not match it.
        is_training_window: `(windows,)` mask of the query windows that overlap a reference window.
    """

    grid: WindowGrid
    reference_starts: np.ndarray
    query_positions: np.ndarray
    exclusion_radii: np.ndarray
    is_training_window: np.ndarray


class Matches(NamedTuple):
    """One channel's nearest neighbors at one window length.

    Attributes:
        distances: `(representations, windows)` distance to the nearest reference window in each representation.
        weights: `(windows,)` from 1 for a complete window to 0 for one that is half missing or has no neighbor.
        residuals: `(cells,)` mean of a cell minus that of the best matching neighbor.
        cell_errors: `(cells,)` magnitude of that residual, less a quarter of the largest one in the same window. An
            anomaly makes a window match a worse neighbor, which raises the residuals of its normal cells too.
    """

    distances: np.ndarray
    weights: np.ndarray
    residuals: np.ndarray
    cell_errors: np.ndarray


class KnnDetector(nn.Module):
    """Keeps training rows, and finds the nearest of a fixed sample of their windows for each window of a query.

    Training windows in a query are recognized by their values, and do not match themselves or their surroundings.
    Their distances are therefore held-out distances. The search runs on the CPU.

    Attributes:
        values, observed_mask, row_hashes: As in `KnnInput`, for at most about 2 million values.
        offsets: `(segments + 1,)` boundaries of the contiguous segments in `values`.
        exclusion_radii: `(segments,)` in rows.
    """

    values: Tensor
    observed_mask: Tensor
    row_hashes: Tensor
    offsets: Tensor
    exclusion_radii: Tensor

    def __init__(self, num_channels: int, num_references: int) -> None:
        super().__init__()
        self.num_references = num_references
        self.register_buffer("values", torch.zeros(0, num_channels))
        self.register_buffer("observed_mask", torch.zeros(0, num_channels, dtype=torch.bool))
        for name in ("row_hashes", "offsets", "exclusion_radii"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64))

    def fit(self, inputs: KnnInput, max_window_length: int) -> None:
        """Keep all rows or, if there are too many, a random sample of segments of at least 4 windows each."""
        series, segment_length = inputs.series, 4 * max_window_length
        segments, series_indices = series, np.arange(len(series))
        kept = series_indices
        if series.values.size > _MAX_REFERENCE_VALUES:
            segments, series_indices = split_into_segments(series, (series.lengths // segment_length).clip(min=1))
            count = -(-len(segments) * _MAX_REFERENCE_VALUES // series.values.size)
            kept = np.sort(np.random.default_rng(0).choice(len(segments), count, replace=False))
        rows = np.repeat(np.isin(np.arange(len(segments)), kept), segments.lengths)
        reference = segments.select(kept)
        self.values = self.values.new_tensor(reference.values)
        self.observed_mask = self.observed_mask.new_tensor(inputs.observed_mask[rows])
        self.row_hashes = self.row_hashes.new_tensor(inputs.row_hashes[rows])
        self.offsets = self.offsets.new_tensor(reference.offsets)
        radii = (_EXCLUSION_FRACTION * series.lengths[series_indices[kept]]).astype(np.int64)
        self.exclusion_radii = self.exclusion_radii.new_tensor(radii)

    def prepare_search(self, inputs: KnnInput, window_length: int) -> WindowSearch:
        """Lay out the query windows, sample the reference windows, and locate these in the query."""
        grid, offsets = WindowGrid(inputs.series, window_length), self.offsets.cpu().numpy()
        segment_indices, positions = enumerate_segments((np.diff(offsets) - window_length + 1).clip(min=0))
        # A random sample, since an even stride would coincide with some periods. Long windows overlap more.
        count = min(self.num_references, len(positions), 64 + 128 * len(positions) // window_length)
        sample = np.sort(np.random.default_rng(0).choice(len(positions), count, replace=False))
        starts = offsets[segment_indices[sample]] + positions[sample]
        radii = self.exclusion_radii.cpu().numpy()[segment_indices[sample]].clip(min=window_length)

        hashes, hash_indices = np.unique(
            _hash_windows(self.row_hashes.cpu().numpy(), window_length)[starts], return_inverse=True
        )
        matches = pd.Index(hashes).get_indexer(_hash_windows(inputs.row_hashes, window_length))
        matched_rows, first_rows = np.flatnonzero(matches >= 0)[::-1], np.full(len(hashes), -1)
        first_rows[matches[matched_rows]] = matched_rows
        found = np.sort(first_rows[first_rows >= 0])
        lower, upper = (np.searchsorted(found, grid.starts + shift) for shift in (1 - window_length, window_length))
        return WindowSearch(grid, starts, first_rows[hash_indices], radii, upper > lower)

    def forward(
        self, inputs: KnnInput, search: WindowSearch, channel: int, is_stationary: bool, embed: Embed | None = None
    ) -> Matches:
        """Match one channel's windows.

        Args:
            is_stationary: Whether the channel has a usual level. If not, the residuals are centered.
            embed: Maps `(windows, length)` to `(windows, features)`, as a representation after `REPRESENTATIONS`.
        """
        grid, length = search.grid, search.grid.length
        window_count, cell_count = len(grid.starts), min(length, MAX_CELLS_PER_WINDOW)
        distances = np.zeros((len(REPRESENTATIONS) + (embed is not None), window_count), np.float32)
        weights, residuals = np.zeros(window_count, np.float32), np.zeros((window_count, cell_count), np.float32)
        reference_values, reference_mask = (
            np.ascontiguousarray(tensor[:, channel].cpu().numpy()) for tensor in (self.values, self.observed_mask)
        )
        fractions = compute_window_means(reference_mask, search.reference_starts, length)
        # Prefer windows that are about as complete as the best quarter.
        is_usable = fractions > max(_MIN_OBSERVED_FRACTION, np.quantile(np.append(fractions, 0.0), 0.75) - 0.1)
        if not (window_count and is_usable.any()):
            return Matches(distances, weights, *np.zeros((2, grid.cell_counts.sum()), np.float32))
        positions, radii = search.query_positions[is_usable], search.exclusion_radii[is_usable]
        reference = compute_window_features(
            reference_values, reference_mask, search.reference_starts[is_usable], length, embed
        )
        represent = fit_representations(reference, is_stationary, length)
        reference_vectors = represent(reference)
        max_deviation = np.abs(reference.cells - np.median(reference.cells, 1, keepdims=True)).max()

        values, observed_mask = inputs.series.values[:, channel].astype(np.float32), inputs.observed_mask[:, channel]
        observed_mask, batch_size = np.ascontiguousarray(observed_mask), max(1, _BATCH_VALUES // length)
        fractions = compute_window_means(observed_mask, grid.starts, length)
        for first in range(0, window_count, batch_size):
            batch = slice(first, first + batch_size)
            query = compute_window_features(values, observed_mask, grid.starts[batch], length, embed)
            vectors = represent(query)
            cells = pool_cells(sliding_window_view(inputs.despiked_values[:, channel], length)[grid.starts[batch]])
            # An outlier would select the neighbor that is highest at its position, whatever the rest looks like.
            clipped = center_rows(center_rows(cells, np.median).clip(-max_deviation, max_deviation))
            exclusion = _build_exclusion(grid.starts[batch], search.is_training_window[batch], positions, radii)
            neighbors = _find_nearest_neighbors([clipped, *vectors[1:]], reference_vectors, exclusion)
            for index, (queries, references) in enumerate(zip(vectors, reference_vectors, strict=True)):
                distances[index, batch] = np.linalg.norm(queries - references[neighbors[index]], axis=1)
            differences = cells - reference.cells[neighbors[0]]
            weights[batch] = (neighbors[0] >= 0) * (2 * fractions[batch] - 1).clip(min=0)
            residuals[batch] = differences if is_stationary else center_rows(differences, np.median)
            residuals[batch] *= (weights[batch, None] > 0) & (query.observed_cells > _MIN_OBSERVED_FRACTION)
        windows, cell_indices = grid.select_cells(np.where(weights > 0, distances[0], np.inf))
        cell_residuals, max_residuals = residuals[windows, cell_indices], np.abs(residuals).max(1)[windows]
        return Matches(distances, weights, cell_residuals, (np.abs(cell_residuals) - max_residuals / 4).clip(min=0))


def _build_exclusion(
    starts: np.ndarray, is_training_window: np.ndarray, positions: np.ndarray, radii: np.ndarray
) -> Callable[[slice], np.ndarray | None]:
    """Return the function that gives the `(queries, references)` mask of excluded pairs for a slice of the queries."""
    lower, upper = (np.where(positions >= 0, positions + sign * radii, 0).astype(np.int32) for sign in (-1, 1))
    rows = np.where(is_training_window, starts, np.iinfo(np.int32).max).astype(np.int32)[:, None]
    return lambda batch: (rows[batch] > lower) & (rows[batch] < upper) if is_training_window[batch].any() else None


def _find_nearest_neighbors(
    queries: list[np.ndarray], references: list[np.ndarray], exclusion: Callable[[slice], np.ndarray | None]
) -> np.ndarray:
    """Return the `(representations, queries)` index of the nearest reference, or -1 if all are excluded."""
    # With these extra columns, one product gives |r|^2 - 2 q.r, which has the order of the distances.
    left = [np.column_stack([vectors, np.ones(len(vectors), np.float32)]) for vectors in queries]
    right = [np.vstack([-2 * vectors.T, np.square(vectors).sum(1)]) for vectors in references]
    neighbors = np.empty((len(queries), len(queries[0])), np.int64)
    batch_size = max(1, _BATCH_DISTANCES // len(references[0]))
    for first in range(0, neighbors.shape[1], batch_size):
        batch = slice(first, first + batch_size)
        excluded = exclusion(batch)
        for index, (query_matrix, reference_matrix) in enumerate(zip(left, right, strict=True)):
            products = query_matrix[batch] @ reference_matrix
            if excluded is not None:
                np.copyto(products, np.inf, where=excluded)
            neighbors[index, batch] = products.argmin(1)
        if excluded is not None:
            neighbors[:, batch][:, excluded.all(1)] = -1
    return neighbors


def compute_window_means(mask: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return the fraction of a `(rows,)` mask that is True in the windows that begin at `starts`."""
    counts = np.cumulative_sum(mask, include_initial=True)
    return (counts[starts + length] - counts[starts]) / length


def _hash_windows(row_hashes: np.ndarray, length: int) -> np.ndarray:
    """Return a rolling hash of every window: its row hashes, weighted by their positions, summed modulo 2**64."""
    positions = np.arange(len(row_hashes))
    totals, moments = (np.cumulative_sum(terms, include_initial=True) for terms in (row_hashes, row_hashes * positions))
    sums = totals[length:] - totals[:-length]
    return sums * (_HASH_MULTIPLIER - positions[: len(sums)]) + moments[length:] - moments[:-length]
