"""The inputs of lag regression: one row for each window and horizon step.

Every statistic ignores NaN, and is NaN where it has no observed value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.data.standardising import is_constant

MAX_LONG_CYCLES = 6
_LONG_CYCLE_DECAY = 0.8
_MAX_LONE_SHORT_SEASON = 31
# Half-lives, in short seasons, of the means over one phase. The first selects the last observed value.
_CYCLE_HALF_LIVES = (0.1, 2.0, 8.0, 32.0)


class Seasons(NamedTuple):
    """Season lengths in steps, where 1 means none. `long` may be fractional, and may equal `short`."""

    short: int
    long: float

    @classmethod
    def select(cls, season_lengths: Sequence[float], context_length: int) -> Seasons:
        """Use those of up to two increasing `season_lengths` of which the context holds a full cycle."""
        lengths = [length for length in season_lengths if int(length) <= context_length] or [1.0]
        # A few cycles of a lone long season estimate no profile of its many phases.
        return cls(round(lengths[0]) if len(lengths) > 1 or lengths[0] <= _MAX_LONE_SHORT_SEASON else 1, lengths[-1])

    @property
    def unit(self) -> int:
        """The number of steps of which the lengths of recent means are multiples."""
        return max(self.short, 4)


class LagRows(NamedTuple):
    """Float32 tensors of shape `(windows, steps, columns)`, in units of `(value - location) / scale`.

    Attributes:
        features: The inputs of the regression.
        predictors: Complete forecasts, such as the value one season earlier; NaN where the history lacks one.
        adjustments: Terms that can be added to a predictor, such as a trend or a covariate's effect.
        location, scale: `(windows, 1, 1)` float64. `scale` is 0 for a constant window.
        minimum: `(windows, 1, 1)`: the data's 0 if the window has no negative value, or else minus infinity.
    """

    features: Tensor
    predictors: Tensor
    adjustments: Tensor
    location: Tensor
    scale: Tensor
    minimum: Tensor


@dataclass
class _Columns:
    """Lists of `(windows, steps or 1, columns)` tensors."""

    predictors: list[Tensor] = field(default_factory=list)
    adjustments: list[Tensor] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)


def count_columns(seasons: Seasons, covariate_count: int) -> tuple[int, int, int]:
    """Return the number of features, predictors and adjustments of `build_lag_rows`."""
    has_short, has_long = seasons.short > 1, seasons.long > 1
    predictor_count = 6 + 6 * has_short + 9 * has_long
    adjustment_count = 3 + 3 * has_short + 5 * has_long + 3 * (covariate_count > 0)
    feature_count = 17 + 7 * has_long + 5 * covariate_count
    return feature_count + predictor_count + adjustment_count, predictor_count, adjustment_count


def build_lag_rows(values: Tensor, steps: Tensor, horizon: int, seasons: Seasons, covariates: Tensor | None) -> LagRows:
    """Compute the rows of each window from that window alone.

    Args:
        values: `(windows, time)` float64 histories, with at least `6 * seasons.unit` steps including NaN padding.
        steps: `(windows, steps)` indices into the horizon.
        covariates: `(windows, covariates, time + horizon)` standardized known covariates.
    """
    unit, length = seasons.unit, values.shape[1]
    location = _compute_decayed_means(values, [unit]).nan_to_num()
    deviations = _compute_decayed_means((values - location).abs(), [max(2 * horizon, 2 * unit, 12), math.inf])
    # The second term keeps the scale positive after a long constant segment.
    scale = (deviations[:, :1] + 0.05 * deviations[:, 1:]).nan_to_num()
    scale = scale.masked_fill(is_constant(scale, location), 0.0)
    divisor = scale.where(scale > 0, 1.0)
    normalized = ((values - location) / divisor).masked_fill((scale == 0) & ~values.isnan(), 0.0).float()
    zero = (-location / divisor).float().clamp(-1e6, 1e6)
    minimum = zero.masked_fill((values < 0).any(1, keepdim=True), -torch.inf)

    columns = _Columns()
    _add_level_and_trend(columns, normalized, steps, seasons)
    _add_short_season(columns, normalized, steps, seasons)
    # Weight on 0 shrinks the forecast of a sparse series in proportion to its level.
    columns.predictors.append(minimum.where((values == 0).any(1, keepdim=True), torch.nan)[:, None])
    if seasons.long > 1:
        _add_long_season(columns, normalized, steps, seasons, minimum)
    if covariates is not None:
        _add_covariates(columns, normalized, steps, seasons, covariates.float())
    is_zero = (values == 0).float().masked_fill(values.isnan(), torch.nan)[:, -min(length, 64 * unit) :]
    window_features = [
        zero.clamp(-1e4, 1e4).asinh() / 3,
        (~values.isnan()).sum(1, keepdim=True).float().log1p().clamp(max=5) / 2,
        2 * _compute_decayed_means(is_zero, [unit, 16 * unit]),
        (deviations[:, 1:] / divisor + 0.02).log().float(),
    ]
    lead = steps + 1.0
    lead_features = [2 * lead.log() / max(1.0, math.log(horizon)), 2 * lead / horizon, 2 / lead]
    columns.features += [torch.cat(window_features, 1)[:, None], torch.stack(lead_features, -1)]

    predictors, adjustments, features = (
        torch.cat([part.expand(*steps.shape, -1) for part in parts], -1)
        for parts in (columns.predictors, columns.adjustments, columns.features)
    )
    features = torch.cat([_compress(predictors), _compress(adjustments), features], -1).nan_to_num_(0, 0, 0)
    statistics = (tensor[..., None] for tensor in (location, scale, minimum))
    return LagRows(features, predictors, adjustments.nan_to_num_(0, 0, 0), *statistics)


def _add_level_and_trend(columns: _Columns, values: Tensor, steps: Tensor, seasons: Seasons) -> None:
    unit, lead = seasons.unit, steps[..., None] + 1.0
    recent, positions = _get_recent(values, seasons)
    columns.predictors.append(_compute_decayed_means(values, [0.1, 1.5, 4 * unit, 16 * unit])[:, None])
    columns.predictors.append(_compute_median(values[:, -3 * unit :])[:, None, None])
    spans = torch.tensor([unit, 3 * unit, max(round(seasons.long), 6 * unit)], device=values.device)
    changes = _compute_decayed_means(
        recent[:, None] - _gather_lags(values, positions[:, None] - spans[:, None]), [unit / 2]
    )
    # A slope is damped beyond the span over which it was measured.
    columns.adjustments.append(changes.mT / spans * lead / (1 + lead / (2 * spans)))
    columns.features += [_compress(recent[:, None, -4:]), _compute_log_errors(recent.diff(), seasons)]


def _add_short_season(columns: _Columns, values: Tensor, steps: Tensor, seasons: Seasons) -> None:
    """Means and medians of the target's phase, and the recent residuals of that profile."""
    recent, positions = _get_recent(values, seasons)
    cycles = _fold_by_phase(values, seasons.short)
    means = _compute_decayed_means(cycles, _CYCLE_HALF_LIVES)  # (windows, phases, half-lives)
    spread = _compute_decayed_means((cycles - means[..., 2:3]).abs(), _CYCLE_HALF_LIVES[2:3])
    residuals = recent - means[:, positions[0] % seasons.short, 2]
    windows, phases = torch.arange(values.shape[0], device=values.device)[:, None], steps % seasons.short
    columns.features += [(spread + 0.05).log()[windows, phases], _compute_log_errors(residuals, seasons)]
    if seasons.short > 1:
        medians = torch.stack([_compute_median(cycles[..., -count:]) for count in (5, 13)], -1)
        columns.predictors.append(torch.cat([means, medians], -1)[windows, phases])
        columns.adjustments.append(_compute_decayed_means(residuals, _list_residual_half_lives(seasons))[:, None])


