"""A synthetic corpus for pre-training (WinoTS, Appendix F), after KernelSynth (Ansari et al., 2024)."""

import numpy as np

from hf_ts.data.series import SeriesSet, compute_offsets

MAX_KERNELS = 5
# Steps in a week, a day or a year at common sampling rates.
PERIODS = np.array([4, 6, 7, 12, 14, 24, 26, 30, 48, 52, 60, 96, 144, 168, 336, 365, 672])
KERNEL_PROBABILITIES = {
    "periodic": 0.5,
    "smooth": 0.12,
    "rational": 0.12,
    "white": 0.08,
    "constant": 0.04,
    "linear": 0.14,
}


def synthetic_corpus(num_series: int, length: int, seed: int = 0, num_channels: int = 1) -> SeriesSet:
    """Sample `num_series` series of `length` steps from Gaussian processes with random composite kernels.

    Each kernel is a random sum or product of up to `MAX_KERNELS` simple kernels.

    Such a kernel is a polynomial in `s * t` whose coefficients depend on `s - t` alone. A sample is therefore a
    polynomial in `t` with stationary processes as coefficients, and those come from FFTs, not from a factorization.
    """
    rng, count = np.random.default_rng(seed), num_series * num_channels
    lags = np.minimum(np.arange(4 * length), np.arange(4 * length, 0, -1))
    kernel_counts = rng.integers(1, MAX_KERNELS + 1, (count, 1))
    kernels = np.zeros((MAX_KERNELS + 1, count, len(lags)), np.float32)  # (power of s * t, series, lag)
    for index in range(MAX_KERNELS):
        factor, is_linear = sample_kernels(rng, count, lags)
        is_product = (index > 0) & (index < kernel_counts) & (rng.random((count, 1)) < 0.5)
        is_sum = (index < kernel_counts) & ~is_product
        kernels *= np.where(is_product, factor, 1)
        increases_power = (is_product & is_linear)[:, 0]
        kernels[:, increases_power] = np.roll(kernels[:, increases_power], 1, axis=0)
        kernels[0] += factor * (is_sum & ~is_linear)
        kernels[1] += factor * (is_sum & is_linear)

    values = np.zeros((count, length))
    for power, kernel in enumerate(kernels):
        has_power = kernel[:, 0] > 0
        # A kernel that is tapered to 0 at half the period has a positive semidefinite circulant embedding.
        spectrum = np.fft.rfft(kernel[has_power] * (1 - lags / lags.max())).real.clip(min=0)
        samples = np.fft.irfft(np.fft.rfft(rng.standard_normal((len(spectrum), len(lags)))) * np.sqrt(spectrum))
        values[has_power] += samples[:, :length] * np.linspace(-1, 1, length) ** power
    return SeriesSet(values.reshape(num_channels, -1).T.copy(), compute_offsets(np.full(num_series, length)))


def sample_kernels(rng: np.random.Generator, count: int, lags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each kernel's stationary part `(count, lags)`, and whether it is multiplied by `s * t` `(count, 1)`."""
    kinds = rng.choice(list(KERNEL_PROBABILITIES), (count, 1), p=list(KERNEL_PROBABILITIES.values()))
    distance = (lags / (lags.max() * 10 ** rng.uniform(-2.3, -0.8, (count, 1)))) ** 2 / 2
    stationary = {
        "periodic": np.exp(-2 * np.sin(np.pi * lags / rng.choice(PERIODS, (count, 1))) ** 2),
        "smooth": np.exp(-distance),
        "rational": 1 / (1 + distance),
        "white": (lags == 0) * rng.choice([0.1, 1.0], (count, 1)),
    }
    return np.select([kinds == kind for kind in stationary], list(stationary.values()), 1.0), kinds == "linear"
