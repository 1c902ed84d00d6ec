"""The description of a covariate that a model stores."""

from typing import Literal, NotRequired, TypedDict


class Covariate(TypedDict):
    """One covariate column, as JSON.

    Attributes:
        name: The column name.
        role: `known` values are also given for the future, `past` values end with the history, and `static` values
            are constant within a series.
        levels: For a categorical column, its values in the order of their codes, as digests or as text (see
            `category_levels`); None for a numeric column.
        empty_is_zero: Whether an empty cell of a numeric column is 0 instead of missing.
    """

    name: str
    role: Literal["known", "past", "static"]
    levels: list[str] | None
    empty_is_zero: NotRequired[bool]
