"""Root relative squared error."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Rse(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.rse)
