"""WinoTS's encoder, its pre-training model and its forecaster."""

from copy import copy
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

from torch import Tensor
from transformers.utils import ModelOutput

from hf_ts.errors import InputError
from hf_ts.models.forecast_networks import BackboneNetwork, NetworkShape, build_forecast_network
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.modeling_utils import TimeSeriesModel
from hf_ts.models.winots.configuration_winots import WinoTSConfig, WinoTSForecastConfig
from hf_ts.models.winots.encoder import WinoTSEncoder, WinoTSModelOutput
from hf_ts.models.winots.objectives import OBJECTIVES, TeacherObjective
from hf_ts.models.winots.teacher_update import TeacherUpdate


class WinoTSModel(TimeSeriesModel):
    """The encoder of any WinoTS checkpoint: after self-distillation, the teacher."""

    config_class = WinoTSConfig
    _keys_to_ignore_on_load_unexpected = [r"^(?!encoder\.)"]

    def __init__(self, config: WinoTSConfig) -> None:
        if not config.encoder_is_trained:
            raise InputError(
                "The model in this checkpoint needed no network, so its encoder was never trained. Open it with its "
                "task class, or pre-train an encoder with `hf-ts pretrain` or `Embedder`."
            )
        super().__init__(config.to_encoder_config())
        self.encoder = WinoTSEncoder(config)
        self.post_init()

    def forward(self, past_values: Tensor, past_observed_mask: Tensor | None = None) -> WinoTSModelOutput:
        """Encode the last `context_length` steps of `(batch, time, channels)`. NaN counts as missing."""
        return self.encoder(past_values, past_observed_mask)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike, *args: Any, **kwargs: Any) -> Self:
        """Load the encoder of any WinoTS checkpoint. Raise `InputError` if it was never trained."""
        key_mapping = {r"^(?:core|network)\.(backbone|pooling)\.": r"encoder.\1."}
        return super().from_pretrained(pretrained_model_name_or_path, *args, key_mapping=key_mapping, **kwargs)


@dataclass
class WinoTSPreTrainingOutput(ModelOutput):
    loss: Tensor


class WinoTSForPreTraining(TimeSeriesModel):
    """An encoder and its objective. The teacher and the center follow each step of the student's optimizer."""

    config_class = WinoTSConfig

    def __init__(self, config: WinoTSConfig) -> None:
        super().__init__(config)
        self.encoder = WinoTSEncoder(config)
        self.objective = OBJECTIVES[config.objective](config, self.encoder)
        self.teacher_update = TeacherUpdate()
        self.post_init()

    def freeze(self) -> None:
        self.encoder.requires_grad_(not isinstance(self.objective, TeacherObjective))
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A teacher stays in evaluation mode, so that its targets have no dropout."""
        super().train(mode)
        self.encoder.train(mode and not isinstance(self.objective, TeacherObjective))
        return self

    def load_encoder_weights(self, encoder: WinoTSEncoder) -> None:
        """Copy the weights of `encoder` into the model's encoder and into its student, if it has one."""
        for module in self.modules():
            if isinstance(module, WinoTSEncoder):
                module.load_state_dict(encoder.state_dict())

    def forward(self, past_values: Tensor, past_observed_mask: Tensor | None = None) -> WinoTSPreTrainingOutput:
        """Return the loss on `(batch, time, channels)` windows of standardized series (the unit of `noise_range`)."""
        self.teacher_update.schedule(self.objective, self.encoder)
        values, observed_mask = self.encoder.fit_to_context(past_values, past_observed_mask)
        return WinoTSPreTrainingOutput(self.objective(self.encoder, values, observed_mask))


class WinoTSNetwork(BackboneNetwork):
    """One linear layer over the encoder's tokens. The pooling is not used, but is kept for `WinoTSModel`."""

    def __init__(self, config: WinoTSConfig, shape: NetworkShape) -> None:
        config = copy(config)
        config.context_length = shape.context_length
        # Adaptive scaling may wrap a plain `WinoTSConfig`, which has no fields for the head.
        head_config = config if isinstance(config, WinoTSForecastConfig) else WinoTSForecastConfig
        encoder = WinoTSEncoder(config)
        super().__init__(encoder.backbone, shape, head_config.head_dropout)
        self.pooling = encoder.pooling
        self.linear_probe = head_config.linear_probe

    def freeze(self) -> None:
        self.pooling.requires_grad_(False)
        self.backbone.requires_grad_(not self.linear_probe)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.linear_probe)
        return self

    def load_encoder_weights(self, encoder: WinoTSEncoder) -> None:
        self.backbone.load_state_dict(encoder.backbone.state_dict())
        self.pooling.load_state_dict(encoder.pooling.state_dict())


build_forecast_network.register(WinoTSConfig, WinoTSNetwork)


class WinoTSForPrediction(ForecastModel):
    """Forecasts each channel with the same weights, so a checkpoint applies to data with any other channels."""

    config_class = WinoTSForecastConfig

    def __init__(self, config: WinoTSForecastConfig) -> None:
        super().__init__(config, config)
