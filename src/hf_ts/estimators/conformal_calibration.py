"""Split conformal calibration of a forecast's deciles into non-crossing quantiles at any level."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from hf_ts.estimators.stacking import SampleSize
from hf_ts.layers.normalization import NUM_CONTEXT_FEATURES, Window
from hf_ts.layers.quantiles import DECILE_DISTANCES, UPPER_LEVEL, compute_normal_score

_COVERAGE = 2 * UPPER_LEVEL - 1
# Knots are equally spaced in normal scores, which resolves the tails.
_MAX_SCORE, _KNOT_COUNT = 4.0, 81
_KNOTS = np.linspace(-_MAX_SCORE, _MAX_SCORE, _KNOT_COUNT)
_KNOT_LEVELS = np.array([NormalDist().cdf(knot) for knot in _KNOTS])
_NORMAL_DISTANCES = _KNOTS / NormalDist().inv_cdf(UPPER_LEVEL)
_SHORT_HISTORY_WIDTH = 0.3  # A fraction of the absolute mean.
_WIDTH_PRIOR_SCORES = 2.0
_WIDTH_PRIOR_PERIODS = 2.0
_MAX_PERIOD_EFFECT = 0.5  # On the log width.
_SLOPE_REGULARIZATION = 1.0
_SLOPE_PERIOD_REGULARIZATION = 0.1
# As with Student's t, a width that is estimated from few windows must be larger for the same coverage.
_FINITE_SAMPLE_CORRECTION = 0.3
_TAIL_PRIOR_WINDOWS = 5.0


class ConformalCalibration(nn.Module):
    """Scales the distance of each quantile from the median, so that the intervals cover the validation targets.

    The conformity score is the median's error over its distance to the 0.1 or the 0.9 quantile.

    Attributes:
        step_widths: `(horizon,)` multipliers of the distances.
        feature_slopes: Slopes of the log multiplier on `Window.context_features`.
        distances: The score at each of a grid of levels. From -1 to 1 it selects a point between the deciles.
    """

    step_widths: Tensor
    feature_slopes: Tensor
    distances: Tensor

    def __init__(self, prediction_length: int) -> None:
        super().__init__()
        self.register_buffer("step_widths", torch.ones(prediction_length))
        self.register_buffer("feature_slopes", torch.zeros(NUM_CONTEXT_FEATURES))
        self.register_buffer("distances", torch.tensor(_NORMAL_DISTANCES, dtype=torch.float32))

    def forward(self, offsets: Tensor, window: Window, levels: Sequence[float]) -> Tensor:
        """Map `(..., horizon, 9)` offsets of the deciles from the point forecast to `(..., horizon, levels)`."""
        # One or two observed values do not determine a variance.
        min_width = _SHORT_HISTORY_WIDTH * window.mean.abs() * (window.observed_mask.sum(-1, keepdim=True) <= 2)
        return self.compute_offsets(offsets, window.context_features, levels, min_width)

    def compute_offsets(
        self, offsets: Tensor, context_features: Tensor, levels: Sequence[float], min_width: Tensor
    ) -> Tensor:
        """Like `forward`, with a lower bound of `(..., 1)` on the distance from the median to the outer deciles."""
        scores = offsets.new_tensor([compute_normal_score(level) for level in levels])
        positions = ((scores / _MAX_SCORE + 1) / 2).clamp(0, 1) * (_KNOT_COUNT - 1)
        indices, knots = positions.long().clamp(max=_KNOT_COUNT - 2), self.distances.to(offsets.dtype)
        distances = knots[indices].lerp(knots[indices + 1], positions - indices)
        # The fraction of each gap between deciles that lies between the median and the quantile.
        edges = offsets.new_tensor(DECILE_DISTANCES)[:, None]
        fractions = ((distances - edges[:-1]) / edges.diff(dim=0)).clamp(0, 1) - 1.0 * (edges[:-1] < -1e-9)
        widths = offsets.diff().clamp(min=0) @ (fractions.abs() * distances.abs().clamp(min=1))
        widths = widths * ((context_features @ self.feature_slopes).exp()[..., None] * self.step_widths)[..., None]
        return offsets[..., 4:5] + widths.maximum(min_width[..., None] * distances.abs()) * distances.sign()

    def fit(
        self,
        targets: np.ndarray,
        deciles: np.ndarray,
        non_negative: np.ndarray,
        context_features: np.ndarray,
        size: SampleSize,
        is_precalibrated: bool = False,
    ) -> None:
        """Set the buffers from validation windows. They are unchanged if no interval has a width.

        Args:
            targets: `(windows, horizon)`, NaN where missing.
            deciles: `(windows, horizon, 9)` uncalibrated forecasts.
            non_negative: `(windows, 1)`, True where `deciles` were clipped at 0.
            context_features: `(windows, NUM_CONTEXT_FEATURES)`.
            is_precalibrated: Whether the deciles are roughly calibrated already, as a pretrained model's are.
        """
        errors = targets - deciles[..., 4]
        widths = np.abs(np.where(errors < 0, deciles[..., 0], deciles[..., -1]) - deciles[..., 4])
        scores = errors / np.where(widths > 0, widths, np.nan)
        windows, steps = np.nonzero(np.isfinite(scores))
        if not len(windows):
            return
        scores = scores[windows, steps].clip(-1e6, 1e6)
        # No target is below a lower decile of 0, so such an interval misses only on one side.
        coverage = _COVERAGE + (1 - UPPER_LEVEL) * (non_negative & (deciles[..., 0] == 0))[windows, steps].mean()
        log_steps = np.log(np.arange(1, errors.shape[1] + 1))
        inputs = np.column_stack([log_steps[steps], context_features[windows]])
        center = inputs.mean(0)
        slopes = _fit_width_slopes(np.abs(scores), inputs - center, coverage, size)
        scores = scores / np.exp((inputs - center) @ slopes)
        radius = max(np.quantile(np.abs(scores), coverage), 1e-6)

        # The scores of one window are correlated, and count as the square root of their number.
        score_count = size.window_count * len(log_steps) ** 0.5
        log_width = np.log(radius) * score_count / (score_count + _WIDTH_PRIOR_SCORES)
        if is_precalibrated:  # A moderate correction from few periods mostly reflects how hard those periods were.
            prior_weight = _WIDTH_PRIOR_PERIODS / (_WIDTH_PRIOR_PERIODS + size.period_count)
            log_width -= prior_weight * np.clip(log_width, -_MAX_PERIOD_EFFECT, _MAX_PERIOD_EFFECT)
        log_width += np.log1p(_FINITE_SAMPLE_CORRECTION / (1 + size.window_count))
        self.step_widths.copy_(torch.from_numpy(np.exp(log_width - center @ slopes + slopes[0] * log_steps)))
        self.feature_slopes.copy_(torch.from_numpy(slopes[1:]))
        self.distances.copy_(torch.from_numpy(_fit_tail_distances(scores / radius, size)))


def _fit_width_slopes(magnitudes: np.ndarray, inputs: np.ndarray, level: float, size: SampleSize) -> np.ndarray:
    """Regress the `level` quantile of log `magnitudes` on `inputs`, by reweighted least squares with a penalty."""
    if not magnitudes.any():
        return np.zeros(inputs.shape[1])
    stride = 1 + len(magnitudes) // 20_000
    inputs = np.column_stack([inputs[::stride], np.ones(len(magnitudes[::stride]))])
    targets = np.log(np.maximum(magnitudes[::stride], 0.01 * np.quantile(magnitudes[magnitudes > 0], level)))
    strength = _SLOPE_REGULARIZATION / size.window_count + _SLOPE_PERIOD_REGULARIZATION / size.period_count
    penalty = np.diag([strength] * (inputs.shape[1] - 1) + [0.0])
    slopes = np.zeros(inputs.shape[1])
    for _ in range(30):
        residuals = targets - inputs @ slopes
        weighted = inputs.T * np.where(residuals > 0, level, 1 - level)
        weighted = weighted / np.abs(residuals).clip(0.02) / len(targets)
        slopes = np.linalg.solve(weighted @ inputs + penalty, weighted @ targets)
    return slopes[:-1]


def _fit_tail_distances(scores: np.ndarray, size: SampleSize) -> np.ndarray:
    """Extend each side beyond its outer decile by the scores' own tail, shrunk toward a normal one."""
    quantiles = np.quantile(scores, _KNOT_LEVELS)
    lower, upper = np.quantile(scores, [1 - UPPER_LEVEL, UPPER_LEVEL])
    empirical = np.where(_KNOTS < 0, quantiles - lower - 1, quantiles - upper + 1)
    weight = size.window_count / (size.window_count + _TAIL_PRIOR_WINDOWS) * (np.abs(_NORMAL_DISTANCES) > 1)
    return weight * empirical + (1 - weight) * _NORMAL_DISTANCES
