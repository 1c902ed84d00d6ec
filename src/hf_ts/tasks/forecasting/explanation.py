"""The effect of each covariate: the forecast minus a counterfactual one with that covariate at a reference value."""

from dataclasses import replace
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import pandas as pd

from hf_ts.data.holiday_calendar import NO_HOLIDAY, label_holidays
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_number, quote_value
from hf_ts.tasks.forecasting.prediction import Prediction, build_forecast_frame
from hf_ts.tasks.forecasting.predictor import ForecastInputs, Predictor
from hf_ts.validation import check_reserved_columns

EFFECT_COLUMNS = ("covariate", "value", "reference", "effect", "uplift")
_MIN_ZERO_FRACTION = 0.25
_MIN_REFERENCE_STEPS = 100
_MIN_EFFECT = 0.01  # A fraction of the forecast.
_MAX_SEPARATE_TARGETS = 4
_SUMMARY_WINDOWS, _MAX_COVARIATE_WINDOWS = 96, 24


class CovariateEffect(TypedDict):
    """A row of the report's `covariate_effects`. It holds no category value.

    Attributes:
        target: Omitted if the row pools all targets.
        measure: `uplift` is the relative change at the steps where a flag, category or holiday differs from its
            reference, `elasticity` the slope on logarithmic scales, and `slope` the change for each unit. `change` is
            the mean absolute relative change, for an effect that none of those describes.
        minimum, maximum: The range of the uplift over the levels of a category.
    """

    covariate: str
    target: NotRequired[str]
    measure: Literal["uplift", "uplift_at_zero", "elasticity", "slope", "change", "none"]
    value: float
    minimum: NotRequired[float]
    maximum: NotRequired[float]


def check_explainable(table: SeriesTable) -> None:
    """Raise `InputError` unless `table` has covariates or holidays, and no key with the name of an effect column."""
    if not (table.covariates or table.holidays):
        raise InputError(
            f"{format_option('explain')} gives the effects of covariates and holidays, but this forecast has none. "
            f"Add {format_option('future_df')}, {format_option('covariates')} or {format_option('holidays')}."
        )
    check_reserved_columns([*table.ids.columns, table.time_column], EFFECT_COLUMNS)


def build_effect_frame(predictor: Predictor, inputs: ForecastInputs, table: SeriesTable) -> pd.DataFrame:
    """Return the keys and `predictions` of each forecast row, with `EFFECT_COLUMNS`, once for each covariate."""
    point = predictor.predict(inputs, [0.5]).point
    prediction = Prediction(point, np.empty((*point.shape, 0)), None, None)
    frame = build_forecast_frame(table, inputs.series_indices, inputs.origins, prediction, [])

    def flatten_to_rows(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values.reshape(*values.shape[:2], -1), point.shape).swapaxes(1, 2).ravel()

    def build_rows(name: str, values: np.ndarray, references: np.ndarray, baseline: np.ndarray) -> pd.DataFrame:
        uplift = (point - baseline) / np.where(baseline > 0, baseline, np.nan)
        results = map(flatten_to_rows, (values, references, point - baseline, uplift))
        return frame.assign(**dict(zip(EFFECT_COLUMNS, (name, *results), strict=True)))

    frames = []
    for column, covariate in enumerate(inputs.covariates):
        counterfactual = _build_counterfactual(inputs, column)
        values, references = (_format_values(each, column, table) for each in (inputs, counterfactual))
        frames.append(build_rows(covariate["name"], values, references, predictor.predict(counterfactual, [0.5]).point))
    if code := predictor.holidays:
        positions = inputs.origins[:, None] + np.arange(inputs.horizon)
        labels = label_holidays(code, inputs.series, inputs.series_indices.repeat(inputs.horizon), positions.ravel())
        values = np.array(labels.names, object)[labels.indices].reshape(positions.shape)
        baseline = replace(predictor, applies_holidays=False).predict(inputs, [0.5]).point
        frames.append(build_rows(f"holidays in {code}", values, np.full_like(values, NO_HOLIDAY), baseline))
    return pd.concat(frames, ignore_index=True).astype({"value": "str", "reference": "str"})


