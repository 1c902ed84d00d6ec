"""Average precision of anomaly scores."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class AucPr(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.auc_pr)
