"""Matching of a table's columns to the channels of a trained model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list


def align_channels(
    series: SeriesSet, names: list[str] | None, schema: Mapping[str, Any] | None
) -> tuple[SeriesSet, list[str] | None]:
    """Return the channels of the training `schema`, in its order, and their names.

    An exact name has priority over one that differs in case or surrounding whitespace. If `names` or `schema` is
    missing, the channels are matched by position.
    """
    if not names or not schema or names == schema["target_names"]:
        return series, names
    index_by_name = {name.strip().casefold(): index for index, name in enumerate(names)}
    index_by_name |= {name: index for index, name in enumerate(names)}
    expected_names = schema["target_names"]
    indices = [index_by_name.get(name, index_by_name.get(name.strip().casefold())) for name in expected_names]
    if missing_names := [name for name, index in zip(expected_names, indices, strict=True) if index is None]:
        raise InputError(
            f"The model was trained with {format_list(missing_names)}, but this data has {format_list(names)}. Columns "
            f"are matched by name: add or rename them, or train on the shared ones with {format_option('target')}."
        )
    order = np.array(indices)
    return SeriesSet(series.values[:, order], series.offsets), [names[index] for index in order]
