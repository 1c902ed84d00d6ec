"""Symmetric mean absolute percentage error."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Smape(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.smape)
