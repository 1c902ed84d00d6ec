import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster

SMALL = {"max_steps": 40, "forecaster_config.width": 16, "forecaster_config.ffn_width": 16}


def make_table(rows, freq="D"):
    count, length = rows.shape
    times = np.tile(pd.date_range("2020-01-01", periods=length, freq=freq), count)
    return pd.DataFrame({"id": np.repeat([f"s{n}" for n in range(count)], length), "time": times, "y": rows.ravel()})


def predict_quantiles(rows, horizon, freq="D", forecaster=None, **options):
    table = make_table(rows, freq)
    forecast = (forecaster or Forecaster(horizon, **SMALL, **options).fit(table)).predict_df(table, freq=freq)
    return [forecast[name].to_numpy().reshape(len(rows), horizon) for name in ("0.1", "predictions", "0.9")]


def make_weekly_pattern(count, length):
    return 100 + 20 * np.sin(2 * np.pi * np.arange(length) / 7) + np.random.default_rng(0).normal(0, 3, (count, length))


@pytest.fixture(scope="module")
def forecaster():
    return Forecaster(7, **SMALL).fit(make_table(make_weekly_pattern(30, 200)))


@pytest.mark.parametrize("point", ["median", "mean"])
def test_interval_covers_the_zeros_of_intermittent_demand(point):
    rng = np.random.default_rng(0)
    rows = (rng.random((100, 127)) < 0.2) * (1.0 + rng.poisson(3, (100, 127)))
    low, _, high = predict_quantiles(rows[:, :120], 7, point=point)
    assert ((low <= rows[:, 120:]) & (rows[:, 120:] <= high)).mean() > 0.8


@pytest.mark.parametrize(("position", "size"), [(198, 1e4), (180, 1e7), (190, -1e3), (100, 1e7)])
@pytest.mark.parametrize("count", [1, 20])
def test_one_spike_does_not_increase_the_error_or_the_interval(position, size, count):
    rows = make_weekly_pattern(count, 207)
    history, future = rows[:, :200].copy(), rows[:, 200:]
    history[0, position] = size
    low, point, high = predict_quantiles(history, 7)
    assert np.abs(point - future)[0].mean() < 4.5
    assert (high - low)[0].mean() < 20


def test_a_spike_is_read_exactly_as_a_gap(forecaster):
    spiked, gap = make_weekly_pattern(1, 200), make_weekly_pattern(1, 200)
    spiked[0, 190], gap[0, 190] = 5000, np.nan
    np.testing.assert_allclose(
        *(predict_quantiles(rows, 7, forecaster=forecaster) for rows in (spiked, gap)), rtol=1e-6
    )


def test_a_jump_at_the_end_is_not_a_spike_and_widens_the_interval(forecaster):
    stable, shifted = make_weekly_pattern(1, 200), make_weekly_pattern(1, 200)
    shifted[0, -1] = 5000
    (low, _, high), (stable_low, _, stable_high) = (
        predict_quantiles(rows, 7, forecaster=forecaster) for rows in (shifted, stable)
    )
    assert (high - low).mean() > 30 * (stable_high - stable_low).mean()


@pytest.mark.parametrize(("freq", "period", "length", "horizon"), [("MS", 12, 36, 12), ("h", 168, 1680, 48)])
def test_a_peak_that_recurs_is_forecast(freq, period, length, horizon):
    rows = np.random.default_rng(0).normal(100, 1, (10, length))
    rows[:, 5::period] = 500
    _, point, _ = predict_quantiles(rows, horizon, freq)
    assert point[:, 5].min() > 400


@pytest.mark.parametrize(("freq", "period", "horizon"), [("D", 30, 7), ("D", 20, 7), ("h", 72, 24)])
def test_a_peak_that_recurs_off_the_calendar_is_not_masked(freq, period, horizon):
    rows = np.random.default_rng(0).normal(100, 5, (1, 40 * period - 3))
    rows[:, ::period] += 1000
    assert not Forecaster(horizon, max_steps=0).fit(make_table(rows, freq)).model.config.mask_spikes


def test_a_level_shift_from_zero_and_a_single_value_get_wide_intervals(forecaster):
    low, _, high = predict_quantiles(np.array([[0.0] * 100 + [30, 40, 50]]), 7, forecaster=forecaster)
    assert (high - low).min() > 10
    low, _, high = predict_quantiles(np.array([[100.0]]), 7, forecaster=forecaster)
    assert low.max() < 90 and high.min() > 110
