"""Covariate effects, which are removed from the history and applied to the forecast, and covariate features."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.series import SeriesSet
from hf_ts.data.windows import tile_windows
from hf_ts.errors import InputError
from hf_ts.estimators.covariate_regression.pooling import (
    MAX_LEVELS,
    SENTINEL,
    center_in_time,
    estimate_effect_prior,
    estimate_pooled_effects,
    find_closure_value,
)
from hf_ts.estimators.covariate_regression.window_regression import WindowRegression
from hf_ts.layers.shortcuts import update_rows

_EMBEDDING_WIDTH = 4
_RECENT_STEPS = 4
_MAX_BINS = 24
_MAX_BINNED_FEATURES = 256
_MAX_FIT_VALUES = 2**22
_MAX_FIT_WINDOWS = 4096


class CovariateEffects(NamedTuple):
    """The terms of `series = base * gain + shift`, each `(batch, channels, time)`, and `(batch, channels, features)`.

    A gain is positive, or 0 at a step where a covariate has its closure value.
    """

    past_gain: Tensor
    past_shift: Tensor
    future_gain: Tensor
    future_shift: Tensor
    features: Tensor


class CovariateRegression(nn.Module):
    """A regression on the known covariates in each window, with a prior that is pooled over the training series.

    Every covariate is also encoded as features for the forecast network.

    Attributes:
        level_codes: The numeric code of each level of a known categorical covariate: its pooled effect.
        is_logarithmic, lower_bound, upper_bound, center, scale: The transform, clipping and standardization of each
            covariate, applied in that order.
        closure_values: For each known covariate, a value at which the series is always 0, or `SENTINEL`.
        effect_mean, effect_variance: The prior of the known covariates' coefficients.
        is_multiplicative: Whether non-negative windows use gains instead of shifts.
    """

    level_codes: Tensor
    is_logarithmic: Tensor
    lower_bound: Tensor
    upper_bound: Tensor
    center: Tensor
    scale: Tensor
    closure_values: Tensor
    effect_mean: Tensor
    effect_variance: Tensor
    is_multiplicative: Tensor

    def __init__(
        self, covariates: Sequence[Covariate], context_length: int, prediction_length: int, season_length: int
    ) -> None:
        super().__init__()
        self.context_length, self.prediction_length = context_length, prediction_length
        self.season_length = season_length
        self.level_counts = [len(covariate["levels"] or ()) for covariate in covariates]
        self.level_offsets = [0, *accumulate(self.level_counts)]
        self.known_indices, self.past_indices, self.static_indices = (
            [index for index, covariate in enumerate(covariates) if covariate["role"] == role]
            for role in ("known", "past", "static")
        )
        self.categorical_indices = [index for index, count in enumerate(self.level_counts) if count]
        num_known = len(self.known_indices)

        for name in ("lower_bound", "upper_bound", "center", "scale"):
            self.register_buffer(name, torch.empty(len(covariates), dtype=torch.float64))
        self._reset_scaling()
        for name, value in {"closure_values": SENTINEL, "effect_mean": 0.0, "effect_variance": 0.0}.items():
            self.register_buffer(name, torch.full((num_known,), value, dtype=torch.float64))
        self.register_buffer("level_codes", torch.zeros(self.level_offsets[-1], dtype=torch.float64))
        self.register_buffer("is_logarithmic", torch.zeros(len(covariates), dtype=torch.bool))
        self.register_buffer("is_multiplicative", torch.tensor(True))
        # The last row of each table is the zero embedding of a missing or unseen level.
        self.embeddings = nn.ModuleDict(
            {
                str(index): nn.Embedding(self.level_counts[index] + 1, _EMBEDDING_WIDTH, padding_idx=-1)
                for index in self.categorical_indices
                if index not in self.known_indices
            }
        )

        past_width, static_width = (
            sum(_EMBEDDING_WIDTH if index in self.categorical_indices else 1 for index in indices)
            for indices in (self.past_indices, self.static_indices)
        )
        num_bins = max(1, min(_MAX_BINS, _MAX_BINNED_FEATURES // max(1, num_known + past_width)))
        self.recent_steps = min(context_length, _RECENT_STEPS)
        self.past_steps = min(context_length, max(prediction_length, 2 * _RECENT_STEPS))
        self.future_bins, self.past_bins = min(num_bins, prediction_length), min(num_bins, self.past_steps)
        known_width = num_known * (self.recent_steps + self.future_bins)
        self.num_features = known_width + past_width * self.past_bins + static_width

    def forward(
        self, values: Tensor, observed_mask: Tensor, past_covariates: Tensor, future_covariates: Tensor
    ) -> CovariateEffects:
        """Estimate each window's effects.

        Args:
            values, observed_mask: `(batch, channels, context)`.
            past_covariates, future_covariates: `(batch, context, covariates)` and `(batch, horizon, covariates)`.
        """
        for name, covariates, length in (
            ("past_covariates", past_covariates, values.shape[-1]),
            ("future_covariates", future_covariates, self.prediction_length),
        ):
            if covariates.shape != (expected := (values.shape[0], length, len(self.level_counts))):
                raise InputError(f"`{name}` has shape {tuple(covariates.shape)}, but this model needs {expected}.")
        past = past_covariates.double().mT.contiguous()
        encoded = self.encode_covariates(past)
        means = encoded.nanmean(-1, keepdim=True).nan_to_num()
        centered = encoded.sub_(means).nan_to_num_()
        features = []
        past_gain = future_gain = values.new_ones(())
        past_shift = future_shift = values.new_zeros(())

        if self.known_indices:
            design, future = centered[:, self.known_indices], future_covariates.double().mT
            future_design = (self.encode_covariates(future) - means)[:, self.known_indices].nan_to_num()
            past_closed, future_closed = self.find_closed_steps(values, observed_mask, past, future)
            regression = WindowRegression(
                values, observed_mask & ~past_closed, design, self.season_length, self.is_multiplicative
            )
            coefficients = regression.solve_coefficients(self.effect_mean.double(), self.effect_variance.double(), 2)
            past_gain, past_shift = regression.compute_effects(coefficients, design)
            future_gain, future_shift = regression.compute_effects(coefficients, future_design)
            past_gain, past_shift = past_gain * ~past_closed, past_shift * ~past_closed
            future_gain, future_shift = future_gain * ~future_closed, future_shift * ~future_closed
            features += [design[..., -self.recent_steps :], F.adaptive_avg_pool1d(future_design, self.future_bins)]
        if self.past_indices:
            start = -self.past_steps
            embedded = self._embed_covariates(self.past_indices, past[..., start:], centered[..., start:])
            features.append(F.adaptive_avg_pool1d(embedded, self.past_bins))
        if self.static_indices:
            features.append(self._embed_covariates(self.static_indices, past.nanmedian(-1, keepdim=True).values, means))

        side_features = torch.cat([part.flatten(1).float() for part in features], dim=1).asinh()  # Compresses outliers.
        side_features = side_features[:, None].expand(-1, values.shape[1], -1)
        return CovariateEffects(past_gain, past_shift, future_gain, future_shift, side_features)

    @torch.no_grad()
    def fit(self, series: SeriesSet, split_channels: bool = True) -> None:
        """Fit every buffer in closed form.

        Args:
            series: The training rows, with covariates.
            split_channels: Subsample each channel's windows separately, as in `Windows`.
        """
        width = sum(max(1, min(count, MAX_LEVELS)) for count in self.level_counts)
        window_size = self.context_length * width * (1 if split_channels else series.num_channels)
        # Overlapping windows would count the same observations repeatedly.
        windows = tile_windows(series, self.context_length, split_channels=split_channels)
        windows = windows.subsample(min(_MAX_FIT_WINDOWS, max(16, _MAX_FIT_VALUES // window_size)))
        batch = windows.gather_batch(np.arange(len(windows)))
        values, covariates = (batch[name].mT.to(self.center.device) for name in ("past_values", "past_covariates"))

        self._fit_scaling(covariates)
        if not (known := self.known_indices):
            return
        self.closure_values.copy_(torch.stack([find_closure_value(values, covariates[:, [index]]) for index in known]))
        is_closed, _ = self.find_closed_steps(values, ~values.isnan(), covariates, covariates)
        values = values.masked_fill(is_closed, torch.nan)
        if set(known) & set(self.categorical_indices):
            self._fit_level_codes(values, covariates)
            self._fit_scaling(covariates)
        design = center_in_time(self.encode_covariates(covariates)[:, known]).nan_to_num()
        # Level codes were fitted to the same rows, so each level adds a degree of freedom.
        degrees_of_freedom = [max(1, min(self.level_counts[index], MAX_LEVELS) - 1) for index in known]
        prior = estimate_effect_prior(values, design, self.season_length, design.new_tensor(degrees_of_freedom))
        self.is_multiplicative.fill_(prior.is_multiplicative)
        self.effect_mean.copy_(prior.mean)
        self.effect_variance.copy_(prior.variance)

    def encode_covariates(self, covariates: Tensor) -> Tensor:
        """Return `(batch, covariates, time)` as standardized numbers, NaN where missing."""
        is_logarithmic = self.is_logarithmic.expand(covariates.shape[0], -1)
        encoded = update_rows(covariates.clone(), is_logarithmic, _compute_logarithm, covariates)
        for index in self.categorical_indices:
            codes = self.level_codes[self.level_offsets[index] : self.level_offsets[index + 1]].double()
            encoded[:, index] = F.pad(codes, (0, 1), value=torch.nan)[self._get_level_indices(covariates, index)]
        encoded.clamp_(self.lower_bound[:, None], self.upper_bound[:, None])
        return encoded.sub_(self.center[:, None]).div_(self.scale[:, None])

    def find_closures(self, covariates: Tensor) -> Tensor:
        """Map `(batch, covariates, time)` to a `(batch, 1, time)` mask of the steps with a closure value."""
        return (covariates[:, self.known_indices] == self.closure_values[:, None]).any(1, True)

    def find_closed_steps(
        self, values: Tensor, observed_mask: Tensor, past: Tensor, future: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `(batch, channels, time)` past and future masks; all False if a closed step has a nonzero value."""
        past_closed, future_closed = self.find_closures(past), self.find_closures(future)
        is_consistent = ~(past_closed & observed_mask & (values != 0)).any(-1, keepdim=True)
        return past_closed & is_consistent, future_closed & is_consistent

    def _get_level_indices(self, covariates: Tensor, index: int) -> Tensor:
        """Return the `(batch, time)` level indices of one covariate; the level count where missing or unseen."""
        levels, count = covariates[:, index], self.level_counts[index]
        return levels.where((levels >= 0) & (levels < count), count).round().long()

    def _embed_covariates(self, indices: list[int], covariates: Tensor, encoded: Tensor) -> Tensor:
        """Return `(batch, width, time)`: the encoded numeric covariates of `indices`, then categorical embeddings."""
        parts = [encoded[:, [index for index in indices if index not in self.categorical_indices]].float()]
        for index in indices:
            if index in self.categorical_indices:
                parts.append(self.embeddings[str(index)](self._get_level_indices(covariates, index)).mT.float())
        return torch.cat(parts, dim=1)

    def _reset_scaling(self) -> None:
        self.lower_bound.fill_(-SENTINEL)
        self.upper_bound.fill_(SENTINEL)
        self.center.fill_(0)
        self.scale.fill_(1)

    def _fit_scaling(self, covariates: Tensor) -> None:
        # A positive covariate that varies mostly between windows, such as a price, is log-transformed.
        within_variance, total_variance = _compute_variances(covariates.log())
        self.is_logarithmic.copy_(~(covariates <= 0).any(2).any(0) & (within_variance < 0.25 * total_variance))
        self.is_logarithmic[self.categorical_indices] = False
        self._reset_scaling()
        encoded = self.encode_covariates(covariates)

        center = encoded.nanmean((0, 2)).nan_to_num()
        imputed = encoded.where(~encoded.isnan(), center[:, None])
        minimum, maximum = imputed.amin((0, 2)), imputed.amax((0, 2))
        # Effects are extrapolated by at most one training range.
        self.lower_bound.copy_(2 * minimum - maximum)
        self.upper_bound.copy_(2 * maximum - minimum)
        within_variance, total_variance = _compute_variances(encoded)
        variance = within_variance.where(within_variance > 1e-12 * total_variance, total_variance)
        self.center.copy_(center)
        self.scale.copy_(variance.sqrt().where(maximum > minimum, 1.0))

    def _fit_level_codes(self, values: Tensor, covariates: Tensor) -> None:
        """Regress on the numeric known covariates and on an indicator of each frequent level."""
        numeric_indices = [index for index in self.known_indices if index not in self.categorical_indices]
        columns, code_indices = [self.encode_covariates(covariates)[:, numeric_indices]], []
        for index in sorted(set(self.known_indices) - set(numeric_indices)):
            levels, count = self._get_level_indices(covariates, index), self.level_counts[index]
            frequencies = levels.flatten().bincount(minlength=count)[:count]
            frequent_levels = frequencies.argsort(descending=True, stable=True)[:MAX_LEVELS]
            indicators = (levels[:, None] == frequent_levels[:, None]).double()
            columns.append(indicators.masked_fill(levels[:, None] == count, torch.nan))
            code_indices.append(self.level_offsets[index] + frequent_levels)
        design = center_in_time(torch.cat(columns, dim=1)).nan_to_num()
        effects = estimate_pooled_effects(values, design, self.season_length)
        self.level_codes.zero_()
        self.level_codes[torch.cat(code_indices)] = effects[len(numeric_indices) :]


def _compute_logarithm(values: Tensor) -> Tensor:
    """Return the logarithm, and NaN for a value that is not positive."""
    return values.where(values > 0, torch.nan).log()


def _compute_variances(covariates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the within-window and total variance of each covariate in `(windows, covariates, time)`."""
    deviations = covariates - covariates.nanmean((0, 2), keepdim=True)
    return center_in_time(covariates).square().nanmean((0, 2)), deviations.square().nanmean((0, 2))
