"""Inference of a covariate's role and levels, and its encoding as numbers."""

import numpy as np
import pandas as pd

from hf_ts.data.io.columns import Columns
from hf_ts.data.limits import MAX_CATEGORY_LEVELS
from hf_ts.data.schema.category_levels import hash_levels, match_levels
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.schema.rows import RowIndex
from hf_ts.errors import InputError
from hf_ts.formatting import quote_value

# A level that occurs in one series only, in at least this fraction of its rows, identifies that series.
_IDENTIFYING_FRACTION = 0.9


def is_indicator_column(columns: Columns, name: str) -> bool:
    """Whether the column marks events and is empty otherwise, so that an empty cell means "no" and not "unknown".

    A numeric column is one if it has no zero, and either its only value is 1 or most cells between its first and
    last value are empty. A categorical column is one if it has both values and empty cells.
    """
    if _is_categorical(columns, name):
        codes, texts = _factorize_texts(columns, name)
        return len(set(texts[np.bincount(codes, minlength=len(texts)) > 0] == "")) == 2
    values = columns.parse_numbers(name)
    rows = np.flatnonzero(~np.isnan(values))
    if not 0 < len(rows) < len(values) or (values[rows] == 0).any():
        return False
    return bool((values[rows] == 1).all() or 2 * len(rows) < rows[-1] - rows[0] + 1)


def is_flag(values: np.ndarray) -> bool:
    """Whether every one of `values` is 0, 1 or NaN."""
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _has_sparse_flag_series(values: np.ndarray, series_indices: np.ndarray) -> bool:
    """Whether `values` is a flag that in some series is 1 more often than 0, and mostly empty between its values."""
    observed_mask = ~np.isnan(values)
    if observed_mask.all() or not is_flag(values):
        return False
    positions = pd.Series(series_indices).groupby(series_indices).cumcount()
    groups = pd.DataFrame({"value": values, "position": positions})[observed_mask].groupby(
        series_indices[observed_mask]
    )
    spans = groups["position"].max() - groups["position"].min() + 1
    return bool(((groups["value"].mean() > 0.5) & (2 * groups.size() < spans)).any())


def infer_covariate(columns: Columns, name: str, rows: RowIndex, is_known: bool, store_names: bool) -> Covariate:
    """Infer the role and the levels of a covariate.

    Args:
        columns: The table that has the column `name`.
        name: The covariate.
        rows: The series of each row of `columns`.
        is_known: Whether future values are given.
        store_names: Whether to store the levels as text instead of digests.

    Returns:
        The covariate. Its `levels` are an empty list if each level would identify a series.
    """
    levels = sorted(set(_factorize_texts(columns, name)[1]) - {""}) if _is_categorical(columns, name) else None
    covariate = Covariate(name=name, role="known", levels=levels)
    values = encode_covariate(columns, name, covariate)[rows.selection]
    # A static attribute may be filled in on only one row of each series. An indicator has one value in all series.
    is_attribute = not is_known and _is_static(values, rows.series_indices) and pd.Series(values).nunique() > 1
    if not is_attribute and (
        is_indicator_column(columns, name) or (levels is None and _has_sparse_flag_series(values, rows.series_indices))
    ):
        if levels is None:
            covariate["empty_is_zero"] = True
        else:
            covariate["levels"] = levels = ["", *levels]
        values = encode_covariate(columns, name, covariate)[rows.selection]
    if not is_known:
        covariate["role"] = "static" if _is_static(values, rows.series_indices) else "past"
    if levels is None:
        return covariate
    value_count = len(levels)
    if covariate["role"] == "static" or (not is_known and len(rows.ids) > 1):
        is_identifying = _find_identifying_levels(values, rows.series_indices, value_count)
        levels = [level for level, is_dropped in zip(levels, is_identifying, strict=True) if not is_dropped]
    if len(levels) > MAX_CATEGORY_LEVELS:
        raise InputError(
            f"The covariate {quote_value(name)} has {len(levels):,} different values; the limit is "
            f"{MAX_CATEGORY_LEVELS:,}. Group the values, or remove the column."
        )
    covariate["levels"] = levels if store_names else hash_levels(name, levels, value_count)
    return covariate


def encode_covariate(columns: Columns, name: str, covariate: Covariate) -> np.ndarray:
    """Return the column as `(rows,)` float64: its numbers, or its level indices with NaN for an unknown level."""
    if covariate["levels"] is not None:
        codes, texts = _factorize_texts(columns, name)
        level_indices = match_levels(name, texts, covariate["levels"])
        return np.where(level_indices < 0, np.nan, level_indices)[codes]
    values = columns.parse_numbers(name)
    if (is_infinite := np.isinf(values)).any():
        raise InputError(f"{columns.format_location(name, is_infinite.argmax())} is infinite. Correct or clear it.")
    return np.nan_to_num(values) if covariate.get("empty_is_zero") else values


def get_level_names(columns: Columns, name: str, levels: list[str]) -> dict[int, str]:
    """Return the text of each of the stored `levels` that occurs in the column, by level index."""
    texts = _factorize_texts(columns, name)[1]
    return {
        int(index): text for index, text in zip(match_levels(name, texts, levels), texts, strict=True) if index >= 0
    }


def broadcast_static_values(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `(rows,)` values in which every row of a series, including gaps, has its last observed value."""
    last_rows = np.maximum.reduceat(np.where(np.isnan(values), -1, np.arange(len(values))), offsets[:-1])
    return np.repeat(np.where(last_rows < 0, np.nan, values[last_rows]), np.diff(offsets))


def _is_categorical(columns: Columns, name: str) -> bool:
    if isinstance(columns.cells[name].dtype, pd.CategoricalDtype):
        return True
    if columns.infer_type(name) == "empty" and not columns.has_numeric_dtype(name):
        # Among empty cells, a placeholder such as `*` marks an event.
        codes, values = columns.factorize(name)
        return len(values) > 0 and codes.min() < 0
    return columns.infer_type(name) not in ("number", "boolean", "empty")


def _factorize_texts(columns: Columns, name: str) -> tuple[np.ndarray, pd.Index]:
    """Return non-negative codes and their texts, where an empty cell is the empty string."""
    codes, values = columns.factorize(name)
    return codes + 1, pd.Index(["", *values.astype("str")], dtype="str")


def _is_static(values: np.ndarray, series_indices: np.ndarray) -> bool:
    observed_mask = ~np.isnan(values)
    series_values = np.full(series_indices.max() + 1, np.nan)
    series_values[series_indices[observed_mask]] = values[observed_mask]
    return bool((series_values[series_indices] == values)[observed_mask].all())


def _find_identifying_levels(values: np.ndarray, series_indices: np.ndarray, level_count: int) -> np.ndarray:
    observed_mask = ~np.isnan(values)
    series_indices = series_indices[observed_mask].astype(np.int64)
    pair_codes, pairs = pd.factorize(series_indices * level_count + values[observed_mask].astype(np.int64))
    pair_series, pair_levels = np.divmod(pairs, level_count)
    is_dominant = np.bincount(pair_codes) >= _IDENTIFYING_FRACTION * np.bincount(series_indices)[pair_series]
    series_counts = np.bincount(pair_levels, minlength=level_count)
    return (series_counts == 0) | ((series_counts == 1) & np.isin(np.arange(level_count), pair_levels[is_dominant]))
