"""Batches of cases: one window for each case, and its label in training."""

from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from hf_ts.data.series import SeriesSet
from hf_ts.data.windows import Batch, Windows

_BATCH_CELLS = 2**17


def build_case_windows(series: SeriesSet, context_length: int) -> Windows:
    """Return one window for each case, which ends at the case's last step."""
    return Windows(series, context_length, 0, series.lengths, series.lengths + 1)


def compute_case_batch_size(context_length: int, num_channels: int) -> int:
    """Return the number of cases in an inference batch."""
    return max(1, _BATCH_CELLS // (context_length * num_channels))


@dataclass
class LabeledCases:
    """A dataset for `TimeSeriesTrainer`, with one window and one label index for each case."""

    windows: Windows
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> Self:
        moved = copy(self)
        moved.windows = self.windows.to(device)
        return moved

    def sample(self, generator: np.random.Generator, size: int) -> Batch:
        return self.gather_batch(generator.integers(len(self), size=size))

    def gather_batch(self, indices: np.ndarray) -> Batch:
        batch = self.windows.gather_batch(indices)
        return batch | {"labels": torch.as_tensor(self.labels[indices], device=batch["past_values"].device)}
