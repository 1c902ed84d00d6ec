"""Loading of a path, a frame, a dataset or a Hub dataset id as columns."""

import csv
import io
import json
import os
import re
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
lazy import datasets
lazy from pyarrow.dataset import HivePartitioning
lazy from pyarrow.dataset import dataset as open_arrow_dataset
lazy from pyarrow.parquet import read_table as read_parquet_table

from hf_ts.data.io.columns import Columns
from hf_ts.data.io.csv_reader import read_csv_columns
from hf_ts.data.io.files import decode_text, format_path, read_bytes, wrap_read_errors
from hf_ts.data.io.frames import convert_to_columns, get_library_name
from hf_ts.data.io.tsf_reader import is_tsf_text, parse_tsf
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list, quote_value

_HUB_PREFIX = "hf://datasets/"
_PARQUET_SUFFIXES = (".parquet", ".pq")
_PARQUET_SIGNATURE = b"PAR1"
_SPLIT_PATTERN = re.compile(r"(?:^|/)(train|validation|test)(?:-\d[\w-]*\.\w+$|\.\w+$|/)")


@dataclass(frozen=True)
class Source:
    """An opened source. Parquet files and datasets are not yet loaded into memory.

    Attributes:
        data: `Columns`, or any input of `convert_to_columns`.
        name: The name of the source in messages.
        notes: Descriptions of the sheet or split that was selected, for the summary.
        dataset_id: The id of the Hub dataset.
    """

    data: Any
    name: str
    notes: tuple[str, ...] = ()
    dataset_id: str | None = None


def load_columns(
    source: Any,
    decimal: str | None = None,
    *,
    sheet: str | None = None,
    freq: str | None = None,
    default_name: str = "the table",
) -> Columns:
    """Load any supported source.

    Args:
        source: A path, `-` for standard input, a Hub dataset id, an in-memory table, a `Source` or `Columns`.
        decimal, sheet, freq: As in `ReadOptions`.
        default_name: The name in messages of a source that is not a path.
    """
    if isinstance(source, Columns):
        return source
    source = open_source(source, decimal, sheet, default_name)
    with wrap_read_errors(source.name):
        is_loaded = isinstance(source.data, Columns)
        columns = source.data if is_loaded else convert_to_columns(source.data, source.name, decimal, freq)
    columns.notes, columns.dataset_id = [*source.notes, *columns.notes], source.dataset_id
    return columns


def open_source(source: Any, decimal: str | None, sheet: str | None, default_name: str = "the table") -> Source:
    """Open a source and select its split. The arguments are those of `load_columns`."""
    if isinstance(source, Source):
        return source
    if isinstance(source, str) and _is_hub_id(source):
        opened = _open_hub_dataset(source)
    elif isinstance(source, str | os.PathLike):
        with wrap_read_errors(format_path(source)):
            opened = _open_path(Path(source).expanduser(), format_path(source), decimal, sheet)
    else:
        opened = Source(source, default_name)
    if get_library_name(data := opened.data) != "datasets":
        return opened
    if isinstance(data, dict):
        if "train" not in data and len(data) != 1:
            raise InputError(f"The dataset has the splits {format_list(data)} and none named 'train'. Pass one split.")
        notes = ("split 'train'",) if len(data) > 1 else ()
        opened = replace(opened, data=data.get("train", next(iter(data.values()))), notes=notes)
    download_url = next(iter(opened.data.info.download_checksums or ()), "")
    match = re.match(rf"{_HUB_PREFIX}([\w.-]+/[\w.-]+)@", download_url)
    return replace(opened, dataset_id=match[1]) if match else opened


def _is_hub_id(source: str) -> bool:
    """A possible path, one with a suffix or in an existing directory, is never sent to the Hub."""
    if source.startswith(_HUB_PREFIX):
        return True
    return bool(re.fullmatch(r"[\w-]+/[\w-]+", source, re.ASCII)) and not Path(source).parent.exists()


def _open_hub_dataset(source: str) -> Source:
    dataset_id = source.removeprefix(_HUB_PREFIX)
    try:
        return Source(datasets.load_dataset(dataset_id), format_path(source), dataset_id=dataset_id)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"There is no such file as {quote_value(source)}, and loading it as a Hub dataset failed: {error}"
        ) from error


