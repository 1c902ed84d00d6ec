"""A tree of series: the aggregates of a table's series, and the reconciliation of their forecasts."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from scipy import sparse

from hf_ts.data.series import SeriesSet, compute_offsets
from hf_ts.data.statistics import divide_or_zero
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.validation import check_reserved_columns

LEVEL_COLUMN, TOTAL_LEVEL = "level", "total"
_MAX_IMPUTED_FRACTION = 0.2
_MIN_DISCONTINUED_STEPS = 4
# The mean of a flag is rounded, since a closure is detected only in a covariate with few distinct values.
_FLAG_RESOLUTION = 50


@dataclass(frozen=True)
class Hierarchy:
    """The nodes of the tree, ordered by level: the total first and the table's own series, the leaves, last.

    Attributes:
        table: One series for each node, all ending at the same time. Its ids start with `LEVEL_COLUMN`.
        leaves: The table of the leaves alone.
        ancestors: For each level, the `(leaves,)` index within that level of the node that contains each leaf.
        complete_mask: `(rows, channels)` for `table`; False where a sum includes an imputed value.
    """

    table: SeriesTable
    leaves: SeriesTable
    ancestors: list[np.ndarray]
    complete_mask: np.ndarray

    @classmethod
    def from_table(cls, table: SeriesTable) -> Self:
        """Sum the series of `table` at each level of `table.hierarchy`."""
        check_reserved_columns([*table.ids.columns, table.time_column], [LEVEL_COLUMN])
        if TOTAL_LEVEL in table.ids.columns:
            raise InputError(f"The id column {TOTAL_LEVEL!r} has the name of the top level. Rename it.")
        if (table.phases != table.phases[0]).any():
            raise InputError(f"{format_option('hierarchy')} requires series with the same dates, such as one weekday.")
        leaves = _extend_to_common_end(table)
        # Nullable types keep integer ids exact beside the empty ids of aggregates.
        ids = table.ids.astype(
            {
                name: "Int64" if dtype.kind in "iu" else "boolean"
                for name, dtype in table.ids.dtypes.items()
                if dtype.kind in "iub"
            }
        )
        other_names = [name for name in ids.columns if name not in table.hierarchy]
        group_names = table.hierarchy if other_names else table.hierarchy[:-1]
        series, imputed = leaves.series, _fill_forward(leaves.series)
        ancestors: list[np.ndarray] = []
        frames: list[pd.DataFrame] = []
        parts: list[Any] = []
        starts: list[np.ndarray] = []
        masks: list[np.ndarray] = []
        for depth in range(len(group_names) + 1):
            names = group_names[:depth]
            groups = np.zeros(len(ids), np.int64)
            if names:
                groups = ids.groupby(names, sort=False, dropna=False, observed=True).ngroup().to_numpy()
            part, part_starts, mask = _sum_series(leaves, imputed, groups)
            frame = ids[names].take(np.unique(groups, return_index=True)[1])
            frames.append(frame.assign(**{LEVEL_COLUMN: names[-1] if names else TOTAL_LEVEL}))
            for collection, item in zip(
                (ancestors, parts, starts, masks), (groups, part, part_starts, mask), strict=True
            ):
                collection.append(item)
        frames.append(ids.assign(**{LEVEL_COLUMN: "/".join(other_names) or table.hierarchy[-1]}))
        ancestors.append(np.arange(len(ids)))
        parts.append(series)

        node_starts = np.concatenate([*starts, leaves.starts])
        phases = np.full(len(node_starts), table.phases[0])
        nodes = SeriesSet(
            np.concatenate([part.values for part in parts]),
            compute_offsets(np.concatenate([part.lengths for part in parts])),
            None if series.covariates is None else np.concatenate([part.covariates for part in parts]),
            series.time_index and replace(series.time_index, starts=node_starts, phases=phases),
        )
        node_ids = pd.concat(frames, ignore_index=True)[[LEVEL_COLUMN, *ids.columns]].astype(ids.dtypes.to_dict())
        present = np.ones(len(nodes.values), bool)
        node_table = replace(
            table, series=nodes, ids=node_ids, starts=node_starts, phases=phases, present=present, future=None
        )
        return cls(node_table, leaves, ancestors, np.concatenate([*masks, ~np.isnan(series.values)]))

    def get_future_covariates(self, horizon: int) -> np.ndarray | None:
        """Return `SeriesTable.get_future_covariates` for all nodes."""
        if (future := self.leaves.get_future_covariates(horizon)) is None:
            return None
        values, parts = future.reshape(-1, future.shape[-1]), []
        for groups in self.ancestors[:-1]:
            parent_rows = (groups[:, None] * horizon + np.arange(horizon)).ravel()
            merged = _merge_covariates(self.leaves, values, _build_summing_matrix(parent_rows))
            parts.append(merged.reshape(-1, *future.shape[1:]))
        return np.concatenate([*parts, future])

    def reconcile_forecasts(self, means: np.ndarray, variances: np.ndarray, non_negative: np.ndarray) -> np.ndarray:
        """Return the forecasts that add up and are nearest to `means`, by weighted least squares.

        This is MinT (Wickramasuriya et al., 2019) with a diagonal covariance. On a tree, one upward and one downward
        pass solve it exactly. Where that solution is negative, it is set to 0 and its siblings are rescaled.

        Args:
            means, variances: `(nodes, columns)` forecasts and error variances. A leaf with a variance of 0 is fixed.
                NaN means that a node has no forecast, and a leaf then counts as 0.
            non_negative: `(nodes, columns)` mask of the forecasts that have a lower bound of 0.
        """
        bounds = np.cumsum([groups.max() + 1 for groups in self.ancestors[:-1]])
        means_by_level, variances_by_level, masks = (
            np.split(each, bounds) for each in (means, variances, non_negative)
        )
        means_by_level[-1], variances_by_level[-1] = map(np.nan_to_num, (means_by_level[-1], variances_by_level[-1]))
        links = []
        for parent_groups, child_groups in pairwise(self.ancestors):
            parents = np.empty(child_groups.max() + 1, np.int64)
            parents[child_groups] = parent_groups
            links.append((parents, _build_summing_matrix(parents)))
        for level, (_, matrix) in reversed(list(enumerate(links))):
            child_mean, child_variance = matrix @ means_by_level[level + 1], matrix @ variances_by_level[level + 1]
            weight = divide_or_zero(child_variance, child_variance + variances_by_level[level])
            means_by_level[level] = child_mean + weight * np.where(weight > 0, means_by_level[level] - child_mean, 0)
            variances_by_level[level] = (1 - weight) * child_variance
        for level, (parents, matrix) in enumerate(links):
            total, mean, variance = means_by_level[level], means_by_level[level + 1], variances_by_level[level + 1]
            mean = mean + divide_or_zero(variance, (matrix @ variance)[parents]) * (total - matrix @ mean)[parents]
            mean = np.where(masks[level + 1], mean.clip(0), mean)
            magnitude = np.abs(mean)
            excess = (total - matrix @ mean)[parents]
            means_by_level[level + 1] = mean + divide_or_zero(magnitude, (matrix @ magnitude)[parents]) * excess
        leaves = np.where(masks[-1], means_by_level[-1].clip(0), means_by_level[-1])
        return np.concatenate([_build_summing_matrix(groups) @ leaves for groups in self.ancestors])


def expand_hierarchy(table: SeriesTable) -> tuple[SeriesTable, Hierarchy | None]:
    """Return the table of all nodes and their tree, or `table` itself and None if it has no hierarchy."""
    if not table.hierarchy:
        return table, None
    hierarchy = Hierarchy.from_table(table)
    return hierarchy.table, hierarchy


def find_discontinued_series(table: SeriesTable) -> np.ndarray:
    """Return a mask of the series that end too early to be merely late: by 4 steps and half of the shortest season."""
    ends = table.starts + table.series.lengths
    min_steps = max(_MIN_DISCONTINUED_STEPS, min(table.calendar.season_lengths, default=0) // 2)
    return (ends.max() - ends >= min_steps) & (table.fill_missing != "mask")


def _build_summing_matrix(parents: np.ndarray) -> sparse.csc_array:
    """Return the `(parents, children)` matrix with a 1 in row `parents[child]` of each column."""
    return sparse.csc_array((np.ones(len(parents)), parents, np.arange(len(parents) + 1)))


def _extend_to_common_end(table: SeriesTable) -> SeriesTable:
    """Extend each series to the table's last time: with 0 if it is discontinued, and otherwise with NaN."""
    series, ends = table.series, table.starts + table.series.lengths
    if not (gaps := ends.max() - ends).any():
        return table
    is_discontinued = find_discontinued_series(table)
    offsets = compute_offsets(series.lengths + gaps)
    series_indices = np.repeat(np.arange(len(series)), series.lengths + gaps)
    positions = np.arange(offsets[-1]) - offsets[series_indices]
    rows = series.offsets[series_indices] + np.minimum(positions, series.lengths[series_indices] - 1)
    is_added = positions >= series.lengths[series_indices]
    values = series.values[rows]
    values[is_added] = np.where(is_discontinued, 0.0, np.nan)[series_indices[is_added], None]
    covariates = None if series.covariates is None else series.covariates[rows]
    if covariates is not None:
        covariates[np.ix_(is_added, [each["role"] != "static" for each in table.covariates])] = np.nan
    extended = replace(series, values=values, offsets=offsets, covariates=covariates)
    return replace(table, series=extended, present=table.present[rows] & ~is_added)


