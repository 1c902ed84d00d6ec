"""The config that names a backbone and its size."""

from typing import Any

from transformers import PreTrainedConfig

from hf_ts.validation import check_range


class BackboneConfig(PreTrainedConfig):
    """A network from the registry in `hf_ts.backbones`. Each backbone reads the fields that apply to it.

    Args:
        name: A built-in backbone, or one that was passed to `register_backbone`.
        width: Size of a token.
        depth: Number of blocks.
        ffn_width: Hidden size of a block's feed-forward part.
        num_heads: Attention heads; must divide `width`.
        patch_length: Time steps in a token, for backbones that use patches.
        moving_average: Window that splits trend from season in TimeMixer and Autoformer.
        dropout: Dropout inside the blocks.
        memory: The MLP multiplies a value of age `t` by `1 / (1 + (t / memory) ** 2)`, which reduces overfitting to the
            distant past. None disables this.
    """

    model_type = "hf_ts_backbone"

    name: str = "mlp"
    width: int = 128
    depth: int = 2
    ffn_width: int = 256
    num_heads: int = 4
    patch_length: int = 16
    moving_average: int = 25
    dropout: float = 0.0
    memory: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        for field in ("width", "ffn_width", "num_heads", "patch_length", "moving_average"):
            check_range(field, getattr(self, field), 1)
        check_range("depth", self.depth, 0)
        check_range("dropout", self.dropout, 0.0, 0.99)
        if self.memory is not None:
            check_range("memory", self.memory, 0)
