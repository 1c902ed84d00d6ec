"""The vectors by which windows are compared."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hf_ts.estimators.knn_detector.window_grid import MAX_CELLS_PER_WINDOW

type Embed = Callable[[np.ndarray], np.ndarray]

REPRESENTATIONS = ("centered", "shape", "statistics")
# In a nonstationary channel, a window's mean is clipped to the references' range plus this many of their deviations.
_MAX_DRIFT = 1.0
# Added to a standard deviation that is a divisor, so that the rounding errors of exact data are not amplified.
_EPSILON = 0.01


class WindowFeatures(NamedTuple):
    """Each attribute has one row for each window."""

    cells: np.ndarray  # The mean of each cell.
    observed_cells: np.ndarray  # The observed fraction of each cell.
    levels: np.ndarray  # Mean, minimum and maximum.
    spreads: np.ndarray  # Standard deviation, and the mean and largest absolute difference.
    embeddings: np.ndarray


def compute_window_features(
    values: np.ndarray, observed_mask: np.ndarray, starts: np.ndarray, length: int, embed: Embed | None
) -> WindowFeatures:
    """Return the features of the windows of `(rows,)` float32 values that begin at `starts`."""
    windows, mask = (sliding_window_view(array, length)[starts] for array in (values, observed_mask))
    cells, differences = pool_cells(windows), np.abs(np.diff(windows))
    if mask.all():
        observed_cells, difference_counts = np.ones_like(cells), length - 1
    else:  # Imputed values are smoother than observed ones.
        observed_cells, pair_mask = pool_cells(mask), mask[:, 1:] & mask[:, :-1]
        differences, difference_counts = differences * pair_mask, pair_mask.sum(1, dtype=np.float32).clip(min=1)
    levels = np.column_stack([cells.mean(1), windows.min(1), windows.max(1)])
    spreads = np.column_stack([windows.std(1), differences.sum(1) / difference_counts, differences.max(1)])
    return WindowFeatures(cells, observed_cells, levels, spreads, cells[:, :0] if embed is None else embed(windows))


def fit_representations(
    reference: WindowFeatures, is_stationary: bool, length: int
) -> Callable[[WindowFeatures], list[np.ndarray]]:
    """Return the function that maps features to `REPRESENTATIONS`, whose statistics are standardized by `reference`."""
    # Spreads are compared by their logarithms, so that a frozen signal is as distant as a noisy one.
    spread_offset = 0.05 * reference.spreads.mean(0) + 1e-3
    reference_means = reference.levels[:, 0]
    drift = _MAX_DRIFT * reference_means.std()
    mean_range = reference_means.min() - drift, reference_means.max() + drift

    if length <= MAX_CELLS_PER_WINDOW:  # These windows localize an anomaly, so they must ignore a drift entirely.
        mean_range = 0.0, 0.0

    def compute_statistics(features: WindowFeatures) -> np.ndarray:
        means = features.levels[:, :1]
        levels = features.levels if is_stationary else features.levels - means + means.clip(*mean_range)
        return np.column_stack([levels, np.log(features.spreads + spread_offset)])

    statistics = compute_statistics(reference)
    means, stds = statistics.mean(0), statistics.std(0) + _EPSILON

    def represent(features: WindowFeatures) -> list[np.ndarray]:
        centered = center_rows(features.cells)
        shapes = centered / (centered.std(1, keepdims=True) + _EPSILON)
        vectors = [centered, shapes, (compute_statistics(features) - means) / stds]
        return [*vectors, features.embeddings] if features.embeddings.size else vectors

    return represent


def pool_cells(windows: np.ndarray) -> np.ndarray:
    """Return the float32 means of at most 32 equal cells of `(windows, length)`."""
    cell_length = max(1, windows.shape[1] // MAX_CELLS_PER_WINDOW)
    sums = windows.reshape(-1, cell_length) @ np.ones(cell_length, np.float32)
    return sums.reshape(len(windows), -1) / cell_length


def center_rows(matrix: np.ndarray, statistic: Callable[..., np.ndarray] = np.mean) -> np.ndarray:
    """Subtract from each row its `statistic`."""
    return matrix - statistic(matrix, 1, keepdims=True)
