"""Wavelet transforms on batches of tensors, with filters from PyWavelets.

A view keeps the approximation and changes the details. Every transform here reconstructs perfectly, so a view is the
window plus the synthesis of that change, and the approximation is never returned.
"""

from functools import lru_cache
from typing import Protocol

import pywt
import torch
from torch import Tensor
from torch.nn import functional as F

from hf_ts.layers.matmul import matmul

# Up to this length one matrix product is faster than a chain of convolutions; its cost is quadratic.
MAX_DENSE_LENGTH = 1024


class DetailTransform(Protocol):
    """Converts between `(rows, length)` and `(rows, sum(band_sizes))`: the detail bands side by side, finest first."""

    band_sizes: list[int]

    def analyze(self, series: Tensor) -> Tensor: ...

    def synthesize(self, details: Tensor) -> Tensor: ...


class DecimatedTransform:
    """The DWT with symmetric extension (Eq. 5), as `pywt.wavedec` and `pywt.waverec` compute it."""

    def __init__(self, wavelet: pywt.Wavelet, length: int, depth: int, device: torch.device) -> None:
        self.filter_length = wavelet.dec_len
        self.analysis = torch.tensor([wavelet.dec_lo, wavelet.dec_hi], device=device).flip(1)[:, None]
        self.synthesis = torch.tensor([wavelet.rec_lo, wavelet.rec_hi], device=device)[:, None]
        self.lengths = [length]
        for _ in range(depth):
            self.lengths.append(pywt.dwt_coeff_len(self.lengths[-1], self.filter_length, "symmetric"))
        self.band_sizes = self.lengths[1:]

    def analyze(self, series: Tensor) -> Tensor:
        bands = []
        for length in self.lengths[:-1]:
            # The extension repeats with period 2 * length, which also pads a window shorter than the filter.
            phase = torch.arange(2 - self.filter_length, length + self.filter_length - 1, device=series.device) % (
                2 * length
            )
            extended = series.index_select(1, torch.minimum(phase, 2 * length - 1 - phase))
            series, band = F.conv1d(extended[:, None], self.analysis, stride=2).unbind(1)
            bands.append(band)
        return torch.cat(bands, dim=1)

    def synthesize(self, details: Tensor) -> Tensor:
        series = details.new_zeros(len(details), self.band_sizes[-1])
        for band, length in zip(details.split(self.band_sizes, dim=1)[::-1], self.lengths[-2::-1], strict=True):
            merged = F.conv_transpose1d(torch.stack([series, band], dim=1), self.synthesis, stride=2)
            series = merged[:, 0, self.filter_length - 2 : self.filter_length - 2 + length]
        return series


class UndecimatedTransform:
    """The SWT, or with `preserve_energy` the MODWT: circular filters of any length, applied by FFT."""

    def __init__(
        self, wavelet: pywt.Wavelet, length: int, depth: int, device: torch.device, preserve_energy: bool
    ) -> None:
        self.length = length
        self.band_sizes = [length] * depth
        filters = torch.tensor([wavelet.dec_lo, wavelet.dec_hi], dtype=torch.complex128) / 2**0.5
        angles = torch.outer(torch.arange(wavelet.dec_len), torch.fft.rfftfreq(length, dtype=torch.float64))
        lowpass_response, responses = torch.ones(()), []
        for level in range(depth):
            lowpass_response, response = lowpass_response * (filters @ torch.exp(-2j * torch.pi * 2**level * angles))
            responses.append(response)
        gains = (1.0 if preserve_energy else 2**0.5) ** torch.arange(1, depth + 1)[:, None]
        self.analysis = (torch.stack(responses) * gains).to(device, torch.complex64)
        self.synthesis = (torch.stack(responses).conj() / gains).to(device, torch.complex64)

    def analyze(self, series: Tensor) -> Tensor:
        return torch.fft.irfft(torch.fft.rfft(series)[:, None] * self.analysis, self.length).flatten(1)

    def synthesize(self, details: Tensor) -> Tensor:
        spectra = torch.fft.rfft(details.unflatten(1, (-1, self.length)))
        return torch.fft.irfft((spectra * self.synthesis).sum(1), self.length)


class DenseTransform:
    """A decimated transform stored as two matrices."""

    def __init__(self, source: DecimatedTransform, device: torch.device) -> None:
        self.band_sizes = source.band_sizes
        self.analysis = source.analyze(torch.eye(source.lengths[0], device=device))
        self.synthesis = source.synthesize(torch.eye(sum(self.band_sizes), device=device)).contiguous()

    def analyze(self, series: Tensor) -> Tensor:
        return matmul(series, self.analysis)

    def synthesize(self, details: Tensor) -> Tensor:
        return matmul(details, self.synthesis)


@lru_cache(maxsize=32)
def get_detail_transform(kind: str, name: str, length: int, depth: int, device: torch.device) -> DetailTransform:
    """Return the float32 transform `kind` in the basis `name`. `depth` is limited by Eq. 36, but is at least 1."""
    wavelet = pywt.Wavelet(name)
    depth = max(1, min(depth, pywt.dwt_max_level(length, wavelet.dec_len)))
    if kind != "dwt":
        return UndecimatedTransform(wavelet, length, depth, device, preserve_energy=kind == "modwt")
    transform = DecimatedTransform(wavelet, length, depth, device)
    return DenseTransform(transform, device) if length <= MAX_DENSE_LENGTH else transform
