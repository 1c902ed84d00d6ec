"""The options for reading a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_ts.validation import check_choice

_CHOICES = {"decimal": (".", ","), "fill_missing": ("zero", "mask"), "aggregate": ("sum", "mean")}


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a table. Those that are not set are inferred from the data.

    Attributes:
        id_columns: The columns that together identify a series.
        timestamp_columns: The time column, or the columns that a date is split over.
        targets: The columns to model. The default is `y` or `target` if present, otherwise every numeric column.
        covariates: The columns that explain the targets.
        known_covariates: The covariates whose values are known in advance, in addition to those of a future table.
        hierarchy: The columns that group the series, coarsest first. They are id columns. The default is the model's.
        holidays: The country or subdivision, such as `DE` or `US-CA`, whose public holidays affect the series.
        label_column: The column with one class label for each series.
        freq: A pandas frequency such as `15min`, `D`, `B`, `W-MON` or `MS`, or a step with opening hours such as
            `30min Mon-Fri 09:00-16:30`.
        date_format: A `strftime` pattern such as `%d/%m/%Y`.
        decimal: The decimal mark of numbers that are stored as text, `.` or `,`.
        timezone: The IANA time zone of times without an offset, and of the results.
        fill_missing: Whether an absent row or an empty cell is `zero` or unknown (`mask`).
        aggregate: The reduction of rows with the same series and time step, `sum` or `mean`.
        sheet: The name of the Excel sheet to read. The default is the first visible sheet that has cells.
        store_level_names: Store the levels of categorical covariates as text instead of digests.
    """

    id_columns: Sequence[str] = ()
    timestamp_columns: Sequence[str] = ()
    targets: Sequence[str] = ()
    covariates: Sequence[str] = ()
    known_covariates: Sequence[str] = ()
    hierarchy: Sequence[str] | None = None
    holidays: str | None = None
    label_column: str | None = None
    freq: str | None = None
    date_format: str | None = None
    decimal: str | None = None
    timezone: str | None = None
    fill_missing: str | None = None
    aggregate: str | None = None
    sheet: str | None = None
    store_level_names: bool = False

    def __post_init__(self) -> None:
        for field in ("id_columns", "timestamp_columns", "targets", "covariates", "known_covariates", "hierarchy"):
            if (names := getattr(self, field)) is None and field == "hierarchy":
                continue
            names = [names] if isinstance(names, str) else [] if names is None else names
            object.__setattr__(self, field, tuple(dict.fromkeys(map(str, names))))
        for field, choices in _CHOICES.items():
            check_choice(field, getattr(self, field), (None, *choices))
