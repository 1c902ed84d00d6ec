"""The curve transformer, which is the architecture of the pretrained `base` checkpoint."""

from hf_ts.models.curve_transformer.configuration_curve_transformer import CurveTransformerConfig
from hf_ts.models.curve_transformer.modeling_curve_transformer import CurveTransformerForPrediction
from hf_ts.models.registry import register_method

register_method("curve-transformer", CurveTransformerForPrediction)

__all__ = ["CurveTransformerConfig", "CurveTransformerForPrediction"]
