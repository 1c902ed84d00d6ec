"""The interface that every backbone has."""

from torch import Tensor, nn

from hf_ts.backbones.configuration import BackboneConfig


class Backbone(nn.Module):
    """Maps a window to tokens, with no normalization and no head.

    No weight depends on the number of channels, so a checkpoint transfers to data with other channels. Tensors that
    are not learned are persistent buffers or are computed in `forward`, as loading builds modules on the meta device.

    Attributes:
        num_tokens: Tokens per channel. If there are several, they are in time order and cover the window evenly.
        width: Size of a token.
        mixes_channels: Whether one channel's tokens depend on the other channels.
    """

    num_tokens: int
    mixes_channels = False

    def __init__(self, config: BackboneConfig, context_length: int) -> None:
        super().__init__()
        self.width = config.width
        self.context_length = context_length

    def forward(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        """Map `(batch, context, channels)` to `(batch, channels, tokens, width)`. A missing value is 0."""
        raise NotImplementedError

    def encode_conditioned(self, values: Tensor, observed_mask: Tensor, condition: Tensor) -> Tensor:
        """Return `forward`'s tokens, conditioned on a `(batch, channels, width)` embedding of each channel."""
        return self(values, observed_mask) + condition[:, :, None]
