"""The nonseasonal components of a synthetic series: trends, noise, shocks and covariate effects."""

import math

import torch
from torch import Tensor

from hf_ts.data.synthetic.sampler import Sampler, convolve
from hf_ts.data.synthetic.seasonality import Calendar


def draw_noise_and_level(sampler: Sampler, calendar: Calendar, is_smooth: Tensor, seasonality: Tensor) -> Tensor:
    """White noise, autoregressive noise and a stochastic trend, with a one-step error of about 1.

    Where `is_smooth`, the trend causes most of that error, as in macroeconomic series and slow sensors.
    """
    steps = sampler.steps
    volatility = sampler.draw_amplitude(0.6, 0.1, 0.7) * sampler.draw_smooth_noise(sampler.draw_log_uniform(6, 300))
    seasonal_volatility = sampler.draw_flag(0.35) * sampler.draw_normal(0.2, 0.3) * (seasonality / 3).tanh()
    volatility = (volatility + seasonal_volatility).exp()

    noise = sampler.draw_heavy_tailed_noise()
    noise = noise + sampler.draw_flag(0.3) * sampler.draw_normal(0, 0.12) * (noise.abs() - 0.8) * 3
    noise = noise * torch.where(is_smooth, sampler.draw_amplitude(0.5, 0.05, 0.7), 1.0)

    # The impulse response is a sum of a fast and a slow decay, a damped oscillation and seasonal echoes.
    is_frequent = calendar.steps_per_year > 12
    fast_timescale = sampler.draw_log_uniform(0.7, 8) * calendar.steps_per_day.clamp(min=1) ** 0.5
    fast_gain = sampler.draw_amplitude(0.4 + 0.45 * is_frequent, 0.2, 1.3)
    fast_gain = fast_gain.maximum(1.0 * (is_smooth & is_frequent))
    response = fast_gain * (-steps / fast_timescale).exp()
    slow_timescale = sampler.draw_log_uniform(6, 250)
    slow_gain = sampler.draw_amplitude(0.6, 0.4, 3) / slow_timescale.sqrt()
    response = response + slow_gain * (-steps / slow_timescale).exp()
    period = sampler.draw_log_uniform(5, 90)
    oscillation = (2 * math.pi * steps / period).sin() * (-steps / period / sampler.draw_log_uniform(0.2, 2)).exp()
    response = response + sampler.draw_amplitude(0.2, 0.5, 4) / period.sqrt() * oscillation
    season = calendar.short_season
    echoes = (-(steps % season) / fast_timescale.clamp(max=3)).exp() * sampler.draw_uniform(0.5, 0.98) ** (
        steps / season
    )
    response = response + sampler.draw_amplitude(0.3 * (season > 1), 0.1, 0.6) * echoes
    # Inertia spreads each innovation over the following steps.
    inertia = sampler.draw_amplitude(0.5 * (is_smooth & is_frequent), 0.5, 5) + 1e-3
    response = response * (1 - (-(steps + 1) / inertia).exp()) * (1 + inertia)
    stationary = convolve(sampler.draw_heavy_tailed_noise() * volatility, response)

    # The trend's increments are white noise plus an AR(1) slope. Both are weaker at higher sampling rates.
    rate_factor = (12 / calendar.steps_per_year.clamp(12, 2000)) ** 0.45
    walk_gain = sampler.draw_amplitude(0.8, 0.04, 0.7) * rate_factor
    is_integrated = is_smooth & (~is_frequent | sampler.draw_flag(0.4))
    walk_gain = torch.where(is_integrated, sampler.draw_uniform(0.3, 1), walk_gain)
    slope_timescale = sampler.draw_log_uniform(1, 40)
    slope_gain = sampler.draw_amplitude(0.65 - 0.35 * is_frequent, 0.08, 1.2) / slope_timescale**0.75
    response = walk_gain * ((steps == 0) + slope_gain * (-steps / slope_timescale).exp())
    level = convolve(sampler.draw_heavy_tailed_noise() * volatility, response).cumsum(1)
    return noise * volatility + stationary + level


def draw_growth(sampler: Sampler, calendar: Calendar, noise_scale: Tensor, drift: Tensor, age: Tensor) -> Tensor:
    """A piecewise linear or saturating trend in log units. Growth is more common than decline, and often slows.

    `age` is the time before the forecast origin, as a fraction of the history.
    """
    steps_per_year = calendar.steps_per_year
    yearly_growth = sampler.draw_normal(0.7, 0.9) * sampler.draw_log_uniform(0.015, 0.12)
    slope = yearly_growth / steps_per_year * (steps_per_year.clamp(12, 1000) / 12) ** 0.2
    noise_slope = sampler.draw_normal(0.4, 1) * noise_scale * sampler.draw_log_uniform(2, 80) / sampler.step_count
    slope = torch.where(sampler.draw_flag(0.15), noise_slope, slope)
    slope = torch.where(sampler.draw_flag(0.03), sampler.draw_uniform(0.1, 0.6) / steps_per_year, slope)
    slope = slope * sampler.draw_flag(torch.where(steps_per_year > 12, 0.55, 0.85))
    change_rate = sampler.draw_log_uniform(0.05, 0.6) / steps_per_year.clamp(3, 400)
    changes = sampler.draw_segments(change_rate) * sampler.draw_amplitude(0.75, 0.35, 1.8)
    deceleration = (drift * sampler.draw_amplitude(0.45, 0.5, 3) * (age.clamp(-1, 1) - 0.6)).exp()
    growth = (slope * (1 + drift * changes) * deceleration).cumsum(1)

    # A product life cycle: logistic adoption, and optionally a later decline.
    position = (sampler.steps / sampler.step_count - sampler.draw_uniform(0, 1.1)) * sampler.draw_log_uniform(5, 60)
    adoption = position.sigmoid() - sampler.draw_flag(0.3) * (position / 2 - sampler.draw_uniform(1, 6)).sigmoid()
    return growth + adoption * drift * sampler.draw_amplitude(0.07, 0.2, 2.5) * sampler.draw_sign(0.65)


