"""Stacking: a convex combination of forecasts, with weights from the errors on rolling origins."""

from collections.abc import Callable, Collection, Mapping
from itertools import count
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hf_ts.estimators.statistical_ensemble import STATISTICAL_WEIGHTS
from hf_ts.layers.quantiles import DECILE_DISTANCES, QuantileForecast
from hf_ts.layers.shortcuts import can_skip

# Relative weights before validation. A checkpoint's buffers have this order.
PRIOR_WEIGHTS = {
    "ridge": 0.05,
    "network": 0.1,
    "lag_regression": 0.4,
    "base": 0.4,
    "external": 0.6,
    **{name: 0.15 * weight for name, weight in STATISTICAL_WEIGHTS.items()},
}
MEMBERS = tuple(PRIOR_WEIGHTS)
QUANTILE_MEMBERS = ("network", "lag_regression", "base", "external")
# The coefficient of the divergence from the prior is a constant plus these over the window and period counts.
_MIN_REGULARIZATION = 0.02
_WINDOW_REGULARIZATION = 1.2
_PERIOD_REGULARIZATION = 0.2
_MAX_HALVINGS = 8
_MIN_WEIGHT = 0.02
_MAX_ERRORS = 20_000
_TOTAL_WEIGHT = 10.0
_TOTAL_PRIOR_WINDOWS = 100.0
# A mean error below this, in units of the loss scale, is float32 rounding error.
_EXACT_FIT_ERROR = 1e-7
_NORMAL_SCORE = 1.2816  # The 0.9 quantile of the standard normal distribution.


class SampleSize(NamedTuple):
    """The amount of validation data, in non-overlapping horizons.

    Attributes:
        window_count: Summed over all series and channels.
        period_count: Along the time axis alone. Series share shocks, so one period of many series can still mislead.
    """

    window_count: float
    period_count: float


class ValidationTargets(NamedTuple):
    """
    Attributes:
        values: `(..., horizon)`, NaN where missing.
        scales: `(..., 1)` positive divisors of the errors.
        constrain: The rules, such as clipping at 0, that the model applies to a combined point forecast.
        absolute_loss: Whether the loss is the absolute error; otherwise it is the squared error.
    """

    values: Tensor
    scales: Tensor
    size: SampleSize
    constrain: Callable[[Tensor], Tensor]
    absolute_loss: bool = True

    def compute_errors(self, point: Tensor, stride: int = 1) -> Tensor:
        """Return every `stride`-th scaled error of the observed targets.

        Means must add up, but the squared error of sparse series barely depends on a common bias. For the squared
        loss, the last element is therefore the relative error of the total, with several times the others' weight.
        """
        errors = self.constrain(point) - self.values
        scaled = (errors / self.scales)[~self.values.isnan()][::stride]
        if self.absolute_loss or not (total := self.values.abs().nansum()) > 0:
            return scaled
        # The total of a few windows is mostly noise.
        weight = _TOTAL_WEIGHT * self.size.window_count / (self.size.window_count + _TOTAL_PRIOR_WINDOWS)
        return torch.cat([scaled, (weight * len(scaled)) ** 0.5 * errors.nansum()[None] / total])

    def compute_loss(self, point: Tensor) -> float:
        errors = self.compute_errors(point)
        return (errors.abs() if self.absolute_loss else errors.square()).mean().item()


def combine_points(forecasts: Mapping[str, QuantileForecast], weights: Mapping[str, float | Tensor]) -> Tensor:
    """Return the weighted mean of the point forecasts. Members that agree give their value exactly."""
    first, *others = (name for name, weight in weights.items() if isinstance(weight, Tensor) or weight > 0)
    total, reference = sum(weights.values()), forecasts[first].point
    return sum((weights[name] / total * (forecasts[name].point - reference) for name in others), reference)


