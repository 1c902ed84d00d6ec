"""Sampling frequencies, and the seasonal patterns and holidays of each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ts.data.synthetic.sampler import Sampler

DAYS_PER_YEAR = 365.25
PROFILE_SIZE = 512


class Frequency(NamedTuple):
    """A sampling frequency and its sampling weights in short, medium and long windows."""

    steps_per_year: float
    steps_per_day: float  # 0 if a step is longer than a day.
    days_per_week: int
    short_season: int
    long_season: int
    max_history_length: int
    usual_horizon: int
    weights: tuple[float, float, float]


FREQUENCIES = {
    "yearly": Frequency(1, 0, 7, 1, 1, 80, 8, (14, 0, 0.3)),
    "quarterly": Frequency(4, 0, 7, 4, 1, 280, 12, (15, 7, 0.5)),
    "monthly": Frequency(12, 0, 7, 12, 1, 800, 24, (37, 25, 3)),
    "weekly": Frequency(DAYS_PER_YEAR / 7, 0, 7, 52, 1, 1200, 52, (21, 25, 5)),
    "daily": Frequency(DAYS_PER_YEAR, 1, 7, 7, 365, 2048, 365, (7, 28, 50)),
    "business_daily": Frequency(261, 1, 5, 5, 261, 2048, 261, (1, 3, 4)),
    "four_hourly": Frequency(DAYS_PER_YEAR * 6, 6, 7, 6, 42, 2048, 84, (0.5, 1, 1)),
    "hourly": Frequency(DAYS_PER_YEAR * 24, 24, 7, 24, 168, 2048, 336, (1, 6, 22)),
    "half_hourly": Frequency(DAYS_PER_YEAR * 48, 48, 7, 48, 336, 2048, 384, (0, 0.5, 3)),
    "quarter_hourly": Frequency(DAYS_PER_YEAR * 96, 96, 7, 96, 672, 2048, 384, (0, 0.5, 3)),
    "ten_minutely": Frequency(DAYS_PER_YEAR * 144, 144, 7, 144, 1008, 2048, 384, (0, 0.2, 1.5)),
    "five_minutely": Frequency(DAYS_PER_YEAR * 288, 288, 7, 288, 2016, 2048, 384, (0, 0.2, 1.5)),
    "undated": Frequency(200, 0, 7, 1, 1, 2048, 128, (4, 5, 6)),
}


class Calendar(NamedTuple):
    """The fields of each series' `Frequency` as `(series_count, 1)` tensors, and a `(series_count, steps)` clock."""

    steps_per_year: Tensor
    steps_per_day: Tensor
    days_per_week: Tensor
    short_season: Tensor
    long_season: Tensor
    max_history_length: Tensor
    usual_horizon: Tensor
    clock: Tensor

    @property
    def is_undated(self) -> Tensor:
        return self.steps_per_year == FREQUENCIES["undated"].steps_per_year


def draw_calendar(sampler: Sampler, window_index: int) -> Calendar:
    """Draw each series' frequency with the weights at `window_index`, and its start date."""
    rows = [(*frequency[:-1], frequency.weights[window_index]) for frequency in FREQUENCIES.values()]
    table = torch.tensor(rows).to(sampler.steps.device, non_blocking=True)
    thresholds = table[:, -1].cumsum(0) / table[:, -1].sum()
    indices = (sampler.draw_uniform() > thresholds[:-1]).sum(1)
    steps_per_year, *fields = table[indices, :-1].split(1, dim=1)
    # Some calendars have years of a whole number of steps: 52 weeks, or 365 days.
    steps_per_year = steps_per_year.where(sampler.draw_flag(0.75), steps_per_year.floor())
    clock = sampler.steps + sampler.draw_uniform(0, 20_000).floor()
    return Calendar._make([steps_per_year, *fields, clock])


