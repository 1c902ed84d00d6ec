"""Migration table for anomaly detectors.

In format 1, one class held both the paper's detector and the Gaussian one, and its weights included the local state.
"""

import torch

from hf_ts.models.migration.rules import ConfigFields, MigrationRule, Weights
from hf_ts.models.migration.winots import keep_fields

_PAPER_FIELDS = {"num_channels", "false_alarm_rate", "scale_each_series", "num_known_series", "smoothing_length"}
_GAUSSIAN_FIELDS = _PAPER_FIELDS | {"use_anchor", "num_hidden_blocks", "season_length", "cycle_length"}
_MODEL_NAMES = {"anchor alone": "gaussian", "WinoTS": "winots"}


def _convert_config(fields: ConfigFields) -> ConfigFields:
    is_gaussian = fields["num_hidden_blocks"] > 0
    if report := fields["training_summary"]:
        uses_encoder = report["run"]["best_step"] > 0
        report["components"] = ["gaussian"] * (is_gaussian and fields["use_anchor"]) + ["winots"] * uses_encoder
        for row in report["validation"]:
            row["model"] = _MODEL_NAMES[row["model"]]
    if not is_gaussian:
        return keep_fields(fields, "winots_anomaly_detection", _PAPER_FIELDS)
    fields["architectures"] = ["GaussianForAnomalyDetection"]
    return keep_fields(fields, "gaussian_anomaly_detection", _GAUSSIAN_FIELDS)


def _add_empty_known_series(weights: Weights, fields: ConfigFields) -> Weights:
    """Format 1 omitted these tensors if it knew no series."""
    if fields["num_known_series"]:
        return weights
    return weights | {
        "local_state.known_series.id_hashes": torch.zeros(0, dtype=torch.int64),
        "local_state.known_series.moments": torch.zeros(2, 0, fields["num_channels"], dtype=torch.float64),
        "local_state.known_series.error_scales": torch.zeros(0, fields["num_channels"], dtype=torch.float64),
    }


RULES = [
    MigrationRule(
        "WinoTSForAnomalyDetection",
        report_keys={
            "best step": "best_step",
            "held-out rows": "validation_rows",
            "outlying rows left out": "excluded_rows",
            "reconstruction loss": "reconstruction_loss",
        },
        weight_names={
            r"^units\.": "local_state.normalizer.",
            r"^known_digests$": "local_state.known_series.id_hashes",
            r"^known_units$": "local_state.known_series.moments",
            r"^known_noise$": "local_state.known_series.error_scales",
            r"^cycle\.profile$": "local_state.seasonal_profile.profile",
            r"^cycle\.": "cycle_",
            r"^anchor\.is_event$": "is_event",
            r"^anchor\.": "gaussian.",
            r"^energy_unit$": "energy_scale",
            r"^evidence_slope$": "evidence_scale",
        },
        convert_config=_convert_config,
        convert_weights=_add_empty_known_series,
    )
]
