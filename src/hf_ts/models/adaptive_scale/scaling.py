"""The prior scale (Eq. 1), scale calibrating (Eq. 2-3) and scaling selection (Eq. 4-5)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.layers.normalization import Window, WindowNormalization, safe_divide
from hf_ts.models.adaptive_scale.configuration_adaptive_scale import AdaptiveScaleConfig

_KERNEL_SIZES = (9, 5, 3)
_MOMENTUM = 0.05


class AdaptiveScaling(WindowNormalization):
    """A prior location and scale, with the scale multiplied by a learned coefficient in selected windows."""

    running_coefficient: Tensor
    global_statistics: Tensor

    def __init__(self, config: AdaptiveScaleConfig) -> None:
        super().__init__()
        self.prior_name, self.temperature = config.prior, config.gumbel_temperature
        self.context_length = config.calibrator_context or config.context_length
        self.uses_raw_values = config.calibrator_sees_units
        filters = config.calibrator_filters or []
        self.encoder = _build_convolutions(filters) if config.calibration != "none" else None
        self.calibrator = _build_mlp(filters[-1], 1) if config.calibration != "none" else None
        self.selector = _build_mlp(filters[-1], 2) if config.calibration == "select" else None
        self.register_buffer("running_coefficient", torch.tensor(0.5))
        self.register_buffer("global_statistics", torch.tensor([0.0, 1.0]))

    def fit(self, values: np.ndarray) -> None:
        """Estimate the location and scale of a global prior from the training values."""
        if self.prior_name.startswith("global"):
            minimum, maximum = np.nanmin(values), np.nanmax(values)
            is_standard = self.prior_name == "global-standard"
            loc, scale = (np.nanmean(values), np.nanstd(values)) if is_standard else (minimum, maximum - minimum)
            self.global_statistics.copy_(torch.tensor([loc, scale or 1.0]))

    def compute_prior(self, window: Window) -> tuple[Tensor, Tensor]:
        """Return the `(..., 1)` location and scale before calibration."""
        if self.prior_name == "standard":
            return window.mean, window.std
        if self.prior_name == "mean":
            magnitudes = window.values.abs() * window.observed_mask
            # A zero that is recovered from the standardized window has float32 rounding error.
            nonzero_count = (magnitudes > 1e-6 * magnitudes.amax(-1, keepdim=True)).sum(-1, keepdim=True)
            return torch.zeros_like(window.mean), 1 + magnitudes.sum(-1, keepdim=True) / nonzero_count.clamp(min=1)
        loc, scale = self.global_statistics.double()
        return loc.expand_as(window.mean), scale.expand_as(window.mean)

    def forward(self, window: Window) -> tuple[Tensor, Tensor]:
        loc, scale = self.compute_prior(window)
        if self.encoder is None or self.calibrator is None:
            return loc, scale
        inputs = window.mean + window.std * window.standardized[..., -self.context_length :]
        inputs = (inputs if self.uses_raw_values else safe_divide(inputs - loc, scale)) * window.valid_mask[
            ..., -self.context_length :
        ]
        if self.training or self.selector is not None:
            features = self.encoder(inputs.float().flatten(0, -2)[:, None]).mean(-1).unflatten(0, inputs.shape[:-1])
        # The paper takes the batch's mean at inference too, which makes a forecast depend on the rest of its batch.
        coefficient = self.running_coefficient
        if self.training:
            coefficient = self.calibrator(features).float().sigmoid().mean()
            self.running_coefficient.lerp_(coefficient.detach(), _MOMENTUM)
        if self.selector is None:
            return loc, scale * coefficient
        logits = self.selector(features).float()
        if self.training:
            # Straight-through: the choice is hard, as in Eq. 5, and its gradient is that of Eq. 4.
            is_selected = F.gumbel_softmax(logits, tau=self.temperature, hard=True)[..., 1:]
        else:
            is_selected = logits.argmax(-1, keepdim=True)
        return loc, scale * (1 + is_selected * (coefficient - 1))


def _build_convolutions(filters: list[int]) -> nn.Sequential:
    blocks: list[nn.Module] = []
    for inputs, outputs, kernel in zip([1, *filters], filters, _KERNEL_SIZES, strict=False):
        blocks += [
            nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
            nn.BatchNorm1d(outputs),
            nn.ReLU(),
        ]
    return nn.Sequential(*blocks)


def _build_mlp(width: int, outputs: int) -> nn.Sequential:
    """Gamma and Phi: three layers, a fourth without bias, and the output."""
    hidden = max(width, 16)
    layers: list[nn.Module] = []
    for inputs, bias in ((width, True), (hidden, True), (hidden, True), (hidden, False)):
        layers += [nn.Linear(inputs, hidden, bias=bias), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))
