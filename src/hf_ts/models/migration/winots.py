"""Migration table for WinoTS encoders, forecasters and classifiers.

In format 1 one config class held the fields of every head. Each model now keeps only its own.
"""

from collections.abc import Collection
from functools import partial

from hf_ts.models.migration.rules import ConfigFields, MigrationRule

_FORECAST_FIELDS = frozenset(
    {"prediction_length", "season_length", "use_anchor", "use_experts", "mask_spikes", "loss", "loss_unit"}
    | {"quantile_levels", "covariates", "non_negative", "head_dropout", "linear_probe"}
)
_CLASSIFICATION_FIELDS = frozenset(
    {"num_channels", "use_anchor", "num_kernels", "num_segments", "mixer_width", "distortion", "label_smoothing"}
    | {"head_dropout", "linear_probe", "numeric_labels"}
)
_DETECTION_FIELDS = frozenset(
    {"num_hidden_blocks", "smoothing_length", "cycle_length", "scale_each_series", "num_known_series"}
    | {"false_alarm_rate"}
)
_HEAD_FIELDS = _FORECAST_FIELDS | _CLASSIFICATION_FIELDS | _DETECTION_FIELDS
_COMPONENT_NAMES = {"anchor alone": "rocket", "network alone": "winots", "WinoTS": "blend"}


def keep_fields(fields: ConfigFields, model_type: str, head_fields: Collection[str]) -> ConfigFields:
    """Return a format-1 `WinoTSConfig` as a config of `model_type`, with the encoder's fields and `head_fields`."""
    kept_fields = {name: value for name, value in fields.items() if name in head_fields or name not in _HEAD_FIELDS}
    return kept_fields | {"model_type": model_type}


_convert_forecaster = partial(keep_fields, model_type="winots_forecast", head_fields=_FORECAST_FIELDS)


def _convert_wrapped_forecaster(fields: ConfigFields) -> ConfigFields:
    if fields["forecaster_config"]["model_type"] != "winots":
        return fields
    return fields | {"forecaster_config": _convert_forecaster(fields["forecaster_config"])}


def _convert_classifier(fields: ConfigFields) -> ConfigFields:
    if report := fields["training_summary"]:
        run = report["run"]
        run["network"] = run["network"].split(",")[0]  # It was a sentence that began with the outcome.
        report["components"] = [
            name for name, key in (("rocket", "rocket_weight"), ("winots", "network_weight")) if run[key]
        ]
        for row in report["validation"]:
            row["model"] = _COMPONENT_NAMES[row["model"]]
    return keep_fields(fields, "winots_classification", _CLASSIFICATION_FIELDS) | {"use_differences": False}


RULES = [
    MigrationRule(
        "WinoTSModel|WinoTSForPreTraining", convert_config=partial(keep_fields, model_type="winots", head_fields=())
    ),
    MigrationRule("WinoTSForPrediction", convert_config=_convert_forecaster),
    MigrationRule("AdaptiveScaleForPrediction", convert_config=_convert_wrapped_forecaster),
    MigrationRule(
        "WinoTSForClassification",
        report_keys={
            "cases": "series",
            "anchor weight": "rocket_weight",
            "network weight": "network_weight",
            "held-out cases": "validation_cases",
        },
        weight_names={
            r"^anchor\.cuts$": "rocket.thresholds",
            r"^anchor\.": "rocket.",
            r"^units\.": "normalizer.",
            r"^blend$": "blender.weights",
        },
        convert_config=_convert_classifier,
    ),
]
