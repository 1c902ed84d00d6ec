"""The record type of the migration tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

type ConfigFields = dict[str, Any]
type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class MigrationRule:
    """Changes from format 1 to format 2 for the checkpoints of some model classes.

    Attributes:
        architectures: Regular expression that must match the whole class name in the format-1 `architectures`.
        config_fields: The new name of each renamed config field, or None for a field that is dropped.
        report_keys: The new name of each renamed key, at any depth of `training_summary`.
        weight_names: A replacement for each regular expression, applied in order to every weight's name.
        convert_config: A change that renaming cannot express. It receives the renamed fields.
        convert_weights: Likewise. It receives the renamed weights and the format-1 config fields.
    """

    architectures: str
    config_fields: Mapping[str, str | None] = field(default_factory=dict)
    report_keys: Mapping[str, str] = field(default_factory=dict)
    weight_names: Mapping[str, str] = field(default_factory=dict)
    convert_config: Callable[[ConfigFields], ConfigFields] | None = None
    convert_weights: Callable[[Weights, ConfigFields], Weights] | None = None
