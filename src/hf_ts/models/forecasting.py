"""The forecaster around every network: normalization, the stack's members, quantiles and masked losses."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from hf_ts.data.windows import Batch
from hf_ts.errors import InputError, format_option
from hf_ts.estimators.conformal_calibration import ConformalCalibration
from hf_ts.estimators.covariate_regression.regression import CovariateRegression
from hf_ts.estimators.lag_regression.features import Seasons
from hf_ts.estimators.ridge_forecaster import RidgeForecaster
from hf_ts.estimators.stacking import Stacking
from hf_ts.estimators.statistical_ensemble import STATISTICAL_WEIGHTS, StatisticalEnsemble
from hf_ts.layers.history import History, LongHistory, crop_or_pad, remove_effects, skip_trailing_gaps
from hf_ts.layers.level_shifts import remove_level_shifts
from hf_ts.layers.losses import compute_masked_mean, compute_point_loss
from hf_ts.layers.normalization import (
    NUM_CONTEXT_FEATURES,
    WindowNormalization,
    get_observed_mask,
    safe_divide,
    standardize_window,
    to_bounded_float32,
)
from hf_ts.layers.quantiles import PredictionInterval, QuantileForecast, QuantileHead
from hf_ts.layers.shortcuts import can_skip
from hf_ts.layers.spikes import find_window_spikes
from hf_ts.models import autoformer  # noqa: F401  (registers its network)
from hf_ts.models.configuration_forecast import ForecastConfig
from hf_ts.models.forecast_members import build_members
from hf_ts.models.forecast_networks import NetworkInput, NetworkShape, build_forecast_network
from hf_ts.models.modeling_utils import TimeSeriesModel

_MIN_ZERO_FRACTION = 0.1


@dataclass
class ForecastOutput(ModelOutput):
    """Forecasts in the units and dtype of `past_values`.

    Attributes:
        loss: The training objective.
        selection_loss: The loss of `prediction_outputs` alone, which selects the best weights.
        prediction_outputs: `(batch, horizon, channels)`.
        quantile_outputs: `(batch, horizon, channels, quantiles)`. None in training mode.
        stage_outputs: `(batch, horizon, channels, stages)`, from a multi-stage network.
        ridge_outputs: `(batch, horizon, channels)` forecast of the ridge forecaster alone.
    """

    loss: Tensor | None = None
    selection_loss: Tensor | None = None
    prediction_outputs: Tensor | None = None
    quantile_outputs: Tensor | None = None
    stage_outputs: Tensor | None = None
    ridge_outputs: Tensor | None = None


class NetworkForecast(NamedTuple):
    """Forecasts of shape `(batch, channels, horizon)` in the data's units, before stacking and calibration."""

    point: Tensor
    interval: PredictionInterval
    ridge: Tensor
    stages: Tensor | None
    auxiliary_loss: Tensor | None


