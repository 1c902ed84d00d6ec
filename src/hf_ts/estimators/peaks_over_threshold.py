"""Tail probabilities and thresholds of anomaly scores, from a peaks-over-threshold fit."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import boxcox
from torch import Tensor, nn

FALSE_ALARM_RANGE = (1e-6, 0.5)
FALSE_ALARM_RATES = np.geomspace(*FALSE_ALARM_RANGE, 58)
_TAIL_CLUSTERS = 25
_MIN_BODY_SLOPE = 1e-4


class TailModel(NamedTuple):
    """
    Attributes:
        cluster_length: Consecutive rows that count as one independent observation.
        min_scale: Lower bound of the tail's scale, for scores that are bounded in the training data.
        fit_shape: Fit a generalized Pareto distribution. Otherwise it is exponential, which suits logarithms.
        max_body_ratio: Limit the thresholds to an exponential tail of this many times the scale between the median
            and the upper quartile, so that one or two long anomalies in the training data do not set them.
    """

    cluster_length: int = 8
    min_scale: float = 0.0
    fit_shape: bool = False
    max_body_ratio: float | None = None


_DEFAULT_TAIL = TailModel()


def compute_thresholds(scores: np.ndarray, tail: TailModel = _DEFAULT_TAIL) -> np.ndarray:
    """Return the score that normal rows exceed at each of `FALSE_ALARM_RATES`.

    It is the empirical quantile of `(rows,)` normal scores or, in the tail, that of a distribution fitted to the
    excesses, if that is higher. The tail is the highest 25 clusters of scores, or the highest 10 % if that is fewer.
    """
    tail_fraction = min(0.1, _TAIL_CLUSTERS * tail.cluster_length / len(scores))
    tail_start = np.quantile(scores, 1 - tail_fraction)
    excesses = scores[scores > tail_start] - tail_start
    relative_standard_error = (tail.cluster_length / (tail_fraction * len(scores))) ** 0.5
    scale = excesses.sum() / (tail_fraction * len(scores)) * (1 + relative_standard_error)
    shape = _estimate_shape(excesses) if tail.fit_shape else 0.0
    tail_quantiles = tail_start + max(scale * (1 - shape), tail.min_scale) * boxcox(
        tail_fraction / FALSE_ALARM_RATES, shape
    )
    quantiles = np.quantile(scores, 1 - FALSE_ALARM_RATES, method="higher")
    thresholds = np.where(tail_fraction > FALSE_ALARM_RATES, np.maximum(quantiles, tail_quantiles), quantiles)
    if tail.max_body_ratio is None:
        return thresholds
    median, quartile = np.quantile(scores, [0.5, 0.75])
    max_scale = tail.max_body_ratio * max((quartile - median) / np.log(2), tail.min_scale)
    return np.minimum(thresholds, median + max_scale * np.log(0.5 / FALSE_ALARM_RATES))


def _estimate_shape(excesses: np.ndarray) -> float:
    """Return the generalized Pareto shape by L-moments, plus one standard error, clipped to [0, 0.75]."""
    if len(excesses) < 3 or not np.ptp(excesses):
        return 0.0
    mean, l_scale = excesses.mean(), np.mean(np.sort(excesses) * np.linspace(-1, 1, len(excesses)))
    return float(np.clip(2 - mean / l_scale + len(excesses) ** -0.5, 0, 0.75))


class PeaksOverThreshold(nn.Module):
    """Maps several statistics to their surprisal: the negative log-probability that normal data exceeds them.

    Attributes:
        thresholds: `(*shape, rates)` result of `compute_thresholds` for each statistic.
    """

    thresholds: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("thresholds", torch.zeros(*shape, len(FALSE_ALARM_RATES), dtype=torch.float64))

    def fit(self, index: tuple[int, ...], values: np.ndarray, tail: TailModel) -> None:
        """Fit the statistic at `index` to its `(rows,)` values on normal data."""
        self.thresholds[index] = torch.from_numpy(compute_thresholds(values, tail))

    def forward(self, index: tuple[int, ...], values: np.ndarray) -> np.ndarray:
        """Return the surprisal of each of `values`: positive, and strictly increasing in the value."""
        surprisals = -np.log(FALSE_ALARM_RATES[::-1])
        # The slope separates equal thresholds, so that a value that normal data often has maps to the lowest of them.
        thresholds = self.thresholds[index].cpu().numpy()[::-1] + _MIN_BODY_SLOPE * surprisals
        tail_scale = np.polyfit(surprisals[-10:], thresholds[-10:], 1)[0]
        result = np.interp(values, thresholds, surprisals) + (values - thresholds[-1]).clip(min=0) / tail_scale
        return (result / (1 + (thresholds[0] - values).clip(min=0) / tail_scale)).astype(np.float32)
