"""Render a recipe's records as Markdown tables, with the baselines and the published scores."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any

from hf_ts import metrics
from hf_ts.benchmarks.recipes import PublishedScores, Recipe, load_recipes
from hf_ts.benchmarks.records import Record, format_components, get_baseline_scores, get_model_label
from hf_ts.benchmarks.run import Run

NOT_RUN = "not run"
MEAN = "mean"
_DECIMALS = {"smape": 2, "wmape": 2, "rse": 2, "pmae": 2}


@dataclass
class Row:
    """One model on one dataset. `values[score, horizon]` maps each seed to its score.

    `records` is empty for a baseline, a stage or a pool.
    """

    values: dict[tuple[str, int | None], dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    records: list[Record] = field(default_factory=list)

    def add_scores(self, run: Run, scores: dict[str, float]) -> None:
        for score, value in scores.items():
            self.values[score, run.horizon][run.seed] = value

    def average_horizons(self, score: str, horizons: list[Any]) -> list[float]:
        """Return the mean over `horizons` for each seed that was run at all of them."""
        cells = [self.values.get((score, horizon), {}) for horizon in horizons]
        seeds = [seed for seed in cells[0] if all(cell.get(seed) is not None for cell in cells)]
        return [fmean(cell[seed] for cell in cells) for seed in seeds]


def render_markdown_table(header: list[str], rows: list[list[Any]]) -> str:
    """Return a Markdown table. Cells are not escaped."""
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in [header, ["---"] * len(header), *rows])


def format_code_span(value: Any) -> str:
    """Return `value` as JSON in a code span, escaped so that it cannot end the span or a table cell."""
    return "`{}`".format(json.dumps(value).replace("`", r"\u0060").replace("|", r"\u007c"))


def format_score(score: str, value: float | None) -> str:
    """Format `value` with the decimals of the metric `score`."""
    return "" if value is None else f"{value:.{_DECIMALS.get(score, 3)}f}"


def select_recipe_records(recipe: Recipe, records: list[Record]) -> list[tuple[str, Record]]:
    """Return a `(variant name, record)` pair for each record of `recipe`'s runs, at any seed and stride."""
    return [
        (name, record)
        for name, run in replace(recipe, dataset_horizons={}).plan_variant_runs(seeds=[0], stride=1)
        for record in records
        if record.run.dataset == run.dataset and replace(record.run, seed=0, stride=1) == run
    ]


def render_recipe_tables(recipe: Recipe, results: list[tuple[str, Record]]) -> list[str]:
    """Return one table with a column per metric or, if there are several horizons, one table per metric."""
    blocks = _group_rows(recipe, results)
    horizon_count = max(len(recipe.get_horizons(dataset)) for dataset, _ in blocks)
    if horizon_count <= 1:
        sections = [_render_table(recipe, blocks, [(score, 0) for score in recipe.scores], recipe.scores)]
    else:
        sections = []
        for horizons in dict.fromkeys(tuple(recipe.get_horizons(dataset)) for dataset, _ in blocks):
            matching_blocks = {
                key: rows for key, rows in blocks.items() if tuple(recipe.get_horizons(key[0])) == horizons
            }
            for score in recipe.scores:
                columns: list[tuple[str, int | None]] = [(score, i) for i in range(len(horizons))]
                header = [f"{score} at {horizons[0]}", *map(str, horizons[1:]), MEAN]
                sections.append(_render_table(recipe, matching_blocks, [*columns, (score, None)], header))
    recorded_datasets = {dataset for dataset, _ in blocks}
    if missing := [dataset for dataset in recipe.datasets if dataset not in recorded_datasets]:
        sections.append(f"Not run: {', '.join(missing)}.")
    return sections


Blocks = dict[tuple[str, int], dict[str, Row]]


def _group_rows(recipe: Recipe, results: list[tuple[str, Record]]) -> Blocks:
    """Group rows by dataset and stride, so that all rows of a block were scored on the same windows."""
    blocks: Blocks = {}
    window_counts = {}
    first_variants: dict[tuple[str, int, int | None], str] = {}
    for name, record in results:
        run = record.run
        rows = blocks.setdefault((run.dataset, run.stride), {variant: Row() for variant in recipe.variants})
        window_counts[run.dataset] = record.windows
        rows[name].add_scores(run, record.scores[run.method])
        rows[name].records.append(record)
        other_scores = {f"{name}, {stage}": scores for stage, scores in record.stages.items() if recipe.stages}
        if first_variants.setdefault((run.dataset, run.stride, run.horizon), name) == name:
            other_scores |= get_baseline_scores(record, name)
        for model, scores in other_scores.items():
            rows.setdefault(model, Row()).add_scores(run, scores)
    for pool, members in recipe.pools.items():
        if all((member, 1) in blocks for member in members):
            blocks[pool, 1] = _pool_rows(recipe, pool, blocks, window_counts)
    return blocks