class ForecastModel(TimeSeriesModel):
    """The base of each method's `...ForPrediction` class.

    Args:
        network_config: The config from which `build_forecast_network` builds the network.
        normalization: Defaults to the window's mean and standard deviation.
    """

    config_class = ForecastConfig
    members: Any  # An `nn.ModuleDict` of estimators with different interfaces.

    def __init__(
        self, config: ForecastConfig, network_config: PreTrainedConfig, normalization: WindowNormalization | None = None
    ) -> None:
        super().__init__(config)
        context, horizon = config.context_length, config.prediction_length
        num_side_features = NUM_CONTEXT_FEATURES
        self.covariate_regression = None
        if config.covariates:
            self.covariate_regression = CovariateRegression(config.covariates, context, horizon, config.season_length)
            num_side_features += self.covariate_regression.num_features
        self.statistical_ensemble = StatisticalEnsemble(horizon) if config.use_experts else None
        self.normalization = normalization or WindowNormalization()
        self.ridge = RidgeForecaster(context, horizon, config.season_length)
        shape = NetworkShape(context, horizon, num_side_features, config.use_anchor)
        self.network = build_forecast_network(network_config, shape)
        self.quantile_head = QuantileHead(self.network.feature_width, horizon, config.point_is_median)
        self.members = build_members(config)
        self.stacking = Stacking()
        self.calibration = ConformalCalibration(horizon)
        self.post_init()

    def forward(
        self,
        past_values: Tensor,
        past_observed_mask: Tensor | None = None,
        future_values: Tensor | None = None,
        future_observed_mask: Tensor | None = None,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
        loss_scale: Tensor | None = None,
        non_negative: Tensor | None = None,
        quantile_levels: Sequence[float] | None = None,
        future_times: Tensor | None = None,
    ) -> ForecastOutput:
        """Forecast `(batch, horizon, channels)` from `(batch, time, channels)` of any length. NaN counts as missing.

        Args:
            future_values: `(batch, horizon, channels)` targets, from which the losses are computed.
            past_covariates, future_covariates: `(batch, time, covariates)` and `(batch, horizon, covariates)`.
            loss_scale: `(batch, channels)` divisor of the errors in the loss. Defaults to the window's `std`.
            non_negative: `(batch, channels)`, True where the forecast is clipped at 0. Defaults to the channels with
                no negative value in training or in `past_values`.
            quantile_levels: Defaults to those of the config.
            future_times: `(batch, horizon)` wall-clock times in float64 days since 1970-01-01, for the calendar
                features of lag regression. Without them, those features take their training means.
        """
        trains_base = self.training and future_values is not None and self._check_trainable_members()
        if past_values.ndim != 3:
            raise InputError(
                f"`past_values` has shape {tuple(past_values.shape)}, but it must be (batch, time, channels). "
                "For one series `x`, pass `x[None, :, None]`."
            )
        values = past_values.double()
        if past_observed_mask is not None:
            values = values.where(past_observed_mask.bool(), torch.nan)
        values, shifts = skip_trailing_gaps(values.mT, self.config.context_length, self.config.season_length)
        values = values.mT if self.training else self.adjust_levels(values.mT)
        history = self.preprocess_inputs(values, past_covariates, future_covariates)
        target = target_mask = loss = selection_loss = None
        if future_values is not None:
            if future_values.shape[1] != self.config.prediction_length:
                raise InputError(
                    f"`future_values` has {future_values.shape[1]} steps, but this model forecasts "
                    f"{self.config.prediction_length}. Pad it with NaN or truncate it."
                )
            target_mask = get_observed_mask(future_values, future_observed_mask).transpose(1, 2)
            target_mask = target_mask & history.window.valid_mask[..., -1:]
            target = future_values.transpose(1, 2).double().where(target_mask, 0.0)
        names, forecast = ["network"] if self.training else self._list_members_to_run(), None
        if target is not None or "network" in names:
            forecast = self.run_network(history, target, target_mask)
            outputs = {"prediction_outputs": forecast.point}
            if target is not None and target_mask is not None:
                loss, selection_loss = self._compute_losses(history, forecast, target, target_mask, loss_scale)
                if trains_base:
                    base_history = self.preprocess_long_history(values, past_covariates, future_covariates)
                    loss = loss + self.members["base"].compute_loss(base_history, target.where(target_mask, torch.nan))
        if not self.training:
            long_history = None
            if any(name in self.members for name in names):
                long_history = self.preprocess_long_history(values, past_covariates, future_covariates, future_times)
            if non_negative is None:
                non_negative = self._find_non_negative_channels(past_values, past_observed_mask)
            forecasts = self.run_members(names, history, long_history, forecast)
            levels = quantile_levels or self.config.quantile_levels
            stages = None if forecast is None else forecast.stages
            outputs = self._combine_forecasts(history, forecasts, stages, levels, non_negative[..., None], shifts)
            if forecast is not None and target is not None and target_mask is not None and names != ["network"]:
                stacked = forecast._replace(point=outputs["prediction_outputs"])
                _, selection_loss = self._compute_losses(history, stacked, target, target_mask, loss_scale)
        dtype = torch.promote_types(past_values.dtype, torch.float32)
        outputs = {name: value.transpose(1, 2).to(dtype) for name, value in outputs.items()}
        return ForecastOutput(loss=loss, selection_loss=selection_loss, **outputs)

    def adjust_levels(self, past_values: Tensor) -> Tensor:
        """Apply `remove_level_shifts` to float64 `(batch, time, channels)` values, if the config enables it."""
        config, regression = self.config, self.covariate_regression
        if not config.remove_level_shifts or (regression is not None and regression.known_indices):
            return past_values
        length = self.get_history_length(self.members)
        block_length = Seasons.select(config.season_lengths or (), length).unit
        return remove_level_shifts(past_values[:, -length:].mT, block_length).mT

    def preprocess_inputs(
        self,
        past_values: Tensor,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
    ) -> History:
        """Crop or pad `forward`'s inputs to the context, remove covariate effects and spikes, and standardize."""
        context = self.config.context_length
        values = input_values = crop_or_pad(past_values.double().mT, context)
        observed_mask = ~values.isnan()
        gain, shift, features = values.new_ones(()), values.new_zeros(()), []
        if self.covariate_regression is not None:
            if past_covariates is None or future_covariates is None:
                raise InputError(
                    "This model was trained with covariates: pass `past_covariates` and `future_covariates`."
                )
            past_covariates = crop_or_pad(past_covariates.mT, context).mT
            effects = self.covariate_regression(values, observed_mask, past_covariates, future_covariates)
            values = remove_effects(values, effects.past_gain, effects.past_shift)
            observed_mask = ~values.isnan()
            gain, shift, features = effects.future_gain, effects.future_shift, [effects.features]
        window = standardize_window(values, observed_mask, self.config.season_length)
        # Spikes are removed from the training data, targets included, before it is windowed.
        masks_spikes = self.config.mask_spikes and not self.training
        if masks_spikes and not can_skip(spike_mask := find_window_spikes(values, window)):
            window = standardize_window(values, observed_mask & ~spike_mask, self.config.season_length)
        return History(input_values, window, torch.cat([window.context_features, *features], dim=-1), gain, shift)

    def preprocess_batch(self, batch: Batch) -> History:
        """Apply `preprocess_inputs` to a batch of `Windows`."""
        covariates = batch.get("past_covariates"), batch.get("future_covariates")
        return self.preprocess_inputs(batch["past_values"], *covariates)

    def preprocess_long_history(
        self,
        past_values: Tensor,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
        future_times: Tensor | None = None,
    ) -> LongHistory:
        """Convert `forward`'s inputs for `members`: mask spikes and closed steps, and encode the known covariates."""
        config, regression = self.config, self.covariate_regression
        length = max(1, min(past_values.shape[1], self.get_history_length(self.members)))
        values, covariates = crop_or_pad(past_values.double().mT, length), None
        if regression is not None and regression.known_indices:
            assert past_covariates is not None and future_covariates is not None
            past, future = crop_or_pad(past_covariates.double().mT, length), future_covariates.double().mT
            is_closed, _ = regression.find_closed_steps(values, ~values.isnan(), past, future)
            values = values.masked_fill(is_closed, torch.nan)
            covariates = regression.encode_covariates(torch.cat([past, future], 2))[:, regression.known_indices]
        if config.mask_spikes:
            window = standardize_window(values, ~values.isnan(), config.season_length)
            values = values.masked_fill(find_window_spikes(values, window), torch.nan)
        if future_times is not None and future_times.shape != (expected := (values.shape[0], config.prediction_length)):
            raise InputError(f"`future_times` has shape {tuple(future_times.shape)}, but this model needs {expected}.")
        return LongHistory(values, covariates, None if future_times is None else future_times.double())

    def list_members(self) -> list[str]:
        """Return the names, as in `Stacking`, of the members that the config enables."""
        statistical = list(STATISTICAL_WEIGHTS) if self.config.use_experts else []
        return ["ridge"] * self.config.use_anchor + ["network", *self.members, *statistical]

    def _check_trainable_members(self) -> bool:
        """Return whether `base` has weight and trainable parameters. Raise `InputError` if training has no effect."""
        weights = self.stacking.get_point_weights()
        trains_base = "base" in weights and any(each.requires_grad for each in self.members["base"].parameters())
        if not (trains_base or "network" in weights):
            remedy = 'Adapt its `base` member with `LoraConfig(target_modules="all-linear")`, call'
            raise InputError(
                "The network has no weight in this model's stack, so training it cannot change a forecast. "
                f"{remedy if 'base' in weights else 'Call'} `model.stacking.reset_weights()` to use the network alone, "
                f"or refit the stack with {format_option('init')}."
            )
        return trains_base

    def _list_members_to_run(self) -> list[str]:
        """Return the members with weight. A graph cannot depend on the weights' values, so it runs every member."""
        return self.list_members() if torch.compiler.is_compiling() else self.stacking.list_active_members()

    def get_history_length(self, members: Collection[str] | None = None) -> int:
        """Return the number of last steps of `past_values` that `members` read. The default is those with weight."""
        names = self.stacking.list_active_members() if members is None else members
        lengths = [member.context_length for name, member in self.members.items() if name in names]
        return max([self.config.context_length, *lengths])

    def run_members(
        self,
        names: Collection[str],
        history: History,
        long_history: LongHistory | None,
        network_forecast: NetworkForecast | None = None,
    ) -> dict[str, QuantileForecast]:
        """Return the `(batch, channels, horizon)` forecasts of the members `names` and of the ridge forecaster.

        Args:
            long_history: Required if `names` includes one of `members`.
            network_forecast: The result of `run_network`, if it is already computed.
        """
        if "network" in names:
            forecast = network_forecast or self.run_network(history)
            forecasts = {"ridge": QuantileForecast(forecast.ridge)}
            forecasts["network"] = QuantileForecast(forecast.point, forecast.interval.to_offsets())
        else:
            forecasts = {"ridge": QuantileForecast(history.to_data_units(self.ridge(history.window.standardized)))}
        if self.statistical_ensemble is not None and any(name in STATISTICAL_WEIGHTS for name in names):
            points = history.to_data_units(self.statistical_ensemble(history.window))
            forecasts |= {
                name: QuantileForecast(point) for name, point in zip(STATISTICAL_WEIGHTS, points, strict=True)
            }
        is_open = history.gain > 0
        for name, member in self.members.items():
            if name in names:
                assert long_history is not None
                point, offsets = long_history.apply_constant_rule(member(long_history))
                assert offsets is not None
                forecasts[name] = QuantileForecast(point * is_open, offsets * is_open[..., None])
        return forecasts

    def run_network(
        self, history: History, target: Tensor | None = None, target_mask: Tensor | None = None
    ) -> NetworkForecast:
        """Run the ridge forecaster, the network and the quantile head.

        Args:
            target, target_mask: `(batch, channels, horizon)`, for the network's auxiliary loss in training mode.
        """
        window = history.window
        loc, scale = self.normalization(window)
        values = window.standardized * safe_divide(window.std, scale).float()
        if loc is not window.mean:
            values = values + safe_divide(window.mean - loc, scale).float() * window.valid_mask
        ridge = history.to_data_units(self.ridge(window.standardized))
        baseline = ridge if self.config.use_anchor else loc * history.gain + history.shift
        scale = scale * history.gain

        inputs = NetworkInput(values.transpose(1, 2), window.valid_mask.transpose(1, 2), history.side_features)
        if self.training and target is not None and target_mask is not None:
            target_mask = target_mask & (scale > 0)
            residual = safe_divide(target - baseline, scale).detach().where(target_mask, 0.0)
            inputs.target, inputs.target_mask = to_bounded_float32(residual).mT, target_mask.mT
        output = self.network(inputs)

        point = baseline + scale * output.forecast.transpose(1, 2).float()
        stages = None
        if output.stages is not None:
            stages = baseline[..., None] + scale[..., None] * output.stages.transpose(1, 2).float()
        # The features are detached, so that the interval loss does not change a method's published training.
        interval = self.quantile_head(output.features.detach().float())
        interval = interval.multiply_by(window.compute_naive_error(self.config.prediction_length) * history.gain)
        interval = interval if self.training else interval.multiply_by(window.volatility_ratio)
        return NetworkForecast(point, interval, ridge, stages, output.loss)

    def _combine_forecasts(
        self,
        history: History,
        forecasts: dict[str, QuantileForecast],
        stages: Tensor | None,
        levels: Sequence[float],
        non_negative: Tensor,
        shifts: Tensor | None,
    ) -> dict[str, Tensor]:
        """Return the inference outputs by name, each `(batch, channels, horizon, ...)`."""
        (point, offsets), ridge = self.stacking(forecasts), forecasts["ridge"].point
        if shifts is not None:  # The skipped steps add variance as in a random walk.
            offsets = (
                offsets * (1 + shifts / max(self.config.prediction_length, self.config.season_length)).sqrt()[..., None]
            )
        quantiles = point[..., None] + self.calibration(offsets, history.window, levels)
        threshold = compute_zero_threshold(history.values)
        outputs = {
            "prediction_outputs": constrain_forecast(point, non_negative, threshold * self.config.point_is_median),
            "quantile_outputs": constrain_forecast(quantiles, non_negative[..., None], threshold[..., None]),
            "ridge_outputs": constrain_forecast(ridge, non_negative),
        }
        if stages is not None:
            # A stage has the network's share of the weight of the network and the ridge forecaster.
            weights = self.stacking.get_point_weights()
            if ridge_weight := weights.get("ridge"):
                stages = stages.lerp(ridge[..., None], ridge_weight / (ridge_weight + weights.get("network", 0.0)))
            outputs["stage_outputs"] = constrain_forecast(stages, non_negative[..., None])
        return outputs

    def _compute_losses(
        self, history: History, forecast: NetworkForecast, target: Tensor, mask: Tensor, loss_scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        std = history.window.std
        scale = std if loss_scale is None else loss_scale[..., None]
        mask, scale = mask & (scale > 0), scale.where(scale > 0, 1.0)
        selection_loss = compute_point_loss(self.config.loss, forecast.point, target, mask, scale)
        # The interval loss is always scaled, or its gradient would dominate the others under gradient clipping.
        scale = std.where(std > 0, 1.0) if self.config.loss_unit == "none" else scale
        interval_losses = forecast.interval.compute_loss(target - forecast.point.detach()) / scale
        loss = self.network.point_loss_weight * selection_loss + compute_masked_mean(interval_losses, mask).float()
        return (loss if forecast.auxiliary_loss is None else loss + forecast.auxiliary_loss), selection_loss.detach()

    def _find_non_negative_channels(self, past_values: Tensor, past_observed_mask: Tensor | None) -> Tensor:
        non_negative = self.config.non_negative or [False]
        if len(non_negative) != past_values.shape[2]:
            non_negative = [all(non_negative)]
        is_negative = (past_values < 0) & get_observed_mask(past_values, past_observed_mask)
        return torch.tensor(non_negative, device=past_values.device) & ~is_negative.any(1)


def constrain_forecast(values: Tensor, non_negative: Tensor, zero_threshold: Tensor | float = 0.0) -> Tensor:
    """Set values to 0 if they are negative where `non_negative`, or positive and below `zero_threshold`.

    A quantile must be an attainable value, and intermittent demand has none between 0 and its smallest lot.
    """
    return values.masked_fill(((values < 0) & non_negative) | ((values > 0) & (values < zero_threshold)), 0.0)


def compute_zero_threshold(values: Tensor) -> Tensor:
    """Return `(..., 1)`: half the smallest positive value of a non-negative window with 10 % zeros; otherwise 0."""
    is_intermittent = ((values == 0).sum(-1) >= _MIN_ZERO_FRACTION * (values >= 0).sum(-1)) & ~(values < 0).any(-1)
    threshold = values.where(values > 0, torch.inf).amin(-1) / 2
    return threshold.where(is_intermittent, 0.0).nan_to_num(posinf=0.0)[..., None]
