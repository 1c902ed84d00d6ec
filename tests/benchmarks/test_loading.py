import gzip
import runpy
import shutil
import socket
import sys
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import datasets
import huggingface_hub
import numpy as np
import pandas as pd
import pytest

from hf_ts.benchmarks import sources
from hf_ts.benchmarks.catalog import BENCHMARKS, DATASETS, HUB_REPO, find_benchmarks, normalize_name
from hf_ts.benchmarks.forecasting import get_evaluation_origins
from hf_ts.benchmarks.loading import get_column, load_benchmark, to_series
from hf_ts.errors import InputError

CONVERTER = Path(__file__).parents[2] / "dataset_scripts" / "convert.py"


def write_ili(directory, rows):
    path = directory / "illness" / "national_illness.csv"
    path.parent.mkdir(exist_ok=True)
    path.write_text("date,OT\n" + "".join(f"{row}\n" for row in rows))
    return path


def test_every_dataset_loads_from_a_directory_without_the_network(data_dir, monkeypatch):
    connections = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: connections.append(address))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    for name in DATASETS:
        if not name.startswith("SMD-") or name.endswith("3-11"):
            data = load_benchmark(name, data_dir)
            train, test = to_series(data["train"]), to_series(data["test"])
            assert train.values.dtype == np.float64 and train.num_channels == test.num_channels, name
    assert not connections


@pytest.mark.parametrize(
    ("name", "rows", "windows"),
    [
        ("ETTh1", None, [2785, 2689, 2545, 2161]),
        ("ETTm2", None, [11425, 11329, 11185, 10801]),
        ("ILI", 966, [170, 158, 146, 134]),
        ("ILI", 52696, [10539 - horizon + 1 for horizon in (24, 36, 48, 60)]),
    ],
)
def test_window_counts_are_those_of_the_standard_splits(name, rows, windows, data_dir, tmp_path):
    if rows:
        write_ili(tmp_path, [f"day,{step}" for step in range(rows)])
    data = load_benchmark(name, tmp_path if rows else data_dir)
    first = np.array([len(data["train"]) + len(data["validation"])])
    window_counts = [
        len(get_evaluation_origins(first, first + len(data["test"]), h, 1)[1]) for h in DATASETS[name].horizons
    ]
    assert window_counts == windows
    # SCALER's Table 6 counts the training windows of 96 steps.
    assert len(data["train"]) - 95 == {"ETTh1": 8545, "ETTm2": 34465, 966: 581, 52696: 36792}[rows or name]


def test_rows_are_as_published_with_repeats_sentinels_and_every_digit(tmp_path):
    values = [-9999.0, 0.1 + 0.2, 1e9 + 1e-3, 5.827000141143799] * 3
    write_ili(tmp_path, [f"2020-01-01,{value!r}" for value in values])
    assert to_series(*load_benchmark("ILI", tmp_path).values()).values[:, 0].tolist() == values


def test_a_changed_file_is_read_again_and_a_gzipped_one_is_found(tmp_path):
    path = write_ili(tmp_path, ["day,1"] * 10)
    assert load_benchmark("ILI", tmp_path)["test"]["OT"][0] == 1
    write_ili(tmp_path, ["day,2"] * 10)
    assert load_benchmark("ILI", tmp_path)["test"]["OT"][0] == 2
    Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes().replace(b"2", b"3")))
    path.unlink()
    assert load_benchmark("ILI", tmp_path)["test"]["OT"][0] == 3


def test_tfbs_long_table_becomes_one_column_per_variable(data_dir):
    long = pd.read_csv(data_dir / "AQWan/AQWan.csv")
    data = load_benchmark("AQWan", data_dir)
    assert [len(split) for split in data.values()] == [240, 80, 80]
    assert to_series(*data.values()).values[:, 1].tolist() == long["data"][long["cols"] == "OT"].tolist()


def test_m4s_padding_is_dropped_and_its_rolling_form_splits_each_series_by_its_own_length(data_dir):
    official, rolling = load_benchmark("m4-hourly", data_dir), load_benchmark("m4-hourly-rolling", data_dir)
    assert to_series(official["train"]).lengths.tolist() == [120, 100, 120]
    assert [to_series(split).lengths[1] for split in rolling.values()] == [103, 16, 29]
    np.testing.assert_array_equal(to_series(*rolling.values()).values, to_series(*official.values()).values)


def test_funds_keep_their_ids_and_are_put_in_date_order_in_either_layout(data_dir):
    shuffled, by_product = load_benchmark("fund", data_dir), load_benchmark("fund1", data_dir)
    assert get_column(shuffled["test"], "id").tolist() == ["007", "070"]
    np.testing.assert_array_equal(to_series(*shuffled.values()).values, to_series(*by_product.values()).values)


