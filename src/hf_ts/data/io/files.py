"""Reading of a file's bytes and text."""

import csv
import gzip
import io
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
lazy from charset_normalizer import from_bytes

from hf_ts.data.limits import MAX_UNPACKED_BYTES
from hf_ts.errors import InputError
from hf_ts.formatting import quote_value

_GZIP_SIGNATURE = b"\x1f\x8b"
# ZIP, legacy Excel and NumPy.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY")
_READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error, pa.ArrowInvalid)


@contextmanager
def wrap_read_errors(source_name: str) -> Iterator[None]:
    """Convert the errors of an unreadable or corrupt file to `InputError`."""
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {source_name}: {getattr(error, 'strerror', None) or error}.") from error


def format_path(path: object) -> str:
    """Return the name of a path in messages."""
    return "standard input" if str(path) == "-" else quote_value(path, 200)


def read_bytes(path: Path) -> bytes:
    """Return the content of a file, or of standard input for `-`, decompressed if it is gzip data."""
    path = path.expanduser()
    if str(path) != "-" and not path.exists():
        raise InputError(f"There is no such file: {format_path(path)}.")
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    if not data.startswith(_GZIP_SIGNATURE):
        return data
    decompressed = io.BytesIO()
    with gzip.open(io.BytesIO(data)) as stream:
        while block := stream.read(1 << 24):
            if decompressed.write(block) and decompressed.tell() > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{format_path(path)} decompresses to more than the limit of {MAX_UNPACKED_BYTES >> 30} GB. "
                    "Decompress it first, or convert it to Parquet."
                )
    return decompressed.getvalue()


def decode_text(data: bytes, source_name: str) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252."""
    # A table is not prose, so the language sample is minimal and only validity decides, UTF-8 first.
    text = from_bytes(data, steps=1, chunk_size=1, threshold=10.0, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None or data.startswith(_BINARY_SIGNATURES):
        raise InputError(f"{source_name} is not text (UTF-8, UTF-16 or Windows-1252), Parquet or an .xlsx workbook.")
    return str(text)
