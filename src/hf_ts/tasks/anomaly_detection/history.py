"""Joining earlier rows to the table that is scored."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hf_ts.data.series import SeriesSet, compute_offsets
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.series_normalization import hash_series_ids


class JoinedSeries(NamedTuple):
    """
    Attributes:
        series: The scored table's series, each preceded by its history.
        scored_rows: The index in `series.values` of each row of the scored table's grid.
    """

    series: SeriesSet
    scored_rows: np.ndarray


def join_history(table: SeriesTable, history: SeriesTable, context_length: int, keep_all: bool) -> JoinedSeries:
    """Prepend to each series of `table` the earlier rows of the series with the same id in `history`.

    Both tables must have the same channels. Without a time column, the history directly precedes the table.

    Args:
        context_length: Rows of history to keep for a series. A longer gap after a history is shortened to this too.
        keep_all: Keep the whole history, from which a new series' statistics are estimated.
    """
    history_indices = _match_series(table, history)
    history_lengths = history.series.lengths[history_indices]
    distances = table.starts - history.starts[history_indices] if table.timestamp_columns else history_lengths
    distances = np.where(history_indices >= 0, distances, 0).clip(min=0)
    ends = np.minimum(distances, history_lengths)
    kept_lengths, gaps = (
        ends if keep_all else ends.clip(max=context_length),
        (distances - ends).clip(max=context_length),
    )
    offsets = compute_offsets(kept_lengths + gaps + table.series.lengths)
    values = np.full((offsets[-1], table.series.num_channels), np.nan)
    source_rows = _expand_ranges(history.series.offsets[history_indices] + ends - kept_lengths, kept_lengths)
    values[_expand_ranges(offsets[:-1], kept_lengths)] = history.series.values[source_rows]
    scored_rows = _expand_ranges(offsets[1:] - table.series.lengths, table.series.lengths)
    values[scored_rows] = table.series.values
    return JoinedSeries(SeriesSet(values, offsets), scored_rows)


def _match_series(table: SeriesTable, history: SeriesTable) -> np.ndarray:
    """Return the index in `history` of each series of `table`, or -1."""
    is_comparable = (table.calendar.freq, bool(table.timestamp_columns)) == (
        history.calendar.freq,
        bool(history.timestamp_columns),
    )
    if not is_comparable or set(table.ids.columns) != set(history.ids.columns):
        raise InputError(
            f"{format_option('history')} must have the id columns, time column and frequency of the scored table."
        )
    if table.ids.columns.empty:
        return np.zeros(1, dtype=np.int64)
    return pd.Index(hash_series_ids(history.ids)).get_indexer(hash_series_ids(table.ids))


def _expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + length)` for each pair."""
    return np.arange(lengths.sum()) + np.repeat(starts - compute_offsets(lengths)[:-1], lengths)
