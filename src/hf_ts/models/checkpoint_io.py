"""Reading checkpoint files: JSON and safetensors only, with one `InputError` for an invalid or missing file."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from httpx2 import HTTPError
from huggingface_hub.errors import GatedRepoError, RevisionResolutionError, StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file, logging
from transformers.utils.hub import get_checkpoint_shard_files

from hf_ts.errors import InputError

REPOSITORY_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# What the Hub client, the file readers and config validation raise for missing or invalid files.
_LOAD_ERRORS = (OSError, ValueError, HTTPError, RevisionResolutionError, SafetensorError, StrictDataclassError)
_LOGIN_REMEDY = "The repository is gated: accept its terms on the Hub, then log in with `hf auth login`."


@dataclass(frozen=True)
class LoadOptions:
    """Keywords of transformers' `from_pretrained`. They are the caller's choice, so no checkpoint can set them.

    `dtype`, `max_memory`, `offload_folder`, `attn_implementation` and `quantization_config` apply to an LLM alone.
    """

    token: str | bool | None = None
    cache_dir: str | Path | None = None
    local_files_only: bool = False
    force_download: bool = False
    trust_remote_code: bool | None = False
    dtype: str | torch.dtype | None = None
    device_map: Any = None
    max_memory: dict | None = None
    offload_folder: str | None = None
    attn_implementation: str | None = None
    quantization_config: Any = None

    @property
    def hub_options(self) -> dict[str, Any]:
        """The keywords of a download."""
        return {name: getattr(self, name) for name in ("token", "cache_dir", "local_files_only", "force_download")}


CURRENT_OPTIONS = ContextVar("load_options", default=LoadOptions())  # noqa: B039 (it is frozen)


@contextmanager
def use_load_options(**options: Any) -> Iterator[LoadOptions]:
    """Apply `LoadOptions` to every LLM that is built inside the block, at any depth."""
    # The Auto classes pass on their defaults too, which must not override the values of an enclosing block.
    overrides = {name: value for name, value in options.items() if value != getattr(LoadOptions, name)}
    token = CURRENT_OPTIONS.set(replace(CURRENT_OPTIONS.get(), **overrides))
    try:
        yield CURRENT_OPTIONS.get()
    finally:
        CURRENT_OPTIONS.reset(token)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Hide the progress bars and load reports of transformers. This package raises where they would warn."""
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def wrap_load_errors(problem: str, remedy: str) -> Iterator[None]:
    """Convert the error for a missing, unreachable or invalid file to a one-line `InputError`."""
    try:
        yield
    except InputError:
        raise
    except _LOAD_ERRORS as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            remedy = _LOGIN_REMEDY
        reason = " ".join(str(error).split("\n")[0].split())[:300].rstrip(".") or type(error).__name__
        raise InputError(f"{problem}: {reason}. {remedy}") from error


def read_config_fields(source: str, **hub_options: Any) -> dict[str, Any]:
    """Return the contents of `config.json` in the directory or Hub repository `source`, without migration."""
    if not Path(source).is_dir() and (Path(source).exists() or not REPOSITORY_ID.fullmatch(source)):
        raise FileNotFoundError("there is no such directory")
    if (path := cached_file(source, CONFIG_NAME, **hub_options)) is None:
        raise FileNotFoundError(f"it has no {CONFIG_NAME}")
    try:
        return json.loads(Path(path).read_bytes(), object_hook=_drop_label_count) | {}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"its {CONFIG_NAME} is damaged") from error


def _drop_label_count(fields: dict[str, Any]) -> dict[str, Any]:
    # Labels are saved by name. Given `num_labels`, however large, transformers would generate that many names.
    return {name: value for name, value in fields.items() if name != "num_labels" or "model_type" not in fields}


def find_file(source: str, name: str, **hub_options: Any) -> str | None:
    """Return the local path of the file `name` in the directory or Hub repository `source`, or None."""
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub_options)


def read_weights(source: str, **hub_options: Any) -> dict[str, Tensor]:
    """Return memory-mapped tensors from one safetensors file or its shards."""
    if (path := find_file(source, SAFE_WEIGHTS_NAME, **hub_options)) is not None:
        return load_file(path)
    if (index := find_file(source, SAFE_WEIGHTS_INDEX_NAME, **hub_options)) is None:
        raise FileNotFoundError(f"{SAFE_WEIGHTS_NAME} is missing or unreachable, and pickled weights can run code")
    try:
        paths, _ = get_checkpoint_shard_files(source, index, **hub_options)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its {SAFE_WEIGHTS_INDEX_NAME} is damaged") from error
    return {key: tensor for path in paths for key, tensor in load_file(path).items()}


def find_mismatched_keys(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> set[str]:
    """Return the common keys whose tensors differ in shape, or in being floating-point."""
    return {
        key
        for key in weights.keys() & expected.keys()
        if weights[key].shape != expected[key].shape
        or weights[key].is_floating_point() != expected[key].is_floating_point()
    }


def check_weights(source: str, weights: dict[str, Tensor], expected: dict[str, Tensor], optional: set[str]) -> None:
    """Require finite `weights` with the keys and shapes of `expected`. The keys in `optional` may be absent."""
    problems = {
        "lacks weights that the model needs": expected.keys() - weights.keys() - optional,
        "has unexpected weights": weights.keys() - expected.keys(),
        f"has weights of another shape or type than its {CONFIG_NAME} implies": find_mismatched_keys(weights, expected),
        "has weights that are NaN or infinite": {key for key, tensor in weights.items() if not _is_finite(tensor)},
    }
    for problem, keys in problems.items():
        if keys:
            raise InputError(
                f"The checkpoint {source!r} {problem}: {len(keys)} in all, such as {min(keys)!r}. "
                "It is damaged or was saved for another task; use the checkpoint as it was saved, or train a new one."
            )


def _is_finite(tensor: Tensor) -> bool:
    # The minimum and maximum propagate NaN and infinity, and computing them allocates no second tensor.
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack(torch.aminmax(tensor if tensor.element_size() > 1 else tensor.float())).isfinite().all())
