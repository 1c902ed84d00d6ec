"""Rules about duplicates, gaps and sentinel values apply to each series, however large the rest of the table is."""

import logging

import numpy as np
import pandas as pd
import pytest

from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.data.schema import id_columns
from hf_ts.errors import InputError

DAYS = pd.date_range("2023-03-01", periods=120)


def build_panel(series_count, days=DAYS):
    frame = pd.MultiIndex.from_product([[f"s{i}" for i in range(series_count)], days], names=["shop", "date"])
    return frame.to_frame(index=False).assign(y=np.random.default_rng(0).integers(80, 120, len(frame)).astype(float))


@pytest.mark.parametrize("sample_rows", [200_000, 900])
@pytest.mark.parametrize("second_days", [DAYS, DAYS[-20:]], ids=["always", "recently"])
def test_a_second_item_in_one_shop_is_its_own_series(monkeypatch, sample_rows, second_days):
    monkeypatch.setattr(id_columns, "SAMPLE_ROWS", sample_rows)
    frame = pd.concat([build_panel(80).assign(line="tea"), build_panel(1, second_days).assign(line="jam", y=900.0)])
    table = read_table(frame.assign(weather=np.resize(["sun", "rain", "fog"], len(frame))))
    assert (list(table.ids.columns), len(table.series)) == (["shop", "line"], 81)
    assert table.series.values.sum() == frame["y"].sum()
    with pytest.raises(InputError, match=r"series shop='s0'.*id column was missed"):
        read_table(frame, ReadOptions(id_columns="shop"))


def test_a_few_exact_duplicates_in_one_series_are_merged():
    frame = build_panel(80)
    table = read_table(pd.concat([frame, frame[:10]]))
    np.testing.assert_array_equal(table.series.values[:, 0], frame["y"])


def test_an_hourly_series_among_daily_ones_is_refused_unless_aggregated():
    hourly = pd.DataFrame({"shop": "meter", "date": pd.date_range(DAYS[0], periods=240, freq="h"), "y": range(240)})
    frame = pd.concat([build_panel(200), hourly])
    with pytest.raises(InputError, match="finer than the frequency: series shop='meter'"):
        read_table(frame)
    table = read_table(frame, ReadOptions(freq="D", aggregate="sum"))
    np.testing.assert_array_equal(table.series.values[-10:, 0], np.arange(240).reshape(10, 24).sum(1))


@pytest.mark.parametrize("form", ["absent rows", "absent rows and one zero", "revenue", "empty cells"])
def test_a_slow_item_without_its_zero_days_requires_fill_missing(form):
    rng = np.random.default_rng(1)
    frame = build_panel(50)
    demand = rng.poisson(0.2, 120) * (19.99 if form == "revenue" else 1)
    frame.loc[:119, "y"] = np.where(demand == 0, np.nan, demand)
    frame.loc[[0, 119], "y"] = [0 if "zero" in form else 1, 1]
    frame = frame if form == "empty cells" else frame.dropna()
    with pytest.raises(InputError, match=r"series shop='s0'.*fill_missing='zero'"):
        read_table(frame)
    table = read_table(frame, ReadOptions(fill_missing="zero"))
    np.testing.assert_array_equal(table.series.values[1:119, 0], demand[1:119])


@pytest.mark.parametrize("absent_rows", [np.arange(30, 80), np.arange(5, 115, 9)], ids=["outage", "dropouts"])
def test_gaps_of_a_sensor_far_from_zero_are_masked(absent_rows):
    table = read_table(build_panel(50).drop(absent_rows))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(table.series.values)), absent_rows)


def test_gaps_in_a_series_that_records_its_zeros_are_masked():
    frame = build_panel(1).assign(y=np.resize([0.0, 2, 1, 0, 3], 120)).drop(np.arange(3, 117, 6))
    assert np.isnan(read_table(frame).series.values).sum() == 19


def test_a_refund_is_kept_only_in_a_series_that_has_the_sale():
    frame = build_panel(2)
    frame.loc[[10, 20, 130], "y"] = [999.99, -999.99, -999.99]
    values = read_table(frame, mask_sentinels=True).series.values[:, 0]
    np.testing.assert_array_equal(values[[10, 20, 130]], [999.99, -999.99, np.nan])


def test_a_pressure_of_999_does_not_protect_the_sentinel():
    frame = build_panel(1).assign(y=np.resize([999.0, 1004, 1011, -999], 120))
    assert np.nanmin(read_table(frame, mask_sentinels=True).series.values) == 999


def test_the_summary_is_logged_as_a_warning_only_if_values_changed(caplog):
    frame = build_panel(1)
    with caplog.at_level(logging.INFO, "hf_ts.data.reading"):
        tables = [read_table(each, mask_sentinels=True) for each in (frame, frame.replace(frame["y"][3], -9999))]
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", tables[0].summary),
        ("WARNING", tables[1].summary),
    ]
    assert "-9999 read as empty in 'y'" in tables[1].summary


def test_a_slow_item_with_many_returns_requires_fill_missing():
    slow_item = pd.DataFrame({"shop": "slow", "date": DAYS[np.arange(120) ** 2 % 13 < 2]})
    slow_item["y"] = np.resize([1, 2, -1, 1], len(slow_item))
    with pytest.raises(InputError, match=r"series shop='slow'.*fill_missing='zero'"):
        read_table(pd.concat([build_panel(50), slow_item]))
