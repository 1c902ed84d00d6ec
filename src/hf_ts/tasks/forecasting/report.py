"""The forecaster's entries in a `TrainingReport`."""

from typing import TypedDict

from hf_ts.errors import format_option
from hf_ts.estimators.statistical_ensemble import STATISTICAL_WEIGHTS
from hf_ts.models.configuration_forecast import ForecastConfig
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.registry import get_method

NO_SEASON_NOTE = "The training rows hold no full seasonal cycle, so seasonal-naive repeats the last value."


class ForecastRun(TypedDict):
    """The report's `run`.

    Attributes:
        horizon, context, season: The config's lengths, in steps.
        point_forecast: `median` or `mean`.
        steps, best_step: The network's optimizer steps before the refit, and the step whose weights were kept.
        validation_windows: The number of rolling origins that set the stack's weights, counting each channel.
        zero_fraction: The fraction of the point forecasts on those origins that are 0.
    """

    horizon: int
    context: int
    season: int
    point_forecast: str
    steps: int
    best_step: int
    validation_windows: int
    zero_fraction: float
    device: str


def get_member_label(config: ForecastConfig, member: str) -> str:
    """Return the name of a member in the `validation` rows."""
    if member == "network":
        return f"{get_method(config).name} network"
    return config.external_model if member == "external" and config.external_model else member.replace("_", "-")


def list_components(model: ForecastModel) -> list[str]:
    """Return the names of the components that have weight in the point forecast."""
    config, weights = model.config, model.stacking.get_point_weights()
    has_weight = {
        "ridge": "ridge" in weights or ("network" in weights and config.use_anchor),
        get_method(config).name: "network" in weights,
        **{name: name in weights for name in ("lag_regression", "base")},
        str(config.external_model): "external" in weights,
        "statistical_ensemble": any(name in weights for name in STATISTICAL_WEIGHTS),
        "covariate_regression": model.covariate_regression is not None,
    }
    return [name for name, is_used in has_weight.items() if is_used]


def list_notes(run: ForecastRun) -> list[str]:
    """Return sentences on properties of the forecast that are easy to misread."""
    notes = []
    if run["point_forecast"] == "median" and run["zero_fraction"] > 0.5:
        notes.append(
            f"{run['zero_fraction']:.0%} of the validation forecasts are 0, as they are medians of sparse data, so "
            f"their totals are too low. For totals, use {format_option('point', 'mean')}."
        )
    if run["season"] == 1 and run["validation_windows"]:
        notes.append(NO_SEASON_NOTE)
    return notes
