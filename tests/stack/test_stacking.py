import numpy as np
import pytest
import torch

from hf_ts.estimators.conformal_calibration import ConformalCalibration
from hf_ts.estimators.stacking import PRIOR_WEIGHTS, SampleSize, Stacking, ValidationTargets
from hf_ts.layers.level_shifts import remove_level_shifts
from hf_ts.layers.normalization import standardize_window
from hf_ts.layers.quantiles import DECILE_DISTANCES, QuantileForecast

LARGE = SampleSize(1e6, 1e6)
NORMAL_OFFSETS = 1.2816 * torch.tensor(DECILE_DISTANCES, dtype=torch.float64)


def fit_stacking(points, targets, size=LARGE, absolute_loss=True):
    forecasts = {
        name: QuantileForecast(torch.tensor(point), NORMAL_OFFSETS.expand(*point.shape, -1))
        for name, point in points.items()
    }
    scales = torch.ones(len(targets), 1)
    stacking = Stacking()
    stacking.fit(
        list(points), forecasts, ValidationTargets(torch.tensor(targets), scales, size, torch.clone, absolute_loss)
    )
    return stacking, forecasts


@pytest.mark.parametrize("absolute_loss", [True, False])
def test_weights_of_independent_errors_are_inverse_variances(absolute_loss):
    first, second = 100 + np.random.default_rng(0).normal(size=(2, 4000, 5))
    points = {"lag_regression": first, "base": 2 * second - 100}
    stacking, _ = fit_stacking(points, np.full_like(first, 100), absolute_loss=absolute_loss)
    assert stacking.get_point_weights() == pytest.approx({"lag_regression": 0.8, "base": 0.2}, abs=0.03)


def test_scarce_validation_data_leaves_the_prior():
    first, second = np.random.default_rng(0).normal(size=(2, 1000, 5))
    points = {"lag_regression": first, "base": 1.1 * second}
    stacking, _ = fit_stacking(points, np.zeros_like(first), SampleSize(0.01, 0.01))
    weights = stacking.get_point_weights()
    expected = PRIOR_WEIGHTS["base"] / PRIOR_WEIGHTS["lag_regression"]
    assert weights["base"] / weights["lag_regression"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("absolute_loss", [True, False])
def test_exact_member_has_all_the_weight_whatever_its_prior(absolute_loss):
    targets, noise = np.random.default_rng(0).normal(size=(2, 10, 3))
    points = {"ridge": targets, "base": targets + noise}
    stacking, _ = fit_stacking(points, targets, SampleSize(1, 1), absolute_loss)
    assert stacking.get_point_weights() == {"ridge": 1.0}
    assert stacking.list_active_members() == ["ridge", "base"]  # The ridge forecaster has no quantiles.


def test_interval_has_the_variance_of_the_mixture():
    errors = np.full((50, 1), 3.0)
    stacking, forecasts = fit_stacking({"lag_regression": errors, "base": -errors}, 0 * errors)
    point, offsets = stacking(forecasts)
    assert point.abs().max() < 0.2
    torch.testing.assert_close(offsets[0, 0], NORMAL_OFFSETS * (1 + 3**2) ** 0.5, rtol=0.01, atol=1e-9)


def test_calibration_gives_each_level_its_coverage_at_each_step():
    generator = np.random.default_rng(0)
    errors = generator.standard_t(4, (2, 4000, 8)) * 3 * np.arange(1, 9) ** 0.5
    window = standardize_window(torch.rand(4000, 8), torch.ones(4000, 8, dtype=torch.bool))
    offsets, levels = NORMAL_OFFSETS.expand(4000, 8, -1), [0.01, 0.1, 0.5, 0.9, 0.99]
    calibration = ConformalCalibration(8)
    calibration.fit(errors[0], offsets.numpy(), np.zeros((4000, 1), bool), window.context_features.numpy(), LARGE)
    coverage = (errors[1][..., None] <= calibration(offsets, window, levels).numpy()).mean(0)
    np.testing.assert_allclose(coverage, np.tile(levels, (8, 1)), atol=0.025)
    np.testing.assert_allclose(coverage.mean(0)[[0, -1]], [0.01, 0.99], atol=0.003)


def test_uncalibrated_deciles_are_kept_and_other_levels_do_not_cross():
    offsets = torch.rand(5, 3, 9, dtype=torch.float64).round(decimals=1).cumsum(-1)
    window = standardize_window(torch.rand(5, 8), torch.ones(5, 8, dtype=torch.bool))
    quantiles = ConformalCalibration(3)(offsets, window, list(np.arange(1, 100) / 100))
    torch.testing.assert_close(quantiles[..., 9::10], offsets, rtol=1e-5, atol=1e-5)
    assert (quantiles.diff() >= 0).all()


def build_weekly_pattern(length):
    return torch.tensor(100 + 10 * (np.arange(length) % 7 > 4) + np.random.default_rng(0).normal(0, 3, length))


@pytest.mark.parametrize("age", [28, 31, 90])
def test_history_before_a_level_shift_moves_to_the_new_level(age):
    values = build_weekly_pattern(300)
    is_new = torch.arange(300) >= 300 - age
    for shifted, expected in ((values + 100 * is_new, values + 100), (values * (1 - 0.7 * is_new), 0.3 * values)):
        adjusted = remove_level_shifts(shifted, 7)
        assert 0 < adjusted.isnan().sum() <= 7
        torch.testing.assert_close(
            adjusted, expected.where(~adjusted.isnan(), torch.nan), rtol=0.03, atol=0, equal_nan=True
        )


def test_trends_random_walks_and_recurring_levels_are_no_level_shifts():
    time, pattern = torch.arange(500), build_weekly_pattern(500)
    walks = torch.tensor(np.random.default_rng(0).normal(size=(200, 500)).cumsum(1))
    summer = pattern + 100 * (time % 365 > 100) * (time % 365 < 200)
    values = torch.cat([walks, torch.stack([pattern + 3 * time, pattern * 1.02**time, summer, pattern * 0])])
    assert remove_level_shifts(values, 7).equal(values)
