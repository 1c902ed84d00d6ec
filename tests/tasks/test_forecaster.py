import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel

import hf_ts
from hf_ts import Forecaster, InputError

SMALL = {"max_steps": 20, "forecaster_config.width": 16, "forecaster_config.ffn_width": 16}
VALUES = ["predictions", "0.1", "0.5", "0.9"]


def make_table(series, freq="MS"):
    frames = [
        pd.DataFrame({"id": name, "time": pd.date_range("2015-01-01", periods=len(values), freq=freq), "y": values})
        for name, values in series.items()
    ]
    return pd.concat(frames, ignore_index=True)


def make_seasonal(length, seed=0):
    time = np.arange(length)
    return 10 + 0.05 * time + 2 * np.sin(2 * np.pi * time / 12) + np.random.default_rng(seed).normal(0, 0.2, length)


@pytest.fixture(scope="module")
def table():
    return make_table(
        {f"s{number}": make_seasonal(60 + number % 9, number) * 10.0 ** (number % 5) for number in range(2000)}
    )


@pytest.fixture(scope="module")
def forecaster(table):
    return Forecaster(6, **SMALL).fit(table)


@pytest.fixture(scope="module")
def small_table(table):
    return table[table["id"].isin([f"s{number}" for number in range(8)])]


def test_forecast_is_dated_ordered_and_in_the_series_own_units(forecaster, small_table):
    forecast = forecaster.predict_df(small_table)
    assert list(forecast.columns) == ["id", "time", "target_name", *VALUES]
    own = forecast[forecast["id"] == "s3"]
    assert own["time"].tolist() == list(pd.date_range("2020-04-01", periods=6, freq="MS"))
    np.testing.assert_allclose(own["predictions"], make_seasonal(69)[63:] * 1000, rtol=0.06)
    assert (np.diff(forecast[VALUES[1:]]) > 0).all()


