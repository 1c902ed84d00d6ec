"""`hf-ts detect`."""

from pathlib import Path
from typing import Annotated

import pandas as pd

from hf_ts.cli.messages import print_message, print_table
from hf_ts.cli.options import (
    File,
    Metrics,
    Model,
    Output,
    Plot,
    ReadingOptions,
    RunOptions,
    SharingOptions,
    check_destinations,
    make_option,
    write_metrics,
)
from hf_ts.data.io.output import write_table
from hf_ts.data.table import SeriesTable
from hf_ts.estimators.peaks_over_threshold import FALSE_ALARM_RANGE
from hf_ts.formatting import quote_value
from hf_ts.tasks.anomaly_detection.detector import AnomalyDetector, read_series
from hf_ts.tasks.anomaly_detection.incidents import find_incidents
from hf_ts.tasks.plotting import plot_anomalies
from hf_ts.validation import check_range

Train = Annotated[str | None, make_option("Model", "Normal data. Default: --history or FILE, without outliers.")]
History = Annotated[str | None, make_option("Model", "Earlier rows, used as context and not scored.")]
FalseAlarmRate = Annotated[
    float | None, make_option("Results", "Largest fraction of normal rows to flag. Default: 0.001.")
]
Incidents = Annotated[Path | None, make_option("Results", "Write each run of flagged rows to this .csv or .parquet.")]


def detect(
    file: File,
    run: RunOptions,
    reading: ReadingOptions,
    sharing: SharingOptions,
    train: Train = None,
    model: Model = None,
    history: History = None,
    false_alarm_rate: FalseAlarmRate = None,
    output: Output = None,
    incidents: Incidents = None,
    plot: Plot = None,
    metrics: Metrics = None,
) -> None:
    """Score how far every row of FILE deviates from normal data, and flag the anomalies."""
    check_destinations([file, train, history], [output, incidents, metrics], plot, sharing)
    if false_alarm_rate is not None:
        check_range("false_alarm_rate", false_alarm_rate, *FALSE_ALARM_RANGE)

    def read_file(path: str, schema: object) -> SeriesTable:
        table = read_series(path, schema, **vars(reading))
        print_message(table.summary)
        return table

    # Every file is read before the fit, so that an invalid one is reported at once.
    if model is None:
        detector = AnomalyDetector(**run.get_task_options(sharing.save))
        training_table = read_file(train or history or file, None)
        schema = training_table.get_schema()
    else:
        detector = run.load_task(AnomalyDetector, model, train=train)
        schema = detector.model.config.trained_on
    table = read_file(file, schema) if model or train or history else training_table
    history_table = None if history is None else read_file(history, schema) if model or train else training_table
    if model is None:
        detector.fit_table(training_table, mostly_normal=not train)
        _print_fit_summary(detector)
    if false_alarm_rate is not None:
        detector.model.config.false_alarm_rate = false_alarm_rate
    sharing.save_model(detector)
    result = detector.predict_table(table, history_table)

    if plot is not None:
        plot_anomalies(table, result, detector.threshold, plot)
    if incidents is not None:
        write_table(find_incidents(result), incidents)
    write_table(result, output)
    write_metrics(detector.report.get("validation", []), metrics)
    _print_flag_summary(detector, table, result)
    sharing.push_model(detector)


def _print_fit_summary(detector: AnomalyDetector) -> None:
    report, run = detector.report, detector.report["run"]
    steps = f", after {run['steps']:,} training steps" if run["steps"] else ""
    print_message(f"Fitted {' and '.join(report['components'])}{steps}.")
    if excluded_count := run.get("excluded_rows"):
        print_message(f"Excluded {excluded_count:,} outlying rows from the fit.")
    if report["validation"]:
        print_message(f"On {run['validation_rows']:,} held-out rows:")
        print_table(report["validation"])


def _print_flag_summary(detector: AnomalyDetector, table: SeriesTable, result: pd.DataFrame) -> None:
    config, flagged = detector.model.config, result[result["is_anomaly"]]
    if config.scale_each_series and detector.model.has_local_state:
        known_count = detector.count_known_series(table.ids)
        print_message(
            "The training series differed in size or noise, so each series is normalized separately: "
            f"{known_count:,} as in training, {len(table.series) - known_count:,} by their own rows."
        )
    message = (
        f"Flagged {len(flagged):,} of {len(result):,} rows ({len(flagged) / len(result):.2%}): those above "
        f"{detector.threshold:.4g}, the threshold for a false-alarm rate of {config.false_alarm_rate:g}."
    )
    if len(flagged) and "top_column" in flagged:
        message += f" The top column is most often {quote_value(flagged['top_column'].value_counts().index[0])}."
    print_message(message)
