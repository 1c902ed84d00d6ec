"""The `.tsf` format of the Monash forecasting archive."""

import re

import numpy as np
import pyarrow as pa

from hf_ts.errors import InputError
from hf_ts.formatting import format_list, quote_value

_HEADER_PATTERN = re.compile(r"(?:\s*+#[^\r\n]*+)*+\s*+@(?:relation|attribute)\s", re.IGNORECASE)
_FREQUENCIES = {
    **{"4_seconds": "4s", "minutely": "min", "10_minutes": "10min", "half_hourly": "30min", "hourly": "h"},
    **{"daily": "D", "weekly": "W", "monthly": "M", "quarterly": "Q", "yearly": "Y"},
}


def is_tsf_text(text: str) -> bool:
    """Whether `text` starts with a `.tsf` header, after any comments."""
    return bool(_HEADER_PATTERN.match(text))


def parse_tsf(text: str, source_name: str) -> pa.Table:
    """Return one row for each series: its attributes, `freq` and the list column `target`. `?` is a missing value.

    The first attribute is renamed to `item_id` and a date attribute to `start`, as in GluonTS.
    """
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    header = [line.split() for _, line in lines if line.startswith("@")]
    attributes = [words[1:3] for words in header if words[0].lower() == "@attribute" and len(words) > 2]
    names = [
        "start" if kind == "date" else name if index else "item_id" for index, (name, kind) in enumerate(attributes)
    ]
    frequency = next((words[1] for words in header if words[0].lower() == "@frequency" and len(words) > 1), None)
    if frequency and frequency not in _FREQUENCIES:
        raise InputError(
            f"{source_name} has @frequency {quote_value(frequency)}; expected {format_list(_FREQUENCIES, 10)}."
        )

    records, targets = [], []
    for number, line in (entry for entry in lines if not entry[1].startswith("@")):
        *cells, values = line.split(":")
        if len(cells) != len(names):
            raise InputError(f"Line {number:,} of {source_name} has {len(cells)} attributes; expected {len(names)}.")
        try:
            targets.append(np.array(values.replace("?", "nan").split(","), np.float64))
        except ValueError as error:
            raise InputError(
                f"Line {number:,} of {source_name} has a non-numeric value: {str(error)[:100]}."
            ) from error
        records.append(dict(zip(names, cells, strict=True)))
    table = {name: [record[name] for record in records] for name in names}
    if "start" in table:
        table["start"] = [re.sub(r" (\d\d)-(\d\d)-(\d\d)$", r" \1:\2:\3", start) for start in table["start"]]
        table |= {"freq": [_FREQUENCIES[frequency]] * len(records)} if frequency else {}
    return pa.table({**table, "target": pa.array(targets, pa.large_list(pa.float64()))})
