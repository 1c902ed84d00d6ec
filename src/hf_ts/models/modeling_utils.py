"""The base of every model: strict loading, freezing, and checkpoints that the Auto classes open."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_ts.errors import InputError, format_option
from hf_ts.layers.exportable_operators import use_exportable_operators
from hf_ts.models import registry
from hf_ts.models.checkpoint_files import AUTO_MAP_MODULE, AUTO_MAP_NAME, LOCAL_STATE_NAME
from hf_ts.models.checkpoint_io import LoadOptions, suppress_logging, use_load_options
from hf_ts.models.configuration import TimeSeriesConfig, iterate_configs
from hf_ts.models.hidden_states import accept_output_hidden_states
from hf_ts.models.hub import push_checkpoint
from hf_ts.models.loading import LoadRequest, Location, load_checkpoint
from hf_ts.models.referenced_module import ReferencedModule, compute_checksum
from hf_ts.models.size import build_skeleton, is_building_skeleton

AUTOMATIC_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
# Keywords of transformers that cannot change the result: loading always memory-maps safetensors, and runs no code.
_INERT_KEYWORDS = ("code_revision", "low_cpu_mem_usage", "proxies", "use_safetensors", "weights_only")
_PUSH_KEYWORDS = ("private", "license", "token", "commit_message", "commit_description", "revision", "create_pr")


class TimeSeriesModel(PreTrainedModel):
    """The base of every model. A subclass ends its `__init__` with `self.post_init()`.

    A module at any depth that has frozen weights defines `freeze(self)`, which `post_init` calls. A class that reads
    only a part of a checkpoint lists patterns for the rest in `_keys_to_ignore_on_load_unexpected`.
    """

    config: Any
    config_class = TimeSeriesConfig
    main_input_name = "past_values"
    accepts_loss_kwargs = False
    supports_gradient_checkpointing = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            cls.forward = accept_output_hidden_states(use_exportable_operators(cls.forward))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        config = args[0] if args else kwargs.get("config")
        if isinstance(config, PreTrainedConfig) and not isinstance(config, cls.config_class):
            raise InputError(
                f"`config` is a {type(config).__name__}, but {cls.__name__} requires a {cls.config_class.__name__}."
            )
        if (args or kwargs) and not is_building_skeleton():  # Copying a model passes no arguments.
            build_skeleton(lambda: cls(*args, **kwargs))
        return super().__new__(cls)

    def initialize_weights(self) -> None:
        """Keep the constructors' values. transformers would overwrite zero-initialized layers and a nested LLM."""

    def post_init(self) -> None:
        super().post_init()
        for module in self.modules():
            if hasattr(module, "freeze"):
                module.freeze()
        for prefix, module in self.named_modules():
            if prefix and (device_map := getattr(module, "hf_device_map", None)):
                # With this attribute, `Trainer` and pipelines do not move the model.
                self.hf_device_map = {f"{prefix}.{name}": device for name, device in device_map.items()}
        # `Trainer` reads this when it resumes, to tell omitted weights from missing ones.
        modules = self._get_referenced_modules()
        self._keys_to_ignore_on_save = {f"{name}.{key}" for name in modules for key in modules[name].checksums}
        if self.config.untrained_checksum is not None:
            self.register_forward_hook(_check_inference)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Under a PEFT adapter, running statistics stay fixed, since the adapter omits them."""
        super().train(mode)
        if getattr(self, "peft_config", None):
            for name in dict(self.named_buffers()):
                owner, _, buffer_name = name.rpartition(".")
                if buffer_name.startswith("running_") and "modules_to_save" not in name:
                    self.get_submodule(owner).training = False  # Unlike `eval`, this leaves submodules unchanged.
        return self

    def _get_referenced_modules(self) -> dict[str, ReferencedModule]:
        return {name: module for name, module in self.named_modules() if isinstance(module, ReferencedModule)}

    def get_referenced_keys(self) -> set[str]:
        """Return the `state_dict` keys that a checkpoint omits: frozen, unchanged weights of an LLM from the Hub."""
        modules = self._get_referenced_modules()
        unchanged = {f"{name}.{key}" for name, module in modules.items() for key in module.find_unchanged_keys()}
        # `Trainer` loads a checkpoint over the current weights, so it needs every weight that training may change.
        return unchanged - {name for name, weight in self.named_parameters() if weight.requires_grad}

    def get_local_state(self) -> dict[str, Tensor]:
        """Return tensors that reveal training data. They are saved in a separate file, which is never uploaded."""
        return {}

    def load_local_state(self, state: dict[str, Tensor]) -> None:
        """Restore the result of `get_local_state`. `state` is empty for a checkpoint without that file."""

    def mark_head_untrained(self) -> None:
        """Refuse inference until a weight has changed."""
        self.config.untrained_checksum = self._compute_own_checksum()
        self.register_forward_hook(_check_inference)

    def has_trained_head(self) -> bool:
        """Return False if `from_pretrained` initialized a new head and no weight has changed since."""
        if (checksum := self.config.untrained_checksum) is not None and checksum != self._compute_own_checksum():
            self.config.untrained_checksum = None
        return self.config.untrained_checksum is None

    def require_trained_head(self) -> None:
        """Raise `InputError` unless `has_trained_head`."""
        if not self.has_trained_head():
            raise InputError(
                f"{self.name_or_path!r} has no trained head for {type(self).__name__}. Pass a checkpoint of this task, "
                f"or train the head: with a `Trainer`, or from the encoder with {format_option('init')}."
            )

    def _compute_own_checksum(self) -> int:
        prefixes = tuple(f"{name}." for name in self._get_referenced_modules())
        return compute_checksum(tensor for key, tensor in self.state_dict().items() if not key.startswith(prefixes))

    def apply_device_map(self, device_map: Any) -> Self:
        """Move every module but an LLM, which was dispatched as it was loaded, to the main device of `device_map`."""
        if isinstance(device_map, dict):
            device_map = next((device for device in device_map.values() if device not in ("cpu", "disk")), "cpu")
        if device_map in AUTOMATIC_DEVICE_MAPS:
            device_map = "cuda" if torch.cuda.is_available() else "cpu"  # MPS has no float64.
        if not hasattr(self, "hf_device_map"):
            return self.to(device_map)
        dispatched = {module for llm in self._get_referenced_modules().values() for module in llm.modules()}
        for module in set(self.modules()) - dispatched:
            module._apply(lambda tensor: tensor.to(device_map), recurse=False)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply a dtype conversion to an LLM alone, as `dtype` does on loading, and a device move to every module.

        `to`, `half`, `bfloat16` and their calls on a parent module all reach this method. The other weights and the
        float64 statistics need their precision.
        """
        conversions = [(dtype, fn(torch.empty(0, dtype=dtype)).dtype) for dtype in (torch.float32, torch.float64)]
        if (dtype := next((new for old, new in conversions if new != old), None)) is None:
            return super()._apply(fn, recurse)
        for module in self._get_referenced_modules().values():
            module.cast_weights(dtype)
        return super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).device), recurse)

    def _replicate_for_data_parallel(self) -> Self:
        raise InputError(
            "`nn.DataParallel` is not supported. Use `TimeSeriesTrainingArguments` or CUDA_VISIBLE_DEVICES to train on "
            "one GPU, or `accelerate launch` to train on several."
        )

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoModel") -> None:
        """Do nothing, as in `TimeSeriesConfig`."""

    def save_pretrained(
        self, save_directory: str | PathLike, is_main_process: bool = True, *, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Write the checkpoint to `save_directory`.

        Args:
            push_to_hub: Then upload the checkpoint to `repo_id`, by default the directory's name, with the keywords of
                `push_to_hub`. No other file in the directory is uploaded.
            kwargs: As in transformers. With the keyword `state_dict`, which the stock `Trainer` passes before it
                uploads the whole directory, the local state is not written.
        """
        directory = Path(save_directory)
        is_adapter = getattr(self, "_hf_peft_config_loaded", False)
        if directory.is_file():
            raise InputError(f"{fspath(directory)!r} is a file, but a checkpoint is a directory. Pass another path.")
        if (directory / ADAPTER_CONFIG_NAME).exists() and not is_adapter:
            raise InputError(
                f"{fspath(directory)!r} holds a PEFT adapter, which loading would apply to this model again. "
                "Save to another directory."
            )
        if getattr(self, "peft_config", None) and not is_adapter:
            raise InputError(
                "`get_peft_model` has added an adapter to this model, whose checkpoint could then not be loaded. Save "
                "the `PeftModel` that it returned, or the result of its `merge_and_unload()`."
            )
        repo_id = kwargs.pop("repo_id", directory.resolve().name)
        push_options = {name: kwargs.pop(name) for name in _PUSH_KEYWORDS if name in kwargs}
        self.has_trained_head()  # Clears an outdated `untrained_checksum`.
        self._keys_to_ignore_on_save = self.get_referenced_keys()
        is_writer = self.should_save_on_this_rank(is_main_process)
        replaces_weights = is_writer and not is_adapter and kwargs.get("variant") is None
        if replaces_weights:
            (directory / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
        live_config, self.config = self.config, self._build_saved_config()
        try:
            with suppress_logging():
                super().save_pretrained(directory, is_main_process, **kwargs | {"save_original_format": False})
        finally:
            self.config = live_config
        if not is_writer:
            return
        if replaces_weights and (directory / SAFE_WEIGHTS_INDEX_NAME).exists():
            (directory / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)  # It would be loaded instead of the new shards.
        if not is_adapter:
            (directory / AUTO_MAP_NAME).write_text(_format_imports(self._get_auto_map().values()))
            if "state_dict" not in kwargs and (state := self.get_local_state()):
                save_file({key: tensor.contiguous() for key, tensor in state.items()}, directory / LOCAL_STATE_NAME)
            else:
                (directory / LOCAL_STATE_NAME).unlink(missing_ok=True)  # It belongs to the replaced weights.
        if push_to_hub:
            self.push_to_hub(repo_id, **push_options, **kwargs)

    def _get_auto_map(self) -> dict[str, type]:
        config_class = type(self.config)
        classes = registry.get_method(self.config).get_auto_classes(config_class)
        return {"AutoConfig": config_class} | {auto.__name__: target for auto, target in classes.items()}

    def _build_saved_config(self) -> PreTrainedConfig:
        """Return a copy of the config without local paths, which records the source of each LLM."""
        saved = deepcopy(self.config)
        saved.auto_map = {auto: f"{AUTO_MAP_MODULE}.{target.__name__}" for auto, target in self._get_auto_map().items()}
        for config in iterate_configs(saved):
            config.name_or_path = ""
            for module in self._get_referenced_modules().values():
                module.record_source(config)
        return saved

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the checkpoint and its card, privately unless `private=False`. See `push_checkpoint` for `options`."""
        return push_checkpoint(self, repo_id, **options)

    @classmethod
    def select_class(cls, config: PreTrainedConfig) -> Any:
        """Return the class that `from_pretrained` builds for a checkpoint with `config`."""
        return cls

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | PathLike,
        *,
        config: PreTrainedConfig | None = None,
        revision: str | None = None,
        subfolder: str = "",
        key_mapping: dict[str, str] | None = None,
        ignore_mismatched_sizes: bool = False,
        output_loading_info: bool = False,
        adapter_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Load a checkpoint, or a PEFT adapter and its base model, in evaluation mode, or raise `InputError`.

        A task model of a method with an encoder opens that method's other checkpoints with a new head. Inference then
        raises `InputError` until the model is trained.

        Args:
            key_mapping: A replacement for each regular expression, applied to the names of the checkpoint's weights.
            ignore_mismatched_sizes: Initialize weights whose shapes the config changes. They count as a new head.
            output_loading_info: Also return the keys that were newly initialized.
            kwargs: Fields of `LoadOptions`, or new values for fields of the config.
        """
        if "torch_dtype" in kwargs:
            kwargs.setdefault("dtype", kwargs.pop("torch_dtype"))
        load_options = {field.name: kwargs.pop(field.name) for field in fields(LoadOptions) if field.name in kwargs}
        changes = {key: value for key, value in kwargs.items() if key not in _INERT_KEYWORDS and key[0] != "_"}
        request = LoadRequest(cls, config, changes, key_mapping or {}, ignore_mismatched_sizes)
        adapter = None
        if adapter_kwargs and (adapter_path := adapter_kwargs.get("_adapter_model_path")) is not None:
            adapter = Location(
                fspath(adapter_path), adapter_kwargs.get("revision"), adapter_kwargs.get("subfolder", "")
            )
        with suppress_logging(), use_load_options(**load_options) as options:
            location = Location(fspath(pretrained_model_name_or_path), revision, subfolder)
            model, info = load_checkpoint(request, location, adapter)
        if load_options.get("quantization_config") is not None and not model._get_referenced_modules():
            raise InputError(f"`quantization_config` applies to an LLM, but this {cls.__name__} has none.")
        model = (model if options.device_map is None else model.apply_device_map(options.device_map)).eval()
        return (model, info) if output_loading_info else model


def _check_inference(model: TimeSeriesModel, inputs: Any, output: Any) -> None:
    """Require a trained head for a forward pass in evaluation mode that computes no loss."""
    if not model.training and getattr(output, "loss", None) is None:
        model.require_trained_head()


def _format_imports(classes: Iterable[type]) -> str:
    """Return source code that imports `classes`. This package's come from its top level, which is stable."""
    modules = {each.__name__: "hf_ts" if each.__module__.startswith("hf_ts.") else each.__module__ for each in classes}
    return "".join(
        f"from {module} import {', '.join(sorted(name for name in modules if modules[name] == module))}\n"
        for module in sorted(set(modules.values()))
    )
