"""Adaptive scale handling around any forecast network."""

from hf_ts.models.adaptive_scale import transformers_networks  # noqa: F401  (registers its networks)
from hf_ts.models.adaptive_scale.configuration_adaptive_scale import AdaptiveScaleConfig
from hf_ts.models.adaptive_scale.scaling import AdaptiveScaling
from hf_ts.models.forecasting import ForecastModel


class AdaptiveScaleForPrediction(ForecastModel):
    """Eq. 6: divide the window by a learned scale, forecast, and multiply the forecast by that scale."""

    config_class = AdaptiveScaleConfig

    def __init__(self, config: AdaptiveScaleConfig) -> None:
        super().__init__(config, config.forecaster_config, AdaptiveScaling(config))
