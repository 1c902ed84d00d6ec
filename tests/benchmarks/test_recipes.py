import gc
import json
import math
from dataclasses import replace

import pytest
from tiny_models import save_llm
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_ts.benchmarks.catalog import BENCHMARKS
from hf_ts.benchmarks.recipes import load_recipes
from hf_ts.benchmarks.records import get_model_label
from hf_ts.benchmarks.runner import run_benchmarks
from hf_ts.benchmarks.tables import render_recipe_tables

SMALL_BACKBONE = {"width": 8, "depth": 1, "ffn_width": 8, "num_heads": 2, "patch_length": 4, "moving_average": 3}
ONE_BATCH = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
TINY_SETTINGS = {
    "adaptive-scale": {f"forecaster_config.{name}": size for name, size in SMALL_BACKBONE.items()}
    | {"calibrator_filters": [2, 2, 2]},
    "scaler": {f"shape_config.{name}": size for name, size in SMALL_BACKBONE.items()}
    | {"num_prototypes": 8, "encoder_width": 8, "refiner_width": 8},
    "winots": {f"backbone.{name}": size for name, size in SMALL_BACKBONE.items()}
    | {"projection_width": 8, "bottleneck_width": 4}
    | {f"pretraining.{name}": value for name, value in ONE_BATCH.items()},
}


@pytest.fixture(scope="module")
def run_tiny(data_dir, tmp_path_factory):
    """Run a variant with its own settings at a tiny size. A run that several recipes share is cached."""
    llm = save_llm(tmp_path_factory.mktemp("llm"))
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(llm)
    records = {}

    def run_variant(run):
        protocol = run.benchmark.protocol
        settings = TINY_SETTINGS[run.method] | ONE_BATCH | {"context_length": 32} | run.settings
        settings |= {"validation_windows": 8} if run.horizon else {}
        settings |= {"num_kernels": 16} if protocol == "classification" else {}
        settings |= {"llm": str(llm)} if run.method == "scaler" else {}
        if protocol == "anomaly" and run.preset == "default":
            settings = run.settings  # The default detector is already small.
        tiny = replace(run, max_steps=1, settings=settings)
        if protocol in ("long-horizon", "rolling"):
            pair = run.benchmark.trained_on
            tiny = replace(tiny, dataset="traffic" if protocol == "long-horizon" and not pair else run.dataset)
            tiny = replace(tiny, horizon=8, stride=1000)
        key = json.dumps(vars(tiny), sort_keys=True)
        if key not in records:
            gc.freeze()  # Trainer collects garbage before each run, which would take most of a tiny one.
            [(records[key], _)] = run_benchmarks([tiny], data_dir)
        return replace(records[key], run=run)

    yield run_variant
    gc.unfreeze()


@pytest.mark.slow
@pytest.mark.parametrize("name", load_recipes())
def test_every_variant_of_a_recipe_runs_at_a_tiny_size_and_is_rendered(name, run_tiny):
    recipe = load_recipes()[name]
    first = [BENCHMARKS[recipe.datasets[0]]]
    planned = recipe.plan_variant_runs(first, recipe.get_horizons(recipe.datasets[0])[:1], seeds=[0])
    results = [(variant, run_tiny(run)) for variant, run in planned]
    assert [variant for variant, _ in results] == list(recipe.variants)
    for _, record in results:
        assert all(math.isfinite(record.scores[record.run.method][score]) for score in recipe.scores)
    page = "\n".join(render_recipe_tables(recipe, results))
    assert all(f"**{get_model_label(variant, [record])}**" in page for variant, record in results)


def test_published_figures_belong_to_their_recipes_datasets_scores_and_horizons():
    for recipe in load_recipes().values():
        assert len({json.dumps(variant.settings) for variant in recipe.variants.values()}) == len(recipe.variants)
        for variant in recipe.variants.values():
            assert set(variant.paper) <= set(recipe.scores)
            for dataset, figure in (item for figures in variant.paper.values() for item in figures.items()):
                assert dataset in [*recipe.datasets, *recipe.pools]
                count = len(recipe.get_horizons(dataset))
                if isinstance(figure, list) and len(figure) != count:
                    # A published mean is a checksum of the values before it.
                    assert len(figure) == count + 1 and figure[-1] == pytest.approx(
                        sum(figure[:-1]) / count, abs=0.0011
                    )