def _add_long_season(columns: _Columns, values: Tensor, steps: Tensor, seasons: Seasons, minimum: Tensor) -> None:
    """The target's values in earlier long seasons, moved to the current level, and their deviations from their own."""
    recent, positions = _get_recent(values, seasons)
    period = seasons.short if seasons.long > 1.5 * seasons.short else 1
    cycle_count = min(MAX_LONG_CYCLES, math.ceil(values.shape[1] / seasons.long))
    # The same statistics are computed for the targets and, to measure their errors, for the recent positions.
    targets, step_count = torch.cat([steps, positions.expand(steps.shape[0], -1)], 1)[..., None], steps.shape[1]
    cycles = (targets.clamp(min=0) / (seasons.long - period / 2)).floor() + torch.arange(cycle_count).to(steps) + 1
    # For daily data these are the same weekday and the same date in earlier years.
    same_phase = targets - (cycles * (seasons.long / period)).round().long() * period
    same_date = targets - (cycles * seasons.long).round().long()
    weights = _LONG_CYCLE_DECAY ** torch.arange(cycle_count, device=values.device)[:, None]
    lags = _gather_lags(values, same_phase)
    profiles = torch.cat([lags[..., :1], _compute_means(lags, weights), _compute_median(lags)[..., None]], -1)
    future, fitted = profiles[:, :step_count], profiles[:, step_count:].mT
    errors = recent[:, None] - fitted
    half_lives = _list_residual_half_lives(seasons)
    biases = _compute_decayed_means(errors, half_lives)  # (windows, profiles, half-lives)
    profile_indices, half_life_indices = [0, 1, 1, 1, 2], [1, 0, 1, 2, 2]
    shifted = future[..., profile_indices] + biases[:, None, profile_indices, half_life_indices]
    level = _compute_decayed_means(fitted[:, 1].masked_fill(recent.isnan(), torch.nan), half_lives[1:2]) - minimum
    ratio = (1 + biases[:, 1, 1:2] / level).clamp(0, 3).where(level.isfinite() & (level > 1e-3), torch.nan)
    scaled = minimum + (future[..., 1] - minimum) * ratio
    columns.predictors += [future, shifted, scaled[..., None]]

    smoothed = _compute_moving_average(values, period * max(3, round(seasons.long / period / 12)))
    smooth_profile = _compute_means(_gather_lags(smoothed, same_date), weights)
    current = _compute_decayed_means(smooth_profile[:, step_count:, 0], half_lives[1:2])
    columns.adjustments.append(smooth_profile[:, :step_count] - current[..., None])
    neighbors = period * torch.tensor([-2, -1, 1, 2], device=values.device)
    for indices in (same_phase[:, :step_count], same_date[:, :step_count]):
        anomalies = _gather_lags(values, indices) - _compute_median(
            _gather_lags(values, indices[..., None] + neighbors)
        )
        columns.adjustments.append(torch.stack([_compute_median(anomalies), anomalies.nanmean(-1)], -1))

    lags = lags[:, :step_count]
    spread = (lags - future[..., 1:2]).abs().nanmean(-1)
    counts = (~lags.isnan()).sum(-1).float()
    columns.features += [
        torch.stack([(spread + 0.05).log(), counts.log1p(), lags[..., 0].isnan().float()], -1),
        _compute_log_errors(errors[:, 0], seasons),
        _compute_log_errors(errors[:, 1] - biases[:, 1, 2:], seasons),
    ]


