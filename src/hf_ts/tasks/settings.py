"""The user's settings: any config or training field, by name, with dots for sub-configs and phases."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any

from huggingface_hub.dataclasses import type_validator
from transformers import PreTrainedConfig

from hf_ts.errors import InputError, format_option


def check_unmanaged_settings(settings: Mapping[str, Any]) -> None:
    """Refuse the training arguments that a task overrides, or through which a phase would upload or delete files."""
    for key, value in settings.items():
        name = key.rpartition(".")[2]
        if value and (name == "push_to_hub" or name.startswith("hub_")):
            raise InputError(
                f"The setting {key!r} does not apply, because a fit never pushes. Push the trained model with "
                f"{format_option('push_to_hub')}, which takes a repository id."
            )
        if name == "num_train_epochs":
            raise InputError(f"The setting {key!r} does not apply. A fit's budget is {format_option('max_steps')}.")
        if name == "output_dir":
            raise InputError(
                f"The setting {key!r} does not apply. A run keeps its state in {format_option('checkpoint_dir')}."
            )


def build_config(config_class: type, defaults: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Return the config of `defaults`, overridden by each setting whose key starts with one of its fields."""
    tree = {key: _convert_configs_to_dicts(value) for key, value in defaults.items()}
    config_settings = {
        key: value for key, value in settings.items() if key.split(".")[0] in _get_field_types(config_class)
    }
    # A sub-config, and then its `model_type`, are applied before its fields.
    for key in sorted(config_settings, key=lambda key: (key.count("."), not key.endswith(".model_type"))):
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node[parent] = node.get(parent) or {}
            node = node[parent]
            if not isinstance(node, dict):
                raise InputError(f"There is no setting {key!r}: {parent!r} is not a sub-config.")
        if not parents and name not in config_class.sub_configs:  # type: ignore[attr-defined]
            _check_type(key, config_settings[key], _get_field_types(config_class)[name])
        if name == "model_type" and node.get(name) != config_settings[key]:
            node.clear()
        node[name] = _convert_configs_to_dicts(config_settings[key])
    try:
        config = config_class(**tree)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    for key, value in config_settings.items():
        _check_nested_setting(config, key, value)
    return config


def select_phase_settings(settings: Mapping[str, Any], arguments_class: type, phase: str = "") -> dict[str, Any]:
    """Return the settings of one training phase. Those of the main phase have no prefix."""
    prefix = f"{phase}." if phase else ""
    types = _get_field_types(arguments_class)
    selected = {name: settings[prefix + name] for name in types if prefix + name in settings}
    for name, value in selected.items():
        _check_type(prefix + name, value, types[name])
    return selected


def check_setting_names(settings: Mapping[str, Any], config_class: type, phases: Mapping[str, type]) -> None:
    """Refuse a setting that is neither a field of the config nor an argument of one of the training phases."""
    config_fields = list(_get_field_types(config_class))
    arguments = [f"{phase}.{name}".lstrip(".") for phase, cls in phases.items() for name in _get_field_types(cls)]
    for key in settings:
        if key not in arguments and key.split(".")[0] not in config_fields:
            raise _build_unknown_setting_error(key, config_fields + arguments)


def _check_nested_setting(config: PreTrainedConfig, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        config = getattr(config, parent)
    if parents and name != "model_type" and is_dataclass(config):
        types = _get_field_types(type(config))
        if name not in types:
            raise _build_unknown_setting_error(key, [".".join([*parents, other]) for other in types])
        if name not in getattr(config, "sub_configs", ()):
            _check_type(key, value, types[name])


def _check_type(key: str, value: Any, expected: Any) -> None:
    for candidate in (value, _convert_integers_to_floats(value)):
        try:
            return type_validator(key, candidate, expected)
        except TypeError:
            continue
    type_name = expected.__name__ if isinstance(expected, type) else str(expected)
    raise InputError(f"The setting {key!r} is {value!r}, but it must be {type_name}.")


def _convert_integers_to_floats(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_convert_integers_to_floats, value))
    return float(value) if type(value) is int else value


def _build_unknown_setting_error(key: str, known_keys: list[str]) -> InputError:
    close_matches = get_close_matches(key, known_keys, n=3)
    hint = (
        f"Did you mean {' or '.join(map(repr, close_matches))}?"
        if close_matches
        else "Name a config or training field."
    )
    return InputError(f"There is no setting {key!r}. {hint}")


def _get_field_types(cls: type) -> dict[str, Any]:
    return {field.name: field.type for field in fields(cls)}


def _convert_configs_to_dicts(value: Any) -> Any:
    if isinstance(value, PreTrainedConfig):
        return value.to_dict()
    return {key: _convert_configs_to_dicts(item) for key, item in value.items()} if isinstance(value, dict) else value
