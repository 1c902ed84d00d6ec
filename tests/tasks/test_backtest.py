"""Backtests: leakage, scores and the handling of a checkpoint's training period."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster, InputError
from hf_ts.cli.main import main
from hf_ts.tasks.training_period import is_in_sample

DAYS = pd.date_range("2024-01-01", periods=120)
SMALL = {"forecaster_config.width": 16, "forecaster_config.ffn_width": 16, "forecaster_config.depth": 1}


def make_forecaster(steps=0, **options):
    return Forecaster(7, max_steps=steps, **SMALL, **options)


def make_sales(stores="abc"):
    rng = np.random.default_rng(0)
    weekly = 10 + 3 * np.sin(np.arange(len(DAYS)) * 2 * np.pi / 7)
    frames = [
        pd.DataFrame({"store": store, "date": DAYS, "sales": 10**size * (weekly + rng.normal(size=len(DAYS)))})
        for size, store in enumerate(stores)
    ]
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="module")
def result():
    return make_forecaster().backtest(make_sales(), n_windows=3, step_size=5)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Trained up to the second of the three default cutoffs."""
    directory = tmp_path_factory.mktemp("backtest") / "model"
    make_forecaster().fit(make_sales().query("date <= @DAYS[-15]")).save_pretrained(directory)
    return directory


def test_each_cutoff_is_followed_by_a_horizon_of_the_datas_own_values(result):
    forecasts = result.forecasts
    assert list(forecasts) == ["store", "date", "target_name", "predictions", "0.1", "0.5", "0.9", "cutoff", "actual"]
    assert forecasts["cutoff"].unique().tolist() == DAYS[[-18, -13, -8]].tolist()
    assert (forecasts["date"] - forecasts["cutoff"]).dt.days.tolist() == list(range(1, 8)) * 9
    assert forecasts["actual"].equals(forecasts.merge(make_sales(), how="left")["sales"])


def test_scores_equal_those_computed_from_the_tables(result):
    data, rows = make_sales(), result.forecasts.copy()
    week_before = data.assign(date=data["date"] + pd.Timedelta(days=7))
    rows["seasonal-naive"], rows["adaptive-scale"] = rows.merge(week_before, how="left")["sales"], rows["predictions"]
    mase_scale = (
        data[data["date"] <= DAYS[-18]].groupby("store")["sales"].agg(lambda values: values.diff(7).abs().mean())
    )
    scores, by_series = result.scores.set_index("model"), result.series_scores.set_index(["model", "store"])
    assert scores.index.tolist() == ["adaptive-scale", "linear-anchor", "seasonal-naive"]
    for model in ("adaptive-scale", "seasonal-naive"):
        errors = (rows[model] - rows["actual"]).abs()
        scaled = errors / rows["store"].map(mase_scale)
        assert scores.loc[model, ["mae", "mase"]].tolist() == pytest.approx([errors.mean(), scaled.mean()])
        np.testing.assert_allclose(by_series.loc[model, "mase"], scaled.groupby(rows["store"]).mean())
    covered = rows["actual"].between(rows["0.1"], rows["0.9"])
    assert scores.loc["adaptive-scale", "coverage"] == pytest.approx(covered.mean())
    np.testing.assert_allclose(by_series.loc["adaptive-scale", "coverage"], covered.groupby(rows["store"]).mean())


def test_changing_values_after_the_first_cutoff_leaves_its_forecasts_unchanged():
    data = make_sales().assign(visits=lambda frame: frame["sales"] ** 0.5, sky=np.resize(["rain", "sun"], 360), staff=3)
    data = data[(data["store"] != "a") | (data["date"] <= DAYS[-12])]  # Its own last 14 days start before the cutoff.
    changed, later = data.copy(), data["date"] > DAYS[-15]
    changed.loc[later, ["sales", "visits", "sky", "staff"]] = [-1e6, 7.0, "fog", 4]
    before, after = (
        make_forecaster(steps=10).backtest(frame, n_windows=2, covariates=["visits", "sky", "staff"]).forecasts
        for frame in (data, changed)
    )
    first = before["cutoff"] == DAYS[-15]
    pd.testing.assert_frame_equal(*(part[first].drop(columns="actual") for part in (before, after)), check_exact=True)
    assert (before["predictions"] != after["predictions"])[~first].all()


