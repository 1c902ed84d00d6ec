"""The resumable state of an unfinished run, and the lock that keeps a second run out of it."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError, format_option

# All state is in this subdirectory of `checkpoint_dir`, which may also hold the user's files.
STATE_DIRECTORY_NAME = "hf_ts_run_state"
_FINGERPRINT_NAME = "fingerprint"
_LOCK_NAME = "lock"
# The number of directories above the state directory that were created for it.
_CREATED_DEPTH_NAME = "created_depth"
_LOCKED_BY_CALLER: set[Path] = set()


class RunInProgressError(InputError):
    """Another process holds the lock of a `checkpoint_dir`."""


class RunState:
    """The state of one run in `checkpoint_dir`, from the start of training until the model is saved.

    Attributes:
        directory: The parent of each training phase's `output_dir`.
    """

    def __init__(self, checkpoint_dir: Path, resume: bool) -> None:
        self.checkpoint_dir, self.resume = checkpoint_dir.resolve(), resume
        self.directory = self.checkpoint_dir / STATE_DIRECTORY_NAME
        self._fingerprint: str | None = None
        self._is_recorded = False
        self._lock = ExitStack()

    def begin(self, config: Any, options: list[Any], series: SeriesSet) -> None:
        """Take the lock, and identify the run by its config, options and data."""
        digest = hashlib.sha256(repr([config.to_json_string(), options]).encode())
        for array in (series.values, series.offsets, series.covariates):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        self._fingerprint, self._is_recorded = digest.hexdigest(), False
        self._lock.enter_context(_hold_lock(self.checkpoint_dir))

    def record(self) -> None:
        """Check that a resumed run has the recorded fingerprint, or else replace the earlier state with a new one."""
        if self._fingerprint is None or self._is_recorded:
            return
        if self.resume and (recorded := self._read_fingerprint()):
            if recorded != self._fingerprint:
                raise InputError(
                    f"The run in {self.checkpoint_dir} had other data or settings. Repeat it exactly, or omit "
                    f"{format_option('resume', True)}."
                )
        elif is_main_process():
            self._delete_files()
            (self.directory / _FINGERPRINT_NAME).write_text(self._fingerprint)
        self._is_recorded = True

    def release(self) -> None:
        """Release the lock. The state remains until `clear`."""
        self._lock.close()

    def clear(self) -> None:
        """Delete this run's state. The state of any other run stays."""
        self.release()
        if is_main_process() and self._fingerprint is not None and self.directory.exists():
            with suppress(RunInProgressError), _hold_lock(self.checkpoint_dir):
                if self._read_fingerprint() == self._fingerprint:
                    self._delete_files()

    def _read_fingerprint(self) -> str | None:
        path = self.directory / _FINGERPRINT_NAME
        return path.read_text() if path.exists() else None

    def _delete_files(self) -> None:
        """Delete the checkpoints that `Trainer` wrote, and the phase directories that this leaves empty."""
        for checkpoint in list(self.directory.glob("*/checkpoint-[0-9]*/")):
            shutil.rmtree(checkpoint)
        for phase_directory in list(self.directory.glob("*/")):
            _remove_if_empty(phase_directory)
        (self.directory / _FINGERPRINT_NAME).unlink(missing_ok=True)


@contextmanager
def lock_checkpoint_dir(checkpoint_dir: Path) -> Iterator[None]:
    """Keep other processes from training in `checkpoint_dir` during the block, whose fits then need no lock.

    Raises:
        RunInProgressError: Another process holds the lock.
    """
    with _hold_lock(checkpoint_dir):
        _LOCKED_BY_CALLER.add(resolved := checkpoint_dir.resolve())
        try:
            yield
        finally:
            _LOCKED_BY_CALLER.discard(resolved)


@contextmanager
def _hold_lock(checkpoint_dir: Path) -> Iterator[None]:
    """The lock is reentrant and ends with its process. Directories created for it are removed if they are empty."""
    if not is_main_process() or checkpoint_dir.resolve() in _LOCKED_BY_CALLER:
        yield
        return
    directory = checkpoint_dir.resolve() / STATE_DIRECTORY_NAME
    created_depth = sum(not parent.exists() for parent in directory.parents)
    directory.mkdir(parents=True, exist_ok=True)
    if created_depth:
        (directory / _CREATED_DEPTH_NAME).write_text(str(created_depth))
    lock = FileLock(directory / _LOCK_NAME, blocking=False, thread_local=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise RunInProgressError(
            f"Another run is in progress in {checkpoint_dir}. Wait until it ends, or choose another "
            f"{format_option('checkpoint_dir')}."
        ) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            _remove_unused_state_directory(directory)
        lock.release()


def _remove_unused_state_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows cannot delete the open lock file, and `rmdir` fails on a directory in use.
        if any(entry.name not in (_LOCK_NAME, _CREATED_DEPTH_NAME) for entry in directory.iterdir()):
            return
        depth_path = directory / _CREATED_DEPTH_NAME
        created_depth = int(depth_path.read_text() or 0) if depth_path.exists() else 0
        depth_path.unlink(missing_ok=True)
        (directory / _LOCK_NAME).unlink(missing_ok=True)
        for path in (directory, *directory.parents[:created_depth]):
            path.rmdir()


def _remove_if_empty(directory: Path) -> None:
    if not any(directory.iterdir()):
        directory.rmdir()


def is_main_process() -> bool:
    """Return whether this is rank 0 of a distributed run, or the only process."""
    return os.environ.get("RANK", "0") == "0"
