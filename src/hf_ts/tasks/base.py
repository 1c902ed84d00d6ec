"""The base of the task classes: options, loading, saving and pushing."""

import inspect
from collections.abc import Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from types import MappingProxyType
from typing import Any, Self, TypedDict

import torch
from huggingface_hub import CommitInfo, cached_assets_path

from hf_ts.data.options import ReadOptions
from hf_ts.errors import InputError, format_option
from hf_ts.models.hub import push_checkpoint
from hf_ts.models.model_card import get_versions, is_hub_repository
from hf_ts.models.report import TrainingReport
from hf_ts.tasks.checkpoints import load_model, save_checkpoint
from hf_ts.tasks.devices import DeviceLike, resolve_device
from hf_ts.tasks.run_context import RunContext
from hf_ts.tasks.run_state import RunState, is_main_process
from hf_ts.tasks.settings import check_unmanaged_settings
from hf_ts.validation import check_choice, check_range

PRESETS = ("default", "paper")
FORECAST_READ_OPTIONS = ("known_covariates", "hierarchy", "holidays")  # Other tasks refuse these fields.


class ReadingKeywords(TypedDict, total=False):
    """The keywords of `fit` and `predict_df` that describe a table. `ReadOptions` documents each."""

    covariates: str | Sequence[str] | None
    freq: str | None
    date_format: str | None
    decimal: str | None
    timezone: str | None
    fill_missing: str | None
    aggregate: str | None
    sheet: str | None
    store_level_names: bool


