"""Inference of the one number format that fits a text column."""

import re

import numpy as np
import pandas as pd

# A placeholder made of punctuation, a common abbreviation, or a spreadsheet error. It matches lowercase text.
MISSING_PATTERN = re.compile(
    "[-\u2013\u2014.\u2026*:?/]*"
    r"|na|n/a|n\.a\.|nan|nat|null|none|<na>|\\n|missing|#(?:n/a|na|nv|div/0!|value!|ref!|num!|name\?|null!)"
)
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
PLAIN_NUMBER_PATTERN = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
# The status flags of statistical offices, such as `p` for provisional. Multipliers (k, m, bn, B) are not among them.
FLAG_PATTERN = r"(?: +(?:[bcdefprsuz]{1,3}|n)| *[(\[][a-zA-Z]{1,3}[)\]]| *\*+)"

_UNIT_PATTERN = "[$€£¥₹₩₽%]"
_GROUPING_SPACES = " '\u2019"
_GROUPING_MARKS = {".": ",", ",": "."}


class NumberParser:
    """The distinct cells of a text column, normalized for signs, currency symbols, flags and Unicode digits.

    Attributes:
        texts: The normalized cells.
        is_missing: Whether each cell is a placeholder for a missing value.
        is_flagged: Whether a status flag was removed from each cell.
        is_upper_bound, is_lower_bound: Whether each cell is censored, as in `<1` and `>100`.
        matches: For each decimal mark, whether each cell is a number with that mark.
    """

    def __init__(self, texts: pd.Index) -> None:
        texts = texts.str.strip()
        self.is_flagged = self.is_upper_bound = self.is_lower_bound = np.zeros(len(texts), bool)
        if not texts.str.fullmatch(f"{PLAIN_NUMBER_PATTERN}|{MISSING_PATTERN.pattern}").all():
            flagged_texts = texts.str.normalize("NFKC")
            texts = flagged_texts.str.replace(f"([0-9:%]){FLAG_PATTERN}$", r"\1", regex=True)
            self.is_flagged = np.asarray(texts != flagged_texts)
            self.is_upper_bound, self.is_lower_bound = (np.asarray(texts.str.match(rf"{sign}=? *\d")) for sign in "<>")
            texts = (
                texts.str.lower()
                .str.replace(r"^[<>]=? *(\d)", r"\1", regex=True)
                .str.replace("[\u2212\u2013]", "-", regex=True)
                .str.replace(rf"\s*{_UNIT_PATTERN}\s*", "", regex=True)
                .str.replace("∞", "inf")
                .str.replace(r"^\((.+)\)$", r"-\1", regex=True)
                .str.replace(r"^([^-]+)-$", r"-\1", regex=True)
            )
        self.texts = texts
        self.is_missing = np.asarray(texts.str.fullmatch(f"(?:{MISSING_PATTERN.pattern})"))
        self.matches = {decimal: np.asarray(texts.str.fullmatch(_build_number_pattern(decimal))) for decimal in ".,"}

    @property
    def is_number(self) -> np.ndarray:
        return self.matches["."] | self.matches[","]

    def infer_decimal_mark(self) -> str | None:
        """Return the decimal mark that the cells determine, or None if both marks fit equally."""
        point_count, comma_count = self.matches["."].sum(), self.matches[","].sum()
        if point_count != comma_count:
            return "." if point_count > comma_count else ","
        for mark in ".,":
            has_mark = self.texts.str.contains(mark, regex=False) & self.is_number
            if has_mark.any() and (lacks_mark := self.is_number & ~has_mark).any():
                # Next to 950 and 987, the comma of "1,004" separates thousands.
                magnitudes = np.abs(self.parse_values(mark))
                if np.median(magnitudes[lacks_mark]) >= 100 > np.median(magnitudes[has_mark]):
                    return _GROUPING_MARKS[mark]
        return None

    def parse_values(self, decimal: str) -> np.ndarray:
        """Return float64 values, NaN where a cell is not a number with `decimal`. `<x` is x / 2, and `>x` is x."""
        ignored_pattern = f"[{_GROUPING_MARKS[decimal]}{_GROUPING_SPACES}+]"
        digits = self.texts.where(self.matches[decimal]).str.replace(ignored_pattern, "", regex=True)
        values = digits.str.replace(",", ".").astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)
        return np.where(self.is_upper_bound, values / 2, values)


def _build_number_pattern(decimal: str) -> str:
    """Return the pattern of numbers with `decimal`, optionally grouped in thousands or lakhs."""
    mark, group = re.escape(decimal), f"[{_GROUPING_MARKS[decimal]}{_GROUPING_SPACES}]"
    integer = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})"
    return rf"[+-]?(?:(?:{integer}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
