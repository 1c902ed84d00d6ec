"""Empty cells, sentinel values and category levels of covariates, and the columns of the future table."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest

from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.data.schema.category_levels import hash_covariate_levels
from hf_ts.errors import InputError

DAYS = pd.date_range("2024-01-01", periods=66)
HISTORY = pd.DataFrame({"date": DAYS[:60], "y": np.arange(60.0)})
IS_EVENT = np.arange(66) % 9 == 7


def get_covariate(table, horizon=6):
    return np.concatenate([table.series.covariates[:, 0], table.get_future_covariates(horizon)[0, :, 0]])


def split_calendar(values):
    calendar = pd.DataFrame({"date": DAYS, "event": values})
    return HISTORY.merge(calendar), calendar[60:]


@pytest.mark.parametrize("mark", ["fair", "1", "yes", "x", "*"])
@pytest.mark.parametrize("horizon", [1, 6], ids=["no future event", "future event"])
def test_an_empty_cell_of_an_indicator_means_no(tmp_path, mark, horizon):
    history, future = split_calendar(np.where(IS_EVENT, mark, ""))
    history.to_csv(tmp_path / "history.csv", index=False)
    future[:horizon].to_csv(tmp_path / "future.csv", index=False)
    table = read_table(tmp_path / "history.csv", future=tmp_path / "future.csv")
    reloaded = read_table(tmp_path / "history.csv", future=tmp_path / "future.csv", trained=table.get_schema())
    for each in (table, reloaded):
        np.testing.assert_array_equal(get_covariate(each, horizon), IS_EVENT[: 60 + horizon])


def test_an_empty_cell_is_zero_in_a_sparse_discount_and_missing_in_a_measurement():
    discount = np.where(IS_EVENT, np.arange(66) / 100, np.nan)
    history, future = split_calendar(discount)
    np.testing.assert_array_equal(get_covariate(read_table(history, future=future)), np.nan_to_num(discount))
    past = read_table(history.assign(event=history["event"] * 0 + 1), ReadOptions(covariates="event"))
    assert past.covariates[0]["role"] == "past"
    for measurement in (np.where(IS_EVENT, np.nan, 9.99), np.where(np.arange(66) < 45, np.nan, np.arange(66))):
        history, future = split_calendar(measurement)
        np.testing.assert_array_equal(get_covariate(read_table(history, future=future)), measurement)


def test_a_sentinel_in_a_past_or_future_covariate_is_missing():
    history, future = split_calendar(np.where(IS_EVENT, -9999, np.arange(66.0)))
    table = read_table(history, future=future, mask_sentinels=True)
    np.testing.assert_array_equal(get_covariate(table), np.where(IS_EVENT, np.nan, np.arange(66)))


def test_a_calendar_that_covers_the_history_equals_a_manual_merge():
    history = pd.concat([HISTORY.assign(store="a"), HISTORY[10:].assign(store="b")])
    calendar = pd.DataFrame({"date": DAYS, "event": np.where(IS_EVENT, "fair", None), "price": np.arange(66) / 7})
    expected = read_table(history.merge(calendar), future=calendar[60:])
    for table in (
        read_table(history, future=calendar),
        read_table(history, future=calendar, trained=expected.get_schema()),
    ):
        assert table.covariates == expected.covariates
        np.testing.assert_array_equal(table.series.covariates, expected.series.covariates)
        np.testing.assert_array_equal(table.get_future_covariates(6), expected.get_future_covariates(6))


def test_a_calendar_of_all_days_serves_a_history_of_business_days():
    is_open = DAYS.day_of_week < 5
    table = read_table(HISTORY[is_open[:60]], future=pd.DataFrame({"date": DAYS, "rate": np.arange(66) + 0.5}))
    np.testing.assert_array_equal(get_covariate(table, 4), np.flatnonzero(is_open) + 0.5)


def test_a_future_column_that_would_have_no_effect_is_refused():
    history, future = split_calendar(IS_EVENT)
    with pytest.raises(InputError, match=r"no column 'price'.*covers only 0 of its 60"):
        read_table(history, future=future.assign(price=2.0))
    for options in (ReadOptions(), ReadOptions(covariates="event")):
        with pytest.raises(InputError, match="cannot use the future values of 'event'"):
            read_table(history, future=future, trained=read_table(history, options).get_schema())
    schema = read_table(history, future=future).get_schema()
    assert read_table(history, future=future.assign(y=1.0, remarks=np.nan), trained=schema).future is not None


@pytest.fixture(params=["two items", "one differing cell", "known"])
def contact_table(request):
    keys = pd.MultiIndex.from_product([["a", "b", "c"], ["tea", "jam"], DAYS], names=["store", "item", "date"])
    frame = keys.to_frame(index=False).assign(y=1.0, contact=lambda rows: rows["store"] + "-owner@example.org")
    if request.param == "one differing cell":
        frame.loc[5, "contact"] = "deputy@example.org"
    is_past = frame["date"] < DAYS[60]
    return frame[is_past], frame[~is_past] if request.param == "known" else None


def test_stored_levels_match_their_values_without_containing_them(contact_table):
    history, future = contact_table
    table = read_table(history, ReadOptions(covariates="contact"), future=future)
    plain = read_table(history, ReadOptions(covariates="contact", store_level_names=True), future=future)
    stored = json.dumps(table.get_schema())
    assert "a-owner@example.org" in plain.covariates[0]["levels"]
    assert "@" not in stored
    assert hashlib.sha256(b"a-owner@example.org").hexdigest()[:16] not in stored
    assert list(table.level_names["contact"].values()) == history["contact"].unique().tolist()

    migrated = {**plain.get_schema(), "covariates": hash_covariate_levels(plain.covariates)}
    assert hash_covariate_levels(migrated["covariates"]) == migrated["covariates"] == table.covariates
    for schema in (json.loads(stored), plain.get_schema()):
        np.testing.assert_array_equal(read_table(history, trained=schema).series.covariates, plain.series.covariates)
        assert np.isnan(read_table(history.assign(contact="new"), trained=schema).series.covariates).all()


def test_a_column_with_too_many_values_to_hash_is_refused():
    history, future = split_calendar(np.where(IS_EVENT, "fair", "none"))
    frame = pd.DataFrame({"y": 1.0, "event": [f"e{index}" for index in range(10_001)]})
    with pytest.raises(InputError, match="10,001 different values; the limit for this model is 10,000"):
        read_table(frame, trained=read_table(history, future=future).get_schema())


def test_one_value_has_different_digests_in_different_tables():
    first, second = (
        hash_covariate_levels([{"name": "x", "role": "known", "levels": ["a", other]}])[0]["levels"] for other in "bc"
    )
    assert first[0].rpartition("$")[2] != second[0].rpartition("$")[2]


def test_a_level_that_identifies_one_series_is_not_stored_despite_a_differing_cell():
    frame = pd.concat([HISTORY.assign(store=name, contact=f"{name}@example.org") for name in "abc"], ignore_index=True)
    frame.loc[5, "contact"] = "none"
    table = read_table(frame, ReadOptions(id_columns="store", covariates="contact", store_level_names=True))
    assert table.covariates[0]["levels"] == ["none"]


@pytest.mark.parametrize("form", ["other store has zeros", "one zero", "future only"])
def test_empty_cells_of_a_flag_mean_no_even_if_zeros_occur_elsewhere(form):
    flags = np.where(IS_EVENT, 1.0, np.nan)
    flags[{"one zero": [0], "future only": np.flatnonzero(~IS_EVENT[:60])}.get(form, [])] = 0
    history, future = (table.assign(store="a") for table in split_calendar(flags))
    if form == "other store has zeros":
        other_history, other_future = (table.assign(store="b") for table in split_calendar(IS_EVENT * 1.0))
        history, future = pd.concat([history, other_history]), pd.concat([future, other_future])
    table = read_table(history, future=future)
    np.testing.assert_array_equal(table.series.covariates[:60, 0], IS_EVENT[:60])
    np.testing.assert_array_equal(table.get_future_covariates(6)[0, :, 0], IS_EVENT[60:])


def test_an_empty_future_cell_of_a_flag_that_is_mostly_one_is_missing():
    history, future = split_calendar(np.append(~IS_EVENT[:60], [1, 1, np.nan, 1, 1, 1]))
    assert np.isnan(get_covariate(read_table(history, future=future))[62])


def test_future_values_of_a_target_are_refused():
    history, future = split_calendar(IS_EVENT * 1.0)
    history = history.rename(columns={"y": "sales"})
    schema = read_table(history).get_schema()
    assert schema["target_names"] == ["sales", "event"]
    with pytest.raises(InputError, match="future values of 'event', because it forecasts them"):
        read_table(history, future=future, trained=schema)


def test_a_new_future_value_of_a_static_covariate_is_refused():
    tables = [split_calendar(np.full(66, price)) for price in (3.0, 4.0)]
    history, future = (pd.concat([a.assign(store="a"), b.assign(store="b")]) for a, b in zip(*tables, strict=True))
    schema = read_table(history, ReadOptions(covariates="event")).get_schema()
    table = read_table(history, future=future[::-1], trained=schema)
    np.testing.assert_array_equal(table.get_future_covariates(1).ravel(), [3, 4])
    future.iloc[-1, future.columns.get_loc("event")] = 3.0
    with pytest.raises(InputError, match="future values of 'event', which differ from the history"):
        read_table(history, future=future, trained=schema)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.arange(66) // 63, "'event' changes only in the future"),
        (["tea", "jam"] * 32 + ["tea", "ham"], "1 future value of 'event' not seen in training"),
    ],
)
def test_a_future_value_without_precedent_is_reported(values, expected, caplog):
    history, future = split_calendar(values)
    read_table(history, future=future[:1])
    assert not caplog.records
    read_table(history, future=future)
    assert expected in caplog.text