def _add_covariates(columns: _Columns, values: Tensor, steps: Tensor, seasons: Seasons, covariates: Tensor) -> None:
    """Each covariate around the target, and its effect by a ridge regression of the window's seasonal differences."""
    length, lag = values.shape[1], seasons.short
    past = covariates[..., :length].masked_fill(values.isnan()[:, None], torch.nan)
    windows = torch.arange(values.shape[0], device=values.device)[:, None]
    profiles = _compute_decayed_means(_fold_by_phase(past, lag), _CYCLE_HALF_LIVES[1:3])[windows, :, steps % lag]
    positions = [(length + steps + offset).clamp(max=covariates.shape[2] - 1) for offset in (-1, 0, 1)]
    previous, current, following = (covariates[windows, :, indices] for indices in positions)
    baselines = [*profiles.unbind(-1), _compute_decayed_means(past, [0.1]).mT]
    deviations = [current - baseline for baseline in baselines]

    span = min(length - lag, max(24 * seasons.unit, 100))
    design, targets = (
        (series[..., -span:] - series[..., -span - lag : -lag]).nan_to_num().double()
        for series in (past, values[:, None])
    )
    gram = design @ design.mT
    gram = gram + torch.diag_embed(0.05 * gram.diagonal(dim1=1, dim2=2) + 2)
    coefficients = torch.linalg.solve(gram, design @ targets.mT).float()
    columns.adjustments += [deviation.nan_to_num() @ coefficients for deviation in deviations]
    columns.features += map(_compress, (current, *deviations[:2], previous - current, following - current))


