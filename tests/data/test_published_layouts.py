"""Headers, time fields and calendars of public exports give the series that pandas computes independently."""

import numpy as np
import pandas as pd
import pytest

from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.errors import InputError


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "table.csv").write_text(text, "utf-8")
        return read_table(tmp_path / "table.csv", ReadOptions(**options))

    return read_text


def assert_continues(table, times, length):
    """Check that the first series is 0, 1, 2, ... at `times[:length]`, and continues with the other `times`."""
    np.testing.assert_array_equal(table.series.values[:, 0], np.arange(length))
    assert list(table.get_times(0, np.arange(len(times)))) == list(times)


@pytest.mark.parametrize(
    ("header", "date_format", "freq", "length"),
    [
        ("period", "%G%V", "W-MON", 70),
        ("sold", "%G%V", "W-MON", 70),
        ("week", "%G%V", "W-MON", 8),
        ("week", "202 0%V", "W-MON", 8),
        ("sold", "%Y%m", "MS", 30),
        ("date", "%Y%j", "D", 400),
        ("Year,DOY", "%Y,%j", "D", 400),
        ("year,day", "%Y,%j", "D", 400),
        ("year,month,week", "%G,%m,%V", "W-MON", 70),
        ("month,day", "%Y-%m,%Y-%m-%d", "D", 70),
        ("date,utc", "%Y-%m-%d,%Y-%m-%d %H:%M", "h", 70),
    ],
)
def test_numeric_and_redundant_time_fields_give_dates(read_text, header, date_format, freq, length):
    times = pd.date_range("2020-01-01", periods=length + 3, freq=freq)
    rows = [f"{time:{date_format}},{value}.0\n" for value, time in enumerate(times[:length])]
    assert_continues(read_text(f"{header},y\n" + "".join(rows)), times, length)


def test_a_counter_and_a_load_timestamp_are_not_selected_as_the_time(read_text):
    assert not read_text("order,y\n" + "".join(f"{202301 + n},1.5\n" for n in range(40))).calendar.is_dated
    days = pd.date_range("2024-01-01", periods=30).repeat(2)
    loaded_at = days + pd.to_timedelta(np.random.default_rng(0).integers(0, 80_000, 60), unit="s")
    frame = pd.DataFrame({"shop": ["a", "b"] * 30, "date": days, "loaded_at": loaded_at, "y": 1.0})
    assert read_table(frame).time_column == "date"


def test_week_53_outside_iso_selects_a_numbering_that_has_it(read_text):
    weeks = [(2025, week) for week in range(45, 54)] + [(2026, week) for week in range(1, 9)]
    table = read_text("year,week,y\n" + "".join(f"{year},{week},{n}\n" for n, (year, week) in enumerate(weeks)))
    assert_continues(table, pd.date_range("2025-11-02", periods=20, freq="W-SUN"), 17)


def test_period_numbers_count_from_local_midnight_across_clock_changes():
    times = pd.date_range("2024-10-25", periods=48 * 5, freq="30min", tz="Europe/London")
    frame = pd.DataFrame({"date": times.date, "y": np.arange(240)})
    frame["trading_period"] = frame.groupby("date").cumcount() + 1
    options = ReadOptions(timezone="Europe/London")
    table = read_table(frame[:194].assign(price=1.0), options, future=frame[194:197].assign(price=[4.0, 5, 6]))
    assert_continues(table, times, 194)
    assert table.get_future_covariates(3).ravel().tolist() == [4, 5, 6]


SESSIONS = {
    "bh": lambda t: (t.day_of_week < 5) & (t.hour >= 9) & (t.hour < 17) & (t.minute == 0),
    "30min Mon-Fri 09:00-11:30,Mon-Fri 13:00-14:30": lambda t: (t.day_of_week < 5) & t.hour.isin([9, 10, 11, 13, 14]),
    "30min Mon-Fri 08:00-17:30,Sat 08:00-11:30": lambda t: (
        (t.hour >= 8) & (t.hour < np.array([18] * 5 + [12, 0])[t.day_of_week])
    ),
    "h Mon-Fri 00:00-23:00": lambda t: (t.day_of_week < 5) & (t.minute == 0),
}


