from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_models import save_llm

from hf_ts import AdaptiveScaleForPrediction, Forecaster, SeriesSet
from hf_ts.tasks import pretraining
from hf_ts.tasks.forecasting import prediction
from hf_ts.tasks.forecasting.presets import scaler

WAVE = 1e6 + np.sin(np.arange(240) * 2 * np.pi / 12)
TABLE = pd.DataFrame({"step": np.arange(240), "y": WAVE})


@pytest.mark.parametrize("method", ["scaler", "winots"])
def test_mixed_precision_trains_in_bfloat16_and_forecasts_in_full_precision(method, tmp_path, monkeypatch):
    for module in (scaler, pretraining):
        monkeypatch.setattr(module, "supports_bfloat16", lambda device: True)
    if method == "scaler":
        options = {"llm": str(save_llm(tmp_path / "llm")), "use_anchor": False, "per_device_train_batch_size": 32}
    else:
        options = {"preset": "paper", "backbone.width": 8, "backbone.depth": 1, "context_length": 48}
        options |= {"projection_width": 8, "learning_rate": 0.01, "pretraining.max_steps": 2}
        options |= {"gradient_accumulation_steps": 1}
    dtypes = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: dtypes.add(getattr(out, "dtype", 0))):
        forecaster = Forecaster(12, method, max_steps=40, **options).fit(TABLE)
    assert torch.bfloat16 in dtypes
    forecast = forecaster.predict_df(TABLE)
    assert np.abs(forecast["predictions"] - WAVE[:12]).mean() < 0.3
    forecaster.save_pretrained(tmp_path / "model")
    loaded = Forecaster.from_pretrained(tmp_path / "model").predict_df(TABLE)
    pd.testing.assert_frame_equal(forecast, loaded, check_exact=True)


def test_a_training_batch_that_does_not_fit_is_made_smaller(monkeypatch):
    forward, sizes = AdaptiveScaleForPrediction.forward, []

    def forward_with_memory_limit(self, past_values, **inputs):
        if self.training:
            if len(past_values) > 200:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            sizes.append(len(past_values))
        return forward(self, past_values, **inputs)

    monkeypatch.setattr(AdaptiveScaleForPrediction, "forward", forward_with_memory_limit)
    Forecaster(12, max_steps=4, refit_share=0.0, auto_find_batch_size=True).fit(TABLE)
    assert len(sizes) == 4 and min(sizes) > 100


def test_inference_batches_follow_the_free_memory(monkeypatch):
    model, sizes = Forecaster(12, max_steps=0, device="cpu").fit(TABLE).model, []
    for free in (1e8, 2e8, 1e11, 1e12):
        monkeypatch.setattr(prediction.psutil, "virtual_memory", lambda free=int(free): SimpleNamespace(available=free))
        sizes.append(prediction.compute_inference_batch_size(model, SeriesSet.from_arrays([np.zeros(100)])))
    assert sizes[1] == pytest.approx(2 * sizes[0], abs=1)
    assert sizes[1] < sizes[2] == sizes[3]


@pytest.mark.parametrize(
    ("gigabytes", "channels", "passes"), [(80, 7, 1), (80, 21, 3), (24, 7, 7), (2, 7, 7), (80, 321, 2)]
)
def test_a_gpu_takes_the_papers_whole_batch_in_as_few_passes_as_fit(gigabytes, channels, passes, monkeypatch):
    properties = SimpleNamespace(total_memory=gigabytes * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(pretraining, "supports_bfloat16", lambda device: True)
    on_gpu, on_cpu = (
        pretraining.compute_paper_budget(1, 10**6, channels, torch.device(name)) for name in ("cuda", "cpu")
    )
    assert on_gpu["gradient_accumulation_steps"] == passes
    assert on_gpu["per_device_train_batch_size"] * passes == 128 * min(channels, 40)
    assert on_gpu["max_steps"] == on_cpu["max_steps"]
