"""Reading the cases of a classification task, from a `.ts` file or a long table."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from hf_ts.data.io.sources import load_columns
from hf_ts.data.io.ts_reader import read_ts
from hf_ts.data.reading import read_table
from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count, quote_value
from hf_ts.tasks.base import build_read_options
from hf_ts.tasks.channels import align_channels
from hf_ts.validation import check_reserved_columns

DEFAULT_LABEL_COLUMN = "label"


@dataclass(frozen=True)
class Cases:
    """
    Attributes:
        series: One series a case.
        labels: Each case's label, or None unless every case has one.
        ids: One row a case. It has no columns if the source has no ids.
        summary: One line that describes how the source was read.
        names: The channels' names, which a `.ts` file lacks.
        trained_on: The schema of the table, which a model trained on these cases stores.
    """

    series: SeriesSet
    labels: list[Any] | None
    ids: pd.DataFrame
    summary: str
    names: list[str] | None = None
    trained_on: dict[str, Any] | None = None


def is_ts_file(source: Any) -> bool:
    return isinstance(source, str | PathLike) and str(source).lower().endswith((".ts", ".ts.gz"))


def read_cases(
    source: Any,
    label_column: str | None = None,
    *,
    training: bool = True,
    trained: Any = None,
    stdin_is_ts: bool = False,
    **reading: Any,
) -> Cases:
    """Read the cases of a `.ts` file or a long table.

    Args:
        source: A path, a frame or a dataset.
        label_column: The column of the labels. Defaults to that of `trained`, or else to `label`.
        training: Require a label for every case.
        trained: The schema of the model's training table, which this table must match.
        stdin_is_ts: Parse standard input, which has no file extension, as a `.ts` file.
        reading: The fields of `ReadOptions`.
    """
    if is_ts_file(source) or (stdin_is_ts and source == "-"):
        return _read_ts_cases(source, training)
    if reading.get("covariates"):
        raise InputError(f"A classifier has no covariates. Pass those columns as {format_option('target')}.")
    columns = load_columns(source, reading.get("decimal"), sheet=reading.get("sheet"), freq=reading.get("freq"))
    label_column = label_column or (trained or {}).get("label_column", DEFAULT_LABEL_COLUMN)
    matched_column = columns.find_name(label_column)
    if training and not matched_column:
        raise InputError(
            f"{columns.source_name} has no column {quote_value(label_column)}. "
            f"Name the column of the labels with {format_option('label_column')}."
        )
    codes, typed_labels = columns.factorize(matched_column) if matched_column else (np.array([-1]), pd.Index([]))
    has_labels = training or codes.min() >= 0
    if has_labels and not typed_labels.astype("str").is_unique:
        raise InputError(
            f"{quote_value(label_column)} has one label both as a number and as text. Use one type for all."
        )
    options = build_read_options(label_column=matched_column if has_labels else None, **reading)
    table = read_table(columns, options, trained=trained, as_cases=True)
    align_channels(table.series, table.target_names, trained)
    check_reserved_columns(table.ids.columns, ["label", "probability"])
    # The reader gives labels as text; numeric labels are restored to their type.
    labels = table.labels and typed_labels[typed_labels.astype("str").get_indexer(table.labels)].tolist()
    trained_on = {**table.get_schema(), "label_column": matched_column}
    return Cases(
        table.series,
        labels,
        table.get_keys(np.arange(len(table.series))),
        table.summary,
        table.target_names,
        trained_on,
    )


def read_ts_frame(path: str | PathLike) -> pd.DataFrame:
    """Return the cases of a `.ts` file as a long table, without their labels: `case`, `step` and the channels."""
    series, _ = read_ts(path)
    channels = pd.DataFrame(series.values).add_prefix("channel_")
    return channels.assign(case=series.row_series_indices, step=series.row_positions)


def _read_ts_cases(path: str | PathLike, training: bool) -> Cases:
    series, labels = read_ts(path, require_labels=training)
    min_length, max_length = series.lengths.min(), series.lengths.max()
    steps = f"{min_length:,} to {max_length:,}" if min_length < max_length else f"{max_length:,}"
    summary = (
        f"Read {format_count(len(series), 'case')} of {format_count(series.num_channels, 'channel')} and {steps} steps."
    )
    return Cases(series, labels, pd.DataFrame(index=pd.RangeIndex(len(series))), summary)
