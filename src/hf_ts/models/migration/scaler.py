"""Migration table for SCALER, alone or inside adaptive scaling."""

import re

from hf_ts.models.migration.rules import ConfigFields, MigrationRule, Weights


def _rename_side_projection(weights: Weights, fields: ConfigFields) -> Weights:
    """Rename `side` in a SCALER network only: other networks inside adaptive scaling have a layer of that name."""
    if fields.get("forecaster_config", fields).get("model_type") != "scaler":
        return weights
    return {re.sub(r"^(core|network)\.side\.", r"\1.side_projection.", key): value for key, value in weights.items()}


RULES = [
    MigrationRule(
        "ScalerForPrediction|AdaptiveScaleForPrediction",
        weight_names={
            r"^(core|network)\.reward\.starts$": r"\1.reward.candidate_embeddings",
            r"^(core|network)\.reward\.score\.": r"\1.reward.scorer.",
        },
        convert_weights=_rename_side_projection,
    )
]
