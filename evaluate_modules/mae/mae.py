"""Mean absolute error."""

from hf_ts import metrics
from hf_ts.benchmarks import evaluate_module


class Mae(evaluate_module.Score):
    score = staticmethod(metrics.mae)
