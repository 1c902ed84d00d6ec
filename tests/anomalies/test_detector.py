"""What the default detector flags, and what it refuses."""

import numpy as np
import pandas as pd
import pytest
from anomaly_signals import (
    add_gaps,
    build_frame,
    count_runs,
    fit_detector,
    flag_rows,
    generate_anomaly,
    generate_wave,
    score_rows,
)
from scipy.signal import lfilter

from hf_ts import AnomalyDetector, Embedder, InputError, SeriesSet

pytestmark = pytest.mark.filterwarnings("ignore:.*rows that the detector compares")


@pytest.fixture(scope="module")
def detector():
    return fit_detector(generate_wave(2000))


@pytest.mark.parametrize("kind", ["spike", "shift", "shape"])
@pytest.mark.parametrize("has_normal_data", [True, False])
def test_anomaly_in_a_periodic_signal_gets_the_top_score_and_is_flagged(detector, kind, has_normal_data):
    values, rows = generate_anomaly(kind)
    detector = detector if has_normal_data else fit_detector(values, mostly_normal=True)
    flags = flag_rows(detector, values)
    assert rows.start <= score_rows(detector, values).argmax() < rows.stop
    assert flags[rows].mean() > 0.6
    assert not flags[: rows.start - 32].any() and not flags[rows.stop + 32 :].any()


@pytest.mark.parametrize("rows", [[0], [701], [1499], [200, 450, 700, 950]])
@pytest.mark.parametrize("height", [0.5, 100])
def test_a_spike_is_flagged_without_its_neighbors(detector, rows, height):
    values = generate_wave(1500, seed=1)
    values[rows] += height
    assert np.flatnonzero(flag_rows(detector, values)).tolist() == rows


SIGNALS = {
    "periodic": generate_wave,
    "noise": lambda row_count, seed: np.random.default_rng(seed).normal(size=row_count),
    "autoregressive": lambda row_count, seed: lfilter(
        [1], [1, -0.95], np.random.default_rng(seed).normal(size=row_count)
    ),
    "random walk": lambda row_count, seed: np.random.default_rng(seed).normal(size=row_count).cumsum(),
}


@pytest.mark.parametrize("channel_count", [1, 8])
@pytest.mark.parametrize("kind", SIGNALS)
def test_a_sensor_frozen_at_a_normal_value_is_flagged(kind, channel_count):
    values = np.column_stack([SIGNALS[kind](6000, seed) for seed in range(channel_count)])
    values[4500:5000, 0] = values[4500, 0]
    flags = flag_rows(fit_detector(values[:3000]), values[3000:])
    assert flags[1500:2000].mean() > 0.9
    assert np.delete(flags, slice(1470, 2030)).mean() <= 0.003


@pytest.mark.parametrize("slope", [1e-5, 1e-4, 3e-4, 1e-3, 1e-2, 1])
@pytest.mark.parametrize("kind", ["periodic", "noise"])
def test_a_steady_drift_that_training_had_is_normal_and_a_spike_on_it_is_not(kind, slope):
    values = SIGNALS[kind](9000, 0) + slope * np.arange(9000)
    values[6000] += 20
    flags = flag_rows(fit_detector(values[:3000]), values[3000:])
    assert flags[3000]
    assert flags.mean() < 0.01


@pytest.mark.parametrize(
    ("kind", "height"), [("periodic", 0.5), ("periodic", 1.5), ("noise", 3), ("noise", 30), ("autoregressive", 20)]
)
def test_a_lasting_level_shift_is_one_run_of_flags(kind, height):
    flags = flag_rows(fit_detector(SIGNALS[kind](3000, 0)), SIGNALS[kind](3000, 2) + height * (np.arange(3000) >= 1000))
    assert count_runs(flags) == 1
    assert flags[1000:].mean() > 0.99


