"""The front end: a waveform → its normalised log-mel spectrogram, always in float32."""

import math
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2.config import MERT2Config

BLOCK_FRAMES = 512  # At a time: the spectrum of a whole song would take half a gigabyte.
LEAST_POWER = 1e-10


class LogMel(nn.Module):
    """Checkpoints bring all four buffers. `mean` and `std` are those of the training data, in dB."""

    window: Tensor
    filters: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, config: MERT2Config) -> None:
        super().__init__()
        self.hop = config.hop_length
        self.register_buffer("window", torch.empty(config.n_fft))
        self.register_buffer("filters", torch.empty(config.n_fft // 2 + 1, config.num_mel_bins))
        self.register_buffer("mean", torch.zeros(config.num_mel_bins))
        self.register_buffer("std", torch.ones(config.num_mel_bins))
        if not self.window.is_meta:
            self.window, self.filters = torch.hann_window(config.n_fft), mel_filters(config)

    def forward(self, waveform: Tensor) -> Tensor:
        """(samples,) → (samples // hop, mels)."""
        size = len(self.window)
        with torch.autocast(waveform.device.type, enabled=False):
            padded = F.pad(waveform.float()[None], (size // 2, size // 2), "reflect")[0]
            frames = padded.unfold(0, size, self.hop)[:-1]
            mel = torch.cat([self._power(block) @ self.filters for block in frames.split(BLOCK_FRAMES)])
            return (10 * mel.clamp(min=LEAST_POWER).log10() - self.mean) / self.std.clamp(min=1e-5)

    def _power(self, frames: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(frames * self.window)
        return spectrum.real.square() + spectrum.imag.square()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to another device, but not to another precision."""
        return super()._apply(lambda old: new if (new := fn(old)).dtype == old.dtype else old.to(new.device), recurse)


def mel_filters(config: MERT2Config, highest_hertz: float | None = None) -> Tensor:
    """(bins, mels) triangles of height one, evenly spaced on the HTK mel scale."""
    nyquist = config.sampling_rate / 2
    top = math.log1p((highest_hertz or nyquist) / 700)
    corners = 700 * torch.linspace(0, top, config.num_mel_bins + 2, dtype=torch.float64).expm1()
    hertz = torch.linspace(0, nyquist, config.n_fft // 2 + 1, dtype=torch.float64)[:, None]
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    return torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0).float()
