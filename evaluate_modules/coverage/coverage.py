"""The fraction of values inside an interval; a prediction's last axis is `(lower, upper)`."""

import numpy as np

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Coverage(evaluate_module.ArrayMetric):
    @staticmethod
    def compute_score(actual: np.ndarray, interval: np.ndarray) -> float:
        return metrics.coverage(actual, interval[..., 0], interval[..., -1])
