"""Parsing of delimited text into columns."""

import csv
import io
import re
import warnings
from collections import Counter
from itertools import accumulate, islice

import pandas as pd

from hf_ts.data.io.columns import UNNAMED_PREFIX, Columns, deduplicate_names, normalize_cells
from hf_ts.data.io.csv_structure import ColumnTypes, Row, find_header, infer_column_types, is_footer_row
from hf_ts.data.io.number_parsing import PLAIN_NUMBER_PATTERN
from hf_ts.data.limits import MAX_COLUMNS
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count, quote_value

_SAMPLE_LINES = 100
_MAX_FOOTER_LINES = 1_000
_LINE_PATTERN = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
# Every leading comment line except the last, which may be the header. `#12` is an id, not a comment.
_COMMENT_BLOCK_PATTERN = re.compile(r"(?:#(?!\w)[^\r\n]*[\r\n]++(?=#(?!\w)))*+")
_COMMA_IN_NUMBER_PATTERN = re.compile(r"\d,\d")
_PLAIN_CELL_PATTERN = re.compile(rf"(?![+-]?0\d)(?:{PLAIN_NUMBER_PATTERN})|na|nan|", re.IGNORECASE)


def read_csv_columns(text: str, source_name: str, decimal: str | None) -> Columns:
    """Parse `text` into named columns, skipping the rows above and below the table.

    Args:
        text: The decoded file.
        source_name: The name of the file in messages.
        decimal: The `decimal` option.
    """
    text = text.replace("\0", "")  # Fixed-width exports pad cells with NUL.
    comment_block = match[0] if (match := _COMMENT_BLOCK_PATTERN.match(text)) else ""
    lines = [line[0] for line in islice(_LINE_PATTERN.finditer(text, len(comment_block)), _SAMPLE_LINES)]
    # The comma has the lowest priority, because it also occurs in the numbers of files with another delimiter.
    delimiters = "\t;|" if decimal == "," and '"' not in "".join(lines) else "\t;|,"
    delimiter = max(delimiters, key=lambda candidate: _count_split_lines(lines, candidate))
    rows, row_offsets = _split_lines(lines, delimiter, len(comment_block))
    if not any(map(any, rows)):
        raise InputError(f"{source_name} is empty. It needs one row for each time step.")
    if (column_count := max(map(len, rows))) > MAX_COLUMNS:
        raise InputError(f"{source_name} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.")
    types = infer_column_types(rows)
    header = find_header(rows, types)
    start = row_offsets[header.data_start]
    stop, footer_count = _find_data_end(text, start, delimiter, types)
    if start >= stop:
        raise InputError(f"{source_name} has a header but no data rows.")

    data_rows = [rows[i] for i in range(header.data_start, len(rows)) if any(rows[i]) and row_offsets[i] < stop] or [[]]
    names = _build_column_names(header.names, data_rows, source_name)
    data = (delimiter.join(map(str, range(len(names)))) + "\n" + text[start:stop]).encode()

    def parse_columns(numeric_columns: set[int], selected_columns: list[int] | None = None) -> pd.DataFrame:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                io.BytesIO(data),
                sep=delimiter,
                header=0,
                names=range(len(names)),
                usecols=selected_columns,
                dtype={column: "str" for column in range(len(names)) if column not in numeric_columns},
                keep_default_na=False,
                na_values={column: ["", "NA", "NaN", "nan"] for column in numeric_columns},
                skipinitialspace=True,
                # In a file with one column, an empty line is a missing value.
                skip_blank_lines=len(names) > 1,
            )

    plain_columns = set() if decimal == "," or delimiter == ";" else _find_plain_columns(data_rows)
    try:
        frame = parse_columns(plain_columns)
    except pd.errors.ParserError as error:
        line_offset = len(_LINE_PATTERN.findall(text[:start])) - 1
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + line_offset), str(error).split("error: ")[-1])
        raise InputError(
            f"{source_name} is not a table: {cause.strip()}. Put quotes around cells that contain {delimiter!r}."
        ) from error
    if mixed_columns := [i for i, dtype in frame.dtypes.items() if dtype.kind == "O" and i in plain_columns]:
        frame[mixed_columns] = parse_columns(set(), mixed_columns)

    title_count = len(comment_block.splitlines()) + sum(map(any, rows[: header.data_start])) - header.row_count
    counts = {"above": title_count, "below": footer_count}
    notes = [f"skipped {format_count(count, 'row')} {side} the data" for side, count in counts.items() if count]
    return Columns(
        frame.set_axis(names, axis=1),
        source_name,
        decimal,
        delimiter,
        read_raw_column=lambda name: parse_columns(set(), [names.index(name)]).iloc[:, 0],
        notes=[*notes, "no header"] if header.names is None else notes,
    )


