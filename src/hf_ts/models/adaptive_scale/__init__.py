"""Adaptive scale handling for series of very different sizes."""

from hf_ts.models.adaptive_scale.configuration_adaptive_scale import AdaptiveScaleConfig
from hf_ts.models.adaptive_scale.modeling_adaptive_scale import AdaptiveScaleForPrediction
from hf_ts.models.registry import register_method

register_method(
    "adaptive-scale",
    AdaptiveScaleForPrediction,
    paper="Self-Adaptive Scale Handling for Forecasting Time Series with Scale Heterogeneity",
)

__all__ = ["AdaptiveScaleConfig", "AdaptiveScaleForPrediction"]
