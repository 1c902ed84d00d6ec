"""Each pipeline gives its task class's result, for tables and for arrays."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import pipeline

from hf_ts import InputError
from hf_ts.tasks.devices import resolve_device

TASKS = ["forecasting", "anomaly-detection", "classification", "feature-extraction"]


@pytest.fixture(params=TASKS)
def loaded(request, fit_task, tmp_path):
    """A task instance, and the pipeline that loads its checkpoint."""
    task = fit_task(request.param)
    task.save_pretrained(tmp_path / "model")
    return task, pipeline(f"time-series-{request.param}", model=str(tmp_path / "model"))


def test_tables_give_the_result_of_predict_df(loaded, sensors):
    task, pipe = loaded
    tables = [sensors.drop(columns="label"), sensors.drop(columns="label").head(130)]
    pd.testing.assert_frame_equal(pipe(tables[0]), task.predict_df(tables[0]))
    for result, table in zip(pipe(tables), tables, strict=True):
        pd.testing.assert_frame_equal(result, task.predict_df(table))


def test_arrays_give_the_numbers_of_the_same_table(loaded):
    task, pipe = loaded
    # More than ten, so that an order by text would differ. Scales and lengths differ too.
    arrays = [np.random.default_rng(index).normal(index, 1 + index, (40 + index, 2)) for index in range(12)]
    arrays[3][5, 0] = np.nan
    results = pipe(arrays)
    assert len(results) == 12
    for index in (2, 3, 10):
        table = pd.DataFrame(arrays[index], columns=["cpu", "disk"])
        table = table.assign(id="new", timestamp=range(len(table)))
        expected = task.predict_df(table).select_dtypes("float")
        for result in (results[index], pipe(arrays[index]), pipe(torch.tensor(arrays[index][None]))[0]):
            pd.testing.assert_frame_equal(result[expected.columns], expected, rtol=1e-4, atol=1e-5)


def test_a_list_of_numbers_is_one_series(forecaster):
    pipe = pipeline("time-series-forecasting", model=forecaster.model, prediction_length=2)
    values = [float(step % 7) for step in range(30)]
    expected = pipe(np.array(values))
    assert expected["step"].tolist() == [30, 31]
    for result in (pipe(values), pipe(pd.Series(values)), pipe([values, values[:20]])[0]):
        pd.testing.assert_frame_equal(result, expected, rtol=1e-5)
    assert pipe([]) == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [(np.ones((4, 30)), r"expects \(time, 1\)"), (np.ones(0), "at least one"), (np.array(["a"]), "only numbers")],
)
def test_an_array_that_is_not_a_series_is_refused(forecaster, inputs, message):
    with pytest.raises(InputError, match=message):
        pipeline("time-series-forecasting", model=forecaster.model)(inputs)


def test_a_model_of_another_task_is_refused(forecaster):
    with pytest.raises(InputError, match=r"Classifier\.fit"):
        pipeline("time-series-classification", model=forecaster.model)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize("device", [1, "cuda:1", torch.device("cuda", 1)])
def test_a_pipeline_keeps_its_device_index(forecaster, two_gpus, monkeypatch, device):
    devices = []
    monkeypatch.setattr(type(forecaster.model), "to", lambda model, device: devices.append(device) or model)
    pipe = pipeline("time-series-forecasting", model=forecaster.model, device=device)
    assert {*devices, pipe.device, pipe.predictor.device} == {torch.device("cuda:1")}


@pytest.mark.parametrize("device", ["cuda:2", 2, "mps"])
def test_an_unavailable_device_is_refused(two_gpus, device):
    with pytest.raises(InputError, match="cpu, cuda, cuda:0, cuda:1"):
        resolve_device(device)


def test_a_pushed_detector_takes_its_history_as_an_array(hub, fit_task, sensors):
    fit_task("anomaly-detection").push_to_hub("org/detector")
    assert "local_state.safetensors" not in hub.repositories["org/detector"].files
    pipe, table_pipe = (pipeline("time-series-anomaly-detection", model="org/detector") for _ in range(2))
    table = sensors.drop(columns="label").head(80)
    values = table[["cpu", "disk"]].to_numpy()
    expected = table_pipe(table.tail(15), history=table.head(65))["score"]
    np.testing.assert_allclose(pipe(values[65:], history=values[:65])["score"], expected)