def _split_lines(lines: list[str], delimiter: str, start: int = 0) -> tuple[list[Row], list[int]]:
    """Return rows of stripped cells, and the text offset of each row followed by that of the end."""
    line_offsets = list(accumulate(map(len, lines), initial=start))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, row_offsets = [], [start]
    for row in reader:
        rows.append([cell.strip() for cell in row])
        row_offsets.append(line_offsets[reader.line_num])
    return rows, row_offsets


def _count_split_lines(lines: list[str], delimiter: str) -> int:
    """Return the number of lines that `delimiter` splits, or 0 if the most frequent cell count is 1."""
    if not any(delimiter in line for line in lines):
        return 0
    widths = Counter(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    _, modal_width = max((count, width) for width, count in widths.items() if width)
    return sum(count for width, count in widths.items() if width > 1) if modal_width > 1 else 0


def _find_data_end(text: str, start: int, delimiter: str, types: ColumnTypes) -> tuple[int, int]:
    """Return the text offset at which the data ends, and the number of footer rows after it."""
    stop, footer_count = len(text), 0

    def occurs_earlier(cell: str) -> bool:
        return text.find(cell, start, line_start) >= 0 or line_start == start

    for _ in range(_MAX_FOOTER_LINES):
        newline = text.rfind("\n", start, stop)
        line_start = max(newline, text.rfind("\r", max(start, newline), stop), start - 1) + 1
        line = text[line_start:stop]
        if line.strip(delimiter + ' \t"'):
            # An odd number of quotes marks the last line of a cell that spans several lines.
            if line.count('"') % 2 or not is_footer_row(_split_lines([line], delimiter)[0][0], types, occurs_earlier):
                break
            footer_count += 1
        if line_start == start:
            return start, footer_count
        stop = line_start - 1
    return stop, footer_count


def _build_column_names(header: Row | None, data_rows: list[Row], source_name: str) -> list[str]:
    width = max(map(len, data_rows))
    if header is None:
        return [str(column) for column in range(width)]
    if long_rows := [row for row in data_rows if any(row[len(header) :])]:
        # R writes no header cell above its row names.
        has_row_names = len(long_rows) == len(data_rows) and [row[0] for row in data_rows[:2]] == ["1", "2"]
        if has_row_names and width - 1 == len(header) > 1:
            return _build_column_names(["", *header], data_rows, source_name)
        raise InputError(
            f"{source_name} has {format_count(len(header), 'column name')}, but the row "
            f"{quote_value(' | '.join(long_rows[0]))} has {len(long_rows[0])} cells. Put quotes around cells that "
            f"contain the delimiter, or, for one column with decimal commas, pass {format_option('decimal', ',')}"
        )
    names = normalize_cells(pd.Index(header + [""] * (width - len(header)), dtype="str"))
    return deduplicate_names([name or f"{UNNAMED_PREFIX}{column}" for column, name in enumerate(names)])


def _find_plain_columns(data_rows: list[Row]) -> set[int]:
    """Return the columns that pandas can parse as numbers directly, which is much faster than parsing text."""
    sample = data_rows[:20]
    if any(_COMMA_IN_NUMBER_PATTERN.search(cell) for row in sample for cell in row):
        return set()
    width = min(map(len, sample))
    return {column for column in range(width) if all(_PLAIN_CELL_PATTERN.fullmatch(row[column]) for row in sample)}
