"""A backtest: forecasts from rolling origins, scored beside the ridge forecaster and seasonal naive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hf_ts.data.statistics import choose_season, naive_errors
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_count, format_table, format_time
from hf_ts.models.registry import get_method
from hf_ts.tasks.checkpoints import is_forecaster
from hf_ts.tasks.forecasting.cutoffs import BacktestWindows
from hf_ts.tasks.forecasting.explanation import build_effect_frame, describe_effect, summarize_effects
from hf_ts.tasks.forecasting.prediction import Prediction, build_forecast_frame, resolve_quantile_levels
from hf_ts.tasks.forecasting.predictor import ForecastInputs, Predictor, concatenate_predictions
from hf_ts.tasks.forecasting.report import NO_SEASON_NOTE, list_components
from hf_ts.tasks.forecasting.scoring import compute_actual_and_naive, compute_scores
from hf_ts.tasks.forecasting.zero_shot import is_curve_transformer
from hf_ts.tasks.training_period import is_in_sample

BACKTEST_COLUMNS = ("cutoff", "actual", "in_sample")
_MAX_PRINTED_STEPS = 8


@dataclass(repr=False)
class Backtest:
    """The result of `Forecaster.backtest`. Printing it shows the notes and the main scores.

    Attributes:
        forecasts: The columns of `predict_df`, with `cutoff` (the last time in the context) and `actual`.
        scores: One row for the model and one for each baseline, computed on the same values.
        series_scores: The same rows for each series and target.
        notes: Sentences that describe what was trained and scored.
        step_scores: The same rows for each `horizon_step`.
        level_scores: The same rows for each `level`; None without a hierarchy.
        effects: The table of `Forecaster.explain_df`, with `cutoff`; None without `explain`.
    """

    forecasts: pd.DataFrame
    scores: pd.DataFrame
    series_scores: pd.DataFrame
    notes: list[str]
    step_scores: pd.DataFrame
    level_scores: pd.DataFrame | None = None
    effects: pd.DataFrame | None = None

    def __repr__(self) -> str:
        name, parts = self.scores["model"][0], ["\n".join(self.notes)]
        steps = self.step_scores[self.step_scores["model"] == name]
        indices = np.unique(np.linspace(0, len(steps) - 1, _MAX_PRINTED_STEPS).round().astype(int))
        for frame in (steps.iloc[indices] if len(steps) > 1 else None, self.level_scores):
            if frame is not None:
                parts.append(format_table(frame[frame["model"] == name]))
        return "\n\n".join([*parts, format_table(self.scores)])

    def combine_scores(self) -> pd.DataFrame:
        """Return the score tables as one, with a `scope` column of `overall`, `series`, `step` or `level`."""
        # A scope lacks the keys of the others, which would convert integer keys to floats.
        frames = {
            scope: frame.astype(dict.fromkeys(frame.select_dtypes("integer"), "Int64"))
            for scope, frame in self._get_score_tables().items()
        }
        return pd.concat(frames, names=["scope"]).reset_index("scope").reset_index(drop=True)

    def mark_in_sample(self, trained_on: Mapping[str, Any] | None) -> None:
        """Add the `in_sample` column to each table."""
        for frame in (self.forecasts, self.effects):
            if frame is not None:
                frame["in_sample"] = is_in_sample(pd.Index(frame["cutoff"]), trained_on)
        for frame in self._get_score_tables().values():
            frame["in_sample"] = True

    def _get_score_tables(self) -> dict[str, pd.DataFrame]:
        tables = {"overall": self.scores, "series": self.series_scores, "step": self.step_scores}
        return tables if self.level_scores is None else tables | {"level": self.level_scores}


def has_season_mismatch(table: SeriesTable, config: Any) -> bool:
    """Return whether a forecaster was trained on another frequency, with a season that the table's calendar lacks."""
    trained_freq, table_freq = (config.trained_on or {}).get("freq"), table.calendar.freq
    if not (trained_freq and table_freq) or trained_freq == table_freq or not is_forecaster(config):
        return False
    if is_curve_transformer(config):
        return False
    return config.season_length not in (table.calendar.season_lengths or (1,))


def describe_in_sample_cutoffs(in_sample_mask: np.ndarray, trained_on: Mapping[str, Any] | None, allowed: bool) -> str:
    """Return the note for a backtest with in-sample cutoffs, or raise `InputError` if no cutoff can be scored."""
    last_time = (trained_on or {}).get("last_time", "a time that it does not record")
    cause = f"The checkpoint was trained on data up to {last_time}"
    if allowed:
        return f"IN SAMPLE: {cause}. If that was this data, these scores underestimate the error on new data."
    if in_sample_mask.all():
        raise InputError(
            f"{cause}, so no cutoff is known to be out of sample. Pass later data, or backtest without a checkpoint. "
            f"If it was trained on other data, {format_option('allow_in_sample', True)} scores it and marks the result."
        )
    return f"{cause}, so the earlier cutoffs are not out of sample and were left out."


