"""Seeded random parameters and random processes for a batch of series."""

import math

import torch
from torch import Tensor


class Sampler:
    """Draws parameters of shape `(series_count, 1)` and processes of shape `(series_count, step_count)`.

    Every draw is a batched operation on the device of `generator`. A tensor argument holds one value for each series.
    """

    def __init__(self, generator: torch.Generator, series_count: int, step_count: int) -> None:
        self.generator = generator
        self.series_count = series_count
        self.step_count = step_count
        self.steps = torch.arange(step_count, device=generator.device, dtype=torch.float32)

    def draw_uniform(self, low: float = 0.0, high: float = 1.0, size: int = 1) -> Tensor:
        return self.steps.new_empty(self.series_count, size).uniform_(low, high, generator=self.generator)

    def draw_log_uniform(self, low: float, high: float, size: int = 1) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(high), size).exp_()

    def draw_normal(self, mean: float = 0.0, deviation: float = 1.0, size: int = 1) -> Tensor:
        return self.steps.new_empty(self.series_count, size).normal_(mean, deviation, generator=self.generator)

    def draw_flag(self, probability: float | Tensor, size: int = 1) -> Tensor:
        return self.draw_uniform(size=size) < probability

    def draw_sign(self, positive_probability: float) -> Tensor:
        return (positive_probability - self.draw_uniform()).sign()

    def draw_amplitude(self, probability: float | Tensor, low: float, high: float) -> Tensor:
        """A log-uniform value with the given `probability`, and otherwise 0."""
        return self.draw_flag(probability) * self.draw_log_uniform(low, high)

    def draw_noise(self) -> Tensor:
        """Standard Gaussian white noise."""
        return self.draw_normal(size=self.step_count)

    def draw_heavy_tailed_noise(self) -> Tensor:
        """White noise with a log-normal scale, whose tail weight differs between series."""
        tail_weight = self.draw_uniform(-0.3, 0.7).clamp(min=0)
        return self.draw_noise() * (tail_weight * (self.draw_noise() - tail_weight / 2)).exp()

    def draw_events(self, rate: float | Tensor) -> Tensor:
        """A Bernoulli process with `rate` events a step."""
        return self.draw_flag(rate, self.step_count)

    def draw_smooth_noise(self, timescale: Tensor) -> Tensor:
        """Linear interpolation between standard Gaussian knots that are `timescale` steps apart (at least 2)."""
        knots = self.draw_normal(size=self.step_count // 2 + 3)
        position = self.steps / timescale.clamp(min=2) + self.draw_uniform()
        index = position.long()
        return torch.lerp(knots.gather(1, index), knots.gather(1, index + 1), position.frac())

    def draw_segments(self, rate: Tensor) -> Tensor:
        """A piecewise constant standard Gaussian process that is redrawn `rate` times a step."""
        return hold_values(self.draw_noise(), self.draw_events(rate))

    def draw_intervals(self, rate: Tensor, duration: Tensor) -> Tensor:
        """A mask of intervals that start `rate` times a step and last 0.5 to 1.5 times `duration`."""
        ends = self.steps + duration * self.draw_uniform(0.5, 1.5, self.step_count)
        return (ends * self.draw_events(rate)).cummax(1).values > self.steps

    def apply_decay(self, impulses: Tensor, timescale: Tensor) -> Tensor:
        """Filter `impulses` with the AR(1) response `exp(-lag / timescale)`."""
        return convolve(impulses, (-self.steps / timescale).exp())


def hold_values(values: Tensor, update_mask: Tensor) -> Tensor:
    """Repeat the value of the latest step at which `update_mask` is True."""
    return values.gather(1, (update_mask * torch.arange(values.shape[1], device=values.device)).cummax(1).values)


def convolve(impulses: Tensor, response: Tensor) -> Tensor:
    """Causal convolution of two `(series_count, step_count)` tensors."""
    step_count = impulses.shape[1]
    size = 2 * step_count
    return torch.fft.irfft(torch.fft.rfft(impulses, size) * torch.fft.rfft(response, size), size)[:, :step_count]
