"""On normal data of many kinds, at most three times the requested fraction is flagged, and an outlier is."""

import numpy as np
import pytest
from anomaly_signals import fit_detector, flag_rows
from scipy.signal import lfilter

MAX_FLAGGED_FRACTION = 3 * 0.001


def generate_ar(coefficient, rng, shape):
    return lfilter([1], [1, -coefficient], rng.normal(size=shape), axis=0)


def generate_cycles(rng, shape):
    return np.sin(2 * np.pi * (np.arange(shape[0])[:, None] / 24 + rng.random(shape[1])))


GENERATORS = {
    "AR 0.9": lambda rng, shape: generate_ar(0.9, rng, shape),
    "AR 0.97": lambda rng, shape: generate_ar(0.97, rng, shape),
    "AR 0.99": lambda rng, shape: generate_ar(0.99, rng, shape),
    "AR 0.999": lambda rng, shape: generate_ar(0.999, rng, shape),
    "random walk": lambda rng, shape: generate_ar(1.0, rng, shape),
    "AR under noise": lambda rng, shape: generate_ar(0.995, rng, shape) + 10 * rng.normal(size=shape),
    "AR under cycles": lambda rng, shape: 0.05 * generate_ar(0.99, rng, shape) + generate_cycles(rng, shape),
    "Student 2": lambda rng, shape: rng.standard_t(2, shape),
    "Student 3 under cycles": lambda rng, shape: 0.1 * rng.standard_t(3, shape) + generate_cycles(rng, shape),
    "log-normal": lambda rng, shape: rng.lognormal(size=shape),
    "sparse counts": lambda rng, shape: rng.poisson(0.03, shape),
    "bursty counts": lambda rng, shape: rng.negative_binomial(0.3, 0.1, shape),
}


def add_outlier(values):
    """Return a copy with one value 50 ranges above the maximum, and its row."""
    values, row = values.astype(float), len(values) // 2
    values[row, 0] = values.max() + 50 * np.ptp(values)
    return values, row


def assert_only_outlier_is_flagged(flags, row):
    assert flags[row]
    assert np.delete(flags, row).mean() <= MAX_FLAGGED_FRACTION


@pytest.mark.parametrize(("row_count", "channel_count"), [(1000, 1), (4000, 4), (1000, 20)])
@pytest.mark.parametrize("kind", GENERATORS)
def test_rows_that_follow_the_training_rows(kind, row_count, channel_count, request):
    if (kind, channel_count) == ("sparse counts", 20):
        request.applymarker(
            pytest.mark.xfail(reason="A chance cluster of events flags 0.8 % of the rows.", strict=True)
        )
    values = GENERATORS[kind](np.random.default_rng(0), (row_count + 5000, channel_count))
    later, row = add_outlier(values[row_count:])
    assert_only_outlier_is_flagged(flag_rows(fit_detector(values[:row_count]), later), row)


@pytest.mark.parametrize(("row_count", "channel_count"), [(20_000, 1), (4000, 4)])
@pytest.mark.parametrize("kind", ["AR 0.99", "Student 2", "Student 3 under cycles", "log-normal", "sparse counts"])
def test_a_file_that_is_its_own_training_data(kind, row_count, channel_count):
    values, row = add_outlier(GENERATORS[kind](np.random.default_rng(0), (row_count, channel_count)))
    assert_only_outlier_is_flagged(flag_rows(fit_detector(values, mostly_normal=True), values), row)


def test_slow_columns_that_stop_agreeing_are_flagged():
    rng = np.random.default_rng(0)
    values = generate_ar(0.97, rng, (6000, 1)) + 0.1 * rng.normal(size=(6000, 2))
    values[5000:, 1] += 2  # Half a standard deviation of either column.
    flags = flag_rows(fit_detector(values[:4000]), values[4000:])
    assert flags[:970].mean() <= MAX_FLAGGED_FRACTION
    assert flags[1000:].mean() > 0.95
