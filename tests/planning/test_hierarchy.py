"""Aggregates equal pandas' sums, and reconciliation equals the dense least-squares formula."""

import io

import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster, InputError
from hf_ts.data.hierarchy import Hierarchy
from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table

MONTHS = pd.date_range("2020-01-01", periods=40, freq="MS")
GROUPS = ["region", "store"]


def make_sales():
    """Seven items whose own id implies a store and a region."""
    frame = pd.MultiIndex.from_product([range(7), MONTHS], names=["item_id", "date"]).to_frame(index=False)
    sales = np.random.default_rng(0).poisson(3 * (1 + frame["item_id"])).astype(float)
    return frame.assign(region=np.where(frame["item_id"] < 4, "north", "south"), store=frame["item_id"] // 2, y=sales)


def build_hierarchy(frame, future=None, **options):
    return Hierarchy.from_table(read_table(frame, ReadOptions(hierarchy=GROUPS, **options), future=future))


def assert_levels_add_up(forecast, column="predictions"):
    leaves = forecast[forecast["level"] == "item_id"]
    for depth, level in enumerate(["total", *GROUPS]):
        keys = [*GROUPS[:depth], "date"]
        sums = forecast[forecast["level"] == level].set_index(keys)[column].sort_index()
        pd.testing.assert_series_equal(sums, leaves.groupby(keys)[column].sum())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hierarchy") / "model"
    Forecaster(3, hierarchy=GROUPS, max_steps=0).fit(make_sales().query("date < '2022-06'")).save_pretrained(directory)
    return directory


def test_aggregates_are_sums_of_series_that_start_late_or_are_discontinued():
    data = make_sales().query("(item_id < 4 or date >= '2020-07') and (item_id != 1 or date < '2022')")
    table = build_hierarchy(data).table
    rows = table.get_keys(table.series.row_series_indices, table.series.row_positions).assign(
        y=table.series.values[:, 0]
    )
    assert_levels_add_up(rows, "y")
    assert rows.query("level == 'total'")["y"].tolist() == data.groupby("date")["y"].sum().tolist()


def test_a_late_report_is_unknown_and_not_zero():
    data = make_sales().assign(y=10.0).query("item_id != 0 or date < @MONTHS[-1]")
    hierarchy = build_hierarchy(data)
    last_rows = hierarchy.table.series.offsets[1:] - 1
    total, north, south = hierarchy.table.series.values[last_rows[:3], 0]
    assert (total, south) == (70, 30) and np.isnan(north)  # A quarter of the north would be imputed.
    assert hierarchy.complete_mask[last_rows[:3], 0].tolist() == [False, False, True]


def test_an_aggregate_has_the_mean_of_a_number_and_only_a_shared_category():
    data = make_sales().assign(price=lambda rows: 1.0 + rows["item_id"], event=lambda rows: rows["region"] + " fair")
    hierarchy = build_hierarchy(data.query("date < @MONTHS[-2]"), data[["item_id", "date", "price", "event"]])
    price, event = hierarchy.get_future_covariates(2)[:3, 0].T
    assert price.tolist() == [4, 2.5, 6]
    assert np.isnan(event[0]) and {event[1], event[2]} == {0, 1}


def test_reconciliation_equals_weighted_least_squares():
    hierarchy, generator = build_hierarchy(make_sales()), np.random.default_rng(1)
    summing = np.concatenate([np.eye(groups.max() + 1)[groups].T for groups in hierarchy.ancestors])
    means, variances = generator.normal(size=(len(summing), 5)), generator.uniform(0.1, 9, (len(summing), 5))
    reconciled = hierarchy.reconcile_forecasts(means, variances, np.zeros(means.shape, bool))
    for column in range(5):
        weighted = summing.T / variances[:, column]
        expected = summing @ np.linalg.solve(weighted @ summing, weighted @ means[:, column])
        np.testing.assert_allclose(reconciled[:, column], expected)

    means[-1], variances[-1] = 0, 0
    bounded = hierarchy.reconcile_forecasts(means, variances, np.ones(means.shape, bool))
    assert (bounded >= 0).all() and not bounded[-1].any()
    np.testing.assert_allclose(bounded, summing @ bounded[-7:])


def test_a_saved_model_keeps_its_hierarchy(checkpoint):
    forecaster = Forecaster.from_pretrained(checkpoint)
    forecast = forecaster.predict_df(make_sales())
    assert forecast["level"].value_counts().to_dict() == {"item_id": 21, "store": 12, "region": 6, "total": 3}
    assert_levels_add_up(forecast)
    assert forecast.query("level == 'total'")["predictions"].mean() == pytest.approx(84, rel=0.1)
    assert (forecast["0.1"] <= forecast["0.9"]).all()
    assert_levels_add_up(forecaster.predict_df(make_sales(), cumulative=True))
    assert "level" not in forecaster.predict_df(make_sales(), hierarchy=[])


def test_the_backtest_command_scores_each_level(checkpoint, command, tmp_path):
    data = make_sales().query("item_id != 6 or date >= @MONTHS[-5]")  # It starts after the second cutoff.
    data.to_csv(tmp_path / "in.csv", index=False)
    files = ["--metrics", tmp_path / "scores.csv", "--plot", tmp_path / "plot.png", "--plot-series", "north/1"]
    status, output, messages = command("backtest", tmp_path / "in.csv", "--model", checkpoint, *files)
    assert not status, messages
    forecast = pd.read_csv(io.StringIO(output))
    assert_levels_add_up(forecast)
    scores = pd.read_csv(tmp_path / "scores.csv").query("scope == 'level' and model == 'adaptive-scale'")
    errors = (forecast["predictions"] - forecast["actual"]).abs().groupby(forecast["level"]).mean()
    assert scores.set_index("level")["mae"].to_dict() == pytest.approx(errors.to_dict(), rel=1e-4)


def test_the_base_model_is_reconciled_without_training():
    data = make_sales().query("item_id != 1 or date < '2022'")
    with pytest.warns(UserWarning, match="1 series ended"):
        forecast = Forecaster.from_pretrained("base").predict_df(data, prediction_length=3, hierarchy=GROUPS)
    assert_levels_add_up(forecast)


def test_medians_and_conflicting_columns_are_refused():
    with pytest.raises(InputError, match="medians do not add up"):
        Forecaster(3, point="median").fit(make_sales(), hierarchy="region")
    with pytest.raises(InputError, match="medians do not add up"):
        Forecaster.from_pretrained("base", point="median").predict_df(
            make_sales(), prediction_length=3, hierarchy="region"
        )
    with pytest.raises(InputError, match="two roles"):
        Forecaster(3).fit(make_sales(), hierarchy="region", covariates="region")
    with pytest.raises(InputError, match="name of a result column"):
        Forecaster(3).fit(make_sales().rename(columns={"region": "level"}), hierarchy="level")
