"""The input and the result of fitting a detector, for every preset."""

from typing import NamedTuple, TypedDict

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError
from hf_ts.models.anomaly_detection import AnomalyDetectionModel
from hf_ts.models.report import TrainingReport
from hf_ts.tasks.encoder_initialization import check_channels

MIN_ROWS = 50


class TrainingData(NamedTuple):
    """
    Attributes:
        series: Series that are not empty.
        id_hashes: `(series,)` hashes of their ids, or None.
        mostly_normal: Whether the series may contain anomalies, which the fit must exclude.
        row_count: Rows that have a value.
    """

    series: SeriesSet
    id_hashes: np.ndarray | None
    mostly_normal: bool
    row_count: int


class DetectorRun(TypedDict, total=False):
    """The `run` section of a detector's report.

    Attributes:
        steps, best_step: Training steps, and the step whose weights were kept.
        context: Rows in a window.
        validation_rows: Held-out rows whose scores determine the thresholds.
        excluded_rows: Outliers that `mostly_normal` excluded from the fit.
    """

    steps: int
    best_step: int
    context: int
    validation_rows: int
    excluded_rows: int


class DetectorFit(NamedTuple):
    """A model with its thresholds, and the sections of its report."""

    model: AnomalyDetectionModel
    report: TrainingReport


def prepare_training_data(
    series: SeriesSet, id_hashes: np.ndarray | None, names: list[str] | None, mostly_normal: bool, source: str
) -> TrainingData:
    """Validate `series` and drop the empty ones. `names` label the channels and `source` the data in messages."""
    check_channels(series, names)
    if (row_count := int((~np.isnan(series.values).all(1)).sum())) < MIN_ROWS:
        raise InputError(f"{source} has {row_count} rows with values, but a detector needs at least {MIN_ROWS}.")
    id_hashes = None if id_hashes is None else id_hashes[series.lengths > 0]
    return TrainingData(SeriesSet(series.values, np.unique(series.offsets)), id_hashes, mostly_normal, row_count)
