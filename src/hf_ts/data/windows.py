"""Batches of windows, gathered from series that are stored once."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hf_ts.data.series import SeriesSet, compute_offsets

type Batch = dict[str, Tensor]


class Windows:
    """Windows around origins. An origin is the position, within its series, of the first step after the context.

    Range `i` holds the origins `first[i] <= origin < stop[i]` of series `series_index[i]`. Steps outside a series are
    NaN, so nothing leaks from its neighbors, and `series.head(...)` hides a held-out tail.

    Args:
        prediction_length: Steps of `future_values`; at 0 a batch has only the past.
        series_index: Defaults to one range for each series.
        split_channels: Make each channel a window of its own, for models that treat channels alike.
        balanced: Make `sample` draw each range equally often, however many origins it has.
        loss_scale: `(series, channels)` units of error, passed on with each batch.
    """

    def __init__(
        self,
        series: SeriesSet,
        context_length: int,
        prediction_length: int,
        first: np.ndarray,
        stop: np.ndarray,
        *,
        series_index: np.ndarray | None = None,
        split_channels: bool = False,
        balanced: bool = False,
        loss_scale: np.ndarray | None = None,
    ) -> None:
        nonempty_mask = stop > first
        self.series = series
        self.context_length = context_length
        self.prediction_length = prediction_length
        self.series_index = (np.arange(len(series)) if series_index is None else series_index)[nonempty_mask]
        self.first, self.stop = first[nonempty_mask], stop[nonempty_mask]
        self.split_channels = split_channels
        self.balanced = balanced
        self.loss_scale = loss_scale
        self._windows_per_origin = series.num_channels if split_channels else 1
        self._bounds = compute_offsets((stop - first)[nonempty_mask]) * self._windows_per_origin
        self._subset_indices: np.ndarray | None = None
        self._values = _view_as_tensor(series.values)
        self._covariates = None if series.covariates is None else _view_as_tensor(series.covariates)

    def __len__(self) -> int:
        return int(self._bounds[-1]) if self._subset_indices is None else len(self._subset_indices)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        """Return one window: the tensors of `batch` without their first dimension."""
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        """Return several windows from one gather. A `DataLoader` calls this instead of `__getitem__`."""
        batch = self.gather_batch(np.asarray(indices))
        return [dict(zip(batch, tensors, strict=True)) for tensors in zip(*batch.values(), strict=True)]

    def to(self, device: torch.device) -> Self:
        """Return the same windows, gathered on `device`."""
        moved = copy(self)
        moved._values = self._values.to(device)
        moved._covariates = None if self._covariates is None else self._covariates.to(device)
        return moved

    def subsample(self, count: int) -> Self:
        """Return a fixed random subset of at most `count`. A regular stride would alias the season or the channels."""
        if len(self) <= count:
            return self
        subset = copy(self)
        indices = np.sort(np.random.default_rng(0).choice(len(self), count, replace=False, shuffle=False))
        subset._subset_indices = indices if self._subset_indices is None else self._subset_indices[indices]
        return subset

    def split_periods(self, count: int) -> list[Windows]:
        """Return `count` sets of windows, which split every range of origins into consecutive intervals."""
        edges = [self.first + (self.stop - self.first) * part // count for part in range(count + 1)]
        shared = {name: getattr(self, name) for name in ("series_index", "split_channels", "balanced", "loss_scale")}
        return [
            Windows(self.series, self.context_length, self.prediction_length, *pair, **shared)
            for pair in pairwise(edges)
        ]

    def sample(self, generator: np.random.Generator, size: int) -> Batch:
        """Return a batch of `size` windows, drawn with replacement."""
        if not self.balanced or self._subset_indices is not None:
            return self.gather_batch(generator.integers(len(self), size=size))
        ranges = generator.integers(len(self.first), size=size)
        return self.gather_batch(generator.integers(self._bounds[ranges], self._bounds[ranges + 1]))

    def iterate_batches(self, size: int) -> Iterator[Batch]:
        """Yield batches of at most `size` that hold every window once, in order."""
        for start in range(0, len(self), size):
            yield self.gather_batch(np.arange(start, min(start + size, len(self))))

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the series `(n,)`, origin `(n,)` and channels `(n, 1 or all)` of the windows at `indices`."""
        indices = indices if self._subset_indices is None else self._subset_indices[indices]
        ranges = np.searchsorted(self._bounds, indices, side="right") - 1
        step, channel = np.divmod(indices - self._bounds[ranges], self._windows_per_origin)
        channels = channel[:, None] + np.arange(1 if self.split_channels else self.series.num_channels)
        return self.series_index[ranges], self.first[ranges] + step, channels

    def gather_batch(self, indices: np.ndarray) -> Batch:
        """Return a model's inputs for the windows at `indices`: float64 `past_values` `(n, context, channels)` etc."""
        series, origins, channels = self.locate(indices)
        context, length = self.context_length, self.context_length + self.prediction_length
        first_rows = self.series.offsets[series] + origins - context
        gathered = {"values": _gather_windows(self._values, first_rows, channels, length)}
        if self._covariates is not None:
            all_columns = np.arange(self._covariates.shape[1])[None]
            gathered["covariates"] = _gather_windows(self._covariates, first_rows, all_columns, length)

        device = self._values.device
        start_steps, stop_steps = context - origins, self.series.offsets[series + 1] - first_rows
        if len(partial := np.flatnonzero((start_steps > 0) | (stop_steps < length))):
            steps = np.arange(length)
            padding_mask = np.zeros((len(indices), length, 1), dtype=bool)
            padding_mask[partial, :, 0] = (steps < start_steps[partial, None]) | (steps >= stop_steps[partial, None])
            for values in gathered.values():
                values.masked_fill_(torch.as_tensor(padding_mask, device=device), torch.nan)

        batch = {f"past_{name}": values[:, :context] for name, values in gathered.items()}
        if self.prediction_length:
            batch |= {f"future_{name}": values[:, context:] for name, values in gathered.items()}
        if self.loss_scale is not None:
            batch["loss_scale"] = torch.as_tensor(self.loss_scale[series[:, None], channels], device=device)
        return batch


