"""Size limits. Input that exceeds one is refused before memory is allocated for it."""

from hf_ts.errors import InputError, format_option
from hf_ts.validation import check_range

MAX_HORIZON = 100_000
# Series x horizon x targets.
MAX_RESULT_ROWS = 200_000_000
MAX_COLUMNS = 50_000
# Consecutive absent steps in one series: nine years of minutes.
MAX_GAP_STEPS = 5_000_000
# Cells that gap filling may add to the input: 800 MB.
MAX_ADDED_CELLS = 100_000_000
MAX_CATEGORY_LEVELS = 10_000
# The decompressed size of a gzip file.
MAX_UNPACKED_BYTES = 1 << 30


def check_horizon(horizon: int, num_outputs: int = 1) -> None:
    """Raise `InputError` if `horizon` is out of range, or too long for `num_outputs` (series x targets) forecasts."""
    check_range("prediction_length", horizon, 1, MAX_HORIZON)
    if horizon * num_outputs > MAX_RESULT_ROWS:
        raise InputError(
            f"A horizon of {horizon:,} for {num_outputs:,} series gives {horizon * num_outputs:,} result rows; the "
            f"limit is {MAX_RESULT_ROWS:,}. Reduce {format_option('prediction_length')} or the number of series."
        )
