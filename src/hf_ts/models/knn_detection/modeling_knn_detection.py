"""A detector that combines nearest-neighbor distances with the residuals of a Gaussian model."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import binary_opening, minimum_filter1d

from hf_ts.data.segments import iterate_segment_windows
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import compute_series_means
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.error_scaler import ErrorScaler
from hf_ts.estimators.gaussian_detector.detector import GaussianDetector
from hf_ts.estimators.knn_detector.detector import KnnDetector, KnnInput, WindowSearch, compute_window_means
from hf_ts.estimators.knn_detector.representations import REPRESENTATIONS
from hf_ts.estimators.knn_detector.window_grid import MAX_CELLS_PER_WINDOW
from hf_ts.estimators.outlier_segments import find_outlier_rows, split_for_outlier_search
from hf_ts.estimators.peaks_over_threshold import FALSE_ALARM_RATES, PeaksOverThreshold, TailModel
from hf_ts.models.anomaly_detection import AnomalyDetectionModel, Detection
from hf_ts.models.knn_detection.configuration_knn_detection import KnnAnomalyDetectionConfig
from hf_ts.models.knn_detection.scores import UNSUPPORTED_LIMIT, Surprisals, combine_surprisals
from hf_ts.models.winots.encoder import WinoTSEncoder

MIN_SCORED_ROWS = 16
_GAUSSIAN_BLOCKS = 8
_OUTLIER_ROUNDS = 2
# Lower bounds of error scales: of the Gaussian errors, in conditional standard deviations, and of all distances.
_MIN_POINT_SCALE, _MIN_DISTANCE_SCALE = 0.1, 0.01
_PATTERN_TAIL, _LOG_ERROR_TAIL, _POINT_TAIL = (
    TailModel(32, 0.04, max_body_ratio=1.5),
    TailModel(8, 0.15),
    TailModel(8, 0.4, fit_shape=True),
)
# Lower bound of the scale of residuals, as a fraction of the noise.
_MIN_RESIDUAL_FRACTION = 0.6
# A Gaussian error of this many conditional standard deviations, in at most 2 consecutive rows, is a spike.
_SPIKE_ERROR = 6.0
# Eroded errors have a floor, which understates their spread in the search for outliers.
_ERODED_OUTLIER_WEIGHT = 0.5
# Weights of the log residuals in the pattern statistic, and of the clipped level surprisal in its surprisal.
_RESIDUAL_WEIGHT, _LEVEL_WEIGHT, _LEVEL_RANGE = 0.1, 0.5, (4.0, 14.0)
# Subtracted from a local surprisal that flags a row by itself, since several are tested at once.
_GAUSSIAN_MARGIN, _RESIDUAL_MARGIN = 3.0, 4.0


class _GaussianPass(NamedTuple):
    """
    Attributes:
        inputs: The standardized and imputed series.
        point_errors: `(rows, channels)` absolute errors, in conditional standard deviations.
        residuals: `(rows, channels)` each value minus its prediction, in standardized units.
        level: `(rows,)` logarithm of the Mahalanobis distance.
        level_channels: `(rows,)` channel that contributes most to it.
    """

    inputs: KnnInput
    point_errors: np.ndarray
    residuals: np.ndarray
    level: np.ndarray
    level_channels: np.ndarray


class _ChannelStatistics(NamedTuple):
    """
    Attributes:
        pattern: `(rows,)` squared positive part of the mean log distance of all windows that contain a row.
        local: `(rows,)` errors that are high only within an anomaly: the eroded log distance of the shortest
            windows, the Gaussian error, and the eroded log residual of each search.
        residuals: The `(cells,)` residuals of each search.
        error_scales: `(series, kinds)` by which the errors were divided.
    """

    pattern: np.ndarray
    local: list[np.ndarray]
    residuals: list[np.ndarray]
    error_scales: np.ndarray


class KnnForAnomalyDetection(AnomalyDetectionModel):
    """Scores a row by its surprisal: the negative log-probability that a normal row is at least as anomalous.

    All that is fitted to data is local state, so a pushed checkpoint holds only the config and any encoder.

    Attributes:
        excluded_row_count: Outlying rows that the last `fit_local_state` excluded.
        validation_errors: Its mean absolute residuals from the held-out neighbors (`knn`) and from the `mean`.
    """

    config_class = KnnAnomalyDetectionConfig
    local_modules = (
        *AnomalyDetectionModel.local_modules,
        *("gaussian", "knn", "error_scaler", "pattern_tail", "level_tail", "local_tails"),
    )

    def __init__(self, config: KnnAnomalyDetectionConfig) -> None:
        search_count = len(config.search_lengths)
        distance_count = search_count * (len(REPRESENTATIONS) + 1) + (config.encoder_config is not None)
        super().__init__(config, (1 + distance_count,))
        self.gaussian = GaussianDetector(config.num_channels, config.context_length, _GAUSSIAN_BLOCKS)
        self.knn = KnnDetector(config.num_channels, config.num_references)
        self.error_scaler = ErrorScaler(
            config.num_channels, [_MIN_POINT_SCALE] + [_MIN_DISTANCE_SCALE] * distance_count
        )
        self.pattern_tail, self.level_tail = PeaksOverThreshold(), PeaksOverThreshold()
        self.local_tails = PeaksOverThreshold(config.num_channels, 2 + search_count)
        self.encoder = None if config.encoder_config is None else WinoTSEncoder(config.encoder_config)
        self.thresholds.copy_(torch.from_numpy(-np.log(FALSE_ALARM_RATES)))
        self.has_local_state, self.excluded_row_count = False, 0
        self.validation_errors: dict[str, float] = {}
        self.post_init()

    @property
    def device(self) -> torch.device:
        """The base class reads the device and the dtype from a parameter, but this model may have none."""
        return self.thresholds.device

    @property
    def dtype(self) -> torch.dtype:
        return self.thresholds.dtype

    def _detect(self, series: SeriesSet, known_indices: np.ndarray) -> Detection:
        self._check_lengths(series)
        row_count, correction = len(series.values), math.log(series.num_channels)  # Bonferroni, over the channels.
        gaussian_pass = self._apply_gaussian(self.standardize_channels(series))
        searches, level = self._prepare_searches(gaussian_pass.inputs), self.level_tail((), gaussian_pass.level)
        pattern, window, point, residual, local = np.zeros((5, row_count), np.float32)
        # The residuals of the other searches respond to any small change of level, so they flag no row by themselves.
        direct_kinds = [2, -1] if self.config.cycle_length else [2]
        mean_residuals = np.zeros((len(direct_kinds), row_count), np.float32)
        channels, expected = np.zeros(row_count, np.int32), np.zeros(row_count)
        for channel, statistics in enumerate(self._iterate_statistics(gaussian_pass, searches, known_indices)):
            surprisals = np.array(
                [self.local_tails((channel, kind), each) for kind, each in enumerate(statistics.local)]
            )
            pattern += statistics.pattern
            np.maximum(window, surprisals[0], out=window)
            np.maximum(point, surprisals[1], out=point)
            np.maximum(residual, surprisals[2:].max(0), out=residual)
            mean_residuals += surprisals[direct_kinds] / series.num_channels
            highest = np.maximum(surprisals.max(0), (level + correction) * (gaussian_pass.level_channels == channel))
            rows = np.flatnonzero(highest >= local)
            local[rows], channels[rows] = highest[rows], channel
            # The Gaussian prediction is the most accurate one, but it follows an anomaly that lasts.
            sources = surprisals[1:, rows].argmax(0) * (highest[rows] > UNSUPPORTED_LIMIT)
            expected[rows] = gaussian_pass.inputs.series.values[rows, channel]
            expected[rows[sources == 0]] -= gaussian_pass.residuals[rows[sources == 0], channel]
            for source, (search, residuals) in enumerate(zip(searches, statistics.residuals, strict=True), 1):
                expected[rows[sources == source]] -= search.grid.expand_cells(residuals, rows[sources == source])
        window, residual, gaussian = window - correction, residual - correction, np.maximum(point - correction, level)
        direct = np.maximum(gaussian - _GAUSSIAN_MARGIN, mean_residuals.max(0) - _RESIDUAL_MARGIN)
        pattern = self.pattern_tail((), np.sqrt(pattern)) + _LEVEL_WEIGHT * (
            level.clip(*_LEVEL_RANGE) - _LEVEL_RANGE[0]
        )
        scores = combine_surprisals(
            series, Surprisals(pattern, window, residual, gaussian, direct), self.config.window_lengths[-1]
        )
        loc, scale = (buffer.cpu().numpy()[channels] for buffer in (self.normalizer.loc, self.normalizer.scale))
        return Detection(scores.astype(np.float64), channels, loc + scale * expected)

    def _fit_local_modules(self, series: SeriesSet) -> np.ndarray:
        excluded_mask = np.zeros(len(series.values), dtype=bool)
        for _ in range(_OUTLIER_ROUNDS * self.config.exclude_outliers):
            excluded_mask |= self._find_outlier_rows(series, excluded_mask)
            if not excluded_mask.any():
                break
        self.excluded_row_count = int((excluded_mask & ~np.isnan(series.values).all(1)).sum())
        gaussian_pass, standardized = self._fit_estimators(series, excluded_mask)
        observed_mask, searches = gaussian_pass.inputs.observed_mask, self._prepare_searches(gaussian_pass.inputs)
        pattern, error_scales, neighbor_errors = np.zeros(len(series.values), np.float32), [], []
        for channel, statistics in enumerate(self._iterate_statistics(gaussian_pass, searches, None)):
            pattern += statistics.pattern
            error_scales.append(statistics.error_scales)
            rows = np.flatnonzero(observed_mask[:, channel])
            neighbor_errors.append(np.abs(searches[0].grid.expand_cells(statistics.residuals[0], rows)).mean())
            for kind, values in enumerate(statistics.local):
                self.local_tails.fit((channel, kind), values[rows], _POINT_TAIL if kind == 1 else _LOG_ERROR_TAIL)
        self.pattern_tail.fit((), np.sqrt(pattern[observed_mask.any(1)]), _PATTERN_TAIL)
        self.level_tail.fit((), gaussian_pass.level[observed_mask.any(1)], _LOG_ERROR_TAIL)
        self.gaussian.add_level_drift(standardized)  # After the tail's fit, which would cancel it.
        mean_errors = np.nanmean(np.abs(standardized.values), 0)
        self.validation_errors = {"knn": float(np.mean(neighbor_errors)), "mean": float(mean_errors.mean())}
        return np.stack(error_scales, 1)

    def _fit_estimators(self, series: SeriesSet, excluded_mask: np.ndarray) -> tuple[_GaussianPass, SeriesSet]:
        """Fit to the rows outside `excluded_mask`. Returns their Gaussian pass and their standardized values."""
        # A channel that has values only in the excluded rows keeps them.
        mask = excluded_mask[:, None] & ~np.isnan(series.values[~excluded_mask]).all(0)
        self.normalizer.fit(np.where(mask, np.nan, series.values))
        standardized = self.standardize_channels(series)
        row_hashes = _hash_rows(standardized.values)  # Of all rows, as they will be when they are scored.
        standardized.values[mask] = np.nan
        self.gaussian.fit(standardized)
        gaussian_pass = self._apply_gaussian(standardized)
        inputs = gaussian_pass.inputs._replace(row_hashes=row_hashes)
        self.knn.fit(inputs, max(self.config.search_lengths))
        return gaussian_pass._replace(inputs=inputs), standardized

    def _find_outlier_rows(self, series: SeriesSet, excluded_mask: np.ndarray) -> np.ndarray:
        """Fit without the rows in `excluded_mask`, and return a mask of the rows that are outliers under that fit."""
        gaussian_pass, _ = self._fit_estimators(series, excluded_mask)
        if excluded_mask.any():
            gaussian_pass = self._apply_gaussian(self.standardize_channels(series))
        segments, searches = (
            split_for_outlier_search(gaussian_pass.inputs.series),
            self._prepare_searches(gaussian_pass.inputs),
        )
        # A long shift has nearest neighbors in itself and widens the Gaussian model, but it is far from the median.
        means = compute_series_means(segments, segments.values)
        shifts = np.abs(means - np.median(means, 0))

        def iterate_row_statistics() -> Iterator[np.ndarray]:
            yield gaussian_pass.level
            for channel, statistics in enumerate(self._iterate_statistics(gaussian_pass, searches, None)):
                window, point, *residuals = statistics.local
                yield _compute_log_ratios(point)
                window = minimum_filter1d(window, 2 * searches[0].grid.length)  # In sparse data, most windows are rare.
                yield from (_ERODED_OUTLIER_WEIGHT * values for values in (window, *residuals))
                yield np.repeat(shifts[:, channel], segments.lengths)

        return find_outlier_rows(segments, iterate_row_statistics())

    def _apply_gaussian(self, series: SeriesSet) -> _GaussianPass:
        """Run the Gaussian model over standardized series."""
        shape, length, batch_size = series.values.shape, self.config.context_length, self.config.windows_per_batch
        imputed, point_errors, residuals = (np.empty(shape, np.float32, order="F") for _ in range(3))
        level, level_channels = np.empty(shape[0], np.float32), np.empty(shape[0], np.int32)
        for rows, mask, batch in iterate_segment_windows(series, length, length // 8, batch_size, self.device):
            values = batch["past_values"].permute(2, 0, 1).contiguous()
            output = self.gaussian(values.nan_to_num(), ~values.isnan())
            errors = torch.maximum(output.point_energies.sqrt(), (output.block_errors / self.gaussian.block_std).abs())
            for target, source in (imputed, output.imputed), (point_errors, errors), (residuals, output.block_errors):
                target[rows] = source.permute(1, 2, 0).cpu().numpy()[mask]
            values = torch.from_numpy(series.values[rows]).to(self.device)
            distances, terms = self.gaussian.compute_level_distances(values, ~values.isnan())
            level[rows] = _compute_log_ratios(distances.clamp(min=0).sqrt().cpu().numpy())
            level_channels[rows] = terms.argmax(-1).cpu().numpy()
        spike_mask = point_errors > _SPIKE_ERROR
        spike_mask &= ~binary_opening(spike_mask, np.ones((3, 1), dtype=bool))
        inputs = KnnInput(
            SeriesSet(imputed, series.offsets),
            imputed - residuals * spike_mask,
            ~np.isnan(series.values),
            _hash_rows(series.values),
        )
        return _GaussianPass(inputs, point_errors, residuals, level, level_channels)

    def _prepare_searches(self, inputs: KnnInput) -> list[WindowSearch]:
        return [self.knn.prepare_search(inputs, length) for length in self.config.search_lengths]

    def _iterate_statistics(
        self, gaussian_pass: _GaussianPass, searches: list[WindowSearch], known_indices: np.ndarray | None
    ) -> Iterator[_ChannelStatistics]:
        """Yield each channel's statistics. If `known_indices` is None, first fit `error_scaler` to the channel."""
        inputs, scale_count = gaussian_pass.inputs, len(self.config.window_lengths)
        embedding_index = self.config.embedding_index
        for channel, is_stationary in enumerate(self.gaussian.is_stationary.tolist()):
            point_errors = np.where(inputs.observed_mask[:, channel], gaussian_pass.point_errors[:, channel], np.nan)
            errors, counts, all_matches, residual_kinds = [point_errors], [inputs.series.lengths], [], []
            for index, search in enumerate(searches):
                embed = self._embed_windows if index == embedding_index else None
                # The search for the long cycle compares only its shape.
                matches = self.knn(inputs, search, channel, is_stationary and index < scale_count, embed)
                all_matches.append(matches)
                residual_kinds.append(len(errors))
                errors += [matches.cell_errors, *np.where(matches.weights > 0, matches.distances, np.nan)]
                counts += [search.grid.cell_counts, *[search.grid.window_counts] * len(matches.distances)]
            error_scales = self._get_error_scales(channel, errors, counts, known_indices)
            # The centered distance of the shortest windows measures the noise, and a shift within it is normal.
            noise = error_scales[:, 2:3] / math.sqrt(min(searches[0].grid.length, MAX_CELLS_PER_WINDOW))
            error_scales[:, residual_kinds] = np.maximum(
                error_scales[:, residual_kinds], _MIN_RESIDUAL_FRACTION * noise
            )
            ratios = (
                np.nan_to_num(values / np.repeat(scales.astype(np.float32), count), nan=1.0)
                for values, count, scales in zip(errors, counts, error_scales.T, strict=True)
            )
            local, window_scores = [next(ratios)], []
            for search, matches in zip(searches, all_matches, strict=True):
                local.append(search.grid.erode_cells(_compute_log_ratios(next(ratios))).clip(min=0))
                log_distances = [_compute_log_ratios(next(ratios)) for _ in matches.distances]
                window_scores.append(np.mean(log_distances, 0) * matches.weights)
                if search is searches[0]:
                    # A window with a spike is left to the Gaussian error, or two spikes would flag the rows between.
                    spike_mask = inputs.despiked_values[:, channel] != inputs.series.values[:, channel]
                    weights = matches.weights * (
                        compute_window_means(spike_mask, search.grid.starts, search.grid.length) == 0
                    )
                    local.insert(0, search.grid.erode_windows(np.max(log_distances, 0) * weights))
            means = [searches[index].grid.average_over_windows(window_scores[index]) for index in range(scale_count)]
            pattern = np.mean(means, 0) + _RESIDUAL_WEIGHT * np.mean(local[2 : 2 + scale_count], 0)
            pattern = np.square(np.logaddexp(0, 10 * pattern) / 10)  # A soft positive part keeps low values in order.
            yield _ChannelStatistics(pattern, local, [matches.residuals for matches in all_matches], error_scales)

    def _get_error_scales(
        self, channel: int, errors: list[np.ndarray], counts: list[np.ndarray], known_indices: np.ndarray | None
    ) -> np.ndarray:
        if known_indices is None:
            self.error_scaler.fit(channel, errors)
        scales = self.error_scaler(channel, errors, counts, separately=self.config.scale_each_series)
        if self.config.scale_each_series:
            # Every error is biased in a series that is too short to normalize.
            scales[counts[0] < self.config.min_normalization_length] = np.inf
        if known_indices is not None:
            is_known = known_indices >= 0
            scales[is_known] = self.known_series.error_scales[:, channel].cpu().numpy()[known_indices[is_known]]
        return scales

    def _embed_windows(self, windows: np.ndarray) -> np.ndarray:
        assert self.encoder is not None
        batches = torch.from_numpy(windows).to(self.device)[..., None].split(256)
        return torch.cat([self.encoder.eval()(batch).pooler_output[:, 0] for batch in batches]).cpu().numpy()

    def _check_lengths(self, series: SeriesSet) -> None:
        """Refuse series that are all too short to compare, and warn of any that is shorter than the longest window."""
        min_length, max_length = min(MIN_SCORED_ROWS, self.config.window_lengths[0]), self.config.window_lengths[-1]
        remedy = f"Pass the preceding rows with {format_option('history')}."
        if (length := series.lengths.max()) < min_length:
            raise InputError(f"The detector needs at least {min_length} rows of a series, but got {length}. {remedy}")
        if short_count := int((series.lengths < max_length).sum()):
            warnings.warn(
                f"{short_count:,} of {len(series):,} series have fewer than the {max_length:,} rows that the detector "
                f"compares, so a row that is not flagged may still be anomalous. {remedy}",
                stacklevel=2,
            )


def _compute_log_ratios(ratios: np.ndarray) -> np.ndarray:
    """Return a shifted logarithm that is 0 for a ratio of 1, and finite for a ratio of 0."""
    return np.log((ratios + 0.5) / 1.5)


def _hash_rows(values: np.ndarray) -> np.ndarray:
    # Rounding to float32 removes the differences that writing and reading a file can cause.
    return pd.util.hash_pandas_object(pd.DataFrame(values.astype(np.float32)), index=False).to_numpy().view(np.int64)
