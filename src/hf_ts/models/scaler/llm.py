"""The pretrained decoder: its source, its trainable weights, and how a checkpoint records it."""

from pathlib import Path
from typing import Any, Self

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING
from transformers.pytorch_utils import Conv1D
from transformers.utils.hub import hf_api, is_offline_mode

from hf_ts.errors import InputError, format_option
from hf_ts.layers.matmul import Linear, linear
from hf_ts.models.checkpoint_io import (
    CURRENT_OPTIONS,
    REPOSITORY_ID,
    LoadOptions,
    read_config_fields,
    read_weights,
    suppress_logging,
    wrap_load_errors,
)
from hf_ts.models.modeling_utils import AUTOMATIC_DEVICE_MAPS
from hf_ts.models.referenced_module import ReferencedModule, compute_checksum
from hf_ts.models.scaler.configuration_scaler import GPT2, LLM_DTYPES, ScalerConfig
from hf_ts.models.size import MAX_MODULES, count_weights, is_building_skeleton
from hf_ts.validation import check_choice

_LORA_MARKER = ".lora_"


class LanguageModel(ReferencedModule):
    """The LLM that a `ScalerConfig` names, truncated to `llm_layers`, with its adapters, prompt and description.

    Attributes:
        commit: The LLM's commit, if it came from the Hub.
        by_reference: Whether a checkpoint stores `commit` instead of the weights that are unchanged.
    """

    def __init__(self, config: ScalerConfig) -> None:
        super().__init__()
        self.source = str(config.llm)
        self.is_local = Path(self.source).is_dir()
        self.tuning = config.tuning
        options = CURRENT_OPTIONS.get()  # Not stored, as it may hold a token.
        remedy = (
            f"Pass a decoder on the Hub or in a directory, such as {GPT2}. A private one needs `hf auth login`, and "
            f"one with its own code or only pickled weights needs {format_option('trust_remote_code')}."
        )
        with (
            suppress_logging(),
            wrap_load_errors(f"The LLM {config.llm or 'in `llm_config`'!r} cannot be loaded", remedy),
        ):
            self.commit = self._resolve_commit(config, options)
            architecture = self._read_architecture(config, options)
            is_pretrained = config.llm_config is None and config.llm_pretrained
            self.by_reference = is_pretrained and self.commit is not None and config.tuning != "full"
            if not self.by_reference and not type(architecture).__module__.startswith("transformers.models."):
                raise ValueError("an LLM with its own code can only be used frozen and from the Hub")
            if not self.by_reference and options.quantization_config is not None:
                raise InputError("`quantization_config` needs a pretrained LLM from the Hub, and `tuning` not 'full'.")
            self.model = self._build_model(architecture, _choose_dtype(config, options), is_pretrained, options)
            self.description_ids = config.description_ids or self._tokenize_description(config, options)
            if config.tuning == "lora":
                _add_lora(self.model, config)
        vocabulary_size = self.model.get_input_embeddings().num_embeddings
        if not all(isinstance(token, int) and 0 <= token < vocabulary_size for token in self.description_ids):
            raise InputError(f"`description_ids` must be tokens of the LLM, from 0 to {vocabulary_size - 1}.")
        self.prompt = _build_soft_prompt(self.model, config.prompt_length) if config.tuning == "prompt" else None
        fuse_operations(self.model)
        self.checksums = self.compute_checksums()
        self.train()

    def freeze(self) -> None:
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(self.tuning == "full" or _LORA_MARKER in name)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The decoder stays in evaluation mode: the cache needs it, and dropout is unwanted."""
        super().train(mode)
        self.model.eval()
        return self

    def compute_checksums(self) -> dict[str, int]:
        if not self.by_reference:
            return {}
        weights = {key: tensor for key, tensor in self.model.state_dict().items() if _LORA_MARKER not in key}
        is_offloaded = hasattr(self.model, "hf_device_map")
        checksums = {}
        for key, tensor in weights.items():
            tensor = load_offloaded_parameter(self.model, key) if tensor.is_meta and is_offloaded else tensor
            checksums[f"model.{key}"] = 0 if tensor.is_meta else compute_checksum([tensor])  # A skeleton has no values.
        return checksums

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Convert the decoder's weights. Adapters and buffers keep their precision, as when `dtype` is loaded."""
        check_choice("dtype", _format_dtype(dtype), LLM_DTYPES)
        if dtype == self.model.dtype:
            return
        # Only a conversion from float32 gives the values that fetching in `dtype` would give.
        unchanged = self.find_unchanged_keys() if self.model.dtype == torch.float32 else set()
        for name, weight in self.model.named_parameters():
            if weight.is_floating_point() and _LORA_MARKER not in name:
                weight.data, weight.grad = weight.data.to(dtype), None
        self.checksums = {key: value for key, value in self.compute_checksums().items() if key in unchanged}

    def record_source(self, config: PreTrainedConfig) -> None:
        if not isinstance(config, ScalerConfig):
            return
        config.llm_dtype = _format_dtype(self.model.dtype)
        config.description_ids = self.description_ids or None
        config.llm_revision = self.commit or config.llm_revision
        if not self.by_reference:
            config.llm_config = self.model.config.to_diff_dict()
        if self.is_local or config.llm_revision is None:
            config.llm = config.llm_revision = None
        if self.tuning == "lora":
            names = [name.partition(_LORA_MARKER)[0] for name in self.model.state_dict() if _LORA_MARKER in name]
            config.lora_target_modules = sorted(set(names)) or None
            config.tuning = "lora" if names else "none"  # PEFT's `merge_and_unload` also merges these adapters.

    @property
    def prefix_length(self) -> int:
        """The number of tokens in `embed_prefix`."""
        return len(self.description_ids) + (0 if self.prompt is None else self.prompt.embedding.num_embeddings)

    def embed_prefix(self, reference: Tensor) -> Tensor:
        """Return the soft prompt and the description, `(1, tokens, width)`, in the dtype and device of `reference`."""
        token_ids = torch.tensor([self.description_ids], dtype=torch.long, device=reference.device)
        embeddings = [self.model.get_input_embeddings()(token_ids)]
        if self.prompt is not None:
            embeddings.insert(0, self.prompt.embedding.weight[None])
        return torch.cat([embedding.to(reference) for embedding in embeddings], dim=1)

    def _resolve_commit(self, config: ScalerConfig, options: LoadOptions) -> str | None:
        if config.llm_config is not None or self.is_local:
            return None
        if not REPOSITORY_ID.fullmatch(self.source):
            raise FileNotFoundError("there is no such directory")
        return (
            hf_api()
            .resolve_revision(
                self.source,
                revision=config.llm_revision,
                token=options.token,
                cache_dir=options.cache_dir,
                local_files_only=options.local_files_only or is_offline_mode(),
            )
            .resolved
        )

    def _get_hub_options(self, options: LoadOptions) -> dict[str, Any]:
        return options.hub_options | {"revision": self.commit}

    def _read_architecture(self, config: ScalerConfig, options: LoadOptions) -> PreTrainedConfig:
        hub_options = self._get_hub_options(options)
        if config.llm_config is None and options.trust_remote_code:
            architecture = AutoConfig.from_pretrained(self.source, trust_remote_code=True, **hub_options)
        else:
            architecture = _build_architecture(config.llm_config or read_config_fields(self.source, **hub_options))
        if config.llm_layers is not None and config.llm_layers < architecture.num_hidden_layers:
            if layer_types := getattr(architecture, "layer_types", None):
                architecture.layer_types = layer_types[: config.llm_layers]
            architecture.num_hidden_layers = config.llm_layers
        return architecture

    def _build_model(
        self, architecture: PreTrainedConfig, dtype: torch.dtype, is_pretrained: bool, options: LoadOptions
    ) -> PreTrainedModel:
        is_trusted = bool(options.trust_remote_code) and is_pretrained
        settings: dict[str, Any] = {"dtype": dtype, "attn_implementation": options.attn_implementation}
        if is_building_skeleton() or not is_pretrained:
            model = AutoModel.from_config(architecture, trust_remote_code=is_trusted, **settings)
            byte_count = count_weights(model) * dtype.itemsize
            if not is_pretrained and byte_count > psutil.virtual_memory().total:
                raise InputError(
                    f"The LLM needs {byte_count / 1e9:,.0f} GB, more than this machine has. Use a smaller one."
                )
            return model
        settings |= {"config": architecture, "output_loading_info": True, "use_kernels": False}
        for name in ("device_map", "max_memory", "offload_folder", "quantization_config"):
            settings[name] = getattr(options, name)
        if options.device_map in AUTOMATIC_DEVICE_MAPS and torch.backends.mps.is_available():
            settings["device_map"] = "cpu"  # The other modules need float64, which MPS does not have.
        hub_options = self._get_hub_options(options)
        if is_trusted:
            model, info = AutoModel.from_pretrained(self.source, trust_remote_code=True, **settings, **hub_options)
        else:
            # Given the tensors, transformers opens no pickle or adapter that the repository may refer to.
            weights = read_weights(self.source, **hub_options)
            with torch.device("meta"):
                expected_count = AutoModel.from_config(architecture).num_parameters()
            # transformers would allocate the missing weights before reporting them.
            if expected_count > sum(weight.numel() for weight in weights.values()):
                raise ValueError("it has fewer weights than its config describes")
            model, info = MODEL_MAPPING[type(architecture)].from_pretrained(
                None, state_dict=weights, ignore_mismatched_sizes=True, **settings
            )
        if invalid := {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}:
            raise ValueError(f"it lacks weights of the shapes that its config describes, such as {min(invalid)}")
        return model

    def _tokenize_description(self, config: ScalerConfig, options: LoadOptions) -> list[int]:
        if not config.description:
            return []
        if config.llm_config is not None:
            raise InputError("An LLM from `llm_config` has no tokenizer for `description`. Pass `description_ids`.")
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            self.source, trust_remote_code=bool(options.trust_remote_code), **self._get_hub_options(options)
        )
        if not (token_ids := tokenizer(config.description)["input_ids"]):
            raise ValueError("it has no tokenizer for `description`")
        return token_ids