def _fill_forward(series: SeriesSet) -> np.ndarray:
    """Return the values with each gap filled by the preceding value, or else by 0. No later row is read."""
    if not np.isnan(series.values).any():
        return series.values
    return pd.DataFrame(series.values).groupby(series.row_series_indices).ffill().fillna(0.0).to_numpy()


def _sum_series(
    leaves: SeriesTable, imputed: np.ndarray, groups: np.ndarray
) -> tuple[SeriesSet, np.ndarray, np.ndarray]:
    """Return the sum of each group, its first calendar step, and the mask of the sums that have no imputed term."""
    series, end = leaves.series, leaves.starts[0] + leaves.series.lengths[0]
    starts = np.full(groups.max() + 1, end)
    np.minimum.at(starts, groups, leaves.starts)
    offsets = compute_offsets(end - starts)
    first_rows = offsets[groups] + leaves.starts - starts[groups]
    matrix = _build_summing_matrix(np.repeat(first_rows, series.lengths) + series.row_positions)
    values, missing_mask = matrix @ imputed, np.isnan(series.values)
    values[matrix @ (np.abs(imputed) * missing_mask) > _MAX_IMPUTED_FRACTION * (matrix @ np.abs(imputed))] = np.nan
    values[matrix @ ~missing_mask == 0] = np.nan
    covariates = None if series.covariates is None else _merge_covariates(leaves, series.covariates, matrix)
    return SeriesSet(values, offsets, covariates), starts, matrix @ missing_mask == 0


def _merge_covariates(leaves: SeriesTable, values: np.ndarray, matrix: sparse.csc_array) -> np.ndarray:
    """Reduce `(rows, covariates)` to the mean of each numeric covariate, and to the level that all children share."""
    filled = np.nan_to_num(values)
    with np.errstate(invalid="ignore"):
        means = (matrix @ filled) / (counts := matrix @ ~np.isnan(values))
        for index, covariate in enumerate(leaves.covariates):
            column, mean = filled[:, index], means[:, index]
            if covariate["levels"] is not None:
                mean[matrix @ column**2 / counts[:, index] != mean**2] = np.nan
            elif np.isin(column, (0, 1)).all():
                mean[:] = np.round(mean * _FLAG_RESOLUTION) / _FLAG_RESOLUTION
    return means
