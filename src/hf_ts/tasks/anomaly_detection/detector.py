"""`AnomalyDetector`: a table of series in, a score and a flag for every row out."""

import re
import warnings
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd

from hf_ts.data.reading import read_table
from hf_ts.data.series import SeriesSet
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.series_normalization import hash_series_ids
from hf_ts.models.anomaly_detection import Detection
from hf_ts.models.winots import WinoTSForAnomalyDetection
from hf_ts.tasks.anomaly_detection.history import join_history
from hf_ts.tasks.anomaly_detection.presets import PRESETS
from hf_ts.tasks.anomaly_detection.training import prepare_training_data
from hf_ts.tasks.base import ReadingKeywords, Task, build_read_options
from hf_ts.tasks.channels import align_channels
from hf_ts.validation import check_reserved_columns

RESULT_COLUMNS = ("score", "is_anomaly", "top_column", "expected")


class AnomalyDetector(Task):
    """Models normal data without labels, and scores how far each row of a table deviates from it.

    Its options are those of `Task`. The setting `false_alarm_rate` determines the threshold.
    """

    # Its `from_pretrained` opens the checkpoint of any detector class.
    model_class = WinoTSForAnomalyDetection

    @property
    def threshold(self) -> float:
        """The score above which a row is flagged. It follows `model.config.false_alarm_rate`."""
        return self.model.threshold

    def fit(
        self,
        df: Any,
        *,
        mostly_normal: bool = False,
        id_column: Any = None,
        timestamp_column: Any = None,
        target: Any = None,
        **reading: Unpack[ReadingKeywords],
    ) -> Self:
        """Fit the detector to a frame, a dataset or a file. The column and reading keywords are `Forecaster.fit`'s.

        Args:
            mostly_normal: Exclude outlying rows from the fit, as is necessary if `df` is also the table to score.
                Otherwise every row counts as normal.
        """
        columns = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        return self.fit_table(read_series(df, None, **columns, **reading), mostly_normal=mostly_normal)

    def predict_df(
        self,
        df: Any,
        *,
        history: Any = None,
        id_column: Any = None,
        timestamp_column: Any = None,
        target: Any = None,
        **reading: Unpack[ReadingKeywords],
    ) -> pd.DataFrame:
        """Score every row of a frame, a dataset or a file.

        Args:
            history: Earlier rows of the same series, which are context and are not scored. A detector that was loaded
                without its local state rebuilds that state from them, for this call only.

        Returns:
            The id and time columns, `score`, `is_anomaly`, `top_column` if there are several columns, and `expected`
            if the detector predicts values.
        """
        keywords = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target, **reading}
        schema = self.model.config.trained_on
        history_table = None if history is None else read_series(history, schema, **keywords)
        return self.predict_table(read_series(df, schema, **keywords), history_table)

    def fit_table(self, table: SeriesTable, *, mostly_normal: bool = False) -> Self:
        """Like `fit`, for the result of `read_series`."""
        self.reading_summary = table.summary
        self.fit_series(table.series, mostly_normal=mostly_normal, names=table.target_names, ids=table.ids)
        self.model.config.trained_on = table.get_schema()
        return self

    def predict_table(self, table: SeriesTable, history: SeriesTable | None = None) -> pd.DataFrame:
        """Like `predict_df`, for results of `read_series`."""
        self.reading_summary = table.summary
        if history is not None and not self.model.has_local_state:
            return self._copy_with_local_state(self._align_table(history)).predict_table(table, history)
        table = self._align_table(table)
        series, rows = table.series, np.flatnonzero(table.present)
        result = table.get_keys(series.row_series_indices[rows], series.row_positions[rows])
        if history is not None:
            series, scored_rows = self._add_history(table, self._align_table(history))
            rows = scored_rows[rows]
        detection = self.detect_series(series, table.ids)
        result["score"] = detection.scores[rows]
        result["is_anomaly"] = result["score"] > self.threshold
        if series.num_channels > 1:
            result["top_column"] = pd.Categorical.from_codes(detection.channels[rows], table.target_names)
        if detection.expected_values is not None:
            result["expected"] = detection.expected_values[rows]
        return result

    def fit_series(
        self,
        series: SeriesSet,
        *,
        mostly_normal: bool = False,
        names: list[str] | None = None,
        ids: pd.DataFrame | None = None,
    ) -> Self:
        """Like `fit`, for arrays. `names` label the channels in messages, and `ids` has a row for each series."""
        data = prepare_training_data(series, hash_series_ids(ids), names, mostly_normal, "The training data")
        model, report = PRESETS[self.preset](self.build_run_context(), data)
        summary = {"series": len(data.series), "channels": series.num_channels, "rows": data.row_count}
        self.finish_run(model, data=summary, **report)
        return self

    def score_series(self, series: SeriesSet, ids: pd.DataFrame | None = None) -> np.ndarray:
        """Return the `(rows,)` scores of `detect_series`."""
        return self.detect_series(series, ids).scores

    def detect_series(self, series: SeriesSet, ids: pd.DataFrame | None = None) -> Detection:
        """Score arrays. A series whose row in `ids` occurred in training is normalized by its training statistics."""
        if np.nanmax(np.abs(series.values), initial=0) >= 1e150:
            raise InputError("The data holds a value that is infinite or beyond 1e150. Correct or remove it.")
        detection = self.model.detect(series, hash_series_ids(ids))
        if not np.isfinite(detection.scores).all():
            raise InputError("Some scores are not finite. Check that the data has the scale of the training data.")
        return detection

    def count_known_series(self, ids: pd.DataFrame) -> int:
        """Return how many of the series with these `ids` have statistics in the detector's local state."""
        return int((self.model.known_series(hash_series_ids(ids), len(ids)) >= 0).sum())

    def _align_table(self, table: SeriesTable) -> SeriesTable:
        series, names = align_channels(table.series, table.target_names, self.model.config.trained_on)
        return replace(table, series=series, target_names=names or [])

    def _copy_with_local_state(self, history: SeriesTable) -> Self:
        """Return a copy that is fitted to `history`, so that one call's history never affects another call."""
        id_hashes, option = hash_series_ids(history.ids), format_option("history")
        data = prepare_training_data(history.series, id_hashes, history.target_names, False, option)
        model = deepcopy(self.model)
        model.fit_local_state(data.series, data.id_hashes)
        return self.from_model(model, self.device)

    def _add_history(self, table: SeriesTable, history: SeriesTable) -> tuple[SeriesSet, np.ndarray]:
        config = self.model.config
        joined = join_history(table, history, config.history_length, keep_all=config.scale_each_series)
        if len(joined.series.values) == len(table.series.values):
            message = f"{format_option('history')} has no row that precedes a scored series, so it gives no context."
            warnings.warn(message, stacklevel=2)
        return joined


def read_series(source: Any, schema: Any, **keywords: Any) -> SeriesTable:
    """Read a table to fit to or, given the `schema` of a detector's training table, one that it can score."""
    if keywords.get("covariates"):
        raise InputError(f"A detector has no covariates. Add those columns to {format_option('target')} to score them.")
    table = read_table(source, build_read_options(**keywords), trained=schema)
    align_channels(table.series, table.target_names, schema)
    if schema and len({_strip_freq_anchor(schema["freq"]), _strip_freq_anchor(table.calendar.freq)} - {""}) > 1:
        raise InputError(
            f"The data has the frequency {table.calendar.freq}, but the detector models what is normal at "
            f"{schema['freq']}. Resample one of them with {format_option('freq')}, or fit to data of this frequency."
        )
    check_reserved_columns([*table.ids.columns, table.time_column], RESULT_COLUMNS)
    return table


def _strip_freq_anchor(freq: str | None) -> str:
    """Return a frequency without the day on which its steps fall: `W-MON` is `W`, and `MS` and `BME` are `M`."""
    return re.sub(r"B?([MQY])[SE]$", r"\1", (freq or "").partition("-")[0])