def test_series_gets_the_same_forecast_alone_in_any_batch_and_in_any_row_order(forecaster, table, small_table):
    def predict_one_series(frame, **options):
        return forecaster.predict_df(frame, **options).query("id == 's5'")[VALUES].to_numpy()

    expected = predict_one_series(table)
    for actual in (
        predict_one_series(small_table[small_table["id"] == "s5"]),
        predict_one_series(small_table.sample(frac=1, random_state=0)),
        predict_one_series(small_table, batch_size=3),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_same_data_and_seed_give_the_same_numbers_and_another_seed_does_not(small_table):
    first, again, other = (
        Forecaster(6, seed=seed, **SMALL).fit(small_table).predict_df(small_table) for seed in (1, 1, 2)
    )
    pd.testing.assert_frame_equal(first, again, check_exact=True)
    assert not first.equals(other)


def test_training_does_not_depend_on_the_order_of_the_rows(small_table):
    shuffled = small_table.sample(frac=1, random_state=0)
    first, second = (Forecaster(6, **SMALL).fit(frame).predict_df(small_table) for frame in (small_table, shuffled))
    pd.testing.assert_frame_equal(first, second, check_exact=True)


@pytest.mark.parametrize("factor", [1e-6, 1e9])
def test_multiplying_the_data_multiplies_the_forecast(forecaster, small_table, factor):
    scaled = small_table.assign(y=small_table["y"] * factor)
    loaded = forecaster.predict_df(scaled)[VALUES] / factor
    np.testing.assert_allclose(loaded, forecaster.predict_df(small_table)[VALUES], rtol=1e-5)
    trained = [Forecaster(6, **SMALL).fit(frame).predict_df(frame)[VALUES] for frame in (small_table, scaled)]
    np.testing.assert_allclose(trained[1] / factor, trained[0], rtol=1e-3)


EDGE_CASES = {
    "constant": (np.full(126, 0.1), 1e-12),
    "zero": (np.zeros(126), 0.0),
    "signed": (make_seasonal(126) - 16, 0.8),
    "huge level": (make_seasonal(126) + 1e9, 0.8),
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case_series_is_forecast_accurately_alone_and_by_a_loaded_model(forecaster, name):
    values, tolerance = EDGE_CASES[name]
    frame = make_table({name: values[:120]})
    for model in (Forecaster(6, **SMALL).fit(frame), forecaster):
        forecast = model.predict_df(frame)
        np.testing.assert_allclose(forecast["predictions"], values[120:], atol=tolerance, rtol=0)
        assert (forecast["0.9"] - forecast["0.1"]).max() <= 4 * tolerance


def test_intermittent_demand_is_never_negative_and_its_mean_adds_up():
    demand = np.where(np.random.default_rng(0).random((100, 120)) < 0.15, 4.0, 0.0)
    frame = make_table({f"s{number}": row for number, row in enumerate(demand)}, "D")
    median, mean = (Forecaster(7, point=point, **SMALL).fit(frame).predict_df(frame) for point in ("median", "mean"))
    assert min(median[VALUES].min().min(), mean[VALUES].min().min()) >= 0
    assert median["predictions"].mean() < 0.1
    assert mean["predictions"].mean() == pytest.approx(0.6, abs=0.1)


def test_series_of_three_points_among_long_ones_stays_near_its_level(small_table):
    frame = pd.concat([small_table, make_table({"new": [500.0, 510.0, 505.0]})])
    forecast = Forecaster(6, **SMALL).fit(frame).predict_df(frame).query("id == 'new'")
    assert forecast["time"].iloc[0] == pd.Timestamp("2015-04-01")
    np.testing.assert_allclose(forecast["predictions"], 505, atol=25)


@pytest.mark.parametrize("length", [1, 2, 3, 5, 9])
def test_single_short_series_is_forecast_near_its_level(length):
    frame = make_table({"only": 100.0 + np.arange(length) % 2})
    forecast = Forecaster(4, **SMALL).fit(frame, freq="MS").predict_df(frame, freq="MS")
    np.testing.assert_allclose(forecast["predictions"], 100.5, atol=3)


@pytest.mark.parametrize("missing", [2, 7, 108])
def test_missing_last_values_are_imputed_with_the_season_and_widen_the_interval(forecaster, missing):
    values = 10 + 2 * np.sin(2 * np.pi * np.arange(206) / 12) + np.random.default_rng(0).normal(0, 0.1, 206)
    complete, with_gap = (
        forecaster.predict_df(make_table({"a": np.where(np.arange(200) < 200 - gap, values[:200], np.nan)}))
        for gap in (0, missing)
    )
    assert with_gap["time"].equals(complete["time"])
    np.testing.assert_allclose(with_gap["predictions"], values[200:], atol=0.8)
    if missing > 2:
        assert (with_gap["0.9"] - with_gap["0.1"]).mean() > (complete["0.9"] - complete["0.1"]).mean()


def test_loaded_model_forecasts_any_horizon_and_any_quantiles(forecaster, small_table, tmp_path):
    forecaster.save_pretrained(tmp_path / "model")
    loaded, one = Forecaster.from_pretrained(tmp_path / "model"), small_table[small_table["id"] == "s0"]
    short, default, long = (loaded.predict_df(one, prediction_length=horizon) for horizon in (2, None, 20))
    pd.testing.assert_frame_equal(default, forecaster.predict_df(one))
    pd.testing.assert_frame_equal(long[:6], default)
    pd.testing.assert_frame_equal(long[:2], short)
    np.testing.assert_allclose(long["predictions"], make_seasonal(80)[60:], rtol=0.1)
    widths = (long["0.9"] - long["0.1"]).to_numpy()
    assert widths[12:18].mean() > widths[6:12].mean() > widths[:6].mean()
    wide = loaded.predict_df(one, quantile_levels=[0.99, 0.01])
    assert ((wide["0.01"] < default["0.1"]) & (default["0.9"] < wide["0.99"])).all()

    output = AutoModel.from_pretrained(tmp_path / "model")(past_values=torch.tensor(one[["y"]].to_numpy())[None])
    np.testing.assert_allclose(output.quantile_outputs[0, :, 0].detach(), default[VALUES[1:]])


def test_rows_kept_for_validation_do_not_affect_the_weights():
    values = make_seasonal(300)
    models = [
        Forecaster(6, num_evaluations=1, **SMALL).fit_series(hf_ts.SeriesSet.from_arrays([data]), [12], np.array([240]))
        for data in (values, np.concatenate([values[:240], values[240:] + 0.01 * np.sin(np.arange(60))]))
    ]
    assert models[0].report["run"]["best_step"] == models[1].report["run"]["best_step"]
    assert models[0].report["validation"] != models[1].report["validation"]
    for part in ("network", "ridge"):
        torch.testing.assert_close(*(getattr(each.model, part).state_dict() for each in models), rtol=0, atol=0)


def test_init_continues_training_from_the_checkpoint(forecaster, small_table, tmp_path):
    forecaster.save_pretrained(tmp_path / "model")
    continued = Forecaster(6, init=tmp_path / "model", max_steps=0).fit(small_table)
    torch.testing.assert_close(continued.model.network.state_dict(), forecaster.model.network.state_dict())
    assert not torch.equal(continued.model.calibration.distances, forecaster.model.calibration.distances)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learnig_rate": 0.1}, "Did you mean 'learning_rate'"),
        ({"forecaster_config.widht": 8}, "Did you mean 'forecaster_config.width'"),
        ({"learning_rate": "fast"}, "must be float"),
        ({"use_anchor": "no"}, "must be bool"),
        ({"prior": "median"}, "one of: 'standard'"),
        ({"context_length": 10**9}, "from 2 to"),
        ({"forecaster_config.width": 0}, "width"),
        ({"forecaster_config.name": "transformer", "forecaster_config.num_heads": 7}, "num_heads"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size"),
    ],
)
def test_bad_setting_is_refused_by_name(small_table, settings, message):
    with pytest.raises(InputError, match=message):
        Forecaster(6, **settings).fit(small_table)


@pytest.mark.parametrize(("is_random_walk", "growth"), [(True, 6.0), (False, 1.0)])
def test_intervals_past_the_trained_horizon_grow_for_a_random_walk_and_not_for_noise(is_random_walk, growth):
    noise = np.random.default_rng(0).normal(size=(40, 400))
    table = make_table(dict(enumerate(noise.cumsum(1) if is_random_walk else noise)), "D")
    forecast = Forecaster(4, **SMALL).fit(table).predict_df(table, prediction_length=36)
    widths = (forecast["0.9"] - forecast["0.1"]).to_numpy().reshape(40, 36).mean(0)
    assert widths[-1] / widths[0] == pytest.approx(growth, rel=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction_length": 2.5}, "whole number|integer"),
        ({"quantile_levels": 0.9}, "between 0 and 1"),
        ({"batch_size": -1}, "batch_size"),
        ({"time_column": "time"}, "timestamp_column"),
    ],
)
def test_bad_prediction_option_is_refused_by_name(forecaster, small_table, options, message):
    with pytest.raises(InputError, match=message):
        forecaster.predict_df(small_table, **options)


