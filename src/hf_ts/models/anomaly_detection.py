"""The base classes of the anomaly detectors: thresholds, per-series normalization and local state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.peaks_over_threshold import FALSE_ALARM_RANGE, FALSE_ALARM_RATES
from hf_ts.estimators.series_normalization import KnownSeries, compute_robust_moments, normalize_series
from hf_ts.layers.channel_normalizer import ChannelNormalizer
from hf_ts.layers.normalization import get_observed_mask
from hf_ts.models.configuration import TimeSeriesConfig
from hf_ts.models.modeling_utils import TimeSeriesModel
from hf_ts.models.registry import get_model_class
from hf_ts.validation import check_range

# A score that normal data rarely reaches. Above it, a single row needs no support from its neighbors.
SIGNIFICANT_SCORE = 6.0
_PERSISTENCE_WEIGHT = 3.0
_BATCH_VALUES = 2**17


class AnomalyDetectionConfig(TimeSeriesConfig):
    """The fields that every detector has.

    Args:
        num_channels: Channels of the training data.
        false_alarm_rate: Fraction of normal rows that may score above the threshold.
        scale_each_series: Normalize each series by its own location, scale and error scale, so that series of
            different sizes share a detector. By default it is set if the training series differ in these.
        num_known_series: The most training series whose statistics the local state keeps; None keeps all. Any other
            series is normalized by the statistics of the rows that are scored.
    """

    num_channels: int = 1
    false_alarm_rate: float = 0.001
    scale_each_series: bool = False
    num_known_series: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_range("num_channels", self.num_channels, 1, 100_000)
        check_range("false_alarm_rate", self.false_alarm_rate, *FALSE_ALARM_RANGE)
        if self.num_known_series is not None:
            check_range("num_known_series", self.num_known_series, 0)

    @property
    def normalization_window(self) -> int:
        """Length of the windows from which a series' location and scale are estimated."""
        return self.context_length

    @property
    def min_normalization_length(self) -> int:
        """Rows that a series needs for a reliable estimate of its location and scale."""
        return self.context_length // 4

    @property
    def history_length(self) -> int:
        """Earlier rows that can influence a row's score."""
        return 2 * self.context_length

    @property
    def windows_per_batch(self) -> int:
        """Windows of `context_length` rows in one batch of inference."""
        return max(1, _BATCH_VALUES // (self.context_length * self.num_channels))


@dataclass
class AnomalyDetectionOutput(ModelOutput):
    """
    Attributes:
        loss: The reconstruction loss.
        scores: `(batch, time)`, higher for a more anomalous row.
        reconstruction: `(batch, time, channels)` in the input's units; undefined where the input is missing.
        contributions: `(batch, time, channels)`, largest for the channel that raised a row's score most.
    """

    loss: Tensor | None = None
    scores: Tensor | None = None
    reconstruction: Tensor | None = None
    contributions: Tensor | None = None


class Detection(NamedTuple):
    """
    Attributes:
        scores: `(rows,)`, higher for a more anomalous row.
        channels: `(rows,)` index of the channel that contributed most.
        expected_values: `(rows,)` value that the detector expected in that channel, if it predicts one.
    """

    scores: np.ndarray
    channels: np.ndarray
    expected_values: np.ndarray | None = None


class AnomalyDetectionModel(TimeSeriesModel):
    """Base of the detectors. `detect` scores whole series, and `forward` a batch of windows.

    The modules named in `local_modules` describe the training data, so their buffers are local state: saved in a
    separate file and never pushed. `fit_local_state` builds them from data.

    Attributes:
        thresholds: The score that normal rows exceed at each of `FALSE_ALARM_RATES`.
        has_local_state: False if the model was loaded without its local state.
    """

    local_modules: tuple[str, ...] = ("normalizer", "known_series")
    thresholds: Tensor

    def __init__(self, config: Any, error_shape: tuple[int, ...] = ()) -> None:
        """`error_shape` is the shape of one channel's error scales."""
        super().__init__(config)
        self.normalizer = ChannelNormalizer(config.num_channels)
        self.known_series = KnownSeries(config.num_channels, (config.num_channels, *error_shape))
        self.register_buffer("thresholds", torch.zeros(len(FALSE_ALARM_RATES)))
        self.has_local_state = True

    def post_init(self) -> None:
        for _, module, name, buffer in list(self._iterate_local_buffers()):
            module.register_buffer(name, buffer, persistent=False)
        super().post_init()

    @property
    def threshold(self) -> float:
        """The score above which a row is flagged, at `config.false_alarm_rate`."""
        check_range("false_alarm_rate", rate := self.config.false_alarm_rate, *FALSE_ALARM_RANGE)
        return float(np.interp(np.log(rate), np.log(FALSE_ALARM_RATES), self.thresholds.cpu().numpy()))

    def forward(self, past_values: Tensor, past_observed_mask: Tensor | None = None) -> AnomalyDetectionOutput:
        """Score each window of `(batch, time, channels)` as a series without an id. NaN counts as missing."""
        if past_values.ndim != 3:
            raise InputError(f"`past_values` has shape {tuple(past_values.shape)}, not (batch, time, channels).")
        values = past_values.where(get_observed_mask(past_values, past_observed_mask), torch.nan)
        scores = self.detect(SeriesSet.from_arrays(list(values.detach().double().cpu().numpy()))).scores
        return AnomalyDetectionOutput(scores=self.thresholds.new_tensor(scores).view(values.shape[:2]))

    @torch.no_grad()
    def detect(self, series: SeriesSet, id_hashes: np.ndarray | None = None) -> Detection:
        """Score every row. A series whose hash in `id_hashes` is known is normalized by its training statistics."""
        self.require_local_state()
        self.normalizer.check_channel_count(series.num_channels)
        known_indices = self.known_series(id_hashes, len(series))
        if not self.config.scale_each_series:
            return self._detect(series, known_indices)
        moments, is_known = compute_robust_moments(series, self.config.normalization_window), known_indices >= 0
        moments[:, is_known] = self.known_series.moments.cpu().numpy()[:, known_indices[is_known]]
        series, scale = normalize_series(series, moments)
        detection = self._detect(series, known_indices)
        if detection.expected_values is None:
            return detection
        indices = series.row_series_indices, detection.channels
        return detection._replace(expected_values=moments[0][indices] + scale[indices] * detection.expected_values)

    @torch.no_grad()
    def fit_local_state(self, series: SeriesSet, id_hashes: np.ndarray | None = None) -> None:
        """Fit the modules in `local_modules` to normal `series`, none of them empty, whose ids have `id_hashes`."""
        self.normalizer.check_channel_count(series.num_channels)
        normalized_series, moments = self.normalize_training_series(series)
        self.has_local_state = True
        self.normalizer.fit(normalized_series.values)
        error_scales = self._fit_local_modules(normalized_series)
        if moments is not None and id_hashes is not None:
            is_reliable = (series.lengths >= self.config.min_normalization_length) & np.isfinite(moments).all((0, 2))
            known = np.flatnonzero(is_reliable)[: self.config.num_known_series]
            self.known_series.fit(id_hashes[known], moments[:, known], error_scales[known])

    def normalize_training_series(self, series: SeriesSet) -> tuple[SeriesSet, np.ndarray | None]:
        """Apply `config.scale_each_series`. Returns the series, and their `(2, series, channels)` moments or None."""
        if not self.config.scale_each_series:
            return series, None
        moments = compute_robust_moments(series, self.config.normalization_window)
        return normalize_series(series, moments)[0], moments

    def standardize_channels(self, series: SeriesSet) -> SeriesSet:
        """Apply `normalizer` to every row."""
        return SeriesSet(self.normalizer(torch.tensor(series.values, device=self.device)).cpu().numpy(), series.offsets)

    def require_local_state(self) -> None:
        """Raise `InputError` if the model was loaded without the state that describes normal data."""
        if not self.has_local_state:
            raise InputError(
                "This detector has no local state, which describes its training data and is never pushed. "
                f"Pass earlier, normal rows with {format_option('history')} to rebuild it."
            )

    def get_local_state(self) -> dict[str, Tensor]:
        buffers = {key: buffer for key, _, _, buffer in self._iterate_local_buffers()}
        return buffers if self.has_local_state else {}

    def load_local_state(self, state: dict[str, Tensor]) -> None:
        self.has_local_state = bool(state)
        for key, module, name, buffer in list(self._iterate_local_buffers()) if state else ():
            if not _is_compatible(tensor := state.get(key), buffer):
                raise InputError(f"The local state's {key!r} is missing, damaged or from another detector.")
            setattr(module, name, tensor)

    @classmethod
    def select_class(cls, config: Any) -> Any:
        """Open a detector's checkpoint as the class that its config belongs to."""
        return get_model_class(config) if isinstance(config, AnomalyDetectionConfig) else cls

    def _detect(self, series: SeriesSet, known_indices: np.ndarray) -> Detection:
        """Score series after per-series normalization. `known_indices` are indices into `known_series`, or -1."""
        raise NotImplementedError

    def _fit_local_modules(self, series: SeriesSet) -> np.ndarray:
        """Fit the subclass's own local modules after `normalizer`, and return each series' error scales."""
        return np.ones((len(series), series.num_channels))

    def _iterate_local_buffers(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        """Yield each local buffer's key, its module, its name in that module and its tensor."""
        for prefix, module in self.named_modules():
            if prefix.partition(".")[0] in self.local_modules:
                for name, buffer in module.named_buffers(recurse=False):
                    yield f"{prefix}.{name}", module, name, buffer


def _is_compatible(tensor: Tensor | None, buffer: Tensor) -> bool:
    """Return whether `tensor` can replace an unfitted `buffer`, whose data-dependent dimensions have size 0."""
    if tensor is None or tensor.dtype != buffer.dtype or tensor.ndim != buffer.ndim or not tensor.isfinite().all():
        return False
    return all(size in (0, actual_size) for size, actual_size in zip(buffer.shape, tensor.shape, strict=True))


def add_persistence_scores(series: SeriesSet, scores: np.ndarray, smoothing_length: int) -> np.ndarray:
    """Add to each of `(rows,)` scores a multiple of the lower of its trailing and leading means.

    The lower mean does not raise the neighbors of an anomaly. Scores beyond the ends of a series count as 0.
    """
    if smoothing_length == 1:
        return scores
    radius, rows, totals = smoothing_length // 2, np.arange(len(scores)), np.concatenate([[0], np.cumsum(scores)])
    starts, ends = np.repeat(series.offsets[:-1], series.lengths), np.repeat(series.offsets[1:], series.lengths)
    trailing_sums = totals[1:] - totals[np.maximum(rows - radius, starts)]
    leading_sums = totals[np.minimum(rows + radius + 1, ends)] - totals[:-1]
    means = np.minimum(trailing_sums, leading_sums) / (radius + 1)
    return scores + _PERSISTENCE_WEIGHT * np.maximum(means, scores - SIGNIFICANT_SCORE)
