"""The typical size of each kind of error, by which the errors of different kinds and series become comparable."""

import numpy as np
import torch
from torch import Tensor, nn

from hf_ts.data.segments import enumerate_segments

_SEGMENT_COUNT = 5


class ErrorScaler(nn.Module):
    """
    Attributes:
        scales: `(channels, kinds)` typical error over all training series.
    """

    scales: Tensor

    def __init__(self, num_channels: int, min_scales: list[float]) -> None:
        """`min_scales` has a lower bound for each kind, so that the rounding errors of exact data are not amplified."""
        super().__init__()
        self.min_scales = np.array(min_scales)
        self.register_buffer("scales", torch.ones(num_channels, len(min_scales), dtype=torch.float64))

    def fit(self, channel: int, errors: list[np.ndarray]) -> None:
        """Estimate one channel's scales from an array of absolute errors for each kind. NaN is ignored."""
        scales = [_estimate_scales(values, np.array([len(values)]))[0] for values in errors]
        self.scales[channel] = torch.from_numpy(np.fmax(scales, self.min_scales))

    def forward(self, channel: int, errors: list[np.ndarray], counts: list[np.ndarray], separately: bool) -> np.ndarray:
        """Return the `(series, kinds)` scales: those of training or, with `separately`, each series' own.

        `counts` has for each kind the `(series,)` number of consecutive errors that belong to each series.
        """
        pooled_scales = self.scales[channel].cpu().numpy()
        if not separately:
            return np.tile(pooled_scales, (len(counts[0]), 1))
        scales = np.maximum(np.column_stack(list(map(_estimate_scales, errors, counts, strict=True))), self.min_scales)
        return np.where(np.isnan(scales), pooled_scales, scales)


def _estimate_scales(errors: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return for each run of `counts[i]` errors the median of the means of 5 segments, or NaN if it has no value."""
    series_indices, positions = enumerate_segments(counts)
    bins = _SEGMENT_COUNT * series_indices + _SEGMENT_COUNT * positions // counts[series_indices]
    totals, observed_counts = (
        np.bincount(bins, weights, _SEGMENT_COUNT * len(counts)).reshape(len(counts), -1)
        for weights in (np.nan_to_num(errors), ~np.isnan(errors))
    )
    means = np.ma.array(totals / observed_counts.clip(min=1), mask=observed_counts == 0)
    return np.ma.median(means, axis=1).filled(np.nan)
