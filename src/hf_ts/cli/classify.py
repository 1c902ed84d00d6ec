"""`hf-ts classify`."""

from typing import Annotated

import typer

from hf_ts.cli.messages import print_message, print_table
from hf_ts.cli.options import (
    Metrics,
    Model,
    Output,
    ReadingOptions,
    RunOptions,
    SharingOptions,
    check_destinations,
    make_option,
    write_metrics,
)
from hf_ts.data.io.output import write_table
from hf_ts.errors import InputError
from hf_ts.tasks.cases import is_ts_file, read_cases
from hf_ts.tasks.classification.classifier import Classifier, check_channel_counts

File = Annotated[str, typer.Argument(help="A .ts file, or a long table with an id for each case.", metavar="FILE")]
Train = Annotated[str | None, make_option("Model", "The labeled cases, in the same form.")]
LabelColumn = Annotated[str | None, make_option("Columns", "Each case's class, in a long table. Default: label.")]
_OUTCOME_MESSAGES = {
    "trained": "Fine-tuned WinoTS for {steps} steps. Its logits have weight {network_weight:.2g}, and those of the "
    "ROCKET classifier {rocket_weight:.2g}.",
    "dropped": "The labels come from the ROCKET classifier alone: WinoTS did not improve on it in cross-validation.",
    "skipped": "The labels come from the ROCKET classifier alone. WinoTS was not trained; --max-steps N trains it.",
}


def classify(
    file: File,
    run: RunOptions,
    reading: ReadingOptions,
    sharing: SharingOptions,
    train: Train = None,
    model: Model = None,
    label_column: LabelColumn = None,
    output: Output = None,
    metrics: Metrics = None,
) -> None:
    """Learn the labels of --train, or load --model, and label every case of FILE."""
    check_destinations([file, train], [output, metrics], sharing=sharing)
    if model is not None:
        classifier = run.load_task(Classifier, model, train=train)
        trained = classifier.model.config.trained_on
    elif train is not None:
        classifier = Classifier(**run.get_task_options(sharing.save))
        training_cases = read_cases(train, label_column, stdin_is_ts=is_ts_file(file), **vars(reading))
        print_message(training_cases.summary)
        trained = training_cases.trained_on
    else:
        raise InputError("Give labeled cases with --train, or a trained classifier with --model.")
    cases = read_cases(file, label_column, training=False, trained=trained, stdin_is_ts=not trained, **vars(reading))
    print_message(cases.summary)
    if model is None:
        check_channel_counts(cases, training_cases)
        classifier.fit_cases(training_cases)
        _print_report(classifier)
    sharing.save_model(classifier)

    result = classifier.predict_cases(cases)
    write_table(result, output)
    write_metrics(classifier.report.get("validation", []), metrics)
    if (accuracy := classifier.compute_accuracy(cases, result)) is not None:
        print_message(f"Accuracy against FILE's own labels: {accuracy:.4f}.")
    sharing.push_model(classifier)


def _print_report(classifier: Classifier) -> None:
    run = classifier.report["run"]
    print_message(_OUTCOME_MESSAGES[run["network"]].format(**run))
    if classifier.report["validation"]:
        print_message(f"Accuracy on {run['validation_cases']:,} held-out training cases, which also made that choice:")
        print_table(classifier.report["validation"])
