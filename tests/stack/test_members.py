"""The stack as a checkpoint, and the members that come from other checkpoints."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, pipeline

import hf_ts
from hf_ts import Forecaster, InputError
from hf_ts.models import forecast_members

COLUMNS = ["predictions", "0.1", "0.5", "0.9"]
EXTERNAL_ID, EXTERNAL_COMMIT = "org/tiny-chronos", "c0ffee" + "1" * 34


def build_sales(lengths=(150, 90, 40), horizon=0):
    """Daily sales with a weekly pattern and promotions. The series end on the same day."""
    generator, frames = np.random.default_rng(0), []
    for index, length in enumerate(lengths):
        dates = pd.date_range(end="2024-06-30", periods=length + horizon)
        promotion = np.where(generator.random(len(dates)) < 0.25, "yes", "no")
        sales = 10.0**index * (50 + 10 * (dates.dayofweek > 4) + 30 * (promotion == "yes"))
        sales = sales * generator.normal(1, 0.02, len(dates))
        frames.append(pd.DataFrame({"id": f"s{index}", "date": dates, "sales": sales, "promotion": promotion}))
    return pd.concat(frames, ignore_index=True)


def split_sales():
    sales = build_sales(horizon=7)
    return sales[sales.date <= "2024-06-23"], sales[sales.date > "2024-06-23"]


SALES = build_sales().drop(columns="promotion")


@pytest.fixture(scope="module")
def stack():
    forecaster = Forecaster(7, max_steps=10).fit(SALES)
    members = forecaster.model.list_members()
    forecaster.model.stacking.fit(members, {}, None)  # The prior, under which each kind of member has weight.
    return forecaster


@pytest.fixture(scope="module")
def base():
    return Forecaster.from_pretrained("base")


@pytest.mark.parametrize("name", ["stack", "base"])
def test_forecast_is_independent_of_other_series_row_order_and_units(name, request):
    forecaster = request.getfixturevalue(name)
    expected = forecaster.predict_df(SALES, prediction_length=10).query("id == 's2'")[COLUMNS].to_numpy()
    alone = SALES.query("id == 's2'").sample(frac=1, random_state=0)
    forecast = forecaster.predict_df(alone.assign(sales=alone.sales * 1e-7), prediction_length=10)
    np.testing.assert_allclose(forecast[COLUMNS] * 1e7, expected, rtol=1e-4)


def test_checkpoint_holds_the_base_weights_and_opens_without_the_packaged_ones(stack, tmp_path, monkeypatch):
    stack.save_pretrained(tmp_path / "model")
    saved = load_file(tmp_path / "model" / "model.safetensors")
    for key, tensor in load_file(f"{hf_ts.get_checkpoint_path('base')}/model.safetensors").items():
        assert saved[f"members.base.{key}"].equal(tensor)
    monkeypatch.delattr(forecast_members, "get_checkpoint_path")
    forecast = pipeline("time-series-forecasting", model=str(tmp_path / "model"))(SALES)
    pd.testing.assert_frame_equal(forecast, stack.predict_df(SALES), check_exact=True)
    values = torch.rand(2, 30, 3)
    assert AutoModel.from_pretrained(tmp_path / "model")(values).quantile_outputs.equal(
        stack.model(values).quantile_outputs
    )


def test_member_without_weight_is_not_run_and_a_network_without_weight_cannot_be_trained():
    model = Forecaster(7, max_steps=0, use_experts=False).fit(SALES).model
    model.stacking.fit(["base"], {}, None)
    calls = []
    for name, module in {"network": model.network, **model.members}.items():
        module.register_forward_hook(lambda *_, name=name: calls.append(name))
    model(torch.rand(1, 30, 1))
    assert calls == ["base"]
    with pytest.raises(InputError, match="no weight"):
        model.train()(torch.rand(2, 30, 1), future_values=torch.rand(2, 7, 1))


@pytest.mark.parametrize("point", ["median", "mean"])
def test_base_forecasts_a_table_with_a_categorical_covariate(point):
    history, future = split_sales()
    forecaster = Forecaster.from_pretrained("base", point=point)
    forecast = forecaster.predict_df(history, future.drop(columns="sales"), prediction_length=7)
    np.testing.assert_allclose(forecast["predictions"], future["sales"], rtol=0.15)
    assert forecast["predictions"].equals(forecast["0.5"]) == (point == "median")


def test_base_refuses_a_missing_horizon_and_a_past_only_covariate(base):
    with pytest.raises(InputError, match="horizon is required"):
        base.predict_df(SALES)
    with pytest.raises(InputError, match="'promotion' has no future values"):
        base.predict_df(build_sales(), prediction_length=7, covariates="promotion")


def test_base_is_backtested_at_every_cutoff(base):
    result = base.backtest(SALES, prediction_length=7)
    assert result.scores["model"].tolist() == ["curve-transformer", "seasonal-naive"]
    assert result.forecasts["cutoff"].nunique() == 3 and "in_sample" not in result.forecasts


def test_fine_tuned_base_keeps_its_horizon_and_training_period(tmp_path):
    history, future = split_sales()
    future = future.drop(columns="sales")
    forecaster = Forecaster(7, init="base", max_steps=2, per_device_train_batch_size=4).fit(history, future)
    forecaster.save_pretrained(tmp_path / "model")
    loaded = Forecaster.from_pretrained(tmp_path / "model")
    assert loaded.report["run"]["steps"] == 2
    pd.testing.assert_frame_equal(loaded.predict_df(history, future), forecaster.predict_df(history, future))
    with pytest.raises(InputError, match="trained on data up to 2024-06-23"):
        loaded.backtest(history, future)


@pytest.fixture(scope="module")
def hub_options(tmp_path_factory):
    """Put a tiny Chronos-2 with random weights into a Hub cache."""
    chronos = pytest.importorskip("chronos.chronos2")
    cache = tmp_path_factory.mktemp("cache")
    repository = cache / f"models--{EXTERNAL_ID.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(EXTERNAL_COMMIT)
    sizes = {"context_length": 128, "input_patch_size": 8, "input_patch_stride": 8, "output_patch_size": 8}
    sizes |= {"quantiles": [level / 10 for level in range(1, 10)], "use_reg_token": True}
    config = chronos.Chronos2CoreConfig(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, chronos_config=sizes)
    torch.manual_seed(0)
    chronos.Chronos2Model(config).save_pretrained(repository / "snapshots" / EXTERNAL_COMMIT)
    return {"cache_dir": cache, "local_files_only": True}


def test_external_model_is_validated_and_saved_by_reference(hub_options, tmp_path):
    history, future = split_sales()
    future = future.drop(columns="sales")
    forecaster = Forecaster(7, ensemble_with=EXTERNAL_ID, max_steps=0, **hub_options).fit(history, future)
    assert EXTERNAL_ID in [row["model"] for row in forecaster.report["validation"]]
    fitted = forecaster.predict_df(history, future)
    forecaster.model.stacking.fit(["external"], {}, None)
    expected = forecaster.predict_df(history, future)
    assert not np.allclose(expected["predictions"], fitted["predictions"], rtol=0.01)

    forecaster.save_pretrained(tmp_path / "model")
    assert json.loads((tmp_path / "model" / "config.json").read_text())["external_revision"] == EXTERNAL_COMMIT
    assert not any("external" in key for key in load_file(tmp_path / "model" / "model.safetensors"))
    loaded = Forecaster.from_pretrained(tmp_path / "model", **hub_options)
    forecast = loaded.predict_df(history.query("id == 's2'"), future.query("id == 's2'"))
    np.testing.assert_allclose(forecast[COLUMNS], expected.query("id == 's2'")[COLUMNS], rtol=1e-4)


@pytest.mark.parametrize(("name", "message"), [("/a/directory", "id of a Hub"), ("org/missing", "cannot be fetched")])
def test_invalid_external_model_is_refused(hub_options, name, message):
    with pytest.raises(InputError, match=message):
        Forecaster(7, ensemble_with=name, **hub_options).fit(SALES)