def list_baselines(members: Collection[str]) -> dict[str, dict[str, float]]:
    """Return the weights of each forecast that the stack must at least equal on the validation data."""
    baselines = {name: {name: 1.0} for name in members if name not in STATISTICAL_WEIGHTS or name == "seasonal_naive"}
    return baselines | ({"statistical_ensemble": STATISTICAL_WEIGHTS} if "seasonal_naive" in members else {})


class Stacking(nn.Module):
    """Combines the forecasts of `MEMBERS`. Before `fit`, the network has all the weight.

    Attributes:
        point_weights: The weight of each member's point forecast.
        interval_weights: The weight of each member's quantile offsets.
        dispersion_weight: The multiplier of the variance between members, which is added to that of the intervals.
        shift_weight: The multiplier of the median's offset from a point forecast that is a mean.
    """

    point_weights: Tensor
    interval_weights: Tensor
    dispersion_weight: Tensor
    shift_weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("point_weights", "interval_weights"):
            self.register_buffer(name, torch.tensor([float(member == "network") for member in MEMBERS]))
        self.register_buffer("dispersion_weight", torch.zeros(()))
        self.register_buffer("shift_weight", torch.ones(()))

    def get_point_weights(self) -> dict[str, float]:
        """Return the positive weights by member."""
        return _to_mapping(self.point_weights)

    def list_active_members(self) -> list[str]:
        """Return the members whose forecasts `forward` needs."""
        return list(_to_mapping(self.point_weights + self.interval_weights))

    def forward(self, forecasts: Mapping[str, QuantileForecast]) -> QuantileForecast:
        """Average the point forecasts, and separately the quantiles' offsets from them."""
        weights = _select_weights(self.point_weights, forecasts)
        point = combine_points(forecasts, weights)
        offsets, names = point.new_zeros(()), [name for name in QUANTILE_MEMBERS if name in forecasts]
        for name, weight in _select_weights(self.interval_weights, names).items():
            member_offsets = forecasts[name].offsets
            assert member_offsets is not None
            offsets = offsets + weight * member_offsets
        if not can_skip(self.shift_weight != 1):
            offsets = offsets - (1 - self.shift_weight) * offsets[..., 4:5]
        if len(weights) > 1 and not can_skip(self.dispersion_weight > 0):
            # The law of total variance for a mixture.
            variance = sum(weight * (forecasts[name].point - point).square() for name, weight in weights.items())
            distances, median = point.new_tensor(DECILE_DISTANCES), offsets[..., 4:5]
            dispersion = (self.dispersion_weight * variance).sqrt()[..., None] * (_NORMAL_SCORE * distances)
            offsets = median + torch.hypot(offsets - median, dispersion) * distances.sign()
        return QuantileForecast(point, offsets)

    def reset_weights(self) -> None:
        """Give the network all the weight, as its training requires."""
        self._set_weights({"network": 1.0}, {"network": 1.0})

    def fit(
        self, members: Collection[str], forecasts: Mapping[str, QuantileForecast], targets: ValidationTargets | None
    ) -> None:
        """Set the weights. The stack's validation loss is at most that of each of `list_baselines(members)`.

        Args:
            members: The candidates. If none with weight predicts all deciles, the intervals also come from the
                candidate with quantiles and the highest prior, or else from the network.
            forecasts: Each candidate's forecast of `targets`.
            targets: None selects the prior weights.
        """
        prior = np.array([PRIOR_WEIGHTS[name] for name in members])
        point_weights = _prune_weights(members, prior / prior.sum())
        if targets is not None and len(members) > 1:
            point_weights = _fit_weights(members, prior / prior.sum(), forecasts, targets)
        interval_weights = {name: point_weights[name] for name in QUANTILE_MEMBERS if point_weights.get(name)}
        if interval_weights.keys() <= {"network"}:  # The network learns only the outer deciles.
            candidates = [name for name in QUANTILE_MEMBERS if name in members] or ["network"]
            interval_weights[max(candidates, key=PRIOR_WEIGHTS.__getitem__)] = 1.0
        self._set_weights(point_weights, interval_weights)
        self.dispersion_weight.fill_(1.0)
        self.shift_weight.fill_(1.0)
        if targets is not None and not targets.absolute_loss:
            point, offsets = self(forecasts)
            median_targets = targets._replace(absolute_loss=True)
            losses = {weight: median_targets.compute_loss(point + weight * offsets[..., 4]) for weight in (0, 0.5, 1)}
            self.shift_weight.fill_(min(losses, key=losses.__getitem__))

    def _set_weights(self, point_weights: Mapping[str, float], interval_weights: Mapping[str, float]) -> None:
        for buffer, weights in ((self.point_weights, point_weights), (self.interval_weights, interval_weights)):
            buffer.copy_(torch.tensor([weights.get(name, 0.0) / sum(weights.values()) for name in MEMBERS]))


