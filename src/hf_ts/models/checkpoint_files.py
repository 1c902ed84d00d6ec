"""The names of the files in a checkpoint."""

import re

AUTO_MAP_MODULE = "hf_ts_classes"
AUTO_MAP_NAME = f"{AUTO_MAP_MODULE}.py"
CARD_NAME = "README.md"
# Per-series statistics and reference windows. They are training data, so no push uploads this file.
LOCAL_STATE_NAME = "local_state.safetensors"

_WEIGHTS_NAME = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
_ADAPTER_NAMES = ("adapter_config.json", "adapter_model.safetensors")


def is_weights_file(name: str) -> bool:
    """Return whether `name` is the weights file, one of its shards or their index."""
    return bool(_WEIGHTS_NAME.fullmatch(name))


def is_shareable_file(name: str) -> bool:
    """Return whether `name` is a file that describes a model or its PEFT adapter, and so may be uploaded."""
    return name in ("config.json", AUTO_MAP_NAME, *_ADAPTER_NAMES) or is_weights_file(name)
