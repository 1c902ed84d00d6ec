"""F1 of anomaly flags."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class F1(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.f1)