@pytest.mark.parametrize("name", ["SWaT", "PSM", "SMD-machine-2-8"])
def test_every_anomaly_layout_gives_the_same_variables_and_labels(name, data_dir):
    test = load_benchmark(name, data_dir)["test"]
    np.testing.assert_allclose(to_series(test).values, np.load(data_dir / "MSL/MSL_test.npy"))
    np.testing.assert_array_equal(get_column(test, "label"), np.load(data_dir / "MSL/MSL_test_label.npy"))


def test_uea_cases_keep_their_lengths_and_their_labels_as_text(data_dir):
    train = load_benchmark("uwave", data_dir)["train"]
    assert to_series(train).lengths.tolist() == list(range(20, 28))
    assert get_column(train, "label").tolist() == ["1.0", "2.0"] * 4


def test_a_pickled_array_is_rejected(data_dir, tmp_path):
    shutil.copytree(data_dir / "MSL", tmp_path / "MSL")
    np.save(tmp_path / "MSL/MSL_train.npy", np.ones((9, 4), dtype=object))
    with pytest.raises(InputError, match="allow_pickle"):
        load_benchmark("MSL", tmp_path)


@pytest.mark.parametrize("rows", [[], ["day,1"], ["day,text"] * 20, ["day,1"] * 20 + ["day,1,2,3"]])
def test_a_damaged_file_is_an_input_error(rows, tmp_path):
    write_ili(tmp_path, rows)
    with pytest.raises(InputError, match="Get it again from: US CDC"):
        load_benchmark("ILI", tmp_path)


def test_an_unavailable_dataset_names_the_file_to_supply(tmp_path, monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise OSError("offline")

    monkeypatch.setattr(sources, "hf_hub_download", raise_connection_error)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name, directory, message in [
        ("CzeLan", None, "no download URL.* CzeLan/CzeLan.csv"),
        ("traffic", None, "could not be downloaded .* traffic/traffic.csv"),
        ("traffic", tmp_path, "must contain traffic/traffic.csv"),
    ]:
        with pytest.raises(InputError, match=message):
            load_benchmark(name, directory)


def test_a_hub_file_is_requested_only_until_it_is_cached(data_dir, tmp_path, monkeypatch):
    requested_files = []

    def download_to_cache(repo_id, file, repo_type):
        requested_files.append(file)
        repository, commit = tmp_path / f"{repo_type}s--{HUB_REPO.replace('/', '--')}", "0" * 40
        shutil.copytree(data_dir / "traffic", repository / "snapshots" / commit / "traffic")
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
        return repository / "snapshots" / commit / file

    monkeypatch.setattr(sources, "hf_hub_download", download_to_cache)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert len(load_benchmark("traffic")["test"]) == len(load_benchmark("traffic")["test"]) == 80
    assert requested_files == ["traffic/traffic.csv"]


def test_a_file_downloaded_from_a_url_loads_after_its_server_stops(data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path / "extracted")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloaded")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=data_dir)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        solar = replace(DATASETS["solar"], urls=(f"http://127.0.0.1:{server.server_port}/solar/solar_AL.txt.gz",))
        try:
            online = load_benchmark(solar)["test"][:]
        finally:
            server.shutdown()
    assert load_benchmark(solar)["test"][:] == online and len(online["0"]) == 80
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert load_benchmark(solar)["test"][:] == online


def test_names_ignore_case_and_punctuation_and_never_collide():
    assert len({normalize_name(name) for name in BENCHMARKS}) == len(BENCHMARKS)
    for spelling, name in [("etth1:ETTH2", "ETTh1-to-ETTh2"), ("M4_Hourly", "m4-hourly"), ("ecl", "electricity")]:
        assert find_benchmarks(spelling) == [BENCHMARKS[name]]
    with pytest.raises(InputError, match="Did you mean weather"):
        find_benchmarks("wether")


def test_smd_is_the_concatenated_arrays_or_else_the_available_machines(data_dir, tmp_path):
    (tmp_path / "SMD/train").mkdir(parents=True)
    (tmp_path / "SMD/train/machine-1-6.txt.gz").touch()
    assert find_benchmarks("smd", data_dir) == [DATASETS["SMD"]]
    assert find_benchmarks("smd", tmp_path) == find_benchmarks("machine-1-6") == [DATASETS["SMD-machine-1-6"]]


@pytest.mark.parametrize("name", ["weather", "fund", "MSL", "Heartbeat"])
def test_a_converted_dataset_opens_with_load_dataset_and_is_never_overwritten(name, data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["convert.py", name, str(tmp_path), "--data-dir", str(data_dir)])
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    runpy.run_path(str(CONVERTER), run_name="__main__")
    converted = datasets.load_dataset(str(tmp_path / name), cache_dir=str(tmp_path / "cache"))
    original = load_benchmark(name, data_dir)
    assert {key: split[:] for key, split in converted.items()} == {key: split[:] for key, split in original.items()}
    assert DATASETS[name].origin in (tmp_path / name / "README.md").read_text()
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(CONVERTER), run_name="__main__")
