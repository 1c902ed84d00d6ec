"""Mean squared error."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Mse(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.mse)