def summarize_effects(predictor: Predictor, inputs: ForecastInputs, target_names: list[str]) -> list[CovariateEffect]:
    """Measure each covariate's effect on forecasts from past origins of `inputs.series`, whatever its windows."""
    series = inputs.series
    rows: list[Any] = []
    if not (inputs.covariates or predictor.holidays):
        return []
    predictor = replace(predictor, hierarchy=None, cumulative=False)
    count = max(
        2, min(_MAX_COVARIATE_WINDOWS, _SUMMARY_WINDOWS // max(1, len(inputs.covariates))) // series.num_channels
    )
    row_series, positions = series.row_series_indices, series.row_positions
    is_recent = positions >= np.maximum(series.lengths // 2, 1)[row_series]
    targets: dict[str | None, Any] = {None: slice(None)}
    if 1 < len(target_names) <= _MAX_SEPARATE_TARGETS:
        targets = {name: [index] for index, name in enumerate(target_names)}
    for column, covariate in enumerate(inputs.covariates if is_recent.any() else ()):
        assert series.covariates is not None
        history = series.covariates[:, column]
        # Each window contains a row at which the covariate differs from its usual value, however rare those are.
        is_active = ~np.isnan(history) & (history != _find_usual_value(inputs, column)) & (positions > 0)
        candidates = next(filter(len, map(np.flatnonzero, (is_active & is_recent, is_active, is_recent))))
        generator = np.random.default_rng(0)
        anchors = generator.choice(candidates, min(count, len(candidates)), replace=False)
        origins = np.maximum(positions[anchors] - generator.integers(inputs.horizon, size=len(anchors)), 1)
        factual = inputs.select_windows(row_series[anchors], origins)
        pair = factual, _build_counterfactual(factual, column)
        point, baseline = (predictor.predict(each, [0.5]).point for each in pair)
        values, references = (each.future[..., [column]] for each in pair)  # type: ignore[index]
        for name, channels in targets.items():
            arrays = np.broadcast_arrays(point[..., channels], baseline[..., channels], values, references)
            row = _measure_effect(covariate, *(array.ravel() for array in arrays))
            rows.append({"covariate": covariate["name"], **({"target": name} if name else {}), **row})
    return [*rows, _summarize_holidays(predictor, inputs)] if predictor.holidays else rows


def describe_effect(row: CovariateEffect) -> str:
    """Return one line of the printed report."""
    value = row["value"]
    descriptions = {
        "uplift": f"uplift of {value:+.1%}",
        "uplift_at_zero": f"{value:+.1%} where it is 0",
        "elasticity": f"elasticity of {value:.3g}",
        "slope": f"{format_number(value)} for each unit",
        "change": f"changes the forecast by {value:.1%} on average, up or down",
        "none": f"no effect (under {_MIN_EFFECT:.0%} of the forecast)",
    }
    target = f" on {quote_value(row['target'])}" if "target" in row else ""
    extremes = f", from {row['minimum']:+.1%} to {row['maximum']:+.1%}" if "minimum" in row else ""
    return f"Effect of {quote_value(row['covariate'])}{target}: {descriptions[row['measure']]}{extremes}."


def _summarize_holidays(predictor: Predictor, inputs: ForecastInputs) -> CovariateEffect:
    """Return the uplift on the holidays themselves, over all targets."""
    effects, totals = predictor.estimate_holidays(inputs.series, inputs.covariates).uplifts.T
    uplifts, name = effects[totals > 0] / totals[totals > 0], f"holidays in {predictor.holidays}"
    if np.abs(uplifts).max(initial=0) < _MIN_EFFECT:
        return CovariateEffect(covariate=name, measure="none", value=0.0)
    extremes: Any = {"minimum": float(uplifts.min()), "maximum": float(uplifts.max())}
    return CovariateEffect(covariate=name, measure="uplift", value=float(effects.sum() / totals.sum()), **extremes)


def _find_usual_value(inputs: ForecastInputs, column: int) -> float:
    """Return the most frequent level, 0 for a number that is often 0, 1 for any other flag, and otherwise NaN."""
    assert inputs.series.covariates is not None
    values = inputs.series.covariates[:, column]
    values = values[~np.isnan(values)]
    if inputs.covariates[column]["levels"] is not None:
        return float(np.bincount(values.astype(int), minlength=1).argmax())
    if (values == 0).sum() >= _MIN_ZERO_FRACTION * len(values):
        return 0.0
    return 1.0 if np.isin(values, (0, 1)).all() else np.nan


def _build_counterfactual(inputs: ForecastInputs, column: int) -> ForecastInputs:
    """Set a known `column` to its reference over the horizon, or hide the values of a past or static one."""
    series = inputs.series
    assert series.covariates is not None and inputs.future is not None
    future = inputs.future.copy()
    if inputs.covariates[column]["role"] != "known":
        history = series.covariates.copy()
        history[:, column] = future[..., column] = np.nan
        return replace(inputs, series=replace(series, covariates=history), future=future)
    reference: Any = _find_usual_value(inputs, column)
    if np.isnan(reference):
        positions = inputs.origins[:, None] - 1 - np.arange(max(inputs.horizon, _MIN_REFERENCE_STEPS))
        recent = series.covariates[series.offsets[inputs.series_indices, None] + positions.clip(0), column]
        reference = pd.DataFrame(np.where(positions >= 0, recent, np.nan)).median(axis=1).to_numpy()[:, None]
    future[..., column] = reference
    return replace(inputs, future=future)


def _format_values(inputs: ForecastInputs, column: int, table: SeriesTable) -> np.ndarray:
    """Return the `(windows, horizon)` future values of a covariate as text, or None where missing."""
    assert inputs.future is not None
    covariate, values = inputs.covariates[column], inputs.future[..., column]
    codes, unique_values = pd.factorize(values.ravel())
    if (levels := covariate["levels"]) is None:
        texts: list[Any] = [f"{value:.10g}" for value in unique_values]
    else:
        # A backtest renumbers the levels, so their text is found through the stored form.
        stored_levels = table.covariates[column]["levels"] or []
        names = {stored_levels[index]: name for index, name in table.level_names.get(covariate["name"], {}).items()}
        texts = [names.get(levels[int(value)]) for value in unique_values]
    return np.array([*texts, None], object)[codes].reshape(values.shape)


def _measure_effect(
    covariate: Any, point: np.ndarray, baseline: np.ndarray, values: np.ndarray, references: np.ndarray
) -> Any:
    """Return the fields from `measure` on, for flat arrays with an entry for each forecast value."""
    is_known, is_category = covariate["role"] == "known", covariate["levels"] is not None
    mask = np.isfinite(point - baseline) & (np.abs(values - references) > 0 if is_known else True)
    point, baseline, values, references = (array[mask] for array in (point, baseline, values, references))
    effects, magnitude = point - baseline, np.abs(baseline).sum() or np.abs(point).sum()
    if not magnitude or (change := np.abs(effects).sum() / magnitude) < _MIN_EFFECT:
        return {"measure": "none", "value": 0.0}
    row, explained = {}, 0.0
    if is_known and (is_category or np.isin([values, references], (0, 1)).all()) and baseline.sum() > 0:
        measure = "uplift" if is_category or values.any() else "uplift_at_zero"
        level_indices = np.unique(values, return_inverse=True)[1]
        level_effects, level_totals = (np.bincount(level_indices, array) for array in (effects, np.abs(baseline)))
        row, explained = {"measure": measure, "value": effects.sum() / magnitude}, np.abs(level_effects).sum()
        if len(uplifts := level_effects[level_totals > 0] / level_totals[level_totals > 0]) > 1:
            row |= {"minimum": uplifts.min(), "maximum": uplifts.max()}
    elif is_known and not is_category:
        is_positive = (point > 0) & (baseline > 0)
        if (values > 0).all() and (references > 0).all() and is_positive.any() and (baseline >= 0).all():
            measure, weights = "elasticity", baseline[is_positive]
            inputs, outputs = (
                np.log(a[is_positive] / b[is_positive]) for a, b in ((values, references), (point, baseline))
            )
        else:
            measure, weights, inputs, outputs = "slope", np.ones(len(point)), values - references, effects
        slope = (weights * inputs) @ outputs / ((weights * inputs) @ inputs)
        row, explained = {"measure": measure, "value": slope}, weights @ np.abs(slope * inputs)
    if explained < 0.5 * change * magnitude:
        row = {"measure": "change", "value": change}
    return {key: value if isinstance(value, str) else float(value) for key, value in row.items()}
