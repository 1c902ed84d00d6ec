"""Sentinel values: the numbers that loggers and weather services write in place of a missing measurement."""

import numpy as np

from hf_ts.formatting import format_count, quote_value

_SENTINELS = np.array([-999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999], np.float32)
_PRICE_LIKE_SENTINELS = np.array([-999.99, -9999.99], np.float32)
# A sentinel counts as a measurement if another value of its series reaches this fraction of it.
_MAX_RATIO = 0.1


def mask_sentinel_values(
    values: np.ndarray, series_indices: np.ndarray, name: str, is_summed: bool = False
) -> tuple[np.ndarray, list[str]]:
    """Replace each sentinel that lies far below the rest of its series by NaN.

    A price such as -999.99, or any sentinel among summed transactions, is kept as a refund if its series also has
    the positive amount.

    Args:
        values: `(rows,)` values of one column, which are not modified.
        series_indices: `(rows,)` series of each row.
        name: The column name, for the descriptions.
        is_summed: Whether the rows are aggregated by their sum.

    Returns:
        The values, and a description of each replaced sentinel.
    """

    def to_float32(array: np.ndarray) -> np.ndarray:  # Parquet files often store sentinels as float32.
        return array.clip(-1e30, 1e30).astype(np.float32)

    low_rows = np.flatnonzero(values < _MAX_RATIO * _SENTINELS.max())
    low_values, low_series = to_float32(values[low_rows]), series_indices[low_rows]
    if not (is_sentinel := np.isin(low_values, _SENTINELS)).any():
        return values, []
    for sentinel in np.intersect1d(low_values, _SENTINELS if is_summed else _PRICE_LIKE_SENTINELS):
        is_sentinel &= (low_values != sentinel) | ~np.isin(low_series, series_indices[to_float32(values) == -sentinel])
    minima = np.zeros(series_indices.max() + 1)
    np.minimum.at(minima, low_series[~is_sentinel], low_values[~is_sentinel])
    rows = low_rows[is_sentinel & (minima[low_series] > _MAX_RATIO * low_values)]
    notes = [
        f"{format_count(count, 'cell')} of {sentinel:g} read as empty in {quote_value(name)}"
        for sentinel, count in zip(*np.unique(values[rows], return_counts=True), strict=True)
    ]
    values = values.copy()
    values[rows] = np.nan
    return values, notes
