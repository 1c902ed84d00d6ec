"""`read_table`, which converts any supported source to regular series."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from hf_ts.data.covariate_reading import read_covariates
from hf_ts.data.grid import build_time_grid
from hf_ts.data.holiday_calendar import resolve_holiday_code
from hf_ts.data.io.columns import Columns
from hf_ts.data.io.layouts import unpivot_time_columns
from hf_ts.data.io.sources import load_columns
from hf_ts.data.missing_values import fill_missing_values
from hf_ts.data.options import ReadOptions
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.schema.data_schema import DataSchema
from hf_ts.data.schema.roles import ColumnRoles, assign_roles
from hf_ts.data.schema.rows import RowIndex, build_row_index, check_id_variants, format_series_name
from hf_ts.data.schema.sentinels import mask_sentinel_values
from hf_ts.data.series import SeriesSet
from hf_ts.data.table import SeriesTable
from hf_ts.data.time_index.row_times import localize_times
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count, format_list, format_time, quote_value
from hf_ts.validation import check_reserved_columns

logger = logging.getLogger(__name__)

_DEFAULT_OPTIONS = ReadOptions()
_RESULT_COLUMNS = ("target_name", "predictions", "cutoff", "actual", "score", "is_anomaly", "probability")


def read_table(
    source: Any,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    future: Any = None,
    trained: DataSchema | None = None,
    mask_sentinels: bool = False,
    as_cases: bool = False,
) -> SeriesTable:
    """Read a table as regular series.

    The result's `summary` is also logged: as a warning if rows were merged or moved or values were reinterpreted,
    and otherwise at the INFO level.

    Args:
        source: A path, `-` for standard input, a pandas or polars frame, a `datasets.Dataset`, a list of GluonTS
            entries or a Hub dataset id.
        options: The reading options. Those that are not set are inferred.
        future: A source with the future values of known covariates. It may also cover the history.
        trained: The schema of a model's training table, whose column roles and covariate encoding are reused.
        mask_sentinels: Read sentinel values such as -9999 as missing.
        as_cases: Treat each series as an independent case: a column called `y` is an ordinary channel, and no series
            is extended to the end of the table.

    Raises:
        InputError: The table is invalid, or ambiguous in a way that would affect the result.
    """
    freq = options.freq or (trained["freq"] if trained else None)
    columns = load_columns(source, options.decimal, sheet=options.sheet, freq=freq)
    if not options.timestamp_columns and not options.targets:
        columns = unpivot_time_columns(columns)
    if future is not None:
        future = load_columns(future, options.decimal, freq=freq, default_name="the future table")
    elif not as_cases and (not trained or any(covariate["role"] == "known" for covariate in trained["covariates"])):
        future = columns.declared_roles.future
    roles, times = assign_roles(columns, options, trained, future, as_cases)
    time_column = roles.times[0] if len(roles.times) == 1 else "timestamp" if roles.times else "step"
    check_reserved_columns(roles.ids, [*_RESULT_COLUMNS, time_column])
    if trained and not options.fill_missing and roles.targets == trained["target_names"]:
        options = replace(options, fill_missing=trained.get("fill_missing"))

    targets = [columns.parse_numbers(name) for name in roles.targets]
    rows = build_row_index(columns, roles.ids, roles.times, times, targets)
    if not options.id_columns:
        check_id_variants(columns, rows)
    rows = replace(rows, times=localize_times(rows.times, options.timezone, rows.series_indices))
    targets, changes = [column[rows.selection] for column in targets], []
    for index, name in enumerate(roles.targets):
        if mask_sentinels:
            is_summed = options.aggregate == "sum"
            targets[index], masked = mask_sentinel_values(targets[index], rows.series_indices, name, is_summed)
            changes += masked
        _check_target(targets[index], name, rows, options)

    grid = build_time_grid(
        rows,
        targets,
        options,
        training_freq=trained["freq"] if trained else None,
        column_count=len(targets) + len(roles.covariates),
        has_independent_ends=as_cases,
    )
    values = grid.scatter_columns(targets, ["sum" if options.aggregate == "sum" else "mean"] * len(targets))
    notes = [*grid.notes, fill_missing_values(values, grid, rows.ids, options.fill_missing, not as_cases)]
    if len(rows.ids) == 1 and 0 < (early_end_count := np.count_nonzero(np.isnan(values[-1]))) < len(targets):
        notes.insert(-1, f"{format_count(early_end_count, 'target')} ended early")
    covariate_data = read_covariates(
        columns,
        future,
        roles=roles,
        rows=rows,
        grid=grid,
        options=options,
        schema=trained,
        mask_sentinels=mask_sentinels,
    )

    calendar = grid.time_index.calendar
    changes += [*covariate_data.changes, *columns.describe_conversions([*roles.targets, *roles.covariates])]
    parts = _describe_roles(columns, roles, rows, covariate_data.covariates, calendar.freq)
    if holiday_code := resolve_holiday_code(options.holidays, trained, calendar):
        parts.append(f"holidays of {holiday_code}")
    summary = "; ".join([*parts, *columns.notes, *grid.changes, *changes, *covariate_data.notes, *notes]) + "."
    is_changed = changes or (grid.changes and not options.aggregate)
    logger.log(logging.WARNING if is_changed else logging.INFO, summary)
    return SeriesTable(
        series=SeriesSet(values, grid.offsets, covariate_data.values, grid.time_index if calendar.is_dated else None),
        ids=rows.ids,
        target_names=roles.targets,
        time_column=time_column,
        calendar=calendar,
        starts=grid.time_index.starts,
        phases=grid.time_index.phases,
        present=grid.present_mask,
        covariates=list(covariate_data.covariates.values()),
        labels=_read_labels(columns, roles.labels[0], rows) if roles.labels else None,
        summary=summary,
        timestamp_columns=roles.times,
        fill_missing=options.fill_missing,
        future=covariate_data.future,
        level_names=covariate_data.level_names,
        dataset_id=columns.dataset_id,
        hierarchy=roles.hierarchy,
        holidays=holiday_code,
    )


def _check_target(values: np.ndarray, name: str, rows: RowIndex, options: ReadOptions) -> None:
    if (is_finite := np.isfinite(values)).all():
        return
    if (is_infinite := np.isinf(values)).any():
        row = is_infinite.argmax()
        raise InputError(
            f"{quote_value(name)} is infinite in {format_series_name(rows.ids, rows.series_indices[row])} at "
            f"{format_time(rows.times.unique_times[rows.times.codes[row]])}. Correct or clear that value."
        )
    empty_series = np.flatnonzero(np.bincount(rows.series_indices[is_finite], minlength=len(rows.ids)) == 0)
    if len(empty_series) and options.fill_missing != "zero":
        others = f" and {len(empty_series) - 1:,} more" if len(empty_series) > 1 else ""
        series_name = format_series_name(rows.ids, empty_series[0])
        raise InputError(
            f"Every value of {quote_value(name)} is missing in {series_name}{others}. "
            f"Remove those rows, select other columns with {format_option('target')}, or pass "
            f"{format_option('fill_missing', 'zero')} if a missing value is zero."
        )


def _read_labels(columns: Columns, name: str, rows: RowIndex) -> list[str]:
    codes, labels = columns.factorize(name)
    codes = codes[rows.selection]
    series_codes = np.full(len(rows.ids), -1)
    series_codes[rows.series_indices[codes >= 0]] = codes[codes >= 0]
    if (series_codes < 0).any():
        raise InputError(f"{quote_value(name)} has no label for {format_series_name(rows.ids, series_codes.argmin())}.")
    if (is_conflict := (codes >= 0) & (codes != series_codes[rows.series_indices])).any():
        series_name = format_series_name(rows.ids, rows.series_indices[is_conflict.argmax()])
        raise InputError(
            f"{quote_value(name)} has several labels for {series_name}, but a case has one. Name the column that "
            f"identifies a case with {format_option('id_column')}."
        )
    return labels.astype("str")[series_codes].tolist()


def _describe_roles(
    columns: Columns, roles: ColumnRoles, rows: RowIndex, covariates: dict[str, Covariate], freq: str | None
) -> list[str]:
    parts = [f"Read {format_count(len(rows.series_indices), 'row')}"]
    parts.append(f"{len(rows.ids):,} series by {format_list(roles.ids)}" if roles.ids else "no id column")
    if roles.hierarchy:
        parts.append(f"hierarchy {format_list(roles.hierarchy)}")
    if roles.times:
        first, last = map(format_time, rows.times.unique_times[[0, -1]])
        numbering = f" in {rows.times.date_format}" if "weeks" in (rows.times.date_format or "") else ""
        frequency = f", frequency {freq}" if freq else ""
        parts.append(f"time {format_list(roles.times)}{numbering} from {first} to {last}{frequency}")
    else:
        parts.append("no time column, so rows are steps")
    parts.append(f"target{'s' * (len(roles.targets) > 1)} {format_list(roles.targets)}")
    for role in ("known", "past", "static"):
        if names := [name for name, covariate in covariates.items() if covariate["role"] == role]:
            parts.append(f"{role} covariate{'s' * (len(names) > 1)} {format_list(names)}")
    if unused_names := [name for name in roles.get_unassigned_names(columns) if not columns.is_padding(name)]:
        parts.append(f"left out {format_list(unused_names)}")
    return parts
