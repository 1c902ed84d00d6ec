"""The members of a stack that read a long history: lag regression, the `base` model and an external model."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_ts.checkpoints import get_checkpoint_path
from hf_ts.estimators.external_forecaster import ExternalForecaster, download_external_model, load_external_pipeline
from hf_ts.estimators.lag_regression.features import Seasons
from hf_ts.estimators.lag_regression.regression import LagRegression
from hf_ts.layers.history import LongHistory
from hf_ts.layers.quantiles import QuantileForecast
from hf_ts.models.checkpoint_io import (
    CURRENT_OPTIONS,
    read_config_fields,
    read_weights,
    suppress_logging,
    wrap_load_errors,
)
from hf_ts.models.configuration_forecast import ForecastConfig
from hf_ts.models.curve_transformer.configuration_curve_transformer import CurveTransformerConfig
from hf_ts.models.curve_transformer.network import CurveForecast, CurveNetwork

_EXTERNAL_REMEDY = "Name a Chronos-2 repository on the Hub that you can access."


class BaseMember(nn.Module):
    """A copy of the `base` model, which the stack's checkpoint stores. It is frozen unless a user adapts it."""

    def __init__(self, config: ForecastConfig) -> None:
        super().__init__()
        base_config = CurveTransformerConfig(**config.base_config or {})
        self.context_length, self.prediction_length = base_config.context_length, config.prediction_length
        self.season_lengths, self.point_is_median = config.season_lengths or [], config.point_is_median
        # The initial weights are replaced, so they must not change the random state of the other members.
        with torch.random.fork_rng(devices=[]):
            self.network = CurveNetwork(base_config.backbone, base_config.context_length)

    def freeze(self) -> None:
        self.requires_grad_(False)

    def load_packaged_weights(self) -> None:
        """Copy the weights of the package's `base` checkpoint."""
        self.load_state_dict(_read_base_weights())

    def forward(self, history: LongHistory) -> QuantileForecast:
        forecast, shape = self._run_network(history), history.values.shape[:2]
        deciles = forecast.get_quantiles()
        point = deciles[..., 4] if self.point_is_median else forecast.get_mean()
        return QuantileForecast.from_deciles(*(part.unflatten(0, shape) for part in (point, deciles)))

    def compute_loss(self, history: LongHistory, targets: Tensor) -> Tensor:
        """Return the pre-training loss on `(batch, channels, horizon)` targets, which are NaN where missing."""
        return self._run_network(history).compute_loss(targets.flatten(0, 1))

    def _run_network(self, history: LongHistory) -> CurveForecast:
        channel_count = history.values.shape[1]
        values, covariates = history.values.flatten(0, 1), history.covariates
        if covariates is not None:
            covariates = covariates.mT.repeat_interleave(channel_count, 0)
        seasons = torch.tensor([*map(round, self.season_lengths), 1, 1][:2], device=values.device).expand(
            values.shape[0], 2
        )
        return self.network(values, self.prediction_length, seasons, covariates)


def read_base_config() -> dict[str, Any]:
    """Return the fields of the package's `base` checkpoint that define its architecture."""
    fields = read_config_fields(get_checkpoint_path("base"))
    return {name: fields[name] for name in ("context_length", "backbone")}


def resolve_external_revision(repo_id: str, revision: str | None) -> str:
    """Download and check an external model, and return the hash of its commit."""
    options = CURRENT_OPTIONS.get().hub_options
    _load_external_pipeline(repo_id, revision, options, torch.device("cpu"))
    return _download(repo_id, revision, options).name


def build_members(config: ForecastConfig) -> nn.ModuleDict:
    """Return the members that `config` enables, by their names in `Stacking`."""
    members = nn.ModuleDict()
    if config.use_lag_regression:
        known_count = sum(covariate["role"] == "known" for covariate in config.covariates or ())
        members["lag_regression"] = LagRegression(
            config.lag_context_length,
            config.prediction_length,
            Seasons.select(config.season_lengths or (), config.lag_context_length),
            known_count,
            config.calendar_features or (),
            config.point_is_median,
        )
    if config.use_base:
        members["base"] = BaseMember(config)
    if config.external_model is not None:
        options = CURRENT_OPTIONS.get().hub_options
        load_pipeline = partial(_load_external_pipeline, config.external_model, config.external_revision, options)
        members["external"] = ExternalForecaster(load_pipeline, config.prediction_length, config.point_is_median)
    return members


@cache
def _read_base_weights() -> dict[str, Tensor]:
    return read_weights(get_checkpoint_path("base"))


def _download(repo_id: str, revision: str | None, hub_options: dict[str, Any]) -> Path:
    with wrap_load_errors(f"The model {repo_id!r} cannot be fetched", _EXTERNAL_REMEDY):
        return download_external_model(repo_id, revision, hub_options)


def _load_external_pipeline(repo_id: str, revision: str | None, hub_options: dict[str, Any], device: Any) -> Any:
    directory = _download(repo_id, revision, hub_options)
    with suppress_logging(), wrap_load_errors(f"The model {repo_id!r} cannot be opened", _EXTERNAL_REMEDY):
        return load_external_pipeline(directory, device)
