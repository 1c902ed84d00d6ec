"""Conversion of in-memory tables and Arrow datasets to columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from hf_ts.data.io.columns import CALENDAR_FIELDS, Columns, DeclaredRoles, deduplicate_names, normalize_name
from hf_ts.data.io.list_columns import convert_arrow_table, expand_list_columns, is_list_type
from hf_ts.data.time_index.date_parsing import DATE_PATTERN
from hf_ts.errors import InputError


def get_library_name(data: Any) -> str:
    """Return the top-level package of the type of `data`, which avoids importing optional libraries."""
    return type(data).__module__.partition(".")[0]


def convert_to_columns(data: Any, source_name: str, decimal: str | None, freq: str | None) -> Columns:
    """Return the columns of a pandas, polars, Arrow or `datasets` table, or of an iterable of GluonTS entries.

    Args:
        data: The table. It is not modified.
        source_name: The name of the table in messages.
        decimal: The `decimal` option.
        freq: The frequency of series that are stored as a start date and a list.
    """
    library = get_library_name(data)
    is_arrow_dataset = library == "pyarrow" and hasattr(data, "to_table")
    if is_arrow_dataset:
        data = data.to_table()
    elif library == "datasets" and hasattr(data, "num_rows"):
        data = data.with_format("arrow")[:]
    elif library == "polars" and hasattr(data, "collect_schema"):
        data = data.lazy().collect().to_arrow()
    elif isinstance(data, pd.Series):
        data = data.to_frame("target" if data.name is None else data.name)
    elif isinstance(data, pd.DataFrame) and len(data) and isinstance(data.iloc[0].get("target"), list | np.ndarray):
        data = _convert_entries(data.reset_index(drop=data.index.name is None).to_dict("records"), source_name)
    elif (library == "gluonts" or isinstance(data, list)) and isinstance(next(iter(data), None), Mapping):
        data = _convert_entries(data, source_name)
    if not isinstance(data, pa.Table | pd.DataFrame):
        raise InputError(
            f"Cannot read a {type(data).__name__}. Pass a path, a pandas or polars DataFrame, a datasets.Dataset "
            "or a Hub dataset id."
        )
    if not len(data):
        raise InputError(f"There are no rows in {source_name}.")
    if isinstance(data, pa.Table):
        if any(map(is_list_type, data.schema.types)):
            return expand_list_columns(data, source_name, decimal, freq)
        data = convert_arrow_table(data, release_memory=is_arrow_dataset)
        if is_arrow_dataset:
            pa.default_memory_pool().release_unused()
    frame, id_names = _flatten_axes(data)
    if frame.empty:
        raise InputError(f"There are no columns in {source_name}.")
    return Columns(frame, source_name, decimal, declared_roles=DeclaredRoles(ids=id_names))


def _convert_entries(entries: Iterable[Mapping[str, Any]], source_name: str) -> pa.Table:
    """Convert dictionaries whose values may be multidimensional arrays, and whose `start` may be a `pd.Period`."""
    try:
        return pa.Table.from_struct_array(pa.array(list(map(_convert_entry, entries))))
    except (ValueError, pa.ArrowTypeError) as error:
        raise InputError(f"The entries of {source_name} do not have consistent types: {error}.") from error


def _convert_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    record = dict(entry)
    if isinstance(record.get("target"), list):
        record["target"] = np.array(record["target"], np.float64)  # GluonTS writes a missing value as "NaN".
    if isinstance(start := record.get("start"), pd.Period):
        record |= {"start": start.to_timestamp(), "freq": start.freqstr}
    return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in record.items()}


def _flatten_axes(frame: pd.DataFrame) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Convert informative index levels to columns, and column labels to distinct strings.

    Returns:
        The frame, and the names of the index levels that identify a series.
    """
    levels = [frame.index.get_level_values(position) for position in range(frame.index.nlevels)]
    is_time = [_is_time_level(level) for level in levels]
    level_columns, id_names = {}, []
    for position, level in enumerate(levels):
        name, is_last = level.name, position == len(levels) - 1
        is_id = not is_time[position] and not is_last and normalize_name(str(name)) not in CALENDAR_FIELDS
        if name is None:
            if is_last and level.dtype.kind in "iuf" and not (any(is_time) and 2 * level.nunique() <= len(level)):
                continue  # Row numbers.
            is_id = not is_time[position] and (len(levels) > 1 or 2 * level.nunique() <= len(level))
            name = "timestamp" if is_time[position] else f"level_{position}"
        if name not in frame.columns:
            level_columns[name] = level
        if is_id:
            id_names.append(str(name))
    labels = [*level_columns, *frame.columns.tolist()]
    if level_columns:
        frame = pd.concat([pd.DataFrame(level_columns), frame.reset_index(drop=True)], axis=1)
    names = ["_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label) for label in labels]
    names = deduplicate_names(names)
    return frame if names == labels else frame.set_axis(names, axis=1), tuple(id_names)


def _is_time_level(level: pd.Index) -> bool:
    return isinstance(level, pd.DatetimeIndex | pd.PeriodIndex) or bool(DATE_PATTERN.fullmatch(str(level[0])))
