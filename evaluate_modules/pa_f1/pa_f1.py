"""Point-adjusted F1 of anomaly flags."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class PaF1(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.pa_f1)
