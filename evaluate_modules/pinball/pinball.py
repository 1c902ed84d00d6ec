"""Quantile loss; pass `levels`."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Pinball(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.pinball)
