"""The steps of `TimeSeriesModel.from_pretrained`: config, weights, new heads and adapters."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.utils import CONFIG_NAME
from transformers.utils.hub import resolve_revision

from hf_ts.errors import InputError, format_option
from hf_ts.models.adapters import load_adapter, read_adapter_config
from hf_ts.models.checkpoint_files import LOCAL_STATE_NAME
from hf_ts.models.checkpoint_io import (
    CURRENT_OPTIONS,
    REPOSITORY_ID,
    check_weights,
    find_mismatched_keys,
    read_config_fields,
    read_weights,
    wrap_load_errors,
)
from hf_ts.models.configuration import TimeSeriesConfig, iterate_configs
from hf_ts.models.migration import migrate_config, migrate_weights, rename_weights
from hf_ts.models.registry import get_method, get_model_class
from hf_ts.models.size import build_skeleton

_LOCAL_STATE_PREFIX = "local_state."
_REMEDY = "Pass a directory or a Hub repository that holds a complete checkpoint, or save it again."


@dataclass(frozen=True)
class Location:
    """A directory or a Hub repository, with the keywords that select its files."""

    source: str
    revision: str | None = None
    subfolder: str = ""

    @property
    def hub_options(self) -> dict[str, Any]:
        return CURRENT_OPTIONS.get().hub_options | {"revision": self.revision, "subfolder": self.subfolder}

    def resolve_commit(self) -> Location:
        """Return the location at one commit, so that all files match even if the repository changes meanwhile."""
        options = {name: self.hub_options[name] for name in ("token", "cache_dir", "local_files_only")}
        return replace(self, revision=resolve_revision(self.source, self.revision, **options))

    def wrap_errors(self) -> Any:
        return wrap_load_errors(f"The checkpoint {self.source!r} cannot be opened", _REMEDY)


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `from_pretrained` that are neither a `Location` nor `LoadOptions`."""

    model_class: Any
    config: PreTrainedConfig | None
    config_changes: dict[str, Any]
    key_mapping: dict[str, str]
    ignore_mismatched_sizes: bool


def load_checkpoint(request: LoadRequest, location: Location, adapter: Location | None) -> tuple[Any, dict[str, Any]]:
    """Return the model, with its adapter if it has one, and the loading info of transformers.

    Args:
        adapter: The adapter that an Auto class found, in which case `location` is its base model.
    """
    location = location.resolve_commit()
    if adapter is None and (Path(location.source).is_dir() or REPOSITORY_ID.fullmatch(location.source)):
        with location.wrap_errors():
            if (adapter_fields := read_adapter_config(location.source, **location.hub_options)) is not None:
                adapter = location
                if not Path(location.source, location.subfolder, CONFIG_NAME).exists():
                    if not isinstance(base := adapter_fields.get("base_model_name_or_path"), str) or not base:
                        raise ValueError("it is an adapter whose config names no base model")
                    location = Location(base, adapter_fields.get("revision")).resolve_commit()

    model, info = _load_model(request, location)
    model.name_or_path = model.config.name_or_path = location.source
    if any(info.values()):
        if adapter is not None:
            raise InputError(
                f"The adapter {adapter.source!r} is for {location.source!r}, which has no trained head for "
                f"{request.model_class.__name__}. Save the result of `merge_and_unload()` instead."
            )
        model.mark_head_untrained()
    elif adapter is not None:
        load_adapter(model, adapter.source, **adapter.hub_options)
    return model, info


def _load_model(request: LoadRequest, location: Location) -> tuple[Any, dict[str, Any]]:
    model_class, source = request.model_class, location.source
    with location.wrap_errors():
        stored_fields = read_config_fields(source, **location.hub_options)
        saved_config = _build_saved_config(source, migrate_config(stored_fields), model_class)
    model_class = model_class.select_class(saved_config)
    request = replace(request, model_class=model_class)
    method = get_method(saved_config)
    can_add_head = (
        method.has_encoder(type(saved_config))
        and issubclass(model_class, method.model_classes)
        and not issubclass(model_class, method.encoder_class)
    )
    is_own_checkpoint = saved_config.architectures == [model_class.__name__]
    if can_add_head and not is_own_checkpoint and not issubclass(model_class, get_model_class(saved_config)):
        return _add_new_head(request, location, method.encoder_class)
    config = saved_config if request.config is None else request.config
    if not isinstance(config, model_class.config_class):
        raise _build_type_error(source, config.model_type, model_class)

    with location.wrap_errors():
        config = _build_config(type(config), config.to_dict(), request.config_changes)
        weights = migrate_weights(read_weights(source, **location.hub_options), stored_fields)
    # A migration marks with this prefix the tensors that format 1 stored among the weights.
    local_keys = [key for key in weights if key.startswith(_LOCAL_STATE_PREFIX)]
    local_state = {key.removeprefix(_LOCAL_STATE_PREFIX): weights.pop(key) for key in local_keys}
    if (local_path := Path(source, location.subfolder, LOCAL_STATE_NAME)).is_file():
        with location.wrap_errors():
            local_state = load_file(local_path)
    ignored = model_class._keys_to_ignore_on_load_unexpected or ()
    weights = rename_weights(weights, request.key_mapping)
    weights = {key: tensor for key, tensor in weights.items() if not any(re.search(each, key) for each in ignored)}

    skeleton = build_skeleton(lambda: model_class(config))
    expected = skeleton.state_dict()
    mismatched = find_mismatched_keys(weights, expected) if request.ignore_mismatched_sizes else set()
    if mismatched and can_add_head:  # The head's other weights were fitted together with the mismatched ones.
        return _add_new_head(replace(request, config=config), location, method.encoder_class)
    info = _build_info(mismatched_keys={(key, weights.pop(key).shape, expected[key].shape) for key in mismatched})
    check_weights(source, weights, expected, skeleton.get_referenced_keys() | mismatched)
    model = _build_model(model_class, config)
    model.load_state_dict(weights, strict=False)
    # Copied, since the tensors map a file that a later save may overwrite.
    model.load_local_state({key: tensor.clone() for key, tensor in local_state.items()})
    return model, info


