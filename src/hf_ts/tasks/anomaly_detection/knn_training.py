"""Fitting of the default detector: settings from the data, an optional encoder, then the local state."""

import math
from typing import Any

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.data.standardising import compute_series_moments
from hf_ts.data.statistics import choose_season, compute_series_means
from hf_ts.errors import InputError, format_option
from hf_ts.models.knn_detection import KnnAnomalyDetectionConfig, KnnForAnomalyDetection
from hf_ts.models.knn_detection.configuration_knn_detection import round_window_length
from hf_ts.models.winots import WinoTSModel
from hf_ts.tasks.anomaly_detection.training import DetectorFit, DetectorRun, TrainingData
from hf_ts.tasks.run_context import RunContext

_WINDOW_LENGTHS = (32, 128, 512)
_MAX_CYCLE_LENGTH = 1440  # A day of minutes.
_CONTEXT_RANGE = (64, 384)
# Budgets over all channels: entries of the Gaussian model, and reference windows at one length.
_GAUSSIAN_ENTRIES, _TOTAL_REFERENCES = 2**21, 2**14
_REFERENCE_RANGE = (256, 2048)


def fit_knn_detector(run_context: RunContext, data: TrainingData) -> DetectorFit:
    """Choose the settings from the data, load any encoder, and fit the local state."""
    series = data.series
    fixed: dict[str, Any] = {"num_channels": series.num_channels, "exclude_outliers": data.mostly_normal}
    if conflicts := sorted(run_context.settings.keys() & fixed.keys()):
        raise InputError(f"{format_option(conflicts[0])} follows from the data and cannot be set. Omit it.")
    source = None if run_context.init is None else run_context.load_init(WinoTSModel)
    if source is not None:
        fixed["encoder_config"] = source.config.to_encoder_config()
    config = run_context.begin_run(KnnAnomalyDetectionConfig, _choose_fields(series) | fixed, {}, series)
    _check_window_lengths(config, series)
    model = KnnForAnomalyDetection(config).to(run_context.device)
    if source is not None:
        model.encoder.load_state_dict(source.encoder.state_dict())
    model.fit_local_state(series, data.id_hashes)
    run = DetectorRun(
        steps=0,
        best_step=0,
        context=config.window_lengths[-1],
        validation_rows=data.row_count - model.excluded_row_count,
        excluded_rows=model.excluded_row_count,
    )
    validation = [{"model": name, "standardized_mae": error} for name, error in model.validation_errors.items()]
    components = ["knn", "gaussian"] + ["winots"] * (source is not None)
    return DetectorFit(model, {"components": components, "run": run, "validation": validation})


def _check_window_lengths(config: KnnAnomalyDetectionConfig, series: SeriesSet) -> None:
    """Refuse settings under which a training window would have no other to be compared with."""
    if (length := config.window_lengths[-1]) > max(8, min(series.lengths.max(), len(series.values) // 3)):
        raise InputError(
            f"{format_option('window_lengths')} includes {length:,}, but the training data must have a series of that "
            "length, and at least 3 times as many rows in all."
        )
    if config.cycle_length > series.lengths.max() // 2:
        raise InputError(
            f"{format_option('cycle_length')} is {config.cycle_length:,}, but it must be at most half "
            "of the longest series."
        )


def _choose_fields(series: SeriesSet) -> dict[str, Any]:
    median_length = int(np.median(np.repeat(series.lengths, series.lengths)))
    # A training window needs others that do not overlap it.
    usable_length = min(len(series.values) // 4, median_length // 2)
    max_length = round_window_length(min(usable_length, _WINDOW_LENGTHS[-1]))
    window_lengths = [length for length in _WINDOW_LENGTHS if length <= max_length]
    if not window_lengths or max_length >= 2 * window_lengths[-1]:
        window_lengths.append(max_length)
    context_length = min(
        np.clip(6 * choose_season(series, ()), *_CONTEXT_RANGE).item(),
        len(series.values) // 8,
        median_length // 3,
        math.isqrt(_GAUSSIAN_ENTRIES // series.num_channels),
    )
    return {
        "window_lengths": window_lengths,
        "cycle_length": min(usable_length // 2, _MAX_CYCLE_LENGTH) * (usable_length >= _WINDOW_LENGTHS[-1] * 3 // 4),
        "context_length": max(16, context_length // 8 * 8),
        "num_references": int(np.clip(_TOTAL_REFERENCES // series.num_channels, *_REFERENCE_RANGE)),
        "scale_each_series": _need_separate_scales(series),
    }


def _need_separate_scales(series: SeriesSet) -> bool:
    """Return whether, in any channel, the series' means, standard deviations or noise levels differ widely."""
    if len(series) == 1:
        return False
    means, stds = compute_series_moments(series)
    min_std = np.nanmin(stds, 0)
    means_differ = np.nanmax(means, 0) - np.nanmin(means, 0) > min_std / 2 + 1e-12 * np.nanmax(np.abs(means), 0)
    # Third differences keep the noise and remove most of a cycle.
    differences = np.diff(series.values, 3, axis=0, prepend=np.full((3, series.num_channels), np.nan))
    differences[series.row_positions < 3] = np.nan
    noise = compute_series_means(series, np.abs(differences))
    noise_differs = np.fmax.reduce(noise) > 2 * np.fmin.reduce(noise) + 1e-6 * min_std
    return bool((means_differ | noise_differs | (np.nanmax(stds, 0) > 1.5 * min_std)).any())
