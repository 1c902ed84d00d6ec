"""Every finite input gets finite scores, including the noise-free ones whose errors are exactly 0."""

import numpy as np
import pytest

from hf_ts import AnomalyDetector, SeriesSet

SIGNALS = {
    "constant": lambda time, rng: np.zeros(len(time)),
    "ramp": lambda time, rng: time,
    "step": lambda time, rng: time >= rng.integers(1, len(time)),
    "impulse": lambda time, rng: time == rng.integers(len(time)),
    "cycle": lambda time, rng: np.resize(rng.integers(10, size=rng.choice([2, 7, 24])), len(time)),
    "sine": lambda time, rng: np.sin(2 * np.pi * time / rng.choice([4, 12, 37.3])),
}


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*rows that the detector compares")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", SIGNALS)
def test_noise_free_series_get_finite_results(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    time, kinds = np.arange(rng.choice([50, 140, 700])), [kind, *rng.choice(list(SIGNALS), rng.integers(3))]

    def generate_series():
        scale, offset = rng.choice([1e-30, 1e-6, 1, 1e12, 1e100]), rng.choice([0, 3, -1e6])
        return scale * (offset + np.column_stack([SIGNALS[name](time, rng) for name in kinds]))

    training = SeriesSet.from_arrays([generate_series() for _ in range(rng.integers(1, 3))])
    detector = AnomalyDetector().fit_series(training, mostly_normal=bool(seed % 2))
    assert np.isfinite(detector.threshold)
    for series in (training, SeriesSet.from_arrays([generate_series()])):
        assert all(np.isfinite(values).all() for values in detector.detect_series(series))