def _open_path(path: Path, name: str, decimal: str | None, sheet: str | None) -> Source:
    is_parquet_file = path.is_file() and path.suffix.lower() in _PARQUET_SUFFIXES
    data = b"" if path.is_dir() or is_parquet_file else read_bytes(path)
    if data.startswith(b"PK\x03\x04") and "xl/workbook.xml" in zipfile.ZipFile(io.BytesIO(data)).namelist():
        return _open_workbook(data, name, decimal, sheet)
    if sheet is not None:
        raise InputError(f"{format_option('sheet')} applies to .xlsx workbooks, but {name} is not one.")
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return Source(datasets.load_from_disk(str(path)), name)
    if path.is_dir():
        return _open_parquet_directory(path, name)
    if is_parquet_file:
        return Source(open_arrow_dataset(path, format="parquet"), name)
    if data.startswith(_PARQUET_SIGNATURE):
        return Source(read_parquet_table(pa.BufferReader(data)), name)
    text = decode_text(data, name)
    if re.match(r'\s*\{\s*"', text):
        try:
            return Source([json.loads(line) for line in text.split("\n") if line.strip()], name)
        except json.JSONDecodeError as error:
            raise InputError(f"{name} is not JSON Lines, with one object on each line: {error}.") from error
    return Source(parse_tsf(text, name) if is_tsf_text(text) else read_csv_columns(text, name, decimal), name)


def _open_workbook(data: bytes, name: str, decimal: str | None, sheet: str | None) -> Source:
    with pd.ExcelFile(io.BytesIO(data), engine="openpyxl") as workbook:
        worksheets = workbook.book.worksheets
        sheet_names = [worksheet.title for worksheet in worksheets]
        if sheet is None:
            candidates = [worksheet.title for worksheet in worksheets if worksheet.sheet_state == "visible"]
        else:
            candidates = [title for title in sheet_names if title.casefold() == str(sheet).casefold()]
        if not candidates:
            raise InputError(f"{format_option('sheet')} is {sheet!r}, but {name} has {format_list(sheet_names, 20)}.")
        for title in candidates:
            cells = pd.read_excel(workbook, title, header=None, dtype=object, na_filter=False)
            if not cells.empty:
                break
    if decimal == ",":
        # Numeric cells are converted to text here, so they must use the decimal mark of the text cells.
        cells = cells.map(lambda cell: repr(cell).replace(".", ",") if isinstance(cell, float) else cell)
    columns = read_csv_columns(cells.to_csv(header=False, index=False, quoting=csv.QUOTE_ALL), name, decimal)
    return Source(columns, name, (f"sheet {quote_value(title)} of {len(sheet_names)}",) if len(sheet_names) > 1 else ())


def _open_parquet_directory(directory: Path, name: str) -> Source:
    """Open the Parquet files below `directory`. With a dataset card, select the `train` split as on the Hub."""
    paths = [path.relative_to(directory) for path in sorted(directory.rglob("*")) if _is_parquet_file(path)]
    paths = [path for path in paths if not any(part.startswith((".", "_")) for part in path.parts)]
    if not paths:
        raise InputError(f"{name} is a directory without Parquet files or a saved dataset. Pass a file in it.")
    splits = {path: match[1] for path in paths if (match := _SPLIT_PATTERN.search(path.as_posix()))}
    notes: tuple[str, ...] = ()
    if (directory / "README.md").exists() and {"train"} < set(splits.values()):
        paths, notes = [path for path in paths if splits.get(path) == "train"], ("split 'train'",)
    # A partition key is an integer only if that preserves every value: `id=007` is text.
    is_integer_key: dict[str, bool] = {}
    for key, value in (part.split("=", 1) for path in paths for part in path.parent.parts if "=" in part):
        is_integer = bool(re.fullmatch(r"0|-?[1-9][0-9]{0,8}|__HIVE_DEFAULT_PARTITION__", value))
        is_integer_key[key] = is_integer_key.get(key, True) and is_integer
    key_types = {key: pa.int32() if is_integer else pa.string() for key, is_integer in is_integer_key.items()}
    schema = pa.schema({key: pa.dictionary(pa.int32(), key_type) for key, key_type in key_types.items()})
    dataset = open_arrow_dataset(
        [str(directory / path) for path in paths],
        format="parquet",
        partitioning=HivePartitioning.discover(schema=schema) if key_types else None,
        partition_base_dir=str(directory),
    )
    return Source(dataset, name, notes)


def _is_parquet_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in _PARQUET_SUFFIXES or file.read(4) == _PARQUET_SIGNATURE
