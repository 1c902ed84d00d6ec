"""Quantiles of running totals, against the normal distribution's equations and generated demand."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hf_ts import Forecaster
from hf_ts.estimators.running_totals import KNOT_LEVELS, compute_total_quantiles, fit_correlations

STEPS = np.arange(1, 13)
NORMAL_QUANTILES = np.broadcast_to(stats.norm.ppf(KNOT_LEVELS), (300, 12, len(KNOT_LEVELS)))


@pytest.mark.parametrize("correlation", [0.0, 0.1, 0.4, 1.0])
def test_totals_of_normal_steps_have_the_variance_of_their_correlation(correlation):
    totals = compute_total_quantiles(5 + NORMAL_QUANTILES[:1], [0.1, 0.5, 0.9], [correlation])[0]
    deviations = np.sqrt(STEPS * (1 + (STEPS - 1) * correlation))
    scores = (totals - 5 * STEPS[:, None]) / deviations[:, None]
    np.testing.assert_allclose(scores, np.tile(stats.norm.ppf([0.1, 0.5, 0.9]), (12, 1)), atol=0.1)


def test_totals_of_sparse_independent_steps_are_poisson():
    quantiles = np.broadcast_to(stats.poisson(0.3).ppf(KNOT_LEVELS), (1, 40, len(KNOT_LEVELS)))
    totals = compute_total_quantiles(quantiles, [0.5, 0.9], [0.0])[0, -1]
    np.testing.assert_allclose(totals, stats.poisson(12).ppf([0.5, 0.9]), rtol=0.15)  # Each step's median is 0.


@pytest.mark.parametrize("correlation", [0.0, 0.5])
def test_the_fitted_correlation_is_that_of_the_errors(correlation):
    generator = np.random.default_rng(0)
    errors = correlation**0.5 * generator.normal(size=(300, 1)) + (1 - correlation) ** 0.5 * generator.normal(
        size=(300, 12)
    )
    errors[::7, 3] = np.nan
    assert fit_correlations(NORMAL_QUANTILES, errors, 300)[-1] == pytest.approx(correlation, abs=0.1)


def test_a_backtest_of_totals_is_calibrated_and_equals_the_saved_models_forecast(tmp_path):
    months = pd.date_range("2020-01-01", periods=48, freq="MS")
    data = pd.MultiIndex.from_product([range(200), months], names=["id", "ds"]).to_frame(index=False)
    data["y"] = np.random.default_rng(0).poisson(20 + data["id"] / 4)
    history = data[data["ds"] < months[-6]]
    Forecaster(6, max_steps=0).fit(history).save_pretrained(tmp_path)
    forecaster = Forecaster.from_pretrained(tmp_path)
    totals = forecaster.backtest(data, n_windows=1, cumulative=True).forecasts
    assert totals["actual"].tolist() == data[data["ds"] >= months[-6]].groupby("id")["y"].cumsum().tolist()
    last = totals[totals["ds"] == months[-1]]
    assert 0.7 <= last["actual"].between(last["0.1"], last["0.9"]).mean() <= 0.9

    one_series = history[history["id"] == 0]
    columns, steps = ["predictions", "0.1", "0.9"], forecaster.predict_df(one_series)
    np.testing.assert_allclose(
        forecaster.predict_df(one_series, cumulative=True)[columns], totals[columns][:6], rtol=1e-4
    )
    np.testing.assert_allclose(totals[columns][:1], steps[columns][:1], rtol=0.02)
    assert totals["0.9"][5] < 0.97 * steps["0.9"].sum()
