"""Batches of synthetic forecasting problems."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hf_ts.data.synthetic.dynamics import draw_covariate, draw_growth, draw_noise_and_level, draw_shocks
from hf_ts.data.synthetic.observation import apply_link, apply_reporting, draw_closures, draw_counts, draw_missing_mask
from hf_ts.data.synthetic.sampler import Sampler
from hf_ts.data.synthetic.seasonality import Calendar, draw_calendar, draw_seasonality


class WindowShape(NamedTuple):
    """The lengths of a batch, its size as a multiple of the batch size, and the probability of drawing it."""

    context_length: int
    prediction_length: int
    size_factor: int
    probability: float


WINDOW_SHAPES = (WindowShape(128, 32, 3, 0.33), WindowShape(512, 64, 2, 0.3), WindowShape(2048, 384, 1, 0.37))
COVARIATE_COUNTS = (0, 0, 0, 0, 0, 0, 0, 1, 2, 4)


def generate_batch(
    generator: torch.Generator, series_count: int, window_index: int, covariate_count: int = 0
) -> dict[str, Tensor]:
    """Generate independent series on the device of `generator`.

    Args:
        generator: The source of all randomness.
        series_count: Number of series.
        window_index: Index into `WINDOW_SHAPES`, which sets the lengths and the mix of frequencies.
        covariate_count: Covariates besides a holiday flag and a closure flag; 0 generates none at all.

    Returns:
        The keyword arguments of a forecasting model: `past_values` and `future_values` of shape `(series, time, 1)`
        with NaN for missing steps, `season_lengths` of shape `(series, 2)`, and any covariates.
    """
    origin, prediction_length = WINDOW_SHAPES[window_index][:2]
    sampler = Sampler(generator, series_count, origin + prediction_length)
    calendar = draw_calendar(sampler, window_index)
    history_length, horizon = _draw_lengths(sampler, calendar, origin)
    history_mask = (sampler.steps >= origin - history_length) & (sampler.steps < origin)

    is_stochastic = sampler.draw_flag(0.96)
    drift = 1.0 * (is_stochastic & sampler.draw_flag(0.93))
    is_count = is_stochastic & sampler.draw_flag(torch.where(calendar.steps_per_year > 4, 0.16, 0.03))
    smooth_probability = 0.25 + 0.15 * (calendar.steps_per_year <= 4) + 0.3 * (calendar.steps_per_year == 1)
    is_smooth = sampler.draw_flag(smooth_probability + 0.3 * (calendar.steps_per_day > 1)) & ~is_count
    noise_scale = torch.where(is_smooth, sampler.draw_log_uniform(0.003, 0.06), sampler.draw_normal(-2.6, 0.9).exp())
    noise_scale = noise_scale * torch.where(is_smooth & (calendar.steps_per_year == 1), 3.0, 1.0)

    seasonality, holiday_mask = draw_seasonality(sampler, calendar, drift)
    # Smooth economic series are often published with their seasonality removed.
    seasonality = seasonality * ~(is_smooth & (calendar.steps_per_day <= 1) & sampler.draw_flag(0.5))
    seasonality = seasonality * sampler.draw_amplitude(0.06, 2, 12).clamp(min=1)
    irregular = draw_noise_and_level(sampler, calendar, is_smooth, seasonality)
    irregular = irregular * torch.where(is_count, sampler.draw_uniform(0.3, 1.2), 1.0)
    irregular = irregular + draw_shocks(sampler, calendar, history_length, seasonality) * sampler.draw_flag(0.8)
    covariates = []
    for _ in range(covariate_count):
        covariate, effect = draw_covariate(sampler, calendar, seasonality)
        covariates.append(covariate)
        irregular = irregular + effect / covariate_count**0.25

    # The limit keeps the seasonal range of an exponential link within a factor of a few hundred.
    noise_scale = noise_scale.minimum(2.8 / seasonality.abs().amax(1, keepdim=True)).clamp(max=0.6)
    growth = draw_growth(sampler, calendar, noise_scale, drift, (origin - sampler.steps) / history_length)
    latent = noise_scale * irregular * is_stochastic + growth
    recent_mask = history_mask & (sampler.steps >= origin - 32)
    latent = latent - (latent * recent_mask).sum(1, keepdim=True) / recent_mask.sum(1, keepdim=True)
    latent = latent + noise_scale * seasonality
    values = apply_link(sampler, latent, history_mask, is_stochastic)
    values = torch.where(is_count, draw_counts(sampler, latent), values)
    values = torch.where(
        sampler.draw_flag(0.012), (values * (sampler.steps >= origin - history_length)).cumsum(1), values
    )
    values = torch.where(drift > 0, apply_reporting(sampler, values, history_length, origin), values)
    closed_mask = draw_closures(sampler, calendar, holiday_mask) & is_stochastic
    values = values * ~closed_mask

    is_visible = history_mask & ~draw_missing_mask(sampler)
    is_target = (sampler.steps >= origin) & (sampler.steps < origin + horizon)
    values = values.where(is_visible | is_target, torch.nan)[..., None]
    # A caller may omit the long season, or both.
    season_lengths = torch.cat([calendar.short_season, calendar.long_season.where(sampler.draw_flag(0.95), 1.0)], 1)
    batch = {
        "past_values": values[:, :origin],
        "future_values": values[:, origin:],
        "season_lengths": season_lengths.where(sampler.draw_flag(0.97), 1.0).long(),
    }
    if covariates:
        flags = [mask & sampler.draw_flag(0.75) for mask in (holiday_mask, closed_mask)]
        stacked = torch.stack(covariates + flags, dim=-1)
        batch |= {"past_covariates": stacked[:, :origin], "future_covariates": stacked[:, origin:]}
    return batch


def _draw_lengths(sampler: Sampler, calendar: Calendar, origin: int) -> tuple[Tensor, Tensor]:
    """Each series' history length and number of target steps."""
    max_length = calendar.max_history_length.clamp(max=origin)
    history_length = (max_length * sampler.draw_uniform(0.15, 1.25)).minimum(max_length)
    history_length = history_length.where(sampler.draw_flag(0.85), max_length ** sampler.draw_uniform(0.0, 1.0).sqrt())
    horizon = calendar.usual_horizon.clamp(max=sampler.step_count - origin) * sampler.draw_log_uniform(0.1, 4).clamp(
        max=1
    )
    horizon = horizon.maximum(calendar.usual_horizon.clamp(max=16))
    return history_length.round(), horizon.where(sampler.draw_flag(0.93), sampler.step_count - origin)


@dataclass(frozen=True)
class SyntheticSeries:
    """An unlimited dataset for `TimeSeriesTrainer`. Each batch has one of `WINDOW_SHAPES`.

    Args:
        length: The number of items that an evaluation reads.
        device: Where batches are generated.
    """

    length: int = 4096
    device: torch.device | str = "cpu"

    def __len__(self) -> int:
        return self.length

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def sample(self, generator: np.random.Generator, size: int) -> dict[str, Tensor]:
        """A random batch of `size` series times the `size_factor` of its shape."""
        index = int(generator.choice(len(WINDOW_SHAPES), p=[shape.probability for shape in WINDOW_SHAPES]))
        seeded = torch.Generator(self.device).manual_seed(int(generator.integers(2**62)))
        covariate_count = int(generator.choice(COVARIATE_COUNTS))
        return generate_batch(seeded, size * WINDOW_SHAPES[index].size_factor, index, covariate_count)

    def gather_batch(self, items: np.ndarray) -> dict[str, Tensor]:
        """The batch that the indices `items` determine."""
        return self.sample(np.random.default_rng(items), len(items))
