"""The covariate regression and its closed-form fit, on series whose true effects are known."""

import numpy as np
import pytest
import torch

from hf_ts import InputError
from hf_ts.data.series import SeriesSet
from hf_ts.data.windows import Windows
from hf_ts.estimators.covariate_regression.pooling import SENTINEL
from hf_ts.estimators.covariate_regression.regression import CovariateRegression

CONTEXT, HORIZON, SEASON, LENGTH = 56, 14, 7, 200


def make_covariate(role="known", levels=0):
    return {"name": "x", "role": role, "levels": [str(level) for level in range(levels)] or None}


def make_base_sales(rng, count):
    """Series of very different sizes with a weekly pattern, a trend and 3 % noise."""
    time = np.arange(LENGTH)
    shape = (1 + 0.3 * np.sin(2 * np.pi * time / SEASON)) * (1 + time / LENGTH)
    return 10 ** rng.uniform(0, 5, (count, 1)) * shape * rng.lognormal(0, 0.03, (count, LENGTH))


def make_flags(rng, count, fraction=0.2):
    return (rng.random((count, LENGTH)) < fraction).astype(float)


def fit_regression(values, columns, covariates=None):
    """Return the regression fitted on all but the last horizon, and the batch that forecasts that horizon."""
    count = len(values)
    table = np.stack([np.broadcast_to(column, values.shape) for column in columns], -1).reshape(-1, len(columns))
    series = SeriesSet(values.reshape(-1, 1), np.arange(count + 1) * LENGTH, table.astype(float))
    origins = np.full(count, LENGTH - HORIZON)
    regression = CovariateRegression(covariates or [make_covariate()] * len(columns), CONTEXT, HORIZON, SEASON)
    regression.fit(series.head(origins), split_channels=False)
    return regression, Windows(series, CONTEXT, HORIZON, origins, origins + 1).gather_batch(np.arange(count))


def compute_effects(regression, batch):
    values = batch["past_values"].mT
    return regression(values, ~values.isnan(), batch["past_covariates"], batch["future_covariates"])


def compute_response(regression, batch, low=0.0, high=1.0):
    """Return each series' ratio of gains and difference of shifts as covariate 0 goes from `low` to `high`."""
    future = batch["future_covariates"][:, :1].repeat(1, HORIZON, 1)
    future[:, 0, 0], future[:, 1, 0] = low, high
    effects = compute_effects(regression, batch | {"future_covariates": future})
    gain, shift = effects.future_gain[:, 0].numpy(), effects.future_shift[:, 0].numpy()
    return gain[:, 1] / gain[:, 0], shift[:, 1] - shift[:, 0]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("levels", [0, 2])
@pytest.mark.parametrize("factor", [2.0, 10.0, 0.1])
def test_a_flag_that_multiplies_sales_is_recovered(rng, count, levels, factor):
    promotion = make_flags(rng, count)
    regression, batch = fit_regression(
        make_base_sales(rng, count) * factor**promotion, [promotion], [make_covariate(levels=levels)]
    )
    np.testing.assert_allclose(compute_response(regression, batch)[0], factor, rtol=0.04)


@pytest.mark.parametrize("rate", [0.3, 3.0])
def test_counts_with_zeros_give_the_ratio_of_means(rng, rate):
    promotion = make_flags(rng, 100)
    regression, batch = fit_regression(rng.poisson(rate * 2**promotion).astype(float), [promotion])
    assert np.median(compute_response(regression, batch)[0]) == pytest.approx(2, rel=0.1)


def test_closed_steps_have_zero_gain_unless_the_window_has_sales_on_them(rng):
    is_open, promotion = 1 - make_flags(rng, 100, 0.1), make_flags(rng, 100)
    sales = make_base_sales(rng, 100) * 2**promotion
    sales[1:] *= is_open[1:]
    regression, batch = fit_regression(sales, [promotion, is_open])
    effects = compute_effects(regression, batch)
    for gain, name in ((effects.past_gain, "past_values"), (effects.future_gain, "future_values")):
        assert torch.equal(gain == 0, batch[name].mT == 0)
    batch["future_covariates"][..., 1] = 1
    np.testing.assert_allclose(compute_response(regression, batch)[0], 2, rtol=0.08)


def test_sparse_sales_do_not_make_a_rare_label_a_closure_value(rng):
    regression, _ = fit_regression(
        rng.poisson(0.1, (1, LENGTH)).astype(float), [rng.integers(40, size=LENGTH)], [make_covariate(levels=40)]
    )
    assert regression.closure_values == SENTINEL


@pytest.mark.parametrize("level", [0.0, 50.0, 1e9])
def test_an_additive_effect_is_recovered_at_any_level(rng, level):
    weather = rng.normal(size=(5, LENGTH))
    regression, batch = fit_regression(level + 10 * weather + rng.normal(size=weather.shape), [weather])
    gain, shift = compute_response(regression, batch)
    np.testing.assert_allclose(level * (gain - 1) + shift, 10, rtol=0.1)


def test_each_series_gets_its_own_effect_when_they_differ(rng):
    promotion, factors = make_flags(rng, 30), rng.uniform(0.5, 3, (30, 1))
    regression, batch = fit_regression(make_base_sales(rng, 30) * factors**promotion, [promotion])
    np.testing.assert_allclose(compute_response(regression, batch)[0], factors[:, 0], rtol=0.06)


