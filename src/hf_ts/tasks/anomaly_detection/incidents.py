"""The summary of each run of flagged rows."""

import numpy as np
import pandas as pd

from hf_ts.tasks.anomaly_detection.detector import RESULT_COLUMNS
from hf_ts.validation import check_reserved_columns

INCIDENT_COLUMNS = ("start", "end", "rows", "peak_score")


def find_incidents(result: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each run of consecutive flagged rows in a result of `AnomalyDetector.predict_df`.

    Returns:
        The id columns; `start` and `end`, the times of the first and last flagged row; `rows`; `peak_score`; and, if
        the result has that column, the `top_column` of the peak.
    """
    *id_columns, time_column = result.columns[: result.columns.get_loc(RESULT_COLUMNS[0])]
    check_reserved_columns(id_columns, INCIDENT_COLUMNS)
    rows = np.flatnonzero(result["is_anomaly"])
    flagged = result.iloc[rows].reset_index(drop=True)
    is_start = np.diff(rows, prepend=-2) > 1
    if id_columns:
        is_start |= np.diff(flagged.groupby(id_columns, observed=True, dropna=False).ngroup(), prepend=-1) != 0
    runs = flagged.groupby(is_start.cumsum())
    peaks = flagged.iloc[runs["score"].idxmax()].reset_index(drop=True)
    summary = runs[time_column].agg(start="first", end="last", rows="size").reset_index(drop=True)
    peak_columns = peaks.filter(["score", "top_column"]).rename(columns={"score": "peak_score"})
    return pd.concat([peaks[id_columns], summary, peak_columns], axis=1)
