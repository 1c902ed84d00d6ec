"""Resolve a name and options into the runs of an experiment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from hf_ts.benchmarks.catalog import BENCHMARKS, GROUPS, find_benchmarks
from hf_ts.benchmarks.recipes import find_recipe, load_recipes
from hf_ts.benchmarks.run import Run, plan_runs
from hf_ts.benchmarks.sources import is_dataset_available
from hf_ts.errors import InputError, format_option

DEFAULT_RECORDS = Path("results/records.jsonl")


@dataclass(frozen=True)
class Experiment:
    """The runs of a dataset or a recipe.

    Attributes:
        runs: Pairs of a variant's name and a run. Outside a recipe, the name is the method's.
        records: The file to append each run to, if any.
        resume: Whether to reuse the runs in `records`.
        stages: Whether the recipe shows each stage of a model.
        skipped_datasets: The recipe's datasets whose files are unavailable.
    """

    runs: list[tuple[str, Run]]
    records: Path | None
    resume: bool
    stages: bool = False
    skipped_datasets: list[str] = field(default_factory=list)


def plan_experiment(
    name: str,
    *,
    data_dir: Path | None = None,
    records: Path | None = None,
    resume: bool = False,
    horizons: Sequence[int] = (),
    seeds: Sequence[int] = (),
    datasets: Sequence[str] = (),
    variants: Sequence[str] = (),
    settings: dict[str, Any] | None = None,
    **run_options: Any,
) -> Experiment:
    """Plan the runs of a dataset, a group or a recipe. An argument overrides the recipe's value.

    Args:
        name: A name from `list_benchmarks`, or the path of a `.toml` recipe.
        data_dir: The directory of the published files. If None, they are downloaded.
        records, resume: As in `Experiment`. A recipe always resumes, by default from `DEFAULT_RECORDS`.
        horizons, seeds: By default those of the recipe, or else the papers' horizons and seed 0.
        datasets, variants: A subset of the recipe.
        settings, run_options: Fields of each `Run`.
    """
    recipe = find_recipe(name)
    if recipe is None:
        if datasets or variants:
            option = format_option("dataset" if datasets else "variant")
            raise InputError(f"{option} selects part of a recipe, but {name} is not a recipe.")
        if resume and not records:
            raise InputError(f"{format_option('resume', True)} requires the file of {format_option('records')}.")
        runs = [
            (run.method, run)
            for benchmark in find_benchmarks(name, data_dir)
            for run in plan_runs(benchmark, horizons, seeds or [0], settings=settings or {}, **run_options)
        ]
        return Experiment(runs, records, resume)

    benchmarks = [benchmark for dataset in datasets for benchmark in find_benchmarks(dataset, data_dir)]
    skipped_datasets = []
    if not datasets:
        is_available = {dataset: is_dataset_available(BENCHMARKS[dataset], data_dir) for dataset in recipe.datasets}
        # If none is available, none is skipped, and the first run raises the error that names its files.
        if any(is_available.values()):
            skipped_datasets = [dataset for dataset in recipe.datasets if not is_available[dataset]]
        benchmarks = [BENCHMARKS[dataset] for dataset in recipe.datasets if dataset not in skipped_datasets]
    runs = recipe.plan_variant_runs(benchmarks, list(horizons), list(seeds), list(variants), settings, **run_options)
    return Experiment(runs, records or DEFAULT_RECORDS, True, recipe.stages, skipped_datasets)


def list_benchmarks() -> pd.DataFrame:
    """Return every dataset, group and recipe: its `name`, its `kind` and what it `holds`."""
    rows = [
        *((name, entry.protocol, " ".join(entry.files) or entry.origin) for name, entry in BENCHMARKS.items()),
        *((name, "group", " ".join(entry.name for entry in entries)) for name, entries in GROUPS.items()),
        *((name, "recipe", recipe.title) for name, recipe in load_recipes().items()),
    ]
    return pd.DataFrame(rows, columns=["name", "kind", "holds"])
