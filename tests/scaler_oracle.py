"""SCALER's Algorithm 2 read literally, which the fast path must equal.

It shares the model's weights and its Stage I, and nothing else. Every `Encoding` computes the prototypes anew, and
every step runs the whole sequence through an unmodified transformers decoder with no cache.
"""

import math
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModel

from hf_ts.models.forecast_networks import NetworkInput


class LiteralScaler:
    """For complete windows, without `use_anchor`, adapters or candidates."""

    def __init__(self, model) -> None:
        self.model, self.config, self.network = model, model.config, model.network
        fast = model.network.refiner.llm.model
        self.llm = AutoModel.from_config(deepcopy(fast.config)).eval()
        self.llm.load_state_dict(fast.state_dict(), assign=True)

    def __call__(self, past_values: Tensor) -> Tensor:
        """Map `(batch, context, channels)` to `(batch, horizon, channels)`."""
        network, horizon = self.network, self.config.prediction_length
        mean, std = past_values.mean(1, keepdim=True), past_values.std(1, keepdim=True, correction=0)
        history = (past_values - mean) / std
        side = self.model.preprocess_inputs(past_values).side_features
        inputs = NetworkInput(history, torch.ones_like(history, dtype=torch.bool), side)

        shape = network.shape_forecaster(inputs).forecast.mT.flatten(0, 1)  # line 1
        history_tokens = self.encode(history.mT.flatten(0, 1))
        shape_tokens = [self.encode(shape)]
        block = shape_tokens[0] + network.side_projection(side.flatten(0, 1))[:, None]
        for embedding, decoder in zip(network.scale_embeddings, network.decoders, strict=True):  # line 3
            upsampled = F.interpolate(block.mT, len(embedding), mode="nearest-exact").mT + embedding
            shape_tokens.append(upsampled)
            block = upsampled + self.refine(history_tokens, shape_tokens)
            patches = [block[:, index] @ weight / math.sqrt(len(weight)) for index, weight in enumerate(decoder.weight)]
            forecast = upsample_series(torch.cat(patches, dim=1)[:, -decoder.length :], horizon)
        if self.config.use_shortcuts:
            forecast = forecast + upsample_series(shape, horizon)
        return mean + std * forecast.unflatten(0, (len(history), -1)).mT

    def encode(self, series: Tensor) -> Tensor:
        """Eq. 1 to 3."""
        encoder, length = self.network.encoder, self.config.patch_length
        if self.config.project_prototypes:
            prototypes = encoder.prototypes.projection(self.llm.get_input_embeddings().weight.T).T
            prototypes = prototypes / prototypes.square().mean(1, keepdim=True).sqrt()
        else:
            prototypes = encoder.prototypes.weight
        patches = F.pad(series, (-series.shape[1] % length, 0)).unfold(1, length, length)
        patches = torch.cat([patches, torch.zeros_like(patches)], dim=-1)  # Nothing is missing.
        keys, values = apply_linear(encoder.key_value, prototypes).chunk(2, dim=-1)
        parts = [part.chunk(self.config.encoder_heads, dim=-1) for part in (encoder.query(patches), keys, values)]
        heads = [(q @ k.T / math.sqrt(q.shape[-1])).softmax(-1) @ v for q, k, v in zip(*parts, strict=True)]
        return apply_linear(encoder.output, torch.cat(heads + [patches] * self.config.use_shortcuts, dim=-1))

    def refine(self, history_tokens: Tensor, shape_tokens: list[Tensor]) -> Tensor:
        """Eq. 15, at the positions of the newest block."""
        refiner = self.network.refiner
        sequence = [tokens * refiner.embedding_std for tokens in (history_tokens, *shape_tokens)]
        if self.config.description_ids:
            embeddings = self.llm.get_input_embeddings().weight[self.config.description_ids]
            sequence.insert(0, embeddings.expand(len(history_tokens), -1, -1))
        if self.config.tuning == "prompt":
            sequence.insert(0, refiner.llm.prompt.embedding.weight.expand(len(history_tokens), -1, -1))
        hidden = self.llm(inputs_embeds=torch.cat(sequence, dim=1), use_cache=False).last_hidden_state
        hidden = hidden[:, -shape_tokens[-1].shape[1] :]
        return apply_linear(self.network.readout[1], F.layer_norm(hidden, hidden.shape[-1:]))


def apply_linear(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    return F.linear(inputs, layer.weight, layer.bias)


def upsample_series(values: Tensor, length: int) -> Tensor:
    return F.interpolate(values[:, None], length, mode="linear")[:, 0]
