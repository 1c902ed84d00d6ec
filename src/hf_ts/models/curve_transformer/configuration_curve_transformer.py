"""The config of the curve transformer."""

from typing import Any

from transformers.configuration_utils import SubConfigSpec

from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.data.limits import MAX_HORIZON
from hf_ts.models.configuration import TimeSeriesConfig
from hf_ts.validation import check_choice, check_range

DEFAULT_BACKBONE = {"name": "curve_transformer", "width": 96, "depth": 3, "ffn_width": 256, "num_heads": 4}


class CurveTransformerConfig(TimeSeriesConfig):
    """The defaults are those of the `base` checkpoint.

    Args:
        context_length: Steps of history that the curves read.
        backbone: The size of the transformer. Its `name` is `curve_transformer`.
        season_lengths: The seasons of a call that gives none, such as a training batch of `Windows`.
        prediction_length: The horizon of a call that gives none, and of a trainer's windows of whole series.
    """

    model_type = "curve_transformer"
    sub_configs_defaults = {"backbone": SubConfigSpec(config_class=BackboneConfig)}

    context_length: int = 2048
    backbone: Any = None
    season_lengths: list[float] | None = None
    prediction_length: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.backbone is None or isinstance(self.backbone, dict):
            self.backbone = BackboneConfig(**DEFAULT_BACKBONE | (self.backbone or {}))
        super().__post_init__(**kwargs)
        check_choice("backbone.name", self.backbone.name, [DEFAULT_BACKBONE["name"]])
        if self.prediction_length is not None:
            check_range("prediction_length", self.prediction_length, 1, MAX_HORIZON)
