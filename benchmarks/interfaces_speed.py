"""Every command and Python class on a small and a large input, then how time and memory grow with the data.

The inputs are generated, so nothing was tuned to them. They are written by workers, as a child's peak memory starts
from its parent's.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from timing import (
    SMOKE,
    THREADS,
    Measurements,
    measure_command,
    measure_median_seconds,
    measure_worker,
    print_table,
    run_script,
)

HF_TS = Path(sys.executable).with_name("hf-ts")
HORIZON = 12
STEPS = 2 if SMOKE else None
TRAINING = ("--max-steps", str(STEPS)) if SMOKE else ()
# As (series, steps, channels).
SIZES = {"small": (4, 120, 1)} if SMOKE else {"small": (10, 200, 1), "large": (2000, 500, 1)}
SENSORS = {"small": (1, 600, 2)} if SMOKE else {"small": (1, 5000, 3), "large": (1, 100_000, 20)}
CASES = {"small": (12, 32, 1)} if SMOKE else {"small": (60, 100, 1), "large": (1000, 300, 3)}


def write_series(
    path: str, series: int, steps: int, channels: int, labeled: bool, seed: int, freq: str
) -> Measurements:
    """Noisy waves of many sizes. The label identifies the series' period."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(seed)
    label_indices = np.arange(series) % 3
    period = (24 + 2 * label_indices * labeled)[:, None, None]
    # Drawn before the noise, so that a longer table is normal to a detector that was trained on a shorter one.
    phases, sizes = rng.random((series, 1, channels)), 10 ** rng.uniform(0, 3, (series, 1, channels))
    values = np.sin(2 * np.pi * (np.arange(steps)[:, None] / period + phases))
    values = (5 + values + rng.normal(0, 0.7, values.shape)) * sizes
    frame = pd.DataFrame(values.reshape(-1, channels)).add_prefix("value_")
    times = pd.date_range("2020-01-01", periods=steps, freq=freq)
    frame.insert(0, "time", np.tile(times, series))
    if series > 1:
        frame.insert(0, "item_id", pd.Index(np.arange(series)).astype(str).repeat(steps))
    if labeled:
        frame["label"] = np.array(["short", "medium", "long"])[label_indices].repeat(steps)
    frame.to_parquet(path)
    return {}


def get_table_path(directory: Path, shape: tuple[int, int, int], labeled: bool = False, seed: int = 0) -> Path:
    path = directory / f"{'x'.join(map(str, shape))}-{labeled}-{seed}.parquet"
    if not path.exists():
        freq = (
            "min" if shape[2] in {sensors[2] for sensors in SENSORS.values()} else "h"
        )  # A detector accepts one frequency.
        sizes = dict(zip(("series", "steps", "channels"), shape, strict=True))
        measure_worker(write_series, path=path, labeled=labeled, seed=seed, freq=freq, **sizes)
    return path


def format_shape(shape: tuple[int, int, int]) -> str:
    return " x ".join(f"{size:,}" for size in shape)


def time_command(*arguments: str | Path) -> Measurements:
    output = () if arguments[0] == "pretrain" else ("--output", "result.parquet")
    measurements = measure_command(HF_TS, *arguments, *output)
    return {"seconds": measurements["process_seconds"], "peak MB": measurements["peak_mb"]}


def time_commands(directory: Path) -> None:
    rows = []
    for size, shape in SIZES.items():
        data, sensors, horizon = (
            get_table_path(directory, shape),
            get_table_path(directory, SENSORS[size]),
            ("--horizon", str(HORIZON)),
        )
        cases, new_cases = (get_table_path(directory, CASES[size], labeled=True, seed=seed) for seed in (0, 1))
        forecaster, encoder, detector = (directory / f"{name}-{size}" for name in ("forecaster", "encoder", "detector"))
        runs = {
            "forecast": (shape, data, *horizon, "--save", forecaster, *TRAINING),
            "forecast --model": (shape, data, "--model", forecaster),
            "backtest": (shape, data, *horizon, *TRAINING),
            "pretrain": (shape, data, "--save", encoder, *TRAINING),
            "embed": (shape, data, "--model", encoder),
            "detect": (SENSORS[size], sensors, "--save", detector, *TRAINING),
            "classify": (CASES[size], new_cases, "--train", cases, "--label-column", "label", *TRAINING),
        }
        for name, (input_shape, *arguments) in runs.items():
            rows.append(
                {"command": name, "input": format_shape(input_shape)} | time_command(name.split()[0], *arguments)
            )
        dataset = "m3-other" if size == "small" else "m3-monthly"
        rows.append({"command": "benchmark", "input": dataset} | time_command("benchmark", dataset, *TRAINING))
    print_table("Commands, start to exit (input: series x steps x channels)", rows)


def time_task(name: str, path: str, options: dict, reading: dict) -> Measurements:
    import pandas as pd

    import hf_ts

    frame, task = pd.read_parquet(path), getattr(hf_ts, name)(max_steps=STEPS, **options)
    start_time = time.perf_counter()
    task.fit(frame, **reading)
    return {
        "fit": time.perf_counter() - start_time,
        "predict": measure_median_seconds(lambda: task.predict_df(frame), 3, 0),
    }


