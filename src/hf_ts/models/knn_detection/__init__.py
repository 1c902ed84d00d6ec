"""The default anomaly detector: nearest neighbors at several scales, with a Gaussian model."""

from hf_ts.models.knn_detection.configuration_knn_detection import KnnAnomalyDetectionConfig
from hf_ts.models.knn_detection.modeling_knn_detection import KnnForAnomalyDetection
from hf_ts.models.registry import register_method

register_method("knn", KnnForAnomalyDetection)

__all__ = ["KnnAnomalyDetectionConfig", "KnnForAnomalyDetection"]
