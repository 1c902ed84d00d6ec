"""The scores of a backtest's forecasts: overall, and by series, horizon step and hierarchy level."""

from typing import Any

import numpy as np
import pandas as pd

from hf_ts import metrics
from hf_ts.data.hierarchy import LEVEL_COLUMN
from hf_ts.data.series import SeriesSet
from hf_ts.data.table import SeriesTable
from hf_ts.data.windows import Windows
from hf_ts.tasks.forecasting.cutoffs import BacktestWindows

STEP_COLUMN = "horizon_step"
_BATCH_VALUES = 4_000_000


def compute_actual_and_naive(
    series: SeriesSet, windows: BacktestWindows, context: int, season: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(windows, horizon, channels)` actual values, and seasonal naive from the model's context."""
    context, horizon, origins = max(context, season), windows.horizon, windows.origins
    contexts = Windows(series, context, horizon, origins, origins + 1, series_index=windows.series_indices)
    actual, naive = [], []
    for batch in contexts.iterate_batches(max(1, _BATCH_VALUES // ((context + horizon) * series.num_channels))):
        actual.append(batch["future_values"].numpy().copy())
        naive.append(metrics.seasonal_naive(batch["past_values"].mT.numpy(), horizon, season).swapaxes(1, 2))
    return np.concatenate(actual), np.concatenate(naive)


def compute_scores(
    table: SeriesTable,
    channel_indices: np.ndarray,
    steps: np.ndarray,
    actual: np.ndarray,
    points: dict[str, np.ndarray],
    quantiles: np.ndarray,
    levels: list[float],
    mase_scales: np.ndarray,
) -> dict[str, pd.DataFrame]:
    """Return the score tables of `Backtest`, by attribute name. `quantiles` belong to the first of `points`.

    Each array has a row for each scored value. `channel_indices` is a flat index into `(series, channels)`, and
    `steps` counts from 1.
    """
    overall_rows: list[dict[str, Any]] = []
    terms = {}
    for name, point in points.items():
        row = {"model": name, "mase": metrics.mase(actual, point, mase_scales), "mae": metrics.mae(actual, point)}
        row |= {"rmse": metrics.mse(actual, point) ** 0.5}
        row |= {"smape": metrics.smape(actual, point), "wmape": metrics.wmape(actual, point)}
        error = np.abs(actual - point)
        terms[name] = {"mase": error / np.where(mase_scales > 0, mase_scales, np.nan), "mae": error}
        if not overall_rows:
            row["pinball"] = metrics.pinball(actual, quantiles, levels)
            if len(levels) > 1:
                row["coverage"] = metrics.coverage(actual, quantiles[:, 0], quantiles[:, -1])
                terms[name]["coverage"] = (quantiles[:, 0] <= actual) & (actual <= quantiles[:, -1])
        overall_rows.append(
            row | {"points": len(actual), "bias": _compute_bias(np.zeros_like(steps), point, actual)[0]}
        )

    def score_groups(keys: pd.DataFrame, group_indices: np.ndarray) -> pd.DataFrame:
        frames = []
        for name, point in points.items():
            means = pd.DataFrame(terms[name], copy=False).groupby(group_indices).mean()
            totals = {"points": np.bincount(group_indices), "bias": _compute_bias(group_indices, point, actual)}
            frames.append(pd.concat([keys.assign(model=name), means.assign(**totals)], axis=1))
        return pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)

    tables = {"scores": pd.DataFrame(overall_rows)}
    groups, group_indices = np.unique(channel_indices, return_inverse=True)
    series_indices, channels = np.divmod(groups, table.series.num_channels)
    keys = table.get_keys(series_indices)
    keys["target_name"] = pd.array(table.target_names, dtype="str").take(channels)
    # An id column may have the name of a score column, such as `model`.
    reserved = (*tables["scores"].columns, "scope", STEP_COLUMN)
    keys = keys.rename(columns=lambda name: f"{name}_id" if name in reserved else name)
    tables["series_scores"] = score_groups(keys, group_indices)
    unique_steps, step_indices = np.unique(steps, return_inverse=True)
    tables["step_scores"] = score_groups(pd.DataFrame({STEP_COLUMN: unique_steps}), step_indices)
    if table.hierarchy:
        level_indices, names = pd.factorize(keys[LEVEL_COLUMN])
        tables["level_scores"] = score_groups(pd.DataFrame({LEVEL_COLUMN: names}), level_indices[group_indices])
    return tables


def _compute_bias(group_indices: np.ndarray, point: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return each group's sum of forecast minus actual, in percent of its sum of absolute actual values."""
    totals = np.bincount(group_indices, np.abs(actual))
    return 100 * np.bincount(group_indices, point - actual) / np.where(totals > 0, totals, np.nan)