def draw_profile(sampler: Sampler, period: Tensor, peak_probability: float) -> Tensor:
    """One standardized cycle, `(series_count, PROFILE_SIZE)`: harmonics, asymmetric peaks and a plateau."""
    harmonic_count = PROFILE_SIZE // 2
    harmonics = torch.arange(1, harmonic_count + 1, device=period.device)
    decay = harmonics ** -sampler.draw_uniform(0.4, 2.4) * (harmonics <= period / 2 + 1)
    decay = decay * (harmonics <= sampler.draw_log_uniform(1, 8) + harmonic_count * sampler.draw_flag(0.8))
    spectrum = torch.complex(*(sampler.draw_normal(size=harmonic_count) * decay for _ in range(2)))
    profile = _standardize(torch.fft.irfft(torch.nn.functional.pad(spectrum, (1, 0)), PROFILE_SIZE))
    saturated = (profile * sampler.draw_log_uniform(0.7, 4) + sampler.draw_normal()).tanh()
    profile = saturated.where(sampler.draw_flag(0.25), profile)

    phases = torch.arange(PROFILE_SIZE, device=period.device) / PROFILE_SIZE
    strength = sampler.draw_amplitude(peak_probability, 1.5, 20) * sampler.draw_sign(0.7)
    for probability in (1.0, 0.6, 0.4):
        center = (sampler.draw_uniform() * period).floor() / period
        distance = ((phases - center + 0.5) % 1 - 0.5) * period
        width = 0.3 * (period / 5).clamp(min=2) ** sampler.draw_uniform()
        width = torch.where(distance < 0, width, width * sampler.draw_log_uniform(0.15, 3))
        shape = (-((distance.abs() / width) ** sampler.draw_log_uniform(0.8, 4))).exp()
        profile = profile + strength * sampler.draw_flag(probability) * shape
        strength = strength * sampler.draw_uniform(0.3, 1) * sampler.draw_sign(0.75)
    return _standardize(profile)


def draw_cycle(sampler: Sampler, clock: Tensor, period: Tensor, drift: Tensor, peak_probability: float) -> Tensor:
    """A cycle of unit scale whose amplitude, shape and phase change at a rate proportional to `drift`."""
    jitter = sampler.draw_amplitude(0.3, 0.002, 0.03) * sampler.draw_smooth_noise(period)
    indices = (((clock % period) / period + drift * jitter) * PROFILE_SIZE).round().long() % PROFILE_SIZE
    first, second = (draw_profile(sampler, period, peak_probability).gather(1, indices) for _ in range(2))
    amplitude = sampler.draw_amplitude(0.7, 0.04, 0.4) * sampler.draw_smooth_noise(
        period * sampler.draw_log_uniform(0.7, 20)
    )
    mixture = sampler.draw_amplitude(0.75, 0.08, 0.8) * sampler.draw_smooth_noise(
        period * sampler.draw_log_uniform(2, 30)
    )
    return first * (drift * amplitude).exp() + second * drift * mixture


def draw_holidays(sampler: Sampler, calendar: Calendar) -> tuple[Tensor, Tensor]:
    """A mask of holidays (on fixed dates, on fixed weekdays, and movable), and each one's recurring intensity."""
    steps_per_day = calendar.steps_per_day.clamp(min=1)
    days = (calendar.clock / steps_per_day).floor()
    days_per_year = calendar.steps_per_year / steps_per_day
    whole_weeks = (days_per_year / calendar.days_per_week).floor().clamp(min=1) * calendar.days_per_week
    rate = (sampler.draw_uniform(1, 6) / days_per_year).clamp(max=0.06)
    intensity = torch.zeros_like(days)
    for period, share in (
        (days_per_year, 1.0),
        (whole_weeks.where(calendar.steps_per_day > 0, 1531.0), 0.7),
        (4001, 0.5),
    ):
        size = 4001 if isinstance(period, int) else 366
        table = sampler.draw_flag(rate * share, size) * sampler.draw_uniform(0.3, 1.3, size)
        intensity = intensity.maximum(table.gather(1, (days % period).long() % size))
    return intensity > 0, intensity


