import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import choose_season, find_first_negatives, naive_errors
from hf_ts.data.windows import Windows


def build_numbered_series(lengths, channels):
    values = np.arange(sum(lengths) * channels, dtype=float).reshape(-1, channels)
    return SeriesSet(values, np.cumsum([0, *lengths]), covariates=-values[:, :1])


def get_padded_slice(rows, start, stop):
    return np.array([rows[step] if 0 <= step < len(rows) else rows[0] * np.nan for step in range(start, stop)])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=4),
    channels=st.integers(1, 3),
    context=st.integers(1, 12),
    horizon=st.integers(1, 6),
    split=st.booleans(),
)
def test_batches_equal_padded_slices_of_each_series(lengths, channels, context, horizon, split):
    series = build_numbered_series(lengths, channels)
    windows = Windows(series, context, horizon, 0 * series.lengths, series.lengths + 1, split_channels=split)
    values, covariates = [], []
    for start, stop in zip(series.offsets, series.offsets[1:], strict=False):
        for origin in range(stop - start + 1):
            for columns in [[channel] for channel in range(channels)] if split else [slice(None)]:
                values.append(get_padded_slice(series.values[start:stop, columns], origin - context, origin + horizon))
                covariates.append(get_padded_slice(series.covariates[start:stop], origin - context, origin + horizon))
    batches = list(windows.iterate_batches(7))
    for name, expected in {"values": values, "covariates": covariates}.items():
        gathered = [np.concatenate([batch[f"past_{name}"], batch[f"future_{name}"]], 1) for batch in batches]
        np.testing.assert_array_equal(np.concatenate(gathered), expected)


def test_indexing_gives_the_rows_of_a_batch():
    series = build_numbered_series([3, 4], 2)
    windows = Windows(series, 2, 1, np.array([1, 2]), series.lengths)
    batch = windows.gather_batch(np.arange(4))
    for name, expected in batch.items():
        np.testing.assert_array_equal([window[name] for window in windows], expected)
        np.testing.assert_array_equal(windows[-1][name], expected[3])


def test_balanced_sampling_draws_a_short_series_as_often_as_a_long_one():
    series = build_numbered_series([10, 1000], 1)
    fractions = []
    for balanced in (True, False):
        windows = Windows(series, 1, 1, np.array([1, 1]), series.lengths, balanced=balanced)
        fractions.append((windows.sample(np.random.default_rng(0), 4000)["past_values"] < 10).float().mean())
    assert fractions == pytest.approx([0.5, 0.009], abs=0.03)


def test_periods_partition_the_origins():
    series = build_numbered_series([2, 50], 1)
    periods = Windows(series, 1, 1, np.array([1, 1]), series.lengths).split_periods(3)
    futures = [batch["future_values"].flatten() for period in periods for batch in period.iterate_batches(100)]
    assert sorted(np.concatenate(futures)) == [1, *range(3, 52)]


def test_naive_error_stays_within_each_series_and_skips_gaps():
    series = SeriesSet.from_arrays([np.array([1, 2, 4, np.nan, 9.0]), np.array([100.0, 50]), np.array([7.0, 7, 8])])
    np.testing.assert_array_equal(naive_errors(series, 2)[:, 0], [4, np.nan, 1])


def test_first_negative_is_a_position_within_its_series():
    series = SeriesSet.from_arrays([np.array([1.0, 0]), np.array([1.0, np.nan, -1, -1])])
    assert find_first_negatives(series)[:, 0].tolist() == [np.inf, 2]


@pytest.mark.parametrize("season", [4, 12, 24, 100])
def test_season_of_undated_data_is_found_under_trend_and_noise(season):
    rng, time = np.random.default_rng(0), np.arange(8 * season + 40)
    values = np.sin(2 * np.pi * time / season) + 0.02 * time + 0.1 * rng.normal(size=(5, len(time)))
    assert choose_season(SeriesSet.from_arrays(list(values)), []) == season


def test_random_walks_have_no_season():
    walks = np.random.default_rng(0).normal(size=(20, 200)).cumsum(1)
    assert choose_season(SeriesSet.from_arrays(list(walks)), []) == 1
