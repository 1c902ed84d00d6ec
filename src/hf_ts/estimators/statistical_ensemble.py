"""Classical forecasts of a window: exponential smoothing, Theta, seasonal naive, seasonal mean and median."""

from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.layers.normalization import Window, safe_divide, sum_by_phase

# Each forecaster's share of the ensemble before validation.
STATISTICAL_WEIGHTS = {
    "smoothing": 0.06,
    "theta": 0.22,
    "drift": 0.31,
    "damped_trend": 0.31,
    "seasonal_naive": 0.08,
    "seasonal_mean": 0.01,
    "median": 0.01,
}
_SMOOTHING_STEPS = 96
# Each grid point is (alpha, beta, damping).
_LEVEL_GRID = tuple((alpha, 0.0, 0.0) for alpha in (0.05, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0))
_TREND_GRID = tuple(product((0.15, 0.4, 0.7, 1.0), (0.08, 0.3), (0.85, 0.97)))


class StatisticalEnsemble(nn.Module):
    """The forecasters of `STATISTICAL_WEIGHTS`, each estimated within the window."""

    def __init__(self, prediction_length: int) -> None:
        super().__init__()
        self.prediction_length = prediction_length

    def forward(self, window: Window) -> Tensor:
        """Return the `(members, ..., horizon)` standardized forecasts, in the order of `STATISTICAL_WEIGHTS`."""
        horizon, season_length, values = self.prediction_length, window.season_length, window.standardized
        length, valid_mask = values.shape[-1], window.valid_mask
        steps = torch.arange(horizon, device=values.device)
        count = valid_mask.sum(-1, keepdim=True)

        # Positive data has multiplicative seasonality, measured from `zero`: the data's 0 in standardized units.
        zero = -safe_divide(window.mean, window.std).clamp(max=1e3).float()
        is_positive = values.where(valid_mask, torch.inf).amin(-1, keepdim=True) > 0.95 * zero
        is_positive &= zero < 0
        seasonal = _estimate_seasonal_indices(values, valid_mask, season_length, zero, is_positive)
        past_seasonal = seasonal[..., torch.arange(-length, 0, device=values.device) % season_length]
        ratio_adjusted = (values + zero * past_seasonal) / (1 + past_seasonal)
        adjusted = torch.where(is_positive, ratio_adjusted, values - past_seasonal) * valid_mask

        recent, recent_mask = adjusted[..., -_SMOOTHING_STEPS:], valid_mask[..., -_SMOOTHING_STEPS:]
        time = torch.arange(recent.shape[-1], device=values.device)
        slope = _estimate_slope(recent, recent_mask, time)
        level = forecast_by_smoothing(recent, recent_mask, _LEVEL_GRID, horizon)
        detrended = recent - slope * (time - time[-1])
        drift = forecast_by_smoothing(detrended, recent_mask, _LEVEL_GRID, horizon) + slope * (steps + 1)
        damped_trend = forecast_by_smoothing(recent, recent_mask, _TREND_GRID, horizon)
        mean = (adjusted.sum(-1, keepdim=True) / count.clamp(min=1)).expand_as(level)
        trends = torch.stack([level, (level + drift) / 2, drift, damped_trend, mean])
        future_seasonal = seasonal[..., steps % season_length]
        *smoothed, seasonal_mean = trends + torch.where(is_positive, (trends - zero) * future_seasonal, future_seasonal)

        lag = torch.where(count >= season_length, min(season_length, length), 1)
        naive = values.gather(-1, length - lag + steps % lag)
        median = values.where(valid_mask, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num().expand_as(naive)
        return torch.stack([*smoothed, naive, seasonal_mean, median])


def _estimate_seasonal_indices(
    values: Tensor, valid_mask: Tensor, season_length: int, zero: Tensor, is_positive: Tensor
) -> Tensor:
    """Return `(..., season_length)` indices by classical decomposition: relative if `is_positive`, else additive.

    The indices are shrunk by the ratio of their sampling variance to their variance, so noise gets indices near 0.
    """
    length, radius = values.shape[-1], season_length // 2
    if season_length == 1 or length < 2 * season_length:
        return values.new_zeros(*values.shape[:-1], season_length)
    cumulative_sums = F.pad(values.cumsum(-1), (1, 0))
    trend = (cumulative_sums[..., season_length:] - cumulative_sums[..., :-season_length]) / season_length
    if season_length % 2 == 0:
        trend = (trend[..., 1:] + trend[..., :-1]) / 2
    detrended = values[..., radius:-radius] - trend
    detrended = torch.where(is_positive, safe_divide(detrended, trend - zero), detrended)
    has_trend = F.pad(valid_mask[..., : -2 * radius], (radius, radius))
    detrended = F.pad(detrended, (radius, radius)).where(has_trend, 0.0)

    # Weights decay with age, as seasonal patterns drift.
    weights = has_trend * 0.85 ** (torch.arange(length, 0, -1, device=values.device) / season_length)
    phase_weights = sum_by_phase(weights, season_length)
    indices = safe_divide(sum_by_phase(detrended * weights, season_length), phase_weights)
    indices = indices - indices.mean(-1, keepdim=True)
    num_cycles = safe_divide(phase_weights**2, sum_by_phase(weights**2, season_length)).mean(-1, keepdim=True)
    variance = safe_divide((detrended**2 * weights).sum(-1, keepdim=True), phase_weights.sum(-1, keepdim=True))
    seasonal_variance = indices.square().mean(-1, keepdim=True)
    sampling_variance = (variance - seasonal_variance).clamp(min=0) / (num_cycles - 1).clamp(min=0.25)
    shrinkage = (1 - safe_divide(sampling_variance, seasonal_variance)).clamp(0, 1)
    indices = indices * shrinkage * (phase_weights > 0).all(-1, keepdim=True)
    return indices.where(~is_positive, indices.clamp(min=-0.95))


def _estimate_slope(values: Tensor, valid_mask: Tensor, time: Tensor) -> Tensor:
    mean_time = (time * valid_mask).sum(-1, keepdim=True) / valid_mask.sum(-1, keepdim=True).clamp(min=1)
    centered = (time - mean_time) * valid_mask
    return safe_divide((centered * values).sum(-1, keepdim=True), centered.square().sum(-1, keepdim=True))


def forecast_by_smoothing(values: Tensor, valid_mask: Tensor, grid: tuple, horizon: int) -> Tensor:
    """Map `(..., time)` to `(..., horizon)` by damped-trend smoothing, averaged over `grid` by likelihood."""
    matrix = _get_smoothing_matrix(grid, values.shape[-1], horizon).to(values.device)
    error_matrix, forecast_matrix = matrix.split([len(grid) * values.shape[-1], len(grid) * horizon], dim=1)
    first_value = values.gather(-1, valid_mask.byte().argmax(-1, keepdim=True))
    values = (values - first_value) * valid_mask
    errors = torch.linalg.vector_norm((values @ error_matrix).unflatten(-1, (len(grid), -1)), dim=-1)
    # The log-likelihood is halved: the model is misspecified, and flatter weights forecast better.
    weights = (-0.5 * valid_mask.sum(-1, keepdim=True) * (errors + 1e-4).log()).softmax(-1)
    return first_value + (weights[..., None] * (values @ forecast_matrix).unflatten(-1, (len(grid), -1))).sum(-2)


@torch.compiler.assume_constant_result
def _get_smoothing_matrix(grid: tuple, length: int, horizon: int) -> Tensor:
    # The cache holds an array, because a tensor that is created during export has no values.
    return torch.from_numpy(_compute_impulse_responses(grid, length, horizon))


@lru_cache(maxsize=8)
def _compute_impulse_responses(grid: tuple, length: int, horizon: int) -> np.ndarray:
    """Return the impulse responses of the one-step errors and of the forecasts, which are linear in the window."""
    alpha, beta, damping = np.array(grid).T[..., None]
    level = trend = np.zeros((len(grid), length))
    errors = []
    for impulses in np.eye(length):
        errors.append(impulses - level - damping * trend)
        level, trend = level + damping * trend + alpha * errors[-1], damping * trend + alpha * beta * errors[-1]
    damped_steps = np.cumsum(damping ** np.arange(1, horizon + 1), axis=-1)
    matrices = np.stack(errors, axis=-1), level[..., None] + trend[..., None] * damped_steps[:, None]
    return np.hstack([matrix.swapaxes(0, 1).reshape(length, -1) for matrix in matrices], dtype=np.float32)
