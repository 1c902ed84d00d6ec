"""The protocols, with stub models whose scores can be computed independently."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import hf_ts
from hf_ts.benchmarks import forecasting
from hf_ts.benchmarks.anomalies import evaluate_anomaly, fit_pca_detector
from hf_ts.benchmarks.classification import find_nearest_cases
from hf_ts.benchmarks.loading import load_benchmark, to_series
from hf_ts.benchmarks.run import Run, evaluate_with_closed_form_baseline
from hf_ts.data.series import SeriesSet
from hf_ts.data.statistics import naive_errors
from hf_ts.errors import InputError


class LastValue:
    """Repeats the last value, with a ridge forecast of 0, and stores its training data."""

    def __init__(self, horizon):
        self.horizon = horizon

    def fit_series(self, series, season_lengths, train_lengths=None):
        self.series, self.train_lengths = series, train_lengths

    def predict_windows(self, series, index, origins, quantile_levels):
        point = np.repeat(series.values[series.offsets[index] + origins - 1, None], self.horizon, axis=1)
        return SimpleNamespace(point=point, quantiles=point[..., None] * [1, 1e9], ridge=0 * point, stages=None)


@pytest.fixture
def evaluate_stub(data_dir, monkeypatch):
    monkeypatch.setitem(vars(hf_ts), "Forecaster", LastValue)
    monkeypatch.setattr(forecasting, "CHUNK_VALUES", 1500)

    def run_protocol(protocol, name, horizon, **options):
        run = Run(name, "last", horizon, **options)
        return protocol(run, load_benchmark(run.training_benchmark, data_dir), load_benchmark(name, data_dir), {})

    return run_protocol


@pytest.mark.parametrize("stride", [1, 7])
def test_long_horizon_scores_equal_a_loop_over_every_window(stride, evaluate_stub, data_dir):
    values = pd.read_csv(data_dir / "traffic/traffic.csv", index_col=0).to_numpy()
    values = (values - values[:280].mean(0)) / values[:280].std(0)
    origins = range(320, 400 - 12 + 1, stride)
    outcome = evaluate_stub(forecasting.evaluate_long_horizon, "traffic", 12, stride=stride)
    assert outcome.windows == len(origins)
    for model, forecast in {
        "last": lambda origin: values[origin - 1],
        "linear-anchor": lambda origin: 0,
        "seasonal-naive": lambda origin: values[origin - 24 : origin - 12],
    }.items():
        errors = np.array([values[origin : origin + 12] - forecast(origin) for origin in origins])
        assert outcome.scores[model] == pytest.approx({"mse": np.mean(errors**2), "mae": np.mean(abs(errors))})
    np.testing.assert_allclose(outcome.task.series.values, values[:320])
    assert outcome.task.train_lengths.tolist() == [280]


def test_a_transfer_pair_trains_on_the_source_and_is_scored_on_the_target(evaluate_stub):
    names = ("ETTh1", "ETTh2", "ETTh1-to-ETTh2")
    source, target, pair = (evaluate_stub(forecasting.evaluate_long_horizon, name, 4, stride=100) for name in names)
    np.testing.assert_array_equal(pair.task.series.values, source.task.series.values)
    assert pair.scores == target.scores != source.scores


def test_a_competition_model_sees_no_hold_out_and_is_scored_on_all_of_it(evaluate_stub, data_dir):
    history, future = (pd.read_csv(data_dir / f"m4/Hourly-{part}.csv", index_col=0) for part in ("train", "test"))
    rows = [(row[~np.isnan(row)], actual) for row, actual in zip(history.to_numpy(), future.to_numpy(), strict=True)]
    outcome = evaluate_stub(forecasting.evaluate_competition, "m4-hourly", 48)
    assert outcome.task.series.lengths.tolist() == [120, 100, 120]
    assert outcome.scores["naive2"]["owa"] == 1
    mase = np.mean([abs(actual - past[-1]).mean() / abs(past[24:] - past[:-24]).mean() for past, actual in rows])
    assert outcome.scores["last"]["mase"] == pytest.approx(mase)
    assert outcome.scores["last"]["coverage"] == pytest.approx(np.mean([actual >= past[-1] for past, actual in rows]))


@pytest.mark.parametrize(
    ("frequency", "season", "smape", "mase"), [("yearly", 1, 17.88, 3.172), ("monthly", 12, 17.23, 1.146)]
)
def test_seasonal_naive_has_its_known_scores_on_the_real_m3(frequency, season, smape, mase):
    data = load_benchmark(f"m3-{frequency}")
    history = to_series(data["train"])
    actual = to_series(data["test"]).values.reshape(len(history), -1, 1)
    forecasts = forecasting.compute_naive_forecasts(history, actual.shape[1], season)
    scores = forecasting.compute_competition_scores(actual, forecasts, naive_errors(history, season))["seasonal-naive"]
    assert (round(scores["smape"], 2), round(scores["mase"], 3)) == (smape, mase)


def test_the_fund_protocol_keeps_units_and_sums_the_wmape_of_both_targets(evaluate_stub):
    outcome = evaluate_stub(forecasting.evaluate_rolling, "fund", 10)
    assert outcome.windows == (30 - 9) + (24 - 9)
    assert outcome.task.series.lengths.tolist() == [120, 96] and outcome.task.series.values.max() > 1e4
    assert outcome.scores["linear-anchor"]["wmape"] == 200 and outcome.scores["linear-anchor"]["pmae"] == 100


def test_a_horizon_past_the_test_split_is_rejected_before_training(evaluate_stub):
    with pytest.raises(InputError, match="only 80 steps"):
        evaluate_stub(forecasting.evaluate_long_horizon, "traffic", 81)


def test_pca_score_is_the_energy_in_the_eigenvectors_with_the_last_tenth_of_the_variance():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 6)) * [5, 4, 2, 1, 0.5, 0] @ rng.normal(size=(6, 6))
    train, test = values[:150] - values[:150].mean(0), values[150:]
    variances, eigenvectors = np.linalg.eigh(train.T @ train)
    expected = np.square(test @ eigenvectors[:, variances.cumsum() < 0.1 * variances.sum()]).sum(1) / 6
    scores = fit_pca_detector(SeriesSet.from_arrays([train]))(SeriesSet.from_arrays([test]))
    np.testing.assert_allclose(scores, expected)


@pytest.mark.parametrize(
    ("components", "expected"),
    [
        (["rocket", "winots"], {"winots": {"steps": 9}, "rocket": {"steps": 0}}),
        (["rocket"], {"winots": {"steps": 9}, "rocket": {"steps": 9}}),
        (["winots"], {"winots": {"steps": 9}}),
    ],
)
def test_closed_form_baseline_is_named_after_its_components_and_fitted_only_if_it_differs(components, expected):
    def fit_task(max_steps, **options):
        return SimpleNamespace(steps=max_steps, report={"components": components if max_steps else ["rocket"]})

    run, options = Run("Heartbeat", "winots"), {"max_steps": 9}
    assert evaluate_with_closed_form_baseline(run, options, fit_task, lambda task: {"steps": task.steps})[1] == expected


def test_only_the_paper_preset_takes_a_threshold_from_test_scores(data_dir, monkeypatch):
    detector = SimpleNamespace(
        fit_series=lambda series: detector,
        score_series=lambda series: np.abs(series.values).max(1),
        threshold=1e9,
        model=SimpleNamespace(config=SimpleNamespace(false_alarm_rate=0.001)),
        report={"components": ["winots"]},
    )
    monkeypatch.setitem(vars(hf_ts), "AnomalyDetector", lambda: detector)
    data = load_benchmark("MSL", data_dir)
    default, paper = (
        evaluate_anomaly(Run("MSL", "winots", preset=p), data, data, {}).scores for p in ("default", "paper")
    )
    assert list(default) == ["winots", "pca", "random"]
    assert default["winots"]["auc_pr"] == paper["winots"]["auc_pr"] > 0.5
    assert default["winots"]["pa_f1"] == 0 < 0.5 < paper["winots"]["pa_f1"]


def test_the_nearest_case_is_found_across_lengths():
    rise, fall = np.linspace(0, 1, 9), np.linspace(1, 0, 20)
    test = SeriesSet.from_arrays([fall[::4], np.repeat(rise, 4)])
    assert find_nearest_cases(SeriesSet.from_arrays([rise, fall]), test).tolist() == [1, 0]
