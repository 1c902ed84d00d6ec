"""Covariates from a table to a forecast."""

import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster

HORIZON = 7
SMALL = {"forecaster_config.width": 32, "forecaster_config.ffn_width": 32, "forecaster_config.depth": 1}


def make_sales(count, length):
    """Sales with a weekly pattern and 5 % noise, on days with a promotion flag that has no effect."""
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=length)
    frame = pd.MultiIndex.from_product([[f"s{n}" for n in range(count)], days], names=["store", "date"]).to_frame(False)
    size = np.repeat(10 ** rng.uniform(1, 3, count), length)
    frame["y"] = size * (1 + 0.05 * frame["date"].dt.day_of_week) * rng.lognormal(0, 0.05, len(frame))
    return frame.assign(promotion=(rng.random(len(frame)) < 0.3).astype(int))


def split_frame(frame):
    later = frame["date"] > frame["date"].max() - pd.Timedelta(days=HORIZON)
    return frame[~later], frame[later].drop(columns="y"), frame.loc[later, "y"].to_numpy()


def compute_mae(forecast, actual):
    return np.abs(forecast["predictions"].to_numpy() - actual).mean()


@pytest.mark.parametrize("count", [1, 20])
def test_a_known_promotion_that_doubles_sales_more_than_halves_the_error(count):
    frame = make_sales(count, 100)
    frame["y"] *= 2 ** frame["promotion"]
    history, future, actual = split_frame(frame)
    with_flag = Forecaster(HORIZON, max_steps=10, **SMALL).fit(history, future).predict_df(history, future)
    without = Forecaster(HORIZON, max_steps=10, **SMALL).fit(history).predict_df(history)
    assert compute_mae(with_flag, actual) < 0.3 * compute_mae(without, actual)


def test_known_labels_work_in_a_backtest_and_closed_days_are_forecast_as_zero():
    frame = make_sales(5, 120)
    frame["day"] = np.random.default_rng(1).choice(["regular", "event", "closed"], len(frame), p=[0.7, 0.2, 0.1])
    frame["y"] *= frame["day"].map({"regular": 1, "event": 3, "closed": 0})
    result = Forecaster(HORIZON, max_steps=10, **SMALL).backtest(frame, frame[["store", "date", "day"]])
    assert result.scores["wmape"][0] < 7
    assert (result.forecasts["0.9"] == 0).equals(result.forecasts["actual"] == 0)


def test_a_past_only_covariate_that_leads_the_target_is_learned():
    frame = make_sales(30, 150)
    frame["visits"] = np.random.default_rng(1).normal(size=len(frame))
    frame["y"] *= 1 + 0.2 * frame.groupby("store")["visits"].shift(HORIZON, fill_value=0)
    history, _, actual = split_frame(frame)
    errors = [
        compute_mae(
            Forecaster(HORIZON, max_steps=120, **SMALL).fit(history, covariates=names).predict_df(history), actual
        )
        for names in (["visits"], [])
    ]
    assert errors[0] < 0.7 * errors[1]


def test_a_checkpoint_keeps_every_kind_of_covariate_and_forecasts_past_its_horizon(tmp_path):
    frame = make_sales(4, 80)
    frame["price"] = 1e9 + np.random.default_rng(1).random(len(frame))  # Lost in float32.
    frame["y"] *= 2 ** frame["promotion"] * (2 - frame["price"] % 1)
    history, future, actual = split_frame(frame)
    history = history.assign(region=history["store"] < "s2", sky=np.resize(["rain", "sun"], len(history)))
    forecaster = Forecaster(3, max_steps=5, **SMALL).fit(history, future, covariates=["region", "sky"])
    forecaster.save_pretrained(tmp_path / "model")
    forecast = Forecaster.from_pretrained(tmp_path / "model").predict_df(history, future, prediction_length=HORIZON)
    pd.testing.assert_frame_equal(forecast, forecaster.predict_df(history, future, prediction_length=HORIZON))
    assert compute_mae(forecast, actual) < 0.1 * actual.mean()


def test_intervals_past_the_trained_horizon_follow_each_days_own_covariates():
    frame = make_sales(5, 128)
    frame["day"] = np.random.default_rng(1).choice(["regular", "event", "closed"], len(frame), p=[0.6, 0.2, 0.2])
    frame["y"] *= frame["day"].map({"regular": 1, "event": 3, "closed": 0})
    result = Forecaster(HORIZON, max_steps=10, **SMALL).backtest(
        frame, frame[["store", "date", "day"]], prediction_length=28, n_windows=1
    )
    rows = result.forecasts.merge(frame)
    widths = rows["0.9"] - rows["0.1"]
    assert (widths == 0).equals(rows["day"] == "closed")
    relative = (widths / rows["predictions"]).groupby(rows["day"]).mean()
    assert relative["event"] == pytest.approx(relative["regular"], rel=0.15)
