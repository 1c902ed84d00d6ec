"""Explanations recover the effects that generated the data."""

import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster, InputError

DAYS = pd.date_range("2023-01-01", periods=314)
UPLIFT, ELASTICITY = 0.4, -1.5
KNOWN = ["promotion", "price", "noise"]


def make_sales():
    data = pd.MultiIndex.from_product([range(6), DAYS], names=["id", "ds"]).to_frame(index=False)
    generator, row_count = np.random.default_rng(0), len(data)
    data["promotion"] = np.where(generator.random(row_count) < 0.2, "leaflet", "no offer")
    data["price"] = 10 * np.exp(0.15 * generator.normal(size=row_count))
    data["noise"] = generator.normal(size=row_count)
    gain = (1 + UPLIFT * (data["promotion"] == "leaflet")) * (data["price"] / 10) ** ELASTICITY
    return data.assign(y=100 * (1 + data["id"]) * gain * np.exp(0.05 * generator.normal(size=row_count)))


def split_sales():
    data = make_sales()
    return data[data["ds"] < DAYS[-14]], data[data["ds"] >= DAYS[-14]].drop(columns="y")


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explanation") / "model"
    Forecaster(14, max_steps=0).fit(split_sales()[0], known_covariates=KNOWN).save_pretrained(directory)
    return Forecaster.from_pretrained(directory)


def test_the_report_gives_the_uplift_and_the_elasticity_but_no_category_value(forecaster):
    rows = forecaster.report["covariate_effects"]
    assert [(row["covariate"], row["measure"]) for row in rows] == list(
        zip(KNOWN, ["uplift", "elasticity", "none"], strict=True)
    )
    assert [row["value"] for row in rows] == pytest.approx([UPLIFT, ELASTICITY, 0], rel=0.1)
    assert "leaflet" not in forecaster.model.config.to_json_string()


def test_an_effect_is_the_difference_from_a_forecast_at_the_reference(forecaster, tmp_path):
    history, future = split_sales()
    forecast = forecaster.predict_df(history, future, explain=tmp_path / "effects.parquet")
    effects = forecaster.explain_df(history, future)
    assert pd.read_parquet(tmp_path / "effects.parquet")["effect"].tolist() == effects["effect"].tolist()
    rows = effects[effects["covariate"] == "promotion"]
    assert rows["value"].tolist() == future["promotion"].tolist() and set(rows["reference"]) == {"no offer"}
    baseline = forecaster.predict_df(history, future.assign(promotion="no offer"))
    np.testing.assert_allclose(rows["effect"], forecast["predictions"] - baseline["predictions"], atol=1e-6)
    assert rows.loc[rows["value"] == "leaflet", "uplift"].mean() == pytest.approx(UPLIFT, rel=0.1)

    prices = effects[effects["covariate"] == "price"].astype({"value": float, "reference": float})
    slope = np.polyfit(np.log(prices["value"] / prices["reference"]), np.log1p(prices["uplift"]), 1)[0]
    assert slope == pytest.approx(ELASTICITY, rel=0.1)


def test_a_backtest_takes_known_covariates_from_its_table_and_explains_each_cutoff():
    data = make_sales().query("id < 2").assign(visitors=lambda rows: rows["noise"].cumsum())
    options = {"known_covariates": ["promotion", "price"], "covariates": "visitors", "n_windows": 2}
    result = Forecaster(7, max_steps=0).backtest(data, explain=True, **options)
    assert result.scores["mae"][0] < 0.4 * result.scores["mae"].iloc[-1]
    rows = result.effects.query("covariate == 'promotion'").reset_index(drop=True)
    pd.testing.assert_frame_equal(*(frame[["id", "ds", "cutoff", "predictions"]] for frame in (rows, result.forecasts)))
    assert rows["value"].tolist() == rows.merge(data, on=["id", "ds"])["promotion"].tolist()
    assert "Effect of 'price': elasticity of -1." in str(result)
    assert "Effect of 'visitors': no effect" in str(result)


def test_the_effects_cannot_overwrite_the_input(forecaster, tmp_path):
    history, future = split_sales()
    history.to_csv(path := tmp_path / "sales.csv", index=False)
    with pytest.raises(InputError, match=r"sales\.csv"):
        forecaster.predict_df(path, future, explain=path)


def test_a_forecast_without_covariates_has_nothing_to_explain():
    with pytest.raises(InputError, match="this forecast has none"):
        Forecaster(7).backtest(make_sales()[["id", "ds", "y"]], explain=True)
