"""The search for anomalous segments in data that is mostly normal."""

from collections.abc import Iterable

import numpy as np
from scipy.ndimage import maximum_filter1d

from hf_ts.data.segments import split_into_segments
from hf_ts.data.series import SeriesSet

_SEGMENT_COUNT, _MIN_SEGMENT_LENGTH = 64, 8
_MAX_OUTLIER_FRACTION = 0.25
# The distance from the median to the upper quartile of a Gumbel distribution with scale 1.
_GUMBEL_QUARTILE_DISTANCE = 0.879
_FENCE_SCALES, _MIN_SCALE = 7.0, 0.12


def split_for_outlier_search(series: SeriesSet) -> SeriesSet:
    """Split series into about 64 segments in all, with at least one for each series."""
    segment_length = max(_MIN_SEGMENT_LENGTH, len(series.values) // _SEGMENT_COUNT)
    return split_into_segments(series, (series.lengths // segment_length).clip(min=1))[0]


def find_outlier_rows(segments: SeriesSet, statistics: Iterable[np.ndarray]) -> np.ndarray:
    """Return a `(rows,)` mask of the segments in which the maximum of any statistic is an outlier.

    The segments' maxima follow a Gumbel distribution, which is fitted through their median and upper quartile. So a
    peak that recurs in a quarter of the segments is normal, and so is one that a heavy tail predicts.

    Args:
        segments: The result of `split_for_outlier_search`.
        statistics: `(rows,)` arrays that are higher for a more anomalous row.
    """
    excess = np.zeros(len(segments))
    for values in statistics:
        maxima = np.fmax.reduceat(values, segments.offsets[:-1])
        median, quartile = np.nanquantile(maxima, [0.5, 1 - _MAX_OUTLIER_FRACTION], method="lower")
        scale = max((quartile - median) / _GUMBEL_QUARTILE_DISTANCE, _MIN_SCALE)
        excess = np.fmax(excess, (maxima - median) / scale)
    is_outlier = excess > max(_FENCE_SCALES, np.quantile(excess, 1 - _MAX_OUTLIER_FRACTION, method="lower"))
    # An anomaly can extend into the adjacent segments without raising their maxima above the fence.
    return maximum_filter1d(np.repeat(is_outlier, segments.lengths), int(np.median(segments.lengths)) | 1)
