"""Expansion of tables with one series in each row, stored in list columns, as on the Hub and in GluonTS."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
lazy import pyarrow.compute as pc

from hf_ts.data.io.columns import Columns, DeclaredRoles
from hf_ts.data.time_index.frequency import select_calendar
from hf_ts.data.time_index.timeline import Timeline
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list, quote_value

_ID_NAMES = ("item_id", "id", "unique_id")
_START_NAMES = ("start", "start_timestamp", "start_date", "start_time")
_GLUONTS_PREFIXES = ("feat_static_", "feat_dynamic_", "past_feat_dynamic_")


@dataclass
class _Fields:
    """The columns of a nested table: one value for each series (`static`), or one list for each (`dynamic`)."""

    static: dict[str, pa.Array] = field(default_factory=dict)
    dynamic: dict[str, pa.Array] = field(default_factory=dict)


def is_list_type(data_type: pa.DataType) -> bool:
    """Whether `data_type` is one of Arrow's list types."""
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def expand_list_columns(table: pa.Table, source_name: str, decimal: str | None, freq: str | None) -> Columns:
    """Return one row for each list element.

    The times come from a list of timestamps, or from a `start` column and a frequency. GluonTS's `feat_*` fields
    become covariates, and the part of a `feat_dynamic_*` list beyond the target becomes their future values.

    Args:
        table: A table with at least one list column.
        source_name: The name of the table in messages.
        decimal: The `decimal` option.
        freq: The frequency to use if the table has no `freq` column.
    """
    fields, notes = _split_fields(table), []
    covariates = [name for name in (*fields.static, *fields.dynamic) if name.startswith(_GLUONTS_PREFIXES)]
    extendable = [name for name in covariates if name.startswith("feat_dynamic_")]
    lengths = {name: _get_lengths(lists) for name, lists in fields.dynamic.items()}
    history_lengths = next((lengths[name] for name in lengths if name not in extendable), None)
    if history_lengths is None or not history_lengths.any():
        raise InputError(f"{source_name} has no list column with target values.")
    for name, own_lengths in lengths.items():
        if (own_lengths < history_lengths if name in extendable else own_lengths != history_lengths).any():
            raise InputError(
                f"In {source_name}, the lists of {quote_value(name)} differ in length from the others in their row "
                f"({format_list(lengths)}). Remove the columns that do not have one value for each time step."
            )
    id_name = next((name for name in _ID_NAMES if name in fields.static), "item_id")
    if id_name not in fields.dynamic and id_name not in fields.static:
        fields.static = {id_name: pa.array(np.arange(len(table))), **fields.static}

    start_times = None
    if not any(_holds_times(name, lists) for name, lists in fields.dynamic.items()):
        start_name = next((name for name in _START_NAMES if name in fields.static), None)
        freq = _get_frequency(fields, source_name) or freq
        if start_name and freq:
            start_times = _parse_start_times(fields.static[start_name], source_name)
        elif start_name:
            notes.append(f"{quote_value(start_name)} gives dates only together with {format_option('freq')}")
        # A date that is constant within a series must not be selected as its time column.
        is_date = {
            name: name == start_name or pa.types.is_temporal(cells.type) for name, cells in fields.static.items()
        }
        fields.static = {name: cells for name, cells in fields.static.items() if not is_date[name]}

    def build_frame(names: list[str], starts: np.ndarray, counts: np.ndarray) -> pd.DataFrame:
        series_indices = np.repeat(np.arange(len(table)), counts)
        positions = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        cells = {name: fields.static[name].take(series_indices) for name in names if name in fields.static}
        for name in (name for name in names if name in fields.dynamic):
            list_offsets = lengths[name].cumsum() - lengths[name]
            cells[name] = fields.dynamic[name].flatten().take(list_offsets[series_indices] + positions)
        frame = convert_arrow_table(pa.table(cells))
        if start_times is not None:
            calendar, _ = select_calendar(Timeline.from_start_times(start_times), freq)
            ticks = calendar.to_ticks(start_times)[series_indices] + positions * calendar.stride
            codes, unique_ticks = pd.factorize(ticks)
            frame.insert(1, "timestamp", calendar.to_times(unique_ticks).take(codes))
        return frame.astype({name: "category" for name in names if name in covariates and "_cat" in name})

    history = build_frame([*fields.static, *fields.dynamic], np.zeros_like(history_lengths), history_lengths)
    future = None
    if known := [name for name in extendable if (lengths[name] > history_lengths).any()]:
        future_lengths = np.min([lengths[name] for name in known], axis=0) - history_lengths
        future = Columns(build_frame([id_name, *known], history_lengths, future_lengths), source_name, decimal)
    targets = tuple(name for name in fields.dynamic if name.startswith("target_") and "target" in table.column_names)
    roles = DeclaredRoles((id_name,), () if "target" in fields.dynamic else targets, tuple(covariates), future)
    return Columns(history, source_name, decimal, notes=notes, declared_roles=roles)


def convert_arrow_table(table: pa.Table, release_memory: bool = False) -> pd.DataFrame:
    """Convert a flat table to pandas, with fractional DECIMAL columns as float64.

    With `release_memory`, each column is freed once converted, which makes `table` unusable.
    """
    for index, column_field in enumerate(table.schema):
        if pa.types.is_decimal(column_field.type) and column_field.type.scale > 0:
            # The direct cast is not correctly rounded.
            table = table.set_column(index, column_field.name, table[index].cast(pa.string()).cast(pa.float64()))
    return table.to_pandas(date_as_object=False, split_blocks=release_memory, self_destruct=release_memory)


def _split_fields(table: pa.Table) -> _Fields:
    """Split each list of lists, and each list of static features, into the columns `name_0`, `name_1` and so on."""
    fields = _Fields()
    for name in table.column_names:
        cells = table[name].combine_chunks()
        if not is_list_type(cells.type):
            if cells.null_count < len(cells):
                fields.static[name] = cells
        elif name.startswith("feat_static_") or is_list_type(cells.type.value_type):
            destination = fields.static if name.startswith("feat_static_") else fields.dynamic
            if np.ptp(counts := _get_lengths(cells)):
                raise InputError(f"The column {quote_value(name)} must have the same number of entries in each row.")
            destination |= {f"{name}_{index}": pc.list_element(cells, index) for index in range(counts[0])}
        elif cells.null_count < len(cells):
            fields.dynamic[name] = cells
    return fields


def _get_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _holds_times(name: str, lists: pa.Array) -> bool:
    return name == "timestamp" or pa.types.is_temporal(lists.type.value_type)


def _get_frequency(fields: _Fields, source_name: str) -> str | None:
    """Remove the `freq` column from `fields` and return its value."""
    if "freq" not in fields.static:
        return None
    frequencies = fields.static.pop("freq").unique().to_pylist()
    if len(frequencies) > 1:
        raise InputError(f"The series of {source_name} differ in frequency: {format_list(frequencies)}.")
    return str(frequencies[0])


def _parse_start_times(cells: pa.Array, source_name: str) -> pd.DatetimeIndex:
    starts = cells.to_pandas() if pa.types.is_temporal(cells.type) else cells.cast(pa.string()).to_pandas()
    start_times = pd.DatetimeIndex(pd.to_datetime(starts, format="ISO8601", errors="coerce")).as_unit("us")
    if start_times.hasnans:
        row = start_times.isna().argmax()
        raise InputError(
            f"In {source_name}, the start of series {row + 1:,}, {quote_value(cells[row])}, is not a date."
        )
    return start_times
