import numpy as np
import pytest
import torch

from hf_ts.layers.causal_filters import compute_seasonal_means, estimate_trend
from hf_ts.layers.covariate_effects import estimate_covariate_effects, find_closures, standardize_covariates
from hf_ts.layers.forecast_curves import compute_curves, detect_period


def as_rows(values):
    return torch.tensor(np.asarray(values), dtype=torch.float32).reshape(1, -1, np.shape(values)[-1])


def as_period(period):
    return torch.tensor([[[period]]])


@pytest.mark.parametrize("period", [1, 3, 7])
def test_seasonal_means_equal_their_definition(period):
    generator = np.random.default_rng(0)
    values, weights = generator.normal(size=30), generator.random(30) * (generator.random(30) > 0.3)
    means, _ = compute_seasonal_means(as_rows(values), as_rows(weights), as_period(period), [0.8], 10, 5)
    for step in range(40):
        earlier = np.array([index for index in range(min(step, 30)) if (step - index) % period == 0], dtype=int)
        factors = weights[earlier] * 0.8 ** ((step - earlier) / period)
        expected = factors @ values[earlier] / factors.sum() if factors.sum() else 0.0
        assert means[0, 0, step].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("period", [4, 7])
def test_trend_of_a_ramp_plus_a_cycle_is_the_ramp(period):
    steps = np.arange(40)
    values = 0.3 * steps + np.sin(2 * np.pi * steps / period)
    trend = estimate_trend(as_rows(values), torch.ones(1, 1, 40), as_period(period))
    np.testing.assert_allclose(trend[0, 0], 0.3 * steps, atol=1e-5)


@pytest.mark.parametrize("period", [5, 17, 60])
def test_detected_period_is_that_of_a_noisy_cycle_with_a_trend_and_gaps(period):
    generator = np.random.default_rng(period)
    values = np.resize(generator.normal(size=period), 400) + 0.01 * np.arange(400) + 0.1 * generator.normal(size=400)
    detected, score = detect_period(as_rows(values), as_rows(generator.random(400) > 0.2))
    assert detected.item() == period
    assert score.item() < 0.2


def test_one_curve_continues_exponential_growth_with_a_multiplicative_season_exactly():
    steps = np.arange(84)
    values = 1.03**steps * (2 + np.sin(2 * np.pi * steps / 12)) / 10
    curves = compute_curves(
        as_rows(values[:60]), torch.ones(1, 1, 60), torch.zeros(1, 1, 1), torch.tensor([[12, 1]]), 24
    )
    assert np.abs(curves.forecasts[0, :, 60:].numpy() / values[60:] - 1).max(1).min() < 1e-4


def test_covariate_effect_is_recovered_and_an_irrelevant_covariate_is_ignored():
    generator = np.random.default_rng(0)
    promotion, irrelevant = 1.0 * (generator.random(330) < 0.2), generator.normal(size=330)
    values = np.sin(2 * np.pi * np.arange(330) / 7) + 2 * promotion + 0.1 * generator.normal(size=330)
    observed_mask = torch.ones(1, 1, 300, dtype=torch.bool)
    covariates = standardize_covariates(as_rows([promotion, 1e6 * irrelevant]), observed_mask)
    effects = estimate_covariate_effects(as_rows(values[:300]), observed_mask.float(), covariates, as_period(7))
    assert (effects[0, 0, 300:].numpy() - 2 * promotion[300:]).std() < 0.03


def test_a_flag_marks_closures_only_if_it_implies_zeros():
    generator = np.random.default_rng(0)
    is_open, other_flag = generator.random((2, 120)) < 0.8
    observed_mask, zero_mask = torch.ones(1, 1, 100, dtype=torch.bool), as_rows(is_open[:100]) == 0
    for flags, expected in (([is_open, other_flag], ~is_open), ([other_flag], np.zeros(120, dtype=bool))):
        closures = find_closures(standardize_covariates(as_rows(flags), observed_mask), zero_mask, observed_mask)
        np.testing.assert_array_equal(closures[0, 0], expected)
