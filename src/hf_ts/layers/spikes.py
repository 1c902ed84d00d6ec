"""Detection of spikes: isolated outliers that would dominate a window's mean and standard deviation."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from hf_ts.data.series import SeriesSet, compute_offsets
from hf_ts.data.windows import Windows
from hf_ts.layers.normalization import Window, standardize_window
from hf_ts.layers.shortcuts import update_rows

_THRESHOLD = 5  # In multiples of the trimmed range.
_MIN_VALUES = 12
_VALUES_PER_SPIKE = 100
_BLOCK_LENGTH = 1024
_BATCH_VALUES = 1_000_000


def find_window_spikes(values: Tensor, window: Window, values_per_spike: int = _VALUES_PER_SPIKE) -> Tensor:
    """Return a `(..., time)` mask of the values far outside the trimmed range that are followed by one that is not.

    Args:
        values: `(..., time)` values from which `window` was computed.
        values_per_spike: The range is trimmed on each side by one value, and one more for each so many values.
    """
    count = window.observed_mask.sum(-1)
    # Only windows with a large z-score are sorted.
    min_z_score = (0.8 * count.clamp(max=values_per_spike).sqrt()).clamp(max=5.5)
    is_candidate = (window.standardized.abs().amax(-1) > min_z_score) & (count >= _MIN_VALUES)
    find_spikes = partial(_find_spikes, season_length=window.season_length, values_per_spike=values_per_spike)
    return update_rows(torch.zeros_like(window.observed_mask), is_candidate, find_spikes, values, count[..., None])


def _find_spikes(values: Tensor, count: Tensor, season_length: int, values_per_spike: int) -> Tensor:
    # Fewer than one value per season is trimmed, so that a seasonal peak is inside the range.
    trim_count = torch.minimum(1 + count // values_per_spike, count // season_length - 1).clamp(min=0)
    ranks = torch.cat([trim_count, count // 2, count - 1 - trim_count], -1).clamp(min=0)
    lower, median, upper = values.sort().values.gather(-1, ranks).split(1, -1)
    is_outlier = (values > upper + _THRESHOLD * (upper - lower)) | (values < lower - _THRESHOLD * (upper - lower))
    time = torch.arange(values.shape[-1], device=values.device)
    precedes_inlier = time < time.where(~values.isnan() & ~is_outlier, -1).amax(-1, keepdim=True)
    # If the median equals a bound, as in rainfall and intermittent demand, the large values are the signal.
    return is_outlier & precedes_inlier & (lower < median) & (median < upper)


def find_series_spikes(series: SeriesSet, season_length: int, values_per_spike: int = _VALUES_PER_SPIKE) -> np.ndarray:
    """Return a `(rows, channels)` mask of spikes, found in overlapping blocks as a block's last value is never one."""
    lengths = series.lengths
    block_length = int(min(lengths.max(), max(_BLOCK_LENGTH, 3 * season_length)))
    stride = 1 + 3 * block_length // 4
    # Blocks start at the first row, unlike those of `tile_windows`.
    counts = 1 + -(-(lengths - block_length).clip(0) // stride)
    series_indices = np.repeat(np.arange(len(series)), counts)
    block_indices = np.arange(len(series_indices)) - compute_offsets(counts)[series_indices]
    ends = np.minimum(block_length + stride * block_indices, lengths[series_indices])
    windows = Windows(series, block_length, 0, ends, ends + 1, series_index=series_indices)
    spike_mask = np.zeros(series.values.shape, bool)
    batch_size = max(1, _BATCH_VALUES // (block_length * series.num_channels))
    for batch_index, batch in enumerate(windows.iterate_batches(batch_size)):
        values = batch["past_values"].mT
        window = standardize_window(values, ~values.isnan(), season_length)
        blocks, channels, steps = find_window_spikes(values, window, values_per_spike).nonzero().numpy().T
        blocks = blocks + batch_index * batch_size
        spike_mask[series.offsets[series_indices[blocks]] + ends[blocks] - block_length + steps, channels] = True
    return spike_mask


def has_regular_peaks(spike_mask: np.ndarray, series: SeriesSet, season_length: int) -> bool:
    """Return whether the spikes in `spike_mask` are periodic, as those of a weekly job or a yearly holiday are."""
    # Peaks that are too frequent to be spikes of the whole series can still be spikes of one context window.
    return _is_periodic(spike_mask, series) or _is_periodic(
        find_series_spikes(series, season_length, _MIN_VALUES), series
    )


def _is_periodic(spike_mask: np.ndarray, series: SeriesSet) -> bool:
    """Return whether 30 % of the intervals between spikes, and at least 2, are within one step of one value."""
    channels, rows = np.nonzero(spike_mask.T)
    series_indices = np.searchsorted(series.offsets, rows, "right")
    intervals = np.diff(rows)[(np.diff(channels) == 0) & (np.diff(series_indices) == 0)]
    intervals = intervals[intervals > _MIN_VALUES]  # Shorter intervals are within one burst.
    smoothed_counts = np.convolve(np.bincount(intervals, minlength=1), np.ones(3))
    return bool(smoothed_counts.max() >= max(2, 0.3 * len(intervals)))