class Task:
    """A model with the reading and post-processing that map an input table to a result table.

    Args:
        preset: `default` gives the best accuracy per minute of training; `paper` is the method as published.
        init: A checkpoint directory or Hub repository to start training from.
        seed: The seed of every random choice in a fit.
        max_steps: Training steps. The default depends on the data. It also limits auxiliary phases.
        time_limit: Total seconds of training. The result then depends on the machine's speed.
        device: `cpu`, `cuda` or `cuda:N`. The default is CUDA if it is available.
        checkpoint_dir: Where an unfinished run keeps its state, in a subdirectory that is deleted once it is saved.
        resume: Continue from the state in `checkpoint_dir`.
        callbacks: `TrainerCallback`s for every `Trainer` of a fit.
        revision: The Hub revision of `init`.
        token, cache_dir, local_files_only, trust_remote_code: As in `from_pretrained`, for `init` and an LLM.
        settings: Any config or training field, with dots for sub-configs and phases. An unknown name is an error.

    Attributes:
        reading_summary: How the latest table was read. It is never saved.
    """

    model_class: Any  # The model class or Auto class that `from_pretrained` uses.

    def __init__(
        self,
        *,
        preset: str = "default",
        init: str | PathLike | None = None,
        seed: int = 0,
        max_steps: int | None = None,
        time_limit: float | None = None,
        device: DeviceLike = None,
        checkpoint_dir: str | PathLike | None = None,
        resume: bool = False,
        callbacks: Sequence[Any] | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | PathLike | None = None,
        local_files_only: bool = False,
        trust_remote_code: bool = False,
        **settings: Any,
    ) -> None:
        check_choice("preset", preset, PRESETS)
        check_range("seed", seed, 0, 2**32 - 1)
        if max_steps is not None:
            check_range("max_steps", max_steps, 0)
        if time_limit is not None and not time_limit > 0:
            raise InputError(f"{format_option('time_limit')} is {time_limit}, but it must be positive.")
        if resume and checkpoint_dir is None:
            raise InputError(
                f"{format_option('resume', True)} requires the {format_option('checkpoint_dir')} of the earlier run."
            )
        if not isinstance(callbacks, list | tuple | None):
            raise InputError(f"`callbacks` is {callbacks!r}, but it must be a list of `TrainerCallback`s.")
        check_unmanaged_settings(settings)
        self.preset, self.init, self.seed, self.settings = preset, init, seed, settings
        self.max_steps, self.time_limit = max_steps, time_limit
        self.device = resolve_device(device)
        self.checkpoint_dir = None if checkpoint_dir is None else Path(checkpoint_dir)
        self.resume, self.callbacks = resume, list(callbacks or [])
        self.revision, self.trust_remote_code = revision, trust_remote_code
        self.token, self.cache_dir, self.local_files_only = token, cache_dir, local_files_only
        self.reading_summary: str | None = None
        self._model: Any = None
        self._run_state: RunState | None = None
        self._has_unsaved_model = False

    @property
    def model(self) -> Any:
        """The trained or loaded `PreTrainedModel`."""
        if self._model is None:
            raise InputError(f"This {type(self).__name__} has no model yet. Call `fit` or `from_pretrained` first.")
        return self._model

    @property
    def report(self) -> TrainingReport:
        """The values that the fit chose, and its held-out scores beside those of the baselines."""
        return self.model.config.training_summary or TrainingReport()

    @classmethod
    def from_model(cls, model: Any, device: DeviceLike = None) -> Self:
        """Wrap a model, and move it to `device` unless a `device_map` has distributed it."""
        is_distributed = device is None and getattr(model, "hf_device_map", None)
        task = cls(device=model.device if is_distributed else device)
        task._model = (model if is_distributed else model.to(task.device)).eval()
        return task

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | PathLike,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | PathLike | None = None,
        local_files_only: bool = False,
        trust_remote_code: bool = False,
        device: DeviceLike = None,
        device_map: Any = None,
        **model_options: Any,
    ) -> Self:
        """Load a checkpoint directory or a Hub repository.

        Args:
            revision: The branch, tag or commit of a Hub repository.
            token: A Hub token, which `push_to_hub` also uses. The default is that of `hf auth login` or `HF_TOKEN`.
            cache_dir: Where downloaded files are cached.
            local_files_only: Read the cache and make no request.
            trust_remote_code: Allow an LLM that has its own code or pickled weights.
            device: As in the constructor.
            device_map: As in transformers, instead of `device`.
            model_options: Other keywords of the model's `from_pretrained`, such as `subfolder` and `dtype`.
        """
        if device is not None and device_map is not None:
            raise InputError("`device` and `device_map` are both set. Pass only one of them.")
        hub_options: dict[str, Any] = {
            "token": token,
            "cache_dir": cache_dir,
            "local_files_only": local_files_only,
            "trust_remote_code": trust_remote_code,
        }
        if device_map is not None:
            model_options["device_map"] = device_map
        else:
            device = resolve_device(device)
        name = pretrained_model_name_or_path
        model = load_model(cls.model_class, name, revision=revision, **hub_options, **model_options)
        if device is None and not getattr(model, "hf_device_map", None):
            device = model.device
        task = cls.from_model(model, device)
        vars(task).update(hub_options)
        return task

    def save_pretrained(
        self,
        save_directory: str | PathLike,
        *,
        license: str | None = None,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        **push_options: Any,
    ) -> None:
        """Write the checkpoint and its card atomically, then delete the run's resumable state.

        Args:
            save_directory: A new or empty directory, or an earlier checkpoint, which is replaced.
            license: The license id for the card.
            push_to_hub: Also push the model, after saving it.
            repo_id: The repository to push to. The default is the directory's name.
            push_options: Other keywords of `push_to_hub`.
        """
        if not push_to_hub and (repo_id or push_options):
            raise InputError(f"`{min(push_options, default='repo_id')}` applies only with `push_to_hub=True`.")
        if is_main_process():
            save_checkpoint(self.model, Path(save_directory), license)
            self._has_unsaved_model = False
            self.clear_run_state()
        if push_to_hub:
            self.push_to_hub(repo_id or Path(save_directory).resolve().name, license=license, **push_options)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        license: str | None = None,
        token: str | bool | None = None,
        commit_message: str | None = None,
        **push_options: Any,
    ) -> CommitInfo | None:
        """Upload the checkpoint and its card. If that fails, a model that is not yet saved is saved locally.

        Args:
            repo_id: `owner/name`, or a name in the token's own namespace.
            private: A new repository is private, and an existing public one is refused. False publishes the model.
            license: A license id that the Hub lists, such as `apache-2.0`.
            token: A Hub token. The default is the task's own, then that of `hf auth login` or `HF_TOKEN`.
            commit_message: The title of the commit.
            push_options: `commit_description`, `revision`, `create_pr`, `tags`, `datasets` or `max_shard_size`.

        Returns:
            The commit, or None in a process of a distributed run other than the main one.
        """
        if not is_main_process():
            return None
        push_options |= {"token": self.token if token is None else token, "commit_message": commit_message}
        try:
            commit = push_checkpoint(self.model, repo_id, private=private, license=license, **push_options)
        except (InputError, OSError) as error:
            if (directory := self.save_recovery_copy()) is None:
                raise
            raise InputError(f"{error} The trained model is saved in {directory}.") from error
        self._has_unsaved_model = False
        self.clear_run_state()
        return commit

    def save_recovery_copy(self) -> Path | None:
        """Save a trained model that exists only in memory to a new directory in the Hugging Face cache.

        Returns:
            The directory, or None if there is no such model.
        """
        if not (self._has_unsaved_model and is_main_process()):
            return None
        directory = Path(mkdtemp(prefix="model-", dir=cached_assets_path("hf_ts", "checkpoints", "recovered")))
        self.save_pretrained(directory)
        return directory

    def build_run_context(self) -> RunContext:
        """Return the options of the next fit."""
        self._run_state = None if self.checkpoint_dir is None else RunState(self.checkpoint_dir, self.resume)
        return self._build_context(self._run_state)

    def load_init_config(self) -> Any:
        """Return the config of the checkpoint `init`, or None if training starts from new weights."""
        return self._build_context(None).load_init_config()

    def finish_run(self, model: Any, **sections: Any) -> None:
        """Keep the trained model, and store the `TrainingReport` with these `sections` in its config."""
        settings = {key: value for key, value in self.settings.items() if _is_shareable(key, value)}
        model.config.trained_on = None
        model.config.training_summary = {
            "task": type(self).__name__,
            **({"base_model": self.init} if is_hub_repository(self.init) else {}),
            **sections,
            "settings": {"preset": self.preset, "seed": self.seed, **settings},
            "versions": get_versions(),
        }
        self._model, self._has_unsaved_model = model.to(self.device).eval(), True
        if self._run_state is not None:
            self._run_state.release()

    def clear_run_state(self) -> None:
        """Delete the resumable state of this task's last fit. Nothing else in `checkpoint_dir` is deleted."""
        if self._run_state is not None:
            self._run_state.clear()

    def _build_context(self, state: RunState | None) -> RunContext:
        return RunContext(
            preset=self.preset,
            init=self.init,
            seed=self.seed,
            max_steps=self.max_steps,
            time_limit=self.time_limit,
            device=self.device,
            resume=self.resume,
            revision=self.revision,
            trust_remote_code=self.trust_remote_code,
            settings=MappingProxyType(dict(self.settings)),
            state=state,
            callbacks=tuple(self.callbacks),
            token=self.token,
            cache_dir=self.cache_dir,
            local_files_only=self.local_files_only,
        )