def _format_dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_dtype(config: ScalerConfig, options: LoadOptions) -> torch.dtype:
    name = config.llm_dtype if options.dtype in (None, "auto") else _format_dtype(options.dtype)
    check_choice("dtype", name, LLM_DTYPES)
    return getattr(torch, name)


def _build_architecture(fields: dict[str, Any]) -> PreTrainedConfig:
    """Return the config of a decoder that transformers implements, without the fields that can fetch code."""
    if str(fields.get("model_type")) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or fields.get("is_encoder_decoder"):
        raise ValueError(f"its type, {fields.get('model_type')!r}, is not a decoder that transformers implements")
    if fields.get("quantization_config"):
        raise ValueError("it is quantized, and loading it may fetch code")
    if any("layer" in name and isinstance(value, int) and value > MAX_MODULES for name, value in fields.items()):
        raise ValueError(f"it has more than {MAX_MODULES:,} layers")
    excluded = ("auto_map", "attn_implementation", "experts_implementation", "name_or_path", "num_labels")
    return AutoConfig.for_model(**{name: value for name, value in fields.items() if name.lstrip("_") not in excluded})


class _TransposedLinear(Conv1D):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight.T, self.bias)


class _FusedGELU(NewGELUActivation):
    def forward(self, inputs: Tensor) -> Tensor:
        return F.gelu(inputs, approximate="tanh")


def fuse_operations(model: nn.Module) -> None:
    """Replace layer classes by faster equivalents, in place. Weights, names and hooks are unchanged."""
    replacements = {nn.Linear: Linear, Conv1D: _TransposedLinear, NewGELUActivation: _FusedGELU}
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))


def _add_lora(model: PreTrainedModel, config: ScalerConfig) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    default_targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, "all-linear")
    lora_config = LoraConfig(
        r=config.lora_rank,
        lora_alpha=2 * config.lora_rank,
        target_modules=config.lora_target_modules or default_targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    inject_adapter_in_model(lora_config, model)
    for name, weight in model.named_parameters():
        if _LORA_MARKER in name:
            weight.data = weight.data.float()  # Small updates would be rounded away in 16 bits.


def _build_soft_prompt(model: PreTrainedModel, length: int) -> Any:
    from peft import PromptEmbedding, PromptTuningConfig

    word_embeddings = model.get_input_embeddings()
    config = PromptTuningConfig(
        num_virtual_tokens=length,
        token_dim=word_embeddings.embedding_dim,
        num_transformer_submodules=1,
        prompt_tuning_init="SAMPLE_VOCAB",
    )
    return PromptEmbedding(config, word_embeddings)
