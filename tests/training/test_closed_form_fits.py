import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import hf_ts
from hf_ts.estimators.ridge_forecaster import Regularization


def build_model_and_windows(values, context, horizon):
    config = hf_ts.AdaptiveScaleConfig(context_length=context, prediction_length=horizon)
    series = hf_ts.SeriesSet.from_arrays([values])
    origins = np.array([context]), series.lengths - horizon + 1
    windows = hf_ts.Windows(series, context, horizon, *origins, loss_scale=np.ones((1, 1)))
    return hf_ts.AdaptiveScaleForPrediction(config).eval(), windows


def test_ridge_forecaster_is_ridge_regression_on_the_mean_removed_window_and_its_deviation():
    values = np.random.default_rng(0).normal(size=300).cumsum()
    model, windows = build_model_and_windows(values, 10, 3)
    model.ridge.fit(windows, None, model.preprocess_batch, Regularization(0.1, torch.zeros(11, 3, dtype=torch.float64)))

    past, future = np.split(np.lib.stride_tricks.sliding_window_view(values, 13), [10], axis=1)
    mean = past.mean(1, keepdims=True)
    inputs = np.hstack([past - mean, past.std(1, keepdims=True)])
    ridge = Ridge(alpha=0.1 * (inputs**2).sum() / 11, fit_intercept=False).fit(inputs, future - mean)
    output = model(torch.tensor(past)[..., None])
    np.testing.assert_allclose(output.ridge_outputs[..., 0], mean + ridge.predict(inputs), atol=1e-4)
    torch.testing.assert_close(output.prediction_outputs, output.ridge_outputs)  # The residual starts at zero.


def test_ridge_forecaster_learns_through_gaps_without_reading_them_as_zero():
    values = 100 + np.sin(np.arange(1200) / 3)
    with_gaps = np.where(np.random.default_rng(0).random(1200) < 0.03, np.nan, values)
    model, windows = build_model_and_windows(with_gaps, 24, 6)
    model.ridge.fit(windows, None, model.preprocess_batch)
    forecast = model(torch.tensor(values[:24])[None, :, None]).ridge_outputs[0, :, 0]
    np.testing.assert_allclose(forecast, values[24:30], atol=0.05)


@pytest.mark.parametrize("point", ["median", "mean"])
def test_each_quantile_covers_its_fraction_of_unseen_values(point):
    rng = np.random.default_rng(0)
    values = (rng.standard_t(5, size=(1500, 46)) + 3 * np.sin(np.arange(46) * np.pi / 2)) * rng.lognormal(
        0, 3, (1500, 1)
    )
    series, levels = hf_ts.SeriesSet.from_arrays(list(values[:, :40])), [0.02, 0.1, 0.5, 0.75, 0.9]
    forecaster = hf_ts.Forecaster(6, point=point, max_steps=0).fit_series(series, [4])
    quantiles = forecaster.predict_windows(series, np.arange(1500), series.lengths, quantile_levels=levels).quantiles
    assert (values[:, 40:, None] <= quantiles[:, :, 0]).mean((0, 1)) == pytest.approx(levels, abs=0.025)
