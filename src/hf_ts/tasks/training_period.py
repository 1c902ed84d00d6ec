"""The end of a checkpoint's training period, which separates in-sample from out-of-sample cutoffs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hf_ts.data.table import SeriesTable


def is_in_sample(cutoffs: pd.Index, trained_on: Mapping[str, Any] | None) -> np.ndarray:
    """Return a mask of the `cutoffs` before `trained_on["last_time"]`; all True if the two are not comparable."""
    last_time = str((trained_on or {}).get("last_time", ""))
    is_dated = isinstance(cutoffs, pd.DatetimeIndex)
    if pd.notna(last_step := pd.to_numeric(last_time, errors="coerce")):
        return np.ones(len(cutoffs), dtype=bool) if is_dated else np.asarray(cutoffs < last_step)
    if not is_dated or pd.isna(last_timestamp := pd.to_datetime(last_time, errors="coerce")):
        return np.ones(len(cutoffs), dtype=bool)
    if cutoffs.tz is None or last_timestamp.tz is None:
        cutoffs, last_timestamp = cutoffs.tz_localize(None), last_timestamp.tz_localize(None)
    return np.asarray(cutoffs < last_timestamp)


def compute_last_training_time(table: SeriesTable, previous: Mapping[str, Any] | None = None) -> str:
    """Return the `last_time` of a model trained on `table`, starting from one whose `trained_on` is `previous`."""
    end_times = table.get_times(np.arange(len(table.series)), table.series.lengths - 1)
    is_comparable = previous and "last_time" in previous and bool(previous["freq"]) == table.calendar.is_dated
    if previous and is_comparable and is_in_sample(end_times, previous).all():
        return previous["last_time"]
    return str(end_times.max())
