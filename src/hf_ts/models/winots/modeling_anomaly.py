"""The anomaly detector of the WinoTS paper (Appendix D.3)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_ts.data.segments import iterate_segment_windows
from hf_ts.data.series import SeriesSet
from hf_ts.layers.losses import compute_masked_mean
from hf_ts.models.anomaly_detection import (
    AnomalyDetectionConfig,
    AnomalyDetectionModel,
    AnomalyDetectionOutput,
    Detection,
    add_persistence_scores,
)
from hf_ts.models.configuration import MAX_CONTEXT
from hf_ts.models.forecast_networks import build_output_layer
from hf_ts.models.winots.configuration_winots import WinoTSConfig
from hf_ts.models.winots.encoder import WinoTSEncoder
from hf_ts.validation import check_range


class WinoTSAnomalyDetectionConfig(WinoTSConfig, AnomalyDetectionConfig):
    """The config of the paper's detector. It has the fields of `WinoTSConfig` and `AnomalyDetectionConfig`, and this.

    Args:
        smoothing_length: Rows over which `detect` accumulates persistent scores (our choice). The paper's is 1.
    """

    model_type = "winots_anomaly_detection"

    smoothing_length: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_range("smoothing_length", self.smoothing_length, 1, MAX_CONTEXT)


class WinoTSForAnomalyDetection(AnomalyDetectionModel):
    """Scores a row by the mean squared error of reconstructing it from the encoder's tokens (Eq. 41)."""

    config_class = WinoTSAnomalyDetectionConfig

    def __init__(self, config: WinoTSAnomalyDetectionConfig) -> None:
        super().__init__(config)
        self.encoder = WinoTSEncoder(config)
        self.decoder = build_output_layer(self.encoder.width, self.encoder.token_span, residual=False)
        self.post_init()

    def freeze(self) -> None:
        self.encoder.pooling.requires_grad_(False)  # This head does not pool, but `WinoTSModel` loads these weights.

    def load_encoder_weights(self, encoder: WinoTSEncoder) -> None:
        """Copy the weights of a pre-trained encoder."""
        self.encoder.load_state_dict(encoder.state_dict())

    def forward(self, past_values: Tensor, past_observed_mask: Tensor | None = None) -> AnomalyDetectionOutput:
        """Score the last `context_length` rows of `(batch, time, channels)`. NaN counts as missing.

        With `config.scale_each_series`, evaluation mode normalizes each window as a series and returns only scores.
        """
        if self.config.scale_each_series and not self.training:
            return super().forward(past_values, past_observed_mask)
        self.require_local_state()
        return self._reconstruct_windows(past_values, past_observed_mask)

    def _reconstruct_windows(self, values: Tensor, observed_mask: Tensor | None = None) -> AnomalyDetectionOutput:
        values, observed_mask = self.encoder.fit_to_context(values, observed_mask)
        values = self.normalizer(values).where(observed_mask, 0.0)
        inputs, valid_mask, loc, scale = self.encoder.normalize(values, observed_mask)
        decoded = self.decoder(self.encoder.backbone(inputs, valid_mask)).flatten(2)  # (batch, channels, padded time)
        reconstruction = loc + scale * decoded[..., -self.config.context_length :].mT
        squared_errors = (values - reconstruction).float().square() * observed_mask
        scores = squared_errors.sum(-1) / observed_mask.sum(-1).clamp(min=1)
        loss = compute_masked_mean(squared_errors, observed_mask)
        return AnomalyDetectionOutput(loss, scores, self.normalizer.restore(reconstruction), squared_errors)

    def _detect(self, series: SeriesSet, known_indices: np.ndarray) -> Detection:
        config, row_count = self.eval().config, len(series.values)
        scores, channels = np.empty(row_count), np.empty(row_count, np.int32)
        for rows, mask, batch in iterate_segment_windows(
            series, config.context_length, 0, config.windows_per_batch, self.device
        ):
            output: Any = self._reconstruct_windows(batch["past_values"])
            scores[rows] = output.scores.cpu().numpy()[mask]
            channels[rows] = output.contributions.argmax(-1).cpu().numpy()[mask]
        return Detection(add_persistence_scores(series, scores, config.smoothing_length), channels)

    def _fit_local_modules(self, series: SeriesSet) -> np.ndarray:
        self.normalizer.scale = torch.where(self.normalizer.scale > 0, self.normalizer.scale, 1.0)  # As in the paper.
        return super()._fit_local_modules(series)
