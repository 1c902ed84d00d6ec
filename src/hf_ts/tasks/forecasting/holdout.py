"""The split of each series into training and validation rows, and the windows of each split."""

from dataclasses import dataclass

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.data.standardising import is_constant
from hf_ts.data.statistics import compute_series_means, compute_series_stds, naive_errors
from hf_ts.data.windows import Windows
from hf_ts.models.forecasting import ForecastModel

_TARGET_VALIDATION_WINDOWS = 600
_MIN_COMPLETE_WINDOWS = 100
_MIN_LAG_ORIGINS = 20_000


def compute_training_lengths(series: SeriesSet, horizon: int) -> np.ndarray:
    """Return the `(series,)` training row counts.

    The rest is 600 horizons over all series, but at most a fifth of a long series or a third of a short one.
    """
    lengths = series.lengths
    target_rows = horizon * -(-_TARGET_VALIDATION_WINDOWS // (len(series) * series.num_channels))
    max_rows = np.maximum(lengths // 5, np.minimum(3 * horizon, lengths // 3))
    return lengths - np.minimum(target_rows, max_rows)


def compute_loss_scales(series: SeriesSet, loss_unit: str, season_length: int) -> np.ndarray:
    """Return positive `(series, channels)` divisors of the errors, for `ForecastConfig.loss_unit`.

    An undefined or zero scale is replaced by the standard deviation, the mean absolute value or the mean scale.
    """
    if loss_unit == "none":
        return np.ones((len(series), series.num_channels))
    stds = compute_series_stds(series)
    # An exactly periodic series has a naive error of 0, and would otherwise dominate the loss.
    scales = np.maximum(naive_errors(series, season_length), 0.01 * stds) if loss_unit == "naive" else stds
    magnitudes = compute_series_means(series, np.abs(series.values))
    scales = np.where(np.isnan(scales), stds, scales)
    scales = np.where(is_constant(scales, magnitudes), magnitudes, scales)
    return np.where(scales > 0, scales, scales[scales > 0].mean() if (scales > 0).any() else 1.0)


def compute_rmsse_scales(series: SeriesSet, season_length: int) -> np.ndarray:
    """Return positive `(series, channels)` root mean squared errors of seasonal naive, of at least 0.1 deviations."""
    floor = 0.1 * compute_loss_scales(series, "std", season_length)
    errors = naive_errors(series, season_length, power=2)
    return np.where(errors > 0, np.maximum(errors, floor), 10 * floor)


@dataclass
class WindowFactory:
    """Builds the windows on which `model` is trained and validated.

    Attributes:
        loss_scale: `(series, channels)` divisors of the errors.
        origin_span: Use only this many last origins of each series, and sample all series equally often.
        context_length: The number of past steps in a window.
    """

    model: ForecastModel
    loss_scale: np.ndarray
    origin_span: int | None
    context_length: int

    def build_training_windows(self, series: SeriesSet) -> Windows:
        """Return windows that include padded contexts, as series at inference may be shorter than the context."""
        return self._build_windows(series, self._compute_first_origins(series.lengths, 2), series.lengths)

    def build_ridge_windows(self, series: SeriesSet) -> Windows:
        """Return windows with a complete future and, if possible, a complete context: a linear map has no mask."""
        config = self.model.config
        stop = series.lengths - config.prediction_length + 1
        min_history = np.minimum(config.context_length, np.maximum(2, stop // 3))
        return self._build_windows(series, self._compute_first_origins(stop, min_history), stop)

    def build_validation_windows(self, series: SeriesSet, train_lengths: np.ndarray) -> Windows | None:
        """Return the validation windows with a complete future, or all if those are under 100, or None if none."""
        stop = np.maximum(series.lengths - self.model.config.prediction_length, train_lengths) + 1
        windows = self._build_windows(series, train_lengths, np.minimum(stop, series.lengths))
        if len(windows) < _MIN_COMPLETE_WINDOWS:
            windows = self._build_windows(series, train_lengths, series.lengths)
        return windows if len(windows) else None

    def build_lag_windows(self, series: SeriesSet) -> Windows:
        """Return single-channel windows of the longest of: 10 horizons, two long seasons, 20,000 rows."""
        config, seasons = self.model.config, self.model.members["lag_regression"].seasons
        rows_per_series = _MIN_LAG_ORIGINS // (len(series) * series.num_channels)
        span = max(10 * config.prediction_length, int(2 * seasons.long), rows_per_series)
        first = np.maximum(np.minimum(seasons.unit, series.lengths // 2), series.lengths - span).clip(1)
        return self._build_windows(series, first, series.lengths, split_channels=True)

    def _compute_first_origins(self, stop: np.ndarray, min_history: np.ndarray | int) -> np.ndarray:
        return np.maximum(min_history, stop - (self.origin_span or stop))

    def _build_windows(
        self, series: SeriesSet, first: np.ndarray, stop: np.ndarray, split_channels: bool = False
    ) -> Windows:
        return Windows(
            series,
            self.context_length,
            self.model.config.prediction_length,
            first,
            stop,
            split_channels=split_channels or not self.model.network.mixes_channels,
            balanced=self.origin_span is not None,
            loss_scale=self.loss_scale,
        )
