"""Utilities of the timing scripts. They need only the standard library, so the peers' environment can import them.

A script defines workers, which import what they time and return a dictionary, and one function that calls
`measure_worker` on them and prints the result with `print_table`. It ends with `run_script(that_function)`.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PEER_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
THREADS = int(os.environ.get("BENCH_THREADS") or os.cpu_count() or 1)
SMOKE = bool(os.environ.get("BENCH_SMOKE"))

Measurements = dict[str, Any]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
_MAXRSS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


def measure_command(*command: str | Path) -> Measurements:
    """Run on the CPU with `THREADS` threads in a temporary directory; return `process_seconds` and `peak_mb`."""
    environment = (
        os.environ | dict.fromkeys(_THREAD_VARIABLES, str(THREADS)) | _NO_TELEMETRY | {"CUDA_VISIBLE_DEVICES": ""}
    )
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, env=environment, cwd=directory, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()[-4000:]}\nFailed: {' '.join(map(str, command))}")
    return {"process_seconds": seconds, "peak_mb": usage.ru_maxrss / _MAXRSS_PER_MB}


def measure_worker(worker: Callable[..., Measurements], *, peer: bool = False, **arguments: Any) -> Measurements:
    """Run `worker(**arguments)` in a new process, in the peers' environment if `peer`. Paths become strings."""
    if peer and not PEER_PYTHON.exists():
        raise SystemExit(f"The peers' environment is missing. `make bench` builds it in {PEER_PYTHON.parents[1]}.")
    python, script = PEER_PYTHON if peer else sys.executable, Path(sys.argv[0]).resolve()
    with tempfile.NamedTemporaryFile("r") as result:
        process = measure_command(python, script, worker.__name__, json.dumps(arguments, default=str), result.name)
        return process | json.load(result)


def run_script(run_comparison: Callable[[], None]) -> None:
    """Run the worker that the command line names, or else `run_comparison`."""
    if len(sys.argv) == 1:
        return run_comparison()
    name, arguments, result = sys.argv[1:]
    measurements = getattr(sys.modules["__main__"], name)(**json.loads(arguments))
    Path(result).write_text(json.dumps(measurements, default=float))


def measure_median_seconds(function: Callable[[], object], repeats: int = 5, warmups: int = 1) -> float:
    """Return the median wall time of `repeats` calls of `function`, after `warmups` calls that are excluded."""
    times = []
    for _ in range(warmups + repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times[warmups:])


def print_table(title: str, rows: Sequence[Measurements]) -> None:
    """Print a Markdown table whose columns are the rows' keys."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([_format_cell(row.get(key, "")) for key in columns] for row in rows)]
    print(f"\n## {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def describe_hardware() -> str:
    """Return the processor, thread count, operating system and Python version."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    return f"{name}, {THREADS} of {os.cpu_count()} threads, {platform.system()}, Python {platform.python_version()}"


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return str(value)
