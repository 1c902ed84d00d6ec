"""The effects of holidays on each series, which are removed from a history and applied to its forecast.

A labeled step is compared with its baseline: the same time of the week in the neighboring weeks without a label. The
mean relative difference for each label is shrunk toward a prior by empirical Bayes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from hf_ts.data.holiday_calendar import HolidayLabels, count_week_steps, label_holidays
from hf_ts.data.schema.covariates import Covariate
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import divide_or_zero

_NEIGHBOR_WEIGHTS = (1.0, 0.6, 0.3, 0.1)  # By distance in weeks.
_HALF_LIFE_WEEKS = 260
_VARIANCE_INFLATION = 1.5  # Holidays vary more than ordinary days.
_EFFECT_VARIATION = 0.25  # The standard deviation of an effect between years, as a fraction of the effect.
_MIN_SPARSE_ZERO_FRACTION = 0.1
_MIN_MASKED_EFFECT = 0.1
_MAX_COVARIATE_LEVELS = 16


class _Evidence(NamedTuple):
    """The comparison of one channel with its baseline. An effect is a multiple of `units`.

    Attributes:
        units: `(rows,)` baseline or, for a series with a negative value, its mean absolute value.
        differences, totals, variances: `(series, labels)` recency-weighted sums of the value minus the baseline, of
            `units`, and the variance of the first sum.
        shift_units: `(series,)` units of a series with a negative value, and otherwise NaN.
        pooling_weights, is_sparse: `(series,)`.
    """

    units: np.ndarray
    differences: np.ndarray
    totals: np.ndarray
    variances: np.ndarray
    shift_units: np.ndarray
    pooling_weights: np.ndarray
    is_sparse: np.ndarray


@dataclass(frozen=True)
class HolidayAdjustment:
    """The holiday effects of a set of series. Those of one series depend on no other series, except through the prior.

    Attributes:
        series: The series without the effects.
        effects, deviations: `(series, horizon, channels)` relative effects after the end of each series, and their
            standard deviations.
        shift_units: `(series, 1, channels)` multipliers of the effects that are added; NaN where they are gains.
        pooled_effects: The effect of each label over all series, as the prior of other series.
        uplifts: For each holiday in the history, the sum of its effects and that of its baselines.
    """

    series: SeriesSet
    effects: np.ndarray
    deviations: np.ndarray
    shift_units: np.ndarray
    pooled_effects: dict[str, float]
    uplifts: np.ndarray

    @classmethod
    def estimate(
        cls, code: str, series: SeriesSet, covariates: Sequence[Covariate], prior: Mapping[str, float], horizon: int = 0
    ) -> Self:
        """Estimate the effects of the holidays of `code` on `series`, whose `covariates` may explain a part of them.

        Args:
            prior: The `pooled_effects` of the training series. Without one, a label starts from its group's mean.
        """
        row_series, row_count = series.row_series_indices, len(series.values)
        future_positions = series.lengths[:, None] + np.arange(horizon)
        series_indices = np.concatenate([row_series, np.arange(len(series)).repeat(horizon)])
        labels = label_holidays(code, series, series_indices, np.append(series.row_positions, future_positions))
        row_labels, future_labels = labels.indices[:row_count], labels.indices[row_count:].reshape(len(series), horizon)
        prior_means = np.array([prior.get(name, np.nan) for name in labels.names])
        design = _encode_known_covariates(series, covariates)

        values, outputs = series.values.copy(), []
        pooled_sums, uplifts = np.zeros((3, len(labels.names))), np.zeros((2, len(labels.names)))
        for column in values.T:
            evidence = _compare_with_baseline(series, column, design, row_labels, len(labels.names))
            effects, variances = _shrink_effects(evidence, labels, prior_means)
            is_gain = np.isnan(evidence.shift_units)
            effects = np.where(is_gain[:, None], effects.clip(-1), effects)
            row_effects = effects[row_series, row_labels]
            removed = np.where(row_effects != 0, row_effects * evidence.units, 0)
            # A corrected 0 or sparse count would be a value that the series never takes, so it becomes missing.
            is_discrete = is_gain[row_series] & (evidence.is_sparse[row_series] | (column == 0) | (column < removed))
            masked = np.where(np.abs(row_effects) > _MIN_MASKED_EFFECT, np.nan, column)
            column[:] = np.where(is_discrete | np.isnan(removed), masked, column - removed)

            variances += (_EFFECT_VARIATION * effects * (1 + effects).clip(0, 1)) ** 2
            future = (np.take_along_axis(each, future_labels, 1) for each in (effects, np.sqrt(variances)))
            outputs.append([*future, evidence.shift_units[:, None]])
            weights = evidence.pooling_weights
            pooled_sums += [weights @ evidence.differences, weights @ evidence.totals, weights**2 @ evidence.variances]
            uplifts += [(effects * evidence.totals).sum(0), evidence.totals.sum(0)]
        pooled = zip(labels.names, _shrink_to_zero(*pooled_sums).round(3).tolist(), pooled_sums[1], strict=True)
        pooled_effects = {name: effect for name, effect, total in pooled if total > 0}
        holiday_uplifts = np.array([np.bincount(labels.holiday_indices + 1, sums)[1:] for sums in uplifts]).T
        effects, deviations, shift_units = (np.stack(parts, -1) for parts in zip(*outputs, strict=True))
        return cls(replace(series, values=values), effects, deviations, shift_units, pooled_effects, holiday_uplifts)

    def adjust_points(self, points: np.ndarray) -> np.ndarray:
        """Apply the effects to `(series, horizon, channels)` forecasts of `series`."""
        return points + self.effects * self._get_units(points)

    def adjust_quantiles(self, quantiles: np.ndarray, points: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        """Apply the effects to the quantiles around the unadjusted `points`, and add the effects' own uncertainty."""
        is_gain = np.isnan(self.shift_units)[..., None]
        offsets = (quantiles - points[..., None]) * np.where(is_gain, 1 + self.effects[..., None], 1)
        scores = np.array([NormalDist().inv_cdf(level) for level in levels])
        widths = (self.deviations * self._get_units(points))[..., None] * scores
        offsets += np.sign(scores) * (np.hypot(offsets, widths) - np.abs(offsets))
        adjusted = self.adjust_points(points)[..., None] + offsets
        adjusted = np.where(is_gain & (quantiles >= 0), adjusted.clip(0) * (quantiles > 0), adjusted)
        has_effect = (self.effects != 0) | (self.deviations > 0)
        return np.where(has_effect[..., None], adjusted, quantiles)

    def _get_units(self, points: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(self.shift_units), points, self.shift_units)