def test_series_that_start_late_end_early_or_have_gaps_share_the_cutoffs():
    data = (
        make_sales("abcd").query("(store != 'a' or date <= @DAYS[50]) and (store != 'b' or date >= @DAYS[-12])").copy()
    )
    data.loc[(data["store"] == "c") & (data["date"] == DAYS[-2]), "sales"] = np.nan
    result = make_forecaster().backtest(data, n_windows=2)
    cutoffs = result.forecasts.groupby("store")["cutoff"].unique().map(list).to_dict()
    assert cutoffs == {"b": [DAYS[-8]], "c": [DAYS[-15], DAYS[-8]], "d": [DAYS[-15], DAYS[-8]]}
    assert result.scores["points"].tolist() == [7 * 5 - 1] * 3
    assert result.scores["mase"].notna().all()
    assert any(note.startswith("1 of 4 series") for note in result.notes)
    aligned = make_forecaster().backtest(data, n_windows=1, align_ends=True).forecasts
    assert aligned.groupby("store")["cutoff"].max()["a"] == DAYS[43]


def test_a_wide_table_without_dates_is_scored_for_each_column():
    wide = make_sales().pivot(index="date", columns="store", values="sales").reset_index(drop=True)
    result = make_forecaster().backtest(wide, n_windows=2, quantile_levels=[0.5])
    for name, rows in result.forecasts.groupby("target_name"):
        assert rows["actual"].tolist() == wide[name].tail(14).tolist()
    maes = result.series_scores.query("model == 'seasonal-naive'").set_index("target_name")["mae"]
    assert maes["a"] < maes["b"] < maes["c"]


def test_a_checkpoint_is_scored_only_after_its_training_period(checkpoint):
    forecaster = Forecaster.from_pretrained(checkpoint)
    result = forecaster.backtest(make_sales())
    assert result.forecasts["cutoff"].unique().tolist() == DAYS[[-15, -8]].tolist()
    assert any("left out" in note for note in result.notes)
    direct = forecaster.predict_df(make_sales().query("date <= @DAYS[-8]"))
    np.testing.assert_allclose(result.forecasts.query("cutoff == @DAYS[-8]")["0.9"], direct["0.9"], rtol=1e-5)


def test_in_sample_cutoffs_are_refused_or_marked(checkpoint):
    for forecaster in (Forecaster.from_pretrained(checkpoint), Forecaster(7, init=checkpoint)):
        with pytest.raises(InputError, match=f"trained on data up to {DAYS[-15].date()}"):
            forecaster.backtest(make_sales().query("date <= @DAYS[-15]"))
    result = Forecaster.from_pretrained(checkpoint).backtest(make_sales(), allow_in_sample=True)
    assert result.forecasts["in_sample"].tolist() == (result.forecasts["cutoff"] < DAYS[-15]).tolist()
    assert result.scores["in_sample"].all()


def test_continued_training_on_older_data_keeps_the_later_training_period(checkpoint):
    for last, expected in ((50, -15), (-1, -1)):
        model = Forecaster(7, init=checkpoint, max_steps=0).fit(make_sales()[make_sales()["date"] <= DAYS[last]]).model
        assert pd.Timestamp(model.config.trained_on["last_time"]) == DAYS[expected]


def test_a_forecaster_fitted_on_everything_is_refitted_for_its_backtest_and_kept(result):
    forecaster = make_forecaster().fit(make_sales())
    model = forecaster.model
    pd.testing.assert_frame_equal(
        forecaster.backtest(make_sales(), n_windows=3, step_size=5).forecasts, result.forecasts
    )
    assert forecaster.model is model


@pytest.mark.parametrize(
    ("cutoffs", "last_time", "expected"),
    [
        (pd.Index([99, 100, 101]), "100", [True, False, False]),
        (pd.date_range("2024-01-01", periods=2, freq="h", tz="UTC"), "2024-01-01 02:00:00+01:00", [True, False]),
        (pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo"), "2024-01-02 00:00:00", [True, False]),
        (pd.Index([5000]), "2024-01-01 00:00:00", [True]),
        (DAYS[:1], "2000", [True]),
        (DAYS[:1], None, [True]),
    ],
)
def test_a_cutoff_is_out_of_sample_only_if_known_to_follow_training(cutoffs, last_time, expected):
    assert is_in_sample(cutoffs, last_time and {"last_time": last_time}).tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_windows": 0}, "at least 1"),
        ({"step_size": -1}, "at least 1"),
        ({"n_windows": 10**12}, "but there are 120"),
        ({"prediction_length": 119}, "but there are 120"),
    ],
)
def test_windows_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        make_forecaster().backtest(make_sales(), **options)


