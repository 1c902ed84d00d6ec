"""The M4 competition's overall weighted average; pass Naive2's forecasts as `naive2`, and `naive_error`."""

import numpy as np

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Owa(evaluate_module.ArrayMetric):
    @staticmethod
    def compute_score(actual: np.ndarray, forecast: np.ndarray, naive2: np.ndarray, naive_error: np.ndarray) -> float:
        own, naive = ((metrics.smape(actual, f), metrics.mase(actual, f, naive_error)) for f in (forecast, naive2))
        return metrics.owa(*own, *naive)
