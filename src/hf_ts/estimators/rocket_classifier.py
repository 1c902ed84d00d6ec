"""A ridge classifier on pooled random convolutions."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.estimators.logit_blending import fit_logit_scale

KERNEL_LENGTH = 9
NUM_DILATIONS = 8
_ZERO_MEAN_FRACTION = 0.8
# Activations are pooled in chunks that fit in the CPU cache.
_CHUNK_ACTIVATIONS = 2**18
_MIN_POSITIONS = 64
_THRESHOLD_SAMPLE_SIZE = 32
# Total weight of the segments' features relative to that of the whole case's. Segments help on aligned cases only.
_SEGMENT_WEIGHTS = (0.0, 1.0, 3.0)
_RIDGE_PENALTIES = (0.01, 0.1, 1.0, 10.0)


def compute_segment_weights(valid_mask: Tensor, num_segments: int) -> Tensor:
    """Return `(batch, steps, 1 + segments)` pooling weights: uniform over a case, then triangular over each segment.

    `valid_mask` `(batch, steps)` is False in the padding, which has no weight. Segments scale with a case's length.
    """
    relative_position = (valid_mask.cumsum(1) - 0.5) / valid_mask.sum(1, keepdim=True).clamp(min=1)
    centers = torch.arange(num_segments, device=valid_mask.device) + 0.5
    triangles = (1 - (relative_position[..., None] * num_segments - centers).abs()).clamp(min=0)
    return F.normalize(F.pad(triangles, (1, 0), value=1.0) * valid_mask[..., None], p=1, dim=1)


def _solve_ridge(gram: Tensor, labels: Tensor, num_labels: int) -> Iterator[tuple[float, Tensor, Tensor]]:
    """For each penalty, yield the leave-one-out loss, the calibrated dual weights and the leave-one-out logits."""
    targets = F.one_hot(labels, num_labels).double()
    # The added 1 is a constant feature, whose weight is the intercept.
    eigenvalues, eigenvectors = torch.linalg.eigh(gram.double() + 1)
    for penalty in _RIDGE_PENALTIES:
        scaled = eigenvectors / (eigenvalues + penalty)
        dual = scaled @ (eigenvectors.T @ targets)
        held_out_logits = targets - dual / torch.linalg.vecdot(scaled, eigenvectors)[:, None]
        loss, logit_scale = fit_logit_scale(held_out_logits, labels)
        yield loss, logit_scale * dual.float(), logit_scale * held_out_logits.float()


class RocketClassifier(nn.Module):
    """A linear classifier over pooled random convolutions, in the manner of ROCKET (Dempster et al., 2020).

    Each kernel reads a few channels, smoothed over its dilation so that noise between its taps does not alias. Its
    features are the proportion and the mean of its activations above a threshold, in the case and in each segment.
    With `use_differences`, half of the kernels read the first difference, as in MultiRocket (Tan et al., 2022).
    """

    kernels: Tensor
    thresholds: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        num_channels: int,
        length: int,
        num_kernels: int,
        num_segments: int,
        num_labels: int,
        use_differences: bool,
    ) -> None:
        super().__init__()
        self.num_segments = num_segments
        max_dilation = max(1, (length - 1) / (KERNEL_LENGTH - 1))
        self.dilations = np.geomspace(1, max_dilation, NUM_DILATIONS).round().astype(int).tolist()
        group_count = NUM_DILATIONS * (2 if use_differences else 1)
        shape = (group_count, num_kernels // group_count)
        kernels = torch.randn(*shape, num_channels, KERNEL_LENGTH)
        kernels -= kernels.mean(-1, keepdim=True) * (torch.rand(*shape, 1, 1) < _ZERO_MEAN_FRACTION)
        channel_counts = (torch.rand(*shape, 1) * math.log(min(num_channels, KERNEL_LENGTH) + 1)).exp().floor()
        kernels *= (torch.rand(*shape, num_channels).argsort(-1) < channel_counts)[..., None]
        self.register_buffer("kernels", kernels)
        self.register_buffer("thresholds", torch.zeros(shape))
        self.register_buffer("weight", torch.zeros(num_labels, 2 * math.prod(shape) * (1 + num_segments)))
        self.register_buffer("bias", torch.zeros(num_labels))

    def extract_taps(self, values: Tensor, weights: Tensor, group: int) -> tuple[Tensor, Tensor]:
        """Return the kernel inputs of kernel `group` at strided positions, and the positions' pooling weights.

        `values` is `(batch, channels, steps)` and `weights` is `(batch, pools, steps)`. The results are
        `(batch, positions, channels * KERNEL_LENGTH)` and `(batch, pools, positions)`.
        """
        dilation, length = self.dilations[group % NUM_DILATIONS], values.shape[-1]
        # Adjacent activations of a smoothed series are nearly equal, so the stride skips most of them.
        stride = max(1, min(dilation, length // _MIN_POSITIONS))
        padding, radius = -length % stride, KERNEL_LENGTH // 2 * dilation
        padded = F.pad(values, (padding + radius + dilation // 2, radius + dilation // 2))
        smoothed = F.avg_pool1d(padded, dilation | 1, stride=1)[..., stride // 2 :]
        taps = smoothed.unfold(-1, 2 * radius + 1, stride)[..., ::dilation].transpose(1, 2).flatten(2)
        return taps, F.pad(weights, (padding, 0)).unflatten(-1, (-1, stride)).sum(-1)

    def _iterate_group_inputs(self, values: Tensor, valid_mask: Tensor) -> Iterator[Tensor]:
        """Yield the `(batch, channels, steps)` series that each group of kernels reads."""
        yield from [values] * NUM_DILATIONS
        if len(self.kernels) > NUM_DILATIONS:
            has_difference = valid_mask[:, None, 1:] & valid_mask[:, None, :-1]
            yield from [F.pad(values.diff() * has_difference, (1, 0))] * NUM_DILATIONS

    def iterate_features(self, values: Tensor, valid_mask: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield the `(batch, features)` matrix in chunks: a slice of rows, a slice of columns and their values."""
        all_weights = compute_segment_weights(valid_mask, self.num_segments).mT
        width = self.weight.shape[1] // (2 * len(self.kernels))
        for group, inputs in enumerate(self._iterate_group_inputs(values, valid_mask)):
            thresholds = self.thresholds[group]
            taps, weights = self.extract_taps(inputs, all_weights, group)
            taps, kernels = (
                F.pad(taps, (0, 1), value=-1.0),
                torch.cat([self.kernels[group].flatten(1).T, thresholds[None]]),
            )
            chunk_size = max(1, _CHUNK_ACTIVATIONS // (len(thresholds) * taps.shape[1]))
            mean_columns, proportion_columns = (
                slice(start * width, (start + 1) * width) for start in (2 * group, 2 * group + 1)
            )
            for first_case in range(0, len(values), chunk_size):
                cases = slice(first_case, first_case + chunk_size)
                excess = (taps[cases] @ kernels).relu_()
                yield cases, mean_columns, torch.bmm(weights[cases], excess).sqrt_().flatten(1)
                yield cases, proportion_columns, torch.bmm(weights[cases], excess.sign_()).flatten(1)

    def compute_features(self, values: Tensor, valid_mask: Tensor) -> Tensor:
        """Return `(batch, features)` for the inputs of `forward`."""
        features = values.new_empty(len(values), self.weight.shape[1])
        for cases, columns, chunk in self.iterate_features(values, valid_mask):
            features[cases, columns] = chunk
        return features

    @torch.no_grad()
    def fit(self, values: Tensor, valid_mask: Tensor, labels: Tensor) -> Tensor:
        """Fit the thresholds and the ridge classifier, with the least leave-one-out cross-entropy.

        The ridge penalty and the weight of the segments are selected by that loss.

        Args:
            values, valid_mask: As in `forward`.
            labels: `(cases,)` label indices.

        Returns:
            `(cases, labels)` leave-one-out logits, calibrated as the classifier's own are.
        """
        self._fit_thresholds(values, valid_mask)
        features = self.compute_features(values, valid_mask)
        mean = features.mean(0)
        std = (features.sub_(mean).square().sum(0) / (len(features) - 1)).sqrt()  # Several times as fast as `std`.
        # (cases, groups and statistics, 1 + segments, kernels)
        pooled = features.div_(std + 1e-3).unflatten(1, (2 * len(self.kernels), 1 + self.num_segments, -1))
        blocks = [block.flatten(1) for block in (pooled[:, :, :1], pooled[:, :, 1:])]
        block_sizes = features.new_tensor([max(1, block.shape[1]) for block in blocks])
        grams = torch.stack([block @ block.T for block in blocks])

        solutions = []
        for segment_weight in _SEGMENT_WEIGHTS if self.num_segments else (0.0,):
            block_weights = features.new_tensor([1.0, segment_weight]) / ((1 + segment_weight) * block_sizes)
            gram = torch.tensordot(block_weights, grams, dims=1)
            solutions += [(*solution, block_weights) for solution in _solve_ridge(gram, labels, len(self.bias))]
        _, dual, held_out_logits, block_weights = min(solutions, key=lambda solution: solution[0])
        pool_weights = torch.cat([block_weights[:1], block_weights[1:].expand(self.num_segments)])[:, None]
        weight = (dual.T @ features).unflatten(1, pooled.shape[1:]) * pool_weights
        self.weight.copy_(weight.flatten(1) / (std + 1e-3))
        self.bias.copy_(dual.sum(0) - self.weight @ mean)
        return held_out_logits

    def _fit_thresholds(self, values: Tensor, valid_mask: Tensor) -> None:
        """Set each threshold to a random activation of its kernel, so that thresholds follow the data's quantiles."""
        sample = torch.randperm(len(values))[:_THRESHOLD_SAMPLE_SIZE]
        for group, inputs in enumerate(self._iterate_group_inputs(values[sample], valid_mask[sample])):
            thresholds = self.thresholds[group]
            taps, weights = self.extract_taps(inputs, valid_mask[sample, None].float(), group)
            positions = torch.multinomial(weights.flatten(), len(thresholds), replacement=True)
            thresholds.copy_(torch.linalg.vecdot(taps.flatten(0, 1)[positions], self.kernels[group].flatten(1)))
            thresholds += 1e-4 * (1 + thresholds.abs())  # Otherwise rounding would decide the tie with that activation.

    def forward(self, values: Tensor, valid_mask: Tensor) -> Tensor:
        """Return `(batch, labels)` logits.

        Args:
            values: `(batch, channels, steps)` standardized cases, 0 in the padding.
            valid_mask: `(batch, steps)`, False in the padding.
        """
        logits = self.bias.repeat(len(values), 1)
        with torch.autocast(values.device.type, enabled=False):
            for cases, columns, chunk in self.iterate_features(values, valid_mask):
                logits[cases] += F.linear(chunk, self.weight[:, columns])
        return logits
