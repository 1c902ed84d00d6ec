"""Atomic writes of files and directories, and result tables as CSV or Parquet."""

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import time, timezone
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa

from hf_ts.data.io.formula_escaping import escape_formulas
from hf_ts.errors import InputError
from hf_ts.formatting import escape_control_characters, quote_value

TABLE_SUFFIXES = (".csv", ".parquet")
_CSV_CHUNK_ROWS = 500_000
# From Linux's <fcntl.h> and <linux/fs.h>.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

PathLike = str | os.PathLike


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[object] = ()) -> None:
    """Refuse, before training, an output file that is not writable, is named twice or would overwrite an input."""
    names = ["/dev/stdin" if name == "-" else name for name in inputs if isinstance(name, str | os.PathLike)]
    sources = [path.resolve() for name in names if (path := Path(name).expanduser()).exists()]
    checked_paths: list[Path] = []
    for output in [Path(output) for output in outputs if output is not None]:
        path, quoted_path = Path(os.path.realpath(output)), quote_value(output, 200)
        if path.is_dir():
            raise InputError(f"The output {quoted_path} is a directory. Name a file.")
        if path.is_file() and any(_is_part_of(path, source) for source in sources):
            raise InputError(f"The output {quoted_path} is also an input, which would be lost. Choose another name.")
        if path in checked_paths:
            raise InputError(f"Two outputs would both be written to {quoted_path}. Give each its own name.")
        directory = next(parent for parent in path.parents if parent.exists())
        can_create = directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)
        if not (_is_stream(output) or (can_create and (not path.exists() or os.access(path, os.W_OK)))):
            raise InputError(f"The output {quoted_path} cannot be written. Choose a writable directory.")
        checked_paths.append(path)


def _is_part_of(path: Path, source: Path) -> bool:
    """Return whether the file `path` is the input `source`, or one of the Parquet files of an input directory."""
    if source.is_dir():
        return path.is_relative_to(source) and path.suffix.lower() == ".parquet"
    return source.is_file() and path.samefile(source)


