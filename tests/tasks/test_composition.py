"""A WinoTS encoder under the other methods, and the other methods under adaptive scaling, as one checkpoint."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_models import save_llm

from hf_ts import Embedder, Forecaster
from hf_ts.backbones import Backbone

TABLE = pd.DataFrame({"step": np.arange(200), "y": 5 + np.sin(np.arange(200) / 2) + np.arange(200) % 3})


def find_backbone(model):
    return next(module for module in model.modules() if isinstance(module, Backbone))


def assert_reloads_exactly(forecaster, directory):
    forecaster.save_pretrained(directory)
    reloaded = Forecaster.from_pretrained(directory)
    pd.testing.assert_frame_equal(reloaded.predict_df(TABLE), forecaster.predict_df(TABLE), check_exact=True)


@pytest.mark.parametrize("method", ["adaptive-scale", "scaler"])
def test_pretrained_encoder_serves_another_method_and_is_no_longer_needed(method, tmp_path):
    embedder = Embedder(max_steps=3, context_length=32).fit(TABLE)
    embedder.save_pretrained(tmp_path / "encoder")
    options = {"init": tmp_path / "encoder", "use_anchor": False}
    options |= {"llm": str(save_llm(tmp_path / "llm"))} if method == "scaler" else {}
    start = Forecaster(6, method, max_steps=0, **options).fit(TABLE).model
    teacher = Embedder.from_pretrained(tmp_path / "encoder").model
    torch.testing.assert_close(find_backbone(start).state_dict(), find_backbone(teacher).state_dict())

    trained = Forecaster(6, method, max_steps=5, **options).fit(TABLE)
    shutil.rmtree(tmp_path / "encoder")
    assert trained.report["run"]["best_step"] > 0
    assert_reloads_exactly(trained, tmp_path / "model")


@pytest.mark.parametrize("wrapped", ["scaler", "winots", "patchtst"])
def test_adaptive_scaling_trains_around_a_forecaster_named_in_the_settings(wrapped, tmp_path):
    settings = {"forecaster_config.model_type": wrapped}
    settings |= {"forecaster_config.llm": str(save_llm(tmp_path / "llm"))} if wrapped == "scaler" else {}
    small = {"context_length": 24, "per_device_train_batch_size": 16, "use_anchor": False, "learning_rate": 1e-4}
    forecaster = Forecaster(6, max_steps=8, **small, **settings).fit(TABLE)
    assert forecaster.model.config.forecaster_config.model_type == wrapped
    assert forecaster.report["run"]["best_step"] > 0
    assert_reloads_exactly(forecaster, tmp_path / "model")