def _pool_rows(recipe: Recipe, pool: str, blocks: Blocks, window_counts: dict[str, int]) -> dict[str, Row]:
    """Average sMAPE and MASE weighted by series count, and compute OWA from those, as the competitions do."""
    members, horizon = recipe.pools[pool], recipe.get_horizons(pool)[0]
    pooled = {model: Row() for model in blocks[members[0], 1]}
    for model, row in pooled.items():
        for score in ("smape", "mase"):
            cells = [blocks[name, 1][model].values[score, recipe.get_horizons(name)[0]] for name in members]
            for seed in set.intersection(*map(set, cells)):
                row.values[score, horizon][seed] = fmean(
                    [c[seed] for c in cells], [window_counts[name] for name in members]
                )
    for row in pooled.values():
        for seed in row.values["smape", horizon].keys() & pooled["naive2"].values["smape", horizon].keys():
            owa_arguments = [
                r.values[score, horizon][seed] for r in (row, pooled["naive2"]) for score in ("smape", "mase")
            ]
            row.values["owa", horizon][seed] = metrics.owa(*owa_arguments)
    return pooled


def _render_table(recipe: Recipe, blocks: Blocks, columns: list[tuple[str, int | None]], header: list[str]) -> str:
    """Render one table. A column is a metric and a horizon's index, or None for the mean over the horizons."""
    lines = []
    for (dataset, stride), rows in blocks.items():
        block_label = dataset if stride == 1 else f"{dataset} (strided: 1 window in {stride})"
        horizons: list[Any] = recipe.get_horizons(dataset) or [None]
        column_keys = [(score, horizons if i is None else [horizons[i]]) for score, i in columns]
        labels = {name: get_model_label(name, rows[name].records) for name in recipe.variants}
        for model, row in rows.items():
            if model not in labels and model in labels.values():
                continue
            measured = [row.average_horizons(*column) for column in column_keys]
            cells = [_format_cell(score, values, row) for (score, _), values in zip(column_keys, measured, strict=True)]
            seed_counts = sorted({len(values) for values in measured if values})
            seeds = " to ".join(map(str, dict.fromkeys(seed_counts[:1] + seed_counts[-1:])))
            durations = [record.cpu_seconds for record in row.records if record.cpu_seconds is not None]
            duration = f"{fmean(durations):.0f}" if durations else ""
            model_cell = f"**{labels[model]}**" if model in labels else model
            lines.append([block_label, model_cell, *cells, seeds, duration, format_components(row.records)])
        for name, source_recipe, published_scores in _list_published_scores(recipe):
            cells = [
                _format_published_score(source_recipe, published_scores, dataset, score, column_horizons)
                for score, column_horizons in column_keys
            ]
            if any(cells):
                lines.append([dataset, f"*paper's figure: {name}*", *cells, "", "", ""])
    return render_markdown_table(["dataset", "model", *header, "seeds", "CPU seconds", "components"], lines)


def _format_cell(score: str, values: list[float], row: Row) -> str:
    if not values:
        has_other_scores = any(row.values.values()) and not any(name == score for name, _ in row.values)
        return "" if has_other_scores else NOT_RUN
    mean = format_score(score, fmean(values))
    return f"{mean} ± {format_score(score, stdev(values))}" if len(set(values)) > 1 else mean


def _list_published_scores(recipe: Recipe) -> list[tuple[str, Recipe, PublishedScores]]:
    entries = [(name, recipe, variant.paper) for name, variant in recipe.variants.items()]
    for reference in recipe.compare:
        other_name, _, variant_name = reference.partition("/")
        other_recipe = load_recipes()[other_name]
        for name, variant in other_recipe.variants.items():
            if variant_name in ("", name):
                label = (
                    other_recipe.source if other_recipe.source.startswith(name) else f"{name} ({other_recipe.source})"
                )
                entries.append((label, other_recipe, variant.paper))
    return entries


def _format_published_score(
    source_recipe: Recipe, published_scores: PublishedScores, dataset: str, score: str, horizons: list[Any]
) -> str:
    published = published_scores.get(score, {}).get(dataset)
    if published is None:
        return ""
    source_horizons: list[Any] = source_recipe.get_horizons(dataset) or [None]
    if horizons == source_horizons and not (isinstance(published, list) and len(published) == len(source_horizons)):
        return format_score(score, published[-1] if isinstance(published, list) else published)
    if isinstance(published, list) and len(horizons) == 1 and horizons[0] in source_horizons:
        return format_score(score, published[source_horizons.index(horizons[0])])
    return ""
