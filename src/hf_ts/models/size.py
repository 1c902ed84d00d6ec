"""Building a model on the meta device first, so that an oversized config is refused before any allocation."""

from collections.abc import Callable
from itertools import chain, count
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from hf_ts.errors import InputError
from hf_ts.models.referenced_module import ReferencedModule

MAX_WEIGHTS = 500_000_000
MAX_MODULES = 10_000


def is_building_skeleton() -> bool:
    """Return whether new tensors are created on the meta device."""
    return torch.get_default_device().type == "meta"


def build_skeleton(build_model: Callable[[], Any]) -> Any:
    """Return the model built on the meta device, or raise `InputError` if it exceeds a size limit."""
    module_count = count(1)

    def check_module_count(*_: Any) -> None:
        if next(module_count) > MAX_MODULES:
            raise InputError(f"The config describes a model of more than {MAX_MODULES:,} layers. Lower its depth.")

    try:
        with (
            register_module_module_registration_hook(check_module_count),
            torch.random.fork_rng(devices=[]),
            torch.device("meta"),
        ):
            skeleton = build_model()
    except InputError:
        raise
    except ValueError as error:  # How layers of torch and transformers refuse inconsistent sizes.
        raise InputError(f"The config describes no model that can be built: {str(error).rstrip('.')}.") from error
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise InputError("The config describes a tensor whose size overflows. Lower its sizes.") from error
    llm_count = sum(count_weights(module) for module in skeleton.modules() if isinstance(module, ReferencedModule))
    if (weight_count := count_weights(skeleton) - llm_count) > MAX_WEIGHTS:
        raise InputError(
            f"The config describes a model of {weight_count:,} weights, but the limit is {MAX_WEIGHTS:,} (an LLM's are "
            "not counted). Lower its width, depth, context or horizon."
        )
    return skeleton


def count_weights(module: nn.Module) -> int:
    """Return the number of elements in the parameters and buffers."""
    return sum(tensor.numel() for tensor in chain(module.parameters(), module.buffers()))
