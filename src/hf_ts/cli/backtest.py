"""`hf-ts backtest`."""

from typing import Annotated

from hf_ts.cli.forecast import ForecastOptions
from hf_ts.cli.messages import print_message
from hf_ts.cli.options import File, Metrics, Output, Plot, ReadingOptions, RunOptions, check_destinations, make_option
from hf_ts.data.io.output import write_table
from hf_ts.tasks.plotting import check_plot_series, check_result_options, plot_forecast


def backtest(
    file: File,
    forecasting: ForecastOptions,
    run: RunOptions,
    reading: ReadingOptions,
    n_windows: Annotated[
        int | None, make_option("Cutoffs", "Their number. Default: 3, or fewer for short data.")
    ] = None,
    step_size: Annotated[int | None, make_option("Cutoffs", "Steps between them. Default: the horizon.")] = None,
    align_ends: Annotated[
        bool, make_option("Cutoffs", "Count back from each series' own end.", "--align-ends")
    ] = False,
    allow_in_sample: Annotated[
        bool,
        make_option("Cutoffs", "Score those inside --model's training period, and mark them.", "--allow-in-sample"),
    ] = False,
    refit: Annotated[bool, make_option("Cutoffs", "Train again at each, not only at the first.", "--refit")] = False,
    known_covariate: Annotated[
        list[str] | None, make_option("Columns", "A covariate that is known in advance.")
    ] = None,
    output: Output = None,
    plot: Plot = None,
    metrics: Metrics = None,
) -> None:
    """Forecast FILE's own last values from earlier cutoffs, and score that beside simple baselines."""
    check_destinations([file, forecasting.future], [output, metrics, forecasting.explain], plot)
    check_result_options([], forecasting.explain, plot, forecasting.plot_series)
    levels = forecasting.parse_quantile_levels()
    forecaster = forecasting.build_forecaster(run)
    table = forecaster.read(
        file, forecasting.future, known_covariates=known_covariate, **forecasting.get_reading_keywords(reading)
    )
    print_message(table.summary)
    check_plot_series(table, forecasting.plot_series)
    options = {"refit": refit, "cumulative": forecasting.cumulative, "explain": forecasting.explain is not None}
    result = forecaster.backtest_table(
        table, None, n_windows, step_size, levels, align_ends, allow_in_sample, **options
    )

    write_table(result.forecasts, output)
    if metrics is not None:
        write_table(result.combine_scores(), metrics)
    if result.effects is not None:
        write_table(result.effects, forecasting.explain)
    if plot is not None:
        plot_forecast(table, result.forecasts, plot, forecasting.plot_series, forecasting.cumulative)
    print_message(str(result))
