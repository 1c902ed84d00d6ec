"""The fitting function of each preset. They are imported on first use, as a saved model needs no `Trainer`."""

from collections.abc import Callable

from hf_ts.tasks.anomaly_detection.training import DetectorFit, TrainingData
from hf_ts.tasks.run_context import RunContext
lazy from hf_ts.tasks.anomaly_detection import knn_training, winots_training

PRESETS: dict[str, Callable[[RunContext, TrainingData], DetectorFit]] = {
    "default": lambda run_context, data: knn_training.fit_knn_detector(run_context, data),
    "paper": lambda run_context, data: winots_training.fit_winots_detector(run_context, data),
}
