"""Temperature scaling of logits, and the weighted sum of two classifiers' logits."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LOGIT_SCALES = np.geomspace(0.1, 40, 28).tolist()
_SECOND_FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)


def fit_logit_scale(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the minimum cross-entropy over multiples of `(cases, labels)` logits, and the multiplier that gives it.

    The labels are smoothed by the equivalent of one error, so that a few correct cases do not give probabilities of 1.
    """
    smoothing = 1 / (len(labels) + 1)
    scaled_logits = logits[..., None] * logits.new_tensor(_LOGIT_SCALES)  # (cases, labels, scales)
    targets = labels[:, None].expand(-1, len(_LOGIT_SCALES))
    losses = F.cross_entropy(scaled_logits, targets, label_smoothing=smoothing, reduction="none").mean(0)
    return losses.min().item(), _LOGIT_SCALES[int(losses.argmin())]


class LogitBlender(nn.Module):
    """A weighted sum of the logits of two classifiers.

    Attributes:
        weights: `(2,)` multipliers. They are 0 for the first classifier and 1 for the second until they are fitted.
    """

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor([0.0, 1.0]))

    def fit(self, first: Tensor, second: Tensor | None, labels: Tensor) -> None:
        """Minimize the cross-entropy of held-out `(cases, labels)` logits. Either classifier may get a weight of 0.

        Args:
            first: Logits that are already calibrated.
            second: The other classifier's logits, or None if it was not trained.
            labels: `(cases,)` label indices.
        """
        if second is None:
            self.weights.copy_(torch.tensor([1.0, 0.0]))
            return
        second_scale = fit_logit_scale(second, labels)[1]
        candidates = []
        for fraction in _SECOND_FRACTIONS:
            weights = (1 - fraction, fraction * second_scale)
            loss, scale = fit_logit_scale(weights[0] * first + weights[1] * second, labels)
            candidates.append((loss, [scale * weight for weight in weights]))
        self.weights.copy_(torch.tensor(min(candidates)[1]))

    def forward(self, first: Tensor | float, second: Tensor | float) -> Tensor:
        """Return the weighted sum. A classifier with a weight of 0 need not run: pass 0.0 for its logits."""
        first_weight, second_weight = self.weights.tolist()
        return torch.as_tensor(first_weight * first + second_weight * second)
