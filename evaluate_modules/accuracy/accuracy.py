"""The fraction of labels that are right."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Accuracy(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.accuracy)
