"""Per-series location and scale, so that series of different sizes can share one anomaly detector."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hf_ts.data.segments import split_into_segments
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import compute_series_means

_SPARSE_SCALE_FRACTION = 0.1
_ROUNDING_TOLERANCE = 1e-13


class KnownSeries(nn.Module):
    """Statistics of training series, indexed by a hash of their ids. A hash is no secret, so this is local state.

    Attributes:
        id_hashes: `(series,)` from `hash_series_ids`.
        moments: `(2, series, channels)` from `compute_robust_moments`.
        error_scales: `(series, *error_shape)` typical size of each series' errors, as the detector defines them.
    """

    id_hashes: Tensor
    moments: Tensor
    error_scales: Tensor

    def __init__(self, num_channels: int, error_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("id_hashes", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("moments", torch.zeros(2, 0, num_channels, dtype=torch.float64))
        self.register_buffer("error_scales", torch.zeros(0, *error_shape, dtype=torch.float64))

    def fit(self, id_hashes: np.ndarray, moments: np.ndarray, error_scales: np.ndarray) -> None:
        """Store the arrays that the attributes of the same names describe."""
        self.id_hashes = self.id_hashes.new_tensor(id_hashes)
        self.moments = self.moments.new_tensor(moments)
        self.error_scales = self.error_scales.new_tensor(error_scales)

    def forward(self, id_hashes: np.ndarray | None, series_count: int) -> np.ndarray:
        """Return the `(series_count,)` index of each hash among the known ones, or -1."""
        if id_hashes is None:
            return np.full(series_count, -1)
        known_hashes, indices = np.unique(self.id_hashes.cpu().numpy(), return_index=True)
        return np.append(indices, -1)[pd.Index(known_hashes).get_indexer(id_hashes)]


def hash_series_ids(ids: pd.DataFrame | None) -> np.ndarray | None:
    """Return an int64 hash of each row of `ids`, or None if there is no id column."""
    if ids is None or ids.columns.empty:
        return None
    return pd.util.hash_pandas_object(ids.sort_index(axis=1).astype(str), index=False).to_numpy().view(np.int64)


def compute_robust_moments(series: SeriesSet, window_length: int) -> np.ndarray:
    """Return `(2, series, channels)` locations and scales: the median mean and deviation of windows of each series."""
    windows, series_indices = split_into_segments(series, (series.lengths // window_length).clip(min=1))
    # A Hann window reduces the bias from an incomplete cycle at either end.
    relative_positions = (windows.row_positions + 0.5) / np.repeat(windows.lengths, windows.lengths)
    weights = np.where(np.isnan(series.values), np.nan, np.sin(np.pi * relative_positions)[:, None] ** 2)
    means = compute_series_means(windows, weights * series.values) / compute_series_means(windows, weights)
    del weights
    stds = np.sqrt(compute_series_means(windows, _center_series(windows, means) ** 2))
    loc, scale = (pd.DataFrame(moment).groupby(series_indices).median().to_numpy() for moment in (means, stds))
    return np.stack([loc, _replace_zero_scales(scale, series, _center_series(series, loc))])


def normalize_series(series: SeriesSet, moments: np.ndarray) -> tuple[SeriesSet, np.ndarray]:
    """Return `(values - loc) / scale` for `(2, series, channels)` moments, and the positive scales that it used."""
    centered = _center_series(series, moments[0])
    scale = _replace_zero_scales(moments[1], series, centered)
    scale = np.where(scale > 0, scale, 1.0)
    centered /= np.repeat(scale, series.lengths, axis=0)
    return SeriesSet(centered, series.offsets), scale


def _center_series(series: SeriesSet, loc: np.ndarray) -> np.ndarray:
    row_loc = np.repeat(loc, series.lengths, axis=0)
    centered = series.values - row_loc
    centered[np.abs(centered) <= _ROUNDING_TOLERANCE * np.abs(row_loc)] = 0
    return centered


def _replace_zero_scales(scale: np.ndarray, series: SeriesSet, centered: np.ndarray) -> np.ndarray:
    """Scale a channel that is constant in most windows by a fraction of its root mean square."""
    return np.where(scale > 0, scale, _SPARSE_SCALE_FRACTION * np.sqrt(compute_series_means(series, centered**2)))
