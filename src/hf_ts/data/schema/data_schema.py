"""The description of a training table that a checkpoint stores as `config.trained_on`."""

from typing import NotRequired, TypedDict

from hf_ts.data.schema.covariates import Covariate


class DataSchema(TypedDict):
    """Column names and roles of a table, as JSON. It contains no rows and no series ids.

    Attributes:
        target_names: The name of each channel.
        covariates: One record for each covariate column.
        freq: `Calendar.freq`; None for a table without dates.
        id_columns: The columns that identify a series.
        timestamp_columns: The time column, or the columns that a date is split over.
        fill_missing: The `fill_missing` option that the table was read with.
        label_column: The column of class labels.
        last_time: The latest time in the training data, as text.
        dataset_id: The id of the Hub dataset that the table was loaded from.
        hierarchy: The id columns that group the series, coarsest first.
        holidays: The code of the holiday calendar.
        holiday_effects: The relative effect of each holiday label, pooled over the training series.
    """

    target_names: list[str]
    covariates: list[Covariate]
    freq: str | None
    id_columns: NotRequired[list[str]]
    timestamp_columns: NotRequired[list[str]]
    fill_missing: NotRequired[str | None]
    label_column: NotRequired[str | None]
    last_time: NotRequired[str]
    dataset_id: NotRequired[str]
    hierarchy: NotRequired[list[str]]
    holidays: NotRequired[str]
    holiday_effects: NotRequired[dict[str, float]]
