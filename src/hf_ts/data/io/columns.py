"""The columns of a table, each converted to numbers or to codes on first use."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Number
from typing import Literal

import numpy as np
import pandas as pd

from hf_ts.data.io.formula_escaping import unescape_formulas
from hf_ts.data.io.number_parsing import BOOLEAN_VALUES, MISSING_PATTERN, NumberParser
from hf_ts.data.time_index.date_parsing import DATE_PATTERN, TIME_OF_DAY_PATTERN
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count, format_list, quote_value

type ColumnType = Literal["number", "boolean", "date", "time_of_day", "text", "empty"]

UNNAMED_PREFIX = "Unnamed: "
CALENDAR_FIELDS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")

_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class DeclaredRoles:
    """The column roles that the format of a source defines, such as the levels of a `MultiIndex`.

    Attributes:
        future: The future values of the known covariates, if the source contains them.
    """

    ids: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    future: Columns | None = None


@dataclass
class Columns:
    """The cells of one table.

    Attributes:
        frame: The cells, with distinct string column names.
        source_name: The name of the table in messages.
        decimal: The `decimal` option.
        delimiter: The delimiter of a text file; None for a typed source, whose strings are not normalized.
        read_raw_column: For a text file, returns the original text of a column that was parsed as numbers.
        notes: Descriptions of what loading skipped or reshaped, for the summary.
        declared_roles: The roles that the format defines.
        is_reshaped: Whether row numbers differ from those of the source.
        dataset_id: The id of the Hub dataset that the table comes from.
    """

    frame: pd.DataFrame
    source_name: str
    decimal: str | None = None
    delimiter: str | None = None
    read_raw_column: Callable[[str], pd.Series] | None = None
    notes: list[str] = field(default_factory=list)
    declared_roles: DeclaredRoles = field(default_factory=DeclaredRoles)
    is_reshaped: bool = False
    dataset_id: str | None = None

    def __post_init__(self) -> None:
        self.cells: dict[str, pd.Series] = dict(self.frame.items())
        self.names = list(self.cells)
        self._types: dict[str, ColumnType] = {}
        self._factorized: dict[str, tuple[np.ndarray, pd.Index]] = {}
        self._parsers: dict[str, NumberParser] = {}

    def __len__(self) -> int:
        return len(self.frame)

    def find_name(self, name: str) -> str | None:
        """Return the column called `name`, ignoring letter case if exactly one matches; otherwise None."""
        if name in self.cells:
            return name
        folded_name = unicodedata.normalize("NFC", name).strip().casefold()
        matches = [candidate for candidate in self.names if candidate.strip().casefold() == folded_name]
        return matches[0] if len(matches) == 1 else None

    def require_names(self, names: Iterable[str], reason: str) -> list[str]:
        """Apply `find_name` to each name, and raise an `InputError` that states `reason` if one is absent."""
        matches = {name: self.find_name(name) for name in names}
        if absent := [name for name, match in matches.items() if match is None]:
            raise InputError(
                f"{self.source_name} has no column {format_list(absent)} ({reason}). "
                f"It has {format_list(self.names, 20)}."
            )
        return list(dict.fromkeys(match for match in matches.values() if match is not None))

    def has_numeric_dtype(self, name: str) -> bool:
        return self.cells[name].dtype.kind in "iufb"

    def is_padding(self, name: str) -> bool:
        """Whether the column has no name and no values, as after a trailing delimiter."""
        return name.startswith(UNNAMED_PREFIX) and self.infer_type(name) == "empty"

    def infer_type(self, name: str) -> ColumnType:
        """Return the type of the majority of the column's cells."""
        if name not in self._types:
            self._types[name] = self._compute_type(name)
        return self._types[name]

    def factorize(self, name: str) -> tuple[np.ndarray, pd.Index]:
        """Return the int32 code of each row (-1 for an empty cell) and the distinct values in order of appearance."""
        if name not in self._factorized:
            cells = self.cells[name]
            if self.read_raw_column and self.has_numeric_dtype(name):
                cells = self.read_raw_column(name)
            elif _has_unhashable_cells(cells):
                cells = cells.map(str)
            codes, values = cells.factorize()
            if self.delimiter is not None:
                values = normalize_cells(values.astype("str"))
                merged_codes, values = values.where(values != "").factorize()
                codes = np.append(merged_codes, -1)[codes]
            self._factorized[name] = codes.astype(np.int32), values
        return self._factorized[name]

    def parse_numbers(self, name: str) -> np.ndarray:
        """Return the column as float64 with NaN for missing cells. Any other non-numeric cell is an `InputError`."""
        if self.has_numeric_dtype(name):
            return self.cells[name].to_numpy(np.float64, na_value=np.nan)
        codes, values = self.factorize(name)
        if self.infer_type(name) == "boolean":
            numbers = values.astype("str").str.strip().str.lower().map(BOOLEAN_VALUES).to_numpy(np.float64)
            return np.append(numbers, np.nan)[codes]
        parser = self._get_parser(name)
        decimal = self.decimal or self._infer_decimal_mark(name)
        if (is_invalid := ~parser.matches[decimal] & ~parser.is_missing).any():
            code = is_invalid.argmax()
            raise InputError(
                f"{self.format_location(name, (codes == code).argmax())} holds {quote_value(values[code])}, which is "
                f"not a number with the decimal mark {decimal!r}. Correct or clear that cell, or select other columns "
                f"with {format_option('target')}."
            )
        numbers, is_typed = parser.parse_values(decimal), _find_number_objects(values)
        numbers[is_typed] = np.array(values[is_typed].tolist(), np.float64)
        return np.append(numbers, np.nan)[codes]

    def describe_conversions(self, names: Iterable[str]) -> list[str]:
        """Return the counts of flagged and censored cells in those of the columns that were parsed from text."""
        counts: Counter[str] = Counter()
        for name in names:
            if parser := self._parsers.get(name):
                for description, mask in (
                    ("read without a status flag", parser.is_flagged & parser.is_number),
                    ("of the form '<x' read as x/2", parser.is_upper_bound),
                    ("of the form '>x' read as x", parser.is_lower_bound),
                ):
                    if mask.any():
                        counts[description] += int(np.append(mask, False)[self.factorize(name)[0]].sum())
        return [f"{format_count(count, 'cell')} {description}" for description, count in counts.items()]

    def format_location(self, name: str, row: int | np.integer) -> str:
        """Return the start of a message about one cell."""
        if self.is_reshaped:
            location = f"a cell of column {quote_value(name)}" if name != "timestamp" else "the header"
            return f"In {self.source_name}, {location}"
        return f"In {self.source_name}, data row {row + 1:,} of column {quote_value(name)}"

    def _compute_type(self, name: str) -> ColumnType:
        cells = self.cells[name]
        if cells.dtype.kind in "Mm" or isinstance(cells.dtype, pd.PeriodDtype):
            return "date"
        if cells.dtype.kind == "b":
            return "boolean"
        if self.has_numeric_dtype(name):
            return "empty" if pd.isna(cells.array[0]) and cells.isna().all() else "number"
        values = self.factorize(name)[1]
        sample = [str(value).strip().lower() for value in values[:: len(values) // _SAMPLE_SIZE + 1].tolist()]
        sample = [text for text in sample if not MISSING_PATTERN.fullmatch(text)]
        if not sample:
            return "empty"
        if all(text in BOOLEAN_VALUES for text in sample):
            return "boolean"
        if 2 * sum(bool(DATE_PATTERN.fullmatch(text)) for text in sample) > len(sample):
            return "date"
        if all(re.fullmatch(TIME_OF_DAY_PATTERN, text) for text in sample):
            return "time_of_day"
        # This test avoids building a `NumberParser`, which takes a millisecond, for each text column.
        if 2 * sum(bool(re.match(r"\W*\d", text)) for text in sample) < len(sample):
            return "text"
        return "number" if 2 * NumberParser(pd.Index(sample)).is_number.sum() >= len(sample) else "text"

    def _get_parser(self, name: str) -> NumberParser:
        if name not in self._parsers:
            values = self.factorize(name)[1]
            # The decimal mark does not apply to a `Decimal` or a float in an object column.
            self._parsers[name] = NumberParser(values.astype("str").where(~_find_number_objects(values), ""))
        return self._parsers[name]

    def _infer_decimal_mark(self, name: str) -> str:
        parser = self._get_parser(name)
        if decimal := parser.infer_decimal_mark():
            return decimal
        ambiguous_texts = parser.texts[parser.texts.str.contains("[.,]") & parser.is_number]
        if ambiguous_texts.empty:
            return "."
        text_names = [other for other in self.names if not self.has_numeric_dtype(other)]
        parsers = [self._get_parser(other) for other in text_names if self.infer_type(other) == "number"]
        if len(marks := {other.infer_decimal_mark() for other in parsers} - {None}) == 1:
            return str(marks.pop())
        parsed_columns = (self.parse_numbers(n) for n in self.names if self.delimiter and self.has_numeric_dtype(n))
        # Locales that write a thousand as 1.000 use the semicolon as their delimiter.
        if ("." in ambiguous_texts[0] and self.delimiter != ";") or any((x % 1 > 0).any() for x in parsed_columns):
            return "."
        raise InputError(
            f"In {self.source_name}, column {quote_value(name)} has numbers such as {quote_value(ambiguous_texts[0])}, "
            f"whose mark may separate thousands or decimals. Pass {format_option('decimal', '.')} or "
            f"{format_option('decimal', ',')}"
        )


def normalize_name(name: str) -> str:
    """Return a column name in snake case: `Store ID` and `storeId` give `store_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\W_]+", "_", words.casefold()).strip("_")


def normalize_cells(texts: pd.Index) -> pd.Index:
    """Strip whitespace, apply Unicode NFC and remove formula escaping from the cells of a text file."""
    texts = texts.str.strip()
    return unescape_formulas(texts if texts.str.isascii().all() else texts.str.normalize("NFC"))


def deduplicate_names(names: list[str]) -> list[str]:
    """Append a number to each repetition of a name: `sales`, `sales.1`."""
    unique_names: dict[str, None] = {}
    repeat_counts: Counter[str] = Counter()
    for name in names:
        candidate = name
        while candidate in unique_names:
            repeat_counts[name] += 1
            candidate = f"{name}.{repeat_counts[name]}"
        unique_names[candidate] = None
    return list(unique_names)


def _has_unhashable_cells(cells: pd.Series) -> bool:
    if isinstance(cells.dtype, pd.ArrowDtype):
        return cells.dtype.type in (list, dict)
    is_mixed = cells.dtype == object and pd.api.types.infer_dtype(cells).startswith("mixed")
    return is_mixed and not all(map(pd.api.types.is_hashable, cells))


def _find_number_objects(values: pd.Index) -> np.ndarray:
    if isinstance(values.dtype, pd.StringDtype):
        return np.zeros(len(values), bool)
    return np.array([isinstance(value, Number) for value in values.tolist()], bool)
