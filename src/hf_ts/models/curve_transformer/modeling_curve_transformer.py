"""The curve transformer as a `PreTrainedModel`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from hf_ts.data.limits import MAX_HORIZON
from hf_ts.errors import InputError
from hf_ts.layers.quantiles import compute_normal_score
from hf_ts.models.curve_transformer.configuration_curve_transformer import CurveTransformerConfig
from hf_ts.models.curve_transformer.head import QUANTILE_LEVELS, QUANTILE_SCORES
from hf_ts.models.curve_transformer.network import CurveNetwork
from hf_ts.models.modeling_utils import TimeSeriesModel
from hf_ts.validation import check_range


@dataclass
class CurveTransformerOutput(ModelOutput):
    """
    Args:
        loss: The training loss, if `future_values` was given.
        prediction_outputs: `(batch, horizon, channels)` medians.
        mean_outputs: `(batch, horizon, channels)` means.
        quantile_outputs: `(batch, horizon, channels, levels)` quantiles, which never cross.
    """

    loss: Tensor | None = None
    prediction_outputs: Tensor | None = None
    mean_outputs: Tensor | None = None
    quantile_outputs: Tensor | None = None


class CurveTransformerForPrediction(TimeSeriesModel):
    """Forecasts each channel independently. No weight depends on the data's seasons, horizon or covariates."""

    config_class = CurveTransformerConfig
    supports_gradient_checkpointing = False

    def __init__(self, config: CurveTransformerConfig) -> None:
        super().__init__(config)
        self.network = CurveNetwork(config.backbone, config.context_length)
        self.post_init()

    def forward(
        self,
        past_values: Tensor,
        prediction_length: int | None = None,
        season_lengths: Sequence[float] | Tensor | None = None,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
        quantile_levels: Sequence[float] | None = None,
        future_values: Tensor | None = None,
        past_observed_mask: Tensor | None = None,
        future_observed_mask: Tensor | None = None,
    ) -> CurveTransformerOutput:
        """Forecast in the units and floating-point type of `past_values`.

        Args:
            past_values: `(batch, time, channels)`, NaN where missing. Shorter series are padded on the left with NaN.
            prediction_length: Steps to forecast. The default is the length of `future_values` or `future_covariates`,
                or else `config.prediction_length`.
            season_lengths: Up to two season lengths, such as `(7, 365)`, or a `(batch, 2)` tensor of the short and the
                long season, in which 1 means none. The default is `config.season_lengths`.
            past_covariates: `(batch, time, covariates)` known covariates of any scale, NaN where missing.
            future_covariates: `(batch, prediction_length, covariates)`, given together with `past_covariates`.
            quantile_levels: The levels of `quantile_outputs`. The default is 0.1, 0.2, ..., 0.9.
            future_values: `(batch, prediction_length, channels)` targets, NaN where missing.
            past_observed_mask, future_observed_mask: False where a value counts as missing.
        """
        if past_values.ndim != 3 or 0 in past_values.shape:
            raise InputError(
                f"`past_values` has shape {tuple(past_values.shape)}, but requires non-empty (batch, time, channels)."
            )
        batch_size, length, channel_count = past_values.shape
        if past_observed_mask is not None:
            past_values = past_values.where(past_observed_mask.bool(), torch.nan)
        if future_values is not None and future_observed_mask is not None:
            future_values = future_values.where(future_observed_mask.bool(), torch.nan)
        future = future_covariates if future_values is None else future_values
        horizon = future.shape[1] if prediction_length is None and future is not None else prediction_length
        horizon = self.config.prediction_length if horizon is None else horizon
        check_range("prediction_length", horizon, 1, MAX_HORIZON)
        assert horizon is not None
        if season_lengths is None:
            season_lengths = self.config.season_lengths or ()
        seasons = _build_seasons(season_lengths, batch_size).to(past_values.device)
        covariates = None
        if past_covariates is not None or future_covariates is not None:
            given = past_covariates if past_covariates is not None else future_covariates
            assert given is not None
            past_covariates = _check_shape("past_covariates", past_covariates, (batch_size, length, given.shape[-1]))
            future = _check_shape("future_covariates", future_covariates, (batch_size, horizon, given.shape[-1]))
            if given.shape[-1]:
                covariates = torch.cat([past_covariates, future], 1).repeat_interleave(channel_count, 0)
        forecast = self.network(
            past_values.mT.flatten(0, 1), horizon, seasons.repeat_interleave(channel_count, 0), covariates
        )
        loss = None
        if future_values is not None:
            _check_shape("future_values", future_values, (batch_size, horizon, channel_count))
            loss = forecast.compute_loss(future_values.mT.flatten(0, 1))

        dtype = past_values.dtype if past_values.is_floating_point() else torch.float32

        def restore_channels(values: Tensor) -> Tensor:
            return values.to(dtype).nan_to_num(nan=torch.nan).unflatten(0, (batch_size, channel_count)).transpose(1, 2)

        median = forecast.denormalize(forecast.steps.quantiles[..., 4:5])
        if quantile_levels is None:
            quantiles = forecast.get_quantiles()
        else:
            # A series that was negated for the network has its quantiles in reverse order.
            steps = forecast.steps.quantiles
            ascending = interpolate_quantiles(steps, quantile_levels)
            descending = interpolate_quantiles(steps, [1 - level for level in quantile_levels])
            quantiles = forecast.denormalize(ascending.where(forecast.normalization.unit >= 0, descending))
        return CurveTransformerOutput(
            loss=loss,
            prediction_outputs=restore_channels(median)[..., 0],
            mean_outputs=restore_channels(forecast.get_mean()),
            quantile_outputs=restore_channels(quantiles),
        )