@pytest.mark.parametrize("freq", SESSIONS)
@pytest.mark.parametrize("timezone", [None, "America/New_York"])
def test_opening_hours_continue_with_the_next_open_slots(freq, timezone):
    times = pd.date_range("2024-02-21", "2024-04-10", freq="30min")
    times = times[SESSIONS[freq](times)].tz_localize(timezone)
    length = len(times) * 3 // 4
    frame = pd.DataFrame({"ds": times[:length], "y": np.arange(length)})
    table = read_table(frame)
    assert table.calendar.freq == freq
    assert_continues(table, times, length)
    assert_continues(read_table(frame[:2], ReadOptions(freq=freq)), times, 2)
    assert_continues(read_table(frame[:12], trained=table.get_schema()), times, 12)
    holiday_mask = frame["ds"].dt.day == 29
    np.testing.assert_array_equal(read_table(frame[~holiday_mask]).present, ~holiday_mask)


def test_business_hours_equal_pandas_and_have_a_daily_and_a_weekly_season():
    times = pd.date_range("2024-01-03", periods=100, freq="bh")
    frame = pd.DataFrame({"ds": times[:60], "y": np.arange(60)})
    assert_continues(table := read_table(frame), times, 60)
    assert table.calendar.season_lengths == [8, 40]
    hourly = read_table(frame, ReadOptions(freq="h", fill_missing="mask"))
    assert read_table(frame, ReadOptions(fill_missing="zero")).calendar.freq == "h"
    assert read_table(frame, trained=hourly.get_schema()).calendar.freq == "h"


@pytest.mark.parametrize("seed", range(5))
def test_random_gaps_and_outages_are_not_opening_hours(seed):
    times = pd.date_range("2024-01-01", periods=24 * (4 + 5 * seed), freq="h")
    is_present = np.random.default_rng(seed).random(len(times)) < 0.8
    is_present[30:60] = False
    assert read_table(pd.DataFrame({"ds": times[is_present], "y": 0.0})).calendar.freq == "h"


@pytest.mark.parametrize("weeks", [(4, 4, 5), (4, 5, 4), (5, 4, 4)], ids=str)
def test_fiscal_periods_continue_their_pattern_after_a_53rd_week(weeks):
    lengths = np.resize(weeks, 40)
    lengths[11] += 1
    times = pd.Timestamp("2019-02-03") + pd.to_timedelta(7 * np.append(0, lengths.cumsum()), unit="D")
    table = read_table(pd.DataFrame({"ds": times[:32], "y": np.arange(32)}))
    assert_continues(table, times, 32)
    assert table.calendar.season_lengths == [12]


