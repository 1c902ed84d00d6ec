"""The exception for invalid input, and the spelling of option names in its messages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_COMMAND_FLAGS: ContextVar[Mapping[str, str] | None] = ContextVar("command_flags", default=None)


class InputError(ValueError):
    """An argument or a file is invalid. The message names the cause and the correction."""


@contextmanager
def use_command_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make `format_option` name command-line flags inside the block.

    Args:
        flags: The flag of each Python keyword that has one. Any other keyword is a `--set` key.
    """
    token = _COMMAND_FLAGS.set(flags)
    try:
        yield
    finally:
        _COMMAND_FLAGS.reset(token)


def format_option(keyword: str, value: object = None) -> str:
    """Spell an option as the caller passes it: `fill_missing='zero'` in Python, `--fill-missing zero` in a command.

    Args:
        keyword: The Python keyword, or the name of a config or training field.
        value: A value to show with it. None shows the name alone.
    """
    if (flags := _COMMAND_FLAGS.get()) is None:
        return f"`{keyword}`" if value is None else f"`{keyword}={value!r}`"
    if keyword not in flags:
        return f"`{keyword}`" if value is None else f"--set {keyword}={value}"
    return flags[keyword] if value is None or isinstance(value, bool) else f"{flags[keyword]} {value}"
