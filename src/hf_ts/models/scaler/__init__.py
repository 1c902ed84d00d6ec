"""SCALER: a coarse shape of the future, refined in a few fixed steps by a frozen LLM."""

from hf_ts.models.registry import register_method
from hf_ts.models.scaler.configuration_scaler import ScalerConfig
from hf_ts.models.scaler.modeling_scaler import ScalerForPrediction

register_method(
    "scaler", ScalerForPrediction, paper="Efficient Test-Time Scaling for LLM-based Time Series Forecasting (KDD 2026)"
)

__all__ = ["ScalerConfig", "ScalerForPrediction"]
