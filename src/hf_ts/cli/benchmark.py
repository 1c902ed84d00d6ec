"""`hf-ts benchmark`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from hf_ts.benchmarks.planning import DEFAULT_RECORDS, list_benchmarks, plan_experiment
from hf_ts.benchmarks.records import build_result_table, describe_record, get_model_label
from hf_ts.benchmarks.report import write_report
from hf_ts.benchmarks.runner import run_benchmarks
from hf_ts.cli import options
from hf_ts.cli.messages import print_message
from hf_ts.cli.options import Output, check_destinations, make_option, parse_setting
from hf_ts.data.io.output import write_table

Name = Annotated[
    str,
    typer.Argument(
        help="A dataset or a recipe; `list` names them all, and `report` renders the records.", metavar="NAME"
    ),
]


@dataclass
class BenchmarkOptions(options.RunOptions):
    """The options of each run. They override a recipe's values."""

    method: Annotated[str | None, make_option("Model", "adaptive-scale (default), scaler or winots.")] = None
    llm: Annotated[str | None, make_option("Model", "SCALER's LLM: a Hub id or a directory. Default: GPT-2.")] = None
    horizon: Annotated[list[int] | None, make_option("Benchmark", "Repeatable. Default: those of the papers.")] = None
    stride: Annotated[int | None, make_option("Benchmark", "Score one test window in this many. Default: all.")] = None
    dataset: Annotated[list[str] | None, make_option("Benchmark", "A recipe's dataset to run. Repeatable.")] = None
    variant: Annotated[list[str] | None, make_option("Benchmark", "A recipe's variant to run. Repeatable.")] = None
    seed: Annotated[list[int] | None, make_option("Run", "Repeatable. Default: 0.")] = None  # type: ignore[assignment]
    resume: Annotated[bool, make_option("Run", "Reuse the runs in --records. Recipes always do.", "--resume")] = False

    def get_plan_options(self) -> dict[str, Any]:
        """Return the keywords of `plan_experiment`."""
        settings = self._select_given("llm", "init", "revision", "trust_remote_code")
        return self._select_given("method", "preset", "stride", "max_steps", "time_limit", "resume") | {
            "horizons": self.horizon or [],
            "seeds": self.seed or [],
            "datasets": self.dataset or [],
            "variants": self.variant or [],
            "settings": settings | dict(map(parse_setting, self.settings or [])),
        }

    def _select_given(self, *names: str) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value is not None and value is not False}


def benchmark(
    name: Name,
    run_options: BenchmarkOptions,
    data_dir: Annotated[Path | None, make_option("Benchmark", "Read the data here; download nothing.")] = None,
    stages: Annotated[bool, make_option("Results", "Add a row for each stage of SCALER.", "--stages")] = False,
    records: Annotated[
        Path | None, make_option("Results", "Append each run to this file. For recipes: results/records.jsonl.")
    ] = None,
    root: Annotated[Path, make_option("Results", "Where `report` writes docs/ and model_cards/. Default: .")] = Path(),
    output: Output = None,
) -> None:
    """Score a method beside its baselines under a paper's protocol, on a named dataset or a whole recipe."""
    check_destinations([records], [output])
    if name.lower() == "list":
        write_table(list_benchmarks(), output)
        return
    if name.lower() == "report":
        page, *cards = write_report(records or DEFAULT_RECORDS, root)
        print_message(f"Wrote {page} and {len(cards)} cards in {cards[0].parent}.")
        return
    experiment = plan_experiment(name, data_dir=data_dir, records=records, **run_options.get_plan_options())
    variants, runs = zip(*experiment.runs, strict=True)
    if experiment.skipped_datasets:
        print_message(f"Not run, because --data-dir lacks their files: {', '.join(experiment.skipped_datasets)}.")
    if experiment.resume:
        print_message(f"{name}: {len(runs)} runs, recorded in {experiment.records}. Repeat the command to resume.")
    results = []
    outcomes = run_benchmarks(runs, data_dir, experiment.records, experiment.resume, run_options.device)
    for variant, (record, is_reused) in zip(variants, outcomes, strict=True):
        results.append((variant, record))
        label = get_model_label(variant, [record])
        print_message(f"[{len(results)}/{len(runs)}] {label} on {describe_record(record, is_reused)}")
    write_table(build_result_table(results, stages or experiment.stages), output)
