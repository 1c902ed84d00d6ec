"""Files as people save them give the same series as the clean file."""

import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_ts.data.io import files
from hf_ts.data.io.ts_reader import read_ts
from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.errors import InputError

DAYS = pd.date_range("2024-01-20", periods=20)
CLEAN = pd.DataFrame(
    {"store": ["Süd"] * 20 + ["007"] * 20, "date": [*DAYS, *DAYS], "sales": np.arange(40) * 250.25 - 600}
)
TEXT = CLEAN.to_csv(index=False)


@pytest.fixture
def read_file(tmp_path):
    def read_file(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, ReadOptions(**options))

    return read_file


def assert_equals_clean_table(table):
    keys = table.get_keys(table.series.row_series_indices, table.series.row_positions)
    assert keys.to_numpy().tolist() == CLEAN[["store", "date"]].to_numpy().tolist()
    np.testing.assert_array_equal(table.series.values, CLEAN[["sales"]])


def build_daily_csv(cells, delimiter=","):
    return f"date{delimiter}value\n" + "".join(
        f"2024-01-{day:02}{delimiter}{cell}\n" for day, cell in enumerate(cells, 1)
    )


FILE_VARIANTS = {
    "semicolons and decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "cp1252": TEXT.encode("cp1252"),
    "gzip": gzip.compress(TEXT.encode()),
    "old Mac line ends": TEXT.replace("\n", "\r"),
    "titles": "Sales, by store\nExported,2024-03-01\n\n" + TEXT,
    "group names": "Where,,What\n" + TEXT,
    "units": TEXT.replace("sales\n", "sales\n,,EUR\n"),
    "empty rows": TEXT.replace("\n007", "\n,,\n\n007") + ",,\n\n",
    "total and footnote": TEXT + "Total,,171195\nSource: tills\n",
    "trailing separators": TEXT.replace("\n", ",\n"),
    "NUL padding": TEXT.replace("Süd", "Süd\0", 1),
    "spaces": TEXT.replace(",", " , "),
    "capitals": TEXT.replace("store,date,sales", "STORE,Date,Sales"),
    "no header": CLEAN.to_csv(index=False, header=False),
    "pandas index": CLEAN.to_csv(),
    "decomposed accent": TEXT.replace("ü", "u\u0308", 1),
    "remarks": CLEAN.assign(remarks=["ok", "late"] * 20).to_csv(index=False),
    "series in rows": CLEAN.set_index(["store", "date"])["sales"].unstack(sort=False).to_csv(),
}


@pytest.mark.parametrize("form", FILE_VARIANTS)
def test_a_file_reads_the_same_however_it_was_saved(read_file, form):
    assert_equals_clean_table(read_file(FILE_VARIANTS[form]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["a;b\n(1.5);€5\n", "€;b\n1;2\n", "a\n…\n", "Größe;°C\n1\u00a0234;½\n"])
def test_short_tables_with_symbols_are_decoded_exactly(text, encoding):
    assert files.decode_text(text.encode(encoding), "the table") == text


def test_every_kind_of_source_gives_the_same_series(tmp_path, monkeypatch):
    import datasets
    import polars as pl

    CLEAN.to_parquet(tmp_path / "sales.parquet")
    CLEAN.to_excel(tmp_path / "sales.xlsx", index=False, startrow=2)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    nested = CLEAN.rename(columns={"store": "id"}).groupby("id", sort=False).agg(list).reset_index()
    for source in (
        *(tmp_path / "sales.parquet", str(tmp_path / "sales.xlsx"), "-", pl.from_pandas(CLEAN)),
        *(CLEAN.set_index("date").rename_axis(None), CLEAN.set_index(["store", "date"])),
        *(datasets.Dataset.from_dict(frame.to_dict("list")) for frame in (CLEAN, nested)),
    ):
        assert_equals_clean_table(read_table(source))


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%m/%d/%y",
        "%Y/%m/%d 0:00",
        "%d %b %Y",
        "%d-%b-%y",
        "%A, %B %d, %Y",
    ],
)
def test_date_formats_are_inferred(read_file, date_format):
    assert_equals_clean_table(read_file(CLEAN.to_csv(index=False, date_format=date_format)))


