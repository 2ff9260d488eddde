"""Mel, constant-Q and chroma features on MERT2's frames, by nnAudio. Always in float32."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from mert2.config import MERT2Config

RATE, FRAME_SAMPLES = MERT2Config().sampling_rate, MERT2Config().frame_samples
MELS, N_FFT, PITCH_CLASSES, OCTAVES = 128, 2048, 12, 7
LOWEST_HERTZ = 32.703  # C1, so that pitch class 0 is C.
MEL_FLOOR, CQT_FLOOR = 1e-3, 3e-3  # About 70 and 50 dB below a full-scale sine. Quieter detail is not worth learning.
BLOCK_FRAMES = 500


def mel(waveform: Tensor) -> Tensor:
    """(samples,) at 24 kHz → (frames, 128) log power."""
    return (_framed(_mel(), N_FFT, waveform) / MEL_FLOOR).log1p()


def cqt(waveform: Tensor) -> Tensor:
    """(frames, 84): the log magnitude of each semitone from C1 to B7."""
    return (_semitones(waveform) / CQT_FLOOR).log1p()


def chroma(waveform: Tensor) -> Tensor:
    """(frames, 12): each pitch class's magnitude, relative to the strongest. Silence gives zeros."""
    classes = reduce(_semitones(waveform), "frames (octaves classes) -> frames classes", "sum", octaves=OCTAVES)
    return classes / (classes.amax(-1, keepdim=True) + CQT_FLOOR)


def _semitones(waveform: Tensor) -> Tensor:
    return _framed(_cqt(), _cqt().kernel_width, waveform, normalization_type="wrap")


def _framed(transform: Any, width: int, waveform: Tensor, **options: str) -> Tensor:
    """Each window of `width` samples is centred on its frame."""
    margin = (width - FRAME_SAMPLES) // 2
    padded, step = F.pad(waveform.float(), (margin, margin)), BLOCK_FRAMES * FRAME_SAMPLES
    blocks = (padded[start : start + step + 2 * margin] for start in range(0, len(waveform) - FRAME_SAMPLES + 1, step))
    with torch.autocast(waveform.device.type, enabled=False):
        return torch.cat([transform.to(waveform.device)(block, **options)[0].T for block in blocks])


@cache
def _mel() -> Any:
    from nnAudio.features import MelSpectrogram

    return MelSpectrogram(RATE, N_FFT, n_mels=MELS, hop_length=FRAME_SAMPLES, center=False, verbose=False)


@cache
def _cqt() -> Any:
    from nnAudio.features import CQT

    return CQT(RATE, FRAME_SAMPLES, LOWEST_HERTZ, n_bins=OCTAVES * PITCH_CLASSES, center=False, verbose=False)
