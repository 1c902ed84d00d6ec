"""The easy and hard views of a batch of windows (WinoTS, Section 3.2, Table 5 and Appendix H.4)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ts.models.winots.configuration_winots import WinoTSConfig
from hf_ts.models.winots.wavelets import DetailTransform, get_detail_transform

JITTER_SCALE = 0.1
EASY_CROP_FRACTIONS, HARD_CROP_FRACTIONS = (0.8, 1.0), (0.4, 0.8)


class View(NamedTuple):
    """An augmented batch of windows. Both tensors are `(batch, context, channels)`."""

    values: Tensor
    observed_mask: Tensor


def make_views(config: WinoTSConfig, values: Tensor, observed_mask: Tensor) -> list[View]:
    """Return the easy views and then the hard views of standardized `(batch, context, channels)` windows."""
    is_hard_view = [False] * config.num_easy_views + [True] * config.num_hard_views
    series = values.mT.float().contiguous()
    if not observed_mask.all():
        # Any fill value but the window's mean would add a discontinuity, which has energy in every detail band.
        channel_mask = observed_mask.mT
        mean = series.where(channel_mask, 0).sum(-1, keepdim=True) / channel_mask.sum(-1, keepdim=True).clamp(min=1)
        series = series.where(channel_mask, mean)
    if config.augmentation not in ("wavelet", "zero_out"):
        return [make_time_domain_view(config, series, observed_mask, is_hard) for is_hard in is_hard_view]

    compute_hard_delta = sample_noise_delta if config.augmentation == "wavelet" else compute_zeroing_delta
    bases = sample_bases(config, len(is_hard_view), len(series), series.device)
    with torch.autocast(series.device.type, enabled=False):
        return [
            View(
                perturb_details(config, series, basis, compute_hard_delta if is_hard else compute_shrinkage_delta).mT,
                observed_mask,
            )
            for basis, is_hard in zip(bases, is_hard_view, strict=True)
        ]


def sample_bases(config: WinoTSConfig, num_views: int, batch: int, device: torch.device) -> Tensor:
    """Return `(views, batch)` indices into `config.wavelets` (Eq. 11). A window's channels share their basis."""
    basis_count = 1 if config.basis_sampling == "fixed" else len(config.wavelets)
    sample_count = num_views if config.basis_sampling == "independent" else 1
    return torch.randint(basis_count, (sample_count, batch), device=device).expand(num_views, batch)


def perturb_details(
    config: WinoTSConfig,
    series: Tensor,
    bases: Tensor,
    compute_delta: Callable[[WinoTSConfig, DetailTransform, Tensor], Tensor],
) -> Tensor:
    """Add `compute_delta`'s result to the details of `(batch, channels, context)`, in each window's own basis."""
    _, channels, length = series.shape
    order = bases.argsort(stable=True)
    view = series.index_select(0, order)
    groups = view.flatten(0, 1).split((channels * bases.bincount(minlength=len(config.wavelets))).tolist())
    for name, rows in zip(config.wavelets, groups, strict=True):
        if len(rows):
            transform = get_detail_transform(
                config.wavelet_transform, name, length, config.wavelet_depth, series.device
            )
            rows += transform.synthesize(compute_delta(config, transform, rows))
    return view.index_select(0, order.argsort())


def compute_shrinkage_delta(config: WinoTSConfig, transform: DetailTransform, rows: Tensor) -> Tensor:
    """Return the change that soft thresholding (Eq. 8) makes to each detail coefficient of `(rows, length)`."""
    delta = transform.analyze(rows).neg_()
    for band in delta.split(transform.band_sizes, dim=1):
        threshold = config.shrinkage_ratio * band.abs().amax(1, keepdim=True)
        band.clamp_(-threshold, threshold)
    return delta


def sample_noise_delta(config: WinoTSConfig, transform: DetailTransform, rows: Tensor) -> Tensor:
    """Return Gaussian noise for each detail coefficient, with one scale for all bands of a row (Eq. 9 and 10)."""
    scales = rows.new_empty(len(rows), 1).uniform_(*config.noise_range)
    return rows.new_empty(len(rows), sum(transform.band_sizes)).normal_().mul_(scales)


def compute_zeroing_delta(config: WinoTSConfig, transform: DetailTransform, rows: Tensor) -> Tensor:
    """Return the change that sets the finest detail band to 0 (Appendix H.4)."""
    delta = transform.analyze(rows).neg_()
    delta[:, transform.band_sizes[0] :] = 0
    return delta


def make_time_domain_view(config: WinoTSConfig, series: Tensor, observed_mask: Tensor, is_hard: bool) -> View:
    """Return a view of Table 5: weak noise on every view or strong noise on the hard ones, and optionally a crop."""
    if config.augmentation.startswith("jitter"):
        series = series + JITTER_SCALE * torch.randn_like(series)
    elif is_hard:
        series = series + torch.empty_like(series[..., :1]).uniform_(*config.noise_range) * torch.randn_like(series)
    view = View(series.mT, observed_mask)
    return (
        crop_view(view, HARD_CROP_FRACTIONS if is_hard else EASY_CROP_FRACTIONS)
        if config.augmentation.endswith("crop")
        else view
    )


def crop_view(view: View, fraction_range: tuple[float, float]) -> View:
    """Return a random segment of each window, interpolated to the window's length."""
    values, observed_mask = view
    batch, length, _ = values.shape
    fraction = values.new_empty(batch, 1, 1).uniform_(*fraction_range)
    start = torch.rand_like(fraction) * (1 - fraction) * (length - 1)
    positions = start + fraction * torch.arange(length, device=values.device)[:, None]
    lower_indices, upper_indices = (
        end.long().clamp(max=length - 1).expand_as(values) for end in (positions, positions.ceil())
    )
    return View(
        torch.lerp(values.gather(1, lower_indices), values.gather(1, upper_indices), positions.frac()),
        observed_mask.gather(1, lower_indices) & observed_mask.gather(1, upper_indices),
    )