def draw_shocks(sampler: Sampler, calendar: Calendar, history_length: Tensor, seasonality: Tensor) -> Tensor:
    """Level shifts, decaying bursts, outliers and temporary regimes, in units of the noise."""
    shift_rate = sampler.draw_amplitude(0.3, 0.5, 5) / history_length.clamp(40, 700)
    shifts = sampler.draw_events(shift_rate) * sampler.draw_noise() * sampler.draw_log_uniform(1.5, 20)

    burst_rate = sampler.draw_amplitude(0.15 + 0.15 * (calendar.steps_per_year > 12), 0.004, 0.12)
    burst_rate = burst_rate * (sampler.draw_uniform(-2, 2).clamp(min=0) * (seasonality / 2).tanh()).exp()
    is_infrequent = calendar.steps_per_year <= 12
    burst_sign = (torch.where(is_infrequent, 0.45, 0.8) - sampler.draw_uniform()).sign()
    bursts = sampler.draw_events(burst_rate) * (0.7 * sampler.draw_noise()).exp() * sampler.draw_log_uniform(1.5, 7)
    response = (-sampler.steps / sampler.draw_log_uniform(0.4, 12)).exp()
    response = response * (1 - (-(sampler.steps + 1) / sampler.draw_log_uniform(0.1, 2)).exp())
    bursts = burst_sign * convolve(bursts, response)

    outliers = sampler.draw_events(sampler.draw_amplitude(0.3, 0.002, 0.04)) * sampler.draw_log_uniform(2, 10)
    outliers = outliers * (sampler.draw_noise() + sampler.draw_normal())

    duration = sampler.draw_log_uniform(2, 60)
    regimes = sampler.draw_intervals(sampler.draw_amplitude(0.12, 0.02, 0.6) / duration, duration)
    return shifts.cumsum(1) + bursts + outliers + regimes * sampler.draw_normal() * sampler.draw_log_uniform(2, 12)


def draw_covariate(sampler: Sampler, calendar: Calendar, seasonality: Tensor) -> tuple[Tensor, Tensor]:
    """A known covariate (continuous, a promotion flag or a price) and its effect in units of the noise."""
    timescale = sampler.draw_log_uniform(1, 100)
    continuous = sampler.apply_decay(sampler.draw_noise(), timescale) * (2 / timescale).sqrt()
    continuous = torch.lerp(continuous, sampler.draw_smooth_noise(timescale), sampler.draw_uniform(-1, 1).clamp(min=0))
    continuous = continuous + sampler.draw_flag(0.5) * sampler.draw_normal(0, 1.5) * (seasonality / 4).tanh()
    continuous = continuous + sampler.draw_amplitude(0.2, 1, 10) * (sampler.steps / sampler.step_count - 0.8)
    continuous = continuous.where(sampler.draw_flag(0.8), (continuous - 0.5).clamp(min=0) * 2)

    duration = sampler.draw_log_uniform(0.5, 12) * calendar.steps_per_day.clamp(min=1) ** 0.7
    promotion = sampler.draw_intervals(sampler.draw_log_uniform(0.02, 0.4) / duration.clamp(min=1), duration)
    period = calendar.short_season.clamp(4, 24) * sampler.draw_uniform(1, 5).floor()
    recurring = (calendar.clock % period < period * sampler.draw_uniform(0.1, 0.5)) & (
        sampler.draw_smooth_noise(period) > -0.7
    )
    promotion = torch.where(sampler.draw_flag(0.2), recurring, promotion)
    depth = 1 + sampler.draw_flag(0.3) * 0.4 * sampler.draw_segments(1 / (duration + 1))
    price = sampler.draw_segments(sampler.draw_log_uniform(0.01, 0.3))
    kind = sampler.draw_uniform()
    covariate = torch.where(kind < 0.5, continuous, torch.where(kind < 0.9, 2 * promotion * depth, price))

    nonlinear = (covariate - sampler.draw_normal(0, 0.7)).abs()
    effect = torch.lerp(covariate, nonlinear, sampler.draw_flag(0.25) * sampler.draw_uniform())
    effect = effect + sampler.draw_flag(0.3) * sampler.draw_normal(0, 0.3) * effect.roll(1, 1)
    effect = (
        effect * (sampler.draw_uniform(0, 0.35) * sampler.draw_smooth_noise(sampler.draw_log_uniform(3, 300))).exp()
    )
    effect = effect * sampler.draw_amplitude(0.6, 0.3, 6) * sampler.draw_sign(0.7)
    measurement_error = sampler.draw_amplitude(0.3 * (kind < 0.5), 0.05, 0.6) * sampler.draw_noise()
    return covariate + measurement_error, effect
