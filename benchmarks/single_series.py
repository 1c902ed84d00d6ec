"""Forecast a random sample of M3 and M4 series, each alone, and compare with seasonal naive.

python benchmarks/single_series.py [--data-dir DIR] [--count 20] [DATASET ...]
"""

import argparse
import time

import numpy as np
from timing import describe_hardware, print_table

import hf_ts
from hf_ts import metrics
from hf_ts.benchmarks.catalog import DATASETS
from hf_ts.benchmarks.loading import load_benchmark, to_series


def score_single_series(name: str, data_dir: str | None, count: int) -> dict:
    benchmark, splits = DATASETS[name], load_benchmark(name, data_dir)
    history, horizon = to_series(splits["train"]), benchmark.horizons[0]
    futures = to_series(splits["test"]).values.reshape(len(history), horizon)
    ratios, coverages, seconds = [], [], []
    for index in np.random.default_rng(0).choice(len(history), count, replace=False):
        series, actual, start_time = history.select(np.array([index])), futures[index], time.perf_counter()
        forecaster = hf_ts.Forecaster(horizon).fit_series(series, benchmark.model_season_lengths)
        low, point, high = forecaster.predict_windows(series, np.array([0]), series.lengths).quantiles[0, :, 0].T
        seconds.append(time.perf_counter() - start_time)
        naive = metrics.seasonal_naive(series.values[:, 0], horizon, next(iter(benchmark.season_lengths), 1))
        ratios.append(metrics.mae(actual, point) / metrics.mae(actual, naive))
        coverages.append(metrics.coverage(actual, low, high))
    relative = float(np.exp(np.log(ratios).mean()))
    return {"dataset": name, "relative MAE": relative, "coverage": np.mean(coverages), "slowest (s)": max(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default_datasets = ["m3-yearly", "m3-quarterly", "m3-monthly", "m3-other", "m4-hourly", "m4-weekly"]
    parser.add_argument("datasets", nargs="*", default=default_datasets)
    parser.add_argument("--data-dir")
    parser.add_argument("--count", type=int, default=20)
    options = parser.parse_args()
    rows = [score_single_series(name, options.data_dir, options.count) for name in options.datasets]
    overall = {
        "dataset": "all",
        "relative MAE": float(np.exp(np.mean([np.log(row["relative MAE"]) for row in rows]))),
        "coverage": np.mean([row["coverage"] for row in rows]),
    }
    print(describe_hardware())
    print_table(f"{options.count} series of each, alone: geometric mean of MAE over seasonal naive's", [*rows, overall])


if __name__ == "__main__":
    main()