@pytest.mark.parametrize("start", [1700, 1745, 1800])
def test_a_shift_in_the_training_data_does_not_set_the_threshold(start):
    time = np.arange(2000)
    values = np.sin(2 * np.pi * time / 37.3) + 0.02 * np.random.default_rng(0).normal(size=2000) + (time >= start)
    assert flag_rows(fit_detector(values, mostly_normal=True), values)[start:].mean() > 0.9


NORMAL_SIGNALS = SIGNALS | {
    "noise-free": lambda row_count, seed: generate_wave(row_count, seed, noise=0),
    "counts": lambda row_count, seed: np.random.default_rng(seed).poisson(0.3, row_count).astype(float),
    "trend": lambda row_count, seed: generate_wave(row_count, seed) + 0.01 * np.arange(row_count),
    "gaps": lambda row_count, seed: add_gaps(generate_wave(row_count, seed), seed),
}


@pytest.mark.parametrize("kind", NORMAL_SIGNALS)
def test_normal_rows_are_flagged_at_most_three_times_as_often_as_requested(kind):
    values = NORMAL_SIGNALS[kind](20_000, 1)
    values[10_000] = np.nanmax(values) + 50
    flags = flag_rows(fit_detector(NORMAL_SIGNALS[kind](3000, 0)), values)
    assert flags[10_000]
    assert flags.mean() <= 0.003


def test_gaps_that_training_did_not_have_are_normal(detector):
    values = add_gaps(generate_wave(3000, seed=3), 0)
    values[1000:1010] = values[1500:1700] = np.nan
    values[2500] = 5
    assert np.flatnonzero(flag_rows(detector, values)).tolist() == [2500]


def test_a_higher_false_alarm_rate_flags_about_that_fraction():
    detector = fit_detector(generate_wave(4000), false_alarm_rate=0.05)
    assert 0.025 < flag_rows(detector, generate_wave(10_000, seed=1)).mean() < 0.1


def test_regular_pulses_are_not_excluded_as_outliers():
    values = 5 * (np.arange(3000) % 60 < 3) + 0.1 * np.random.default_rng(0).normal(size=3000)
    values[1530] = 5
    flags = flag_rows(fit_detector(values, mostly_normal=True), values)
    assert flags[1530]
    assert flags.mean() <= 0.003


def test_training_rows_score_like_later_rows():
    training, later = generate_wave(3000), generate_wave(3000, seed=1)
    detector = fit_detector(training)
    assert 0.6 < score_rows(detector, training).mean() / score_rows(detector, later).mean() < 2


def test_scores_do_not_depend_on_units_or_on_other_series(detector):
    values = generate_anomaly("shape")[0]
    scores, rescaled = score_rows(detector, values), fit_detector(1e9 + 1e-2 * generate_wave(2000))
    np.testing.assert_allclose(score_rows(rescaled, 1e9 + 1e-2 * values), scores, atol=0.05)
    batched = score_rows(detector, generate_wave(3), values, 9 * generate_wave(200))
    np.testing.assert_allclose(batched[3:-200], scores, atol=1e-3)


def test_series_of_different_sizes_share_a_detector_that_also_suits_a_new_one():
    detector = fit_detector(10 + generate_wave(1500), 5e6 + 1e6 * generate_wave(900, seed=2))
    small, large = 0.01 + 0.001 * generate_anomaly("spike")[0], 5e6 + 1e6 * generate_wave(1000, seed=3)
    assert np.flatnonzero(flag_rows(detector, small, large, 10 + generate_wave(10, seed=4))).tolist() == [701]


def generate_hosts(row_count, seed, names=(7, 8, 9), shift=0):
    """Return hosts of very different sizes. `shift` is added to host 8, in its own units."""
    sizes = {7: 1.0, 8: 500.0, 9: 0.01, 10: 40.0}
    loads = {name: 10 + generate_wave(row_count, seed + name) + (name == 8) * shift for name in names}
    return pd.concat(build_frame(load=sizes[name] * load).assign(host=name) for name, load in loads.items())


