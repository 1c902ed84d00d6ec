import numpy as np
import pytest
import torch
from scipy.stats import norm

from hf_ts.data.series import SeriesSet
from hf_ts.data.standardising import compute_series_moments, standardised, standardize_tensor
from hf_ts.estimators.conformal_calibration import ConformalCalibration
from hf_ts.estimators.statistical_ensemble import STATISTICAL_WEIGHTS, StatisticalEnsemble, forecast_by_smoothing
from hf_ts.layers.dropout import Dropout
from hf_ts.layers.losses import compute_point_loss
from hf_ts.layers.normalization import standardize_window
from hf_ts.layers.quantiles import PredictionInterval


def make_window(values, season=1):
    values = torch.tensor(np.array(values, dtype=float))[None, None]
    return standardize_window(values, ~values.isnan(), season)


def forecast_members(values, season, horizon):
    window = make_window(values, season)
    forecasts = window.mean + window.std * StatisticalEnsemble(horizon)(window)
    return dict(zip(STATISTICAL_WEIGHTS, forecasts[:, 0, 0].numpy(), strict=True))


def test_statistics_use_observed_values_only():
    window = make_window([np.nan, 1, np.nan, 3, 8])
    assert (window.mean.item(), window.std.item()) == pytest.approx((4, np.std([1, 3, 8])))
    assert window.valid_mask[0, 0].tolist() == [False, True, True, True, True]


def test_tensors_and_series_sets_are_standardized_alike_and_constants_become_zero():
    rows = np.array([[1.0, np.nan, 3, 8, 2, 5, 4], [0.1] * 7, [1e9 + 0.1] * 7, [0.0] * 7])
    series = SeriesSet.from_arrays(list(rows))
    standardized, _, stds = standardize_tensor(torch.tensor(rows))
    expected = np.vstack([(rows[0] - np.nanmean(rows[0])) / np.nanstd(rows[0]), np.zeros((3, 7))])
    np.testing.assert_allclose(standardised(series).values.reshape(4, 7), expected)
    np.testing.assert_allclose(standardized, np.nan_to_num(expected))
    for actual in (stds, compute_series_moments(series)[1]):
        np.testing.assert_allclose(actual[:, 0], [np.nanstd(rows[0]), 0, 0, 0])


def test_small_signal_survives_a_level_of_a_billion():
    signal = np.sin(np.arange(50))
    torch.testing.assert_close(make_window(1e9 + signal).standardized, make_window(signal).standardized)


def test_gap_in_a_seasonal_window_is_filled_with_the_season():
    complete = np.tile([1.0, 5, 2, 9], 5)
    with_gaps = np.where(np.isin(np.arange(20), [6, 7, 8, 18, 19]), np.nan, complete)
    np.testing.assert_allclose(make_window(with_gaps, 4).values[0, 0], complete, atol=1e-5)


def test_naive_error_is_that_of_a_random_walk_with_drift_from_the_last_value():
    values = np.random.default_rng(0).normal(size=40).cumsum()
    errors = make_window([*values, np.nan, np.nan, np.nan]).compute_naive_error(2)[0, 0]
    assert (errors[1] / errors[0]).item() == pytest.approx((5 * (1 + 5 / 43) / (4 * (1 + 4 / 43))) ** 0.5)


@pytest.mark.parametrize(("name", "expected"), [("mae", 1.0), ("mse", 1.25), ("wmape", 4 / 6)])
def test_losses_follow_their_formulas_and_ignore_missing_targets(name, expected):
    forecast, target = torch.tensor([3.0, 1.0, 99.0]), torch.tensor([2.0, 4.0, 0.0])
    loss = compute_point_loss(name, forecast, target, torch.tensor([True, True, False]), torch.tensor(2.0))
    assert loss.item() == pytest.approx(expected)


def test_uncalibrated_quantiles_are_normal_and_never_cross():
    levels = [0.01, 0.1, 0.37, 0.5, 0.9, 0.999]
    interval = PredictionInterval(torch.zeros(1), torch.ones(1), 3 * torch.ones(1))
    offsets = ConformalCalibration(1)(interval.to_offsets(), make_window([1, 2, 1, 2, 1]), levels)[0, 0, 0]
    scores = norm.ppf(levels) / norm.ppf(0.9)
    np.testing.assert_allclose(offsets, scores * np.where(scores < 0, 1, 3), atol=1e-5)


def test_smoothing_equals_the_damped_trend_recursion():
    values = np.random.default_rng(0).normal(size=30).cumsum()
    alpha, beta, damping = 0.4, 0.3, 0.9
    level, trend = values[0], 0.0
    for value in values:
        previous, level = level, alpha * value + (1 - alpha) * (level + damping * trend)
        trend = beta * (level - previous) + (1 - beta) * damping * trend
    padded = torch.tensor([0, 0, *values], dtype=torch.float32)
    forecast = forecast_by_smoothing(padded, torch.arange(32) > 1, ((alpha, beta, damping),), 3)
    np.testing.assert_allclose(forecast, level + trend * np.cumsum(damping ** np.arange(1, 4)), atol=1e-4)


def test_drift_member_continues_a_trend_with_a_multiplicative_season():
    time = np.arange(66)
    values = (100 + 2 * time) * (1 + 0.3 * np.sin(2 * np.pi * time / 12))
    forecasts = forecast_members([np.nan] * 7 + list(values[:53]), 12, 13)
    np.testing.assert_allclose(forecasts["drift"], values[53:], rtol=0.01)
    np.testing.assert_allclose(forecasts["seasonal_naive"], [*values[41:53], values[41]], rtol=1e-5)


def test_noise_gets_near_zero_seasonal_indices():
    rng = np.random.default_rng(0)
    stds = [forecast_members(rng.normal(size=48), 12, 12)["smoothing"].std() for _ in range(20)]
    assert np.mean(stds) < 0.15  # Plain seasonal means of three cycles would have a std of 0.55.


def test_dropout_drops_a_fraction_p_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.2)(torch.ones(301, 333))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.2, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
