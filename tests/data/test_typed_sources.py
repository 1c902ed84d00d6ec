"""Index levels, Parquet directories, workbooks, GluonTS entries and the archive formats."""

import json
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from hf_ts.data.io.ts_reader import read_ts
from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.errors import InputError

DAYS = pd.date_range("2024-01-01", periods=10)
FRAME = pd.DataFrame({"date": DAYS, "y": np.arange(10) + 1.125})


@pytest.mark.parametrize("offset_days", [0, 10], ids=["overlapping", "consecutive"])
@pytest.mark.parametrize("keys", [["a", "b"], [7, 3], [("a", 1), ("a", 2)]], ids=str)
@pytest.mark.parametrize("is_indexed", [True, False])
def test_unnamed_index_levels_identify_series(offset_days, keys, is_indexed):
    frames = [FRAME, FRAME.assign(date=DAYS + pd.Timedelta(days=offset_days), y=500.0)]
    frames = [frame.set_index("date").rename_axis(None) for frame in frames] if is_indexed else frames
    table = read_table(pd.concat(frames, keys=keys))
    assert (table.series.lengths.tolist(), table.target_names) == ([10, 10], ["y"])
    np.testing.assert_array_equal(table.series.values[:, 0], [*FRAME["y"], *[500] * 10])


def test_an_unnamed_level_of_row_numbers_is_not_an_id():
    assert len(read_table(FRAME.set_index("date", append=True).swaplevel()).series) == 1


def test_an_unnamed_index_of_date_strings_is_the_time():
    assert read_table(pd.Series(1.0, DAYS.strftime("%Y-%m-%d"))).calendar.freq == "D"


@pytest.mark.parametrize("keys", [["007", "7", "10"], [7, 10]], ids=str)
def test_hive_partition_keys_keep_their_values(tmp_path, keys):
    for key in keys:
        (tmp_path / f"id={key}").mkdir()
        FRAME.to_parquet(tmp_path / f"id={key}" / "0.parquet")
    (tmp_path / "README.md").write_text("# Sales")
    assert sorted(read_table(tmp_path).ids["id"]) == sorted(keys)


def test_a_directory_with_a_dataset_card_gives_its_train_split(tmp_path):
    (tmp_path / "data").mkdir()
    FRAME[:7].to_parquet(tmp_path / "data" / "train.parquet")
    FRAME[7:].to_parquet(tmp_path / "data" / "test.parquet")
    assert read_table(tmp_path).series.lengths.tolist() == [10]
    (tmp_path / "README.md").write_text("# Sales")
    FRAME[9:].to_parquet(tmp_path / "data" / "unused.parquet")
    table = read_table(tmp_path)
    assert (table.series.lengths.tolist(), "split 'train'" in table.summary) == ([7], True)
    (tmp_path / "data" / "train.parquet").write_text("truncated")
    with pytest.raises(InputError, match="Cannot read"):
        read_table(tmp_path)


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_the_decimal_option_does_not_change_typed_numbers(tmp_path, decimal):
    decimals = FRAME.assign(y=[Decimal(str(value)) for value in FRAME["y"]])
    decimals.to_parquet(tmp_path / "table.parquet")
    FRAME.to_excel(tmp_path / "table.xlsx", index=False)
    for source in (decimals, FRAME.astype({"y": object}), tmp_path / "table.parquet", tmp_path / "table.xlsx"):
        np.testing.assert_array_equal(read_table(source, ReadOptions(decimal=decimal)).series.values, FRAME[["y"]])


