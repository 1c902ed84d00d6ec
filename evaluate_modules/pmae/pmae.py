"""The mean of each window's own WMAPE."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Pmae(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.pmae)
