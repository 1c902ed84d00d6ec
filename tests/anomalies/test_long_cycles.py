"""Cycles that are longer than the detector's windows, such as a day of minutes."""

from functools import cache

import numpy as np
import pytest
from anomaly_signals import fit_detector, flag_rows, score_rows
from scipy.signal import lfilter


def generate_days(day_count, period, seed, phase=0.0, noise=0.03):
    time = np.arange(int(day_count * period)) / period + phase
    return np.sin(2 * np.pi * time) + noise * np.random.default_rng(seed).normal(size=len(time))


@cache
def fit_week(period):
    return fit_detector(generate_days(7, period, seed=0))


def generate_anomalous_day(kind, period, day):
    values, rows = generate_days(7, period, seed=1, phase=0.3), slice(int(day * period), int((day + 1) * period))
    usual, late = (generate_days(7, period, seed=0, phase=phase, noise=0)[rows] for phase in (0.3, 0.05))
    values[rows] += {"inverted": -usual, "flat": 0, "late": late}[kind] - usual
    return values, rows


def assert_day_is_flagged(detector, values, rows):
    """An inverted or late sine is a normal shape by itself, so only a part of such a day may be flagged."""
    scores, margin = score_rows(detector, values), (rows.stop - rows.start) // 2
    flags, nearby_rows = (
        scores > detector.threshold,
        np.arange(max(0, rows.start - margin), min(len(values), rows.stop + margin)),
    )
    assert scores.argmax() in nearby_rows
    assert flags[rows].mean() > 0.1
    assert np.delete(flags, nearby_rows).mean() <= 0.003


@pytest.mark.parametrize("day", [0, 3.2, 6])
@pytest.mark.parametrize("kind", ["inverted", "flat", "late"])
@pytest.mark.parametrize("period", [288, 617.3, 1440])
def test_a_day_of_the_wrong_shape_is_flagged(period, kind, day):
    assert_day_is_flagged(fit_week(period), *generate_anomalous_day(kind, period, day))


@pytest.mark.parametrize("period", [288, 1440])
def test_a_day_of_the_wrong_shape_is_flagged_without_normal_data(period):
    values, rows = generate_anomalous_day("inverted", period, 3.2)
    assert_day_is_flagged(fit_detector(values, mostly_normal=True), values, rows)


@pytest.mark.parametrize("kind", ["varying phase", "varying amplitude", "weekends", "gaps"])
def test_days_that_vary_as_in_training_are_normal(kind):
    rng, time = np.random.default_rng(0), np.arange(28 * 1440)
    days = time // 1440
    if kind == "varying phase":
        time = time + lfilter([0.6], [1, -0.9998], rng.normal(size=len(time)))
    amplitudes = {"varying amplitude": 1 + 0.15 * rng.normal(size=28)[days], "weekends": np.where(days % 7 > 4, 0.4, 1)}
    values = amplitudes.get(kind, 1) * np.sin(2 * np.pi * time / 1440) + 0.05 * rng.normal(size=len(time))
    if kind == "gaps":
        values[time % 4000 < 600] = np.nan
    values[-1000] = 3
    flags = flag_rows(fit_detector(values[days < 7]), values[days >= 7])
    assert flags[-1000]
    assert flags.mean() <= 0.003