def run_backtest(
    table: SeriesTable,
    windows: BacktestWindows,
    prepare_model: Callable[[BacktestWindows], tuple[Predictor, ForecastInputs]],
    quantile_levels: list[float] | None,
    training_notes: list[str],
    refit: bool,
    explain: bool,
) -> Backtest:
    """Forecast and score `windows`.

    Args:
        table: The series, which are the nodes if there is a hierarchy.
        prepare_model: Returns a model that is trained up to the first cutoff of some windows, and their inputs.
        refit: Call `prepare_model` for each cutoff instead of once.
    """
    groups = windows.cutoff_indices if refit else np.zeros_like(windows.cutoff_indices)
    predictions, effects = [], []
    for group in np.unique(groups):
        selected = windows.select_forecasts(groups == group)
        predictor, inputs = prepare_model(selected)
        levels = resolve_quantile_levels(quantile_levels, predictor.model.config)
        predictions.append(predictor.predict(inputs, levels))
        if explain:
            frame = build_effect_frame(predictor, inputs, table)
            cutoffs = selected.cutoff_times.repeat(windows.horizon * table.series.num_channels)
            effects.append(frame.assign(cutoff=cutoffs.take(np.arange(len(frame)) % len(cutoffs)).array))
        if len(predictions) == 1:  # The baselines and the scale of MASE use only the rows up to the first cutoff.
            first_predictor = predictor
    prediction = concatenate_predictions(predictions, np.argsort(np.argsort(groups, kind="stable")))
    result = _evaluate_prediction(prediction, first_predictor, table, windows, levels, training_notes)
    if explain:
        result.effects = pd.concat(effects, ignore_index=True)
    result.notes += map(describe_effect, summarize_effects(predictor, inputs, table.target_names))
    return result


def _evaluate_prediction(
    prediction: Prediction,
    predictor: Predictor,
    table: SeriesTable,
    windows: BacktestWindows,
    levels: list[float],
    training_notes: list[str],
) -> Backtest:
    series, horizon, num_channels = table.series, windows.horizon, table.series.num_channels
    series_indices, origins, config = windows.series_indices, windows.origins, predictor.model.config
    training = series.head(windows.train_lengths)
    if is_curve_transformer(config):
        season = choose_season(training, table.calendar.season_lengths)
    elif has_season_mismatch(table, config):  # With the model's season the baseline would be unfairly weak.
        season = choose_season(training, table.calendar.season_lengths or (1,))
    else:
        season = config.season_length
    actual, naive = compute_actual_and_naive(series, windows, config.context_length, season)
    if (is_invalid := (np.isfinite(naive) & ~np.isfinite(prediction.quantiles).all(-1)).any((1, 2))).any():
        raise InputError(f"The forecast of {table.get_series_name(series_indices[is_invalid.argmax()])} is not finite.")
    steps = np.arange(horizon)
    if predictor.hierarchy is not None:
        rows = (series.offsets[series_indices] + origins)[:, None] + steps
        actual[~predictor.hierarchy.complete_mask[rows]] = np.nan
    if predictor.cumulative:
        actual, naive = actual.cumsum(1), naive.cumsum(1)

    def flatten_to_rows(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, actual.shape).swapaxes(1, 2).ravel()

    frame = build_forecast_frame(table, series_indices, origins, prediction, levels)
    frame["cutoff"] = windows.cutoff_times.repeat(horizon * num_channels).array
    frame["actual"] = flatten_to_rows(actual)
    is_in_series = (origins[:, None] + steps < series.lengths[series_indices, None])[..., None]
    forecasts = frame[flatten_to_rows(is_in_series & np.isfinite(prediction.point))].reset_index(drop=True)

    is_scored = flatten_to_rows(np.isfinite(actual) & np.isfinite(naive))
    if not is_scored.any():
        raise InputError(
            f"There is no value to score after the cutoffs. Raise {format_option('n_windows')}, "
            "or drop the empty last rows."
        )
    channel_indices = flatten_to_rows(series_indices[:, None, None] * num_channels + np.arange(num_channels))[is_scored]
    scored_steps = flatten_to_rows(steps[:, None] + 1)[is_scored]
    points = {get_method(config).name: prediction.point, "linear-anchor": prediction.ridge, "seasonal-naive": naive}
    tables = compute_scores(
        table,
        channel_indices,
        scored_steps,
        flatten_to_rows(actual)[is_scored],
        {name: flatten_to_rows(point)[is_scored] for name, point in points.items() if point is not None},
        frame.loc[is_scored, [str(level) for level in levels]].to_numpy(),
        levels,
        naive_errors(training, season).ravel()[channel_indices] * (scored_steps if predictor.cumulative else 1),
    )

    period = " to ".join(dict.fromkeys(map(format_time, (windows.cutoff_times.min(), windows.cutoff_times.max()))))
    window_count = format_count(len(np.unique(windows.cutoff_indices)), "window")
    notes = [f"{window_count} of {horizon} steps, cut off at {period}.", *training_notes]
    if not is_curve_transformer(config):
        notes.append(f"Components with weight: {', '.join(list_components(predictor.model))}.")
    if unscored_count := len(series) - len(np.unique(channel_indices // num_channels)):
        notes.append(
            f"{unscored_count:,} of {len(series):,} series have no values on both sides of a cutoff and were not "
            f"scored. {format_option('align_ends', True)} counts back from each series' own end."
        )
    if predictor.cumulative:
        notes.append("Forecasts, actual values and scores are those of the running totals from each cutoff.")
    if season == 1:
        notes.append(NO_SEASON_NOTE)
    if len(levels) > 1:
        notes.append(
            f"Coverage is that of the {levels[0]} to {levels[-1]} interval; {levels[-1] - levels[0]:.3g} is nominal."
        )
    notes.append("Bias is in percent of the actual values, and is positive if the forecasts are too high.")
    return Backtest(forecasts=forecasts, notes=notes, **tables)
