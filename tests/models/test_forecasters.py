"""Invariants of every forecaster, for every network."""

import pytest
import torch
from tiny_models import FORECASTERS, HORIZON, windows


@pytest.fixture(scope="module", params=FORECASTERS)
def model(request):
    return FORECASTERS[request.param]().requires_grad_(False)


def run_forecast(model, past, **inputs):
    output = model(past_values=past, **inputs)
    return torch.cat([output.prediction_outputs[..., None], output.quantile_outputs], dim=-1)


def test_forecast_is_the_same_with_and_without_future_values(model):
    future = windows(length=HORIZON, seed=1)
    assert torch.equal(run_forecast(model, windows()), run_forecast(model, windows(), future_values=future))


def test_forecast_is_the_same_alone_and_in_a_batch(model):
    past = windows()
    past[1, :11] = past[2, 20, 0] = torch.nan
    alone = torch.cat([run_forecast(model, window[None]) for window in past])
    assert alone.isfinite().all()
    torch.testing.assert_close(alone, run_forecast(model, past), rtol=1e-4, atol=1e-4)


def test_channels_affect_each_other_only_if_the_network_mixes_channels(model):
    past, other = windows(), windows()
    other[..., 1] = windows(seed=1)[..., 1]
    same = torch.allclose(run_forecast(model, past)[:, :, 0], run_forecast(model, other)[:, :, 0], atol=1e-5)
    assert same != model.network.mixes_channels
