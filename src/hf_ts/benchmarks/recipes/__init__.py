"""Recipes: each TOML file here defines a grid of datasets, horizons, seeds and model variants."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from hf_ts.benchmarks.catalog import BENCHMARKS, Benchmark, normalize_name
from hf_ts.benchmarks.run import Run, plan_runs
from hf_ts.errors import InputError

# By metric and dataset: the mean over the horizons, or a value for each horizon followed by any published mean.
PublishedScores = dict[str, dict[str, float | list[float]]]
_RUN_OPTIONS = ("method", "preset", "max_steps")


@dataclass(frozen=True)
class Variant:
    """A row of a table: the options of its runs, and the scores that its paper published."""

    method: str | None = None
    preset: str = "default"
    max_steps: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    paper: PublishedScores = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """A grid of runs, and how the results page shows it.

    Attributes:
        source: The paper's table that this reproduces; empty for other comparisons.
        scores: The scores that the results page shows.
        horizons: Defaults to those of each dataset.
        dataset_horizons: The horizons of each dataset that runs only some of `horizons`.
        strides: The stride of each dataset that is not scored on every test window.
        stages: Show the score after each stage of a model.
        pools: Rows that average several datasets over all their series.
        compare: Other recipes, or `recipe/variant`s, whose published figures are shown too.
    """

    name: str
    title: str
    datasets: list[str]
    variants: dict[str, Variant]
    scores: list[str]
    source: str = ""
    note: str = ""
    horizons: list[int] = field(default_factory=list)
    seeds: list[int] = field(default_factory=lambda: [0])
    dataset_horizons: dict[str, list[int]] = field(default_factory=dict)
    strides: dict[str, int] = field(default_factory=dict)
    stages: bool = False
    pools: dict[str, list[str]] = field(default_factory=dict)
    compare: list[str] = field(default_factory=list)

    def get_horizons(self, dataset: str) -> list[int]:
        """Return the horizons that the tables show for a dataset or a pool."""
        return self.horizons or list(BENCHMARKS[self.pools.get(dataset, [dataset])[0]].horizons)

    def plan_variant_runs(
        self,
        benchmarks: list[Benchmark] | None = None,
        horizons: list[int] | None = None,
        seeds: list[int] | None = None,
        variants: list[str] | None = None,
        settings: dict[str, Any] | None = None,
        **options: Any,
    ) -> list[tuple[str, Run]]:
        """Return a `(variant name, run)` pair for each run. An argument overrides the recipe's value."""
        if unknown := [name for name in variants or [] if name not in self.variants]:
            raise InputError(f"{self.name} has no variant {unknown[0]!r}. Choose from: {'; '.join(self.variants)}.")
        planned = []
        for benchmark in benchmarks or [BENCHMARKS[name] for name in self.datasets]:
            for name in variants or self.variants:
                variant = self.variants[name]
                run_options = {option: getattr(variant, option) for option in _RUN_OPTIONS}
                run_options |= {"stride": self.strides.get(benchmark.name, 1), **options}
                run_options["settings"] = variant.settings | (settings or {})
                default_horizons = self.dataset_horizons.get(benchmark.name, self.horizons)
                runs = plan_runs(benchmark, horizons or default_horizons, seeds or self.seeds, **run_options)
                planned += [(name, run) for run in runs]
        return planned


def read_recipe(path: Path) -> Recipe:
    """Parse a recipe. `method`, `preset`, `max_steps` and `settings` at its top apply to every variant."""
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8"))
        shared = {option: fields.pop(option) for option in _RUN_OPTIONS if option in fields}
        settings = _flatten_settings(fields.pop("settings", {}))
        variants = {
            name: Variant(
                **shared
                | variant_fields
                | {"settings": settings | _flatten_settings(variant_fields.get("settings", {}))}
            )
            for name, variant_fields in fields.pop("variants").items()
        }
        recipe = Recipe(name=path.stem, variants=variants, **fields)
        if not recipe.plan_variant_runs():
            raise ValueError("it has no runs")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a recipe ({type(error).__name__}: {error}). "
            "A recipe needs a title, datasets as `hf-ts benchmark list` spells them, scores and variants."
        ) from None
    return recipe


@cache
def load_recipes() -> dict[str, Recipe]:
    """Return the package's recipes by name, with the papers' tables last."""
    recipes = [read_recipe(path) for path in Path(__file__).parent.glob("*.toml")]
    return {recipe.name: recipe for recipe in sorted(recipes, key=_get_sort_key)}


def find_recipe(name: str) -> Recipe | None:
    """Return the recipe in the `.toml` file `name`, or the package's recipe of that name, or None."""
    if name.endswith(".toml"):
        return read_recipe(Path(name))
    files = Path(__file__).parent.glob("*.toml")
    return next((read_recipe(path) for path in files if normalize_name(path.stem) == normalize_name(name)), None)


def _get_sort_key(recipe: Recipe) -> tuple[bool, bool, str]:
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(2), recipe.name)
    return bool(recipe.source), not recipe.name.startswith("default"), padded


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
