"""Forecasts of tables by a curve transformer, such as `base`, which takes any horizon, seasons and covariates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import list_season_lengths
from hf_ts.data.windows import Windows
from hf_ts.errors import InputError, format_option
from hf_ts.models.curve_transformer import CurveTransformerConfig, CurveTransformerForPrediction
from hf_ts.tasks.forecasting.prediction import Prediction, check_magnitude
from hf_ts.validation import check_range

_MAX_COVARIATE_COLUMNS = 128
_BATCH_STEPS = {"cpu": 50_000, "cuda": 2_000_000}


def is_curve_transformer(config: Any) -> bool:
    return isinstance(config, CurveTransformerConfig)


def encode_known_covariates(values: np.ndarray, covariates: Sequence[Covariate]) -> np.ndarray:
    """Return `(..., covariates)` with each categorical covariate as one indicator column for each level."""
    if others := [covariate["name"] for covariate in covariates if covariate["role"] != "known"]:
        raise InputError(
            f"The `base` model takes only covariates that are known in advance, but {others[0]!r} has no future "
            f"values. Pass them in {format_option('future_df')}, omit the column, or train the default forecaster."
        )
    if (count := sum(len(covariate["levels"] or [None]) for covariate in covariates)) > _MAX_COVARIATE_COLUMNS:
        raise InputError(
            f"The covariates have {count:,} numeric columns and category levels, but the limit of the `base` model is "
            f"{_MAX_COVARIATE_COLUMNS}. Omit some, or train the default forecaster."
        )
    columns = []
    for index, covariate in enumerate(covariates):
        column, levels = values[..., index : index + 1], covariate["levels"]
        columns.append(np.where(np.isnan(column), np.nan, column == np.arange(len(levels))) if levels else column)
    return np.concatenate(columns, -1)


@torch.no_grad()
def predict_zero_shot(
    model: CurveTransformerForPrediction,
    series: SeriesSet,
    series_indices: np.ndarray,
    origins: np.ndarray,
    horizon: int,
    quantile_levels: Sequence[float],
    future_covariates: np.ndarray | None = None,
    batch_size: int | None = None,
    *,
    season_lengths: Sequence[int] = (),
    covariates: Sequence[Covariate] = (),
    point: str = "median",
) -> Prediction:
    """Like `predict_windows`, but without `Prediction.ridge`.

    Args:
        season_lengths: The calendar's seasons. The default is those of `series.time_index`, or else the model's.
        covariates: The description of each column of `series.covariates`.
    """
    if batch_size is not None:
        check_range("batch_size", batch_size, 1)
    check_magnitude(series)
    if not season_lengths and series.time_index is not None:
        season_lengths = series.time_index.calendar.season_lengths
    seasons = list_season_lengths(series, season_lengths) or (None if series.time_index is None else [])
    if not covariates:
        series = replace(series, covariates=None)
    shape, device = (len(origins), horizon, series.num_channels), model.device
    points, quantiles = np.empty(shape), np.empty((*shape, len(quantile_levels)))
    # The longest histories come first, so that each batch is cut to the length of its first.
    order, start = np.argsort(-origins, kind="stable"), 0
    while start < len(order):
        length = int(np.clip(origins[order[start]], 1, model.config.context_length))
        cost = (length + 4 * horizon + 64) * series.num_channels * (1 + len(covariates) // 8)
        indices = order[start : start + (batch_size or max(1, _BATCH_STEPS.get(device.type, 50_000) // cost))]
        start += len(indices)
        first = origins[indices]
        windows = Windows(series, length, horizon, first, first + 1, series_index=series_indices[indices])
        batch = windows.gather_batch(np.arange(len(indices)))
        inputs = {"past_values": batch["past_values"]}
        if covariates:
            future = batch["future_covariates"].numpy() if future_covariates is None else future_covariates[indices]
            for name, values in (("past_covariates", batch["past_covariates"].numpy()), ("future_covariates", future)):
                inputs[name] = torch.from_numpy(encode_known_covariates(values, covariates))
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        output = model(**inputs, prediction_length=horizon, season_lengths=seasons, quantile_levels=quantile_levels)
        is_empty = inputs["past_values"].isnan().all(1, keepdim=True)
        values = output.mean_outputs if point == "mean" else output.prediction_outputs
        points[indices] = values.masked_fill(is_empty, torch.nan).cpu().numpy()
        quantiles[indices] = output.quantile_outputs.masked_fill(is_empty[..., None], torch.nan).cpu().numpy()
    return Prediction(points, quantiles, None, None)