@pytest.mark.parametrize(
    ("header", "rows", "last"),
    [
        ("when", ["1/13/2024 11:00 AM", "1/13/2024 12:00 PM", "1/13/2024 1:00 PM"], "2024-01-13 13:00"),
        ("when", ["13.01.2024 23:00", "14.01.2024", "14.01.2024 01:00"], "2024-01-14 01:00"),
        ("month", ["Nov-59", "Dec-59", "Jan-60"], "1960-01-01"),
        ("month", ["202311", "202312", "202401"], "2024-01-01"),
        ("period", ["2023-Q3", "2023-Q4", "2024-Q1"], "2024-01-01"),
        ("period", ["Q4 2023", "Q1 2024", "Q2 2024"], "2024-04-01"),
        ("week", ["2020-W52", "2020-W53", "2021-W01"], "2021-01-04"),
        ("date", ["45290", "45291", "45292"], "2024-01-01"),
        ("timestamp", ["45292", "45292.041667", "45292.083333"], "2024-01-01 02:00"),
        ("year,month", ["2023,Nov", "2023,Dec", "2024,Jan"], "2024-01-01"),
        ("year,month,day,hour", ["2024,2,29,22", "2024,2,29,23", "2024,3,1,0"], "2024-03-01"),
        ("Date,Time", ["13/01/2024,22:00", "13/01/2024,23:00", "13/01/2024,24:00"], "2024-01-14"),
        ("date,hour", ["2024-01-13,22", "2024-01-13,23", "2024-01-14,0"], "2024-01-14"),
    ],
)
def test_periods_times_of_day_and_split_dates_are_parsed(read_file, header, rows, last):
    table = read_file(f"{header},value\n" + "".join(f"{row},{number}.5\n" for number, row in enumerate(rows)))
    assert table.series.values.tolist() == [[0.5], [1.5], [2.5]]
    assert table.get_times(np.array([0]), np.array([2]))[0] == pd.Timestamp(last)


def test_day_and_month_order_is_inferred_from_spacing_or_requires_a_format(read_file):
    months = pd.DataFrame({"date": pd.date_range("2023", periods=24, freq="MS"), "y": 1.0})
    for date_format in ("%d/%m/%Y", "%m/%d/%Y"):
        assert read_file(months.to_csv(index=False, date_format=date_format)).calendar.freq == "MS"
    one_year = months[:12].to_csv(index=False, date_format="%d/%m/%Y")
    with pytest.raises(InputError, match=r"day and month.*`date_format` to '%d/%m/%Y'"):
        read_file(one_year)
    assert read_file(one_year, date_format="%m/%d/%Y").calendar.freq == "D"


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "12", "1,000,000"], [1234.5, 12, 1e6]),
        (["1.234,5", "0,5", "7"], [1234.5, 0.5, 7]),
        (["1\u00a0234,5", "2,25", "7"], [1234.5, 2.25, 7]),
        (["950", "987", "1.004"], [950, 987, 1004]),
        (["0.500", "1.234", "2.000"], [0.5, 1.234, 2]),
        (["(12.5)", "3.5-", "\u22121e3"], [-12.5, -3.5, -1000]),
        (["$1,200.50", "-$3", "12%"], [1200.5, -3, 12]),
        (["n/a", "#DIV/0!", "4"], [np.nan, np.nan, 4]),
    ],
)
def test_number_formats_are_inferred(read_file, cells, values):
    np.testing.assert_array_equal(read_file(build_daily_csv(cells, ";")).series.values[:, 0], values)


@pytest.mark.parametrize("text", [build_daily_csv(["1.234", "2.500"], ";"), build_daily_csv(['"1,234"', '"2,500"'])])
def test_an_ambiguous_decimal_mark_requires_the_option(read_file, text):
    with pytest.raises(InputError, match="`decimal="):
        read_file(text)
    assert {read_file(text, decimal=mark).series.values[0, 0] for mark in ".,"} == {1.234, 1234}


def test_one_column_with_decimal_commas_is_not_read_as_two(read_file):
    with pytest.raises(InputError, match="`decimal="):
        read_file("value\n1,5\n2,25\n3,5\n")
    assert read_file("value\n1,5\n2,25\n3,5\n", decimal=",").series.values.tolist() == [[1.5], [2.25], [3.5]]


def test_a_blank_line_in_a_single_column_is_a_missing_value(read_file):
    np.testing.assert_array_equal(read_file("1.5\n2\n\n4\n").series.values[:, 0], [1.5, 2, np.nan, 4])


