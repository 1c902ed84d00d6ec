"""Column roles, gaps, repeats and covariates."""

import json

import numpy as np
import pandas as pd
import pytest

from hf_ts.data import grid
from hf_ts.data.limits import MAX_HORIZON, check_horizon
from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.errors import InputError

DAYS = pd.date_range("2024-01-01", periods=60)


def build_panel(days=DAYS[:50], **ids):
    frame = pd.MultiIndex.from_product([*ids.values(), days], names=[*ids, "date"]).to_frame(index=False)
    return frame.assign(sales=np.arange(1.0, len(frame) + 1))


def read_frame(frame, future=None, trained=None, **options):
    return read_table(frame, ReadOptions(**options), future=future, trained=trained)


@pytest.mark.parametrize("names", [("unique_id", "ds", "y"), ("item_id", "timestamp", "target")])
def test_nixtla_and_chronos_names_need_no_options(names):
    table = read_frame(build_panel(store=[5, 3]).set_axis(names, axis=1).assign(price=2.5))
    assert (table.ids.to_dict("list"), table.time_column, table.target_names) == (
        {names[0]: [5, 3]},
        names[1],
        [names[2]],
    )
    assert "left out 'price'" in table.summary


@pytest.mark.parametrize("ids", [{"branch": [12, 7]}, {"store": [1, 2], "color": ["red", "blue"]}, {"store": ["one"]}])
def test_ids_are_the_columns_that_distinguish_rows_of_one_time(ids):
    frame = build_panel(**ids)
    table = read_frame(frame.assign(weather=np.resize(["sun", "rain", "fog"], len(frame))))
    pd.testing.assert_frame_equal(table.ids, frame[list(ids)].drop_duplicates(ignore_index=True))
    assert table.target_names == ["sales"]


def test_counts_under_an_id_like_name_stay_targets_and_row_numbers_do_not():
    counts = np.random.default_rng(0).integers(1, 5, (2, 60))
    table = read_frame(pd.DataFrame({"No": range(1, 61), "date": DAYS, "store": counts[0], "online": counts[1]}))
    assert (table.target_names, len(table.ids.columns)) == (["store", "online"], 0)


def test_a_table_without_times_is_read_in_row_order():
    frame = pd.DataFrame({"case": list("ababab"), "T": [3.5, 1, 4, 1, 5, 9], "kind": list("xyxyxy")})
    table = read_frame(frame, label_column="kind")
    assert (table.series.values[:, 0].tolist(), table.labels) == ([3.5, 4, 5, 1, 1, 9], ["x", "y"])
    assert table.get_keys(np.array([1]), np.array([3])).to_dict("list") == {"case": ["b"], "step": [3]}
    with pytest.raises(InputError, match="several labels for series case='a'"):
        read_frame(frame.assign(kind=list("xyyyxy")), label_column="kind")


def test_a_series_of_three_points_among_long_ones_keeps_its_own_dates():
    table = read_frame(pd.concat([build_panel(DAYS, town=["long"]), build_panel(DAYS[10:13], town=["short"])]))
    assert (table.series.lengths.tolist(), (table.starts - table.starts[0]).tolist()) == ([60, 3], [0, 10])
    assert table.get_times(np.array([1]), np.array([3]))[0] == DAYS[13]
    assert "1 series ended early" in table.summary


def test_missing_last_values_stay_part_of_the_series():
    frame = build_panel(store=["a", "b"])
    frame.loc[47:49, "sales"] = np.nan
    table = read_frame(frame)
    assert table.series.lengths.tolist() == [50, 50]
    np.testing.assert_array_equal(table.series.values[:, 0], frame["sales"])


@pytest.mark.parametrize(
    ("rows", "value", "message"),
    [
        (slice(50, 99), np.nan, "missing in series store='b'"),
        (52, np.inf, "infinite in series store='b' at 2024-01-03"),
    ],
)
def test_an_all_missing_series_and_an_infinite_value_are_named(rows, value, message):
    frame = build_panel(store=["a", "b"])
    frame.loc[rows, "sales"] = value
    with pytest.raises(InputError, match=message):
        read_frame(frame)


def test_a_rare_duplicate_is_merged_and_frequent_ones_report_a_missed_id():
    frame = build_panel().assign(note=np.resize(["x", "y", "z"], 50))
    table = read_frame(pd.concat([frame, frame[4:5].assign(sales=7.0, note="x")]))
    assert (table.series.values[4, 0], len(table.series.values)) == (6, 50)
    assert "1 repeated timestamp merged" in table.summary
    doubled = pd.concat([build_panel(), build_panel()])
    with pytest.raises(InputError, match="id column was missed"):
        read_frame(doubled)
    np.testing.assert_array_equal(read_frame(doubled, aggregate="sum").series.values[:, 0], 2 * frame["sales"])


def test_many_absent_rows_without_any_zero_require_fill_missing():
    frame = build_panel(store=["a", "b"])
    is_kept = (np.arange(100) % 4 != 3) & (np.arange(100) < 97)
    with pytest.raises(InputError, match=r"fill_missing='zero'.*fill_missing='mask'"):
        read_frame(frame[is_kept])
    zeros = read_frame(frame[is_kept], fill_missing="zero")
    np.testing.assert_array_equal(zeros.series.values[:, 0], frame["sales"].where(is_kept, 0))
    masked = read_frame(frame[is_kept], fill_missing="mask")
    np.testing.assert_array_equal(masked.series.values[:, 0], frame["sales"].where(is_kept)[:97])
    np.testing.assert_array_equal(
        read_frame(frame[is_kept], trained=zeros.get_schema()).series.values, zeros.series.values
    )


