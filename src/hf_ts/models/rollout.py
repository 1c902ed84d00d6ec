"""Autoregressive forecasts of any length from a model with a fixed horizon."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.models.forecasting import ForecastModel, ForecastOutput


@torch.no_grad()
def roll_out(
    model: ForecastModel,
    horizon: int,
    past_values: Tensor,
    non_negative: Tensor,
    quantile_levels: Sequence[float],
    past_covariates: Tensor | None = None,
    future_covariates: Tensor | None = None,
    future_times: Tensor | None = None,
) -> ForecastOutput:
    """Forecast `horizon` steps, appending each block of point forecasts to the history.

    The tensors are those of `ForecastModel.forward`, except that `future_covariates` and `future_times` have
    `horizon` steps.
    """
    block_length, context = model.config.prediction_length, model.get_history_length(model.members)
    if future_times is not None:
        future_times = F.pad(future_times[:, None], (0, -horizon % block_length), mode="replicate")[:, 0]
    if future_covariates is not None:
        future_covariates = F.pad(future_covariates, (0, 0, 0, -horizon % block_length), value=torch.nan)
    blocks: list[ForecastOutput] = []
    ridge_past_values = past_values
    for start in range(0, horizon, block_length):
        block_covariates = None if future_covariates is None else future_covariates[:, start : start + block_length]
        output = model(
            past_values,
            past_covariates=past_covariates,
            future_covariates=block_covariates,
            non_negative=non_negative,
            quantile_levels=quantile_levels,
            future_times=None if future_times is None else future_times[:, start : start + block_length],
        )
        blocks.append(output)
        if horizon <= block_length:
            break
        point = output.prediction_outputs[..., None]
        history = model.preprocess_inputs(ridge_past_values, past_covariates, block_covariates)
        gain = history.gain.expand_as(output.prediction_outputs.mT).mT[..., None]
        if not start:
            offsets = _propagate_offsets((output.quantile_outputs - point) / gain.where(gain > 0, torch.nan), model)
        else:
            quantiles = (point + gain * next(offsets)).sort().values
            output.quantile_outputs = quantiles.where(~non_negative[:, None, :, None], quantiles.clamp(min=0))
            output.ridge_outputs = history.to_data_units(model.ridge(history.window.standardized)).mT
        past_values = torch.cat([past_values, output.prediction_outputs], 1)[:, -context:]
        ridge_past_values = torch.cat([ridge_past_values, output.ridge_outputs], 1)[:, -context:]
        if past_covariates is not None and block_covariates is not None:
            past_covariates = torch.cat([past_covariates, block_covariates], 1)[:, -context:]
    return ForecastOutput(**{name: torch.cat([block[name] for block in blocks], 1)[:, :horizon] for name in blocks[0]})


def _propagate_offsets(first_offsets: Tensor, model: ForecastModel) -> Iterator[Tensor]:
    """Yield each later block's `(batch, block, channels, levels)` quantiles minus the point forecast.

    Each block adds an independent error of size `first_offsets`, which propagates through the ridge forecaster's
    linear response: fully for a random walk, and barely for noise around a fixed pattern.
    """
    # A step with a gain of 0 has NaN offsets, and takes the block's mean.
    offsets = first_offsets.where(~first_offsets.isnan(), first_offsets.nanmean(1, keepdim=True))
    offsets = offsets.nan_to_num().movedim(1, -1)
    weight, context = model.ridge.weight.to(offsets.dtype), model.config.context_length
    jacobian = weight + (1 - weight.sum(1, keepdim=True)) / context  # The window's mean is removed and added back.
    errors, response, magnitude = offsets.new_zeros(*offsets.shape[:-1], context), offsets, offsets.abs()
    while True:
        errors = torch.cat([errors, response], -1)[..., -context:]
        response = F.linear(errors, jacobian)
        magnitude = torch.hypot(magnitude, response)
        yield (offsets.sign() * magnitude).movedim(-1, 1)
