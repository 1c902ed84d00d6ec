import fev
import numpy as np
import pytest
from datasets import Dataset
from sklearn import metrics as sklearn

from hf_ts import metrics
from hf_ts.errors import InputError

RNG = np.random.default_rng(0)
ACTUAL, FORECAST = RNG.normal(3, 2, (2, 6, 5))
POINT_METRICS = [metrics.mse, metrics.mae, metrics.smape, metrics.wmape, metrics.rse]


def generate_anomalies(seed, steps=240):
    """Labels with runs that touch both ends or nearly touch each other, and scores with ties."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(rng.random(steps // 4) < 0.15, 4)
    labels[[0, -1]] = seed % 2
    return labels, (rng.random(steps) + 0.4 * labels).round(2)


def find_runs(labels):
    starts = [i for i, label in enumerate(labels) if label and (i == 0 or not labels[i - 1])]
    ends = [i for i, label in enumerate(labels) if label and (i == len(labels) - 1 or not labels[i + 1])]
    return list(zip(starts, ends, strict=True))


def test_point_scores_equal_scikit_learns():
    actual, forecast = ACTUAL.ravel(), FORECAST.ravel()
    assert metrics.mse(ACTUAL, FORECAST) == pytest.approx(sklearn.mean_squared_error(actual, forecast))
    assert metrics.mae(ACTUAL, FORECAST) == pytest.approx(sklearn.mean_absolute_error(actual, forecast))
    assert metrics.rse(ACTUAL, FORECAST) == pytest.approx(100 * (1 - sklearn.r2_score(actual, forecast)) ** 0.5)


def test_scaled_scores_equal_fevs():
    history = RNG.normal(3, 2, (6, 24))
    times = np.datetime64("2020-01-01", "us") + np.arange(29) * np.timedelta64(1, "D")
    rows = Dataset.from_dict({"id": list("abcdef"), "timestamp": [times] * 6, "target": np.hstack([history, ACTUAL])})
    task = fev.Task(dataset_path="unused", horizon=5, seasonality=4, extra_metrics=["SMAPE", "WAPE"])
    task._full_dataset = rows.with_format("numpy")
    expected = task.evaluation_summary([Dataset.from_dict({"predictions": FORECAST})], model_name="any")
    naive_error = np.abs(history[:, 4:] - history[:, :-4]).mean(1, keepdims=True)
    assert metrics.mase(ACTUAL, FORECAST, naive_error) == pytest.approx(expected["MASE"], rel=1e-5)
    assert metrics.smape(ACTUAL, FORECAST) == pytest.approx(100 * expected["SMAPE"], rel=1e-5)
    assert metrics.wmape(ACTUAL, FORECAST) == pytest.approx(100 * expected["WAPE"], rel=1e-5)


def test_pinball_equals_scikit_learns():
    levels, quantiles = [0.1, 0.5, 0.8], FORECAST[..., None] + [-1, 0, 2]
    losses = [sklearn.mean_pinball_loss(ACTUAL, quantiles[..., i], alpha=level) for i, level in enumerate(levels)]
    assert metrics.pinball(ACTUAL, quantiles, levels) == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("score", POINT_METRICS)
def test_an_unobserved_value_is_excluded_but_a_missing_forecast_is_not(score):
    observed_mask = np.arange(30).reshape(6, 5) % 4 > 0
    assert score(np.where(observed_mask, ACTUAL, np.nan), FORECAST) == pytest.approx(
        score(ACTUAL[observed_mask], FORECAST[observed_mask])
    )
    assert np.isnan(score(ACTUAL, np.where(observed_mask, FORECAST, np.nan)))
    assert np.isnan(score([np.nan], [1.0]))


def test_scores_of_small_cases_worked_by_hand():
    assert metrics.smape([0, 1], [0, 3]) == 50
    assert metrics.pmae([[1, 1], [10, np.nan], [0, 0]], [[2, 2], [5, 7], [1, 1]]) == 75
    assert metrics.mase([[1, 1], [5, 5]], [[2, 4], [0, 0]], [[4], [0]]) == 0.5
    assert metrics.owa(5, 3, 10, 2) == 1
    assert metrics.coverage([0, 1, 2, 3, np.nan], 1, 2) == 0.5
    assert metrics.accuracy(["a", "b", "b", "c"], ["a", "b", "c", "c"]) == 0.75
    assert metrics.accuracy([1, np.nan], [1, 2]) == 1


def test_arrays_of_different_shapes_are_rejected():
    with pytest.raises(InputError, match=r"\(3,\), \(2,\)"):
        metrics.mse([1, 2, 3], [1, 2])


def test_seasonal_naive_fills_a_gap_from_an_earlier_season_and_then_from_the_last_value():
    nan = np.nan
    history = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, nan, 7], [nan, nan, nan, nan, nan, 6, 7]]
    assert metrics.seasonal_naive(history, 4, 3).tolist() == [[5, 6, 7, 5], [5, 3, 7, 5], [7, 6, 7, 7]]
    assert metrics.seasonal_naive([1, 2, nan], 2).tolist() == [2, 2]


def compute_reference_naive2(series, horizon, season):
    count, centered = len(series), series - series.mean()
    acf = [centered[lag:] @ centered[:-lag] / (centered @ centered) for lag in range(1, season + 1)]
    if count < 3 * season or abs(acf[-1]) <= 1.645 * np.sqrt((1 + 2 * sum(r * r for r in acf[:-1])) / count):
        return np.full(horizon, series[-1])
    trend = np.convolve(series, np.ones(season) / season, "valid")
    if season % 2 == 0:
        trend = (trend[1:] + trend[:-1]) / 2
    ratios = {step: series[step] / level for step, level in enumerate(trend, season // 2)}
    index = [np.mean([ratio for step, ratio in ratios.items() if step % season == k]) for k in range(season)]
    return np.array([series[-1] / index[(count - 1) % season] * index[(count + h) % season] for h in range(horizon)])


@pytest.mark.parametrize("season", [4, 7, 12])
def test_naive2_of_padded_series_equals_the_competitions_procedure_on_each_alone(season):
    rng = np.random.default_rng(season)
    series = [
        20 + rng.normal(size=length) + strength * np.sin(2 * np.pi * np.arange(length) / season)
        for length in (3 * season - 1, 61, 90)
        for strength in (0, 6)
    ]
    padded = np.stack([np.pad(values, (90 - len(values), 0), constant_values=np.nan) for values in series])
    expected = np.stack([compute_reference_naive2(values, 15, season) for values in series])
    assert np.ptp(expected[-1]) > 5 and np.ptp(expected[1]) == 0
    np.testing.assert_allclose(metrics.naive2(padded, 15, season), expected)


@pytest.mark.parametrize("seed", range(3))
def test_auc_pr_and_both_f1_scores_equal_their_definitions(seed):
    labels, scores = generate_anomalies(seed)
    flags = scores > 1.2
    adjusted = flags.copy()
    for start, end in find_runs(labels):
        adjusted[start : end + 1] = flags[start : end + 1].any()
    precisions = [labels[scores >= score].mean() for score in scores[labels]]
    assert metrics.auc_pr(labels, scores) == pytest.approx(np.mean(precisions))
    for metric, predicted in ((metrics.f1, flags), (metrics.pa_f1, adjusted)):
        assert metric(labels, flags) == pytest.approx(2 * (labels & predicted).sum() / (labels.sum() + predicted.sum()))


def test_anomaly_metrics_exclude_missing_labels_and_rank_infinite_scores():
    assert metrics.auc_pr([0, 1, np.nan], [-np.inf, np.inf, np.inf]) == metrics.f1([0, 1, np.nan], [0, 1, 1]) == 1
    assert np.isnan([metrics.auc_pr([0, 0], [1, 2]), metrics.f1([0, 0], [0, 0]), metrics.f1([np.nan], [1])]).all()


def compute_reference_area(labels, scores, buffer, thresholds):
    radius, soft_labels, groups = buffer // 2, labels.astype(float), []
    for start, end in find_runs(labels):
        for step in range(max(start - radius, 0), min(end + radius + 1, len(labels))):
            if distance := max(start - step, step - end, 0):
                soft_labels[step] = min(soft_labels[step] + np.sqrt(1 - distance / buffer), 1)
        if groups and groups[-1][1] >= start - radius:
            groups[-1][1] = end + radius
        else:
            groups.append([max(start - radius, 0), end + radius])
    area = previous = 0
    for cutoff in np.sort(scores)[::-1][np.linspace(0, len(scores) - 1, thresholds).astype(int)]:
        flags = scores >= cutoff
        positives = (labels.sum() + np.where(labels, 1, soft_labels * flags).sum()) / 2
        recall = min(soft_labels @ flags / positives, 1) * np.mean([flags[a : b + 1].any() for a, b in groups])
        area += (recall - previous) * (soft_labels @ flags) / flags.sum()
        previous = recall
    return area


@pytest.mark.parametrize("seed", range(3))
def test_vus_pr_equals_its_definition_written_as_loops(seed):
    labels, scores = generate_anomalies(seed)
    expected = np.mean([compute_reference_area(labels, scores, buffer, 30) for buffer in range(13)])
    assert metrics.vus_pr(labels, scores, max_buffer=12, thresholds=30) == pytest.approx(expected)


def test_vus_pr_credits_a_flag_that_is_slightly_late_and_auc_pr_does_not():
    labels = np.zeros(400, bool)
    labels[100:105] = True
    late, far = np.roll(labels, 5), np.roll(labels, 200)
    assert metrics.auc_pr(labels, late) == metrics.auc_pr(labels, far)
    assert metrics.vus_pr(labels, labels) == 1 > metrics.vus_pr(labels, late) > 2 * metrics.vus_pr(labels, far)