def interpolate_quantiles(quantiles: Tensor, levels: Sequence[float]) -> Tensor:
    """Map `(..., 9)` quantiles at `QUANTILE_LEVELS` to `(..., len(levels))`.

    Between 0.1 and 0.9 the quantile is linear in the normal score. Beyond them the tails are exponential, with the
    scale of the outermost gap.
    """
    columns = []
    for level in levels:
        if not 0 < level < 1:
            raise InputError(f"`quantile_levels` has {level!r}, but each level must be above 0 and below 1.")
        tail = min(level, 1 - level)
        if tail < QUANTILE_LEVELS[0]:
            outer, inner = (0, 1) if level < 0.5 else (-1, -2)
            gap = quantiles[..., outer] - quantiles[..., inner]
            columns.append(quantiles[..., outer] + gap * math.log2(QUANTILE_LEVELS[0] / tail))
        else:
            index = sum(level >= inner_level for inner_level in QUANTILE_LEVELS[1:-1])
            lower, upper = QUANTILE_SCORES[index : index + 2]
            fraction = (compute_normal_score(level) - lower) / (upper - lower)
            columns.append(torch.lerp(quantiles[..., index], quantiles[..., index + 1], fraction))
    return torch.stack(columns, -1) if columns else quantiles[..., :0]


def _build_seasons(season_lengths: Sequence[float] | Tensor, batch_size: int) -> Tensor:
    if isinstance(season_lengths, Tensor):
        return _check_shape("season_lengths", season_lengths, (batch_size, 2)).round().long().clamp(min=1)
    for season_length in season_lengths:
        check_range("season_lengths", season_length, 1.0, 1e9)
    seasons = sorted({round(season_length) for season_length in season_lengths} - {1})
    if len(seasons) > 2:
        raise InputError(f"`season_lengths` is {tuple(season_lengths)}, but the model takes at most two seasons.")
    return torch.tensor([*seasons, 1, 1][:2]).expand(batch_size, 2)


def _check_shape(name: str, tensor: Tensor | None, expected: tuple[int, ...]) -> Tensor:
    if tensor is None or tensor.shape != expected:
        actual = "is None" if tensor is None else f"has shape {tuple(tensor.shape)}"
        raise InputError(f"`{name}` {actual}, but the other arguments require the shape {expected}.")
    return tensor
