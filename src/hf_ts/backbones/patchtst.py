"""PatchTST (Nie et al., 2023), on the encoder that transformers ships."""

from torch import Tensor
from transformers.models.patchtst.modeling_patchtst import PatchTSTConfig, PatchTSTEncoder

from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.layers.patching import count_patches, cut_patches_with_mask


class PatchTST(Backbone):
    """Self-attention over each channel's patches, which do not overlap."""

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__(config, context_length)
        self.patch_length = config.patch_length
        self.num_tokens = count_patches(context_length, config.patch_length)
        encoder_config = PatchTSTConfig(
            num_input_channels=1,  # Channels are folded into the batch, so their number is not fixed.
            patch_length=2 * config.patch_length,  # A patch's values and its mask.
            patch_stride=2 * config.patch_length,
            context_length=2 * config.patch_length * self.num_tokens,
            d_model=config.width,
            ffn_dim=config.ffn_width,
            num_hidden_layers=config.depth,
            num_attention_heads=config.num_heads,
            norm_type="layernorm",  # Batch statistics would differ between a student and its averaged teacher.
            positional_encoding_type="sincos",
            path_dropout=config.dropout,
            attn_implementation="sdpa",
        )
        self.encoder = PatchTSTEncoder(encoder_config, self.num_tokens)
        # Train the positional encoding too, because loading would unfreeze a frozen one.
        self.encoder.requires_grad_(True)

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        patches = cut_patches_with_mask(values, observed_mask, self.patch_length)
        tokens = self.encoder(patches[:, None]).last_hidden_state
        return tokens.view(values.shape[0], -1, self.num_tokens, self.width)
