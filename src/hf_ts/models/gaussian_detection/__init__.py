"""The default detector of checkpoint format 1: a Gaussian model whose errors a WinoTS encoder corrects."""

from hf_ts.models.gaussian_detection.configuration_gaussian_detection import GaussianAnomalyDetectionConfig
from hf_ts.models.gaussian_detection.modeling_gaussian_detection import GaussianForAnomalyDetection
from hf_ts.models.registry import register_method

register_method("winots", GaussianForAnomalyDetection)

__all__ = ["GaussianAnomalyDetectionConfig", "GaussianForAnomalyDetection"]
