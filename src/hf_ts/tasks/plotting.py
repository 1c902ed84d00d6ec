"""Plots of forecasts, backtests and anomaly scores."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hf_ts.data.hierarchy import LEVEL_COLUMN, TOTAL_LEVEL, expand_hierarchy
from hf_ts.data.io.output import atomic_file, check_outputs, check_table_path
from hf_ts.data.table import SeriesTable
from hf_ts.errors import InputError, format_option
from hf_ts.formatting import format_list, quote_value

MAX_PANELS = 6
_MAX_SELECTED_PANELS = 24
_SUM_INDEX = -1
_PLOT_SUFFIXES = (".png", ".pdf", ".svg")
_MAX_ANOMALY_CHANNELS = 3
_MAX_LINE_POINTS = 4_000
_BLACK, _BLUE, _RED, _GRAY = "#30343b", "#1f6fb4", "#d1402f", "#8a9099"
_STYLE: dict[Any, Any] = {
    # Ids and column names are the user's text, never TeX.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GRAY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.xmargin": 0.01,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.limits": (-5, 9),
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
}


def check_plot_path(path: str | PathLike) -> None:
    """Raise `InputError` unless `path` has the suffix of a supported image format."""
    if Path(path).suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"{format_option('plot')} is {path}, but it must end in one of: {', '.join(_PLOT_SUFFIXES)}.")


def check_result_options(
    inputs: list[Any], explain: str | PathLike | None, plot: str | PathLike | None, plot_series: Any
) -> None:
    """Raise `InputError` if the options of a forecast's additional files cannot apply, or would overwrite `inputs`."""
    check_table_path(explain)
    check_outputs([explain, plot], inputs)
    if plot is not None:
        check_plot_path(plot)
    elif plot_series is not None:
        raise InputError(f"{format_option('plot_series')} selects the series of a plot. Add {format_option('plot')}.")


def check_plot_series(table: SeriesTable, plot_series: Any) -> None:
    """Raise `InputError` unless `plot_forecast` can draw `plot_series`, so that a run fails before it trains."""
    if plot_series is not None:
        _find_panels(expand_hierarchy(table)[0], plot_series)