def check_table_path(path: PathLike | None) -> None:
    """Require that `path` is None, a stream, or a file whose suffix names a table format."""
    if path is not None and Path(path).suffix.lower() not in TABLE_SUFFIXES and not _is_stream(Path(path)):
        raise InputError(f"The output {quote_value(path, 200)} must end in {' or '.join(TABLE_SUFFIXES)}.")


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device such as `/dev/null` or a pipe, which is written to and never replaced."""
    return path.is_char_device() or path.is_fifo()


def _build_temporary_path(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, because libraries choose the format by it.
    return target.with_name(f".{target.stem[:50]}.partial-{secrets.token_hex(4)}{target.suffix}")


def _flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it only if the block succeeds."""
    if _is_stream(Path(path)):
        yield Path(path)
        return
    target = Path(path).resolve()
    temporary = _build_temporary_path(target)
    try:
        if target.exists():
            # Copy the permissions before any content is written.
            temporary.touch()
            shutil.copymode(target, temporary)
        yield temporary
        _flush_to_disk(temporary)
        temporary.replace(target)
    except OSError as error:
        # Report the destination: the original error names no file, or the temporary one.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: PathLike, replaced_names: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty directory beside `path`, whose entries move into `path` only if the block succeeds.

    Args:
        replaced_names: Entries of an existing `path` to delete. Any other stays, unless the block writes its name.
    """
    target = Path(path).resolve()
    temporary = _build_temporary_path(target)
    temporary.mkdir()
    # Some libraries make their files private; the new directory's mode reflects the user's umask.
    file_mode = temporary.stat().st_mode & 0o666
    try:
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        for file in temporary.rglob("*"):
            if file.is_file() and not file.is_symlink():
                file.chmod(file_mode)
                _flush_to_disk(file)
        if not target.exists():
            temporary.rename(target)
        else:
            _replace_entries(temporary, target, {*replaced_names, *(entry.name for entry in temporary.iterdir())})
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _replace_entries(source: Path, target: Path, names: set[str]) -> None:
    """Replace the entries `names` of `target` with those of `source`, so that old and new are never there together.

    On Linux the two directories are exchanged in one step, if `target` has no other entry and is not the working
    directory. Otherwise all old entries are moved to a backup directory before any new one is moved in.
    """
    existing = {entry.name for entry in target.iterdir()}
    if sys.platform == "linux" and existing <= names and not Path.cwd().is_relative_to(target):
        exchange = getattr(ctypes.CDLL(None), "renameat2", None)
        if exchange and exchange(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
            return
    backup = _build_temporary_path(target)
    backup.mkdir()
    moves = [(target / name, backup / name) for name in existing & names]
    moves += [(entry, target / entry.name) for entry in source.iterdir()]
    completed = []
    try:
        for origin, destination in moves:
            origin.rename(destination)
            completed.append((origin, destination))
    except BaseException:
        for origin, destination in reversed(completed):
            destination.rename(origin)
        backup.rmdir()
        raise
    shutil.rmtree(backup)


def write_table(frames: pd.DataFrame | Iterable[pd.DataFrame], path: PathLike | None) -> None:
    """Write a frame, or the chunks of one, as CSV or Parquet. Without a path, CSV goes to standard output."""
    check_table_path(path)
    chunks = iter([frames] if isinstance(frames, pd.DataFrame) else frames)
    if path is None:
        for block in _encode_csv(chunks):
            _write_stdout(block)
        return
    with atomic_file(path) as temporary, temporary.open("wb") as file:
        if Path(path).suffix.lower() == ".parquet":
            _write_parquet(chunks, file)
        else:
            file.writelines(_encode_csv(chunks))


def _write_stdout(block: bytes) -> None:
    # UTF-8 whatever the locale, except in notebooks, whose output takes only text.
    sys.stdout.flush()
    if sys.stdout.isatty():
        block = escape_control_characters(block.decode()).encode()
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()
    else:
        sys.stdout.write(block.decode())


def _write_parquet(chunks: Iterator[pd.DataFrame], file: BinaryIO) -> None:
    import pyarrow.parquet as pq

    tables = (pa.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
    first = next(tables, pa.table({}))
    dictionary_columns = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, first.schema, use_dictionary=dictionary_columns) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _encode_csv(chunks: Iterator[pd.DataFrame]) -> Iterator[bytes]:
    """Yield CSV bytes. Arrow kernels are much faster than `to_csv`, and Arrow's own writer would quote all text."""
    import pyarrow.compute as pc

    has_time_of_day: dict[str, bool] = {}
    for chunk_index, chunk in enumerate(chunks):
        if chunk_index == 0:
            yield (",".join(_format_texts(chunk.columns)) + "\n").encode()
        for name, cells in chunk.items():
            if cells.dtype.kind == "M" and not has_time_of_day.get(name):
                has_time_of_day[name] = not pd.DatetimeIndex(cells).is_normalized or cells.dt.tz is not None
        for start in range(0, len(chunk), _CSV_CHUNK_ROWS):
            rows = chunk.iloc[start : start + _CSV_CHUNK_ROWS]
            columns = [_format_column(cells, has_time_of_day.get(name, False)) for name, cells in rows.items()]
            comma, newline = (pa.scalar(separator, pa.large_string()) for separator in ",\n")
            lines = pc.binary_join_element_wise(*columns, comma, null_handling="replace")
            yield (
                pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), newline)[0]
                .as_buffer()
                .to_pybytes()
            )
            yield b"\n"


def _format_column(cells: pd.Series, has_time_of_day: bool) -> pa.Array:
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iuf":
        return pa.array(cells.to_numpy(), from_pandas=True).cast(pa.large_string())
    codes, labels = cells.factorize()
    texts = _format_times(labels, has_time_of_day) if isinstance(labels, pd.DatetimeIndex) else _format_texts(labels)
    return pa.array(texts.to_numpy(object), pa.large_string()).take(pa.array(codes, mask=codes < 0))


def _format_times(times: pd.DatetimeIndex, has_time_of_day: bool) -> pd.Index:
    local_times = times.tz_localize(None)
    arrow_type = pa.date32() if not has_time_of_day else pa.timestamp("us" if local_times.microsecond.any() else "s")
    texts = pd.Index(
        pa.array(local_times).cast(arrow_type, safe=False).cast(pa.large_string()).to_pandas(), dtype="str"
    )
    if times.tz is None:
        return texts
    codes, offsets = (local_times - times.tz_convert(None)).factorize()
    suffixes = [time(tzinfo=timezone(offset)).isoformat().removeprefix("00:00:00") for offset in offsets]
    return texts + pd.Index(suffixes, dtype="str")[codes]


def _format_texts(texts: pd.Index) -> pd.Index:
    texts = escape_formulas(texts.astype("str"))
    # Semicolons and tabs are quoted too, since a spreadsheet may take either for the separator.
    return texts.where(~texts.str.contains('[",;\t\r\n]'), '"' + texts.str.replace('"', '""') + '"')