def _encode_known_covariates(series: SeriesSet, covariates: Sequence[Covariate]) -> list[np.ndarray]:
    """Return a `(rows,)` column for each known number, and for each of a known category's most frequent levels."""
    columns = []
    for index, covariate in enumerate(covariates):
        if series.covariates is not None and covariate["role"] == "known":
            column = series.covariates[:, index]
            if covariate["levels"] is None:
                columns.append(column)
            else:
                counts = np.bincount(column[~np.isnan(column)].astype(int))
                levels = np.argsort(-counts, kind="stable")[:_MAX_COVARIATE_LEVELS]
                columns += [(column == level).astype(float) for level in levels]
    return columns


def _compute_baseline(series: SeriesSet, values: np.ndarray, is_ordinary: np.ndarray) -> np.ndarray:
    """Return each row's weighted mean of the `is_ordinary` rows that are whole weeks away; NaN if there is none."""
    row_series, is_valid = series.row_series_indices, is_ordinary & ~np.isnan(values)
    terms, sums = np.stack([np.where(is_valid, values, 0), is_valid]), np.zeros((2, len(values)))
    for distance, weight in enumerate(_NEIGHBOR_WEIGHTS, 1):
        lag = distance * count_week_steps(series)
        weights = weight * (row_series[lag:] == row_series[:-lag])
        sums[:, lag:] += weights * terms[:, :-lag]
        sums[:, :-lag] += weights * terms[:, lag:]
    return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)


