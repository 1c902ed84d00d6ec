"""Holidays fall on the right steps, and a forecast learns their effect."""

import io

import numpy as np
import pandas as pd
import pytest

from hf_ts import AnomalyDetector, Forecaster, InputError
from hf_ts.data.holiday_calendar import label_holidays, parse_holiday_code
from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.estimators.holiday_adjustment import HolidayAdjustment

EASTER_MONDAYS = pd.to_datetime(["2021-04-05", "2022-04-18", "2023-04-10", "2024-04-01"])


def label_times(code, times):
    series = read_table(pd.DataFrame({"ds": times, "y": 1.0})).series
    labels = label_holidays(code, series, series.row_series_indices, series.row_positions)
    return pd.Series(np.array(labels.names)[labels.indices], times)


def estimate_effects(frame, horizon=14, prior=None, **options):
    table = read_table(frame, ReadOptions(**options))
    return HolidayAdjustment.estimate("DE", table.series, table.covariates, prior or {}, horizon)


def make_sales():
    """Sales halve on each German public holiday in spring, whose dates move with Easter."""
    days = pd.date_range("2021-01-01", "2024-04-07")
    is_holiday = days.isin(np.concatenate([EASTER_MONDAYS + pd.Timedelta(days=offset) for offset in (-3, 0, 38, 49)]))
    noise = np.random.default_rng(0).normal(size=len(days))
    return pd.DataFrame({"ds": days, "y": (100 + 5 * days.day_of_week + noise) * np.where(is_holiday, 0.5, 1)})


def test_days_are_labeled_with_their_holiday_or_their_distance_from_one():
    labels = label_times("US", pd.date_range("2021-07-03", "2021-07-09")).str.replace("Independence Day", "X")
    assert labels.tolist() == ["X -1 (weekend)", "X (weekend)", "X", "X +1", "X +2", "X +3", "none"]


def test_hours_and_weeks_take_the_holidays_that_they_overlap():
    hours = label_times("JP", pd.date_range("2024-02-20", periods=120, freq="h", tz="Asia/Tokyo"))
    assert hours["2024-02-23"].tolist() == [f"Emperor's Birthday {hour:02}h" for hour in range(24)]
    for freq, expected in (("W-MON", "2024-11-25"), ("W-SUN", "2024-12-01")):
        weeks = label_times("US", pd.date_range("2024", periods=52, freq=freq))
        assert weeks.index[weeks == "Thanksgiving Day"].tolist() == [pd.Timestamp(expected)]


def test_a_subdivision_adds_its_own_holidays():
    days = pd.date_range("2023-01-01", periods=10)
    assert [label_times(code, days).iloc[5] for code in ("DE", parse_holiday_code("de-by"))] == ["none", "Epiphany"]


@pytest.mark.parametrize("offset", [0, -110])
def test_gains_and_shifts_are_removed_from_the_history_and_applied_to_a_forecast(offset):
    data = make_sales().assign(y=lambda rows: rows["y"] + offset)
    adjustment, ordinary = estimate_effects(data[:-14]), 100.0 + offset + 5 * data["ds"].dt.day_of_week.to_numpy()
    np.testing.assert_allclose(adjustment.series.values[:, 0], ordinary[:-14], atol=5)
    np.testing.assert_allclose(adjustment.adjust_points(ordinary[None, -14:, None]).ravel(), data["y"][-14:], atol=4)


def test_a_promotion_on_every_holiday_is_not_a_holiday_effect():
    data = make_sales()[:-14]
    data["promotion"] = ((data["y"] < 70) | (np.random.default_rng(1).random(len(data)) < 0.2)).astype(int)
    data["y"] *= 1 + 0.3 * data["promotion"]
    assert estimate_effects(data, known_covariates="promotion").effects[0, 7, 0] == pytest.approx(-0.5, abs=0.03)


def test_pooling_finds_an_effect_that_no_sparse_series_shows_alone():
    sales = make_sales()[-400:-14]
    data = sales.merge(pd.DataFrame({"id": range(300)}), how="cross")
    data["y"] = np.random.default_rng(0).poisson(np.where(data["y"] < 70, 1.0, 0.5))
    prior = estimate_effects(data).pooled_effects
    assert [prior["Easter Monday"], prior["Christmas Day"]] == pytest.approx([1, 0], abs=0.3)
    assert np.median(estimate_effects(data, prior=prior).effects[:, 7]) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(("code", "message"), [("XX", "ISO 3166"), ("utils", "ISO 3166"), ("US-ZZ", "CA, ")])
def test_an_unknown_code_is_refused(code, message):
    with pytest.raises(InputError, match=message):
        Forecaster(7, holidays=code)


def test_holidays_are_refused_where_they_cannot_apply():
    with pytest.raises(InputError, match="require dates"):
        Forecaster(7, holidays="DE").fit(pd.DataFrame({"y": np.arange(50.0)}))
    with pytest.raises(InputError, match="at most a week"):
        Forecaster(7, holidays="DE").fit(make_sales().resample("MS", on="ds").sum())
    with pytest.raises(InputError, match="no option 'holidays'"):
        AnomalyDetector().fit(make_sales(), holidays="DE")


def test_a_saved_model_forecasts_and_explains_a_moving_holiday(command, tmp_path):
    data, files = make_sales(), {name: tmp_path / f"{name}.csv" for name in ("history", "all", "effects")}
    data[:-14].to_csv(files["history"], index=False)
    data.to_csv(files["all"], index=False)
    options = ["--horizon", 14, "--holidays", "DE", "--max-steps", 0, "--save", tmp_path / "model"]
    status, output, messages = command("forecast", files["history"], *options, "--explain", files["effects"])
    assert not status, messages
    assert "Effect of 'holidays in DE': uplift of -" in messages
    forecast = pd.read_csv(io.StringIO(output))
    np.testing.assert_allclose(forecast["predictions"], data["y"][-14:], rtol=0.05)
    effects = pd.read_csv(files["effects"]).set_index("ds")
    assert effects.loc["2024-04-01", ["value", "reference"]].tolist() == ["Easter Monday", "none"]
    assert effects.loc["2024-04-01", "uplift"] == pytest.approx(-0.5, abs=0.02)

    status, output, messages = command("backtest", files["all"], "--model", tmp_path / "model", "--n-windows", 1)
    assert not status, messages
    np.testing.assert_allclose(pd.read_csv(io.StringIO(output))["predictions"], forecast["predictions"], rtol=1e-4)


def test_the_base_model_uses_holidays_without_training():
    base, errors = Forecaster.from_pretrained("base"), []
    for code in (None, "DE"):
        result = base.backtest(make_sales(), prediction_length=14, n_windows=1, holidays=code)
        errors.append(result.scores["mae"][0])
    assert errors[1] < 0.3 * errors[0]
