"""Conversion of format-1 checkpoints to the current format, in memory, by the tables in this package."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from hf_ts.data.schema.category_levels import hash_covariate_levels
from hf_ts.errors import InputError
from hf_ts.models.migration import anomaly_detection, forecasting, scaler, winots
from hf_ts.models.migration.rules import ConfigFields, MigrationRule, Weights

FORMAT_VERSION = 2


def _hash_category_levels(fields: ConfigFields) -> ConfigFields:
    """Replace the category levels that format 1 stored as text by digests, so that a push does not reveal them."""
    for holder in (fields, fields.get("trained_on") or {}):
        if holder.get("covariates"):
            holder["covariates"] = hash_covariate_levels(holder["covariates"])
    return fields


_RULES = [
    MigrationRule(".*", convert_config=_hash_category_levels),
    *forecasting.RULES,
    *scaler.RULES,
    *winots.RULES,
    *anomaly_detection.RULES,
]
# A config that was saved without its model has no `architectures`.
_DEFAULT_ARCHITECTURES = {
    "adaptive_scale": "AdaptiveScaleForPrediction",
    "scaler": "ScalerForPrediction",
    "winots": "WinoTSForPreTraining",
}


def check_format_version(version: object) -> None:
    """Require a format version that this release reads."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"This checkpoint has format version {version!r}, but this release of hf_ts reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade hf_ts to open it."
        )


def migrate_config(fields: ConfigFields) -> ConfigFields:
    """Return the fields of a `config.json` in the current format, or raise `InputError` for a newer format."""
    check_format_version(fields.get("format_version", FORMAT_VERSION))
    if fields.get("format_version") != 1:
        return fields
    if not isinstance(fields.get("training_summary") or {}, dict):
        raise InputError("`training_summary` is not as training wrote it. Restore the checkpoint's config.json.")
    rules, fields = _select_rules(fields), deepcopy(fields)
    for rule in rules:
        fields = {new_name: value for name, value in fields.items() if (new_name := rule.config_fields.get(name, name))}
        fields["training_summary"] = _rename_keys(fields.get("training_summary"), rule.report_keys)
        if rule.convert_config is not None:
            try:
                fields = rule.convert_config(fields)
            except (KeyError, TypeError, AttributeError) as error:  # A field is absent or of another JSON type.
                raise InputError(f"The config is not as format 1 wrote it ({error!r}). Restore config.json.") from error
    _update_versions(fields)
    return fields


def migrate_weights(weights: Weights, saved_fields: ConfigFields) -> Weights:
    """Return a checkpoint's weights in the current format, given its `config.json` as it was saved."""
    if saved_fields.get("format_version") != 1:
        return weights
    for rule in _select_rules(saved_fields):
        weights = rename_weights(weights, rule.weight_names)
        if rule.convert_weights is not None:
            weights = rule.convert_weights(weights, saved_fields)
    return weights


def rename_weights(weights: Weights, replacements: Mapping[str, str]) -> Weights:
    """Apply each regular expression in `replacements`, in order, to every weight's name."""
    for pattern, replacement in replacements.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights


def _select_rules(fields: ConfigFields) -> list[MigrationRule]:
    names = fields.get("architectures")
    default = _DEFAULT_ARCHITECTURES.get(str(fields.get("model_type")), "")
    architecture = str(names[0]) if isinstance(names, list) and names else default
    return [rule for rule in _RULES if re.fullmatch(rule.architectures, architecture)]


def _update_versions(fields: ConfigFields) -> None:
    if "format_version" in fields:
        fields["format_version"] = FORMAT_VERSION
        for value in fields.values():
            if isinstance(value, dict):
                _update_versions(value)


def _rename_keys(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _rename_keys(item, names) for key, item in value.items()}
    return [_rename_keys(item, names) for item in value] if isinstance(value, list) else value