def test_an_event_outside_the_window_gets_the_pooled_effect(rng):
    holiday = np.isin(np.arange(LENGTH), [20, 90])
    regression, batch = fit_regression(make_base_sales(rng, 10) * 3.0**holiday, [holiday])
    assert not batch["past_covariates"].any()
    np.testing.assert_allclose(compute_response(regression, batch)[0], 3, rtol=0.05)


def test_each_level_gets_its_effect_and_an_unseen_one_gets_the_mean_effect(rng):
    kind, factors = rng.integers(4, size=(10, LENGTH)), np.array([1.0, 3.0, 0.5, 1.5])
    regression, batch = fit_regression(make_base_sales(rng, 10) * factors[kind], [kind], [make_covariate(levels=4)])
    for level in (1, 2, 3):
        np.testing.assert_allclose(compute_response(regression, batch, high=level)[0], factors[level], rtol=0.06)
    for unseen in (np.nan, 7):
        np.testing.assert_allclose(compute_response(regression, batch, high=unseen)[0], 1.25, rtol=0.3)


def test_prices_of_any_size_share_an_elasticity(rng):
    discount = rng.uniform(0.6, 1, (20, LENGTH))
    regression, batch = fit_regression(
        make_base_sales(rng, 20) * discount**-2, [discount * 10 ** rng.uniform(0, 3, (20, 1))]
    )
    price = batch["future_covariates"][:, 0, 0]
    np.testing.assert_allclose(compute_response(regression, batch, low=price, high=price / 2)[0], 4, rtol=0.08)


def test_a_repeated_column_and_data_without_noise_do_not_lose_the_effect(rng):
    promotion = make_flags(rng, 3)
    regression, batch = fit_regression(100 * 2**promotion, [promotion, promotion, 1.0])
    effects = compute_effects(regression, batch)
    level = (batch["past_values"].mT / effects.past_gain - effects.past_shift).mean(-1, keepdim=True)
    forecast = level * effects.future_gain + effects.future_shift
    np.testing.assert_allclose(forecast, batch["future_values"].mT, rtol=0.02)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("kind", ["noise", "trend", "walk", "weekday", "labels", "empty"])
def test_a_covariate_without_effect_barely_changes_the_forecast(rng, count, kind):
    column, levels = {
        "noise": (rng.normal(size=(count, LENGTH)), 0),
        "trend": (np.arange(LENGTH), 0),
        "walk": (rng.normal(size=(count, LENGTH)).cumsum(1), 0),
        "weekday": (np.arange(LENGTH) % SEASON, SEASON),
        "labels": (rng.integers(40, size=(count, LENGTH)), 40),
        "empty": (np.nan, 0),
    }[kind]
    regression, batch = fit_regression(make_base_sales(rng, count), [column], [make_covariate(levels=levels)])
    effects = compute_effects(regression, batch)
    change = effects.future_gain - 1 + effects.future_shift / batch["past_values"].mean(1, keepdim=True)
    assert change.abs().mean() < 0.01  # A third of the noise.


@pytest.fixture
def mixed_roles(rng):
    """Every role, numeric and categorical, with gaps in both the values and the covariates."""
    shape = (6, LENGTH)
    columns = [make_flags(rng, 6), rng.integers(3, size=shape), rng.normal(size=shape), rng.integers(3, size=shape)]
    values = make_base_sales(rng, 6) * 2 ** columns[0]
    values[0] -= values[0].mean()
    columns += [rng.random((6, 1)), np.arange(6)[:, None]]
    values, *columns = (np.where(rng.random(shape) < 0.1, np.nan, part) for part in (values, *columns))
    values[1] = 0.0
    roles = [make_covariate(role, levels) for role in ("known", "past", "static") for levels in (0, 6)]
    return fit_regression(values, columns, roles)


def test_effects_follow_the_units_of_the_data_and_ignore_the_batch(mixed_roles):
    regression, batch = mixed_roles
    expected = compute_effects(regression, batch)
    assert expected.features.shape == (6, 1, regression.num_features)
    assert all(part.isfinite().all() for part in expected)
    for row in range(6):
        alone = {name: value[row : row + 1] for name, value in batch.items()}
        scaled = compute_effects(regression, alone | {"past_values": alone["past_values"] * 1e9})
        for name, part in scaled._asdict().items():
            torch.testing.assert_close(part / (1e9 if "shift" in name else 1), getattr(expected, name)[row : row + 1])


def test_every_covariate_reaches_the_features_but_only_known_ones_are_read_in_the_future(mixed_roles):
    regression, batch = mixed_roles
    before = compute_effects(regression, batch)
    for name, read in (("past_covariates", range(6)), ("future_covariates", range(2))):
        for column in range(6):
            changed = batch[name].clone()
            changed[..., column] = changed[..., column].roll(1, 0)
            after = compute_effects(regression, batch | {name: changed})
            assert torch.equal(after.features, before.features) != (column in read)
            assert column < 2 or torch.equal(after.future_gain, before.future_gain)


def test_feature_count_is_bounded_for_long_horizons_and_many_levels():
    covariates = [make_covariate(role, 5000) for role in ("known", "past", "static")]
    assert CovariateRegression(covariates, 2000, 2000, 1).num_features < 200


def test_covariates_of_the_wrong_shape_are_refused(mixed_roles):
    regression, batch = mixed_roles
    with pytest.raises(InputError, match=r"`future_covariates` has shape \(6, 3, 6\)"):
        compute_effects(regression, batch | {"future_covariates": batch["future_covariates"][:, :3]})
