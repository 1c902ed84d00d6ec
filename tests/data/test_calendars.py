"""Future timestamps continue the input's own calendar; pandas' offsets are the independent reference."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.errors import InputError

FREQUENCIES = [
    *(
        "100ms",
        "s",
        "30s",
        "min",
        "7min",
        "15min",
        "h",
        "6h",
        "D",
        "3D",
        "30D",
        "4W-THU",
        "B",
        "W-MON",
        "W-SUN",
        "2W-FRI",
    ),
    *("SMS", "SME", "MS", "ME", "2MS", "BME", "BMS", "QS-JAN", "QE-DEC", "QS-FEB", "YS-JAN", "YE-JUN"),
    *("WOM-1MON", "WOM-3FRI", "WOM-4SUN", "LWOM-THU"),
]


def read_times(times, **options):
    return read_table(pd.DataFrame({"ds": times, "y": np.arange(1.0, len(times) + 1)}), ReadOptions(**options))


def get_next_times(table, count, series=0):
    return list(table.get_times(np.full(count, series), table.series.lengths[series] + np.arange(count)))


def to_timestamps(*texts, tz=None):
    return [pd.Timestamp(text, tz=tz) for text in texts]


@pytest.mark.parametrize("freq", FREQUENCIES)
@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(day=st.integers(-9_000, 25_000), length=st.integers(30, 70), seed=st.integers(0, 99))
def test_shuffled_rows_with_gaps_are_restored_to_their_calendar(freq, day, length, seed):
    times = pd.date_range(pd.Timestamp(day, unit="D").as_unit("us"), periods=length + 15, freq=freq)
    rng = np.random.default_rng(seed)
    gaps = rng.choice(np.arange(1, length - 1), 3, replace=False)
    rows = rng.permutation(np.setdiff1d(np.arange(length), gaps))
    table = read_table(pd.DataFrame({"ds": times[rows], "y": rows}))

    expected = np.arange(float(length))
    expected[gaps] = np.nan
    np.testing.assert_array_equal(table.series.values[:, 0], expected)
    np.testing.assert_array_equal(table.present, ~np.isnan(expected))
    assert table.calendar.freq == freq
    assert get_next_times(table, 15) == list(times[length:])


@pytest.mark.parametrize("freq", FREQUENCIES)
def test_a_named_frequency_continues_a_single_row(freq):
    times = pd.date_range("2023-11-20", periods=6, freq=freq)
    assert get_next_times(read_times(times[:1], freq=freq), 5) == list(times[1:])


@pytest.mark.parametrize(
    ("freq", "seasons"),
    [
        ("h", [24, 168]),
        ("15min", [96, 672]),
        ("D", [7]),
        ("B", [5]),
        ("W", [52]),
        ("MS", [12]),
        ("QE", [4]),
        ("YS", []),
    ],
)
def test_season_lengths_follow_the_frequency(freq, seasons):
    assert read_times(pd.date_range("2020", periods=30, freq=freq)).calendar.season_lengths == seasons


def test_month_ends_continue_through_february():
    assert get_next_times(read_times(["2023-10-31", "2023-11-30", "2023-12-31"]), 3) == to_timestamps(
        "2024-01-31", "2024-02-29", "2024-03-31"
    )
    assert get_next_times(read_times(["2022-12-31", "2023-01-31", "2023-02-28"]), 2) == to_timestamps(
        "2023-03-31", "2023-04-30"
    )


def test_the_thirtieth_of_each_month_returns_after_february():
    assert get_next_times(read_times(["2022-12-30", "2023-01-30", "2023-02-28"]), 2) == to_timestamps(
        "2023-03-30", "2023-04-30"
    )


@pytest.mark.parametrize("start", ["2024-03-29", "2024-10-25"])
@pytest.mark.parametrize("length", [40, 80])
@pytest.mark.parametrize("form", ["aware", "offsets", "wall clock", "wall clock, newest first"])
def test_hourly_data_crosses_a_clock_change_without_gap_or_repeat(start, length, form):
    times = pd.date_range(start, periods=length + 30, freq="h", tz="Europe/Berlin")
    column = {"aware": times, "offsets": times.map(pd.Timestamp.isoformat)}.get(form, times.tz_localize(None))
    frame = pd.DataFrame({"ds": column[:length], "y": np.arange(length)})
    options = ReadOptions(timezone="Europe/Berlin" if "wall" in form else None)
    table = read_table(frame[::-1] if "newest" in form else frame, options)
    np.testing.assert_array_equal(table.series.values[:, 0], np.arange(length))
    assert get_next_times(table, 30) == list(times[length:])


@pytest.mark.parametrize("freq", ["D", "MS", "6h"])
def test_local_times_of_day_are_kept_across_clock_changes(freq):
    times = pd.date_range("2024-03-01", periods=400, freq=freq).tz_localize("America/New_York")
    assert get_next_times(read_times(times[:100]), 300) == list(times[100:])


def test_month_starts_written_with_changing_offsets_stay_month_starts():
    times = pd.date_range("2023-01-01", periods=19, freq="MS", tz="Europe/Berlin")
    assert get_next_times(read_times(times[:17].map(pd.Timestamp.isoformat)), 2) == list(times[17:])


def test_business_days_skip_weekends_and_mask_holidays():
    table = read_times(pd.bdate_range("2024-12-16", "2025-01-02").drop(to_timestamps("2024-12-25", "2025-01-01")))
    assert get_next_times(table, 3) == to_timestamps("2025-01-03", "2025-01-06", "2025-01-07")
    assert np.flatnonzero(~table.present).tolist() == [7, 12]


def test_a_shop_closed_on_sundays_has_a_six_day_week():
    days = pd.date_range("2024-01-01", "2024-02-09")
    table = read_times(days[days.day_of_week < 6])
    assert get_next_times(table, 2) == to_timestamps("2024-02-10", "2024-02-12")
    assert table.calendar.season_lengths == [6]


def test_each_series_keeps_its_own_day_of_the_week():
    mondays, fridays = (pd.date_range("2024-01-01", periods=12, freq=freq) for freq in ("W-MON", "W-FRI"))
    table = read_table(pd.DataFrame({"id": ["a"] * 10 + ["b"] * 10, "ds": [*mondays[:10], *fridays[:10]], "y": 1.0}))
    assert (get_next_times(table, 2, 0), get_next_times(table, 2, 1)) == (list(mondays[10:]), list(fridays[10:]))


@pytest.mark.parametrize("freq", ["min", "10min", "h", "D"])
@pytest.mark.parametrize("seed", range(3))
def test_jittered_times_are_aligned_to_their_grid(freq, seed):
    times = pd.date_range("2024-01-01", periods=103, freq=freq)
    table = read_times(times[:100] + pd.to_timedelta(np.random.default_rng(seed).integers(-4, 5, 100), unit="s"))
    np.testing.assert_array_equal(table.series.values[:, 0], np.arange(1, 101))
    assert get_next_times(table, 3) == list(times[100:])


@pytest.mark.parametrize("scale", [1, 1_000, 10**9])
def test_epoch_numbers_are_dates(scale):
    assert get_next_times(read_times((1_704_067_200 + 3_600 * np.arange(24)) * scale), 1) == to_timestamps("2024-01-02")


@pytest.mark.parametrize(
    ("steps", "expected"), [([1, 2, 3], [4, 5]), ([1990, 1995, 2000], [2005, 2010]), ([0.1, 0.2, 0.3], [0.4, 0.5])]
)
def test_step_numbers_continue_as_numbers(steps, expected):
    table = read_times(steps)
    assert get_next_times(table, 2) == expected
    assert (table.calendar.freq, table.calendar.is_dated, table.calendar.season_lengths) == (None, False, [])


def test_uneven_times_require_a_frequency_and_are_then_aggregated():
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.random.default_rng(0).uniform(0, 48, 500), unit="h")
    with pytest.raises(InputError, match="`freq`"):
        read_times(times)
    expected = pd.Series(np.arange(1.0, 501), times).resample("h").mean()
    np.testing.assert_allclose(read_times(times, freq="h", aggregate="mean").series.values[:, 0], expected)


@pytest.mark.parametrize("freq", ["W", "W-WED", "MS", "ME", "QS", "QE"])
def test_sums_equal_resampling_except_over_incomplete_periods(freq):
    times = pd.date_range("2023-02-15", "2024-05-17")
    table = read_times(times, freq=freq, aggregate="sum")
    expected = pd.Series(np.arange(1.0, len(times) + 1), times).resample(freq).sum()
    expected.iloc[[0, -1]] = np.nan
    np.testing.assert_array_equal(table.series.values[:, 0], expected)
    assert list(table.get_times(np.zeros(len(expected), int), np.arange(len(expected)))) == list(expected.index)


@pytest.mark.parametrize(("finer", "freq"), [("D", "MS"), ("MS", "QS"), ("ME", "YE"), ("h", "D")])
def test_sums_over_whole_periods_are_all_kept(finer, freq):
    table = read_times(pd.date_range("2021-01-01", "2023-12-31 23:00", freq=finer), freq=freq, aggregate="sum")
    assert not np.isnan(table.series.values).any()


def test_the_trained_frequency_decides_only_for_a_table_too_short_for_inference():
    trained = read_times(pd.bdate_range("2024-01-01", periods=40)).get_schema()
    short = pd.DataFrame({"ds": pd.date_range("2024-03-06", periods=3), "y": 1.0})
    assert get_next_times(read_table(short, trained=trained), 1) == to_timestamps("2024-03-11")
    hourly = pd.DataFrame({"ds": pd.date_range("2024-03-06", periods=3, freq="h"), "y": 1.0})
    assert read_table(hourly, trained=trained).calendar.freq == "h"
    with pytest.raises(InputError, match="`freq`"):
        read_table(short[:1])


@pytest.mark.parametrize("fill_missing", [None, "mask"])
def test_an_outlying_date_in_1900_is_named_and_no_century_is_allocated(fill_missing):
    times = [pd.Timestamp("1900-01-01"), *pd.date_range("2024-01-01", periods=500, freq="min")]
    with pytest.raises(InputError, match="from 1900-01-01 to 2024-01-01"):
        read_times(times, fill_missing=fill_missing)


@pytest.mark.parametrize("options", [{"freq": "fortnightly"}, {"freq": "0D"}, {"timezone": "Mars/Olympus"}])
def test_an_unknown_frequency_or_zone_names_its_option(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}`"):
        read_times(pd.date_range("2024", periods=5), **options)


def test_a_monthly_series_among_daily_ones_is_named():
    times = [*pd.date_range("2024", periods=400), *pd.date_range("2024", periods=12, freq="MS")]
    with pytest.raises(InputError, match="differ in frequency: series id='monthly'"):
        read_table(pd.DataFrame({"id": ["daily"] * 400 + ["monthly"] * 12, "ds": times, "y": 0.0}))
