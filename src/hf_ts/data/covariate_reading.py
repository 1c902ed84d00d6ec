"""Reading of the covariates of a history and of its future table."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from hf_ts.data.future_table import FutureTable, build_future_table, get_reduction, index_future_rows
from hf_ts.data.grid import TimeGrid
from hf_ts.data.io.columns import Columns
from hf_ts.data.options import ReadOptions
from hf_ts.data.schema.covariate_encoding import (
    broadcast_static_values,
    encode_covariate,
    get_level_names,
    infer_covariate,
    is_flag,
)
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.schema.data_schema import DataSchema
from hf_ts.data.schema.roles import ColumnRoles
from hf_ts.data.schema.rows import RowIndex
from hf_ts.data.schema.sentinels import mask_sentinel_values
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count, format_list, quote_value

# A covariate that only the future table has must cover half of the history, or this many rows per series.
_MIN_COVERED_ROWS = 100


@dataclass
class CovariateData:
    """The covariates of a table.

    Attributes:
        covariates: The description of each covariate, by its column name.
        values: `(grid rows, covariates)`; None without covariates.
        future: The values of the known covariates in the future table.
        level_names: As in `SeriesTable`.
        changes: Descriptions of the cells that were reinterpreted, for the summary.
        notes: Other findings for the summary.
    """

    covariates: dict[str, Covariate] = field(default_factory=dict)
    values: np.ndarray | None = None
    future: FutureTable | None = None
    level_names: dict[str, dict[int, str]] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_covariates(
    history: Columns,
    future: Columns | None,
    *,
    roles: ColumnRoles,
    rows: RowIndex,
    grid: TimeGrid,
    options: ReadOptions,
    schema: DataSchema | None,
    mask_sentinels: bool,
) -> CovariateData:
    """Encode the covariates and map them to the grid.

    Args:
        history: The table of targets.
        future: The table of known covariates. It also supplies the past values that `history` lacks.
        roles: The roles of the columns.
        rows: The keys of the rows of `history`.
        grid: The grid of `history`.
        options: The reading options.
        schema: The training table of a model, whose encoding is reused.
        mask_sentinels: Whether a sentinel value is missing.
    """
    data = CovariateData()
    tables = {"history": (history, rows)}
    if future is not None:
        tables["future"] = future, index_future_rows(future, roles, rows, options)

    def get_table(name: str) -> tuple[Columns, RowIndex]:
        return tables["future" if name in roles.future_only else "history"]

    def encode_column(columns: Columns, row_index: RowIndex, name: str, covariate: Covariate) -> np.ndarray:
        values = encode_covariate(columns, name, covariate)[row_index.selection]
        if covariate["levels"]:
            data.level_names.setdefault(covariate["name"], {}).update(
                get_level_names(columns, name, covariate["levels"])
            )
        elif mask_sentinels:
            values, changes = mask_sentinel_values(values, row_index.series_indices, name)
            data.changes += [change for change in changes if change not in data.changes]
        return values

    if schema:
        data.covariates = dict(zip(roles.covariates, schema["covariates"], strict=True))
    else:
        for name in roles.covariates:
            columns, row_index = get_table(name)
            covariate = infer_covariate(columns, name, row_index, name in roles.known, options.store_level_names)
            if covariate["levels"] == []:
                data.changes.append(f"not used as no two series share a value: {quote_value(name)}")
            else:
                data.covariates[name] = covariate
    if not data.covariates:
        return data
    if indicator_names := [name for name, covariate in data.covariates.items() if covariate.get("empty_is_zero")]:
        data.notes.append(f"empty cells read as 0 in {format_list(indicator_names)}")

    encoded = [
        np.full(len(rows.series_indices), np.nan)
        if name in roles.future_only
        else encode_column(history, rows, name, each)
        for name, each in data.covariates.items()
    ]
    data.values = grid.scatter_columns(encoded, [get_reduction(covariate) for covariate in data.covariates.values()])
    for index, covariate in enumerate(data.covariates.values()):
        if covariate["role"] == "static":
            data.values[:, index] = broadcast_static_values(data.values[:, index], grid.offsets)
    known = {name: covariate for name, covariate in data.covariates.items() if covariate["role"] == "known"}
    if future is None:
        return data
    future_rows = tables["future"][1]
    history_columns = dict(zip(data.covariates, data.values.T, strict=True))

    def read_future_columns(covariates: dict[str, Covariate]) -> FutureTable:
        future_names, columns = future.require_names(covariates, "a known-future covariate"), []
        for future_name, (name, covariate) in zip(future_names, covariates.items(), strict=True):
            values = encode_column(future, future_rows, future_name, covariate)
            if covariate["levels"] is None and _omits_zeros(values, history_columns[name]):
                values = np.nan_to_num(values)
                data.changes.append(f"empty future cells read as 0 in {quote_value(name)}")
            columns.append(values)
        return build_future_table(
            future_rows,
            columns,
            list(covariates.values()),
            source_name=future.source_name,
            roles=roles,
            history_ids=rows.ids,
            time_index=grid.time_index,
            merge_conflicts=bool(options.aggregate),
        )

    for name, covariate in data.covariates.items():
        if covariate["role"] == "static" and name in roles.known:
            _check_static_values(name, history_columns[name][grid.offsets[:-1]], read_future_columns({name: covariate}))
    if not known:
        return data

    data.future = read_future_columns(known)
    known_indices = [index for index, name in enumerate(data.covariates) if name in known]
    covered_count = _fill_history(data.values, known_indices, data.future, grid)
    if roles.future_only:
        names, step_count = format_list(roles.future_only), len(data.values)
        if covered_count < min(step_count / 2, _MIN_COVERED_ROWS * len(rows.ids)):
            raise InputError(
                f"{history.source_name} has no column {names}, and {future.source_name} covers only {covered_count:,} "
                f"of its {step_count:,} time steps, so the effect cannot be estimated. Add the past values to either "
                f"table, or remove the column from {format_option('future_df')}."
            )
        data.notes.append(f"{names} taken from the future table for {covered_count:,} of {step_count:,} past steps")
    for name, future_values in zip(known, data.future.values.T, strict=True):
        if schema is None and _has_unseen_change(history_columns[name], future_values):
            data.changes.append(f"{quote_value(name)} changes only in the future, so its effect cannot be estimated")
        if known[name]["levels"] and (missing_count := np.count_nonzero(np.isnan(future_values))):
            count = format_count(int(missing_count), "future value")
            data.changes.append(f"{count} of {quote_value(name)} not seen in training and read as missing")
    return data


def _omits_zeros(future_values: np.ndarray, past_values: np.ndarray) -> bool:
    """Whether a flag that is mostly 0 in the history has only ones and empty cells in the future table."""
    is_one, is_empty = future_values == 1, np.isnan(future_values)
    if not (is_one.any() and is_empty.any() and (is_one | is_empty).all() and is_flag(past_values)):
        return False
    return np.count_nonzero(past_values == 0) > np.count_nonzero(past_values == 1)


def _has_unseen_change(past_values: np.ndarray, future_values: np.ndarray) -> bool:
    """Whether a covariate has one value throughout the history, and another in the future table."""
    minimum, maximum = np.fmin.reduce(past_values), np.fmax.reduce(past_values)
    return bool(minimum == maximum and (np.abs(future_values - minimum) > 0).any())


def _check_static_values(name: str, series_values: np.ndarray, future: FutureTable) -> None:
    """Refuse a `future` whose one column differs from the `(num_series,)` values of the static covariate `name`."""
    extremes = pd.Series(future.values[:, 0], future.index).groupby(level=0).agg(["min", "max"])
    if (np.abs(extremes.reindex(future.series_groups).to_numpy() - series_values[:, None]) > 0).any():
        raise InputError(
            f"The model cannot use the future values of {quote_value(name)}, which differ from the history: it was "
            f"trained with one constant value for each series. Remove the column from {format_option('future_df')}, "
            "or train a model with it as a known covariate."
        )


def _fill_history(values: np.ndarray, known_indices: list[int], future: FutureTable, grid: TimeGrid) -> int:
    """Fill missing past values of known covariates from `future` in place, and return the number of rows found."""
    if future.is_relative:
        return 0
    grid_rows = np.flatnonzero(np.isnan(values[:, known_indices]).any(1))
    series_indices = np.searchsorted(grid.offsets, grid_rows, "right") - 1
    steps = grid.time_index.starts[series_indices] + grid_rows - grid.offsets[series_indices]
    future_rows = future.find_rows(series_indices, steps)
    cells = np.ix_(grid_rows[future_rows >= 0], known_indices)
    values[cells] = np.where(np.isnan(values[cells]), future.values[future_rows[future_rows >= 0]], values[cells])
    return int(np.count_nonzero(future_rows >= 0))
