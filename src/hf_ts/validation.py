"""Checks of option values, config fields and column names. Each raises `InputError`."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real

from hf_ts.errors import InputError, format_option


def check_range(name: str, value: object, minimum: float, maximum: float = math.inf) -> None:
    """Require a finite number in `[minimum, maximum]`, and an integer if `minimum` is an `int`."""
    requires_integer = isinstance(minimum, int)
    is_number = isinstance(value, Integral if requires_integer else Real) and not isinstance(value, bool)
    if not (is_number and minimum <= value <= maximum and value != math.inf):  # type: ignore[operator]
        bounds = f"of at least {minimum:,}" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
        kind = "an integer" if requires_integer else "a number"
        raise InputError(f"{format_option(name)} is {value!r}, but it must be {kind} {bounds}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require `value` to be one of `choices`. A None among them is accepted but not listed."""
    if value not in list(choices):
        listing = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise InputError(f"{format_option(name)} is {value!r}, but it must be one of: {listing}.")


def check_reserved_columns(input_columns: Iterable[object], result_columns: Iterable[object]) -> None:
    """Require that no id or time column in `input_columns` would be overwritten by one of `result_columns`."""
    reserved = set(result_columns)
    if conflicts := [name for name in input_columns if name in reserved]:
        raise InputError(f"The column {conflicts[0]!r} has the name of a result column. Rename it.")
