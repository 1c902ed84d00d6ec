"""Refiners (G in Eq. 15): embeddings in, embeddings out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_ts.backbones import BackboneConfig
from hf_ts.backbones.attention import TransformerBlock
from hf_ts.errors import InputError
from hf_ts.models.scaler.configuration_scaler import ScalerConfig
from hf_ts.models.scaler.llm import LanguageModel

# Takes the next `(series, tokens, width)` block and returns the refiner's output at its positions.
type RefinementStep = Callable[[Tensor], Tensor]


class Refiner(nn.Module):
    """The base of refiners. It is the identity function, which is `refiner="none"`.

    Attributes:
        cost: Activations that a token needs in inference.
    """

    def __init__(self, width: int, cost: int) -> None:
        super().__init__()
        self.width = width
        self.cost = cost

    def get_word_embeddings(self) -> Tensor | None:
        """Return W of Eq. 2, `(words, width)`."""
        return None

    def forward(self, tokens: Tensor) -> Tensor:
        """Map a whole sequence, `(series, tokens, width)`, to outputs of the same shape."""
        return tokens

    def prefill(self, context: Tensor, num_candidates: int = 1) -> RefinementStep:
        """Process the `(series, tokens, width)` context and return the function that refines each block.

        Blocks have `num_candidates` consecutive rows for each series.
        """
        sequence = [context.repeat_interleave(num_candidates, dim=0)]

        def refine_block(block: Tensor) -> Tensor:
            sequence.append(block)
            return self(torch.cat(sequence, dim=1))[:, -block.shape[1] :]

        return refine_block


def _build_encoder(width: int, depth: int) -> nn.Sequential:
    config = BackboneConfig(width=width, ffn_width=2 * width, num_heads=4 if width % 4 == 0 else 1)
    return nn.Sequential(*(TransformerBlock(config) for _ in range(depth)), nn.LayerNorm(width))


class PatchTSTRefiner(Refiner):
    """PatchTST's encoder: attention in both directions among patch tokens with learned positions."""

    def __init__(self, width: int, depth: int, num_tokens: int) -> None:
        super().__init__(width, 12 * width)
        self.positions = nn.Parameter(0.02 * torch.randn(num_tokens, width))
        self.encoder = _build_encoder(width, depth)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.encoder(tokens + self.positions[: tokens.shape[1]])


class InvertedRefiner(Refiner):
    """iTransformer on the sequence of embeddings: each coordinate is a variate, and attention runs across them."""

    def __init__(self, width: int, depth: int, num_tokens: int) -> None:
        super().__init__(width, 12 * width * (1 + width // num_tokens))
        self.layers = nn.Sequential(
            nn.Linear(num_tokens, width), _build_encoder(width, depth), nn.Linear(width, num_tokens)
        )
        self.num_tokens = num_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        return self.layers(F.pad(tokens.mT, (0, self.num_tokens - length))).mT[:, :length]


class _CacheFilled(Exception):
    """Raised to abort a forward pass whose outputs are unused."""


class _PrefillCache(DynamicCache):
    """Aborts a pass once `stop_at_layer` has stored its keys and values, which skips the rest of that layer."""

    stop_at_layer: int | None = None

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        stored = super().update(keys, values, layer_idx, *args, **kwargs)
        if layer_idx == self.stop_at_layer:
            raise _CacheFilled
        return stored


class LLMRefiner(Refiner):
    """A decoder with a key-value cache, so that it processes each token once."""

    embedding_std: Tensor

    def __init__(self, config: ScalerConfig, num_tokens: int) -> None:
        llm = LanguageModel(config)
        width, layers = llm.model.get_input_embeddings().embedding_dim, llm.model.config.num_hidden_layers
        super().__init__(width, (12 + 2 * layers) * width)
        self.llm = llm
        self.register_buffer(
            "embedding_std", self.get_word_embeddings().detach()[::64].float().std().to(torch.empty(0))
        )
        token_count = num_tokens + llm.prefix_length
        max_positions = getattr(llm.model.config, "max_position_embeddings", None)
        if max_positions is not None and token_count > max_positions:
            raise InputError(
                f"This context and horizon make {token_count} tokens, but the LLM has {max_positions} positions. "
                f"Shorten `context_length`, or lengthen `patch_length` from {config.patch_length}."
            )

    def get_word_embeddings(self) -> Tensor:
        embedding = self.llm.model.get_input_embeddings()
        with align_module_device(embedding):  # A device map may have offloaded them.
            return embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        embeddings = tokens * self.embedding_std
        embeddings = torch.cat([self.llm.embed_prefix(embeddings).expand(len(tokens), -1, -1), embeddings], dim=1)
        with self._checkpoint_layers():
            return self._run_decoder(embeddings, None)[:, -tokens.shape[1] :]

    def prefill(self, context: Tensor, num_candidates: int = 1) -> RefinementStep:
        if torch.is_grad_enabled() and self.llm.model.is_activation_checkpointing:
            return super().prefill(context, num_candidates)  # Recomputation would append to the cache twice.
        cache = _PrefillCache(config=self.llm.model.config)
        if self.llm.prefix_length:
            self._fill_cache(self.llm.embed_prefix(context), cache, len(context))
        self._fill_cache(context * self.embedding_std, cache, num_candidates)
        return lambda block: self._run_decoder(block * self.embedding_std, cache)

    def _fill_cache(self, embeddings: Tensor, cache: _PrefillCache, repeat_count: int) -> None:
        length = cache.get_seq_length() + embeddings.shape[1]
        cache.stop_at_layer = self.llm.model.config.num_hidden_layers - 1
        with suppress(_CacheFilled):
            self._run_decoder(embeddings, cache)
        cache.stop_at_layer = None
        if cache.get_seq_length() != length:
            raise InputError(f"The LLM {self.llm.source!r} keeps no key-value cache. Use a decoder such as GPT-2.")
        if repeat_count > 1:
            cache.batch_repeat_interleave(repeat_count)

    def _run_decoder(self, embeddings: Tensor, cache: _PrefillCache | None) -> Tensor:
        model = self.llm.model
        output = model(inputs_embeds=embeddings.to(model.dtype), cache=cache, use_cache=cache is not None)
        return output.last_hidden_state.to(embeddings)

    @contextmanager
    def _checkpoint_layers(self) -> Iterator[None]:
        """Apply activation checkpointing to the marked layers. transformers does so only in training mode."""
        layers = [each for each in self.llm.model.modules() if isinstance(each, GradientCheckpointingLayer)]
        forwards = {layer: layer.forward for layer in layers if layer.gradient_checkpointing}
        for layer, forward in forwards.items():
            layer.forward = partial(layer._gradient_checkpointing_func, forward)
        try:
            yield
        finally:
            for layer, forward in forwards.items():
                layer.forward = forward


def build_refiner(config: ScalerConfig, num_tokens: int) -> Refiner:
    """Return the refiner that `config.refiner` names, for sequences of at most `num_tokens`."""
    if config.refiner == "llm":
        return LLMRefiner(config, num_tokens)
    if config.refiner == "none":
        return Refiner(config.refiner_width, 4 * config.refiner_width)
    refiner_class = PatchTSTRefiner if config.refiner == "patchtst" else InvertedRefiner
    return refiner_class(config.refiner_width, config.refiner_depth, num_tokens)
