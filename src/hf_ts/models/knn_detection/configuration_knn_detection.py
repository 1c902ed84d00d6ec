"""The config of `KnnForAnomalyDetection`."""

import dataclasses
import math
from typing import Any

import numpy as np
from transformers.configuration_utils import SubConfigSpec

from hf_ts.errors import InputError, format_option
from hf_ts.estimators.knn_detector.window_grid import MAX_CELLS_PER_WINDOW
from hf_ts.models.anomaly_detection import AnomalyDetectionConfig
from hf_ts.models.winots import WinoTSConfig
from hf_ts.validation import check_range

_MAX_WINDOW_LENGTH = 2**16
# The Gaussian model has `num_channels * context_length**2` entries.
_MAX_GAUSSIAN_ENTRIES = 2**26


class KnnAnomalyDetectionConfig(AnomalyDetectionConfig):
    """It has the fields of `AnomalyDetectionConfig`, and these.

    Args:
        context_length: Rows in the window of the Gaussian model, which detects spikes and imputes missing values.
        window_lengths: Increasing lengths of the windows that are compared with their nearest training windows. Each
            is 8, 16 or a multiple of 32. A long window detects a long, subtle anomaly.
        cycle_length: The longest cycle whose shape is compared, in rows; 0 is none. It adds a window of two cycles.
        num_references: Training windows that are sampled for each length. More find rarer patterns, in more time.
        exclude_outliers: Exclude outlying rows when the local state is fitted. `fit(mostly_normal=True)` sets it.
        encoder_config: A WinoTS encoder, whose embeddings are a further distance. None is no encoder.
    """

    model_type = "knn_anomaly_detection"
    sub_configs_defaults = {"encoder_config": SubConfigSpec(config_class=WinoTSConfig, optional=True)}

    context_length: int = 64
    window_lengths: list[int] = dataclasses.field(default_factory=lambda: [32, 128, 512])
    cycle_length: int = 0
    num_references: int = 2048
    exclude_outliers: bool = False
    encoder_config: Any = None

    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.encoder_config, dict):
            self.encoder_config = WinoTSConfig(**self.encoder_config)
        super().__post_init__(**kwargs)
        check_range("cycle_length", self.cycle_length, 0, _MAX_WINDOW_LENGTH // 2)
        check_range("num_references", self.num_references, 16, 2**16)
        lengths = self.window_lengths
        for length in lengths if isinstance(lengths, list) else [None]:
            check_range("window_lengths", length, 8, _MAX_WINDOW_LENGTH)
        if not 0 < len(lengths) <= 16 or lengths != sorted(set(map(round_window_length, lengths))):
            raise InputError(
                f"{format_option('window_lengths')} is {lengths}, but it must list 1 to 16 increasing lengths, each 8, "
                f"16 or a multiple of {MAX_CELLS_PER_WINDOW}."
            )
        if self.context_length > (max_length := math.isqrt(_MAX_GAUSSIAN_ENTRIES // self.num_channels)):
            raise InputError(
                f"A window of {self.context_length} rows is too long for {self.num_channels} channels. Use a "
                f"{format_option('context_length')} of at most {max_length}."
            )

    @property
    def search_lengths(self) -> list[int]:
        """`window_lengths`, and then the window for `cycle_length` if there is one."""
        return self.window_lengths + [round_window_length(2 * self.cycle_length)] * bool(self.cycle_length)

    @property
    def embedding_index(self) -> int | None:
        """Index of the window length that the encoder embeds, which is the one closest to its context."""
        if self.encoder_config is None:
            return None
        return int(np.abs(np.log(np.divide(self.window_lengths, self.encoder_config.context_length))).argmin())

    @property
    def normalization_window(self) -> int:
        return 2 * self.context_length

    @property
    def min_normalization_length(self) -> int:
        return self.context_length

    @property
    def history_length(self) -> int:
        return 2 * max(self.context_length, *self.search_lengths)


def round_window_length(length: int) -> int:
    """Return the longest valid window length that is at most `length`, or 8."""
    return length // MAX_CELLS_PER_WINDOW * MAX_CELLS_PER_WINDOW or (16 if length >= 16 else 8)