def time_classes(directory: Path) -> None:
    rows = []
    for size in SIZES:
        for name, shape, options, reading in (
            ("Forecaster", SIZES[size], {"prediction_length": HORIZON}, {}),
            ("Embedder", SIZES[size], {}, {}),
            ("AnomalyDetector", SENSORS[size], {}, {}),
            ("Classifier", CASES[size], {}, {"label_column": "label"}),
        ):
            path = get_table_path(directory, shape, labeled=name == "Classifier")
            result = measure_worker(time_task, name=name, path=path, options=options, reading=reading)
            times = {"fit (s)": result["fit"], "predict_df (s)": result["predict"], "peak MB": result["peak_mb"]}
            rows.append({"class": name, "input": format_shape(shape)} | times)
    print_table("Python classes", rows)


def time_scaling(directory: Path) -> None:
    """Ten times the data should take at most ten times the time and memory."""
    size_divisor, rows = 100 if SMOKE else 1, []
    sensors = SENSORS["small"][2]
    for name, shapes, arguments in (
        (
            "forecast --model",
            [(count // size_divisor, 200, 1) for count in (10_000, 100_000)],
            ("--model", directory / "forecaster-small"),
        ),
        (
            "detect --model",
            [(1, count // size_divisor, sensors) for count in (500_000, 5_000_000)],
            ("--model", directory / "detector-small"),
        ),
        (
            "forecast",
            [(1, 17_000 // size_divisor, count // size_divisor) for count in (100, 1000)],
            ("--horizon", str(HORIZON if SMOKE else 96), *TRAINING),
        ),
    ):
        results = [time_command(name.split()[0], get_table_path(directory, shape), *arguments) for shape in shapes]
        for shape, result in zip(shapes, results, strict=True):
            ratios = {f"{key}, ratio": value / results[0][key] for key, value in result.items()}
            rows.append({"command": name, "input": format_shape(shape)} | result | ratios)
    print_table("Growth with ten times the data", rows)


def time_single_series(model: str, path: str) -> Measurements:
    import pandas as pd
    from transformers import pipeline

    from hf_ts import Forecaster

    frame, forecaster = pd.read_parquet(path), Forecaster.from_pretrained(model)
    pipe = pipeline("time-series-forecasting", model=model)
    return {
        "predict_df": measure_median_seconds(lambda: forecaster.predict_df(frame), 50, 3),
        "pipeline": measure_median_seconds(lambda: pipe(frame), 50, 3),
    }


def time_latency(directory: Path) -> None:
    model, path, repeats = directory / "forecaster-small", get_table_path(directory, (1, 200, 1)), 1 if SMOKE else 5
    calls = measure_worker(time_single_series, model=model, path=path)
    rows = [{"work": f"{name}, model loaded", "ms": 1000 * calls[name]} for name in ("predict_df", "pipeline")]
    command_seconds = measure_median_seconds(lambda: time_command("forecast", path, "--model", model), repeats, 0)
    rows.append({"work": "hf-ts forecast --model", "ms": 1000 * command_seconds})
    # `import transformers` is lazy: no model can run without the second form's imports.
    for imports in ("import torch, transformers", "import torch; from transformers import PreTrainedModel"):
        seconds = measure_median_seconds(lambda code=imports: measure_command(sys.executable, "-c", code), repeats, 0)
        rows.append(
            {"work": f"`{imports}`", "ms": 1000 * seconds, "the command takes more by (s)": command_seconds - seconds}
        )
    print_table("One series of 200 points", rows)


def time_minirocket(dataset: str) -> Measurements:
    import aeon.datasets
    from aeon.classification.convolution_based import MiniRocketClassifier

    directory = Path(aeon.datasets.__file__).parent / "data" / dataset
    files = [directory / f"{dataset}_{split}.ts" for split in ("TRAIN", "TEST")]
    (train, labels), (test, test_labels) = (aeon.datasets.load_from_ts_file(str(file)) for file in files)

    def fit_and_score() -> Measurements:
        start_time = time.perf_counter()
        predicted = MiniRocketClassifier(random_state=0, n_jobs=THREADS).fit(train, labels).predict(test)
        return {"seconds": time.perf_counter() - start_time, "accuracy": (predicted == test_labels).mean()}

    fit_and_score()  # Compiles, and is not timed.
    return fit_and_score() | {"files": list(map(str, files)), "test_labels": test_labels.tolist()}


def time_classifier(files: list[str], test_labels: list[str]) -> Measurements:
    import hf_ts

    hf_ts.Classifier(max_steps=1).fit(files[0])  # Imports the training stack, and is not timed.
    start_time = time.perf_counter()
    predicted = hf_ts.Classifier(max_steps=STEPS).fit(files[0]).predict_df(files[1])["label"]
    seconds = time.perf_counter() - start_time
    return {"seconds": seconds, "accuracy": (predicted.astype(str).str.lower() == test_labels).mean()}


def compare_with_minirocket() -> None:
    rows = []
    for dataset in ["UnitTest"] if SMOKE else ["ArrowHead", "BasicMotions", "ItalyPowerDemand"]:
        peer = measure_worker(time_minirocket, peer=True, dataset=dataset)
        own_result = measure_worker(time_classifier, files=peer["files"], test_labels=peer["test_labels"])
        for name, result in {"hf_ts": own_result, "MiniRocket": peer}.items():
            rows.append(
                {"dataset": dataset, "model": name, "accuracy": result["accuracy"]}
                | {"fit + predict (s)": result["seconds"], "times ours": result["seconds"] / own_result["seconds"]}
                | {"peak MB": result["peak_mb"]}
            )
    print_table("Classification of the sets that come with aeon (imports and compilation are not timed)", rows)


def run_comparison() -> None:
    with TemporaryDirectory() as directory:
        for section in (time_commands, time_classes, time_scaling, time_latency):
            section(Path(directory))
    compare_with_minirocket()


if __name__ == "__main__":
    run_script(run_comparison)
