"""The default forecaster on generated series whose future is known."""

import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster


def build_table(values, freq, start="2019-01-06"):
    """Convert `(series, time)` values to a long table."""
    values = np.atleast_2d(values)
    dates = pd.date_range(start, periods=values.shape[1], freq=freq)
    ids = np.repeat([f"s{index:03}" for index in range(len(values))], len(dates))
    return pd.DataFrame({"unique_id": ids, "ds": np.tile(dates, len(values)), "y": values.ravel()})


def predict_columns(forecaster, history, freq, *columns, **options):
    forecast = forecaster.predict_df(build_table(history, freq), **options)
    return [forecast[column].to_numpy().reshape(len(np.atleast_2d(history)), -1) for column in columns]


def forecast_values(history, freq, horizon, *columns, **options):
    forecaster = Forecaster(horizon, **options).fit(build_table(history, freq))
    return predict_columns(forecaster, history, freq, *columns)


def compute_coverage(actual, lower, upper):
    return ((lower <= actual) & (actual <= upper)).mean()


def get_validation_scores(forecaster):
    return {row["model"]: row["mase"] for row in forecaster.report["validation"]}


def test_yearly_peak_of_weekly_data_is_forecast():
    weeks_before_peak = 10
    values = np.random.default_rng(0).normal(100, 5, 5 * 52)
    values[50::52] += 500
    origin = 4 * 52 + 50 - weeks_before_peak
    (point,) = forecast_values(values[:origin], "W", 13, "predictions")
    assert point[0, weeks_before_peak] > 500
    assert np.abs(np.delete(point[0], weeks_before_peak) - 100).max() < 20


def test_daily_forecast_of_a_year_follows_the_week_and_the_year():
    days = np.arange(5 * 365)
    weekly, yearly = 15 * (days % 7 > 4), 30 * np.sin(2 * np.pi * days / 365.25)
    values = 100 + weekly + yearly + np.random.default_rng(0).normal(0, 5, len(days))
    (point,) = forecast_values(values[:-365], "D", 365, "predictions")
    design = np.column_stack([np.ones(365), weekly[-365:], yearly[-365:]])
    np.testing.assert_allclose(np.linalg.lstsq(design, point[0])[0][1:], 1, atol=0.15)
    assert np.abs(point[0] - values[-365:]).mean() < np.abs(values[-729:-364] - values[-365:]).mean()


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    history = 100 + 10 * np.sin(2 * np.pi * np.arange(400) / 7) + np.random.default_rng(0).normal(0, 8, (5, 400))
    directory = tmp_path_factory.mktemp("stack") / "model"
    Forecaster(14, max_steps=100).fit(build_table(history, "D")).save_pretrained(directory)
    return Forecaster.from_pretrained(directory), history


def test_saved_model_follows_a_new_level(saved_model):
    forecaster, history = saved_model
    shifted = history + 100 * (np.arange(400) >= 400 - 28)
    (point,) = predict_columns(forecaster, shifted, "D", "predictions")
    np.testing.assert_allclose(point.mean(1), 200, rtol=0.05)


def test_saved_model_forecasts_zero_for_a_discontinued_product(saved_model):
    forecaster, history = saved_model
    (point,) = predict_columns(forecaster, history * (np.arange(400) < 400 - 28), "D", "predictions")
    assert point.max() < 2


@pytest.fixture(scope="module")
def sparse_demand():
    """Monthly demand in lots, at rates that decline as parts age, and its expectation."""
    generator = np.random.default_rng(0)
    rates = generator.uniform(0.1, 0.5, (150, 1)) * 0.985 ** np.arange(60)
    return generator.poisson(rates) * generator.integers(1, 4, rates.shape), 2 * rates


@pytest.mark.slow
@pytest.mark.xfail(reason="The total of declining sparse demand is over 10 % too high.", strict=True)
def test_mean_forecast_of_sparse_demand_has_the_expected_total(sparse_demand):
    values, expected = sparse_demand
    (point,) = forecast_values(values[:, :48], "MS", 12, "predictions", point="mean")
    assert point.sum() == pytest.approx(expected[:, 48:].sum(), rel=0.1)


def test_report_names_the_mean_if_medians_are_mostly_zero(sparse_demand):
    table = build_table(sparse_demand[0][:20], "MS")
    notes = Forecaster(12, max_steps=20).fit(table).report["notes"]
    assert any("point='mean'" in note for note in notes)
    assert Forecaster(12, max_steps=0).fit(table.assign(y=table.y + 50)).report["notes"] == []


@pytest.mark.parametrize("series_count", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_intervals_cover_a_growing_series(series_count):
    growth = 100 * 1.03 ** np.arange(84)
    values = growth * np.random.default_rng(0).normal(1, 0.05, (60, 84))
    forecaster = Forecaster(12).fit(build_table(values[:series_count, :72], "MS"))
    lower, upper = predict_columns(forecaster, values[:, :72], "MS", "0.1", "0.9")
    assert 0.7 <= compute_coverage(values[:, 72:], lower, upper) <= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("walk_std", [0.0, 3.0])
def test_intervals_cover_steps_past_the_trained_horizon(walk_std):
    generator = np.random.default_rng(0)
    values = 200 + generator.normal(0, walk_std, (200, 178)).cumsum(1) + generator.normal(0, 3, (200, 178))
    values += 10 * np.sin(2 * np.pi * np.arange(178) / 7)
    forecaster = Forecaster(7).fit(build_table(values[:20, :150], "D"))
    lower, upper = predict_columns(forecaster, values[:, :150], "D", "0.1", "0.9", prediction_length=28)
    assert 0.7 <= compute_coverage(values[:, 157:], lower[:, 7:], upper[:, 7:]) <= 0.9


@pytest.mark.parametrize("seed", range(4))
def test_stack_is_no_worse_on_validation_than_any_member_or_seasonal_naive(seed):
    generator = np.random.default_rng(seed)
    length = int(generator.integers(30, 90))
    season = np.resize(generator.normal(0, 10, 12), length)
    values = 100 + season + generator.normal(seed - 1, 1 + seed, (1 + 3 * (seed % 2), length)).cumsum(1)
    scores = get_validation_scores(Forecaster(6, max_steps=10).fit(build_table(values, "MS")))
    assert {"linear-anchor", "seasonal-naive", "lag-regression", "base", "statistical-ensemble"} < scores.keys()
    assert scores["this model"] <= min(scores.values()) * (1 + 1e-6)


def test_season_is_kept_from_one_full_cycle():
    values = np.random.default_rng(0).normal(100, 1, 60)
    values[10] = 140
    forecaster = Forecaster(8, max_steps=0).fit(build_table(values, "W"))
    assert forecaster.report["run"]["season"] == 52
    report = Forecaster(8, max_steps=0).fit(build_table(values[:40], "W")).report
    assert report["run"]["season"] == 1 and "repeats the last value" in report["notes"][0]


def test_masked_promotions_count_in_the_reported_error_and_the_upper_quantiles():
    generator = np.random.default_rng(0)
    values = generator.normal(100, 5, (30, 200))
    values += 400 * (generator.random(values.shape) < 0.012)
    forecaster = Forecaster(7, max_steps=20, mask_spikes=True).fit(build_table(values, "D"))
    assert forecaster.report["data"]["spikes"] > 20
    assert forecaster.report["validation"][0]["mae"] > 7  # The noise alone gives 4.
    median, upper = predict_columns(forecaster, values, "D", "0.5", "0.995", quantile_levels=[0.5, 0.995])
    assert np.abs(np.median(median) - 100) < 3 and np.median(upper) > 300
