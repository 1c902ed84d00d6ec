"""Multi-head attention with a replaceable attention function, and the Transformer block around it."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.errors import InputError

# Maps queries, keys and values, each `(batch, heads, tokens, head_width)`, to one output for each query.
AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class MultiHeadAttention(nn.Module):
    def __init__(
        self, config: BackboneConfig, attention_function: AttentionFunction = F.scaled_dot_product_attention
    ) -> None:
        super().__init__()
        if config.width % config.num_heads:
            raise InputError(f"`num_heads` is {config.num_heads}, but it must divide `width`, which is {config.width}.")
        self.num_heads = config.num_heads
        self.mechanism = attention_function
        self.query = nn.Linear(config.width, config.width)
        self.key_value = nn.Linear(config.width, 2 * config.width)
        self.output = nn.Linear(config.width, config.width)

    def forward(self, tokens: Tensor, memory: Tensor | None = None) -> Tensor:
        """Attend from `(batch, tokens, width)` to `memory`, which defaults to `tokens`."""
        projections = (self.query(tokens), *self.key_value(tokens if memory is None else memory).chunk(2, dim=-1))
        heads = (projection.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for projection in projections)
        return self.output(self.mechanism(*heads).transpose(1, 2).flatten(2))


def build_feed_forward(config: BackboneConfig) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(config.width, config.ffn_width), nn.GELU(), nn.Linear(config.ffn_width, config.width)
    )


class TransformerBlock(nn.Module):
    """Self-attention, then a feed-forward layer, on `(batch, tokens, width)`.

    Each is a residual branch that normalizes its own input, so a stack of blocks ends with a `LayerNorm` of its own.
    """

    def __init__(
        self, config: BackboneConfig, attention_function: AttentionFunction = F.scaled_dot_product_attention
    ) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = MultiHeadAttention(config, attention_function)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = build_feed_forward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.dropout(self.attention(self.attention_norm(tokens)))
        return tokens + self.dropout(self.feed_forward(self.feed_forward_norm(tokens)))
