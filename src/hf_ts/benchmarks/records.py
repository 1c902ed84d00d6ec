"""Records of runs, stored as JSON lines: the run, its scores, the hardware and the duration."""

import json
import math
import os
import platform
import re
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import pandas as pd
import torch

from hf_ts.benchmarks.run import Run, Scores
from hf_ts.errors import InputError

SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class Record:
    """One completed run.

    Attributes:
        windows, scores, stages: As in `Outcome`.
        seconds: Wall time of training and scoring, baselines included; None if the run was interrupted and resumed.
        cpu_seconds: The same in processor time, summed over threads, which depends less on other load.
        data: A digest of the values and labels, which prevents reuse of a run on other data.
        config: The trained model's config, with the defaults filled in, and the `run` section of its report.
        components: The components that have weight in the model's output; empty if they were not recorded.
    """

    run: Run
    windows: int
    scores: Scores
    stages: Scores
    seconds: float | None
    cpu_seconds: float | None
    data: str
    date: str
    versions: dict[str, str]
    hardware: str
    config: dict[str, Any]
    components: list[str] = field(default_factory=list)


def make_portable(value: Any) -> Any:
    """Return `value` as plain JSON, with a local path reduced to its last component and a non-finite number as None."""
    if isinstance(value, dict):
        return {key: make_portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [make_portable(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | Path):
        text = str(value)
        is_local = (
            PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute() or re.match(r"~|\.\./", text)
        )
        return f"local:{PureWindowsPath(text).name}" if is_local else text
    return value


def round_scores(scores: Scores) -> Scores:
    """Round every score to `SIGNIFICANT_DIGITS`."""
    return {
        model: {name: float(f"{value:.{SIGNIFICANT_DIGITS}g}") for name, value in by_name.items()}
        for model, by_name in scores.items()
    }


def describe_hardware(device: torch.device) -> str:
    """Return the GPU's name, or the processor's name and the thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    model_name = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    processor = model_name[1] if model_name else platform.processor() or platform.machine()
    threads = torch.get_num_threads()
    return f"{processor}, {f'{threads} thread' + 's' * (threads > 1) if device.type == 'cpu' else device.type}"


def check_writable(path: Path) -> None:
    """Raise `InputError` if records cannot be appended to `path`."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not directory.is_dir() or not os.access(path if path.exists() else directory, os.W_OK):
        raise InputError(f"Cannot write records to {path}. Name a file in a writable directory.")


def append_record(path: Path, record: Record) -> None:
    """Append `record` to the file `path` as one line."""
    line = json.dumps(make_portable(asdict(record)), separators=(",", ":"))
    path.parent.mkdir(parents=True, exist_ok=True)
    # One unbuffered append, so that concurrent or killed processes leave no partial line.
    with path.open("ab+", buffering=0) as file:
        file.seek(max(file.tell() - 1, 0))
        separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(separator + line.encode() + b"\n")


def read_records(path: Path) -> list[Record]:
    """Return the last record of each run in the file `path`, or none if it does not exist."""
    latest = {}
    for line_number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else [], 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            latest[json.dumps(fields["run"], sort_keys=True)] = Record(**fields | {"run": Run(**fields["run"])})
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Line {line_number} of {path} is not the record of a run ({error}). Delete it, or name another file."
            ) from None
    return list(latest.values())


def get_model_label(variant: str, records: list[Record]) -> str:
    """Return `variant`, unless it names a method that has no weight in any of `records`; then their components."""
    components = dict.fromkeys(name for record in records for name in record.components)
    if components and variant == records[0].run.method and variant not in components:
        return "+".join(components)
    return variant


def format_components(records: list[Record]) -> str:
    """List the components of `records`, with a run count for each that has weight in only some of them."""
    counts = Counter(name for record in records for name in record.components)
    total = len(records)
    return " + ".join(name if count == total else f"{name} ({count} of {total} runs)" for name, count in counts.items())


def build_result_table(results: list[tuple[str, Record]], stages: bool = False) -> pd.DataFrame:
    """Return one row per dataset, model and horizon.

    Args:
        results: Pairs of a variant's name and one of its records. The baselines are those of the first variant.
        stages: Add a row for each stage of a model.

    Returns:
        `dataset`, `model`, `horizon`, `windows`, the mean of each score over seeds, then `components`. Several seeds
        add `seeds` and `<score>_std`, and a strided run adds `stride`.
    """
    grouped = defaultdict(list)
    for variant, record in results:
        grouped[record.run.dataset, record.run.horizon, variant].append(record)
    rows = []
    first_variants: dict[tuple[str, int | None], str] = {}
    for (dataset, horizon, variant), records in grouped.items():
        label, components = get_model_label(variant, records), format_components(records)
        has_baselines = first_variants.setdefault((dataset, horizon), variant) == variant
        for record in records:
            run = record.run
            keys = {"dataset": dataset, "horizon": horizon, "windows": record.windows, "stride": run.stride}
            rows.append(keys | {"model": label, "components": components} | record.scores[run.method])
            other_scores = {f"{label} {stage}": scores for stage, scores in record.stages.items() if stages}
            if has_baselines:
                other_scores |= get_baseline_scores(record, label)
            rows += [keys | {"model": model, "components": ""} | scores for model, scores in other_scores.items()]
    key_columns = ["dataset", "model", "horizon", "windows", "stride", "components"]
    frame = pd.DataFrame(rows).astype({"horizon": "Int64"})
    score_types = {name: float for name in frame if name not in key_columns}
    groups = frame.astype(score_types).groupby(key_columns, sort=False, dropna=False)
    table = groups.mean().round(SIGNIFICANT_DIGITS)
    if groups.size().max() > 1:
        table = table.assign(seeds=groups.size()).join(groups.std().round(SIGNIFICANT_DIGITS).add_suffix("_std"))
    table = table.reset_index()
    if (stride := table.pop("stride")).max() > 1:
        table["stride"] = stride
    table["components"] = table.pop("components")
    return table


def get_baseline_scores(record: Record, model_label: str) -> Scores:
    """Return the baselines' scores, without that of a baseline that is the model itself."""
    return {model: scores for model, scores in record.scores.items() if model not in (record.run.method, model_label)}


def describe_record(record: Record, is_reused: bool) -> str:
    """Return a line of progress: the run, its scores and its duration."""
    run = record.run
    horizon = f", horizon {run.horizon}" if run.horizon else ""
    stride = f" (strided: 1 window in {run.stride})" if run.stride > 1 else ""
    scores = ", ".join(f"{name} {value:.4g}" for name, value in record.scores[run.method].items() if value is not None)
    duration = "from the records" if is_reused else "resumed" if record.seconds is None else f"{record.seconds:g} s"
    return f"{run.dataset}{horizon}, seed {run.seed}{stride}: {scores} ({duration})"
