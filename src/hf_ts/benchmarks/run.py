"""The specification of a benchmark run, and its outcome."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_ts.benchmarks.catalog import BENCHMARKS, Benchmark
from hf_ts.errors import InputError, format_option
from hf_ts.validation import check_range

FORECASTING_PROTOCOLS = ("long-horizon", "competition", "rolling")
# For each model, its scores by metric name.
Scores = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Run:
    """One model trained and scored once. Equal runs on equal data give equal scores, unless `time_limit` is set.

    Attributes:
        dataset: A name in the catalog.
        stride: Score every `stride`-th test window.
        settings: Config and training fields, as `--set` takes them.
    """

    dataset: str
    method: str
    horizon: int | None = None
    preset: str = "default"
    seed: int = 0
    stride: int = 1
    max_steps: int | None = None
    time_limit: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        protocol, horizons = self.benchmark.protocol, self.benchmark.horizons
        if reserved := sorted(self.settings.keys() & {*vars(self), "prediction_length", "checkpoint_dir"}):
            raise InputError(f"`{reserved[0]}` cannot be a setting of a benchmark. Use its own option.")
        if "token" in self.settings:
            raise InputError("`token` cannot be a setting, because settings are recorded. Set HF_TOKEN instead.")
        check_range("stride", self.stride, 1)
        if self.stride > 1 and protocol not in ("long-horizon", "rolling"):
            raise InputError(f"{self.dataset} has no rolling test windows. Omit {format_option('stride')}.")
        omit_horizon = f"Omit {format_option('horizon')}."
        if protocol in FORECASTING_PROTOCOLS:
            check_range("horizon", self.horizon, 1)
            if protocol == "competition" and self.horizon not in horizons:
                raise InputError(f"{self.dataset} holds out {horizons[0]} steps, not {self.horizon}. {omit_horizon}")
        elif self.horizon is not None:
            raise InputError(f"{self.dataset} is not a forecasting benchmark. {omit_horizon}")
        elif self.method != "winots":
            raise InputError(
                f"{self.method} only forecasts, and {self.dataset} requires winots. Omit {format_option('method')}."
            )

    @property
    def benchmark(self) -> Benchmark:
        return BENCHMARKS[self.dataset]

    @property
    def training_benchmark(self) -> Benchmark:
        return BENCHMARKS[self.benchmark.trained_on or self.dataset]

    def get_task_options(self) -> dict[str, Any]:
        """Return the keywords of `Forecaster`, `AnomalyDetector` or `Classifier`."""
        options = {"preset": self.preset, "seed": self.seed, "max_steps": self.max_steps, "time_limit": self.time_limit}
        method = {"method": self.method} if self.benchmark.protocol in FORECASTING_PROTOCOLS else {}
        return options | self.settings | method


@dataclass(frozen=True)
class Outcome:
    """The result of a protocol.

    Attributes:
        task: The fitted forecaster, detector or classifier.
        windows: The number of test windows, series, time steps or cases that were scored.
        scores: The fitted model's under `Run.method`, then each baseline's under its name.
        stages: The model's scores after each of its stages, if it has several.
    """

    task: Any
    windows: int
    scores: Scores
    stages: Scores = field(default_factory=dict)


def evaluate_with_closed_form_baseline(
    run: Run, options: dict[str, Any], fit_task: Callable[..., Any], score_task: Callable[[Any], dict[str, float]]
) -> tuple[Any, Scores]:
    """Fit and score a detector or classifier and, as a baseline, its closed-form components without the network.

    Args:
        options: The keywords of the task class.
        fit_task: Returns a fitted task for such keywords.
        score_task: Returns a fitted task's scores by metric name.

    Returns:
        The fitted task, and the scores. The baseline is named after its components.
    """
    task = fit_task(**options)
    scores, components = {run.method: score_task(task)}, task.report["components"]
    if run.method not in components:
        scores["+".join(components)] = scores[run.method]
    elif len(components) > 1:
        baseline = fit_task(**options | {"max_steps": 0, "time_limit": None, "checkpoint_dir": None, "resume": False})
        scores["+".join(baseline.report["components"])] = score_task(baseline)
    return task, scores


def plan_runs(
    benchmark: Benchmark, horizons: Sequence[int], seeds: Sequence[int], method: str | None = None, **options: Any
) -> list[Run]:
    """Return a run for each horizon and seed. `horizons` defaults to the papers', and `method` to the task's."""
    method = method or ("adaptive-scale" if benchmark.protocol in FORECASTING_PROTOCOLS else "winots")
    run_horizons: Sequence[int | None] = horizons or benchmark.horizons
    return [
        Run(benchmark.name, method, horizon, seed=seed, **options)
        for horizon in dict.fromkeys(run_horizons or [None])
        for seed in dict.fromkeys(seeds)
    ]
