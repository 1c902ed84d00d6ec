"""Classification of the first and last rows of a text table: titles, header, units, data, totals and footnotes."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile, zip_longest

from hf_ts.data.io.number_parsing import FLAG_PATTERN, MISSING_PATTERN
from hf_ts.data.time_index.date_parsing import DATE_PATTERN, MAX_YEAR, MIN_YEAR

_NUMBER_PATTERN = re.compile(
    rf"[^\w]{{0,3}}(?:\d[\d.,'\u2019\s]*(?:e[+-]?\d+)?|inf|infinity)[^\w]{{0,3}}{FLAG_PATTERN}?"
)
_TOTAL_PATTERN = re.compile(r"\W*(?:(?:grand |sub)?totals?|sum|summe|gesamt|totale|totaal|average|mean|合计|合計)\b")
_UNIT_PATTERN = re.compile(r"[(\[].*[)\]]|[%$€£°].?|eur|usd|gbp|units?|pcs|kg|[km]wh?|text|number|yyyy.*|dd\W.*")
_MAX_HEADER_ROW = 40

type Row = list[str]
# The type, `date` or `number`, of each column that is not text.
type ColumnTypes = dict[int, str]


@dataclass(frozen=True)
class Header:
    """The column `names` (None without a header), the number of rows that they span, and the first data row."""

    names: Row | None
    row_count: int
    data_start: int


def infer_column_types(rows: list[Row]) -> ColumnTypes:
    """Return the types of the columns, from rows that are too far down to be titles."""
    rows = [row for row in rows if any(row)]
    counters: dict[int, Counter[str]] = {}
    for row in rows[min(len(rows) // 2, 12) :][:20]:
        for column, cell_type in enumerate(map(_classify_cell, row)):
            if cell_type:
                counters.setdefault(column, Counter())[cell_type] += 1
    modes = {column: counter.most_common(1)[0] for column, counter in counters.items()}
    return {
        column: cell_type
        for column, (cell_type, count) in modes.items()
        if cell_type != "text" and count >= 0.6 * counters[column].total()
    }


def find_header(rows: list[Row], types: ColumnTypes) -> Header:
    """Locate the header among the first `rows` of a file, at least one of which is not empty."""
    indices = [index for index, row in enumerate(rows) if any(row)]
    is_data = [_is_data_row(rows[index], types) for index in indices[:_MAX_HEADER_ROW]]
    if not any(is_data):
        return Header(rows[indices[0]], 1, indices[0] + 1)
    # A single data-like row may be the date of the export; the table starts at two consecutive ones.
    start = next((i for i, pair in enumerate(pairwise([*is_data, True])) if all(pair)), is_data.index(True))
    for position, (index, next_index) in enumerate(pairwise(indices[: start + 2])):
        previous_row = rows[indices[position - 1]] if position else []
        if _is_numeric_header(rows[index], previous_row, rows[next_index]):
            return Header(rows[index], 1, index + 1)

    def compute_header_score(index: int) -> tuple[bool, float, int]:
        row = rows[index]
        unit_count = sum(bool(_UNIT_PATTERN.fullmatch(cell.lower())) for cell in row)
        score = len(set(row) - {""}) - 0.5 * unit_count - 0.75 * _count_type_matches(row, types)[0]
        return not row[0].startswith("# "), score, index

    data_start = indices[start]
    min_cell_count = (sum(map(bool, rows[data_start])) + 1) // 2
    candidates = [indices[i] for i in range(start) if not is_data[i]]
    candidates = [index for index in candidates if sum(map(bool, rows[index])) >= min_cell_count]
    if not candidates:
        return Header(None, 0, data_start)
    header_index = max(candidates, key=compute_header_score)
    if multilevel_header := _merge_header_levels(rows[:data_start], header_index, types):
        return multilevel_header
    # Below the header, a row without digits or with a unit describes the columns. Any other row is data.
    for index in range(header_index + 1, data_start):
        has_digit = any(map(str.isdigit, "".join(rows[index])))
        if has_digit and not any(_UNIT_PATTERN.fullmatch(cell.lower()) for cell in rows[index]):
            return Header(rows[header_index], 1, index)
    return Header(rows[header_index], 1, data_start)


def is_footer_row(row: Row, types: ColumnTypes, occurs_earlier: Callable[[str], bool]) -> bool:
    """Whether a row at the end of a file is a total, a footnote or a comment.

    `occurs_earlier` tells whether the data above the row contains a text, as it does the id of a series called `Total`.
    """
    if _TOTAL_PATTERN.fullmatch(row[0].lower()) and not occurs_earlier(row[0]):
        return True
    match_count = _count_type_matches(row, types)[0]
    is_total = match_count < len(types) and any(_TOTAL_PATTERN.match(cell.lower()) for cell in row)
    is_footnote = len(types) > 1 and sum(map(bool, row)) == 1
    return is_total or (not match_count and (is_footnote or row[0].startswith(("# ", "```"))))


def _classify_cell(cell: str) -> str | None:
    cell = cell.lower()
    if MISSING_PATTERN.fullmatch(cell):
        return None
    return "date" if DATE_PATTERN.fullmatch(cell) else "number" if _NUMBER_PATTERN.fullmatch(cell) else "text"


def _count_type_matches(row: Row, types: ColumnTypes) -> tuple[int, int]:
    """Return the number of cells that have the type of their column, and the number that have another type."""
    pairs = [(_classify_cell(row[column]), expected) for column, expected in types.items() if column < len(row)]
    match_count = sum(actual == expected for actual, expected in pairs)
    return match_count, sum(actual is not None for actual, _ in pairs) - match_count


def _is_data_row(row: Row, types: ColumnTypes) -> bool:
    match_count, mismatch_count = _count_type_matches(row, types)
    date_types = {column: expected for column, expected in types.items() if expected == "date"}
    has_date = _count_type_matches(row, date_types)[0] > 0
    return match_count > 0 and (not mismatch_count or (has_date and match_count >= mismatch_count))


def _is_numeric_header(row: Row, previous_row: Row, next_row: Row) -> bool:
    """Whether a row of numbers names the columns, as `0,1,2` and `country,1990,1995,2000` do."""

    def get_differences(cells: Row) -> set[int]:
        return {b - a for a, b in pairwise(int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10)}

    cell_pairs = zip(previous_row, row, strict=False)
    names_above = {name for name, cell in cell_pairs if _is_typed_cell(cell) and _classify_cell(name) == "text"}
    numbers = [cell for cell in row if _is_typed_cell(cell)]
    if len(names_above) >= max(1, len(numbers) - 1):
        return False
    if row == [str(column) for column in range(len(row))]:
        return not all(map(str.isdecimal, next_row)) or (len(row) > 2 and get_differences(next_row) != {1})
    if len(numbers) < 3 or not all(cell.isdecimal() and len(cell) < 10 for cell in numbers):
        return False
    differences = get_differences(numbers)
    are_years = all(MIN_YEAR <= int(cell) <= MAX_YEAR for cell in numbers)
    is_monotonic = min(differences) > 0 or max(differences) < 0
    is_sequence = differences == {1} or (are_years and is_monotonic and (len(differences) == 1 or len(numbers) > 5))
    is_next_row_similar = get_differences(next_row[1:]) == differences and not are_years
    return is_sequence and not is_next_row_similar


def _merge_header_levels(rows: list[Row], header_index: int, types: ColumnTypes) -> Header | None:
    """Join the levels of a multi-row header into names such as `Close_AAA`. `rows` end where the data starts.

    The header has several levels if pandas' row of index names follows them, or if an adjacent row is required to
    tell the numeric columns apart.
    """
    last = len(rows) - 1
    index_names = list(takewhile(bool, rows[last]))
    has_index_row = 0 < len(index_names) == sum(map(bool, rows[last])) < len(rows[last])
    first_column = len(index_names) if has_index_row else 0
    value_columns = [column for column, cell_type in types.items() if cell_type == "number" and column >= first_column]

    def get_value_cells(index: int) -> Row:
        return [rows[index][column] if column < len(rows[index]) else "" for column in value_columns]

    def join_levels(level_indices: range, key_names: Row) -> Header | None:
        levels = [accumulate(get_value_cells(index), _fill_merged_cell) for index in level_indices]
        names = ["_".join(filter(None, parts)) for parts in zip(*levels, strict=True)]
        if len(set(names)) < len(names):
            return None
        joined = dict(enumerate(key_names)) | dict(zip(value_columns, names, strict=True))
        return Header([joined.get(i, "") for i in range(max(joined) + 1)], len(level_indices), len(rows))

    if not value_columns:
        return None
    if has_index_row and not any(map(_is_typed_cell, index_names)):
        first = last
        while first and all(get_value_cells(first - 1)):
            first -= 1
        if last - first >= 2 and (header := join_levels(range(first, last), rows[last])):
            return Header(header.names, header.row_count + 1, header.data_start)
    header_cells = get_value_cells(header_index)
    if len(set(header_cells)) < len(header_cells):
        for first in (header_index - 1, header_index):
            if 0 <= first == last - 1 and not any(map(_is_typed_cell, rows[last][:1])):
                key_names = [upper or lower for upper, lower in zip_longest(*rows[first:], fillvalue="")]
                return join_levels(range(first, last + 1), key_names)
    return None


def _fill_merged_cell(left_cell: str, cell: str) -> str:
    """A merged cell is saved as its text followed by empty cells."""
    return cell or left_cell


def _is_typed_cell(cell: str) -> bool:
    return _classify_cell(cell) in ("date", "number")
