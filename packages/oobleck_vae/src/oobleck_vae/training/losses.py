"""The spectral loss and the KL divergence. Audio is (batch, 2, samples).

Every loss is a mean over the examples, so a batch gives the same gradient however it is split over ranks.
"""

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from scipy import signal
from scipy.fft import next_fast_len
from torch import Tensor, nn

from oobleck_vae.vae import Posterior

FFT_SIZES = (2048, 1024, 512, 256, 128, 64, 32)
POWER_FLOOR = 1e-8  # Keeps logarithms and gradients finite in silence.
A_WEIGHTING_POLES_HZ = (20.598997, 20.598997, 107.65265, 737.86223, 12194.217, 12194.217)  # IEC 61672.
A_WEIGHTING_GAIN_DB = 1.9997  # Leaves 1 kHz as it is.
TAPS = 101


class SpectralLoss(nn.Module):
    """Distances between A-weighted spectrograms, averaged over FFT sizes. They do not see the phase."""

    taps: Tensor

    def __init__(self, sample_rate: int, fft_sizes: Sequence[int] = FFT_SIZES) -> None:
        super().__init__()
        self.fft_sizes, self.distance = fft_sizes, Distance()
        self.register_buffer("taps", a_weighting(sample_rate), persistent=False)

    def forward(self, real: Tensor, decoded: Tensor) -> dict[str, Tensor]:
        with torch.autocast(real.device.type, enabled=False):
            real, decoded = convolve(real, self.taps), convolve(decoded, self.taps)
            distances = [self.distance(_spectra(real, size), _spectra(decoded, size)) for size in self.fft_sizes]
        views = torch.cat(distances).mean(0)
        return {"sum_difference": views[:2].mean(), "left_right": views[2:].mean()}


class Distance(nn.Module):
    """Spectral convergence plus the mean error of log magnitudes: (batch, 4), for L + R, L − R, L and R."""

    def forward(self, real: Tensor, decoded: Tensor) -> Tensor:
        real, decoded = _magnitudes(real), _magnitudes(decoded)
        # Relative to the decoded signal, as in Stable Audio: the real difference of a mono recording is silent.
        convergence = (decoded - real).norm(dim=-1) / decoded.norm(dim=-1)
        return convergence + (decoded / real).log().abs().mean(-1)


def a_weighting(sample_rate: int) -> Tensor:
    """The taps of a linear-phase filter, fitted by least squares to the ear's sensitivity."""
    poles = -2 * np.pi * np.array(A_WEIGHTING_POLES_HZ)
    gain = poles[-1] ** 2 * 10 ** (A_WEIGHTING_GAIN_DB / 20)
    digital = signal.bilinear_zpk(np.zeros(4), poles, gain, sample_rate)
    frequencies, response = signal.freqz_zpk(*digital, worN=512, fs=sample_rate)
    return torch.tensor(signal.firls(TAPS, frequencies, abs(response), fs=sample_rate), dtype=torch.float32)


def convolve(audio: Tensor, taps: Tensor) -> Tensor:
    """Filter without delay. A convolution of one channel would be far slower than these FFTs."""
    samples = audio.shape[-1]
    size = next_fast_len(samples + len(taps), real=True)
    filtered = torch.fft.irfft(torch.fft.rfft(audio, size) * torch.fft.rfft(taps, size), size)
    return filtered.narrow(-1, len(taps) // 2, samples)


def _spectra(audio: Tensor, size: int) -> Tensor:
    """(batch, side, part, cells). Real and imaginary parts lie apart, so that what follows is vectorised."""
    window = torch.hann_window(size, dtype=audio.dtype, device=audio.device)
    spectra = torch.view_as_real(torch.stft(audio.flatten(0, 1), size, window=window, return_complex=True))
    return rearrange(spectra, "(b side) bins frames part -> b side part (frames bins)", side=2).contiguous()


def _magnitudes(spectra: Tensor) -> Tensor:
    """(batch, 4, cells). The STFT is linear, so sum and difference need none of their own."""
    left, right = spectra.unbind(1)
    re, im = torch.stack([left + right, left - right, left, right], dim=1).unbind(2)
    return (re * re + im * im).clamp(min=POWER_FLOOR).sqrt()


def kl_divergence(posterior: Posterior) -> Tensor:
    """Twice a frame's divergence from the standard normal, in nats: Stable Audio's weight assumes that factor."""
    variance = posterior.stdev.square()
    return (posterior.mean.square() + variance - variance.log() - 1).sum(1).mean()
