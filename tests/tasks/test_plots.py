"""Plots draw the right numbers for the right series, and users' text stays text."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from hf_ts import InputError
from hf_ts.data.reading import read_table
from hf_ts.tasks.plotting import MAX_PANELS, plot_anomalies, plot_forecast


@pytest.fixture
def figures(monkeypatch):
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *args, **kw: saved.append(self) or save(self, *args, **kw))
    return saved


def make_constant_table(ids):
    """Series `i` is constant at `i + 1`."""
    frame = pd.MultiIndex.from_product([ids, pd.date_range("2024", periods=40)], names=["id", "ds"]).to_frame(
        index=False
    )
    return read_table(frame.assign(y=np.repeat(np.arange(1.0, len(ids) + 1), 40)))


def make_forecasts(table, origin):
    series = np.repeat(np.arange(len(table.ids)), 5)
    frame = table.get_keys(series, origin + np.tile(np.arange(5), len(table.ids)))
    return frame.assign(target_name="y", predictions=series + 1.5, **{"0.1": series + 1.0, "0.9": series + 2.0})


def test_many_series_are_drawn_from_the_largest_to_the_smallest(tmp_path, figures):
    table = make_constant_table(list(range(101)))
    plot_forecast(table, make_forecasts(table, 40), tmp_path / "plot.png")
    drawn = [(axes.get_title("left"), *(line.get_ydata()[0] for line in axes.lines[:2])) for axes in figures[0].axes]
    assert drawn == [(f"id {i}: y", i + 1, i + 1.5) for i in range(100, -1, -100 // (MAX_PANELS - 1))]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_backtest_draws_each_window_under_a_title_that_is_not_parsed(tmp_path, figures):
    table = make_constant_table(["$x^{$"])
    windows = [
        make_forecasts(table, origin).assign(cutoff=table.get_times([0], np.array([origin - 1]))[0])
        for origin in (30, 35)
    ]
    plot_forecast(table, pd.concat(windows), tmp_path / "plot.svg")
    (axes,) = figures[0].axes
    assert axes.get_title("left") == "id $x^{$: y"
    assert [line.get_label() for line in axes.lines] == ["actual", "forecast", "cutoff", "forecast", "cutoff"]


def test_anomalies_are_drawn_for_the_highest_scoring_series(tmp_path, figures):
    table = make_constant_table(["normal", "anomalous"])
    scores = np.zeros(80)
    scores[[50, 51, 70]] = 9
    results = table.get_keys(table.series.row_series_indices, table.series.row_positions).assign(
        score=scores, is_anomaly=scores > 1
    )
    plot_anomalies(table, results, 1.0, tmp_path / "plot.png")
    values, score = figures[0].axes
    assert values.get_title("left") == "id anomalous: y"
    np.testing.assert_array_equal(score.lines[0].get_ydata(), scores[40:])
    assert len(score.collections[0].get_paths()) == 2


def test_selected_series_and_the_total_are_drawn_in_the_given_order(tmp_path, figures):
    table = make_constant_table(list("abcd"))
    plot_forecast(table, make_forecasts(table, 40), tmp_path / "plot.png", ["c", "total", "a"])
    drawn = [(axes.get_title("left"), *(line.get_ydata()[0] for line in axes.lines[:2])) for axes in figures[0].axes]
    assert drawn == [("id c: y", 3, 3.5), ("total: y", 10, 12), ("id a: y", 1, 1.5)]
    with pytest.raises(InputError, match="'e', but the series are 'a', 'b'"):
        plot_forecast(table, make_forecasts(table, 40), tmp_path / "plot.png", "e")


def test_running_totals_are_drawn_beside_the_actual_totals(tmp_path, figures):
    table = make_constant_table(["a"])
    forecasts = make_forecasts(table, 35).assign(cutoff=pd.Timestamp("2024-02-04"))
    plot_forecast(table, forecasts, tmp_path / "plot.png", cumulative=True)
    assert figures[0].axes[0].lines[0].get_ydata().tolist() == [1, 2, 3, 4, 5]