def draw_seasonality(sampler: Sampler, calendar: Calendar, drift: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of all calendar patterns and free cycles, in units of the noise, and the mask of holidays."""
    clock, steps_per_year, steps_per_day = calendar.clock, calendar.steps_per_year, calendar.steps_per_day
    has_days, is_subdaily = steps_per_day > 0, steps_per_day > 1

    yearly_probability = 0.68 * ((steps_per_year > 1) & ~calendar.is_undated)
    yearly_amplitude = sampler.draw_flag(yearly_probability) * sampler.draw_normal(0.55, 0.9).exp()
    total = yearly_amplitude * draw_cycle(sampler, clock, steps_per_year.clamp(min=2), drift, 0.55)

    # A holiday follows the pattern of the last day of the week.
    holiday_mask, holiday_intensity = draw_holidays(sampler, calendar)
    has_holidays = sampler.draw_flag(0.55 * has_days + 0.15) & (steps_per_year > 12) & ~calendar.is_undated
    holiday_mask = holiday_mask & has_holidays & (drift > 0)
    weekday = ((clock / steps_per_day.clamp(min=1)).floor() % calendar.days_per_week).long()
    weekday = weekday.masked_fill(holiday_mask & sampler.draw_flag(0.75), 6)
    saturday = sampler.draw_uniform(0.3, 1.1)
    weekend = (weekday == 6) + saturday * (weekday == 5)
    weekday_effects = sampler.draw_normal(size=7).gather(1, weekday) * sampler.draw_log_uniform(0.05, 0.8)
    weekday_drift = sampler.draw_normal(size=7).gather(1, weekday) * sampler.draw_amplitude(0.7, 0.03, 0.3)
    timescale = steps_per_day * sampler.draw_log_uniform(20, 500)
    weekly = 2 * weekend * sampler.draw_sign(0.3) * sampler.draw_flag(0.75) + weekday_effects
    weekly = weekly * (drift * sampler.draw_uniform(0, 0.25) * sampler.draw_smooth_noise(timescale)).exp()
    weekly = weekly + drift * weekday_drift * sampler.draw_smooth_noise(timescale)
    weekly_amplitude = sampler.draw_flag(0.75 * has_days) * sampler.draw_normal(0.85, 0.95).exp()
    total = total + weekly_amplitude * weekly * torch.where(is_subdaily, 0.4, 1.0)
    holiday_amplitude = sampler.draw_amplitude(0.7, 0.5, 4) * sampler.draw_sign(0.35) * (1 + weekly_amplitude / 3)
    neighbors = (holiday_intensity * holiday_mask).roll(-1, 1) * sampler.draw_normal(0, 0.3)
    total = total + holiday_amplitude * (holiday_intensity * holiday_mask + neighbors)

    # The daily cycle of a subdaily series, or the monthly cycle of a daily or weekly one.
    period = torch.where(is_subdaily, steps_per_day, steps_per_year / 12).clamp(min=2)
    cycle, second_cycle = (draw_cycle(sampler, clock, period, drift, 0.35) for _ in range(2))
    weekend_cycle = cycle * sampler.draw_uniform(0.2, 1) + second_cycle * sampler.draw_uniform(0, 0.7)
    cycle = torch.lerp(cycle, weekend_cycle, weekend * (is_subdaily & (weekly_amplitude > 0)))
    monthly_amplitude = sampler.draw_amplitude(0.2, 0.3, 2.5) * (steps_per_year > 12)
    daily_amplitude = sampler.draw_flag(0.9) * sampler.draw_normal(1.55, 1.0).exp()
    total = total + cycle * torch.where(is_subdaily, daily_amplitude, monthly_amplitude)

    period = 2.5 * (sampler.step_count / 12) ** sampler.draw_uniform()
    period = period.where(sampler.draw_flag(0.4), period.round())
    phase_drift = sampler.draw_amplitude(0.4, 0.02, 0.4) * period * sampler.draw_smooth_noise(3 * period)
    cycle = draw_cycle(sampler, clock + drift * phase_drift, period, drift, 0.25)
    probability = 0.05 + 0.6 * calendar.is_undated + 0.15 * (drift == 0)
    total = total + cycle * sampler.draw_amplitude(probability, 0.7, 25)
    sinusoid = (2 * math.pi * (clock / (period * sampler.draw_log_uniform(0.3, 6)).clamp(min=2)).frac()).sin()
    return total + sinusoid * sampler.draw_amplitude(probability / 3, 0.7, 15), holiday_mask


def _standardize(profile: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(profile, dim=1, keepdim=True)
    return (profile - mean) / (deviation + 1e-6)
