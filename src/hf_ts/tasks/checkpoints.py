"""Loading a checkpoint by name, and saving one without deleting anything that the package did not write."""

import shutil
from os import PathLike
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_ts.checkpoints import resolve_checkpoint
from hf_ts.data.io.output import atomic_directory
from hf_ts.errors import InputError
from hf_ts.models.adapters import read_adapter_config
from hf_ts.models.checkpoint_files import AUTO_MAP_NAME, CARD_NAME, LOCAL_STATE_NAME, is_weights_file
from hf_ts.models.checkpoint_io import read_config_fields, wrap_load_errors
from hf_ts.models.configuration import TimeSeriesConfig
from hf_ts.models.migration import migrate_config
from hf_ts.models.model_card import is_hub_repository, write_model_card
from hf_ts.tasks.run_state import STATE_DIRECTORY_NAME

_HUB_KEYWORDS = ("subfolder", "token", "cache_dir", "local_files_only", "force_download")
# These, and hidden entries such as `.git` and `.DS_Store`, may be in a checkpoint directory. Saving leaves them there.
_PRESERVED_NAMES = (CARD_NAME, "LICENSE", "Thumbs.db", "desktop.ini", "__pycache__", STATE_DIRECTORY_NAME)


def load_config(name: str | PathLike, revision: str | None = None, **load_options: Any) -> TimeSeriesConfig:
    """Return the config of a checkpoint directory or Hub repository, migrated to the current format.

    For a PEFT adapter, it is the config of the adapter's base model.

    Args:
        load_options: Keywords of `from_pretrained`. Those that locate files apply, and the rest are ignored.
    """
    hub_options = {key: value for key, value in load_options.items() if key in _HUB_KEYWORDS}
    remedy = "Name a checkpoint directory, or a Hub repository that you can access."
    with wrap_load_errors(f"The checkpoint {str(name)!r} cannot be opened", remedy):
        fields = migrate_config(_read_fields(resolve_checkpoint(name), revision, hub_options))
        model_type = fields.get("model_type")
        if model_type not in CONFIG_MAPPING or not issubclass(CONFIG_MAPPING[model_type], TimeSeriesConfig):
            raise InputError(f"{str(name)!r} is a {model_type!r} model, not a checkpoint of hf_ts.")
        return CONFIG_MAPPING[model_type](**fields)


def load_model(model_class: Any, name: str | PathLike, **load_options: Any) -> Any:
    """Load `name` with a model class or an Auto class. `load_options` are keywords of its `from_pretrained`."""
    name = resolve_checkpoint(name)
    model = model_class.from_pretrained(name, config=load_config(name, **load_options), **load_options)
    model.require_trained_head()
    return model


def save_checkpoint(model: Any, directory: Path, license: str | None) -> None:
    """Write the checkpoint and its card atomically, replacing only the files of an earlier checkpoint."""
    check_save_directory(directory)
    previous_card = directory / CARD_NAME
    replaced_names = {entry.name for entry in directory.glob("*") if _is_checkpoint_file(entry)}
    with atomic_directory(directory, replaced_names) as staging:
        model.save_pretrained(staging)
        if replaced_names and (staging / ADAPTER_CONFIG_NAME).exists():
            raise InputError(
                f"{directory} holds a full checkpoint, which this PEFT adapter may depend on. Choose another path."
            )
        card = staging / CARD_NAME
        card.unlink(missing_ok=True)
        if previous_card.exists():
            shutil.copyfile(previous_card, card)
        if not write_model_card(model, staging, license):
            card.unlink()


def check_save_directory(directory: Path) -> None:
    """Require that `directory` is new, or holds only an earlier checkpoint and entries that saving preserves."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise InputError(f"{directory} is a file, but a checkpoint is a directory. Choose another path.")
    for entry in sorted(directory.iterdir()):
        if not (entry.name.startswith(".") or entry.name in _PRESERVED_NAMES or _is_checkpoint_file(entry)):
            raise InputError(
                f"{directory} holds {entry.name!r}, which is not part of a checkpoint. Save into a new or empty "
                "directory, or into one that holds only a checkpoint."
            )


def is_forecaster(config: Any) -> bool:
    """Return whether `config` is that of a forecasting model, as opposed to an encoder or another task's model."""
    return not config.architectures or any(name.endswith("ForPrediction") for name in config.architectures)


def require_trained_encoder(config: Any) -> None:
    """Raise `InputError` if the encoder that `config` describes still has its random initial weights."""
    if not getattr(config, "encoder_is_trained", True):
        raise InputError(
            "This classifier uses only ROCKET features, so its encoder was never trained. "
            "Pre-train an encoder with `hf-ts pretrain` or `Embedder.fit`."
        )


def _read_fields(source: str, revision: str | None, hub_options: dict[str, Any]) -> dict[str, Any]:
    try:
        return read_config_fields(source, revision=revision, **hub_options)
    except OSError:
        could_be_adapter = Path(source).is_dir() or is_hub_repository(source)
        if not (could_be_adapter and (adapter := read_adapter_config(source, revision=revision, **hub_options))):
            raise
    return read_config_fields(str(adapter.get("base_model_name_or_path")), **hub_options | {"subfolder": ""})


def _is_checkpoint_file(path: Path) -> bool:
    """Other libraries use the same file names, so they count only in a directory that has our `auto_map` module."""
    has_known_name = path.name in ("config.json", AUTO_MAP_NAME, LOCAL_STATE_NAME) or is_weights_file(path.name)
    return has_known_name and path.is_file() and path.with_name(AUTO_MAP_NAME).exists()
