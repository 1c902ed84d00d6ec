"""Partitions of series into consecutive segments."""

from collections.abc import Iterator

import numpy as np
import torch

from hf_ts.data.series import SeriesSet, compute_offsets
from hf_ts.data.statistics import compute_series_means
from hf_ts.data.windows import Batch, Windows


def split_into_segments(series: SeriesSet, counts: np.ndarray) -> tuple[SeriesSet, np.ndarray]:
    """Split series `i` into `counts[i]` nearly equal segments, without copying.

    Returns:
        The segments, and the index of the series that each belongs to.
    """
    series_indices, segment_indices = enumerate_segments(counts)
    positions = segment_indices * series.lengths[series_indices] // counts[series_indices]
    starts = series.offsets[series_indices] + positions
    return SeriesSet(series.values, np.append(starts, len(series.values))), series_indices


def enumerate_segments(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the series index, and the index within that series, of the `counts[i]` segments of each series `i`."""
    series_indices = np.repeat(np.arange(len(counts)), counts)
    return series_indices, np.arange(len(series_indices)) - compute_offsets(counts)[series_indices]


def downsample_series(series: SeriesSet, length: int) -> SeriesSet:
    """Reduce each series of more than `length` rows to the means of `length` segments."""
    if series.lengths.max() <= length:
        return series
    lengths = np.minimum(series.lengths, length)
    segments, _ = split_into_segments(series, lengths)
    return SeriesSet(compute_series_means(segments, series.values), compute_offsets(lengths))


def iterate_segment_windows(
    series: SeriesSet,
    length: int,
    margin: int,
    batch_size: int,
    device: torch.device,
    loss_scale: np.ndarray | None = None,
) -> Iterator[tuple[slice, np.ndarray, Batch]]:
    """Split each series, from its first row, into segments, and yield a window of `length` rows around each.

    Args:
        margin: Rows of context on both sides of a segment, where the series has them.
        loss_scale: As in `Windows`.

    Yields:
        The slice of `series.values` that a batch's segments cover, their `(batch, length)` mask, and the batch.
    """
    stride = length - 2 * margin
    series_indices, segment_indices = enumerate_segments(-(-series.lengths // stride))
    starts = stride * segment_indices
    ends = np.minimum((starts - margin).clip(min=0) + length, series.lengths[series_indices])
    windows = Windows(series, length, 0, ends, ends + 1, series_index=series_indices, loss_scale=loss_scale).to(device)
    row_count, window_offsets = 0, ends - starts
    for first, batch in zip(range(0, len(windows), batch_size), windows.iterate_batches(batch_size), strict=True):
        positions = window_offsets[first : first + batch_size, None] + np.arange(-length, 0)
        segment_mask = (positions >= 0) & (positions < stride)
        yield slice(row_count, row_count := row_count + int(segment_mask.sum())), segment_mask, batch
