"""Groups of options that several commands share. A command takes a group as one annotated parameter."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import pandas as pd

from hf_ts.cli.messages import print_message
from hf_ts.errors import InputError
from hf_ts.formatting import quote_value
lazy from hf_ts.data.io.output import check_outputs, check_table_path, write_table
lazy from hf_ts.models.hub import check_push
lazy from hf_ts.tasks.base import Task
lazy from hf_ts.tasks.checkpoints import check_save_directory
lazy from hf_ts.tasks.plotting import check_plot_path
lazy from hf_ts.tasks.run_state import is_main_process, lock_checkpoint_dir

# Keywords of task classes that have a flag, in addition to the fields of `RunOptions`.
_KEYWORDS_WITH_FLAGS = (
    "prediction_length",
    "method",
    "point",
    "llm",
    "false_alarm_rate",
    "checkpoint_dir",
    "holidays",
    "hierarchy",
)
_INPUT_PARAMETERS = ("file", "files", "train", "future", "history")


def make_option(panel: str, text: str, *names: str, **options: Any) -> Any:
    """Return a typer option with the help `text`, listed under `panel`."""
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **options)


File = Annotated[
    str, typer.Argument(help="CSV, TSV, Parquet or Excel file, Hub dataset, or - for standard input.", metavar="FILE")
]
Model = Annotated[
    str | None, make_option("Model", "Use this checkpoint (a directory or Hub repository) without training.")
]
Output = Annotated[
    Path | None, make_option("Results", "Write the table to this .csv or .parquet, not standard output.")
]
Plot = Annotated[Path | None, make_option("Results", "Plot the result to this .png, .pdf or .svg.")]
Metrics = Annotated[Path | None, make_option("Results", "Write the scores to this .csv or .parquet.")]


@dataclass
class ReadingOptions:
    """`vars(options)` gives the reading keywords of a task's `fit` and `predict_df`."""

    id_column: Annotated[list[str] | None, make_option("Columns", "Names a series. Repeat it for store and item.")] = (
        None
    )
    timestamp_column: Annotated[list[str] | None, make_option("Columns", "The time. Repeat it for a split date.")] = (
        None
    )
    target: Annotated[
        list[str] | None, make_option("Columns", "Default: y or target, or else all numeric columns.")
    ] = None
    freq: Annotated[str | None, make_option("Reading", "A pandas frequency, such as D, h, MS or W-MON.")] = None
    date_format: Annotated[str | None, make_option("Reading", "Such as %d/%m/%Y.")] = None
    decimal: Annotated[str | None, make_option("Reading", "The decimal mark: . or ,")] = None
    timezone: Annotated[str | None, make_option("Reading", "Of the timestamps, such as Europe/Berlin.")] = None
    fill_missing: Annotated[str | None, make_option("Reading", "What an absent value means: zero or mask.")] = None
    aggregate: Annotated[str | None, make_option("Reading", "How rows of the same time combine: sum or mean.")] = None
    sheet: Annotated[str | None, make_option("Reading", "Excel sheet. Default: the first visible one.")] = None
    store_level_names: Annotated[
        bool, make_option("Reading", "Save category values as text, not as digests.", "--store-level-names")
    ] = False


@dataclass
class RunOptions:
    """The options that every task class takes."""

    preset: Annotated[str | None, make_option("Model", "default (tuned for speed) or paper (as published).")] = None
    init: Annotated[str | None, make_option("Model", "Start training from this checkpoint or pre-trained encoder.")] = (
        None
    )
    revision: Annotated[str | None, make_option("Model", "Hub revision of --model or --init.")] = None
    trust_remote_code: Annotated[bool, make_option("Model", "Let an LLM run its own code.", "--trust-remote-code")] = (
        False
    )
    settings: Annotated[
        list[str] | None,
        make_option("Model", "Any config or training field. Repeatable.", "--set", metavar="KEY=VALUE"),
    ] = None
    max_steps: Annotated[int | None, make_option("Run", "Training steps. Default: from the data.")] = None
    time_limit: Annotated[float | None, make_option("Run", "Seconds of training; results then vary by machine.")] = None
    seed: Annotated[int, make_option("Run", "Default: 0.")] = 0
    device: Annotated[str | None, make_option("Run", "cpu, cuda or cuda:N. Default: cuda if available.")] = None
    resume: Annotated[bool, make_option("Run", "Continue an interrupted run that had --save.", "--resume")] = False

    def get_task_options(self, save: Path | None = None) -> dict[str, Any]:
        """Return the keywords of a task class. With `save`, the run keeps its resumable state in `SAVE.partial`."""
        options = {name: value for name, value in vars(self).items() if name != "settings" and value is not None}
        if save is not None:
            options["checkpoint_dir"] = _get_checkpoint_dir(save)
        settings = dict(map(parse_setting, self.settings or []))
        if conflicts := sorted(settings.keys() & {*vars(self), *_KEYWORDS_WITH_FLAGS}):
            raise InputError(f"`{conflicts[0]}` has an option of its own and cannot be set with --set. See --help.")
        return options | settings

    def load_task(self, task_class: type[Task], model: str, **training_only: Any) -> Any:
        """Load `--model`, and refuse the options that only training would use."""
        values: dict[str, Any] = {"preset": self.preset, "init": self.init, "set": self.settings, **training_only}
        values |= {"max_steps": self.max_steps, "time_limit": self.time_limit, "resume": self.resume or None}
        if unused := [name for name, value in values.items() if value is not None]:
            raise InputError(
                f"--model uses a checkpoint without training, so --{unused[0].replace('_', '-')} has no effect. "
                "Omit it, or start training from the checkpoint with --init."
            )
        return task_class.from_pretrained(
            model, revision=self.revision, trust_remote_code=self.trust_remote_code, device=self.device
        )