def test_the_default_sheet_is_the_first_visible_one_with_cells(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for title, value in (("Lookup", 1), ("Sales", 2), ("Plan", 3)):
        sheet = workbook.create_sheet(title)
        for row in (["date", "y"], *([day, value] for day in DAYS)):
            sheet.append(row)
    workbook["Lookup"].sheet_state = "hidden"
    workbook.save(path)
    for sheet, value in ((None, 2), ("plan", 3), ("Lookup", 1)):
        assert read_table(path, ReadOptions(sheet=sheet)).series.values[0, 0] == value
    assert "sheet 'Sales'" in read_table(path).summary
    with pytest.raises(InputError, match=r"'Costs'.*'Sales', 'Plan'"):
        read_table(path, ReadOptions(sheet="Costs"))


def build_gluonts_entries(start=str):
    return [
        {
            "start": start(month),
            "target": np.arange(12.0) + index,
            "feat_static_cat": [index // 2],
            "feat_dynamic_real": np.arange(30.0).reshape(2, 15) * (index + 1),
        }
        for index, month in enumerate(["2020-01-01", "2020-03-01", "2021-01-01", "2021-01-01"])
    ]


@pytest.mark.parametrize("kind", ["periods", "frame", "arrow", "json lines"])
def test_gluonts_entries_keep_their_dates_and_covariates(tmp_path, kind):
    records = json.loads(json.dumps(build_gluonts_entries(), default=np.ndarray.tolist))
    (tmp_path / "data.json").write_text("\n".join(map(json.dumps, records)))
    source = {
        "periods": build_gluonts_entries(lambda month: pd.Period(month, "M")),
        "frame": pd.DataFrame(build_gluonts_entries(pd.Timestamp)),
        "arrow": pa.Table.from_pylist(records),
        "json lines": tmp_path / "data.json",
    }[kind]
    table = read_table(source, ReadOptions(freq=None if kind == "periods" else "M"))
    assert list(table.get_times(np.arange(3), 12)) == list(pd.to_datetime(["2021-01", "2021-03", "2022-01"]))
    assert [(each["name"], each["role"]) for each in table.covariates] == [
        ("feat_static_cat_0", "static"),
        ("feat_dynamic_real_0", "known"),
        ("feat_dynamic_real_1", "known"),
    ]
    np.testing.assert_array_equal(table.series.values[12:24, 0], np.arange(12) + 1)
    np.testing.assert_array_equal(table.series.covariates[12:24, 2], 2 * np.arange(15, 27))
    np.testing.assert_array_equal(table.get_future_covariates(3)[2], [[1, 36, 81], [1, 39, 84], [1, 42, 87]])


def test_a_two_dimensional_gluonts_target_has_one_channel_for_each_row():
    target = np.arange(20.0).reshape(2, 10)
    entry = {"start": "2024-01-01 06:00", "freq": "1H", "target": target, "past_feat_dynamic_real": target[:1]}
    table = read_table([entry])
    np.testing.assert_array_equal(table.series.values, target.T)
    assert (table.get_times(0, 10)[0], table.covariates[0]["role"]) == (pd.Timestamp("2024-01-01 16:00"), "past")
    assert "'start' gives dates only together with `freq`" in read_table([{"start": "2024", "target": [1, 2]}]).summary


def test_nan_strings_in_json_lines_are_missing_values(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"target": [1, "NaN", 2.5, null]}\n')
    np.testing.assert_array_equal(read_table(tmp_path / "data.jsonl").series.values[:, 0], [1, np.nan, 2.5, np.nan])


def test_a_tsf_file_is_dated_by_its_start_and_frequency(tmp_path):
    header = "# Comment\n@relation R\n@attribute name string\n@attribute begin date\n@frequency quarterly\n@data\n"
    (tmp_path / "data.tsf").write_text(header + "A:1990-04-01 00-00-00:5,?,7\nB:1990-07-01 00-00-00:8,9\n")
    table = read_table(tmp_path / "data.tsf")
    np.testing.assert_array_equal(table.series.values[:, 0], [5, np.nan, 7, 8, 9])
    assert table.get_keys(np.array([1]), np.array([2])).to_numpy().tolist() == [["B", pd.Timestamp("1991-01-01")]]
    (tmp_path / "data.tsf").write_text(header + "A:5,6\n")
    with pytest.raises(InputError, match=r"Line 7 .* 1 attributes"):
        read_table(tmp_path / "data.tsf")


def test_the_targets_of_a_regression_ts_file_are_not_class_labels(tmp_path):
    (tmp_path / "cases.ts").write_text("@targetLabel true\n@data\n1,2,3:0.25\n4,5,6:0.75\n")
    cases, labels = read_ts(tmp_path / "cases.ts")
    assert (cases.values.shape, labels) == ((6, 1), None)
    with pytest.raises(InputError, match="targets are numeric"):
        read_ts(tmp_path / "cases.ts", require_labels=True)