@pytest.mark.parametrize(("freq", "expected"), [("D", 365.2425), ("B", 260.89), ("2W", 26.089), ("QS", 4), ("h", None)])
def test_selected_series_keep_their_wall_clock_days(freq, expected):
    times = pd.date_range("2024-01-01", periods=40, freq=freq)
    frame = pd.DataFrame({"id": ["a"] * 30 + ["b"] * 20, "ds": [*times[:30], *times[10:30]], "y": 1.0})
    table = read_table(frame, ReadOptions(timezone="Asia/Tokyo"))
    days = table.series.select(np.array([1, 0])).get_wall_clock_days(np.array([[0], [1]]), np.array([0, 25]))
    np.testing.assert_allclose(days.ravel(), (times[[10, 35, 0, 25]] - pd.Timestamp(0)) / pd.Timedelta(days=1))
    assert table.calendar.year_length == (expected and pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize(
    ("freq", "row_format", "column_format"), [("MS", "%Y", "%B"), ("MS", "%b", "%Y"), ("4h", "%Y-%m-%d", "%H:%M")]
)
def test_columns_that_subdivide_the_period_of_a_row_form_one_series(read_text, freq, row_format, column_format):
    times = pd.date_range("2020-01-01", periods=43, freq=freq)
    keys = pd.MultiIndex.from_arrays([times[:40].strftime(row_format), times[:40].strftime(column_format)])
    frame = pd.Series(np.arange(40.0), keys).unstack(sort=False).rename_axis("When")
    assert_continues(read_text(frame.assign(Annual=frame.sum(axis=1)).to_csv()), times, 40)


@pytest.mark.parametrize("suffix", ["", ","], ids=["plain", "trailing comma"])
@pytest.mark.parametrize("name_format", ["{}", "{0} [YR{0}]", "X{}"])
@pytest.mark.parametrize("years", [range(2001, 2006), range(1980, 2005, 5), range(2005, 2000, -1)], ids=str)
def test_a_header_of_years_is_not_a_series(read_text, suffix, name_format, years):
    header = ",".join(["area", "measure", *map(name_format.format, years)])
    lines = ["Source,Office", "", header, "A,cows,,,,,", "B,cows,1,2,3,4,5", "B,hens,6,7,8,9,10", "C,cows,5,5,5,5,6"]
    table = read_text("".join(f"{line}{suffix}\n" for line in lines))
    assert table.ids.to_numpy().tolist() == [["B", "cows"], ["B", "hens"], ["C", "cows"]]
    assert dict(zip(table.get_times(1, np.arange(5)), table.series.values[5:10, 0], strict=True)) == dict(
        zip(years, range(6, 11), strict=True)
    )


@pytest.mark.parametrize(
    "text", ["y\n0\n1.5\n2\n", "a,b,c\n0,1,2\n5,3,9\n1,1,1\n", "a,b,c\n2001,2002,2003\n5,3,9\n1,1,1\n"]
)
def test_a_first_data_row_that_counts_upward_is_not_a_header(read_text, text):
    assert read_text(text).series.lengths.tolist() == [3]


def test_a_final_total_is_skipped_unless_it_continues_a_series(read_text):
    table = read_text("item,2001,2002,2003\na,1,2,4\nb,5,7,7\nTotal,6,9,11\n")
    assert (table.ids["item"].tolist(), "skipped 1 row below" in table.summary) == (["a", "b"], True)
    rows = [f"{item},2024-01-0{day},1\n" for day in range(1, 6) for item in ("a", "Total")]
    assert read_text("item,date,y\n" + "".join(rows)).series.lengths.tolist() == [5, 5]


def test_an_empty_part_of_a_composite_id_and_mixed_year_lengths_are_read(read_text):
    header = "state,country,1/30/21,1/31/21,02-01-2021,02-02-2021\n"
    table = read_text(header + ",A,1,2,3,4\nNorth,B,5,6,7,8\nSouth,B,5,6,7,9\n,C,1,1,1,2\n")
    assert table.ids.to_numpy().tolist() == [["", "A"], ["North", "B"], ["South", "B"], ["", "C"]]
    assert table.get_times(0, 4)[0] == pd.Timestamp("2021-02-03")
    rows = [f"{shop},tea,2024-01-0{day},1\n" for shop in "ab" for day in range(1, 6)] + [",tea,2024-01-06,1\n"]
    with pytest.raises(InputError, match="data row 11 of column 'shop' is empty"):
        read_text("shop,item,date,y\n" + "".join(rows), id_columns=["shop", "item"])


@pytest.mark.parametrize("header_prefix", ["", "# "])
def test_comment_lines_are_skipped(read_text, header_prefix):
    comments = "# Terms, conditions, notes, and more\n#\n" * 80
    table = read_text(f"{comments}{header_prefix}date,flow\n2024-01-01,0\n2024-01-02,1\n2024-01-03,2\n# End, final\n")
    assert (table.target_names, table.series.values[:, 0].tolist()) == (["flow"], [0, 1, 2])


def test_placeholders_flags_and_censored_values_are_read_and_counted(read_text):
    cells = ["4", "…", "***", ":", ": c", "5.5 p", "6 be", "7 (r)", "8*", "<1", "> 90"]
    table = read_text("date\tv\n" + "".join(f"2024-01-{day:02}\t{cell}\n" for day, cell in enumerate(cells, 1)))
    np.testing.assert_array_equal(table.series.values[:, 0], [4, *[np.nan] * 4, 5.5, 6, 7, 8, 0.5, 90])
    assert "4 cells read without a status flag; 1 cell of the form '<x'" in table.summary
    for cell in ("2 k", "2 M", "2 B", "2 bn"):
        with pytest.raises(InputError, match="not a number"):
            read_text(f"date,v\n2024-01-01,1\n2024-01-02,{cell}\n2024-01-03,3\n")


@pytest.mark.parametrize(
    "header",
    [
        "Field,in,in,out,out\nSite,A,B,A,B\nDay,,,,\n",
        "Day,in,in,out,out\n,A,B,A,B\n",
        "Report\n,in,,out,\nDay,A,B,A,B\n",
    ],
)
def test_header_levels_are_joined(read_text, header):
    table = read_text(header + "".join(f"2024-01-0{day},1,2,3,4\n" for day in range(1, 9)))
    assert (table.time_column, table.target_names) == ("Day", ["in_A", "in_B", "out_A", "out_B"])
    assert table.series.values.tolist() == [[1, 2, 3, 4]] * 8
