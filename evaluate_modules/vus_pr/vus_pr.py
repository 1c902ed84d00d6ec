"""Volume under the precision-recall surface of anomaly scores."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class VusPr(evaluate_module.ArrayMetric):
    compute_score = staticmethod(metrics.vus_pr)
