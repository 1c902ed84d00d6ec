"""The anomaly protocol: train on the training file, score every step of the test file."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from datasets import DatasetDict
lazy from sklearn.decomposition import PCA

import hf_ts
from hf_ts import metrics
from hf_ts.benchmarks.loading import get_column, to_series
from hf_ts.benchmarks.run import Outcome, Run, evaluate_with_closed_form_baseline
from hf_ts.data.series import SeriesSet
from hf_ts.data.standardising import compute_series_moments, standardize_series

PCA_EXPLAINED_VARIANCE = 0.9
# These follow the WinoTS paper (Eq. 42), whose threshold is a quantile of the training and test scores together.
_POOLED_THRESHOLD_PRESETS = ("paper",)
ScoreFunction = Callable[[SeriesSet], np.ndarray]


def evaluate_anomaly(run: Run, source: DatasetDict, target: DatasetDict, options: dict[str, Any]) -> Outcome:
    """Score the detector, its closed-form components, PCA and random scores.

    Thresholds come from training data alone, at the detector's false-alarm rate. Under the `paper` preset every
    model's comes from the training and test scores together instead, as in WinoTS's Eq. 42.
    """
    # The standard loader replaces a missing value by 0 before it standardizes.
    train, test = (_fill_missing_with_zero(to_series(target[split])) for split in ("train", "test"))
    moments = compute_series_moments(train)
    train, test = standardize_series(train, *moments), standardize_series(test, *moments)
    labels = get_column(target["test"], "label")

    def compute_metrics(score_series: ScoreFunction, get_threshold: Callable[[], float]) -> dict[str, float]:
        test_scores = score_series(test)
        if run.preset in _POOLED_THRESHOLD_PRESETS:
            threshold = np.quantile(np.append(score_series(train), test_scores), 1 - run.benchmark.anomaly_ratio)
        else:
            threshold = get_threshold()
        return {
            "auc_pr": metrics.auc_pr(labels, test_scores),
            "vus_pr": metrics.vus_pr(labels, test_scores),
            "f1": metrics.f1(labels, test_scores > threshold),
            "pa_f1": metrics.pa_f1(labels, test_scores > threshold),
        }

    detector, scores = evaluate_with_closed_form_baseline(
        run,
        options,
        fit_task=lambda **keywords: hf_ts.AnomalyDetector(**keywords).fit_series(train),
        score_task=lambda task: compute_metrics(task.score_series, lambda: task.threshold),
    )

    def score_baseline(score_series: ScoreFunction) -> dict[str, float]:
        quantile_level = 1 - detector.model.config.false_alarm_rate
        return compute_metrics(score_series, lambda: np.quantile(score_series(train), quantile_level))

    rng = np.random.default_rng(run.seed)
    scores["pca"] = score_baseline(fit_pca_detector(train))
    scores["random"] = score_baseline(lambda series: rng.random(len(series.values)))
    return Outcome(detector, len(labels), scores)


def fit_pca_detector(train: SeriesSet) -> ScoreFunction:
    """Return a function that gives each row's mean squared reconstruction error under a PCA of `train`."""
    pca = PCA(PCA_EXPLAINED_VARIANCE, svd_solver="covariance_eigh").fit(train.values)
    return lambda series: np.square(series.values - pca.inverse_transform(pca.transform(series.values))).mean(1)


def _fill_missing_with_zero(series: SeriesSet) -> SeriesSet:
    return replace(series, values=np.nan_to_num(series.values, copy=False))
