"""Any model's prediction, followed by holiday effects, the reconciliation of a hierarchy and running totals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from hf_ts.data.hierarchy import Hierarchy
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import find_first_negatives
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError
from hf_ts.estimators.holiday_adjustment import HolidayAdjustment
from hf_ts.estimators.running_totals import KNOT_LEVELS, compute_total_quantiles
from hf_ts.tasks.forecasting.prediction import Prediction, build_forecast_frame, predict_windows
from hf_ts.tasks.forecasting.zero_shot import is_curve_transformer, predict_zero_shot

_CHUNK_ROWS = 500_000
# The 80 % interval of a sparse series is often empty, so a variance is estimated from a wider one.
_SPREAD_LEVELS, _SPREAD_DEVIATIONS = (0.025, 0.975), 3.92


@dataclass(frozen=True)
class ForecastInputs:
    """The windows to forecast: series `series_indices[i]` from row `origins[i]`.

    Attributes:
        covariates: The description of each covariate.
        future: `(windows, horizon, covariates)`, or None to read them from `series`.
    """

    series: SeriesSet
    covariates: list[Covariate]
    series_indices: np.ndarray
    origins: np.ndarray
    horizon: int
    future: np.ndarray | None

    @classmethod
    def from_series(
        cls, series: SeriesSet, covariates: list[Covariate], horizon: int, future: np.ndarray | None = None
    ) -> Self:
        """Return one window at the end of each series."""
        return cls(series, covariates, np.arange(len(series)), series.lengths, horizon, future)

    def select_windows(self, series_indices: np.ndarray, origins: np.ndarray) -> Self:
        """Return other windows, whose `future` is read from `series` and is NaN after the end of a series."""
        series, future = self.series, None
        if series.covariates is not None:
            rows = (series.offsets[series_indices] + origins)[:, None] + np.arange(self.horizon)
            ends = series.offsets[series_indices + 1, None]
            future = np.where((rows < ends)[..., None], series.covariates[np.minimum(rows, ends - 1)], np.nan)
        return replace(self, series_indices=series_indices, origins=origins, future=future)


@dataclass(frozen=True)
class Predictor:
    """A model with the options of a forecast.

    Attributes:
        season_lengths: The calendar's seasons, for a curve transformer.
        point: `median` or `mean`. Only a curve transformer can give either.
        holidays: The code of the holidays whose effects are removed from the history.
        hierarchy: If given, the series are its nodes, and the forecasts at each cutoff are reconciled.
        cumulative: Return the running totals from step 1.
        applies_holidays: Apply those effects to the forecast. False gives the counterfactual without holidays.
    """

    model: Any
    season_lengths: Sequence[int]
    point: str
    holidays: str | None = None
    hierarchy: Hierarchy | None = None
    cumulative: bool = False
    batch_size: int | None = None
    applies_holidays: bool = True

    def predict(self, inputs: ForecastInputs, levels: Sequence[float]) -> Prediction:
        """Return the forecasts of `inputs`, with quantiles at `levels`."""
        step_levels = KNOT_LEVELS if self.cumulative else levels
        if self.hierarchy is None:
            prediction = self._predict_steps(inputs, step_levels)
        else:
            prediction = self._predict_reconciled(self.hierarchy, inputs, step_levels)
        return self._accumulate_steps(prediction, levels) if self.cumulative else prediction

    def estimate_holidays(self, series: SeriesSet, covariates: list[Covariate], horizon: int = 0) -> HolidayAdjustment:
        """Return the effects of `holidays` on `series`, with the model's prior if it was trained with that code."""
        assert self.holidays is not None
        schema = self.model.config.trained_on or {}
        prior = schema.get("holiday_effects", {}) if schema.get("holidays") == self.holidays else {}
        return HolidayAdjustment.estimate(self.holidays, series, covariates, prior, horizon)

    def _predict_steps(self, inputs: ForecastInputs, levels: Sequence[float]) -> Prediction:
        if self.holidays is None:
            return self._run_model(inputs, levels)
        # Each window has its own copy of its history, so that no later row contributes to its effects.
        chunks, predictions = inputs.origins.cumsum() * inputs.series.num_channels // _CHUNK_ROWS, []
        for indices in np.split(np.arange(len(chunks)), np.flatnonzero(np.diff(chunks)) + 1):
            histories = inputs.series.select(inputs.series_indices[indices], inputs.origins[indices])
            adjustment = self.estimate_holidays(histories, inputs.covariates, inputs.horizon)
            future = None if inputs.future is None else inputs.future[indices]
            adjusted = inputs.from_series(adjustment.series, inputs.covariates, inputs.horizon, future)
            point, quantiles, ridge, _ = self._run_model(adjusted, levels)
            if self.applies_holidays:
                quantiles = np.sort(adjustment.adjust_quantiles(quantiles, point, levels))
                point, ridge = (
                    adjustment.adjust_points(point),
                    None if ridge is None else adjustment.adjust_points(ridge),
                )
            predictions.append(Prediction(point, quantiles, ridge, None))
        return concatenate_predictions(predictions)

    def _run_model(self, inputs: ForecastInputs, levels: Sequence[float]) -> Prediction:
        arguments = inputs.series, inputs.series_indices, inputs.origins, inputs.horizon, levels, inputs.future
        if not is_curve_transformer(self.model.config):
            return predict_windows(self.model, *arguments, self.batch_size)
        options: dict[str, Any] = {"season_lengths": self.season_lengths, "covariates": inputs.covariates}
        return predict_zero_shot(self.model, *arguments, self.batch_size, point=self.point, **options)

    def _predict_reconciled(self, hierarchy: Hierarchy, inputs: ForecastInputs, levels: Sequence[float]) -> Prediction:
        all_levels = sorted({*levels, *_SPREAD_LEVELS})
        prediction = self._predict_steps(inputs, all_levels)
        low, high = (prediction.quantiles[..., all_levels.index(level)] for level in _SPREAD_LEVELS)
        point, indices = prediction.point, inputs.series_indices
        variances = ((np.maximum(high, point) - np.minimum(low, point)) / _SPREAD_DEVIATIONS) ** 2
        non_negative = (find_first_negatives(inputs.series)[indices] >= inputs.origins[:, None])[:, None]
        non_negative = np.broadcast_to(non_negative, point.shape)
        reconciled, distances = np.empty_like(point), inputs.series.lengths[indices] - inputs.origins
        for distance in np.unique(distances):  # All nodes end together, so this identifies a cutoff.
            mask = distances == distance
            node_arrays = []
            for values, fill_value in ((point, np.nan), (variances, np.nan), (non_negative, True)):
                node_arrays.append(np.full((len(inputs.series), point[0].size), fill_value))
                node_arrays[-1][indices[mask]] = values[mask].reshape(-1, point[0].size)
            reconciled[mask] = hierarchy.reconcile_forecasts(*node_arrays)[indices[mask]].reshape(-1, *point.shape[1:])
        quantiles = prediction.quantiles[..., [all_levels.index(level) for level in levels]]
        shifted = quantiles + (reconciled - point)[..., None]
        # A quantile of 0 is the probability mass of sparse demand at 0, which a small shift of the mean keeps.
        quantiles = np.where(non_negative[..., None], shifted.clip(0) * (quantiles > 0), shifted)
        return prediction._replace(point=np.where(np.isnan(point), np.nan, reconciled), quantiles=quantiles)

    def _accumulate_steps(self, prediction: Prediction, levels: Sequence[float]) -> Prediction:
        count, horizon, channels = prediction.point.shape
        rows = prediction.quantiles.swapaxes(1, 2).reshape(count * channels, horizon, -1)
        totals = compute_total_quantiles(rows, [*levels, 0.5], getattr(self.model.config, "step_correlations", None))
        totals = totals.reshape(count, channels, horizon, -1).swapaxes(1, 2)
        point = prediction.point.cumsum(1) if self.point == "mean" else totals[..., -1]
        ridge = None if prediction.ridge is None else prediction.ridge.cumsum(1)
        return Prediction(point, totals[..., :-1], ridge, None)


