"""Migration table for forecasters."""

import torch

from hf_ts.estimators.stacking import MEMBERS
from hf_ts.estimators.statistical_ensemble import STATISTICAL_WEIGHTS
from hf_ts.models.migration.rules import ConfigFields, MigrationRule, Weights

_METHOD_NAMES = {"adaptive_scale": "adaptive-scale", "scaler": "scaler", "winots": "winots"}
_COVARIATE_BUFFERS = {
    "logarithmic": "is_logarithmic",
    "lowest": "lower_bound",
    "highest": "upper_bound",
    "centre": "center",
    "spread": "scale",
    "closing": "closure_values",
    "multiplicative": "is_multiplicative",
}


def _add_components(fields: ConfigFields) -> ConfigFields:
    """Derive the report's `components`, which format 1 lacks, from its blend weights and best step."""
    report = fields.get("training_summary")
    if not isinstance(report, dict) or not isinstance(run := report.get("run"), dict):
        return fields
    blend, use_ridge = report.get("blend") or {}, fields.get("use_anchor", True)
    components = []
    if not blend or "network" in blend:
        components += ["ridge"] * use_ridge
        if not use_ridge or (run.get("best_step") and run.get("residual_weight")):
            components.append(_METHOD_NAMES.get(fields["model_type"]) or fields["model_type"])
    components += ["statistical_ensemble"] * bool(blend) + ["covariate_regression"] * bool(fields.get("covariates"))
    return fields | {"training_summary": report | {"components": components}}


def _convert_blend_weights(weights: Weights, fields: ConfigFields) -> Weights:
    """Express the share of the network's residual and the experts' weights as the weights of `Stacking`."""
    share, experts = (
        weights.get("residual_share"),
        weights.get("experts.weights", torch.zeros(len(STATISTICAL_WEIGHTS))),
    )
    if share is None or share.ndim or experts.shape != (len(STATISTICAL_WEIGHTS),):
        return weights  # Loading then reports the damage.
    remainder = 1 - experts.sum()
    remainder = remainder * (remainder.abs() > 1e-6)
    point_weights = {"ridge": remainder * (1 - share), "network": remainder * share}
    point_weights |= dict(zip(STATISTICAL_WEIGHTS, experts, strict=True))
    return {name: tensor for name, tensor in weights.items() if name not in ("residual_share", "experts.weights")} | {
        "stacking.point_weights": torch.tensor([float(point_weights.get(name, 0.0)) for name in MEMBERS]),
        "stacking.interval_weights": torch.tensor([float(name == "network") for name in MEMBERS]),
        "stacking.dispersion_weight": torch.zeros(()),
        "stacking.shift_weight": torch.ones(()),
    }


RULES = [
    MigrationRule(
        architectures=r"\w+ForPrediction",
        report_keys={
            "point forecast": "point_forecast",
            "best step": "best_step",
            "residual share": "residual_weight",
            "validation windows": "validation_windows",
            "damped trend": "damped_trend",
            "seasonal naive": "seasonal_naive",
            "seasonal mean": "seasonal_mean",
        },
        weight_names={
            r"^core\.": "network.",
            r"^anchor\.": "ridge.",
            r"^normalisation\.": "normalization.",
            r"^quantile_head\.trait_slopes$": "calibration.feature_slopes",
            r"^quantile_head\.(step_widths|distances)$": r"calibration.\1",
            **{rf"^covariates\.{old}$": f"covariates.{new}" for old, new in _COVARIATE_BUFFERS.items()},
            r"^covariates\.": "covariate_regression.",
        },
        convert_config=_add_components,
        convert_weights=_convert_blend_weights,
    )
]
