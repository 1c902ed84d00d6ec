"""The pretrained checkpoints inside the package."""

from os import PathLike, fspath
from pathlib import Path

from hf_ts.validation import check_choice

CHECKPOINT_NAMES = ("base",)


def get_checkpoint_path(name: str = "base") -> str:
    """Return the directory of a checkpoint inside the package, for `AutoModel.from_pretrained`."""
    check_choice("name", name, CHECKPOINT_NAMES)
    return str(Path(__file__).with_name(name))


def resolve_checkpoint(name: str | PathLike) -> str:
    """Return the directory of the packaged checkpoint `name`, unless there is none or `name` is a directory."""
    name = fspath(name)
    return get_checkpoint_path(name) if name in CHECKPOINT_NAMES and not Path(name).is_dir() else name
