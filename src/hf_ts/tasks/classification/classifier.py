"""`Classifier`: labeled cases in, a label and its probability for each new case out."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import pandas as pd
import torch

from hf_ts.data.segments import downsample_series
from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option
from hf_ts.metrics import accuracy
from hf_ts.models.winots import WinoTSForClassification
from hf_ts.tasks.base import ReadingKeywords, Task
from hf_ts.tasks.cases import Cases, read_cases
from hf_ts.tasks.channels import align_channels
from hf_ts.tasks.classification.batching import build_case_windows, compute_case_batch_size


class Classification(NamedTuple):
    """Each case's most probable label, and `(cases, labels)` probabilities in the order of `Classifier.labels`."""

    labels: np.ndarray
    probabilities: np.ndarray


class Classifier(Task):
    """Learns to label whole series, called cases, which may differ in length. Its options are those of `Task`."""

    model_class = WinoTSForClassification

    @property
    def labels(self) -> np.ndarray:
        """The labels of the training data, sorted."""
        config = self.model.config
        names = [config.id2label[index] for index in range(config.num_labels)]
        return np.array(list(map(json.loads, names))) if config.numeric_labels else np.array(names, dtype=object)

    def fit(
        self,
        df: Any,
        label_column: str | None = None,
        *,
        id_column: str | Sequence[str] | None = None,
        timestamp_column: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        **reading: Unpack[ReadingKeywords],
    ) -> Self:
        """Train on labeled cases.

        Args:
            df: A `.ts` file, or a long table (a frame, a dataset or a file) with an id for each case.
            label_column: The table's column of labels. Defaults to `label`.
            id_column, timestamp_column, target, reading: As in `Forecaster.fit`.
        """
        columns: dict[str, Any] = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        return self.fit_cases(read_cases(df, label_column, **columns, **reading))

    def predict_df(
        self,
        df: Any,
        *,
        label_column: str | None = None,
        id_column: str | Sequence[str] | None = None,
        timestamp_column: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        **reading: Unpack[ReadingKeywords],
    ) -> pd.DataFrame:
        """Return one row for each case, in the input's order: its id if it has one, `label` and `probability`.

        The parameters are those of `fit`. Labels in `df` are not used.
        """
        columns: dict[str, Any] = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        trained = self.model.config.trained_on
        return self.predict_cases(read_cases(df, label_column, training=False, trained=trained, **columns, **reading))

    def fit_cases(self, cases: Cases) -> Self:
        """Train on the result of `read_cases`."""
        self.reading_summary = cases.summary
        self.fit_series(cases.series, cases.labels, names=cases.names)
        self.model.config.trained_on = cases.trained_on
        return self

    def predict_cases(self, cases: Cases) -> pd.DataFrame:
        """Return the rows of `predict_df` for the result of `read_cases`."""
        self.reading_summary = cases.summary
        series, _ = align_channels(cases.series, cases.names, self.model.config.trained_on)
        labels, probabilities = self.predict_series(series)
        return cases.ids.assign(label=labels, probability=probabilities.max(1))

    def compute_accuracy(self, cases: Cases, predictions: pd.DataFrame) -> float | None:
        """Score the result of `predict_cases`, or return None if `cases` has none of the model's labels."""
        actual = list(map(str, cases.labels or []))
        if set(actual).isdisjoint(map(str, self.labels)):
            return None
        return float(accuracy(actual, list(map(str, predictions["label"]))))

    def fit_series(self, series: SeriesSet, labels: Any, *, names: list[str] | None = None) -> Self:
        """Train on arrays, with one of `labels` for each series. `names` label the channels in error messages."""
        from hf_ts.tasks.classification.training import fit_classifier  # A saved model never needs the training stack.

        _check_nonempty_cases(series)
        model, report = fit_classifier(self.build_run_context(), series, labels, names)
        self.finish_run(model, **report)
        return self

    @torch.no_grad()
    def predict_series(self, series: SeriesSet) -> Classification:
        """Classify each series. Its channels must be those of training, in the same order."""
        _check_nonempty_cases(series)
        length = self.model.config.context_length
        windows = build_case_windows(downsample_series(series, length), length).to(self.device)
        batches = windows.iterate_batches(compute_case_batch_size(length, series.num_channels))
        logits = torch.cat([self.model(**batch).logits for batch in batches])
        if not logits.isfinite().all():
            raise InputError("Some probabilities are not finite. Check that no value is infinite or beyond 1e150.")
        probabilities = logits.double().softmax(1).cpu().numpy()
        return Classification(self.labels[probabilities.argmax(1)], probabilities)


def check_channel_counts(cases: Cases, training_cases: Cases) -> None:
    """Require equal channel counts where channels are matched by position, as those of a `.ts` file are."""
    counts = cases.series.num_channels, training_cases.series.num_channels
    if not (cases.names and training_cases.names) and counts[0] != counts[1]:
        raise InputError(
            f"The cases to classify have {counts[0]} channels, but those of {format_option('train')} have {counts[1]}. "
            "Give both the same channels, in the same order."
        )


def _check_nonempty_cases(series: SeriesSet) -> None:
    row_counts = np.bincount(series.row_series_indices[~np.isnan(series.values).all(1)], minlength=len(series))
    if not row_counts.all():
        raise InputError(f"Case {row_counts.argmin() + 1} of {len(series)} has no values. Remove it.")