def concatenate_predictions(predictions: list[Prediction], order: np.ndarray | None = None) -> Prediction:
    """Return the windows of all `predictions`, indexed by `order` if it is given."""
    fields, rows = zip(*predictions, strict=True), slice(None) if order is None else order
    return Prediction._make(None if parts[0] is None else np.concatenate(parts)[rows] for parts in fields)


def iterate_forecast_frames(
    predictor: Predictor, inputs: ForecastInputs, table: SeriesTable, levels: Sequence[float]
) -> Iterator[pd.DataFrame]:
    """Yield the rows for the result of `ForecastInputs.from_series`, in chunks of whole series. A hierarchy is one."""
    series = inputs.series
    chunk_size = len(series) if predictor.hierarchy else max(1, _CHUNK_ROWS // (inputs.horizon * series.num_channels))
    for start in range(0, len(series), chunk_size):
        indices = np.arange(start, min(start + chunk_size, len(series)))
        chunk = series if len(indices) == len(series) else series.select(indices)
        future = None if inputs.future is None else inputs.future[indices]
        prediction = predictor.predict(inputs.from_series(chunk, inputs.covariates, inputs.horizon, future), levels)
        if len(invalid := np.flatnonzero(~np.isfinite(prediction.quantiles).all((1, 2, 3)))):
            name = table.get_series_name(indices[invalid[0]])
            raise InputError(f"The forecast of {name} is not finite. Check that each of its targets has values.")
        yield build_forecast_frame(table, indices, chunk.lengths, prediction, levels)
