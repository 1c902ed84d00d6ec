import numpy as np
import pandas as pd
import pytest
import torch

from hf_ts import SeriesSet, Windows
from hf_ts.estimators.lag_regression.features import Seasons, build_lag_rows, count_columns
from hf_ts.estimators.lag_regression.regression import LagRegression
from hf_ts.layers.calendar_features import compute_calendar_features, select_calendar_features
from hf_ts.layers.history import LongHistory

SEASONS = [Seasons(1, 1), Seasons(12, 12), Seasons(1, 52.1775), Seasons(7, 365.2425), Seasons(24, 168)]


def read_history(windows, indices):
    batch = windows.gather_batch(indices)
    covariates = None
    if "past_covariates" in batch:
        covariates = torch.cat([batch["past_covariates"], batch["future_covariates"]], 1).mT
    return LongHistory(batch["past_values"].mT, covariates), batch["future_values"].mT


def fit_regression(values, covariates=None, max_steps=30, seed=0):
    series = SeriesSet(values[:, None], np.array([0, len(values)]), covariates)
    scale = np.array([[np.nanstd(values)]])
    windows = Windows(series, 56, 7, np.array([14]), series.lengths, loss_scale=scale)
    regression = LagRegression(56, 7, Seasons(7, 7), 0 if covariates is None else covariates.shape[1])
    regression.fit(windows, read_history, seed, max_steps)
    return regression


def build_values(length=300):
    return 50 + 10 * (np.arange(length) % 7 == 2) + np.random.default_rng(0).normal(size=length)


@pytest.mark.parametrize("seasons", SEASONS)
@pytest.mark.parametrize("covariate_count", [0, 2])
def test_rows_have_the_declared_columns_and_are_finite_for_any_history(seasons, covariate_count):
    values = torch.rand(4, 400, dtype=torch.float64)
    values[0], values[1, :-1], values[2, 100:], values[3] = torch.nan, torch.nan, torch.nan, 5.0
    covariates = torch.rand(4, covariate_count, 430) if covariate_count else None
    rows = build_lag_rows(values, torch.arange(30).expand(4, -1), 30, seasons, covariates)
    assert tuple(part.shape[-1] for part in rows[:3]) == count_columns(seasons, covariate_count)
    assert rows.features.isfinite().all() and rows.adjustments.isfinite().all()
    assert rows.predictors[1:].isfinite().any(-1).all()


def test_predictors_include_the_same_weekday_of_the_last_observed_week_and_year():
    values = torch.tensor(np.random.default_rng(0).normal(size=(1, 800)))
    steps = torch.tensor([[0, 9, 363, 370]])
    rows = build_lag_rows(values, steps, 371, Seasons(7, 365.2425), None)
    predictors = (rows.location + rows.scale * rows.predictors)[0]
    for expected in (values[0, steps[0] % 7 - 7], values[0, steps[0] - torch.tensor([364, 364, 728, 728])]):
        assert ((predictors - expected[:, None]).abs().amax(0) < 0.01).any()


def test_forecast_is_equivariant_to_units_and_independent_of_the_batch():
    regression = fit_regression(build_values())
    windows = torch.tensor(np.random.default_rng(1).normal(50, 5, (3, 2, 56)))
    windows[0, 0, :40] = torch.nan
    point, offsets = regression(LongHistory(windows))
    alone = regression(LongHistory(1e-6 * windows[:1, :1, 40:]))
    torch.testing.assert_close(
        tuple(1e6 * part for part in alone), (point[:1, :1], offsets[:1, :1]), rtol=1e-4, atol=1e-4
    )
    assert (offsets.diff() >= 0).all()


def test_weights_depend_on_the_seed_and_not_on_the_units_or_the_global_random_state():
    first = fit_regression(build_values())
    torch.manual_seed(5)
    torch.testing.assert_close(fit_regression(1024 * build_values()).state_dict(), first.state_dict())
    assert not fit_regression(build_values(), seed=1).weight_0.equal(first.weight_0)


def test_known_covariate_moves_the_forecast_by_its_effect():
    promotions = (np.random.default_rng(1).random((607, 1)) < 0.2).astype(float)
    promotions[600:, 0] = [0, 1, 0, 0, 0, 0, 0]
    values = build_values(607) + 20 * promotions[:, 0]
    regression = fit_regression(values[:600], promotions[:600], max_steps=150)
    history = LongHistory(torch.tensor(values[:600])[None, None], torch.tensor(promotions.T)[None])
    np.testing.assert_allclose(regression(history).point[0, 0], [50, 70, 50, 50, 60, 50, 50], atol=3)


def test_calendar_features_repeat_with_their_cycles():
    times = pd.to_datetime(["2023-03-06 09:00", "2023-03-13 15:00", "2023-04-06 09:00", "2027-03-06 09:00"])
    days = torch.tensor((times - pd.Timestamp(0)) / pd.Timedelta(days=1))
    for name, expected in {
        "weekday": [True, False, False],
        "time_of_day": [False, True, True],
        "day_of_month": [False, True, True],
        "day_of_year": [False, False, True],
    }.items():
        features = compute_calendar_features(days, [name])
        assert ((features[1:] - features[0]).abs().amax(1) < 0.01).tolist() == expected
    assert select_calendar_features(1 / 24, 30) == ["time_of_day", "weekday"]
    assert select_calendar_features(30.4, 3650) == []
