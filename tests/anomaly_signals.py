"""Signals and shortcuts for the anomaly detector's tests."""

import numpy as np
import pandas as pd

from hf_ts import AnomalyDetector, SeriesSet

PERIOD = 24


def generate_wave(row_count, seed=0, noise=0.05):
    rng = np.random.default_rng(seed)
    angles = 2 * np.pi * (np.arange(row_count) + rng.integers(PERIOD)) / PERIOD
    return np.sin(angles) + 0.3 * np.sin(2 * angles + 1) + noise * rng.normal(size=row_count)


def generate_anomaly(kind, start=701):
    """Return 1,500 rows of a wave with a `spike`, a `shift` or a wrong `shape`, and the slice of that anomaly."""
    values, rows = generate_wave(1500, seed=1), slice(start, start + {"spike": 1, "shift": 150, "shape": PERIOD}[kind])
    values[rows] = np.linspace(-1, 1, PERIOD) if kind == "shape" else values[rows] + 1.5
    return values, rows


def add_gaps(values, seed):
    return np.where(np.random.default_rng(seed).random(values.shape) < 0.1, np.nan, values)


def build_frame(**columns):
    row_count = len(next(iter(columns.values())))
    return pd.DataFrame({"time": pd.date_range("2024-01-01", periods=row_count, freq="h"), **columns})


def fit_detector(*arrays, mostly_normal=False, **settings):
    return AnomalyDetector(**settings).fit_series(SeriesSet.from_arrays(arrays), mostly_normal=mostly_normal)


def score_rows(detector, *arrays):
    return detector.score_series(SeriesSet.from_arrays(arrays))


def flag_rows(detector, *arrays):
    return score_rows(detector, *arrays) > detector.threshold


def count_runs(flags):
    return int(np.diff(flags, prepend=False, append=False).sum() // 2)
