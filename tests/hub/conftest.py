from functools import cache

import numpy as np
import pandas as pd
import pytest
from hub_stand_in import use_hub

from hf_ts import AnomalyDetector, Classifier, Embedder, Forecaster


@pytest.fixture
def hub(tmp_path_factory):
    with use_hub(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture(scope="session")
def sales():
    days, rng = pd.date_range("2024-01-01", periods=60), np.random.default_rng(0)
    stores = [
        pd.DataFrame({"store": name, "date": days, "sales": level * (9 + days.day_of_week + rng.normal(size=60))})
        for name, level in {"north": 1, "south": 100}.items()
    ]
    return pd.concat(stores, ignore_index=True)


@pytest.fixture(scope="session")
def forecaster(sales):
    return Forecaster(3, max_steps=0).fit(sales)


@pytest.fixture(scope="session")
def sensors():
    """Eight series of two channels, whose label is their period."""
    rng, steps = np.random.default_rng(0), np.arange(80)
    tables = [
        pd.DataFrame(
            np.sin(2 * np.pi * steps / period)[:, None] + rng.normal(0, 0.1, (80, 2)), columns=["cpu", "disk"]
        ).assign(id=f"host-{index}", timestamp=steps, label=f"period {period}")
        for index, period in enumerate([5, 8] * 4)
    ]
    return pd.concat(tables, ignore_index=True)


@pytest.fixture(scope="session")
def fit_task(sensors):
    """A cached function from a pipeline's name, without `time-series-`, to its task class fitted to `sensors`."""
    unlabeled = sensors.drop(columns="label")
    fits = {
        "forecasting": lambda: Forecaster(3, max_steps=0).fit(unlabeled),
        "anomaly-detection": lambda: AnomalyDetector(max_steps=0).fit(unlabeled),
        "classification": lambda: Classifier(max_steps=0).fit(sensors),
        "feature-extraction": lambda: Embedder(max_steps=1).fit(unlabeled),
    }
    return cache(lambda name: fits[name]())


@pytest.fixture
def workspace(sales, tmp_path, monkeypatch):
    """The working directory, which holds `sales.csv`."""
    monkeypatch.chdir(tmp_path)
    sales.to_csv("sales.csv", index=False)
    return tmp_path


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(Forecaster, "fit_series", lambda *_, **__: pytest.fail("training began"))
