"""How closely an autoencoder gives back its input.

Audio is (…, channels, samples). Each channel of each item is scored alone, and the scores are averaged into one
differentiable number. Both distances are spectral convergence plus the mean absolute difference of log magnitudes,
at the resolutions that auraloss uses by default, and are 0 for a perfect copy.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from nnAudio.librosa_functions import get_mel
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.audio import scale_invariant_signal_distortion_ratio

from yue2_base import InputError


class Resolution(NamedTuple):
    """In samples."""

    fft: int
    hop: int
    window: int


STFT_RESOLUTIONS = (Resolution(1024, 120, 600), Resolution(2048, 240, 1200), Resolution(512, 50, 240))
MEL_RESOLUTION, MEL_BANDS = Resolution(1024, 256, 1024), 128
POWER_FLOOR = 1e-8  # Keeps logarithms and gradients finite in silence.


def validate(reference: Tensor, estimate: Tensor) -> None:
    if reference.shape != estimate.shape or reference.ndim < 2 or not reference.numel():
        shapes = f"{tuple(reference.shape)} and {tuple(estimate.shape)}"
        raise InputError(f"the signals must have one shape, (…, channels, samples), and not be empty; got {shapes}")
    if not (reference.is_floating_point() and estimate.is_floating_point()):
        raise InputError("the signals must be floating point, with full scale at ±1")


def stft_distance(reference: Tensor, estimate: Tensor, resolutions: Sequence[Resolution] = STFT_RESOLUTIONS) -> Tensor:
    signals = _signals(reference, estimate)
    return torch.stack([_distance(*(_magnitudes(x, each) for x in signals)) for each in resolutions]).mean()


def mel_distance(reference: Tensor, estimate: Tensor, rate: int) -> Tensor:
    spectra = [_magnitudes(x, MEL_RESOLUTION) for x in _signals(reference, estimate)]
    with torch.autocast(reference.device.type, enabled=False):
        return _distance(*(torch.tensor(_mel_filters(rate)).to(spectrum) @ spectrum for spectrum in spectra))


def si_sdr(reference: Tensor, estimate: Tensor) -> Tensor:
    """The scale-invariant signal-to-distortion ratio in dB, after removing each signal's mean. Higher is better."""
    reference, estimate = _signals(reference, estimate)
    return scale_invariant_signal_distortion_ratio(estimate, reference, zero_mean=True).mean()


def evaluate(reference: Tensor, estimate: Tensor, rate: int) -> dict[str, float]:
    with torch.no_grad():
        return {
            "stft_distance": stft_distance(reference, estimate).item(),
            "mel_distance": mel_distance(reference, estimate, rate).item(),
            "si_sdr": si_sdr(reference, estimate).item(),
        }


def _signals(reference: Tensor, estimate: Tensor) -> list[Tensor]:
    validate(reference, estimate)
    dtype = torch.promote_types(torch.result_type(reference, estimate), torch.float32)
    return [rearrange(x.to(dtype), "... samples -> (...) samples") for x in (reference, estimate)]


def _magnitudes(signals: Tensor, resolution: Resolution) -> Tensor:
    """(signals, samples) → (signals, bins, frames)."""
    signals = F.pad(signals, (0, max(0, resolution.fft - signals.shape[1])))  # Reflection needs something to reflect.
    window = torch.hann_window(resolution.window, dtype=signals.dtype, device=signals.device)
    spectrum = torch.stft(signals, *resolution, window, return_complex=True)
    return (spectrum.real.square() + spectrum.imag.square()).clamp(min=POWER_FLOOR).sqrt()


def _distance(reference: Tensor, estimate: Tensor) -> Tensor:
    convergence = torch.linalg.matrix_norm(reference - estimate) / torch.linalg.matrix_norm(reference)
    return convergence.mean() + F.l1_loss(estimate.log(), reference.log())


@cache
def _mel_filters(rate: int) -> NDArray[np.float32]:
    """(bands, bins). At high rates the lowest bands fall between the bins, and are left out."""
    if rate <= 0:
        raise InputError(f"the sample rate must be positive, not {rate}")
    with warnings.catch_warnings(action="ignore"):
        filters = get_mel(rate, MEL_RESOLUTION.fft, MEL_BANDS)
    return filters[filters.any(axis=1)]
