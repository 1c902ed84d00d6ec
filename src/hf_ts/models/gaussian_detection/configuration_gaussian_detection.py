"""The config of `GaussianForAnomalyDetection`."""

from typing import Any

from hf_ts.models.anomaly_detection import AnomalyDetectionConfig
from hf_ts.models.configuration import MAX_CONTEXT
from hf_ts.models.winots import WinoTSConfig
from hf_ts.validation import check_range


class GaussianAnomalyDetectionConfig(WinoTSConfig, AnomalyDetectionConfig):
    """It has the fields of `WinoTSConfig` and `AnomalyDetectionConfig`, and these.

    Args:
        use_anchor: Whether the Gaussian model was fitted. If not, the encoder alone predicts masked blocks.
        num_hidden_blocks: Blocks of a window, each of which is masked in turn and predicted from the others.
        season_length: Rows in a season that fits the window; 1 is none.
        cycle_length: Rows in a cycle that is too long for the window and has a `SeasonalProfile`; 0 is none.
        smoothing_length: Rows over which `detect` accumulates persistent scores; 1 is none.
    """

    model_type = "gaussian_anomaly_detection"

    use_anchor: bool = True
    num_hidden_blocks: int = 8
    season_length: int = 1
    cycle_length: int = 0
    smoothing_length: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_range("num_hidden_blocks", self.num_hidden_blocks, 1, 64)
        check_range("season_length", self.season_length, 1, MAX_CONTEXT)
        check_range("cycle_length", self.cycle_length, 0, 2**24)
        check_range("smoothing_length", self.smoothing_length, 1, MAX_CONTEXT)

    @property
    def normalization_window(self) -> int:
        return max(self.context_length, 2 * self.cycle_length)

    @property
    def history_length(self) -> int:
        return 2 * self.context_length + 8 * self.cycle_length

    @property
    def min_normalization_length(self) -> int:
        min_length = min(self.context_length, max(self.context_length // 4, 3 * self.season_length))
        return max(min_length, 2 * self.cycle_length)
