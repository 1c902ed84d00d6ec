"""The config of adaptive scale handling."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from hf_ts.backbones import BackboneConfig
from hf_ts.errors import InputError
from hf_ts.models.configuration import MAX_CONTEXT
from hf_ts.models.configuration_forecast import ForecastConfig
from hf_ts.validation import check_choice, check_range

PRIORS = ("standard", "mean", "none", "global-standard", "global-minmax")
CALIBRATIONS = ("none", "always", "select")

AutoConfig.register(BackboneConfig.model_type, BackboneConfig)


class AdaptiveScaleConfig(ForecastConfig):
    """Adaptive scale handling around any forecaster. It has the fields of `ForecastConfig`, and these.

    Args:
        forecaster_config: The wrapped network: a `BackboneConfig`, `ScalerConfig`, `WinoTSConfig`, `PatchTSTConfig`
            or `PatchTSMixerConfig`. Its lengths, `use_anchor` and normalization are replaced by this config's.
        prior: The scale that calibration starts from. `mean` is Eq. 1, on absolute values, which suits amounts well
            above 1. `standard` (our choice) is the window's mean and standard deviation, which is scale-equivariant.
            `none`,
            `global-standard` and `global-minmax` are the paper's comparisons.
        calibration: `none` keeps the prior (the paper's VS), `always` multiplies it by a learned coefficient (SC,
            Eq. 3), and `select` also learns for which windows to do so (SC and SS, Eq. 5).
        calibrator_filters: Filters of the three convolution blocks of Eq. 2. The authors use 128, 256, 128.
        calibrator_context: The calibrator reads this many latest steps; None reads them all.
        calibrator_sees_units: Pass the raw window to the calibrator, as the paper does, instead of the normalized one.
            The forecast then changes with the data's units.
        gumbel_temperature: Tau of Eq. 4. Lower makes the selector's gradient sharper and noisier.
    """

    model_type = "adaptive_scale"
    sub_configs_defaults = {
        "forecaster_config": SubConfigSpec(config_class=AutoConfig, model_type=BackboneConfig.model_type)
    }

    forecaster_config: PreTrainedConfig | dict | None = None
    prior: str = "standard"
    calibration: str = "select"
    calibrator_filters: list[int] | None = None
    calibrator_context: int | None = 24
    calibrator_sees_units: bool = False
    gumbel_temperature: float = 1.0

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.calibrator_filters = self.calibrator_filters or [8, 8, 8]
        check_choice("prior", self.prior, PRIORS)
        check_choice("calibration", self.calibration, CALIBRATIONS)
        check_range("gumbel_temperature", self.gumbel_temperature, 1e-3, 100.0)
        if self.calibrator_context is not None:
            check_range("calibrator_context", self.calibrator_context, 2, MAX_CONTEXT)
        if len(self.calibrator_filters) != 3 or min(self.calibrator_filters) < 1:
            raise InputError(f"`calibrator_filters` is {self.calibrator_filters}, but it must be 3 positive sizes.")
