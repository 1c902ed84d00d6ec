"""The options of one fit, as the fitting functions receive them."""

import os
import shutil
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from tempfile import mkdtemp
from typing import Any

import torch

from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option
from hf_ts.tasks.checkpoints import load_config, load_model
from hf_ts.tasks.run_state import RunState
from hf_ts.tasks.settings import build_config, check_setting_names, select_phase_settings

_SAVE_SECONDS = 20.0


@dataclass(frozen=True)
class RunContext:
    """The options of a `Task`, which documents them, fixed for one fit.

    Attributes:
        state: The resumable state in the task's `checkpoint_dir`, or None if it has none.
        callbacks: Pass `get_callbacks()` to every `Trainer`.
    """

    preset: str
    init: str | PathLike | None
    seed: int
    max_steps: int | None
    time_limit: float | None
    device: torch.device
    resume: bool
    revision: str | None
    trust_remote_code: bool
    settings: Mapping[str, Any]
    state: RunState | None
    callbacks: tuple[Any, ...] = ()
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | PathLike | None = None
    local_files_only: bool = False

    @property
    def load_options(self) -> dict[str, Any]:
        """The keywords of `from_pretrained` and `use_load_options` for every pretrained model that the fit loads."""
        return {name: getattr(self, name) for name in ("token", "cache_dir", "local_files_only", "trust_remote_code")}

    def get_callbacks(self) -> list[Any]:
        """Return the user's callbacks as a new list, for the `callbacks` argument of a `Trainer`."""
        return list(self.callbacks)

    def load_init(self, model_class: Any) -> Any:
        """Load the checkpoint `init` with a model class or an Auto class."""
        assert self.init is not None
        model = load_model(model_class, self.init, revision=self.revision, **self.load_options)
        if getattr(model, "peft_config", None):
            raise InputError(
                f"{format_option('init')} is the PEFT adapter {str(self.init)!r}, but a fit also changes the base "
                "model. Save the result of PEFT's `merge_and_unload()`, and start from that checkpoint."
            )
        return model

    def load_init_config(self) -> Any:
        """Return the config of the checkpoint `init`, or None if the run starts from new weights."""
        return None if self.init is None else load_config(self.init, self.revision, **self.load_options)

    def begin_run(
        self, config_class: type, defaults: Mapping[str, Any], phases: Mapping[str, type], series: SeriesSet
    ) -> Any:
        """Validate the settings, lock `checkpoint_dir`, seed torch, and return `defaults` and settings as a config.

        Args:
            phases: The arguments class of each training phase, by its settings prefix. The main phase's is "".
            series: The training data, which is part of the fingerprint of a resumable run.
        """
        check_setting_names(self.settings, config_class, phases)
        for phase, arguments_class in phases.items():
            select_phase_settings(self.settings, arguments_class, phase)
        config = build_config(config_class, defaults, self.settings)
        if self.state is not None:
            self.state.begin(config, [dict(self.settings), self.seed, self.max_steps], series)
        torch.manual_seed(self.seed)
        return config

    def build_training_arguments(
        self, arguments_class: type, defaults: Mapping[str, Any], phase: str = "", time_fraction: float = 1.0
    ) -> Any:
        """Return one phase's arguments: `defaults`, then the run's options, then the settings with its prefix.

        Args:
            time_fraction: The fraction of `time_limit` that this phase may use.
        """
        values = dict(defaults)
        if self.max_steps is not None:
            values["max_steps"] = min(self.max_steps, values["max_steps"]) if phase else self.max_steps
        values |= {
            "seed": self.seed,
            "use_cpu": self.device.type == "cpu",
            "device_index": self.device.index,
            # Only a GPU reports a lack of memory in time, and processes would have to agree on the smaller batch.
            "auto_find_batch_size": self.device.type == "cuda" and "RANK" not in os.environ,
            "time_limit": self.time_limit and self.time_limit * time_fraction,
            "output_dir": str(self.state.directory / (phase or "training"))
            if self.state
            else self._make_temporary_directory(),
            "save_seconds": self.state and _SAVE_SECONDS,
        }
        try:
            arguments = arguments_class(**values | select_phase_settings(self.settings, arguments_class, phase))
        except ValueError as error:
            raise InputError(str(error)) from error
        if self.state is not None:  # After validation, so that a refused run writes nothing.
            self.state.record()
        return arguments

    def _make_temporary_directory(self) -> str:
        """`Trainer` needs an `output_dir` even if it never saves, and deletes old `checkpoint-*` directories in it."""
        directory = mkdtemp(prefix="hf_ts-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return directory
