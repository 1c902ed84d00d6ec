"""Mean absolute scaled error; pass `naive_error`."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Mase(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.mase)
