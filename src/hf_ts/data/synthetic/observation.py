"""Maps a latent series to observed values: link functions, counts, closures and missing values."""

import torch
from torch import Tensor

from hf_ts.data.synthetic.sampler import Sampler, hold_values
from hf_ts.data.synthetic.seasonality import Calendar


def apply_link(sampler: Sampler, latent: Tensor, history_mask: Tensor, is_stochastic: Tensor) -> Tensor:
    """Apply an exponential, linear, floored or bounded link to `latent`, which is near 0 at the forecast origin."""
    # Beyond a factor of about 50 above the origin, growth is linear.
    exponential = latent.clamp(-12, 4).exp() * (1 + (latent - 4).clamp(min=0))
    minimum = latent.where(history_mask, 0.0).amin(1, keepdim=True)
    linear = (latent + (-minimum * sampler.draw_uniform(1.02, 1.6)).clamp(min=1)).clamp(min=0)
    deviation = ((latent.square() * history_mask).sum(1, keepdim=True) / history_mask.sum(1, keepdim=True)).sqrt()
    signed = latent / (deviation + 1e-6) + sampler.draw_normal(0.6, 1.2)
    bounded = (signed * sampler.draw_log_uniform(0.5, 3)).sigmoid()
    bounded = torch.where(sampler.draw_flag(0.3), signed.clamp(0, 2), bounded)
    kind = sampler.draw_uniform()
    values = torch.where(kind < 0.5, exponential, linear)
    values = torch.where(kind > 0.82, signed, values)
    return torch.where((kind > 0.93) & is_stochastic, bounded.where(kind > 0.96, signed.clamp(min=0)), values)


def draw_counts(sampler: Sampler, log_intensity: Tensor) -> Tensor:
    """Overdispersed Poisson counts, from intermittent to large, optionally zero-inflated or in random order sizes."""
    mean = torch.where(sampler.draw_flag(0.55), sampler.draw_log_uniform(0.04, 3), sampler.draw_log_uniform(2, 200))
    dispersion = sampler.draw_amplitude(0.6, 0.2, 1.1) / mean.clamp(min=1) ** 0.3
    rate = mean * (log_intensity.clamp(-8, 5) + dispersion * sampler.draw_noise()).exp()
    counts = torch.poisson(rate.clamp(max=1e5), generator=sampler.generator)
    sizes = (sampler.draw_amplitude(0.25 * (mean < 1), 0.2, 1) * sampler.draw_noise()).exp()
    return (counts * sizes * 4).round() * ~sampler.draw_events(sampler.draw_amplitude(0.15, 0.02, 0.6))


def apply_reporting(sampler: Sampler, values: Tensor, history_length: Tensor, origin: int) -> Tensor:
    """Add what record keeping causes: partial totals, stale values, outages, launches and discontinuations."""
    steps = sampler.steps
    is_partial = sampler.draw_events(sampler.draw_amplitude(0.15, 0.002, 0.03))
    # An export often ends within its last period.
    is_partial = is_partial | (sampler.draw_flag(0.015) & (steps == origin - 1))
    values = values * torch.where(is_partial, sampler.draw_uniform(-0.2, 0.7, sampler.step_count).clamp(min=0), 1.0)
    update_rate = torch.where(sampler.draw_flag(0.02), sampler.draw_log_uniform(0.02, 0.5), 1.0)
    values = hold_values(values, sampler.draw_events(update_rate))

    duration = sampler.draw_log_uniform(1, 20)
    outages = sampler.draw_intervals(sampler.draw_amplitude(0.05, 0.5, 4) / history_length.clamp(min=60), duration)
    launch = origin - history_length * torch.where(sampler.draw_flag(0.04), sampler.draw_uniform(0.05, 1), 2.0)
    values = values * ~outages * ((steps - launch) / sampler.draw_log_uniform(0.5, 20)).clamp(0, 1)
    end = origin - history_length.clamp(max=200) * sampler.draw_uniform(-0.15, 0.7)
    decline = ((end - steps) / sampler.draw_log_uniform(0.1, 20)).clamp(0, 1)
    return values * torch.where(sampler.draw_flag(0.025), decline, 1.0)


def draw_closures(sampler: Sampler, calendar: Calendar, holiday_mask: Tensor) -> Tensor:
    """A mask of steps with a value of 0: one day of the week, holidays, and occasional other intervals."""
    days = (calendar.clock / calendar.steps_per_day.clamp(min=1)).floor()
    weekly = (days % calendar.days_per_week == calendar.days_per_week - 1) & (calendar.steps_per_day > 0)
    weekly = weekly & sampler.draw_flag(0.75) & ~sampler.draw_events(sampler.draw_amplitude(0.4, 0.02, 0.3))
    irregular = sampler.draw_intervals(sampler.draw_log_uniform(0.002, 0.05), sampler.draw_log_uniform(0.5, 3))
    closed_mask = weekly | irregular | (holiday_mask & sampler.draw_flag(0.7))
    return closed_mask & sampler.draw_flag(0.01 + 0.11 * (calendar.steps_per_day == 1))


def draw_missing_mask(sampler: Sampler) -> Tensor:
    """A mask of isolated missing values and longer gaps."""
    duration = sampler.draw_log_uniform(2, 80)
    gaps = sampler.draw_intervals(sampler.draw_amplitude(0.07, 0.02, 0.3) / duration, duration)
    return gaps | sampler.draw_events(sampler.draw_amplitude(0.12, 0.005, 0.5))