def expand_options[TaskClass: type[Task]](task_class: TaskClass) -> TaskClass:
    """Class decorator: show the keywords of `Task` in place of `**options` in the constructor's signature."""
    constructor = task_class.__init__
    own = {name: p for name, p in inspect.signature(constructor).parameters.items() if p.kind is not p.VAR_KEYWORD}
    shared = {name: p for name, p in inspect.signature(Task.__init__).parameters.items() if name not in own}
    if constructor is not Task.__init__:
        signature = inspect.Signature([*own.values(), *shared.values()], return_annotation=None)
        constructor.__signature__ = signature  # type: ignore[attr-defined]
    return task_class


def build_read_options(
    id_column: Any = None, timestamp_column: Any = None, target: Any = None, **reading: Any
) -> ReadOptions:
    """Convert the keywords of `fit` and `predict_df`, which follow Chronos-2's. A column keyword may be a list."""
    renamed = ("id_columns", "timestamp_columns", "targets")
    known = [field.name for field in fields(ReadOptions) if field.name not in (*renamed, *FORECAST_READ_OPTIONS)]
    if unknown := [name for name in reading if name not in known]:
        names = ", ".join(["id_column", "timestamp_column", "target", *known])
        raise InputError(f"There is no option {unknown[0]!r}. Those for reading a table are: {names}.")
    return ReadOptions(id_columns=id_column, timestamp_columns=timestamp_column, targets=target, **reading)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether to train in mixed precision. On a CPU, it would make results depend on the processor."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _is_shareable(key: str, value: Any) -> bool:
    """Return whether a setting may appear on a card. Text other than an identifier could be a path or a secret."""
    if isinstance(value, str):
        return value.isidentifier() and "token" not in key and not Path(value).exists()
    return isinstance(value, int | float)