def test_a_loggers_missing_code_is_a_gap_unless_it_is_in_the_range_of_the_series(forecaster):
    gaps = make_table({"sensor": make_seasonal(60), "balance": -900 * make_seasonal(60)})
    gaps.loc[115, "y"] = -9999
    coded = gaps.copy()
    gaps.loc[[20, 57], "y"], coded.loc[[20, 57], "y"] = np.nan, -9999
    pd.testing.assert_frame_equal(forecaster.predict_df(coded), forecaster.predict_df(gaps))
    assert "2 cells of -9999 read as empty in 'y'; gaps: 2 empty cells" in forecaster.read(coded).summary
    assert (coded["y"] == -9999).sum() == 3


def test_init_accepts_the_settings_that_it_was_trained_with_and_no_others(forecaster, small_table, tmp_path):
    forecaster.save_pretrained(tmp_path / "model")
    Forecaster(6, init=tmp_path / "model", point="median", **SMALL).fit(small_table)
    for changed, name in (({"point": "mean"}, "`point`"), ({"forecaster_config.width": 8}, "forecaster_config.width")):
        with pytest.raises(InputError, match=f"{name}.* cannot change"):
            Forecaster(6, init=tmp_path / "model", **changed).fit(small_table)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"use_experts": False, "use_base": False}, ["ridge"]),
        ({"use_experts": False, "use_base": False, "use_anchor": False}, ["adaptive-scale"]),
        ({"use_base": False}, ["ridge", "statistical_ensemble"]),
    ],
)
def test_report_names_only_the_components_that_have_weight(small_table, options, expected):
    forecaster = Forecaster(6, **SMALL | {"max_steps": 0, "use_lag_regression": False} | options).fit(small_table)
    assert forecaster.report["components"] == expected
    assert all(key.isidentifier() for key in [*forecaster.report["run"], *forecaster.report["blend"]])
    assert "frequency MS" in forecaster.reading_summary
