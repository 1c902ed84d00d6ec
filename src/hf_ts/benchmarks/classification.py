"""The UEA protocol: train on the given training split, score the given test split."""

from typing import Any

import numpy as np
from datasets import DatasetDict
lazy from sklearn.metrics import pairwise_distances_argmin

import hf_ts
from hf_ts import metrics
from hf_ts.benchmarks.loading import get_column, to_series
from hf_ts.benchmarks.run import Outcome, Run, evaluate_with_closed_form_baseline
from hf_ts.data.series import SeriesSet


def evaluate_classification(run: Run, source: DatasetDict, target: DatasetDict, options: dict[str, Any]) -> Outcome:
    """Score the classifier, its closed-form component and a one-nearest-neighbor classifier."""
    train, test = to_series(target["train"]), to_series(target["test"])
    train_labels, test_labels = get_column(target["train"], "label"), get_column(target["test"], "label")
    classifier, scores = evaluate_with_closed_form_baseline(
        run,
        options,
        fit_task=lambda **keywords: hf_ts.Classifier(**keywords).fit_series(train, train_labels),
        score_task=lambda task: {"accuracy": metrics.accuracy(test_labels, task.predict_series(test).labels)},
    )
    nearest_labels = train_labels[find_nearest_cases(train, test)]
    scores["nearest-neighbour"] = {"accuracy": metrics.accuracy(test_labels, nearest_labels)}
    return Outcome(classifier, len(test), scores)


def find_nearest_cases(train: SeriesSet, test: SeriesSet) -> np.ndarray:
    """Return the index of the Euclidean-nearest training case for each test case, after resampling to one length."""
    length = int(train.lengths.max())
    return pairwise_distances_argmin(_resample_cases(test, length), _resample_cases(train, length))


def _resample_cases(cases: SeriesSet, length: int) -> np.ndarray:
    rows = cases.offsets[:-1, None] + np.arange(length) * cases.lengths[:, None] // length
    return np.nan_to_num(cases.values[rows].reshape(len(cases), -1), copy=False)
