"""Formatting of values for messages. User text is quoted with `repr`, which escapes terminal control characters."""

import re
from collections.abc import Iterable

lazy import numpy as np
lazy import pandas as pd


def quote_value(value: object, max_length: int = 60) -> str:
    """Return `str(value)` in quotes, truncated to `max_length` characters."""
    text = str(value)
    return repr(text if len(text) <= max_length else text[: max_length - 3] + "...")


def format_list(values: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` values in quotes, followed by the number of the remaining ones."""
    values = list(values)
    listing = ", ".join(map(quote_value, values[:max_count]))
    return listing if len(values) <= max_count else f"{listing} and {len(values) - max_count:,} more"


def format_count(count: int | np.integer, noun: str) -> str:
    """Return `count` followed by the singular or the regular plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float) -> str:
    """Return `value` with four significant digits, or as an integer with thousands separators from 1,000 to 1e15."""
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e15 else f"{value:.4g}"


def format_table(frame: pd.DataFrame) -> str:
    """Return aligned columns, with `format_number` for floats and nothing for a missing value."""
    return frame.to_string(index=False, na_rep="", float_format=format_number)


def format_time(time: object) -> str:
    """Return a timestamp, without the time of day if that is midnight, or `step N` for a number."""
    if isinstance(time, pd.Timestamp):
        return str(time).removesuffix(" 00:00:00")
    return f"step {time}"


def escape_control_characters(text: str) -> str:
    """Return `text` with every control character except the newline replaced by its escape sequence."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