def compute_flagged_fractions(detector, table):
    result = detector.predict_df(table, id_column="host")
    return result.groupby(result["host"].astype(int))["is_anomaly"].mean()


@pytest.mark.parametrize("row_count", [1000, 20])
def test_a_known_host_is_normalized_by_its_training_rows_after_loading(tmp_path, row_count):
    AnomalyDetector().fit(generate_hosts(1000, 0), id_column="host").save_pretrained(tmp_path)
    table = generate_hosts(row_count, 20, names=(10, 9, 8, 7), shift=10).astype({"host": str})
    fractions = compute_flagged_fractions(AnomalyDetector.from_pretrained(tmp_path), table)
    assert fractions[8] > 0.95
    assert fractions[[7, 9, 10]].max() <= 0.003


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("sizes", [(1, 10, 100, 1000), (1, 1, 1, 1)])
def test_a_noisy_host_does_not_hide_a_spike_on_a_quiet_one(sizes, is_known):
    def generate_table(seed, prefix, spike):
        loads = [5 + generate_wave(1000, seed + host, noise=0.02 if host else 0.3) for host in range(4)]
        loads[2][496] += spike
        tables = [build_frame(load=sizes[host] * loads[host]).assign(host=f"{prefix}{host}") for host in range(4)]
        return pd.concat(tables, ignore_index=True)

    detector = AnomalyDetector().fit(generate_table(0, "old", spike=0))
    result = detector.predict_df(generate_table(50, "old" if is_known else "new", spike=0.4))
    assert result["score"].idxmax() == 2496
    assert result["is_anomaly"][2496]
    assert result["is_anomaly"].mean() <= 0.003


def test_without_known_series_every_host_is_normalized_by_the_scored_rows():
    detector = AnomalyDetector(num_known_series=0).fit(generate_hosts(1000, 0), id_column="host")
    assert len(detector.model.known_series.id_hashes) == 0
    assert compute_flagged_fractions(detector, generate_hosts(1000, 20, shift=10)).max() <= 0.003


def test_a_change_in_a_constant_column_is_flagged_and_named():
    detector = AnomalyDetector().fit(build_frame(load=generate_wave(1500), errors=0.0))
    rows = np.arange(600)
    result = detector.predict_df(
        build_frame(errors=1e-3 * (rows == 100), load=generate_wave(600, seed=1) + 2 * (rows == 400))
    )
    assert result.loc[result["is_anomaly"], "top_column"].to_dict() == {100: "errors", 400: "load"}


def test_a_broken_relation_between_columns_is_flagged_although_each_is_normal():
    def generate_pair(row_count, seed):
        rng = np.random.default_rng(seed)
        return rng.normal(size=(row_count, 1)) + 0.05 * rng.normal(size=(row_count, 2))

    values = generate_pair(1000, 1)
    values[500:550, 1] *= -1
    assert flag_rows(fit_detector(generate_pair(3000, 0)), values)[500:550].mean() > 0.8


def test_a_rare_event_is_normal_unless_it_lasts():
    def generate_machine(row_count, seed):
        return np.column_stack([generate_wave(row_count, seed), np.random.default_rng(seed).random(row_count) < 0.01])

    values = generate_machine(2000, 1)
    values[1000:1100, 1] = 1
    flags = flag_rows(fit_detector(generate_machine(3000, 0)), values)
    assert flags[1020:1080].all()
    assert flags[:900].mean() <= 0.003


@pytest.mark.parametrize("kind", ["spike", "shift"])
def test_expected_is_close_to_the_value_without_the_anomaly(kind):
    values, rows = generate_anomaly(kind)
    training = build_frame(other=generate_wave(2000, seed=5), load=100 + 10 * generate_wave(2000))
    result = (
        AnomalyDetector().fit(training).predict_df(build_frame(other=generate_wave(1500, 6), load=100 + 10 * values))
    )
    assert (result["top_column"][rows] == "load").all()
    errors = result["expected"][rows] - (100 + 10 * generate_wave(1500, seed=1)[rows])
    assert errors.abs().median() < 2  # The anomaly adds 15.