def _gather_windows(table: Tensor, first_rows: np.ndarray, columns: np.ndarray, length: int) -> Tensor:
    """Return `(n, length, columns)`, with time contiguous, from `(rows, width)`. Out-of-range rows are undefined."""
    rows, width = table.shape
    starts = torch.as_tensor(first_rows[:, None] * width + columns, device=table.device)
    in_range = (first_rows >= 0) & (first_rows <= rows - length)
    if in_range.any():
        # A view with one window for each cell turns the gather into copies of contiguous rows.
        all_windows = table.as_strided(((rows - length + 1) * width, length), (1, width))
        gathered = all_windows.index_select(0, starts.clamp(0, len(all_windows) - 1).flatten()).unflatten(
            0, starts.shape
        )
    else:
        gathered = table.new_empty(*starts.shape, length)
    if not in_range.all():
        edge_indices = torch.as_tensor(np.flatnonzero(~in_range), device=table.device)
        cells = starts[edge_indices, :, None] + width * torch.arange(length, device=table.device)
        gathered[edge_indices] = table.take(cells.clamp(0, table.numel() - 1))
    return gathered.transpose(1, 2)


def _view_as_tensor(array: np.ndarray) -> Tensor:
    # Unlike `from_numpy`, DLPack takes read-only arrays, such as those of pandas and of memory-mapped Arrow.
    return torch.from_dlpack(np.ascontiguousarray(array))


def tile_windows(
    series: SeriesSet, length: int, *, stride: int | None = None, pad_first: bool = True, split_channels: bool = False
) -> Windows:
    """Return windows without a future that cover every row, from the last row of each series backward.

    Args:
        length: Steps in a window.
        stride: Steps between the ends of consecutive windows. Defaults to `length`, which covers each row once.
        pad_first: Pad the earliest window with NaN. If False, it overlaps the next one where the series allows.
        split_channels: As in `Windows`.
    """
    stride = stride or length
    counts = 1 + -(-(series.lengths - length).clip(0) // stride)
    series_indices = np.repeat(np.arange(len(series)), counts)
    lengths = series.lengths[series_indices]
    ends = lengths - stride * (np.arange(len(series_indices)) - compute_offsets(counts)[series_indices])
    if not pad_first:
        ends = np.maximum(ends, np.minimum(lengths, length))
    return Windows(series, length, 0, ends, ends + 1, series_index=series_indices, split_channels=split_channels)