def _select_weights(weights: Tensor, names: Collection[str]) -> Mapping[str, float | Tensor]:
    """Return the positive weights. A graph cannot depend on their values, so it gets a tensor for each of `names`."""
    if torch.compiler.is_compiling():
        return {name: weights[MEMBERS.index(name)].double() for name in names}
    return _to_mapping(weights)


def _to_mapping(weights: Tensor) -> dict[str, float]:
    return {name: weight for name, weight in zip(MEMBERS, weights.tolist(), strict=True) if weight > 0}


def _prune_weights(members: Collection[str], weights: np.ndarray) -> dict[str, float]:
    """Drop the members whose weight does not justify running them."""
    weights = np.where(weights < _MIN_WEIGHT, 0.0, weights)
    return dict(zip(members, (weights / weights.sum()).tolist(), strict=True))


def _fit_weights(
    members: Collection[str], prior: np.ndarray, forecasts: Mapping[str, QuantileForecast], targets: ValidationTargets
) -> dict[str, float]:
    """Return the most regularized weights that are no worse than every baseline, or else those of the best one."""

    def compute_loss(weights: Mapping[str, float]) -> float:
        return targets.compute_loss(combine_points(forecasts, weights))

    best = min(list_baselines(members).values(), key=compute_loss)
    max_loss = compute_loss(best) * (1 - 1e-6)  # The margin covers the rounding of the weights to float32.
    # A stride that shares a factor with the horizon would skip the same steps in every window.
    horizon, size = targets.values.shape[-1], targets.size
    stride = next(n for n in count(1 + targets.values.numel() // _MAX_ERRORS) if gcd(n, horizon) == 1)
    errors = torch.stack([targets.compute_errors(forecasts[name].point, stride) for name in members], 1).cpu().numpy()
    strength = _MIN_REGULARIZATION + _WINDOW_REGULARIZATION / size.window_count
    strength += _PERIOD_REGULARIZATION / size.period_count
    for halvings in range(_MAX_HALVINGS + 1):
        weights = _prune_weights(
            members, _optimize_weights(errors, prior, strength / 2**halvings, targets.absolute_loss)
        )
        if compute_loss(weights) <= max_loss:
            return weights
    return dict(best)


def _optimize_weights(errors: np.ndarray, prior: np.ndarray, strength: float, absolute_loss: bool) -> np.ndarray:
    """Minimize the log mean loss plus `strength` times the KL divergence from `prior`, by mirror descent.

    A far better member outweighs the divergence. Small differences, which rarely persist, do not.

    Args:
        errors: `(values, members)` scaled errors.
    """
    min_loss = len(errors) * _EXACT_FIT_ERROR ** (1 if absolute_loss else 2)
    logits = np.log(prior)
    for step in range(100):
        weights = np.exp(logits - logits.max())
        weights /= weights.sum()
        combined = errors @ weights
        derivative = np.sign(combined) if absolute_loss else combined
        if not (loss := derivative @ combined) > min_loss:  # The gradient of the log loss is unbounded near 0.
            break
        gradient = derivative @ errors / loss + strength * (logits - np.log(prior))
        gradient -= weights @ gradient
        logits -= np.clip(gradient / (strength + 0.1 * np.sqrt(1 + step)), -1, 1)
    return weights
