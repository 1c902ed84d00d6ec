"""Messages on standard error."""

import sys
from typing import Any

lazy import pandas as pd

from hf_ts.formatting import escape_control_characters, format_table


def print_message(text: str) -> None:
    """Print `text` with its control characters escaped."""
    print(escape_control_characters(text), file=sys.stderr)


def print_table(rows: list[dict[str, Any]] | pd.DataFrame) -> None:
    """Print the result of `format_table`."""
    print_message(format_table(pd.DataFrame(rows)))
