"""Reading of a long table that exceeds memory, as partitions that each contain whole series."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from tempfile import TemporaryFile, gettempdir
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from pyarrow.dataset import ParquetFragmentScanOptions

from hf_ts.data.io.files import wrap_read_errors
from hf_ts.data.io.list_columns import is_list_type
from hf_ts.data.io.sources import Source, load_columns, open_source
from hf_ts.data.options import ReadOptions
from hf_ts.data.reading import read_table
from hf_ts.data.schema.data_schema import DataSchema
from hf_ts.data.schema.roles import ColumnRoles, assign_roles
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option

# These do not depend on the available memory, so that a file gives the same result on every machine.
MAX_UNPARTITIONED_CELLS = 100_000_000
PARTITION_CELLS = 25_000_000
_BATCH_CELLS = 3_000_000
_MAX_PARTITIONS = 500  # Each is an open file.

type PartitionLoader = Callable[[], pa.Table]


class _PartitionPlan(NamedTuple):
    batches: Iterator[pa.Table]
    partition_count: int
    id_names: list[str]
    time_name: str


def read_partitions(
    source: Any, options: ReadOptions, *, future: Any = None, trained: DataSchema | None = None, **keywords: Any
) -> Iterator[SeriesTable]:
    """Yield the result of `read_table`, once for a table that fits in memory and otherwise once for each partition.

    A hash of its id assigns each series to a partition, so the first partition is a random sample. The others are
    read with its schema. The arguments are those of `read_table`.
    """
    opened = open_source(source, options.decimal, options.sheet)
    plan = _plan_partitions(opened, options, trained)
    if plan is None:
        table = read_table(opened, options, future=future, trained=trained, **keywords)
        del opened  # It may reference the whole text of a file.
        yield table
        return
    if future is not None:
        future = load_columns(future, options.decimal, default_name="the future table")
    options, calendar = replace(options, timestamp_columns=[plan.time_name]), None
    with ExitStack() as files:
        loaders, boundary_series = _write_partitions(plan, files)
        # The first rows of a sorted table may have a constant id column, which a whole partition reveals.
        inferred_ids = _infer_roles(loaders[0](), opened, options, trained).ids
        if not set(inferred_ids) <= set(plan.id_names):
            batches = (pa.table(batch) for load in loaders for batch in load().to_batches() if len(batch))
            plan = plan._replace(batches=batches, id_names=list(dict.fromkeys([*inferred_ids, *plan.id_names])))
            loaders, boundary_series = _write_partitions(plan, files)
        options = replace(options, id_columns=plan.id_names)
        for number, load in enumerate(loaders, 1):
            # Zero filling and incomplete periods depend on the first and last time of the whole table, so each
            # partition temporarily includes the series that have those times.
            extra_series = [rows for loader, rows in boundary_series if loader is not load]
            name = f"part {number} of {opened.name}"
            partition = replace(opened, data=pa.concat_tables([load(), *extra_series]), name=name)
            table = read_table(partition, options, future=future, trained=trained, **keywords)
            del partition
            trained, calendar = trained or table.get_schema(), calendar or table.calendar
            if (table.calendar.freq, table.calendar.stride) != (calendar.freq, calendar.stride):
                raise InputError(f"The series of {opened.name} differ in frequency. Pass {format_option('freq')}.")
            options = replace(options, targets=table.target_names)
            table = table.head(len(table.series) - len(extra_series))
            yield replace(table, summary=f"Part {number} of {len(loaders)}: {table.summary}", num_parts=len(loaders))


def _infer_roles(rows: pa.Table, source: Source, options: ReadOptions, schema: DataSchema | None) -> ColumnRoles:
    # Known covariates may exist only in the future table, which plays no part in finding the keys.
    if schema:
        schema = {**schema, "covariates": [each for each in schema["covariates"] if each["name"] in rows.column_names]}
    options = replace(options, covariates=[name for name in options.covariates if name in rows.column_names])
    return assign_roles(load_columns(Source(rows, source.name), options.decimal), options, schema)[0]


def _plan_partitions(source: Source, options: ReadOptions, schema: DataSchema | None) -> _PartitionPlan | None:
    """Return None for a table that is small enough, or that cannot be partitioned."""
    data = source.data
    if hasattr(data, "to_batches") and hasattr(data, "count_rows"):
        with wrap_read_errors(source.name):
            arrow_schema, row_count = data.schema, data.count_rows()
    elif hasattr(data, "with_format") and hasattr(data, "num_rows"):
        arrow_schema, row_count = data.features.arrow_schema, data.num_rows
    else:
        return None
    cell_count = row_count * len(arrow_schema)
    if cell_count <= MAX_UNPARTITIONED_CELLS or any(map(is_list_type, arrow_schema.types)):
        return None
    batches = _iterate_batches(source, arrow_schema, max(1, _BATCH_CELLS // len(arrow_schema)))
    first_batches = [next(batches)]
    while sum(map(len, first_batches)) * len(arrow_schema) < min(_BATCH_CELLS, MAX_UNPARTITIONED_CELLS):
        first_batches.append(next(batches))
    roles = _infer_roles(pa.concat_tables(first_batches), source, options, schema)
    if not roles.ids or len(roles.times) != 1 or not {*roles.ids, *roles.times} <= set(arrow_schema.names):
        return None
    time_type = arrow_schema.field(roles.times[0]).type
    if not (pa.types.is_temporal(time_type) or pa.types.is_integer(time_type)):
        return None
    partition_count = min(-(-cell_count // PARTITION_CELLS), _MAX_PARTITIONS)
    return _PartitionPlan(chain(first_batches, batches), partition_count, roles.ids, roles.times[0])


def _iterate_batches(source: Source, arrow_schema: pa.Schema, batch_size: int) -> Iterator[pa.Table]:
    # Dictionary columns are decoded, because the whole dictionary would be written with every slice of a batch.
    fields = [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in arrow_schema
    ]
    with wrap_read_errors(source.name):
        if hasattr(source.data, "with_format"):
            batches = source.data.with_format("arrow").iter(batch_size)
        else:
            batches = source.data.to_batches(
                batch_size=batch_size,
                batch_readahead=0,
                fragment_readahead=0,
                use_threads=False,
                fragment_scan_options=ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True),
            )
        yield from (pa.table(batch).cast(pa.schema(fields, arrow_schema.metadata)) for batch in batches if len(batch))


def _write_partitions(
    plan: _PartitionPlan, files: ExitStack
) -> tuple[list[PartitionLoader], list[tuple[PartitionLoader, pa.Table]]]:
    """Copy the batches to temporary Arrow files.

    Returns:
        The loader of each partition, largest first; and for the series with the first and with the last time, the
        loader of its partition and its rows.
    """
    count = plan.partition_count
    partition_files = [files.enter_context(TemporaryFile()) for _ in range(count)]  # noqa: SIM115
    writers: list[Any] = []
    row_counts, extreme_times = np.zeros(count, np.int64), []
    try:
        for batch in plan.batches:
            writers = writers or [pa.ipc.new_stream(file, batch.schema) for file in partition_files]
            hashes = _hash_ids(batch, plan.id_names)
            partition_indices = (hashes % count).astype(np.int16)
            lengths = np.bincount(partition_indices, minlength=count)
            sorted_batch = batch.take(partition_indices.argsort(kind="stable"))
            for writer, end, length in zip(writers, lengths.cumsum(), lengths, strict=True):
                writer.write_table(sorted_batch.slice(end - length, length))
            row_counts += lengths
            times = batch[plan.time_name]
            bounds = [time for time in pc.min_max(times).values() if time.is_valid]
            extreme_times += [(time.as_py(), hashes[pc.index(times, time).as_py()]) for time in bounds]
        for writer, file in zip(writers, partition_files, strict=True):
            writer.close()
            file.flush()
    except OSError as error:
        raise OSError(f"Cannot copy the table to {gettempdir()}: {error}. Set TMPDIR to a larger disk.") from error

    def build_loader(index: int) -> PartitionLoader:
        descriptor = partition_files[index].fileno()
        return lambda: pa.ipc.open_stream(pa.py_buffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))).read_all()

    order = np.argsort(-row_counts, kind="stable").tolist()
    loaders = {index: build_loader(index) for index in order if row_counts[index]}
    boundary_series = []
    for id_hash in {id_hash for _, id_hash in (min(extreme_times), max(extreme_times))} if extreme_times else ():
        rows = (loader := loaders[id_hash % count])()
        boundary_series.append((loader, rows.filter(_hash_ids(rows, plan.id_names) == id_hash)))
    return list(loaders.values()), boundary_series


def _hash_ids(table: pa.Table, id_names: list[str]) -> np.ndarray:
    # Ids are hashed as text, because pandas converts the integers of a batch with a null to floats.
    texts = pa.table({name: table[name].cast(pa.large_string()).dictionary_encode() for name in id_names})
    return pd.util.hash_pandas_object(texts.to_pandas(), index=False).to_numpy()
