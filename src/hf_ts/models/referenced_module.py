"""Modules whose weights a checkpoint refers to instead of storing, and the checksums that detect changes to them."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_SIZE = 2**18


class ReferencedModule(nn.Module):
    """A module with weights from another repository, which its constructor fetches.

    Attributes:
        checksums: The checksum of each fetched weight, by `state_dict` key, if a checkpoint may omit it.
    """

    checksums: dict[str, int]

    def compute_checksums(self) -> dict[str, int]:
        """Return the current values of `checksums`."""
        raise NotImplementedError

    def find_unchanged_keys(self) -> set[str]:
        """Return the keys of fetched weights that neither training, a merged adapter nor an edit has changed."""
        return {key for key, _ in self.compute_checksums().items() & self.checksums.items()}

    def record_source(self, config: PreTrainedConfig) -> None:
        """Write into `config`, if it describes this module, the fields that rebuild the module on any machine."""
        raise NotImplementedError

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Convert the fetched weights to `dtype`."""
        raise NotImplementedError


def compute_checksum(tensors: Iterable[Tensor]) -> int:
    """Return a checksum of the tensors' bits that is equal on every device, without copying them to the CPU."""
    sums = []
    for tensor in tensors:
        bits = tensor.detach().flatten().contiguous().view(_INTEGER_DTYPES[tensor.element_size()])
        # Weighted by position, so that a permutation changes the sum. Integer overflow wraps around.
        positions = torch.arange(1, min(len(bits), _CHUNK_SIZE) + 1, device=bits.device)
        sums += torch.stack([(chunk * positions[: len(chunk)]).sum() for chunk in bits.split(_CHUNK_SIZE)]).tolist()
    return zlib.crc32(repr(sums).encode())