def _get_recent(values: Tensor, seasons: Seasons) -> tuple[Tensor, Tensor]:
    """Return the last values of each window and their `(1, time)` positions, which are negative."""
    count = 6 * seasons.unit
    return values[:, -count:], torch.arange(-count, 0, device=values.device)[None]


def _list_residual_half_lives(seasons: Seasons) -> list[float]:
    return [0.1, seasons.unit / 2, 3.0 * seasons.unit]


def _compute_log_errors(errors: Tensor, seasons: Seasons) -> Tensor:
    """Reduce `(windows, time)` to `(windows, 1, 2)` logarithms of recent mean absolute errors."""
    return (_compute_decayed_means(errors.abs(), _list_residual_half_lives(seasons)[1:]) + 0.02).log()[:, None]


def _compress(values: Tensor) -> Tensor:
    """A signed logarithm, which is several times faster than `asinh`."""
    return values.abs().add_(1).log_().copysign_(values).mul_(1.25)


def _compute_means(values: Tensor, weights: Tensor) -> Tensor:
    """Reduce `(..., time)` to `(..., columns)` means under the weights `(time, columns)`."""
    weights = weights.to(values.dtype)
    return (values.nan_to_num() @ weights) / (~values.isnan()).to(values.dtype).matmul(weights)


def _compute_decayed_means(values: Tensor, half_lives: Sequence[float]) -> Tensor:
    """Reduce `(..., time)` to one exponentially weighted mean for each half-life."""
    ages = torch.arange(values.shape[-1] - 1, -1, -1, device=values.device)[:, None]
    exponents = ages / torch.tensor(half_lives, device=values.device)
    # Beyond 30 half-lives the weights follow a power law, so that they do not underflow after a gap.
    return _compute_means(values, torch.exp2(-exponents.minimum(30 + 4 * (exponents / 30).clamp(min=1).log2())))


def _compute_median(values: Tensor) -> Tensor:
    """The median over the last dimension. `nanmedian` alone is the lower of two middle values, which is biased."""
    return (values.nanmedian(-1).values - (-values).nanmedian(-1).values) / 2


def _compute_moving_average(values: Tensor, width: int) -> Tensor:
    """The centered mean of `width` steps."""
    terms = torch.stack([values.nan_to_num(), (~values.isnan()).float()]).double()
    sums = F.pad(terms, (width // 2 + 1, (width - 1) // 2)).cumsum(-1)
    total, count = sums[..., width:] - sums[..., :-width]
    return (total / count.where(count > 0, torch.nan)).float()


def _fold_by_phase(values: Tensor, period: int) -> Tensor:
    """Reshape `(..., time)` to `(..., period, cycles)`. Phase 0 is that of the first step after the window."""
    return F.pad(values, (-values.shape[-1] % period, 0), value=torch.nan).unflatten(-1, (-1, period)).mT


def _gather_lags(values: Tensor, positions: Tensor) -> Tensor:
    """Index `(windows, time)` by `(windows or 1, ...)` positions relative to the origin; NaN outside the window."""
    length = values.shape[1]
    indices = (positions + (length + 1)).clamp_(0, length + 1).flatten(1).expand(values.shape[0], -1)
    return F.pad(values, (1, 1), value=torch.nan).gather(1, indices).unflatten(1, positions.shape[1:])
