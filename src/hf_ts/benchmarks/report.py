"""Render the results page and the cards of runs from their records."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import ModelCardData

from hf_ts.benchmarks.recipes import Recipe, load_recipes
from hf_ts.benchmarks.records import Record, format_components, get_baseline_scores, get_model_label, read_records
from hf_ts.benchmarks.run import Run
from hf_ts.benchmarks.tables import (
    format_code_span,
    format_score,
    render_markdown_table,
    render_recipe_tables,
    select_recipe_records,
)
from hf_ts.data.io.output import atomic_file
from hf_ts.errors import InputError, format_option

RESULTS_PAGE = Path("docs/results.md")
CARDS_DIRECTORY = Path("model_cards/runs")
GENERATED_MARKER = "<!-- Written by `hf-ts benchmark report` from the records of runs. Edits here are lost. -->"
LEGEND = """\
Every figure comes from a recorded run, except in the rows marked *paper's figure*. Those are copied from the papers,
whose models are far larger and were trained on GPUs. Rows in **bold** are this package's models, and `components` lists
what has weight in their output. A model whose network has no weight is named after its components, not after a paper.

The plain rows are baselines scored on the same windows. `linear-anchor` is the ridge forecaster of the first model in
its block; `rocket` is the classifier without its network.

`a ± b` is the mean and standard deviation over seeds. Every test window is scored unless a row says it is strided.
Times are processor time per run, for training and scoring with the baselines. Lower is better, except for accuracy and
the anomaly scores; `coverage` is the fraction of values inside the 0.1 to 0.9 interval, and should be near 0.8. The
protocols are described in [benchmarks.md](benchmarks.md)."""


def write_report(records_file: Path, root: Path) -> list[Path]:
    """Write the results page and a card per model and dataset below `root`, and delete generated cards without records.

    Returns:
        The path of the page, then those of the cards.
    """
    records = read_records(records_file)
    if not records:
        option = format_option("records")
        raise InputError(f"There are no records in {records_file}. Run a recipe first, or a benchmark with {option}.")
    grouped = defaultdict(list)
    for record in records:
        grouped[record.run.method, record.run.dataset].append(record)
    pages = {root / RESULTS_PAGE: render_results_page(records)} | {
        root / CARDS_DIRECTORY / f"{get_model_label(method, group)}-{dataset}.md": render_run_card(group)
        for (method, dataset), group in grouped.items()
    }
    if user_files := [path for path in pages if path.exists() and not _is_generated(path)]:
        option = format_option("root")
        raise InputError(f"{user_files[0]} was not written by this command. Move it, or choose another {option}.")
    for path in (root / CARDS_DIRECTORY).glob("*.md"):
        if path not in pages and _is_generated(path):
            path.unlink()
    for path, text in pages.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    return list(pages)


def render_results_page(records: list[Record]) -> str:
    """Return the Markdown of the results page."""
    sections = ["# Results", GENERATED_MARKER, LEGEND, _render_environment_table(records)]
    unrecorded_recipes, rendered_ids = [], set()
    for recipe in load_recipes().values():
        if results := select_recipe_records(recipe, records):
            sections += [*_render_heading(recipe), *render_recipe_tables(recipe, results)]
            rendered_ids |= {id(record) for _, record in results}
        else:
            unrecorded_recipes.append(
                [f"`{recipe.name}`", recipe.source, recipe.title, len(recipe.plan_variant_runs())]
            )
    if other_records := [record for record in records if id(record) not in rendered_ids]:
        sections += ["## Runs outside the recipes", _render_runs_table(other_records)]
    if unrecorded_recipes:
        sections += [
            "## Not run",
            "None of these has a record. Each file in `src/hf_ts/benchmarks/recipes/` contains its paper's figures.",
            render_markdown_table(["recipe", "source", "what it compares", "runs"], unrecorded_recipes),
        ]
    return "\n\n".join(sections) + "\n"


def render_run_card(records: list[Record]) -> str:
    """Return the Markdown card of one method's runs on one dataset."""
    run = records[0].run
    label = get_model_label(run.method, records)
    metadata = ModelCardData(
        library_name="transformers",
        tags=["time-series", "hf_ts", label],
        metrics=list(records[0].scores[run.method]),
    )
    simplest_record = min(
        records, key=lambda record: (len(_get_nondefault_options(record.run)), len(record.run.settings))
    )
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {label} on {run.dataset}",
        GENERATED_MARKER,
        f"Data: {run.benchmark.origin}; license: {run.benchmark.license}. No weights are kept: "
        f"`hf-ts benchmark {run.dataset} --method {run.method}`, with a row's options, trains its model again.",
        _render_runs_table(records),
        _render_environment_table(records),
        "## Config",
        f"Of the run with the options {format_code_span(_get_nondefault_options(simplest_record.run))}. "
        "The records contain that of every run.",
        f"```json\n{json.dumps(simplest_record.config, indent=2)}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def _is_generated(path: Path) -> bool:
    return GENERATED_MARKER.encode() in path.read_bytes()


def _render_heading(recipe: Recipe) -> list[str]:
    title = f"{recipe.source}: {recipe.title}" if recipe.source else recipe.title
    return [f"## {title}", f"`hf-ts benchmark {recipe.name}`. {recipe.note.strip()}".strip()]


def _render_environment_table(records: list[Record]) -> str:
    groups = defaultdict(list)
    for record in records:
        groups[record.hardware, ", ".join(f"{name} {v}" for name, v in record.versions.items())].append(record)
    rows = []
    for (hardware, versions), group in groups.items():
        cpu_minutes = sum(record.cpu_seconds or 0 for record in group) / 60
        rows.append([hardware, versions, max(record.date for record in group), len(group), f"{cpu_minutes:.1f}"])
    return render_markdown_table(["hardware", "versions", "last run", "runs", "CPU minutes"], rows)


def _get_nondefault_options(run: Run) -> dict[str, object]:
    defaults = asdict(Run(run.dataset, run.method, run.horizon)) | {"horizon": None}
    return {name: value for name, value in asdict(run).items() if value != defaults[name]}


def _render_runs_table(records: list[Record]) -> str:
    rows = []
    for record in records:
        run, label = record.run, get_model_label(record.run.method, [record])
        baselines = [
            f"{model}: {_format_scores(scores)}" for model, scores in get_baseline_scores(record, label).items()
        ]
        description = [
            run.dataset,
            label,
            format_components([record]),
            format_code_span(_get_nondefault_options(run)),
            record.windows,
        ]
        rows.append([*description, _format_scores(record.scores[run.method]), "; ".join(baselines), record.cpu_seconds])
    header = ["dataset", "model", "components", "options", "windows", "scores", "baselines", "CPU seconds"]
    return render_markdown_table(header, rows)


def _format_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_score(name, value)}" for name, value in scores.items())
