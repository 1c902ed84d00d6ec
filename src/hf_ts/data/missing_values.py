"""The meaning of absent rows and empty cells: zero or unknown."""

import numpy as np
import pandas as pd

from hf_ts.data.grid import TimeGrid
from hf_ts.data.schema.rows import format_series_name
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count

# Above this fraction of absent rows, masking them and reading them as zero give noticeably different forecasts.
_MAX_ABSENT_FRACTION = 0.05
_MAX_ABSENT_COUNT = 5
# Above this fraction, scattered gaps are ambiguous even if zero is far from the observed values.
_SPARSE_FRACTION = 0.25


def fill_missing_values(
    values: np.ndarray, grid: TimeGrid, ids: pd.DataFrame, fill_missing: str | None, check_each_series: bool
) -> str:
    """Apply `fill_missing` in place, and return a description of the missing values.

    Args:
        values: `(grid rows, targets)`, NaN where missing.
        grid: The grid of `values`.
        ids: One row for each series, for messages.
        fill_missing: `zero`, `mask`, or None to raise `InputError` if the choice affects the result.
        check_each_series: Whether one series that appears to omit zeros is enough to raise.
    """
    absent_count = 0 if grid.grid_rows is None else len(values) - len(grid.grid_rows)
    missing_mask = np.isnan(values)
    empty_count = np.count_nonzero(missing_mask) - absent_count * values.shape[1]
    if not fill_missing:
        # Public holidays alone are up to a tenth of the business days.
        max_fraction = _MAX_ABSENT_FRACTION * (2 if grid.time_index.calendar.has_closed_periods else 1)
        if absent_count > max(_MAX_ABSENT_COUNT, max_fraction * len(values)) and not (values == 0).any():
            raise _build_ambiguity_error(absent_count, len(values), "have no row, and no value is zero")
        absent_mask = ~grid.present_mask
        for channel in np.flatnonzero(missing_mask.any(0)) if check_each_series else ():
            _check_omitted_zeros(values[:, channel], absent_mask, grid.offsets, ids, max_fraction)
    if fill_missing == "zero":
        values[missing_mask] = 0.0
    values[grid.incomplete_rows] = np.nan
    counts = {"absent row": absent_count, "empty cell": empty_count}
    if not (listing := " and ".join(format_count(count, noun) for noun, count in counts.items() if count)):
        return "no gaps"
    return f"gaps: {listing} {'read as zero' if fill_missing == 'zero' else 'masked'}"


def _check_omitted_zeros(
    values: np.ndarray, absent_mask: np.ndarray, offsets: np.ndarray, ids: pd.DataFrame, max_fraction: float
) -> None:
    """Refuse a series with many scattered gaps, almost no zeros, and values for which zero is plausible.

    Empty cells count as gaps only in a sparse series of small counts, as a pivot table of sales has them.
    """

    def sum_by_series(array: np.ndarray) -> np.ndarray:
        return np.add.reduceat(array, offsets[:-1], dtype=np.float64)

    missing_mask, lengths = np.isnan(values), np.diff(offsets)
    missing_counts = sum_by_series(missing_mask)
    if not (missing_counts > np.maximum(_MAX_ABSENT_COUNT, max_fraction * lengths)).any():
        return
    observed_counts = np.maximum(lengths - missing_counts, 1)
    filled = np.where(missing_mask, 0.0, values.clip(-1e100, 1e100))
    # Returns make some counts negative.
    smallest_positives = np.fmin.reduceat(np.where(values < 0, np.nan, values), offsets[:-1])
    is_count = (sum_by_series(filled % 1) == 0) & np.isin(smallest_positives, (1, 2))
    is_sparse_count = is_count & (missing_counts >= _SPARSE_FRACTION * lengths)
    gap_lengths = np.where(is_sparse_count, missing_counts, sum_by_series(absent_mask))
    is_gap_start = np.append(False, missing_mask[1:] & ~missing_mask[:-1])
    is_scattered = sum_by_series(is_gap_start) >= np.maximum(0.025 * observed_counts, (observed_counts // 2).clip(1, 3))
    means = sum_by_series(filled) / observed_counts
    variances = sum_by_series(filled**2) / observed_counts - means**2
    is_zero_plausible = (means**2 <= 9 * variances) | (gap_lengths >= _SPARSE_FRACTION * lengths)
    is_ambiguous = (
        (gap_lengths > np.maximum(_MAX_ABSENT_COUNT, max_fraction * lengths))
        & (sum_by_series(values == 0) < np.maximum(0.1 * gap_lengths, 2))
        & (sum_by_series(values < 0) <= np.where(is_sparse_count, 0.4, 0.1) * observed_counts)
        & is_scattered
        & is_zero_plausible
    )
    if is_ambiguous.any():
        index = is_ambiguous.argmax()
        finding = f"of {format_series_name(ids, index)} have no value, and zeros are rare or absent in it"
        raise _build_ambiguity_error(int(gap_lengths[index]), lengths[index], finding)


def _build_ambiguity_error(missing_count: int, step_count: int, finding: str) -> InputError:
    return InputError(
        f"{missing_count:,} of {step_count:,} time steps ({missing_count / step_count:.0%}) {finding}. If the table "
        f"omits zeros, as sales exports do, pass {format_option('fill_missing', 'zero')}. If those values are "
        f"unknown, pass {format_option('fill_missing', 'mask')}."
    )