def _compare_with_baseline(
    series: SeriesSet, values: np.ndarray, design: list[np.ndarray], row_labels: np.ndarray, label_count: int
) -> _Evidence:
    row_series, is_ordinary = series.row_series_indices, (row_labels == 0) & ~np.isnan(values)

    def compute_means(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
        sums = (np.bincount(row_series[mask], terms, len(series)) for terms in (rows[mask], None))
        return divide_or_zero(*sums)

    levels = compute_means(np.abs(values), is_ordinary)
    shift_units = np.where(np.bincount(row_series, values < 0, len(series)) > 0, levels, np.nan)
    baseline = _compute_baseline(series, values, is_ordinary)
    is_gain, is_valid = np.isnan(shift_units)[row_series], ~np.isnan(values - baseline)
    units = np.where(is_gain, baseline, levels[row_series])
    if design:  # What the known covariates explain on ordinary days is not the effect of a holiday.
        columns = np.stack([(column - _compute_baseline(series, column, is_ordinary)) * units for column in design], 1)
        columns, is_fitted = np.nan_to_num(columns), is_valid & is_ordinary
        for start, stop in pairwise(series.offsets):
            rows = slice(start, stop)
            inputs, targets = columns[rows][is_fitted[rows]], (values[rows] - baseline[rows])[is_fitted[rows]]
            norms = np.linalg.norm(inputs, axis=0)
            coefficients = np.linalg.lstsq(divide_or_zero(inputs, norms), targets, rcond=1e-3)[0]
            baseline[rows] += columns[rows] @ divide_or_zero(coefficients, norms)
        baseline = np.where(is_gain, baseline.clip(0), baseline)
        units = np.where(is_gain, baseline, units)

    # The noise variance is proportional to the level, as for counts, with a floor for a baseline of 0 by chance.
    differences, sizes = values - baseline, units + 0.1 * levels[row_series]
    dispersions = divide_or_zero(*(compute_means(rows, is_valid & is_ordinary) for rows in (differences**2, sizes)))
    rows = np.flatnonzero(is_valid & (row_labels > 0))
    weights = 0.5 ** ((series.offsets[row_series[rows] + 1] - rows) / count_week_steps(series) / _HALF_LIFE_WEEKS)
    cells = row_series[rows] * label_count + row_labels[rows]
    difference_sums, totals, size_sums = (
        np.bincount(cells, weights * terms, len(series) * label_count).reshape(len(series), label_count)
        for terms in (differences[rows], units[rows], weights * sizes[rows])
    )
    variances = _VARIANCE_INFLATION * dispersions[:, None] * size_sums
    pooling_weights = divide_or_zero(np.ones(len(series)), dispersions + 0.01 * levels)
    is_sparse = compute_means(values == 0, is_ordinary) >= _MIN_SPARSE_ZERO_FRACTION
    return _Evidence(units, difference_sums, totals, variances, shift_units, pooling_weights, is_sparse)


def _shrink_effects(
    evidence: _Evidence, labels: HolidayLabels, prior_means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(series, labels)` posterior means and variances of the effects. Both are 0 for label 0."""
    groups = np.eye(labels.group_indices.max() + 1)[labels.group_indices]  # (labels, groups)
    group_means = _shrink_to_zero(
        *(sums @ groups for sums in (evidence.differences, evidence.totals, evidence.variances))
    )
    means = np.where(np.isnan(prior_means), group_means @ groups.T, prior_means)
    is_observed = evidence.totals > 0
    residuals = np.where(is_observed, divide_or_zero(evidence.differences, evidence.totals) - means, 0)
    noise = divide_or_zero(evidence.variances, evidence.totals**2)
    # The spread of a group's effects around their prior, or a label's own if it differs by two standard errors.
    precisions = is_observed / (noise + 1e-4)
    spread = divide_or_zero((precisions * (residuals**2 - noise)) @ groups, precisions @ groups).clip(0) @ groups.T
    spread = np.maximum(spread, residuals**2 - 4 * noise)
    weights = divide_or_zero(spread, spread + noise) * is_observed
    is_labeled = np.arange(len(labels.names)) > 0
    return (means + weights * residuals) * is_labeled, (1 - weights) * spread * is_labeled


def _shrink_to_zero(differences: np.ndarray, totals: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return `differences / totals` under a non-negative garrote, which is 0 within 1.4 standard errors."""
    return divide_or_zero(differences, totals) * (1 - divide_or_zero(2 * variances, differences**2)).clip(0)
