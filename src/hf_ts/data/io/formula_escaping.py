"""Protection against spreadsheet formula injection: the CSV writer adds an apostrophe and the reader removes it."""

import pandas as pd

# Existing leading apostrophes are part of the match, which makes the escaping invertible.
_FORMULA_PATTERN = r"'*(?:\s*[=+\-@]|[\t\r])"
_NEGATIVE_NUMBER_PATTERN = r"-(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"


def escape_formulas(texts: pd.Index) -> pd.Index:
    """Prefix an apostrophe to each text that a spreadsheet would evaluate, except negative numbers."""
    return texts.where(~texts.str.match(_FORMULA_PATTERN) | texts.str.fullmatch(_NEGATIVE_NUMBER_PATTERN), "'" + texts)


def unescape_formulas(texts: pd.Index) -> pd.Index:
    """Invert `escape_formulas`."""
    return texts.where(~texts.str.match("'" + _FORMULA_PATTERN), texts.str[1:])