def _add_new_head(request: LoadRequest, location: Location, encoder_class: Any) -> tuple[Any, dict[str, Any]]:
    """Return a newly initialized model with the encoder of the checkpoint."""
    model_class, config = request.model_class, request.config
    source = encoder_class.from_pretrained(location.source, revision=location.revision, subfolder=location.subfolder)
    if isinstance(config, model_class.config_class):
        config_fields = config.to_dict()
    else:
        common = {field.name for field in fields(TimeSeriesConfig)} - {"context_length"}
        config_fields = {
            field.name: getattr(source.config, field.name)
            for field in fields(source.config)
            if field.name not in common
        }
        # An Auto class has already moved `num_labels` into the config.
        config_fields |= {"id2label": config.id2label} if config is not None else {}
    config_fields |= {"training_summary": None, "trained_on": None, "architectures": None}
    # The head's initialization follows the caller's seed, as in transformers.
    model = model_class(_build_config(model_class.config_class, config_fields, request.config_changes))
    target = next((module for module in model.modules() if hasattr(module, "load_encoder_weights")), None)
    if target is None:
        raise InputError(
            f"{location.source!r} has no trained head for {model_class.__name__}. Pass a checkpoint of this task, or "
            f"train one from its encoder with {format_option('init')}."
        )
    try:
        target.load_encoder_weights(source.encoder)
    except RuntimeError as error:  # How `load_state_dict` reports other keys or shapes.
        raise InputError(
            f"The encoder in {location.source!r} does not fit the new config. Leave the encoder's fields unchanged."
        ) from error
    encoder_keys = tuple(f".{key}" for key in source.encoder.state_dict())
    return model, _build_info(missing_keys={key for key in model.state_dict() if not key.endswith(encoder_keys)})


def _build_saved_config(source: str, saved_fields: dict[str, Any], model_class: Any) -> TimeSeriesConfig:
    model_type = saved_fields.get("model_type")
    is_known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not is_known or not issubclass(CONFIG_MAPPING[model_type], TimeSeriesConfig):
        raise _build_type_error(source, model_type, model_class)
    try:
        return CONFIG_MAPPING[model_type](**saved_fields)
    except (TypeError, AttributeError) as error:  # How transformers reports a field of another JSON type.
        raise ValueError(f"its {CONFIG_NAME} is damaged ({error})") from error


def _build_config(config_class: Any, config_fields: dict[str, Any], changes: dict[str, Any]) -> Any:
    if unknown := changes.keys() - {field.name for field in fields(config_class)} - {"num_labels"}:
        raise InputError(f"`{min(unknown)}` is neither a loading option nor a field of {config_class.__name__}.")
    if changes.get("num_labels") not in (None, len(config_fields.get("id2label") or ())):
        config_fields = config_fields | {"id2label": None, "label2id": None}
    config = config_class(**config_fields | changes)
    for nested in iterate_configs(config):
        nested._attn_implementation = None  # A config could name a kernel to download and run.
    return config


def _build_model(model_class: Any, config: PreTrainedConfig) -> Any:
    """Build on a real device, unlike transformers, so that an LLM is fetched and frozen exactly as in a new model."""
    model = model_class.__new__(model_class)  # Without arguments, `__new__` does not repeat the size check.
    with torch.random.fork_rng(devices=[]):
        model.__init__(config)
    return model


def _build_info(**keys: set) -> dict[str, Any]:
    return {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []} | keys


def _build_type_error(source: str, model_type: object, model_class: Any) -> InputError:
    return InputError(
        f"{source!r} holds a model of type {model_type!r}, but {model_class.__name__} needs one of type "
        f"{model_class.config_class.model_type!r}."
    )
