"""The config fields that every model has."""

import json
from collections.abc import Iterator
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import type_validator
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from hf_ts.data.schema.data_schema import DataSchema
from hf_ts.errors import InputError, format_option
from hf_ts.models.hub import check_push
from hf_ts.models.migration import FORMAT_VERSION, check_format_version, migrate_config
from hf_ts.validation import check_range

MAX_CONTEXT = 8192


class TimeSeriesConfig(PreTrainedConfig):
    """The base of every config.

    Args:
        format_version: Version of the checkpoint format. `from_dict` migrates older ones and refuses newer ones.
        context_length: Steps of history that the model reads. Shorter histories are padded and masked.
        trained_on: Column names, covariates and frequency of the training table; never its rows or ids.
        training_summary: Settings, scores and versions of the run, from which the model card is written.
        untrained_checksum: Set by `from_pretrained` when it initializes a new head. The model refuses inference while
            its weights have this checksum.
    """

    # Outputs that `Trainer` leaves out of its predictions.
    keys_to_ignore_at_inference = [
        "selection_loss",
        "ridge_outputs",
        "stage_outputs",
        "hidden_states",
    ]

    format_version: int = FORMAT_VERSION
    context_length: int = 96
    trained_on: dict[str, Any] | None = None
    training_summary: dict[str, Any] | None = None
    untrained_checksum: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        check_format_version(self.format_version)
        if self.format_version != FORMAT_VERSION:
            raise InputError(f"`format_version` is {self.format_version}. Pass such fields to `from_dict` to migrate.")
        for name in self.sub_configs:
            model_type = value.get("model_type") if isinstance(value := getattr(self, name), dict) else None
            if model_type and self.sub_configs[name] is AutoConfig and model_type not in CONFIG_MAPPING:
                raise InputError(
                    f"`{name}` has the unknown `model_type` {model_type!r}. If it is a network from another package, "
                    "import that package or call `register_forecast_network` first."
                )
        super().__post_init__(**kwargs)
        check_range("context_length", self.context_length, 2, MAX_CONTEXT)
        for name, keys in {"trained_on": DataSchema.__required_keys__, "training_summary": frozenset()}.items():
            if (value := getattr(self, name)) and not (isinstance(value, dict) and keys <= value.keys()):
                raise InputError(f"`{name}` is not as training wrote it. Restore the checkpoint's config.json.")
        for field in fields(self):
            if field.type in (bool, str):  # Numbers have `check_range`; the text "false" would count as True.
                value = getattr(self, field.name)
                try:
                    type_validator(field.name, value, field.type)
                except TypeError as error:
                    expected = "true or false" if field.type is bool else "a string"
                    raise InputError(f"{format_option(field.name)} is {value!r}, but it must be {expected}.") from error

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build the config from the fields of a `config.json` of any released format, which may change its class."""
        migrated = migrate_config(config_dict)
        if migrated.get("model_type") != config_dict.get("model_type"):
            return CONFIG_MAPPING[migrated["model_type"]].from_dict(migrated, **kwargs)
        if not kwargs.get("return_unused_kwargs"):
            return super().from_dict(migrated, **kwargs)
        # The Auto classes pass unused keywords on to the model, where this one is a `LoadOptions` field.
        load_options = {name: kwargs.pop(name) for name in ["attn_implementation"] if name in kwargs}
        config, unused = super().from_dict(migrated, **kwargs)
        return config, unused | load_options

    @classmethod
    def from_json_file(cls, json_file: str | PathLike) -> Any:
        """Build the config from a `config.json` of any released format."""
        return cls.from_dict(json.loads(Path(json_file).read_bytes()))

    def save_pretrained(self, save_directory: str | PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write `config.json`. With `push_to_hub`, upload it to `repo_id`, by default the directory's name."""
        super().save_pretrained(save_directory)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).resolve().name), **kwargs)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **kwargs: Any) -> Any:
        """Upload `config.json`. Unless `private` is False, a public repository is refused and a new one is private."""
        access_options = {name: kwargs[name] for name in ("token", "create_pr") if name in kwargs}
        repo_id = check_push(repo_id, private=private, **access_options)
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoConfig") -> None:
        """Do nothing: a checkpoint refers to the installed package, and never contains a copy of its source."""


def iterate_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Yield `config` and its sub-configs at every depth."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from iterate_configs(value)
