"""Scoring with a history, incidents, and the command."""

import json

import numpy as np
import pandas as pd
import pytest
from anomaly_signals import PERIOD, build_frame, generate_anomaly, generate_wave

from hf_ts import AnomalyDetector, InputError, find_incidents


@pytest.fixture(scope="module")
def table():
    """60 normal days of hours, and 20 more with a spike on day 64 and a day of the wrong shape on day 70."""
    values = generate_wave(80 * PERIOD)
    values[64 * PERIOD + 20] += 2
    values[70 * PERIOD : 71 * PERIOD] = np.linspace(-1, 1, PERIOD)
    return build_frame(load=values)


@pytest.fixture(scope="module")
def detector(table):
    return AnomalyDetector().fit(table[: 60 * PERIOD])


def test_scoring_each_day_with_its_history_flags_the_anomalous_days_and_no_later_ones(detector, table):
    flagged_days = []
    for day in range(60, 80):
        rows = table[day * PERIOD : (day + 1) * PERIOD]
        result = detector.predict_df(rows, history=table[: day * PERIOD])
        assert result["time"].tolist() == rows["time"].tolist()
        flagged_days += [day] * bool(result["is_anomaly"].any())
    assert flagged_days in ([64, 70], [64, 70, 71])  # The shortest window of day 71 begins in day 70.


@pytest.mark.parametrize("history_end", [1700, 1690, 1920], ids=["adjacent", "with a gap", "overlapping"])
def test_history_is_joined_by_time(detector, table, history_end):
    whole = detector.predict_df(table.drop(index=range(min(history_end, 1700), 1700)))
    result = detector.predict_df(table[1700:], history=table[:history_end])
    np.testing.assert_allclose(result["score"], whole["score"][-220:], rtol=0.05, atol=0.5)


def test_history_is_joined_by_id(table):
    hosts = pd.concat([table.assign(host="a"), build_frame(load=generate_wave(len(table), seed=9)).assign(host="b")])
    is_earlier = hosts["time"] < table["time"][1670]
    detector = AnomalyDetector().fit(hosts[hosts["time"] < table["time"][1400]])
    result = detector.predict_df(hosts[~is_earlier], history=hosts[is_earlier][::-1])
    expected = detector.predict_df(hosts)[~is_earlier.to_numpy()]
    np.testing.assert_allclose(result["score"], expected["score"], rtol=0.05, atol=1)  # The window grid is offset.


def test_too_little_context_names_history(detector, table):
    with pytest.raises(InputError, match=r"at least 16 rows.*`history`"):
        detector.predict_df(table[-5:])
    with pytest.warns(UserWarning, match=r"may still be anomalous.*`history`"):
        detector.predict_df(table[-PERIOD:])
    with pytest.warns(UserWarning, match="`history` has no row that precedes"):
        detector.predict_df(table[:1000], history=table[1000:])


def test_incidents_are_the_runs_of_flagged_rows_within_each_series():
    scores = np.array([0, 8, 9, 0, 7, 8, 9, 0.0])
    result = pd.DataFrame({"host": list("aaaaabbb"), "step": [1, 2, 3, 4, 5, 1, 2, 3], "score": scores})
    result = result.assign(is_anomaly=scores > 6, top_column=list("xxyxxxzx"))
    assert find_incidents(result).to_numpy().tolist() == [
        ["a", 2, 3, 2, 9, "y"],
        ["a", 5, 5, 1, 7, "x"],
        ["b", 1, 2, 2, 9, "z"],
    ]
    empty = find_incidents(result.assign(is_anomaly=False))
    assert (len(empty), list(empty.columns)) == (0, ["host", "start", "end", "rows", "peak_score", "top_column"])


def test_command_scores_one_day_with_a_history_and_writes_incidents(command, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table[: 64 * PERIOD].to_csv("earlier.csv", index=False)
    table[64 * PERIOD : 65 * PERIOD].to_csv("today.csv", index=False)
    status, output, _ = command(
        "detect", "today.csv", "--history", "earlier.csv", "--save", "model", "--incidents", "incidents.csv"
    )
    assert (status, len(output.splitlines())) == (0, 1 + PERIOD)
    assert pd.read_csv("incidents.csv", parse_dates=["start"])["start"].tolist() == [table["time"][64 * PERIOD + 20]]
    assert "--history" in command("detect", "today.csv", "--model", "model")[2]

    (tmp_path / "model/local_state.safetensors").unlink()
    status, missing_output, errors = command("detect", "today.csv", "--model", "model")
    assert (status, missing_output) == (2, "") and "--history" in errors
    assert command("detect", "today.csv", "--model", "model", "--history", "earlier.csv")[1] == output


def test_command_saves_a_detector_that_repeats_its_scores_and_holds_no_ids(command, tmp_path):
    hosts = {"secret-a": 10 + generate_anomaly("spike")[0], "secret-b": 9000 + 500 * generate_wave(800, seed=5)}
    data, model = tmp_path / "hosts.csv", tmp_path / "model"
    pd.concat(build_frame(cpu=values, disk=1.0).assign(host=name) for name, values in hosts.items()).to_csv(
        data, index=False
    )
    status, output, _ = command("detect", data, "--max-steps", 5, "--save", model, "--plot", tmp_path / "plot.png")
    header, *lines = output.splitlines()
    assert (status, header, len(lines)) == (0, "host,time,score,is_anomaly,top_column,expected", 2300)
    assert [index for index, line in enumerate(lines) if ",true,cpu," in line.lower()] == [701]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert command("detect", data, "--model", model, "--metrics", tmp_path / "metrics.csv")[1] == output
    assert pd.read_csv(tmp_path / "metrics.csv")["model"].tolist() == ["knn", "mean"]
    assert command("detect", data, "--model", model, "--false-alarm-rate", 0.2)[1].lower().count("true") > 200
    for path in model.iterdir():
        assert b"secret" not in path.read_bytes()
        assert str(tmp_path).encode() not in path.read_bytes()
    assert json.loads((model / "config.json").read_text())["false_alarm_rate"] == 0.001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--false-alarm-rate", 5], "--false-alarm-rate is 5.0"),
        (["--train", "other.csv"], "matched by name"),
        (["--train", "data.csv", "--history", "other.csv"], "matched by name"),
    ],
)
def test_command_refuses_invalid_input_with_one_message(command, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    build_frame(cpu=generate_wave(100), disk=generate_wave(100)).to_csv("data.csv", index=False)
    build_frame(cpu=generate_wave(100), memory=generate_wave(100)).to_csv("other.csv", index=False)
    status, output, errors = command("detect", "data.csv", *options)
    assert (status, output) == (2, "")
    assert message in errors
