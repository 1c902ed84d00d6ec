"""A detector that masks each block of a window and scores the error of its prediction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.data.segments import iterate_segment_windows, split_into_segments
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import compute_series_means
from hf_ts.estimators.gaussian_detector.detector import GaussianDetector
from hf_ts.estimators.gaussian_detector.seasonal_profile import SeasonalProfile
from hf_ts.layers.losses import compute_masked_mean
from hf_ts.layers.patching import cut_patches
from hf_ts.models.anomaly_detection import (
    SIGNIFICANT_SCORE,
    AnomalyDetectionModel,
    AnomalyDetectionOutput,
    Detection,
    add_persistence_scores,
)
from hf_ts.models.forecast_networks import build_output_layer
from hf_ts.models.gaussian_detection.configuration_gaussian_detection import GaussianAnomalyDetectionConfig
from hf_ts.models.winots.encoder import WinoTSEncoder

# Added before the logarithm, so that the rounding errors of a noise-free signal are not ranked.
EVIDENCE_EPSILON = 0.05
_MAX_NETWORK_INPUT = 10.0
# A new series' moments are medians over pairs of cycles, which one anomalous cycle among fewer would bias.
_MIN_NORMALIZATION_CYCLES = 6


@dataclass
class GaussianDetectionOutput(AnomalyDetectionOutput):
    """
    Attributes:
        energy: `(batch, context, channels)` squared errors, in conditional standard deviations.
        evidence: `(batch, context, 2)` logarithms of a row's residual score and of its Mahalanobis distance.
    """

    energy: Tensor | None = None
    evidence: Tensor | None = None


class GaussianForAnomalyDetection(AnomalyDetectionModel):
    """Scores a row by its prediction errors and by its distance from the channels' joint levels.

    Attributes:
        is_event: `(channels,)` mask of binary channels with a rare value, which counts only if it lasts for a block.
        energy_scale: `(channels,)` mean of the largest energies of normal data.
        evidence_median, evidence_scale: `(2,)` location and scale of the evidence's upper tail on normal data.
        cycle_period, cycle_tolerance: The arguments of `seasonal_profile`, if the config has a `cycle_length`.
    """

    config_class = GaussianAnomalyDetectionConfig
    local_modules = (*AnomalyDetectionModel.local_modules, "seasonal_profile")
    is_event: Tensor
    energy_scale: Tensor
    evidence_median: Tensor
    evidence_scale: Tensor
    cycle_period: Tensor
    cycle_tolerance: Tensor

    def __init__(self, config: GaussianAnomalyDetectionConfig) -> None:
        super().__init__(config)
        self.encoder = encoder = WinoTSEncoder(config)
        self.decoder = build_output_layer(encoder.width, encoder.token_span, residual=True)
        self.gaussian = GaussianDetector(config.num_channels, config.context_length, config.num_hidden_blocks)
        self.channel_embedding = nn.Parameter(torch.zeros(config.num_channels, encoder.width))
        self.block_embedding = nn.Parameter(torch.zeros(self.gaussian.num_blocks, encoder.width))
        self.level_embedding = nn.Parameter(torch.zeros(encoder.width))
        self.register_buffer("is_event", torch.zeros(config.num_channels, dtype=torch.bool))
        self.register_buffer("energy_scale", torch.ones(config.num_channels))
        self.register_buffer("evidence_median", torch.zeros(2))
        self.register_buffer("evidence_scale", torch.ones(2))
        if config.cycle_length:
            self.seasonal_profile = SeasonalProfile(config.cycle_length, config.num_channels)
            self.register_buffer("cycle_period", torch.tensor(config.cycle_length, dtype=torch.float64))
            self.register_buffer("cycle_tolerance", torch.zeros(config.num_channels, dtype=torch.float64))
        self.post_init()

    def freeze(self) -> None:
        self.encoder.pooling.requires_grad_(False)  # This head does not pool, but `WinoTSModel` loads these weights.

    def forward(self, past_values: Tensor, past_observed_mask: Tensor | None = None) -> AnomalyDetectionOutput:
        """Score the last `context_length` rows of `(batch, time, channels)`, before smoothing. NaN counts as missing.

        With `config.scale_each_series`, it normalizes each window as a series and returns only the final scores.
        """
        if self.config.scale_each_series:
            return super().forward(past_values, past_observed_mask)
        self.require_local_state()
        return self._score_windows(past_values, past_observed_mask)

    def _score_windows(
        self, values: Tensor, observed_mask: Tensor | None = None, error_scales: Tensor | None = None
    ) -> GaussianDetectionOutput:
        """`error_scales` is `(batch, channels)`, in the Gaussian model's conditional standard deviations."""
        values, observed_mask = self.encoder.fit_to_context(values, observed_mask)
        values = self.normalizer(values).where(observed_mask, 0.0)
        # These and the errors are (channels, batch, context).
        channel_values, channel_mask = values.permute(2, 0, 1).contiguous(), observed_mask.permute(2, 0, 1).contiguous()
        error_scales = values.new_ones(()) if error_scales is None else error_scales.T[..., None]
        block_errors, point_energies, _ = self.gaussian(channel_values / error_scales, channel_mask)
        block_errors, std = block_errors * error_scales, self.gaussian.block_std
        errors = (block_errors / std).float()
        if self.decoder.weight.any():  # It is zero if validation did not select the encoder.
            for block in range(self.gaussian.num_blocks):
                blocks = torch.full((len(values),), block, device=values.device)
                errors = errors - self._predict_block_errors(channel_values, channel_mask, block_errors, blocks)
        loss = compute_masked_mean(errors.square().log1p(), channel_mask)

        energy = torch.maximum((errors / error_scales.float()).square(), point_energies.float()).permute(1, 2, 0)
        residual_scores = energy / self.energy_scale
        level_values = values.clone()
        block_medians = cut_patches(values[..., self.is_event].mT, self.gaussian.block_length).median(-1).values
        level_values[..., self.is_event] = block_medians[..., self.gaussian.block_indices].mT
        distance, distance_terms = self.gaussian.compute_level_distances(level_values, observed_mask)
        evidence = (torch.stack([residual_scores.norm(dim=-1), distance.float()], dim=-1) + EVIDENCE_EPSILON).log()
        weights = self._compute_tail_depths(evidence).clamp(min=1e-3).split(1, -1)
        fractions = (F.normalize(terms, p=1, dim=-1) for terms in (residual_scores, distance_terms.float()))
        contributions: Any = sum(fraction * weight for fraction, weight in zip(fractions, weights, strict=True))
        reconstruction = self.normalizer.restore(values - (errors * std).permute(1, 2, 0))
        scores = self._combine_evidence(evidence)
        return GaussianDetectionOutput(loss, scores, reconstruction, contributions, energy, evidence)

    def _predict_block_errors(self, values: Tensor, observed_mask: Tensor, errors: Tensor, blocks: Tensor) -> Tensor:
        """Return the encoder's estimate of `errors` in each window's block of `blocks`, and 0 elsewhere."""
        block_mask = self.gaussian.block_indices == blocks[:, None]  # (batch, context)
        inputs = values - errors * block_mask  # The Gaussian prediction replaces the masked values.
        level = inputs.sum(-1, keepdim=True) / observed_mask.sum(-1, keepdim=True).clamp(min=1)
        inputs = (inputs - level).float().clamp_(-_MAX_NETWORK_INPUT, _MAX_NETWORK_INPUT) * observed_mask
        level = (level.float().asinh() * self.gaussian.is_stationary[:, None, None]).transpose(0, 1)
        condition = self.channel_embedding + self.block_embedding[blocks, None] + level * self.level_embedding
        tokens = self.encoder.backbone.encode_conditioned(
            inputs.permute(1, 2, 0), observed_mask.permute(1, 2, 0), condition
        )
        decoded = self.decoder(F.layer_norm(tokens, tokens.shape[-1:])).flatten(2)[..., -self.config.context_length :]
        return decoded.transpose(0, 1) * (block_mask & observed_mask)

    def _compute_tail_depths(self, evidence: Tensor) -> Tensor:
        """Approximate the negative log-probability that normal data exceeds each kind of evidence."""
        return (evidence - self.evidence_median) / self.evidence_scale

    def _combine_evidence(self, evidence: Tensor) -> Tensor:
        """Map `(..., 2)` evidence to `(...)` scores by a soft maximum of the two tail depths and 0."""
        depths = self._compute_tail_depths(evidence)
        # Both sides of a level shift have large residuals. The level distance identifies the anomalous side.
        tie_break = torch.minimum(F.softplus(depths[..., 1]), (depths[..., 0] - SIGNIFICANT_SCORE).relu())
        return F.softplus(depths.logsumexp(-1)) + tie_break

    def _detect(self, series: SeriesSet, known_indices: np.ndarray) -> Detection:
        is_known = known_indices >= 0
        error_scales = np.ones((len(series), series.num_channels))
        if not is_known.all():
            error_scales = self._estimate_error_scales(series)
        error_scales[is_known] = self.known_series.error_scales.cpu().numpy()[known_indices[is_known]]
        evidence = self._compute_evidence(series, error_scales, is_known)
        scores = self._combine_evidence(torch.from_numpy(evidence.scores).to(self.device)).double().cpu().numpy()
        return evidence._replace(scores=add_persistence_scores(series, scores, self.config.smoothing_length))

    def _fit_local_modules(self, series: SeriesSet) -> np.ndarray:
        if self.config.cycle_length:
            self.seasonal_profile.fit(self.standardize_channels(series), float(self.cycle_period))
        return self._estimate_error_scales(series)

    def _estimate_error_scales(self, series: SeriesSet) -> np.ndarray:
        """Return the `(series, channels)` root of the median energy over segments; 1 without `scale_each_series`."""
        if not self.config.scale_each_series:
            return np.ones((len(series), series.num_channels))
        energy = np.empty(series.values.shape, dtype=np.float32)
        for rows, mask, output in self._iterate_outputs(series, np.ones((len(series), series.num_channels))):
            energy[rows] = output.energy.cpu().numpy()[mask]
        energy[np.isnan(series.values)] = np.nan
        counts = np.minimum((series.lengths // self.config.context_length).clip(min=5), series.lengths)
        segments, series_indices = split_into_segments(series, counts)
        medians = pd.DataFrame(compute_series_means(segments, energy)).groupby(series_indices).median()
        # Rare bursts raise the variance, up to the pooled one. A short series gets a margin for sampling error.
        burst_variance = (0.1 * compute_series_means(series, energy)).clip(max=1)
        variance = np.maximum(medians.reindex(range(len(series))).to_numpy(), burst_variance)
        variance *= 1 + 4 / np.sqrt(series.lengths.clip(min=1))[:, None]
        return np.where(variance > 0, np.sqrt(variance).clip(min=0.01), 1.0)

    def _compute_evidence(self, series: SeriesSet, error_scales: np.ndarray, is_known: np.ndarray) -> Detection:
        """Return a `Detection` whose scores are the `(rows, 2)` evidence, including that of the seasonal profile."""
        config, evidence = self.config, self._compute_window_evidence(series, error_scales)
        residual_evidence, is_normalized = evidence.scores[:, 0], is_known | (not config.scale_each_series)
        if config.cycle_length:
            deviations, ratios = self.seasonal_profile(
                self.standardize_channels(series),
                float(self.cycle_period),
                self.cycle_tolerance.cpu().numpy(),
                is_normalized | (series.lengths >= _MIN_NORMALIZATION_CYCLES * config.cycle_length),
            )
            ratios = (2 * ratios**2 - 1).clip(min=0)  # Smoothing would accumulate the deviations of normal cycles.
            max_ratios = ratios.max(1)
            if max_ratios.any():  # Rescore the other rows without the deviations, which biased their predictions.
                deviations *= ratios.clip(max=1) * self.normalizer.scale.cpu().numpy()
                corrected = self._compute_window_evidence(
                    SeriesSet(series.values - deviations, series.offsets), error_scales
                )
                np.minimum(residual_evidence, corrected.scores[:, 0], out=residual_evidence, where=max_ratios < 1)
            cycle_evidence = np.log(max_ratios + EVIDENCE_EPSILON)
            rows = (cycle_evidence > residual_evidence) & (max_ratios > 1)
            evidence.channels[rows] = ratios[rows].argmax(1)
            np.maximum(residual_evidence, cycle_evidence, out=residual_evidence)
        # Every prediction is biased in a series that is too short to normalize.
        is_too_short = ~is_normalized & (series.lengths < config.min_normalization_length)
        residual_evidence[np.repeat(is_too_short, series.lengths)] = np.log(EVIDENCE_EPSILON)
        return evidence

    def _compute_window_evidence(self, series: SeriesSet, error_scales: np.ndarray) -> Detection:
        row_count = len(series.values)
        result = Detection(np.empty((row_count, 2), np.float32), np.empty(row_count, np.int32))
        for rows, mask, output in self._iterate_outputs(series, error_scales):
            result.scores[rows] = output.evidence.cpu().numpy()[mask]
            result.channels[rows] = output.contributions.argmax(-1).cpu().numpy()[mask]
        return result

    def _iterate_outputs(self, series: SeriesSet, error_scales: np.ndarray) -> Iterator[tuple[slice, np.ndarray, Any]]:
        """Like `iterate_segment_windows`, with the model's output in place of each batch."""
        length, batch_size = self.eval().config.context_length, self.config.windows_per_batch
        batches = iterate_segment_windows(series, length, length // 8, batch_size, self.device, error_scales)
        for rows, mask, batch in batches:
            yield rows, mask, self._score_windows(batch["past_values"], error_scales=batch["loss_scale"])
