"""The `.ts` format of the UEA and UCR classification archives."""

import os
from pathlib import Path

import numpy as np

from hf_ts.data.io.files import decode_text, format_path, read_bytes, wrap_read_errors
from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError


def read_ts(path: str | os.PathLike, require_labels: bool = False) -> tuple[SeriesSet, list[str] | None]:
    """Read a `.ts` file, which may be gzipped. `?` is a missing value.

    Args:
        path: The file, or `-` for standard input.
        require_labels: Raise `InputError` unless the file has class labels.

    Returns:
        One series for each case, and the class labels. These are None for an unlabeled or a regression file.
    """
    source_name = format_path(path)
    with wrap_read_errors(source_name):
        lines = [line.strip() for line in decode_text(read_bytes(Path(path)), source_name).splitlines()]
    data_start = next((number for number, line in enumerate(lines, 1) if line.lower() == "@data"), None)
    if data_start is None:
        raise InputError(f"{source_name} has no @data line, so it is not a .ts file.")
    enabled_tags = {words[0] for line in lines[:data_start] if (words := line.lower().split())[1:2] == ["true"]}
    if "@timestamps" in enabled_tags:
        raise InputError(f"{source_name} holds (timestamp, value) pairs. Convert it to a long table with an id column.")
    has_classes, has_targets = "@classlabel" in enabled_tags, "@targetlabel" in enabled_tags
    if require_labels and has_targets and not has_classes:
        raise InputError(
            f"{source_name} is a regression dataset (`@targetLabel true`): its targets are numeric, not class labels. "
            "If they are classes, change that line to `@classLabel true`."
        )
    if require_labels and not has_classes:
        raise InputError(f"{source_name} has no labels to train on: its header lacks `@classLabel true`.")

    cases: list[np.ndarray] = []
    labels = []
    for number, line in enumerate(lines[data_start:], data_start + 1):
        if not line or line.startswith("#"):
            continue
        channels, location = line.split(":"), f"Line {number:,} of {source_name}"
        if has_classes or has_targets:
            labels.append(channels.pop().strip())
        cases.append(_parse_case(channels, location))
        if cases[-1].shape[1] != cases[0].shape[1]:
            raise InputError(f"{location} has {len(channels)} channels, but the first case has {cases[0].shape[1]}.")
    if not cases:
        raise InputError(f"{source_name} has no cases after its @data line.")
    return SeriesSet.from_arrays(cases), labels if has_classes else None


def _parse_case(channels: list[str], location: str) -> np.ndarray:
    """Return `(length, channels)` values, with shorter channels padded with NaN."""
    try:
        arrays = [np.array(channel.replace("?", "nan").split(","), dtype=np.float64) for channel in channels]
    except ValueError as error:
        raise InputError(f"{location} has a non-numeric value: {str(error)[:100]}.") from error
    values = np.full((max(map(len, arrays), default=0), len(arrays)), np.nan)
    for channel, array in enumerate(arrays):
        values[: len(array), channel] = array
    if np.isinf(values).any() or np.isnan(values).all():
        raise InputError(f"{location} has an infinite value or no values. Correct or remove that case.")
    return values