def test_limits_refuse_before_allocating(monkeypatch):
    with pytest.raises(InputError, match="prediction_length"):
        check_horizon(MAX_HORIZON + 1)
    with pytest.raises(InputError, match="result rows"):
        check_horizon(MAX_HORIZON, 100_000)
    monkeypatch.setattr(grid, "MAX_ADDED_CELLS", 9)
    with pytest.raises(InputError, match="would add 10 rows"):
        read_frame(build_panel().drop(range(20, 30)), fill_missing="mask")


@pytest.fixture
def shops():
    frame = build_panel(DAYS, store=["st-a", "st-b", "st-c"])
    frame = frame.assign(
        promo=np.resize(["none", "tv", "flyer", "none", "none", "tv", "none"], 180),
        visits=frame["sales"] * 2,
        region=frame["store"].map({"st-a": "east", "st-b": "east", "st-c": "only-st-c"}),
    )
    return frame[frame["date"] < DAYS[50]], frame.loc[frame["date"] >= DAYS[50], ["store", "date", "promo"]]


def test_covariates_get_their_roles_and_future_values(shops):
    history, future = shops
    table = read_frame(
        history.drop(49 + 60 - 3),
        future.sample(frac=1, random_state=0),
        covariates=["visits", "region"],
        store_level_names=True,
    )
    assert table.target_names == ["sales"]
    assert table.covariates == [
        {"name": "promo", "role": "known", "levels": ["flyer", "none", "tv"]},
        {"name": "visits", "role": "past", "levels": None},
        {"name": "region", "role": "static", "levels": ["east"]},
    ]
    np.testing.assert_array_equal(table.series.covariates[96], [np.nan, np.nan, 0])
    values = table.get_future_covariates(10)
    np.testing.assert_array_equal(values[..., 0].ravel(), future["promo"].map({"flyer": 0, "none": 1, "tv": 2}))
    np.testing.assert_array_equal(values[:, -1, 1:], [[np.nan, 0], [np.nan, 0], [np.nan, np.nan]])


def test_a_missing_future_row_is_named(shops):
    history, future = shops
    with pytest.raises(InputError, match="no row for series store='st-b' at 2024-02-22"):
        read_frame(history, future.drop(60 + 52)).get_future_covariates(5)
    with pytest.raises(InputError, match="several values of 'promo'"):
        read_frame(history, future.drop(columns="store"))


def test_a_future_without_ids_holds_for_every_series(shops):
    holidays = pd.DataFrame({"date": DAYS, "holiday": np.arange(60) == 51})
    table = read_frame(shops[0].assign(holiday=0), holidays, targets="sales")
    assert table.get_future_covariates(3)[..., 0].tolist() == [[0, 1, 0]] * 3


def test_the_schema_contains_no_id(shops):
    history = shops[0].assign(alias=shops[0]["store"])
    table = read_frame(history, shops[1], id_columns="store", covariates=["alias", "region"])
    assert "st-" not in json.dumps(table.get_schema())
    with pytest.raises(InputError, match="two roles"):
        read_frame(history, id_columns="store", covariates="store")


def test_a_later_table_is_encoded_as_the_training_table_was(shops):
    history, future = shops
    schema = json.loads(json.dumps(read_frame(history, future, covariates="visits").get_schema()))
    new_table = history[:3].assign(promo=["tv", "radio", "tv"], extra=1.0).iloc[:, ::-1]
    table = read_frame(new_table, trained=schema)
    assert table.target_names == ["sales"]
    np.testing.assert_array_equal(table.series.covariates, [[2, 2], [np.nan, 4], [2, 6]])
    with pytest.raises(InputError, match="future_df"):
        table.get_future_covariates(2)
    with pytest.raises(InputError, match="no column 'visits'"):
        read_frame(new_table.drop(columns="visits"), trained=schema)


def test_a_table_with_other_columns_is_read_for_a_trained_model():
    schema = read_frame(build_panel(store=["a", "b"])).get_schema()
    table = read_frame(pd.DataFrame({"load": 1.0, "wind": 2.0}, index=DAYS), trained=schema)
    assert (table.target_names, table.time_column) == (["load", "wind"], "timestamp")


def test_reading_does_not_modify_the_frame():
    frame = build_panel(store=["a"]).replace(3.0, np.nan)
    before = frame.copy()
    read_frame(frame, fill_missing="zero")
    pd.testing.assert_frame_equal(frame, before)


def test_a_wide_tables_column_that_ended_early_is_counted():
    frame = pd.DataFrame({"date": DAYS, "new": np.arange(60.0), "old": np.where(np.arange(60) < 20, 1.0, np.nan)})
    assert "1 target ended early" in read_frame(frame).summary
    assert "ended early" not in read_frame(frame[:20]).summary


def test_a_discontinued_series_without_future_rows_is_named_as_such():
    frame = build_panel(store=["open", "closed"]).assign(promotion=lambda rows: rows["sales"] % 2)
    table = read_frame(frame[:-20], future=pd.DataFrame({"date": DAYS[50:], "promotion": 1}))
    with pytest.raises(InputError, match=r"store='closed' at 2024-01-31.*ended before the others"):
        table.get_future_covariates(3)