def test_result_has_the_rows_of_the_input_and_not_those_that_fill_its_gaps():
    table = build_frame(load=add_gaps(generate_wave(500), 0)).drop(index=range(200, 210))
    result = AnomalyDetector().fit(table).predict_df(table)
    assert list(result.columns) == ["time", "score", "is_anomaly", "expected"]
    assert result["time"].tolist() == table["time"].tolist()
    assert np.isfinite(result[["score", "expected"]]).all(axis=None)


@pytest.mark.parametrize(
    ("freq", "same_freq", "other_freq"), [("h", "h", "2h"), ("W-MON", "W-SUN", "D"), ("MS", "ME", "QS")]
)
def test_data_of_another_frequency_is_refused_but_not_data_on_other_days(freq, same_freq, other_freq):
    training, same, other = (
        build_frame(load=generate_wave(200)).assign(time=pd.date_range("1990-01-01", periods=200, freq=each))
        for each in (freq, same_freq, other_freq)
    )
    detector = AnomalyDetector().fit(training)
    assert detector.predict_df(same)["score"].equals(detector.predict_df(training)["score"])
    with pytest.raises(InputError, match=f"normal at {freq}"):
        detector.predict_df(other)


def test_init_adds_the_distance_of_an_encoder_that_the_checkpoint_keeps(detector, tmp_path):
    embedder = Embedder(max_steps=2, context_length=50).fit_series(SeriesSet.from_arrays([generate_wave(300)]))
    embedder.save_pretrained(tmp_path / "encoder")
    with_encoder, (values, rows) = (
        fit_detector(generate_wave(2000), init=tmp_path / "encoder"),
        generate_anomaly("shape"),
    )
    weights, scores = with_encoder.model.encoder.state_dict(), score_rows(with_encoder, values)
    assert all(weights[name].equal(value) for name, value in embedder.model.encoder.state_dict().items())
    assert (detector.report["components"], with_encoder.report["components"]) == (
        ["knn", "gaussian"],
        ["knn", "gaussian", "winots"],
    )
    assert rows.start <= scores.argmax() < rows.stop
    assert not np.allclose(scores, score_rows(detector, values), atol=0.01)
    with_encoder.save_pretrained(tmp_path / "detector")
    np.testing.assert_array_equal(score_rows(AnomalyDetector.from_pretrained(tmp_path / "detector"), values), scores)


def test_paper_preset_trains_the_reconstruction():
    settings = {"preset": "paper", "backbone.width": 8, "backbone.depth": 1, "pretraining.max_steps": 0}
    short, long = (fit_detector(generate_wave(1000), max_steps=steps, **settings) for steps in (1, 30))
    assert (long.model.config.context_length, long.model.encoder.num_tokens) == (100, 10)
    assert score_rows(long, generate_wave(500)).mean() < score_rows(short, generate_wave(500)).mean()


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (generate_wave(20), {}, "at least 50"),
        (np.column_stack([generate_wave(99), np.full(99, np.nan)]), {}, "no value to train on"),
        (np.append(generate_wave(99), np.inf), {}, "infinite"),
        (generate_wave(200), {"preset": "paper", "max_steps": 0}, "untrained"),
        (generate_wave(200), {"num_channels": 3}, "follows from the data"),
        (generate_wave(200), {"window_lengths": [40]}, "multiple of 32"),
        (generate_wave(200), {"window_lengths": [128]}, "at least 3 times"),
        (generate_wave(200), {"cycle_length": 150}, "half of the longest series"),
        (generate_wave(200), {"smoothing_length": 8}, "no setting"),
        (np.ones((60, 3)), {"context_length": 8192}, "too long"),
    ],
)
def test_invalid_data_and_settings_are_refused(values, settings, message):
    with pytest.raises(InputError, match=message):
        fit_detector(values, **settings)
