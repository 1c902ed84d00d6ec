"""WinoTS: wavelet self-distillation."""

from hf_ts.models.registry import register_method
from hf_ts.models.winots.configuration_winots import WinoTSClassificationConfig, WinoTSConfig, WinoTSForecastConfig
from hf_ts.models.winots.modeling_anomaly import WinoTSAnomalyDetectionConfig, WinoTSForAnomalyDetection
from hf_ts.models.winots.modeling_classification import WinoTSForClassification
from hf_ts.models.winots.modeling_winots import WinoTSForPrediction, WinoTSForPreTraining, WinoTSModel

register_method(
    "winots",
    WinoTSModel,
    WinoTSForPreTraining,
    WinoTSForPrediction,
    WinoTSForClassification,
    WinoTSForAnomalyDetection,
    encoder_class=WinoTSModel,
    paper="WinoTS: Wavelet-based Self-Distillation for Time Series Models",
)

__all__ = [
    "WinoTSAnomalyDetectionConfig",
    "WinoTSClassificationConfig",
    "WinoTSConfig",
    "WinoTSForAnomalyDetection",
    "WinoTSForClassification",
    "WinoTSForPreTraining",
    "WinoTSForPrediction",
    "WinoTSForecastConfig",
    "WinoTSModel",
]
