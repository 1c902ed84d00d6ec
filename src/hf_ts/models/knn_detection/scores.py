"""The combination of a detector's surprisals into one score for each row."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import grey_closing, grey_opening, maximum_filter1d

from hf_ts.data.series import SeriesSet

# Without local support, a score stays below this, and so below the threshold for any rate up to 0.0015.
UNSUPPORTED_LIMIT = 6.5
# The local surprisal that supports a score of `UNSUPPORTED_LIMIT` is this fraction of the largest one nearby, within
# this range. A strong anomaly explains the high pattern surprisal around it, so its neighbors need more support.
_SUPPORT_FRACTION, _SUPPORT_RANGE = 0.5, (6.5, 9.0)
_SUPPORT_SLOPE = 8.0
# Support bridges gaps of twice these radii, between lasting anomalies and between spikes.
_GAP_RADIUS, _SPIKE_GAP_RADIUS = 32, 8
_WINDOW_RADIUS = 24  # The extension of the windows' support, which undoes their erosion.
_DILATION_MARGIN = 1.0  # The extension multiplies false alarms.
# The windows flag rows by themselves, less this margin, only in a long run. In sparse data most windows are rare.
_WINDOW_MARGIN, _MIN_RUN_LENGTH = 5.0, 65
# Local evidence alone raises a score above this knee logarithmically, which ranks it below a strong pattern.
_DIRECT_KNEE, _DIRECT_SLOPE = 7.0, 0.5


class Surprisals(NamedTuple):
    """Each attribute is `(rows,)`. All but `pattern` are local: they are high only within an anomaly.

    Attributes:
        pattern: Of the mean distance of all windows that contain a row, which spreads far around an anomaly.
        window: Of the eroded distance of the shortest windows.
        residual: The largest of any eroded residual.
        gaussian: The larger of the Gaussian model's error and level distance.
        direct: The largest Gaussian or residual surprisal that can flag a row by itself, less a margin.
    """

    pattern: np.ndarray
    window: np.ndarray
    residual: np.ndarray
    gaussian: np.ndarray
    direct: np.ndarray


def combine_surprisals(series: SeriesSet, surprisals: Surprisals, radius: int) -> np.ndarray:
    """Return `(rows,)` scores: the pattern surprisal, which spreads by `radius` rows, where local ones support it."""
    pattern, window, residual, gaussian, direct = surprisals
    # Rows of zeros around each series keep the filters within it.
    padding = max(2 * (_GAP_RADIUS + _WINDOW_RADIUS) + 1, min(radius, int(series.lengths.max())))
    rows = np.arange(len(pattern)) + padding * (series.row_series_indices + 1)
    padded = np.zeros((3, rows[-1] + padding + 1), np.float32)
    padded[:, rows] = window, np.maximum(window, residual), gaussian
    support = np.maximum(maximum_filter1d(padded[0], 2 * _WINDOW_RADIUS + 1) - _DILATION_MARGIN, padded[1])
    support = grey_closing(support, 2 * _GAP_RADIUS + 1)
    support = grey_closing(np.maximum(support, padded[2]), 2 * _SPIKE_GAP_RADIUS + 1)[rows]
    required = _SUPPORT_FRACTION * maximum_filter1d(padded.max(0), 2 * min(radius, padding) + 1)[rows]
    supported = np.minimum(pattern, UNSUPPORTED_LIMIT + _SUPPORT_SLOPE * (support - required.clip(*_SUPPORT_RANGE)))
    # The identity up to half of the limit, and then a hyperbola that approaches it.
    unsupported = np.minimum(
        pattern, UNSUPPORTED_LIMIT * (1 - UNSUPPORTED_LIMIT / 4 / pattern.clip(min=UNSUPPORTED_LIMIT / 2))
    )
    direct = np.maximum(direct, grey_opening(padded[0], _MIN_RUN_LENGTH)[rows] - _WINDOW_MARGIN)
    direct = np.minimum(direct, _DIRECT_KNEE) + _DIRECT_SLOPE * np.log1p((direct - _DIRECT_KNEE).clip(min=0))
    return np.maximum.reduce([unsupported, supported, direct])
