"""A pushed checkpoint of any task reveals no series, and a detector rebuilds its local state from a history."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hub_stand_in import USER, use_hub
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.torch import load, load_file, save_file

from hf_ts import AnomalyDetector, Classifier, Embedder, Forecaster, InputError, WinoTSForAnomalyDetection
from hf_ts.estimators.series_normalization import hash_series_ids

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
REPO_ID = f"{USER}/model"
PAPER = {"preset": "paper", "max_steps": 2, "pretraining.max_steps": 0, "backbone.width": 8, "backbone.depth": 1}


@pytest.fixture
def hub(tmp_path_factory):
    with use_hub(tmp_path_factory.mktemp("home")) as server:
        yield server


def generate_accounts(count=4, row_count=200, seed=0):
    """Return noise around levels that no weight or setting is near by chance."""
    rng, levels = np.random.default_rng(seed), [712_345.0, 2_345_678.0, 5_432_109.0, 9_876_543.0][:count]
    tables = [
        pd.DataFrame(
            {"id": f"account-{index}", "step": range(row_count), "y": rng.normal(level, level / 1e3, row_count)}
        )
        for index, level in enumerate(levels)
    ]
    return pd.concat(tables, ignore_index=True)


def decode_arrays(name, content):
    """Return every tensor of a safetensors file, or the numbers in a text file, along each axis."""
    if not name.endswith(".safetensors"):
        return [np.array(re.findall(rb"-?\d+\.?\d*(?:e[+-]?\d{1,2})?", content), dtype=float)]
    arrays = [np.atleast_1d(tensor.numpy()) for tensor in load(content).values()]
    return [np.moveaxis(array, axis, -1).ravel() for array in arrays for axis in range(array.ndim)]


def find_leaks(files, table):
    """Return which of `id`, `hash`, `level` and `window` (up to an affine map) of any series the files hold."""
    leaks, hashes = set(), hash_series_ids(table[["id"]].drop_duplicates())
    for name, content in files.items():
        for array in decode_arrays(name, content):
            if array.dtype == np.int64 and np.isin(hashes, array).any():
                leaks.add("hash")
            windows = sliding_window_view(np.append(array, np.zeros(16)).astype(float), 16)
            windows = windows - windows.mean(1, keepdims=True)
            for series_id, values in table.groupby("id")["y"]:
                excerpt = values.to_numpy()[50:66] - values.to_numpy()[50:66].mean()
                found = {
                    "id": series_id.encode() in content,
                    "level": ((array > values.min()) & (array < values.max())).any(),
                    "window": (
                        windows @ excerpt > 0.999 * np.linalg.norm(excerpt) * np.linalg.norm(windows, axis=1) + 1e-9
                    ).any(),
                }
                leaks |= {kind for kind, is_found in found.items() if is_found}
    return leaks


def test_the_search_finds_each_kind_of_leak(tmp_path):
    table = generate_accounts()
    values = torch.tensor(table["y"].to_numpy()[:200])
    tensors = {
        "level": values.mean().float(),
        "window": ((values - values.mean()) / values.std()).float()[:, None].repeat(1, 3),
        "hash": torch.tensor(hash_series_ids(table[["id"]][:1])),
    }
    for kind, tensor in tensors.items():
        save_file({"weight": tensor}, path := tmp_path / "model.safetensors")
        assert find_leaks({path.name: path.read_bytes()}, table) == {kind}
    assert find_leaks({"config.json": b'{"account-1": 2345678.5}'}, table) == {"id", "level"}


FITS = {
    "forecaster": lambda table: Forecaster(3, max_steps=2).fit(table),
    "embedder": lambda table: Embedder(max_steps=1).fit(table),
    "classifier": lambda table: Classifier(max_steps=0).fit(table.assign(label=table["id"] < "account-2")),
    "detector": lambda table: AnomalyDetector().fit(table),
    "detector of one series": lambda table: AnomalyDetector().fit(table[:200]),
    "paper detector of one series": lambda table: AnomalyDetector(**PAPER).fit(table[:200]),
}


@pytest.mark.parametrize("name", FITS)
def test_a_pushed_model_reveals_no_series(hub, name):
    table = generate_accounts()
    FITS[name](table).push_to_hub(REPO_ID)
    assert "model.safetensors" in hub.repositories[REPO_ID].files
    assert find_leaks(hub.repositories[REPO_ID].files, table) == set()


def test_a_saved_detector_keeps_its_series_in_the_local_file_alone(tmp_path):
    table = generate_accounts()
    FITS["detector"](table).save_pretrained(tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert find_leaks({"local_state.safetensors": files.pop("local_state.safetensors")}, table) == {
        "hash",
        "level",
        "window",
    }
    assert find_leaks(files, table) == set()


@pytest.mark.parametrize("name", ["detector", "detector of one series", "paper detector of one series"])
def test_a_shared_detector_names_history_and_rebuilds_its_state_from_it(hub, name):
    history, later = generate_accounts(), generate_accounts(seed=1).assign(step=lambda table: table["step"] + 200)
    if "one series" in name:
        history, later = history[:200], later[:200]
    detector = FITS[name](history)
    detector.push_to_hub(REPO_ID)
    shared = AnomalyDetector.from_pretrained(REPO_ID)
    shared.predict_df(later, history=history.assign(y=-3 * history["y"]))  # It must not affect the next calls.
    with pytest.raises(InputError, match="`history`"):
        shared.predict_df(later)
    pd.testing.assert_frame_equal(
        shared.predict_df(later, history=history), detector.predict_df(later, history=history)
    )


def test_a_format_1_detector_is_pushed_without_its_hosts_and_rebuilds_them(hub):
    source, history, later = (
        FIXTURES / "checkpoints/detector_hosts",
        *(FIXTURES / f"inputs/{name}.csv" for name in ("hosts", "hosts_test")),
    )
    detector, original = AnomalyDetector.from_pretrained(source), load_file(source / "model.safetensors")
    detector.push_to_hub(REPO_ID)
    files = hub.repositories[REPO_ID].files
    pushed = np.concatenate([array for name in files for array in decode_arrays(name, files[name])], dtype=float)
    for key in ("known_digests", "known_units", "known_noise", "cycle.profile"):
        assert not np.isin(original[key].double(), pushed).any(), key
    rebuilt = AnomalyDetector.from_pretrained(REPO_ID).predict_df(later, history=history)
    expected = detector.predict_df(later, history=history)
    assert expected["is_anomaly"].any()
    assert (rebuilt["is_anomaly"] == expected["is_anomaly"]).mean() > 0.99


def test_a_local_state_of_another_detector_is_refused(tmp_path):
    table = generate_accounts(count=1)
    AnomalyDetector().fit(table).save_pretrained(tmp_path / "one")
    AnomalyDetector().fit(table.rename(columns={"y": "a"}).assign(b=1.5)).save_pretrained(tmp_path / "two")
    (tmp_path / "two/local_state.safetensors").replace(tmp_path / "one/local_state.safetensors")
    with pytest.raises(InputError, match="from another detector"):
        AnomalyDetector.from_pretrained(tmp_path / "one")


@pytest.mark.parametrize("source", ["default", "paper", "format 1"])
def test_a_bare_detector_for_series_of_different_sizes_flags_a_spike_and_few_normal_rows(source, tmp_path):
    if source == "format 1":
        directory, table = FIXTURES / "checkpoints/detector_hosts", pd.read_csv(FIXTURES / "inputs/hosts.csv")
        values = torch.tensor(table[["load", "errors"]].to_numpy()).view(2, -1, 2)
    else:
        settings = PAPER | {"scale_each_series": True} if source == "paper" else {}
        AnomalyDetector(**settings).fit(generate_accounts()).save_pretrained(directory := tmp_path)
        values = torch.tensor(generate_accounts(seed=1)["y"].to_numpy()).view(4, -1, 1)
    model = WinoTSForAnomalyDetection.from_pretrained(directory)
    assert model.config.scale_each_series
    assert (model(values).scores > model.threshold).double().mean() < 0.01
    values[0, 100, 0] += 15 * values[0, :, 0].std()
    assert model(values).scores[0, 100] > model.threshold
