"""The forecasting protocols. A model and its baselines are always scored on the same windows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import DatasetDict

import hf_ts
from hf_ts import metrics
from hf_ts.benchmarks.loading import to_series
from hf_ts.benchmarks.run import Outcome, Run, Scores
from hf_ts.data.series import SeriesSet, compute_offsets
from hf_ts.data.standardising import compute_series_moments, standardize_series
from hf_ts.data.statistics import naive_errors
from hf_ts.data.windows import Windows
from hf_ts.errors import InputError

# Values per chunk while scoring: 16 MB for each array of forecasts.
CHUNK_VALUES = 2**21
INTERVAL_LEVELS = (0.1, 0.9)
STAGE_PREFIX = "stage-"


def get_evaluation_origins(
    first_origins: np.ndarray, lengths: np.ndarray, horizon: int, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the series index and origin of every `stride`-th window from `first_origins` to the series' end."""
    counts = ((lengths - horizon - first_origins) // stride + 1).clip(0)
    if not counts.any():
        raise InputError(
            f"The horizon is {horizon}, but the test split has only {(lengths - first_origins).max()} steps."
        )
    series_indices = np.repeat(np.arange(len(counts)), counts)
    return series_indices, first_origins[series_indices] + (
        np.arange(len(series_indices)) - compute_offsets(counts)[series_indices]
    ) * stride


def evaluate_long_horizon(run: Run, source: DatasetDict, target: DatasetDict, options: dict[str, Any]) -> Outcome:
    """Compute MSE and MAE on data standardized by its training split, over every window of the test split."""
    forecaster, series, series_indices, origins = _fit_rolling(run, source, target, options, standardize=True)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for actual, forecasts in _iterate_rolling_forecasts(run, forecaster, series, series_indices, origins):
        if count := np.count_nonzero(~np.isnan(actual)):
            for model, forecast in forecasts.items():
                totals[model] += count * np.array([metrics.mse(actual, forecast), metrics.mae(actual, forecast), 1])
    scores = {model: {"mse": mse / count, "mae": mae / count} for model, (mse, mae, count) in totals.items()}
    return _build_outcome(forecaster, len(origins), scores)


def evaluate_rolling(run: Run, source: DatasetDict, target: DatasetDict, options: dict[str, Any]) -> Outcome:
    """Compute the adaptive-scale paper's metrics in the data's own units, over the last fifth of every series."""
    forecaster, series, series_indices, origins = _fit_rolling(run, source, target, options, standardize=False)
    actuals, chunks = zip(*_iterate_rolling_forecasts(run, forecaster, series, series_indices, origins), strict=True)
    actual = np.concatenate(actuals)
    scores = {}
    for model in chunks[0]:
        forecast = np.concatenate([chunk[model] for chunk in chunks])
        scores[model] = {
            # The paper's tables sum the WMAPE of its two targets.
            "wmape": sum(metrics.wmape(actual[..., c], forecast[..., c]) for c in range(series.num_channels)),
            "rse": metrics.rse(actual, forecast),
            "pmae": metrics.pmae(actual, forecast),
        }
    return _build_outcome(forecaster, len(origins), scores)


def evaluate_competition(run: Run, source: DatasetDict, target: DatasetDict, options: dict[str, Any]) -> Outcome:
    """Compute the M3 and M4 metrics on the official hold-out."""
    history, horizon, season = to_series(target["train"]), run.benchmark.horizons[0], _get_season_length(run)
    forecaster = hf_ts.Forecaster(horizon, **options)
    forecaster.fit_series(to_series(source["train"]), season_lengths=run.training_benchmark.model_season_lengths)
    prediction = forecaster.predict_windows(
        history, np.arange(len(history)), history.lengths, quantile_levels=INTERVAL_LEVELS
    )
    forecasts = _get_model_forecasts(run, prediction) | compute_naive_forecasts(history, horizon, season)
    actual = to_series(target["test"]).values.reshape(len(history), horizon, 1)
    scores = compute_competition_scores(actual, forecasts, naive_errors(history, season))
    scores[run.method]["coverage"] = metrics.coverage(actual, *np.moveaxis(prediction.quantiles, -1, 0))
    return _build_outcome(forecaster, len(history), scores)


def compute_naive_forecasts(history: SeriesSet, horizon: int, season: int) -> dict[str, np.ndarray]:
    """Return the `(series, horizon, 1)` seasonal-naive and Naive2 forecasts from each complete series."""
    max_length = int(history.lengths.max())
    windows = Windows(history, max_length, 0, history.lengths, history.lengths + 1)
    batches = defaultdict(list)
    for batch in windows.iterate_batches(max(1, CHUNK_VALUES // max_length)):
        past = batch["past_values"].numpy()[..., 0]
        batches["seasonal-naive"].append(metrics.seasonal_naive(past, horizon, season))
        batches["naive2"].append(metrics.naive2(past, horizon, season))
    return {model: np.concatenate(forecasts)[..., None] for model, forecasts in batches.items()}


def compute_competition_scores(actual: np.ndarray, forecasts: dict[str, np.ndarray], naive_error: np.ndarray) -> Scores:
    """Return each model's sMAPE, MASE and OWA. `forecasts` must include `naive2`."""
    pairs = {
        model: (metrics.smape(actual, forecast), metrics.mase(actual, forecast, naive_error[:, None]))
        for model, forecast in forecasts.items()
    }
    return {
        model: {"smape": smape, "mase": mase, "owa": metrics.owa(smape, mase, *pairs["naive2"])}
        for model, (smape, mase) in pairs.items()
    }


def _get_season_length(run: Run) -> int:
    return next(iter(run.benchmark.season_lengths), 1)


def _concatenate_splits(data: DatasetDict, standardize: bool) -> tuple[SeriesSet, np.ndarray, np.ndarray]:
    """Return the concatenated series, and the index in each at which the validation and test splits start."""
    train = to_series(data["train"])
    series = to_series(data["train"], data["validation"], data["test"])
    test_start = series.lengths - to_series(data["test"]).lengths
    if standardize:
        series = standardize_series(series, *compute_series_moments(train))
    return series, train.lengths, test_start


def _fit_rolling(
    run: Run, source: DatasetDict, target: DatasetDict, options: dict[str, Any], standardize: bool
) -> tuple[Any, SeriesSet, np.ndarray, np.ndarray]:
    assert run.horizon is not None
    series, _, test_start = splits = _concatenate_splits(target, standardize)
    series_indices, origins = get_evaluation_origins(test_start, series.lengths, run.horizon, run.stride)
    source_series, train_lengths, source_test_start = (
        splits if source is target else _concatenate_splits(source, standardize)
    )
    forecaster = hf_ts.Forecaster(run.horizon, **options)
    season_lengths = run.training_benchmark.model_season_lengths
    forecaster.fit_series(
        source_series.head(source_test_start), season_lengths=season_lengths, train_lengths=train_lengths
    )
    return forecaster, series, series_indices, origins


def _iterate_rolling_forecasts(
    run: Run, forecaster: Any, series: SeriesSet, series_indices: np.ndarray, origins: np.ndarray
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Yield chunks of actual values `(windows, horizon, channels)`, with each model's forecasts of them."""
    assert run.horizon is not None
    season = _get_season_length(run)
    windows = Windows(series, 2 * season, run.horizon, origins, origins + 1, series_index=series_indices)
    chunk_size = max(1, CHUNK_VALUES // (max(run.horizon, 2 * season) * series.num_channels))
    for start in range(0, len(origins), chunk_size):
        chunk = np.arange(start, min(start + chunk_size, len(origins)))
        batch = windows.gather_batch(chunk)
        prediction = forecaster.predict_windows(series, series_indices[chunk], origins[chunk], quantile_levels=[0.5])
        naive = metrics.seasonal_naive(batch["past_values"].numpy().swapaxes(1, 2), run.horizon, season)
        # The forecast is NaN after a gap of two seasons; 0 is the training mean of standardized data.
        naive[np.isnan(naive)] = 0
        yield (
            batch["future_values"].numpy(),
            _get_model_forecasts(run, prediction) | {"seasonal-naive": naive.swapaxes(1, 2)},
        )


def _get_model_forecasts(run: Run, prediction: Any) -> dict[str, np.ndarray]:
    stages = () if prediction.stages is None else np.moveaxis(prediction.stages, -1, 0)
    by_stage = {f"{STAGE_PREFIX}{number}": forecast for number, forecast in enumerate(stages, 1)}
    return {run.method: prediction.point, "linear-anchor": prediction.ridge, **by_stage}


def _build_outcome(forecaster: Any, windows: int, scores: Scores) -> Outcome:
    stages = {model: scores.pop(model) for model in list(scores) if model.startswith(STAGE_PREFIX)}
    return Outcome(forecaster, windows, scores, stages)
