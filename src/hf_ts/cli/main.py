"""The entry point of `hf-ts`. It imports no numerical library until the arguments are parsed and checked."""

import atexit
import gc
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

import typer
lazy from safetensors import SafetensorError
lazy from transformers.utils.logging import disable_progress_bar

from hf_ts.cli.messages import print_message
from hf_ts.cli.options import check_input_files, expand_option_groups
from hf_ts.errors import InputError, use_command_flags
from hf_ts.registration import register_with_transformers

type Command = Callable[..., None]

COMMANDS = ("forecast", "backtest", "pretrain", "detect", "classify", "embed", "benchmark")
# The Python keywords whose flag has another name.
_RENAMED_FLAGS = {
    "prediction_length": "--horizon",
    "future_df": "--future",
    "covariates": "--covariate",
    "known_covariates": "--known-covariate",
    "checkpoint_dir": "--save",
    "private": "--public",
}


def build_app(commands: dict[str, Command]) -> typer.Typer:
    """Return the application with these commands, by name."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Forecast, detect anomalies in, classify and embed time series.")(lambda: None)
    for name, command in commands.items():
        app.command(name)(command)
    return app


def load_commands(names: tuple[str, ...]) -> dict[str, Command]:
    """Import each command, the function of its name in the module of its name, with that module's imports lazy."""
    modules = {name: f"hf_ts.cli.{name}" for name in names}
    mode, import_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: importer.startswith("hf_ts.cli."))
    sys.set_lazy_imports("all")
    try:
        functions = {name: getattr(import_module(module), name) for name, module in modules.items()}
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(import_filter)
    return {name: expand_option_groups(function) for name, function in functions.items()}


def _collect_flags(commands: dict[str, Command]) -> dict[str, str]:
    """Map each Python keyword to its flag in these commands."""
    names = [name for command in commands.values() for name in inspect.signature(command).parameters]
    return {name: f"--{name.replace('_', '-')}" for name in names} | _RENAMED_FLAGS


def _add_startup(command: Command, owns_process: bool) -> Command:
    """Return `command`, preceded by the check of its input files and then by the import of the libraries."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        check_input_files(arguments)
        register_with_transformers()
        disable_progress_bar()
        if owns_process:
            gc.freeze()  # Excluding the libraries' objects from garbage collection saves a second at exit alone.
        command(**arguments)

    return run_command


@contextmanager
def _format_diagnostics() -> Iterator[None]:
    """Print each warning as one message, and disable the reader's log, whose summary commands print themselves."""
    logger = logging.getLogger("hf_ts.data.reading")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message(f"hf-ts: warning: {message}")
            yield
    finally:
        logger.setLevel(previous_level)


def main(arguments: list[str] | None = None) -> None:
    """Run the command that `arguments` name, by default those of the process, and exit with its status."""
    owns_process = arguments is None
    if arguments is None:
        arguments = sys.argv[1:]
        # At shutdown, Triton would report its frozen objects as leaks. Tracebacks are printed before this runs.
        atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
    names = (arguments[0],) if arguments and arguments[0] in COMMANDS else COMMANDS
    commands = {name: _add_startup(command, owns_process) for name, command in load_commands(names).items()}
    try:
        with _format_diagnostics(), use_command_flags(_collect_flags(commands)):
            build_app(commands)(arguments, prog_name="hf-ts")
    except (InputError, OSError, SafetensorError) as error:  # safetensors has its own error for a full disk.
        print_message(f"hf-ts: error: {error}")
        sys.exit(2)