def test_the_command_writes_forecasts_scores_and_a_plot(checkpoint, tmp_path, capsys):
    make_sales().rename(columns={"store": "model"}).to_csv(tmp_path / "in.csv", index=False)
    files = ["--metrics", str(tmp_path / "scores.csv"), "--plot", str(tmp_path / "plot.png")]
    with pytest.raises(SystemExit) as exit_info:
        main(["backtest", str(tmp_path / "in.csv"), "--model", str(checkpoint), "--horizon", "3", *files])
    assert not exit_info.value.code
    printed = capsys.readouterr()
    forecasts, scores = pd.read_csv(io.StringIO(printed.out)), pd.read_csv(tmp_path / "scores.csv")
    assert len(forecasts) == 3 * 3 * 3
    assert scores["scope"].tolist() == ["overall"] * 3 + ["series"] * 9 + ["step"] * 9
    assert scores["model_id"].dropna().unique().tolist() == ["a", "b", "c"]
    assert scores["mae"][0] == pytest.approx((forecasts["predictions"] - forecasts["actual"]).abs().mean(), rel=1e-4)
    assert "seasonal-naive" in printed.err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_of_another_frequency_warns_and_its_baseline_uses_the_tables_own_season(checkpoint):
    months = pd.DataFrame({"date": pd.date_range("2025-01-01", periods=72, freq="MS"), "sales": np.arange(72.0) % 12})
    with pytest.warns(UserWarning, match="frequency D with a season of 7"):
        result = Forecaster.from_pretrained(checkpoint).backtest(months)
    assert result.scores.set_index("model")["mae"]["seasonal-naive"] == 0


def test_scores_do_not_depend_on_the_order_of_the_rows():
    pd.testing.assert_frame_equal(
        make_forecaster(10).backtest(make_sales()).scores, make_forecaster(10).backtest(make_sales()[::-1]).scores
    )


def test_bias_and_step_scores_equal_those_computed_from_the_forecasts(result):
    rows = result.forecasts
    errors, steps = rows["predictions"] - rows["actual"], (rows["date"] - rows["cutoff"]).dt.days
    assert result.scores["bias"][0] == pytest.approx(100 * errors.sum() / rows["actual"].sum())
    by_step = result.step_scores.query("model == 'adaptive-scale'")
    assert by_step["horizon_step"].tolist() == list(range(1, 8))
    np.testing.assert_allclose(by_step["mae"], errors.abs().groupby(steps).mean())
    np.testing.assert_allclose(by_step["bias"], 100 * errors.groupby(steps).sum() / rows["actual"].groupby(steps).sum())


def test_printed_scores_have_thousands_separators(result):
    scores = result.scores.assign(mae=1234567.8, rmse=0.012345)
    assert "1,234,568 0.01235" in str(replace(result, scores=scores))


def test_a_refit_equals_a_separate_fit_at_the_last_cutoff(checkpoint):
    data = make_sales()
    forecasts = make_forecaster().backtest(data, n_windows=2, refit=True).forecasts
    history = data[data["date"] <= DAYS[-8]]
    expected = make_forecaster().fit(history).predict_df(history)
    rows = forecasts[forecasts["cutoff"] == DAYS[-8]].reset_index(drop=True)
    pd.testing.assert_frame_equal(rows[expected.columns], expected)
    with pytest.raises(InputError, match="never trained"):
        Forecaster.from_pretrained(checkpoint).backtest(data, refit=True)


def test_context_length_limits_the_history_and_cross_learning_is_refused(checkpoint):
    forecaster, data = Forecaster.from_pretrained(checkpoint), make_sales()
    limited = forecaster.predict_df(data, context_length=20)
    pd.testing.assert_frame_equal(limited, forecaster.predict_df(data.groupby("store").tail(20)), rtol=1e-4)
    assert not np.allclose(limited["predictions"], forecaster.predict_df(data)["predictions"], rtol=1e-3)
    with pytest.raises(InputError, match="cross_learning"):
        forecaster.predict_df(data, cross_learning=True)


def test_notes_name_the_components_that_have_weight():
    table = pd.DataFrame({"step": np.arange(80), "y": np.random.default_rng(0).normal(size=80).cumsum()})
    forecaster = Forecaster(4, "winots", max_steps=0, use_experts=False)
    assert "Components with weight: ridge." in forecaster.backtest(table).notes
