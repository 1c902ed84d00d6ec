"""Execute benchmark runs and record each one."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from transformers import PreTrainedConfig

from hf_ts.benchmarks import forecasting
from hf_ts.benchmarks.anomalies import evaluate_anomaly
from hf_ts.benchmarks.catalog import DATASETS
from hf_ts.benchmarks.classification import evaluate_classification
from hf_ts.benchmarks.loading import get_column, load_benchmark, to_series
from hf_ts.benchmarks.records import (
    Record,
    append_record,
    check_writable,
    describe_hardware,
    read_records,
    round_scores,
)
from hf_ts.benchmarks.run import Outcome, Run
from hf_ts.errors import InputError
from hf_ts.models.model_card import get_versions

PROTOCOLS: dict[str, Callable[[Run, DatasetDict, DatasetDict, dict[str, Any]], Outcome]] = {
    "long-horizon": forecasting.evaluate_long_horizon,
    "rolling": forecasting.evaluate_rolling,
    "competition": forecasting.evaluate_competition,
    "anomaly": evaluate_anomaly,
    "classification": evaluate_classification,
}
# Config fields that repeat other parts of a record, or that follow from the LLM's name.
_UNRECORDED_FIELDS = {
    "training_summary",
    "trained_on",
    "transformers_version",
    "llm_config",
    "auto_map",
    "non_negative",
    "use_cache",
}


def run_benchmarks(
    runs: Iterable[Run],
    data_dir: Path | None = None,
    records: Path | None = None,
    resume: bool = False,
    device: str | None = None,
) -> Iterator[tuple[Record, bool]]:
    """Execute each run, and yield its record and whether that was reused.

    Args:
        data_dir: The directory of the published files. If None, they are downloaded.
        records: The file to which each record is appended as soon as its run ends.
        resume: Reuse a record of the same run, data and release, and continue an interrupted run from its state.
        device: As in the task classes.
    """
    if records:
        check_writable(records)
    existing_records = read_records(records) if records else []

    @lru_cache(maxsize=2)
    def load_dataset(name: str) -> tuple[DatasetDict, str]:
        data = load_benchmark(DATASETS[name], data_dir)
        return data, _compute_digest(data)

    for run in runs:
        names = (run.training_benchmark.name, run.dataset.rpartition("-to-")[2])
        (source, source_digest), (target, target_digest) = map(load_dataset, names)
        digest = target_digest if source is target else f"{source_digest}:{target_digest}"
        run_key = (run, digest, get_versions()["hf_ts"])
        # A local checkpoint or LLM may have changed since the run was recorded.
        reads_local_model = any(Path(str(run.settings[key])).exists() for key in ("init", "llm") if key in run.settings)
        matches = [
            record for record in existing_records if (record.run, record.data, record.versions.get("hf_ts")) == run_key
        ]
        if resume and matches and not reads_local_model:
            yield matches[0], True
            continue
        options = run.get_task_options() | {"device": device}
        if records and resume:
            checkpoint_dir = Path(f"{records}.{hashlib.sha256(repr(run_key).encode()).hexdigest()[:8]}.partial")
            options |= {"checkpoint_dir": checkpoint_dir, "resume": checkpoint_dir.exists()}
        record = _execute_run(run, source, target, digest, options)
        if records:
            append_record(records, record)
        yield record, False


def _execute_run(run: Run, source: DatasetDict, target: DatasetDict, digest: str, options: dict[str, Any]) -> Record:
    start, cpu_start = time.perf_counter(), time.process_time()
    outcome = PROTOCOLS[run.benchmark.protocol](run, source, target, options)
    seconds, cpu_seconds = round(time.perf_counter() - start, 1), round(time.process_time() - cpu_start, 1)
    outcome.task.clear_run_state()
    if not all(map(math.isfinite, outcome.scores[run.method].values())):
        raise InputError(
            f"{run.method} has no finite scores on {run.dataset}. Check that the test split has values and labels "
            "to score, and try a lower `learning_rate`."
        )
    config = outcome.task.model.config
    return Record(
        run=run,
        windows=outcome.windows,
        scores=round_scores(outcome.scores),
        stages=round_scores(outcome.stages),
        seconds=None if options.get("resume") else seconds,
        cpu_seconds=None if options.get("resume") else cpu_seconds,
        data=digest,
        date=datetime.now(UTC).date().isoformat(),
        versions=get_versions(),
        hardware=describe_hardware(outcome.task.device),
        config=_select_recorded_fields(config.to_dict()) | {"run": outcome.task.report.get("run")},
        components=outcome.task.report["components"],
    )


def _select_recorded_fields(config: dict[str, Any]) -> dict[str, Any]:
    inherited = PreTrainedConfig().to_dict().keys() - {"model_type"}
    return {
        key: _select_recorded_fields(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value is not None and key not in inherited | _UNRECORDED_FIELDS
    }


def _compute_digest(data: DatasetDict) -> str:
    digest = hashlib.sha256()
    for split in data.values():
        series = to_series(split)
        digest.update(series.values.data)
        digest.update(series.offsets.data)
        if "label" in split.column_names:
            digest.update(repr(get_column(split, "label").tolist()).encode())
    return digest.hexdigest()[:12]
