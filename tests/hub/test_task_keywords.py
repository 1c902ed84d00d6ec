"""Task classes take the standard keywords of transformers."""

import inspect

import pandas as pd
import pytest
import torch
from hub_stand_in import WRITE_TOKEN
from transformers import TrainerCallback

from hf_ts import AnomalyDetector, Classifier, Embedder, Forecaster, InputError
from hf_ts.tasks.base import Task


def test_token_cache_dir_and_local_files_only_apply_to_loading(hub, forecaster, sales, tmp_path, monkeypatch):
    forecaster.push_to_hub("org/model")
    monkeypatch.delenv("HF_TOKEN")
    for options in ({}, {"token": WRITE_TOKEN, "local_files_only": True}):
        with pytest.raises(InputError, match="cannot be opened"):
            Forecaster.from_pretrained("org/model", cache_dir=tmp_path, **options)
    Forecaster.from_pretrained("org/model", cache_dir=tmp_path, token=WRITE_TOKEN).push_to_hub("org/copy")
    hub.requests.clear()
    cached = Forecaster.from_pretrained("org/model", cache_dir=tmp_path, local_files_only=True, device_map="cpu")
    assert not hub.requests and cached.device == torch.device("cpu")
    pd.testing.assert_frame_equal(cached.predict_df(sales), forecaster.predict_df(sales))


@pytest.mark.parametrize(
    ("task_class", "name"),
    [
        (Forecaster, "forecasting"),
        (AnomalyDetector, "feature-extraction"),
        (Classifier, "feature-extraction"),
        (Embedder, "feature-extraction"),
    ],
)
def test_a_fit_uses_its_token_for_init_and_calls_its_callbacks(hub, fit_task, sensors, monkeypatch, task_class, name):
    class StepCounter(TrainerCallback):
        step_count = 0

        def on_step_end(self, *_, **__):
            self.step_count += 1

    fit_task(name).push_to_hub("org/private")
    monkeypatch.delenv("HF_TOKEN")
    counter, arguments = StepCounter(), [3] if task_class is Forecaster else []
    options = {"preset": "paper"} if task_class is AnomalyDetector else {}  # Its default trains no network.
    task = task_class(*arguments, init="org/private", token=WRITE_TOKEN, max_steps=1, callbacks=[counter], **options)
    task.fit(sensors if task_class is Classifier else sensors.drop(columns="label"))
    assert counter.step_count and WRITE_TOKEN not in task.model.config.to_json_string()


@pytest.mark.parametrize("task_class", [Forecaster, AnomalyDetector, Classifier, Embedder])
def test_a_signature_lists_the_shared_keywords(task_class):
    assert inspect.signature(Task).parameters.keys() <= inspect.signature(task_class).parameters.keys()
