"""Assignment of a role to each column: time, id, target, covariate or label."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hf_ts.data.io.columns import CALENDAR_FIELDS, Columns, normalize_name
from hf_ts.data.options import ReadOptions
from hf_ts.data.schema.covariate_encoding import is_indicator_column
from hf_ts.data.schema.data_schema import DataSchema
from hf_ts.data.schema.id_columns import KEY_NAME_PATTERN, TARGET_NAMES, holds_integers, infer_id_columns
from hf_ts.data.schema.time_columns import get_calendar_field, parse_row_times
from hf_ts.data.schema.time_inference import infer_time_columns
from hf_ts.data.time_index.row_times import RowTimes
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list, quote_value

_ROW_NUMBER_NAME_PATTERN = re.compile(r"|no|nr|n|row|index|idx|row_(?:no|num|number)|unnamed_\d+|index_level_0")
_CALENDAR_FEATURES = (*CALENDAR_FIELDS, "day_of_year", "weekday", "day_of_week", "dayofweek")


@dataclass
class ColumnRoles:
    """The names of the columns in each role, as the table spells them.

    Attributes:
        covariates: All covariates, in the order in which they are encoded.
        hierarchy: The id columns that group the series, coarsest first.
        known: The covariates that the future table has, or that `known_covariates` names.
        future_only: The known covariates that the history lacks, so that the future table supplies their past too.
        future_keys: For each id column that the future table has, its name there.
        future_times: The time columns of the future table.
    """

    times: list[str]
    ids: list[str]
    targets: list[str]
    covariates: list[str]
    labels: list[str]
    hierarchy: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    future_only: list[str] = field(default_factory=list)
    future_keys: dict[str, str] = field(default_factory=dict)
    future_times: list[str] = field(default_factory=list)

    @property
    def assigned_names(self) -> list[str]:
        return [*self.times, *self.ids, *self.targets, *self.covariates, *self.labels]

    def get_unassigned_names(self, columns: Columns) -> list[str]:
        """Return the columns that have no role."""
        assigned = set(self.assigned_names)
        return [name for name in columns.names if name not in assigned]


def assign_roles(
    columns: Columns,
    options: ReadOptions,
    schema: DataSchema | None,
    future: Columns | None = None,
    as_cases: bool = False,
) -> tuple[ColumnRoles, RowTimes | None]:
    """Take each role from `options`, otherwise from `schema` if its columns exist, otherwise from the data.

    Args:
        columns: The history.
        options: The columns that the user named.
        schema: The training table of a model.
        future: The table of known covariates.
        as_cases: Whether a column called `y` is an ordinary channel.

    Returns:
        The roles, and the row times (None without a time column).
    """
    roles = _get_named_roles(columns, options, schema, future)

    def find_unassigned(names: Sequence[str]) -> list[str]:
        matches = [match for name in names if (match := columns.find_name(name))]
        return matches if len(matches) == len(names) and set(matches).isdisjoint(roles.assigned_names) else []

    if schema:
        roles.times = roles.times or find_unassigned(schema.get("timestamp_columns", []))
        roles.targets = roles.targets or find_unassigned(schema["target_names"])
        if options.hierarchy is None and all(map(columns.find_name, names := schema.get("hierarchy", []))):
            roles.hierarchy = columns.require_names(names, "in the hierarchy of the model")
    roles.targets = roles.targets or find_unassigned(columns.declared_roles.targets)
    declared_covariates = [name for name in columns.declared_roles.covariates if name not in roles.assigned_names]
    if not schema and not as_cases and not roles.covariates:
        roles.covariates = declared_covariates

    def get_candidates() -> list[str]:
        return [name for name in roles.get_unassigned_names(columns) if name not in declared_covariates]

    roles.times = roles.times or infer_time_columns(columns, get_candidates())
    if options.date_format and not roles.times:
        roles.times = get_candidates()[:1]
    times = parse_row_times(columns, roles.times, options) if roles.times else None
    roles.ids = roles.ids or find_unassigned(schema.get("id_columns", []) if schema else [])
    roles.ids = roles.ids or infer_id_columns(columns, get_candidates(), times, roles.hierarchy)
    roles.ids = list(dict.fromkeys([*roles.hierarchy, *roles.ids]))
    _check_single_roles(roles)
    roles.targets = roles.targets or ([] if as_cases else _find_named_target(get_candidates()))

    if future is not None:
        _assign_future_roles(roles, columns, future, schema)
    candidates = [name for name in get_candidates() if name not in (*roles.known, *columns.declared_roles.ids)]
    roles.targets = roles.targets or _find_measurements(columns, candidates, times is not None)
    if not roles.targets:
        raise InputError(
            f"{columns.source_name} has no numeric column to model among {format_list(columns.names, 20)}"
            + (f" ({format_list(roles.known)} would be known from the future table)" if roles.known else "")
            + f". Name one with {format_option('target')}."
        )
    if not schema:
        covariates = {*roles.covariates, *roles.known}
        roles.covariates = [*(name for name in columns.names if name in covariates), *roles.future_only]
    return roles, times


def _get_named_roles(
    columns: Columns, options: ReadOptions, schema: DataSchema | None, future: Columns | None
) -> ColumnRoles:
    def require_option(names: Sequence[str], keyword: str) -> list[str]:
        return columns.require_names(names, f"named by {format_option(keyword)}")

    def is_future_only(name: str) -> bool:
        return future is not None and not columns.find_name(name) and bool(future.find_name(name))

    # The cases that a trained model classifies need no labels.
    label = options.label_column or ""
    has_label = label and (not schema or columns.find_name(label))
    roles = ColumnRoles(
        times=require_option(options.timestamp_columns, "timestamp_column"),
        ids=require_option(options.id_columns, "id_column"),
        targets=require_option(options.targets, "target"),
        covariates=require_option([name for name in options.covariates if not is_future_only(name)], "covariates"),
        labels=require_option([label] if has_label else [], "label_column"),
        hierarchy=require_option(options.hierarchy or (), "hierarchy"),
        known=require_option(options.known_covariates, "known_covariates"),
    )
    roles.covariates += [name for name in roles.known if name not in roles.covariates]
    if schema:
        required = []
        for covariate in schema["covariates"]:
            is_from_future = covariate["role"] == "known" and is_future_only(covariate["name"])
            table = future if future is not None and is_from_future else columns
            required += table.require_names([covariate["name"]], "a covariate of the model")
            if covariate["role"] == "past" and required[-1] in roles.known:
                raise InputError(f"The model reads only past values of {quote_value(required[-1])}. Train a new one.")
        if unknown := [name for name in roles.covariates if name not in required]:
            raise InputError(f"The model was not trained with the covariate {format_list(unknown)}. Train a new one.")
        roles.covariates = required
    _check_single_roles(roles)
    return roles


def _check_single_roles(roles: ColumnRoles) -> None:
    if conflicts := [name for name, count in Counter(roles.assigned_names).items() if count > 1]:
        raise InputError(
            f"The column {quote_value(conflicts[0])} has two roles. It can be an id, a time, a target or a covariate."
        )


def _assign_future_roles(roles: ColumnRoles, columns: Columns, future: Columns, schema: DataSchema | None) -> None:
    """Fill in the fields of `roles` that concern `future`, and refuse a column of it that would have no effect."""
    roles.future_keys = {name: match for name in roles.ids if (match := future.find_name(name))}
    roles.future_times = [match for name in roles.times if (match := future.find_name(name))]
    if len(roles.future_times) < len(roles.times):
        candidates = [name for name in future.names if not columns.find_name(name) or name in roles.future_times]
        roles.future_times = infer_time_columns(future, candidates) or infer_time_columns(future, future.names)
        roles.future_times = roles.future_times or future.require_names(roles.times, "the time column")
    keys = {*roles.future_keys.values(), *roles.future_times}
    for future_name in future.names:
        name = columns.find_name(future_name)
        if future_name in keys or name in (*roles.times, *roles.targets) or _is_row_number(future, future_name):
            continue
        if name is None and (future.infer_type(future_name) != "empty" or future_name in roles.covariates):
            roles.future_only.append(future_name)
        # An empty future column is a placeholder, unless the history shows that an empty cell means "no".
        elif name and (future.infer_type(future_name) != "empty" or is_indicator_column(columns, name)):
            roles.known.append(name)
    roles.known += roles.future_only

    # A held-out table has all targets beside the covariates. Any other target in `future` was meant as a covariate.
    future_targets = [
        name for name in roles.targets if (match := future.find_name(name)) and future.infer_type(match) != "empty"
    ]
    if future_targets and (future_targets != roles.targets or (schema and not roles.known)):
        raise InputError(
            f"The model cannot use the future values of {format_list(future_targets)}, because it forecasts them as "
            f"targets. Remove them from {format_option('future_df')}, or train a model with "
            f"{format_option('future_df')} and other columns as {format_option('target')}."
        )
    if schema:
        pairs = zip(roles.covariates, schema["covariates"], strict=True)
        usable = [name for name, covariate in pairs if covariate["role"] != "past"]
        if unusable := [name for name in roles.known if name not in usable]:
            raise InputError(
                f"The model cannot use the future values of {format_list(unusable)}, because it was not trained with "
                f"them as known covariates. Remove them from {format_option('future_df')}, or train a model with them."
            )
    elif not roles.known:
        raise InputError(
            f"{future.source_name} has no covariate column: it has {format_list(future.names)}. Add the columns whose "
            f"future values are known, or omit {format_option('future_df')}."
        )


def _find_named_target(candidates: list[str]) -> list[str]:
    names = {name.strip().lower(): name for name in reversed(candidates)}
    # Together with `x` and `z`, `y` is an axis of a sensor.
    is_axis = {"x", "z"} <= set(names)
    return [names[key] for key in TARGET_NAMES if key in names and not (key == "y" and is_axis)][:1]


def _find_measurements(columns: Columns, candidates: list[str], has_time: bool) -> list[str]:
    """Return the numeric columns except row numbers, codes and calendar features, unless there are no others."""

    def is_metadata(name: str) -> bool:
        is_key = KEY_NAME_PATTERN.fullmatch(normalize_name(name))
        is_calendar_feature = has_time and get_calendar_field(name) in _CALENDAR_FEATURES
        return _is_row_number(columns, name) or (bool(is_key or is_calendar_feature) and holds_integers(columns, name))

    numeric_names = [name for name in candidates if columns.infer_type(name) == "number"]
    return [name for name in numeric_names if not is_metadata(name)] or numeric_names


def _is_row_number(columns: Columns, name: str) -> bool:
    key = normalize_name(name)
    if not _ROW_NUMBER_NAME_PATTERN.fullmatch(key) or columns.infer_type(name) != "number":
        return False
    numbers = np.sort(columns.parse_numbers(name))
    return len(numbers) > 1 and bool(np.mean(np.diff(numbers) == 1) >= 0.8)
