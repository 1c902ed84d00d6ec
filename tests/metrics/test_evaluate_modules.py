from pathlib import Path

import evaluate
import numpy as np
import pytest

from hf_ts import metrics

MODULES = Path(__file__).parents[2] / "evaluate_modules"
RNG = np.random.default_rng(0)
# A level of 1e9 would lose every error in float32.
ACTUAL, FORECAST, NAIVE = 1e9 + RNG.normal(size=(3, 4, 5, 2))
INTERVAL = FORECAST[..., None] + [-1, 1]
LABELS, SCORES = np.arange(40) // 5 == 3, RNG.random(40)
OWA = metrics.owa(*(s for f in (FORECAST, NAIVE) for s in (metrics.smape(ACTUAL, f), metrics.mase(ACTUAL, f, 2))))
CASES = {
    **{name: (ACTUAL, FORECAST, {}, None) for name in ("mse", "mae", "smape", "wmape", "rse", "pmae")},
    **{name: (LABELS, SCORES, {}, None) for name in ("auc_pr", "vus_pr")},
    **{name: (LABELS, SCORES > 0.6, {}, None) for name in ("f1", "pa_f1")},
    "mase": (ACTUAL[..., 0], FORECAST[..., 0], {"naive_error": np.arange(1, 5)[:, None]}, None),
    "pinball": (ACTUAL, INTERVAL, {"levels": [0.1, 0.9]}, None),
    "accuracy": (["1", "1.0", "b"], ["1", "1", "b"], {}, 2 / 3),
    "coverage": (ACTUAL, INTERVAL, {}, np.mean(np.abs(ACTUAL - FORECAST) <= 1)),
    "owa": (ACTUAL, FORECAST, {"naive2": NAIVE, "naive_error": 2}, OWA),
}


@pytest.mark.parametrize("name", sorted(path.name for path in MODULES.iterdir() if path.is_dir()))
def test_evaluate_module_equals_the_function_in_metrics(name, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", tmp_path.parent / "evaluate-modules")
    actual, forecast, options, expected = CASES[name]
    module = evaluate.load(str(MODULES / name), cache_dir=str(tmp_path), keep_in_memory=True)
    result = module.compute(predictions=forecast, references=actual, **options)
    assert result == {name: pytest.approx(expected or getattr(metrics, name)(actual, forecast, **options))}