@dataclass
class SharingOptions:
    """Where the model is saved and pushed."""

    save: Annotated[Path | None, make_option("Results", "Save the model in this directory.")] = None
    push_to_hub: Annotated[str | None, make_option("Results", "Push the model to this Hub repository.")] = None
    public: Annotated[bool, make_option("Results", "Publish the model. Default: private.", "--public")] = False
    license: Annotated[str | None, make_option("Results", "License on the model card, such as apache-2.0.")] = None

    def __post_init__(self) -> None:
        self._task: Task | None = None

    @contextmanager
    def protect_run(self) -> Iterator[None]:
        """Around a command: lock `--save` against a second run, and save a model that the command fails to push."""
        with ExitStack() as stack:
            if self.save is not None:
                check_save_directory(self.save)
                stack.enter_context(lock_checkpoint_dir(_get_checkpoint_dir(self.save)))
            try:
                yield
            finally:
                if self.push_to_hub and self._task and (directory := self._task.save_recovery_copy()):
                    print_message(f"The trained model was not pushed. It is saved in {directory}.")

    def save_model(self, task: Task) -> None:
        """Save the model. Call this before writing results, which fails if the reader closes the pipe."""
        self._task = task
        if self.save is not None:
            task.save_pretrained(self.save, license=self.license)

    def push_model(self, task: Task) -> None:
        """Push the model. Call this after writing results, so that a failed push does not lose them."""
        if self.push_to_hub is not None:
            task.push_to_hub(self.push_to_hub, private=not self.public, license=self.license)


def _get_checkpoint_dir(save: Path) -> Path:
    return Path(f"{save.resolve()}.partial")


def check_input_files(arguments: dict[str, Any]) -> None:
    """Refuse a missing input file. Any name that could be a Hub dataset is left for the reader to resolve."""
    for value in filter(None, map(arguments.get, _INPUT_PARAMETERS)):
        for name in map(str, value if isinstance(value, list) else [value]):
            could_be_dataset = "://" in name or (name.count("/") == 1 and not Path(name).suffix)
            if name != "-" and not could_be_dataset and not Path(name).expanduser().exists():
                raise InputError(f"There is no such file: {quote_value(name, 200)}.")


def check_destinations(
    inputs: Iterable[str | Path | None],
    tables: Iterable[Path | None] = (),
    plot: Path | None = None,
    sharing: SharingOptions | None = None,
) -> None:
    """Refuse, before training, an output or a push that would fail, and an output that would overwrite an input."""
    outputs = [path for path in tables if path is not None]
    for path in outputs:
        check_table_path(path)
    if plot is not None:
        check_plot_path(plot)
        outputs.append(plot)
    save = None if sharing is None else sharing.save
    if nested := [path for path in outputs if save and path.resolve().is_relative_to(save.resolve())]:
        raise InputError(
            f"{nested[0]} is inside the --save directory, which holds only the model. Choose another path."
        )
    if sharing is not None and sharing.public and sharing.push_to_hub is None:
        raise InputError("--public applies only to a push. Add --push-to-hub REPO, or omit --public.")
    check_outputs(outputs, inputs)
    if sharing is not None and sharing.push_to_hub is not None and is_main_process():
        check_push(sharing.push_to_hub, private=not sharing.public, license=sharing.license)


def write_metrics(rows: list[dict[str, Any]], path: Path | None) -> None:
    """Write `rows` as a table, unless `path` is None."""
    if path is not None:
        write_table(pd.DataFrame(rows), path)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with each dataclass parameter replaced by its fields, which typer turns into options."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: value.annotation for name, value in declared.items() if is_dataclass(value.annotation)
    }
    parameters = [
        member.replace(kind=member.KEYWORD_ONLY)
        for name, parameter in declared.items()
        for member in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @wraps(command)
    def run_command(**values: Any) -> None:
        group_values = {
            name: cls(**{field.name: values.pop(field.name) for field in fields(cls)}) for name, cls in groups.items()
        }
        with ExitStack() as stack:
            for group in group_values.values():
                if isinstance(group, SharingOptions):
                    stack.enter_context(group.protect_run())
            command(**group_values, **values)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def parse_setting(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is parsed as JSON or a Python constant, and is otherwise text."""
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--set requires KEY=VALUE, as in --set context_length=336, not {text!r}.")
    try:
        return key.strip(), json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except json.JSONDecodeError:
        return key.strip(), value
