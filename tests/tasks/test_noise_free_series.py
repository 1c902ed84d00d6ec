"""Noise-free series, on which validation errors are exactly 0, get finite and accurate forecasts."""

import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster, InputError

SMALL = {"forecaster_config.width": 8, "forecaster_config.ffn_width": 8, "forecaster_config.depth": 1}
VALUES = ["predictions", "0.1", "0.5", "0.9"]
PATTERNS = {
    "cycle": lambda time, rng: rng.integers(10, size=7)[time % 7],
    "off-calendar cycle": lambda time, rng: time % rng.integers(2, 12),
    "ramp": lambda time, rng: time * rng.choice([-1, 1]),
    "ramp and cycle": lambda time, rng: time + time % 7,
    "step": lambda time, rng: time >= rng.integers(1, len(time)),
    "constant": lambda time, rng: np.full(len(time), rng.integers(2)),
    "late step": lambda time, rng: time >= len(time) - rng.integers(1, 6),
}


def make_table(rows):
    index = pd.MultiIndex.from_product([range(len(rows)), pd.date_range("2024", periods=len(rows[0]))])
    return index.to_frame(index=False, name=["id", "date"]).assign(y=np.ravel(rows).astype(float))


def make_case(pattern, seed):
    """Return a table of `pattern` with a random size, scale and offset, and random forecaster options."""
    rng = np.random.default_rng([seed, list(PATTERNS).index(pattern)])
    time = np.arange(rng.choice([20, 60, 140]))
    scale, offset = rng.choice([1e-140, 0.1, 1, 1, 1e140]), rng.choice([0, -3, 100.5, 1e9])
    table = make_table([scale * (offset + PATTERNS[pattern](time, rng)) for _ in range(rng.choice([1, 3]))])
    options = {"prediction_length": int(rng.choice([1, 3, 7])), "point": ("median", "mean")[seed % 2]}
    options |= {"max_steps": int(rng.choice([0, 3])), "use_experts": bool(rng.random() < 0.7)}
    return table, options | SMALL


@pytest.mark.parametrize("point", ["median", "mean"])
def test_exact_weekly_pattern_is_continued(point):
    table = make_table([100.5 + np.arange(140) % 7])
    forecast = Forecaster(3, point=point, max_steps=3, **SMALL).fit(table).predict_df(table)
    np.testing.assert_allclose(forecast["predictions"], [100.5, 101.5, 102.5], atol=1e-4)
    assert (forecast["0.9"] - forecast["0.1"]).between(0, 0.1).all()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_forecasts_weights_and_backtest_scores_are_finite(pattern, seed):
    table, options = make_case(pattern, seed)
    forecaster = Forecaster(**options).fit(table)
    forecast = forecaster.predict_df(table, prediction_length=16)
    assert np.isfinite(forecast[VALUES]).all(axis=None)
    assert (np.diff(forecast[VALUES[1:]]) >= 0).all()
    assert all(tensor.isfinite().all() for tensor in forecaster.model.state_dict().values())
    result = forecaster.backtest(table, n_windows=1)
    assert np.isfinite(result.forecasts[VALUES]).all(axis=None)
    assert np.isfinite(result.scores[["mae", "rmse"]]).all(axis=None)


def test_value_beyond_the_limit_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(Forecaster, "build_run_context", lambda _: pytest.fail("training began"))
    with pytest.raises(InputError, match="limit is 1e150"):
        Forecaster(3).fit(make_table([np.arange(20) * -1e160]))
