"""A data directory with a small synthetic file in the published format of every benchmark."""

import numpy as np
import pandas as pd
import pytest

from hf_ts.benchmarks.catalog import DATASETS


def generate_waves(steps, channels=2, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.3, (steps, channels))
    return (10 + 3 * np.sin(2 * np.pi * (np.arange(steps)[:, None] / 24 + np.arange(channels) / 5)) + noise).round(3)


def write_dated(benchmark, path):
    steps = sum(benchmark.split) + 5 if len(benchmark.split) == 3 else 400
    frame = pd.DataFrame(generate_waves(steps, seed=sum(benchmark.name.encode())), columns=["0", "OT"])
    frame.insert(0, "date", np.datetime_as_string(np.datetime64("2016-07-01T00") + np.arange(steps, dtype="m8[h]")))
    if not benchmark.urls and benchmark.name != "PM2.5":
        frame = frame.melt("date", var_name="cols", value_name="data")[["date", "data", "cols"]]
    frame.to_csv(path, index=False)


def write_undated(benchmark, path):
    np.savetxt(f"{path}.gz", generate_waves(400), delimiter=",")


def write_beijing(benchmark, path):
    times = pd.date_range("2013-03-01", periods=400, freq="h")
    time_columns = {part: getattr(times, part) for part in ("year", "month", "day", "hour")}
    frame = pd.DataFrame(
        {"No": range(400), **time_columns, "PM2.5": generate_waves(400, 1)[:, 0], "wd": "N", "station": "Shunyi"}
    )
    frame.loc[[7, 390], "PM2.5"] = np.nan
    frame.to_csv(path, index=False, na_rep="NA")


def write_m4(benchmark, train, test):
    if benchmark.protocol == "competition":
        cells = generate_waves(120 + benchmark.horizons[0], 3).T * [[1], [10], [1000]]
        cells[1, 100:120] = np.nan
        for path, part in ((train, cells[:, :120]), (test, cells[:, 120:])):
            names = [f"V{number + 2}" for number in range(part.shape[1])]
            pd.DataFrame(part, pd.Index(["S1", "S2", "S3"], name="V1"), names).to_csv(path, quoting=1)


def write_fund(benchmark, path):
    key = "fund_code" if path.suffix else "product_pid"
    frames = [
        pd.DataFrame(generate_waves(days) * size, columns=["apply_amt", "redeem_amt"]).assign(
            **{key: code}, transaction_date=pd.date_range("2024-04-08", periods=days).strftime("%Y%m%d"), is_trade=1
        )
        for code, days, size in (("007", 150, 1), ("070", 120, 1000))
    ]
    if path.suffix:
        pd.concat(frames).sample(frac=1, random_state=0).to_csv(path, index=False)
    else:
        path.mkdir()
        for number, frame in enumerate(frames):
            frame.to_csv(path / f"product{number}.csv", index=False)


def generate_anomaly_arrays():
    train, test, labels = generate_waves(480, 4), generate_waves(240, 4, seed=1), np.arange(240) // 6 == 20
    train[:, 3] = test[:, 3] = 0.1
    test[labels, 1] += 8
    return train, test, labels


def write_arrays(benchmark, *paths):
    for path, array in zip(paths, generate_anomaly_arrays(), strict=True):
        np.save(path, array)


def write_machine(benchmark, *paths):
    for path, array in zip(paths, generate_anomaly_arrays(), strict=True):
        np.savetxt(path, array, "%g", ",")


def write_swat(benchmark, *paths):
    train, test, labels = generate_anomaly_arrays()
    pd.DataFrame(train).assign(**{"Normal/Attack": 0}).to_csv(paths[0], index=False)
    pd.DataFrame(test).assign(**{"Normal/Attack": labels.astype(int)}).to_csv(paths[1], index=False)


def write_psm(benchmark, *paths):
    for path, array in zip(paths, generate_anomaly_arrays(), strict=True):
        pd.DataFrame(array * 1).to_csv(path, index_label="timestamp_(min)")


def write_uea(benchmark, *paths):
    for seed, path in enumerate(paths):
        lines = ["# synthetic", "@problemName Made", "@univariate false", "@classLabel true 1.0 2.0", "@data"]
        for case in range(8):
            channels = (generate_waves(20 + case, seed=8 * seed + case).T - 10) * (-1) ** case
            lines.append(":".join([*(",".join(map(str, values)) for values in channels), f"{case % 2 + 1}.0"]))
        path.write_text("\n".join(lines) + "\n")


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    # The brackets must not be read as a glob pattern.
    directory = tmp_path_factory.mktemp("published") / "data [1]"
    for benchmark in DATASETS.values():
        paths = [directory / file for file in benchmark.files]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        if paths:
            globals()[f"write_{benchmark.layout}"](benchmark, *paths)
    return directory