@pytest.mark.parametrize("ids", [["NA", "null", "None"], ["1.1", "1.10", "1.100"], ["7", "07", "007"]])
def test_ids_stay_text(read_file, ids):
    rows = [f"{name},{day:%F},1\n" for name in ids for day in pd.date_range("2024", periods=120)]
    assert read_file("store,date,sales\n" + "".join(rows)).ids["store"].tolist() == ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("date,sales\n", "no data rows"),
        (build_daily_csv([1, "about 2", 3, 4]), "data row 2 of column 'value' holds 'about 2'"),
        (build_daily_csv([1, "2,3", 3, 4]), "has 3 cells"),
        (TEXT * 3 + "007,2024-03-01,1,2\n", "line 124"),
        (TEXT.replace("2024-01-21", "soon", 1), "holds 'soon'"),
        (TEXT.replace("2024-01-21", "2024-02-30", 1), "holds '2024-02-30'"),
        (TEXT.replace("2024-01-25", "", 1), "data row 6 of column 'date' is empty"),
        (TEXT.replace("Süd", "süd", 1), "'süd' and 'Süd'"),
        (gzip.compress(TEXT.encode())[:-20], "Cannot read"),
        (b"PAR1 cut short", "Cannot read"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_an_invalid_file_is_refused_with_its_cause(read_file, text, message):
    with pytest.raises(InputError, match=message):
        read_file(text)


def test_a_gzip_past_the_limit_is_refused(read_file, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match="limit"):
        read_file(gzip.compress(TEXT.encode()))


def test_only_what_cannot_be_a_mistyped_path_goes_to_the_hub(tmp_path, monkeypatch):
    import datasets

    requested_ids = []
    monkeypatch.setattr(datasets, "load_dataset", lambda name: requested_ids.append(name) or CLEAN)
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for path in ("sales", "dta/sales.csv", "data/sales", "./acme/sales", "a/b/c", Path("acme/sales")):
        with pytest.raises(InputError, match="no such file"):
            read_table(path)
    assert_equals_clean_table(read_table("acme/sales"))
    assert_equals_clean_table(read_table("hf://datasets/data/sales.v2"))
    assert requested_ids == ["acme/sales", "data/sales.v2"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 999),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    date_format=st.sampled_from(["%Y-%m-%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d %B %Y"]),
    column_order=st.permutations(["shop", "day", "a", "b"]),
)
def test_any_long_table_round_trips_through_a_shuffled_csv(
    tmp_path_factory, seed, delimiter, decimal, date_format, column_order
):
    rng = np.random.default_rng(seed)
    parts = []
    for number in range(rng.integers(2, 6)):
        days = pd.date_range("2024-01-01", periods=60)[rng.integers(0, 10) : rng.integers(30, 60)]
        a, b = rng.normal(0, 10.0 ** rng.integers(-2, 7), (2, len(days)))
        parts.append(
            pd.DataFrame(
                {"shop": f"0{number}", "day": days, "a": np.where(rng.random(len(a)) < 0.1, np.nan, a), "b": b}
            )
        )
    frame = pd.concat(parts, ignore_index=True)
    path = tmp_path_factory.getbasetemp() / "shuffled.csv"
    shuffled = frame.sample(frac=1, random_state=seed)[column_order]
    shuffled.to_csv(path, index=False, sep=delimiter, decimal=decimal, date_format=date_format)

    table = read_table(path)
    actual = table.get_keys(table.series.row_series_indices, table.series.row_positions)
    actual[table.target_names] = table.series.values
    pd.testing.assert_frame_equal(
        actual.sort_values(["shop", "day"], ignore_index=True)[frame.columns], frame, check_exact=True
    )
    assert table.ids["shop"].tolist() == shuffled["shop"].unique().tolist()


def test_ts_cases_may_differ_in_length_and_miss_values(tmp_path):
    text = "# comment\n@classLabel true up 1.0\n@data\n1,2,3:4,?,6:up\n7,8:9,10:1.0\n"
    (tmp_path / "cases.ts.gz").write_bytes(gzip.compress(text.encode()))
    cases, labels = read_ts(tmp_path / "cases.ts.gz")
    np.testing.assert_array_equal(cases.values, [[1, 4], [2, np.nan], [3, 6], [7, 9], [8, 10]])
    assert (cases.lengths.tolist(), labels) == ([3, 2], ["up", "1.0"])

    (tmp_path / "cases.ts").write_text("@classLabel false\n@data\n1,2:3,4\n")
    assert read_ts(tmp_path / "cases.ts")[1] is None
    (tmp_path / "cases.ts").write_text("@data\n1,2:3,4\n1,2\n")
    with pytest.raises(InputError, match=r"Line 3 .* 1 channels"):
        read_ts(tmp_path / "cases.ts")


def test_years_across_the_header_are_steps(read_file):
    table = read_file("country,1990,1991,1992,1993\nA,1.5,2,3,4\nB,,7,9,\n")
    assert table.get_keys(table.series.row_series_indices, table.series.row_positions).to_numpy().tolist() == [
        *(["A", year] for year in range(1990, 1994)),
        *(["B", year] for year in (1991, 1992)),
    ]


def test_a_date_format_finds_a_time_column_that_looks_like_numbers(read_file):
    table = read_file("when,value\n31012024,1\n01022024,2\n", date_format="%d%m%Y")
    assert table.get_times(np.array([0]), np.array([2]))[0] == pd.Timestamp("2024-02-02")


def test_a_corrupt_file_is_read_or_refused_with_a_message(tmp_path):
    texts = [
        "store,date,y\n" + "".join(f"{store},2024-0{month}-01,{month}.5\n" for store in "ab" for month in (1, 2, 3)),
        "year,month,day,hour,v\n2024,1,1,0,1\n2024,1,1,1,2\n2024,1,1,2,2\n",
        "d;t;v\n13.01.2024;10:00;1,5\n13.01.2024;11:00;2\n",
    ]
    insertions = [*',\n";-. 90e\r:/T²', "", "inf", "NA", "9" * 20, "+01:00"]
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "damaged.csv", set()
    for text in texts * 60:
        index = rng.integers(len(text))
        path.write_text(text[:index] + rng.choice(insertions) + text[index + rng.choice([0, 1, 3, 12]) :], "utf-8")
        try:
            table = read_table(path)
        except InputError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        last, next_time = (table.get_times(np.array([0]), table.series.lengths[:1] + step)[0] for step in (-1, 0))
        assert next_time > last
        assert not np.isinf(table.series.values).any()
    assert outcomes == {"read", "refused"}
