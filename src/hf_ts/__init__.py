"""Time series models in the Hugging Face style. Importing the package registers them with the Auto classes."""

import sys as _sys
from pathlib import Path as _Path
lazy from importlib.metadata import version as _get_version

# Each is imported on first use, so that prediction from a saved model does not import the training stack.
lazy from hf_ts.backbones import Backbone, BackboneConfig, register_backbone
lazy from hf_ts.checkpoints import get_checkpoint_path
lazy from hf_ts.data.series import SeriesSet
lazy from hf_ts.data.windows import Windows
lazy from hf_ts.errors import InputError
lazy from hf_ts.models.adaptive_scale import AdaptiveScaleConfig, AdaptiveScaleForPrediction
lazy from hf_ts.models.curve_transformer import CurveTransformerConfig, CurveTransformerForPrediction
lazy from hf_ts.models.forecast_networks import ForecastNetwork, NetworkOutput
lazy from hf_ts.models.gaussian_detection import GaussianAnomalyDetectionConfig, GaussianForAnomalyDetection
lazy from hf_ts.models.hub import check_push
lazy from hf_ts.models.knn_detection import KnnAnomalyDetectionConfig, KnnForAnomalyDetection
lazy from hf_ts.models.registry import register_forecast_network
lazy from hf_ts.models.scaler import ScalerConfig, ScalerForPrediction
lazy from hf_ts.models.winots import (
    WinoTSAnomalyDetectionConfig,
    WinoTSClassificationConfig,
    WinoTSConfig,
    WinoTSForAnomalyDetection,
    WinoTSForClassification,
    WinoTSForecastConfig,
    WinoTSForPrediction,
    WinoTSForPreTraining,
    WinoTSModel,
)
lazy from hf_ts.registration import register_with_transformers as _register_with_transformers
lazy from hf_ts.tasks.anomaly_detection.detector import AnomalyDetector
lazy from hf_ts.tasks.anomaly_detection.incidents import find_incidents
lazy from hf_ts.tasks.base import Task
lazy from hf_ts.tasks.classification.classifier import Classifier
lazy from hf_ts.tasks.embedding.embedder import Embedder
lazy from hf_ts.tasks.forecasting.forecaster import Forecaster
lazy from hf_ts.training.arguments import TimeSeriesTrainingArguments
lazy from hf_ts.training.distillation import DistillationArguments, DistillationTrainer
lazy from hf_ts.training.trainer import TimeSeriesTrainer

__all__ = [
    "AdaptiveScaleConfig",
    "AdaptiveScaleForPrediction",
    "AnomalyDetector",
    "Backbone",
    "BackboneConfig",
    "Classifier",
    "CurveTransformerConfig",
    "CurveTransformerForPrediction",
    "DistillationArguments",
    "DistillationTrainer",
    "Embedder",
    "ForecastNetwork",
    "Forecaster",
    "GaussianAnomalyDetectionConfig",
    "GaussianForAnomalyDetection",
    "InputError",
    "KnnAnomalyDetectionConfig",
    "KnnForAnomalyDetection",
    "NetworkOutput",
    "ScalerConfig",
    "ScalerForPrediction",
    "SeriesSet",
    "Task",
    "TimeSeriesTrainer",
    "TimeSeriesTrainingArguments",
    "Windows",
    "WinoTSAnomalyDetectionConfig",
    "WinoTSClassificationConfig",
    "WinoTSConfig",
    "WinoTSForAnomalyDetection",
    "WinoTSForClassification",
    "WinoTSForPreTraining",
    "WinoTSForPrediction",
    "WinoTSForecastConfig",
    "WinoTSModel",
    "check_push",
    "find_incidents",
    "get_checkpoint_path",
    "register_backbone",
    "register_forecast_network",
]


def _is_command_line() -> bool:
    """Return whether the package is being imported to run `hf-ts` or `python -m hf_ts`."""
    program = _sys.argv[0] if _sys.argv else ""
    if program == "-m":  # Python sets this while it locates the module.
        return _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") == __name__
    return _Path(program).name in ("hf-ts", "hf-ts.exe")


# Registration imports torch. The command does it after parsing, so that `--help` and usage errors need no import.
if not _is_command_line():
    __version__ = _get_version(__name__)
    _register_with_transformers()