def plot_forecast(
    table: SeriesTable, forecasts: pd.DataFrame, path: str | PathLike, plot_series: Any = None, cumulative: bool = False
) -> None:
    """Draw history, forecast and intervals, or a backtest if `forecasts` has a `cutoff` column.

    Args:
        plot_series: One or a list of: an id, with `/` between the values of several id columns; a target's name; or
            `total`. The default is up to `MAX_PANELS` series, evenly spaced in rank of mean absolute value.
        cumulative: The forecasts are running totals, so the history is not drawn.
    """
    table = expand_hierarchy(table)[0]
    row_series = _get_series_indices(table, forecasts)
    title = "Backtest" if "cutoff" in forecasts else "Forecast"
    title += " of running totals" if cumulative else ""
    if not (panels := [] if plot_series is None else _find_panels(table, plot_series)):
        panels, total = _select_panels(table, np.flatnonzero(np.bincount(row_series)))
        if len(panels) < total:
            title += f": {len(panels)} of {total:,} series, from the largest to the smallest"
    levels = sorted((name for name in forecasts.columns if re.fullmatch(r"0\.\d+", name)), key=float)
    num_columns = 1 if len(panels) <= 3 else 2
    num_rows = -(-len(panels) // num_columns)
    with _create_figure(Path(path), title, height=1.2 + (2.5 if num_rows > 1 else 3.2) * num_rows) as figure:
        for panel_number, (series, channel) in enumerate(panels, 1):
            axes = figure.add_subplot(num_rows, num_columns, panel_number)
            if series == _SUM_INDEX:
                times, values, rows = _sum_panels(table, forecasts, channel)
                _draw_forecast(axes, table, times, values, rows, [], cumulative)
                axes.set_title(
                    _shorten_title(
                        f"{TOTAL_LEVEL}: {table.target_names[channel]}" if len(table.ids) > 1 else TOTAL_LEVEL
                    )
                )
                continue
            rows = forecasts[row_series == series]
            times, values = _get_history(table, series)
            rows = rows[rows["target_name"] == table.target_names[channel]]
            if len(rows):  # A series that ends before the first cutoff has no forecast.
                _draw_forecast(axes, table, times, values[:, channel], rows, levels, cumulative)
            else:
                axes.plot(times, values[:, channel], color=_BLACK, linewidth=1.1, label="actual")
            axes.set_title(_format_panel_title(table, series, channel))


def plot_anomalies(table: SeriesTable, results: pd.DataFrame, threshold: float, path: Path) -> None:
    """Draw the series with the highest score: its most anomalous channels, the score and the flagged spans."""
    row_series = _get_series_indices(table, results)
    series = int(row_series[np.nanargmax(results["score"].to_numpy())])
    rows = results[row_series == series].sort_values(table.time_column)
    times, is_flagged = _to_local_times(rows[table.time_column]), rows["is_anomaly"].to_numpy(bool)
    grid_times, values = _get_history(table, series)
    channels = _select_anomalous_channels(values, np.isin(grid_times, times[is_flagged]))

    title = f"Anomalies: {is_flagged.sum():,} of {len(rows):,} rows flagged"
    if len(table.ids) > 1:
        title += f" in the highest-scoring of {len(table.ids):,} series"
    if len(channels) < values.shape[1]:
        title += f" ({len(channels)} of {values.shape[1]:,} channels drawn)"
    edges = np.flatnonzero(np.diff(is_flagged, prepend=False, append=False)).reshape(-1, 2)
    with _create_figure(path, title, height=1.2 + 1.8 * (len(channels) + 1)) as figure:
        panels = figure.subplots(len(channels) + 1, sharex=True)
        for axes, channel in zip(panels, channels, strict=False):
            axes.plot(*_downsample_line(grid_times, values[:, channel]), color=_BLACK, linewidth=0.7)
            axes.set_title(_format_panel_title(table, series, channel))
        panels[-1].plot(*_downsample_line(times, rows["score"].to_numpy()), color=_BLUE, linewidth=0.7, label="score")
        panels[-1].axhline(threshold, color=_RED, linestyle="--", linewidth=1, label="threshold")
        panels[-1].set_title("Anomaly score")
        if threshold > 0 and rows["score"].max() > 30 * threshold:
            panels[-1].set_yscale("symlog", linthresh=threshold)
            panels[-1].yaxis.set_major_formatter("{x:g}")
        _format_time_axis(panels[-1], table)
        for axes in panels if len(edges) else ():
            first, last = axes.convert_xunits(times[edges[:, 0]]), axes.convert_xunits(times[edges[:, 1] - 1])
            # The outline keeps a span of one row visible.
            style = {"color": _RED, "alpha": 0.25, "linewidth": 1, "transform": axes.get_xaxis_transform()}
            axes.broken_barh(np.column_stack([first, last - first]), (0, 1), label="flagged", **style)


@contextmanager
def _create_figure(path: Path, title: str, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure: Any = Figure(figsize=(11, height), layout="constrained")
        figure.suptitle(title, x=0.01, ha="left", fontsize=12, fontweight="bold")
        yield figure
        entries: dict[str, Any] = {}
        for axes in figure.axes:
            handles, labels = axes.get_legend_handles_labels()
            entries.update(zip(labels, handles, strict=True))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=len(entries))
        with atomic_file(path) as temporary:
            figure.savefig(temporary, dpi=130)


def _draw_forecast(
    axes: Any,
    table: SeriesTable,
    times: np.ndarray,
    values: np.ndarray,
    rows: pd.DataFrame,
    levels: list[str],
    cumulative: bool,
) -> None:
    is_backtest = "cutoff" in rows
    windows = [window for _, window in rows.groupby("cutoff")] if is_backtest else [rows]
    history_length = max(4 * len(windows[0]), 3 * min(table.calendar.season_lengths, default=0), 30)
    origin = np.searchsorted(times, _to_local_times(rows[table.time_column]).min())
    # The plotted history ends at the last observed value, which may precede the origin.
    observed_rows = np.flatnonzero(~np.isnan(values[:origin]))
    plotted_rows = slice(max(0, observed_rows.max(initial=0) + 1 - history_length), None)
    times, values = times[plotted_rows], values[plotted_rows]
    is_isolated = np.isnan(np.diff(values, prepend=np.nan)) & np.isnan(np.diff(values, append=np.nan))
    label = "actual" if is_backtest else "history"
    if not cumulative:
        axes.plot(times, values, color=_BLACK, linewidth=1.1, marker=".", markevery=is_isolated.tolist(), label=label)

    for window in windows:
        forecast_times = _to_local_times(window[table.time_column])
        if cumulative and is_backtest:
            totals = pd.Series(values).groupby(times).sum(min_count=1).reindex(forecast_times).cumsum(skipna=False)
            axes.plot(forecast_times, totals.to_numpy(), color=_BLACK, linewidth=1.1, label=label)
        for low, high in zip(levels[: len(levels) // 2], levels[::-1], strict=False):
            name = f"{100 * (float(high) - float(low)):.4g}% interval"
            bounds = (forecast_times, window[low].to_numpy(), window[high].to_numpy())
            if len(window) > 1:
                axes.fill_between(*bounds, color=_BLUE, alpha=0.2, linewidth=0, label=name)
            else:
                axes.vlines(*bounds, color=_BLUE, alpha=0.3, linewidth=5, label=name)
        marker = "." if len(window) < 4 else ""
        axes.plot(
            forecast_times,
            window["predictions"].to_numpy(),
            color=_BLUE,
            linewidth=1.6,
            marker=marker,
            label="forecast",
        )
        if len(windows) <= 12:
            cutoff = _to_local_times(window["cutoff"])[0] if is_backtest else times[-1]
            axes.axvline(cutoff, color=_GRAY, linestyle=":", linewidth=1, label="cutoff" if is_backtest else None)
    _format_time_axis(axes, table)


def _get_series_indices(table: SeriesTable, frame: pd.DataFrame) -> np.ndarray:
    if table.ids.columns.empty:
        return np.zeros(len(frame), np.int64)
    names = list(table.ids.columns)
    keys = pd.concat([table.ids, frame[names]], ignore_index=True)
    # Groups are numbered in order of appearance, and an aggregate has empty ids.
    return keys.groupby(names, sort=False, dropna=False, observed=True).ngroup().to_numpy()[len(table.ids) :]


def _find_panels(table: SeriesTable, plot_series: Any) -> list[tuple[int, int]]:
    """Return the `(series, channel)` pairs that `plot_series` names. A sum has the series index `_SUM_INDEX`."""
    ids = (table.ids.drop(columns=LEVEL_COLUMN) if table.hierarchy else table.ids).astype(object)
    keys = [[str(value) for value in row if pd.notna(value)] for row in ids.to_numpy()]
    labels, channels = (
        ["/".join(key) or TOTAL_LEVEL * bool(table.hierarchy) for key in keys],
        range(len(table.target_names)),
    )
    panels = []
    for name in map(str, plot_series if pd.api.types.is_list_like(plot_series) else [plot_series]):
        indices = [index for index, label in enumerate(labels) if label == name]
        indices = indices or [index for index, key in enumerate(keys) if name in key[-1:]]
        if indices:
            panels += [(index, channel) for index in indices for channel in channels]
        elif name in table.target_names:
            panels += [(index, table.target_names.index(name)) for index in range(len(keys))]
        elif name == TOTAL_LEVEL:
            panels += [(_SUM_INDEX, channel) for channel in (channels if len(keys) > 1 else [0])]
        else:
            examples = format_list(labels if len(keys) > 1 else table.target_names, 4)
            raise InputError(f"{format_option('plot_series')} is {quote_value(name)}, but the series are {examples}.")
    if len(panels := list(dict.fromkeys(panels))) > _MAX_SELECTED_PANELS:
        raise InputError(
            f"{format_option('plot_series')} selects {len(panels):,} panels, but the limit is {_MAX_SELECTED_PANELS}."
        )
    return panels


def _sum_panels(
    table: SeriesTable, forecasts: pd.DataFrame, channel: int
) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """Return the times, history and point forecasts of a sum over the series, or over the targets of a single one."""
    series = table.series
    values = series.values
    if len(series) > 1:
        values, forecasts = values[:, [channel]], forecasts[forecasts["target_name"] == table.target_names[channel]]
    times = _to_local_times(table.get_times(series.row_series_indices, series.row_positions))
    history = pd.DataFrame(values).sum(axis=1, min_count=1).groupby(times).sum(min_count=1)
    keys = [name for name in ("cutoff", table.time_column) if name in forecasts]
    if "cutoff" not in forecasts:  # The forecast of a series that ended early lies within the history.
        forecasts = forecasts[_to_local_times(forecasts[table.time_column]) > times.max()]
    return history.index.to_numpy(), history.to_numpy(), forecasts.groupby(keys, as_index=False)["predictions"].sum()


def _select_panels(table: SeriesTable, candidates: np.ndarray) -> tuple[list[tuple[int, int]], int]:
    """Return the `(series, channel)` pairs to draw, and the number of candidates."""
    values, starts = table.series.values, table.series.offsets[:-1]
    counts = np.add.reduceat(~np.isnan(values), starts, dtype=np.int64)
    sizes = (np.add.reduceat(np.nan_to_num(np.abs(values)), starts) / np.maximum(counts, 1))[candidates].ravel()
    selected = np.arange(len(sizes))
    if len(sizes) > MAX_PANELS:
        selected = np.argsort(-sizes, kind="stable")[np.linspace(0, len(sizes) - 1, MAX_PANELS).round().astype(int)]
    series, channels = np.divmod(selected, values.shape[1])
    return list(zip(candidates[series].tolist(), channels.tolist(), strict=True)), len(sizes)


def _select_anomalous_channels(values: np.ndarray, is_flagged: np.ndarray) -> list[int]:
    """Return the channels whose flagged rows lie farthest from their mean, in standard deviations."""
    if not is_flagged.any():
        is_flagged = ~is_flagged
    frame = pd.DataFrame(values, copy=False)
    distances = ((frame[is_flagged] - frame.mean()).abs().mean() / frame.std()).fillna(0)
    return sorted(distances.nlargest(_MAX_ANOMALY_CHANNELS).index)


def _get_history(table: SeriesTable, series: int) -> tuple[np.ndarray, np.ndarray]:
    first, last = table.series.offsets[series : series + 2]
    times = table.get_times(np.full(last - first, series), np.arange(last - first))
    return _to_local_times(times), table.series.values[first:last]


def _to_local_times(times: pd.Series | pd.Index) -> np.ndarray:
    """Return `times` as naive local times."""
    index = pd.Index(times)
    return (index.tz_localize(None) if isinstance(index, pd.DatetimeIndex) else index).to_numpy()


def _downsample_line(times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a long line to the minimum and maximum of each segment, which preserves spikes."""
    if len(values) <= _MAX_LINE_POINTS:
        return times, values
    starts = np.linspace(0, len(values), _MAX_LINE_POINTS // 2, endpoint=False).astype(int)
    extremes = np.column_stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)])
    return times[starts].repeat(2), extremes.ravel()


def _format_panel_title(table: SeriesTable, series: int, channel: int) -> str:
    parts = [f"{name} {column.iloc[series]}" for name, column in table.ids.items() if pd.notna(column.iloc[series])]
    if table.hierarchy:
        parts = parts[1:] or [TOTAL_LEVEL]  # The first id is the level.
    return _shorten_title(": ".join(filter(None, [", ".join(parts), table.target_names[channel]])))


def _shorten_title(title: str) -> str:
    title = "".join(character if character.isprintable() else " " for character in title)
    return title if len(title) <= 64 else f"{title[:40]}...{title[-21:]}"


def _format_time_axis(axes: Any, table: SeriesTable) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    if table.calendar.is_dated:
        locator = AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
    else:
        axes.set_xlabel("".join(filter(str.isprintable, table.time_column[:64])))
