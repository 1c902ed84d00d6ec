"""Loading PEFT adapters, with errors where transformers would warn of weights that do not match."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, find_adapter_config_file

from hf_ts.models.checkpoint_io import find_file, suppress_logging, wrap_load_errors

_REMEDY = "Load the base model with the class that was trained, or save the result of `merge_and_unload()` instead."


def read_adapter_config(source: str, **hub_options: Any) -> dict[str, Any] | None:
    """Return the fields of the PEFT config in the directory or Hub repository `source`, or None if it has none."""
    if (path := find_adapter_config_file(source, **hub_options)) is None:
        return None
    if not isinstance(fields := json.loads(Path(path).read_bytes()), dict):
        raise ValueError(f"its {ADAPTER_CONFIG_NAME} is damaged")
    return fields


def load_adapter(model: Any, source: str, **hub_options: Any) -> None:
    """Inject the adapter in `source` into `model`, or raise `InputError` unless every adapter weight is loaded."""
    from peft import PeftConfig

    with suppress_logging(), wrap_load_errors(f"The adapter {source!r} cannot be loaded", _REMEDY):
        if (path := find_file(source, ADAPTER_SAFE_WEIGHTS_NAME, **hub_options)) is None:
            raise FileNotFoundError(f"{ADAPTER_SAFE_WEIGHTS_NAME} is missing, and pickled weights can run code")
        weights = load_file(path)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise ValueError("it has weights that are NaN or infinite")
        config = PeftConfig.from_peft_type(**read_adapter_config(source, **hub_options) or {})
        report = model.load_adapter(peft_config=config, adapter_state_dict=weights, ignore_mismatched_sizes=True)
        if keys := {*report.missing_keys, *report.unexpected_keys, *(key for key, *_ in report.mismatched_keys)}:
            raise ValueError(f"{len(keys)} weights do not match {type(model).__name__}, such as {min(keys)!r}")
