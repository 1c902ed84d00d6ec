"""A card describes the run, and its example loads the pushed model and predicts."""

import re
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model

from hf_ts import AdaptiveScaleConfig, AdaptiveScaleForPrediction, Forecaster, InputError
from hf_ts.models.hub import push_checkpoint
from hf_ts.models.model_card import write_model_card


def get_card(hub, repo_id="org/model"):
    return ModelCard(hub.repositories[repo_id].files["README.md"].decode())


def run_snippet(card):
    """Return the object that the card's example prints."""
    printed = []
    exec(re.search(r"^(`{3,})python\n(.*?)\n\1$", card.text, re.DOTALL | re.MULTILINE)[2], {"print": printed.append})
    return printed[0]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("forecasting", "predictions"),
        ("anomaly-detection", "score"),
        ("classification", "probability"),
        ("feature-extraction", "dim_0"),
    ],
)
def test_the_example_of_each_task_predicts(hub, fit_task, name, column):
    fit_task(name).push_to_hub("org/model")
    card = get_card(hub)
    result = run_snippet(card)
    assert len(result) and np.isfinite(result[column]).all()
    assert f"time-series-{name}" in card.data.tags


def test_the_example_of_a_bare_model_predicts(hub):
    AdaptiveScaleForPrediction(AdaptiveScaleConfig(context_length=16, prediction_length=4)).push_to_hub("org/model")
    assert run_snippet(get_card(hub)).prediction_outputs.shape == (1, 4, 1)


@pytest.mark.filterwarnings("ignore::UserWarning")  # The example's category is not one of the training table's.
def test_the_card_lists_the_covariates_and_keeps_their_names_as_text(hub, sales):
    rng, price = np.random.default_rng(0), "```')\n<b>price"
    table = sales.assign(**{price: rng.random(120), "event": rng.choice(["a", "b"], 120), "visits": rng.random(120)})
    history, future = table.groupby("store").head(57), table.groupby("store").tail(3).drop(columns=["sales", "visits"])
    Forecaster(3, max_steps=0).fit(history, future, target="sales", covariates="visits").push_to_hub("org/model")
    card = get_card(hub)
    assert len(run_snippet(card)) == 3
    assert "- Frequency: ` D `" in card.text and "history only: ` visits `" in card.text
    assert re.search(r"future values: .*```` ```'\) <b>price ````", card.text)


def test_the_metadata_comes_from_the_run(hub, forecaster, sales):
    forecaster.push_to_hub("org/first")
    tuned = Forecaster(3, init="org/first", max_steps=0).fit(sales)
    tuned.push_to_hub("org/model", license="mit", datasets="org/sales", tags=["retail"])
    data = get_card(hub).data
    assert (data.license, data.base_model, data.datasets) == ("mit", ["org/first"], ["org/sales"])
    assert data.pipeline_tag == "time-series-forecasting" and "retail" in data.tags
    expected = pd.Series(tuned.report["validation"][0]).drop("model").dropna().to_dict()
    assert expected and {result.metric_type: result.metric_value for result in data.eval_results} == expected
    assert data.metrics == list(expected)


def test_the_card_names_the_hub_dataset_of_the_run(hub, sales):
    dataset = Dataset.from_pandas(sales)
    # This is how `load_dataset` records a file that it read from the Hub.
    dataset.info.download_checksums = {"hf://datasets/org/sales@0123abc/train.parquet": {}}
    Forecaster(3, max_steps=0).fit(dataset).push_to_hub("org/model")
    data = get_card(hub).data
    assert data.datasets == ["org/sales"] and data.eval_results[0].dataset_type == "org/sales"


def test_a_local_base_model_is_not_named(hub, forecaster, sales, workspace):
    forecaster.save_pretrained("private/first")
    Forecaster(3, init="private/first", max_steps=0).fit(sales).push_to_hub("org/model")
    assert not any(b"private/first" in data for data in hub.repositories["org/model"].files.values())


@pytest.mark.parametrize(("components", "is_credited"), [(["ridge"], False), (["ridge", "adaptive-scale"], True)])
def test_a_paper_is_credited_only_if_its_method_has_weight(forecaster, tmp_path, components, is_credited):
    model = deepcopy(forecaster.model)
    model.config.training_summary |= {"components": components, "run": {"best_step": 7}}
    write_model_card(model, tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert ("Self-Adaptive Scale Handling" in text) == is_credited
    assert "components: ` ridge `" in text and "| best step | 7 |" in text


def test_an_adapter_is_pushed_only_if_its_base_model_is_on_the_hub(hub, tmp_path):
    def add_adapter(source):
        base = AdaptiveScaleForPrediction.from_pretrained(source)
        names = [name for name, module in base.named_modules() if type(module) is torch.nn.Linear]
        return get_peft_model(base, LoraConfig(target_modules=names))

    model = AdaptiveScaleForPrediction(AdaptiveScaleConfig(context_length=16, prediction_length=4))
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="org/base")
    with pytest.raises(InputError, match="not on the Hub"):
        push_checkpoint(add_adapter(tmp_path), "org/model")
    assert "org/model" not in hub.repositories
    push_checkpoint(add_adapter("org/base"), "org/model")
    card = get_card(hub)
    assert card.data.base_model == ["org/base"] and run_snippet(card).prediction_outputs.shape == (1, 4, 1)
