"""A recording as the encoder hears it: the mean of its channels, at the model's rate."""

import os
from collections.abc import Iterator
from contextlib import closing
from io import BytesIO
from itertools import pairwise
from math import ceil
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mert2.config import MERT2Config
from yue2_base import InputError

Source = str | os.PathLike[str] | bytes | BinaryIO | NDArray[np.floating] | Tensor

MAX_HOURS, MAX_CHANNELS = 24, 32
RATES = range(1000, 768_001)
IN_MEMORY_BYTES = 2**26  # Eleven minutes. Longer recordings wait in a temporary file.
BLOCK_SAMPLES = 2**20


class Recording:
    """Decoded and checked as a whole at once, so that a fault near its end costs no work. Read it in pieces.

    `source` is a file, its bytes, an open stream, or floats of shape (samples,) or (channels, samples) with their rate.
    """

    def __init__(
        self, source: Source, config: MERT2Config, sampling_rate: int | None = None, max_seconds: float | None = None
    ) -> None:
        if max_seconds is not None and not max_seconds > 0:
            raise InputError(f"max_seconds must be above 0, not {max_seconds}")
        self.name = str(source) if isinstance(source, str | os.PathLike) else "the audio"
        self.config, self.rate, self.samples = config, config.sampling_rate, 0
        self._store = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        try:
            self._take(self._blocks(source, sampling_rate), max_seconds)
            if self.samples < config.min_samples:
                lengths = f"{1000 * self.seconds:.0f} ms, and {1000 * config.min_samples / self.rate:.0f} are needed"
                raise InputError(f"{self.name} is too short: it lasts {lengths}")
        except BaseException:
            self.close()
            raise

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def read(self, start: int, count: int) -> Tensor:
        """(count,) samples, which are zero past the end."""
        samples = np.zeros(count, np.float32)
        self._store.seek(start * samples.itemsize)
        self._store.readinto(samples.data)
        return torch.from_numpy(samples)

    def pieces(self, max_seconds: float) -> Iterator[tuple[range, Tensor]]:
        """The frames and samples of as few equal pieces as will do. The last takes the samples that are left over."""
        size = self.config.frame_samples
        frames = self.samples // size
        count = ceil(frames / int(max_seconds * self.config.frame_rate))
        for start, stop in pairwise(frames * index // count for index in range(count + 1)):
            end = self.samples if stop == frames else stop * size
            yield range(start, stop), self.read(start * size, end - start * size)

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self, blocks: Iterator[NDArray[np.float32]], max_seconds: float | None) -> None:
        self.peak = 0.0
        limit = MAX_HOURS * 3600
        wanted = round(min(max_seconds or 2 * limit, 2 * limit) * self.rate)
        with closing(blocks):  # type: ignore[type-var]
            for block in blocks:
                block = block[: wanted - self.samples]
                self._store.write(block.tobytes())
                self.samples += len(block)
                self.peak = max(self.peak, float(np.abs(block).max(initial=0)))
                if self.seconds > limit:
                    raise InputError(f"{self.name} is too long: the limit is {MAX_HOURS} hours")
                if self.samples == wanted:
                    break

    def _blocks(self, source: Source, sampling_rate: int | None) -> Iterator[NDArray[np.float32]]:
        if isinstance(source, np.ndarray | Tensor):
            blocks = _channel_means(source, sampling_rate)
            if sampling_rate == self.rate:
                return blocks
        elif not isinstance(source, str | os.PathLike | bytes) and not hasattr(source, "read"):
            raise TypeError(f"audio must be a path, bytes, a stream, an array or a tensor, not {type(source).__name__}")
        from yue2_base import audio  # Arrays at the model's rate need no av.

        if isinstance(source, np.ndarray | Tensor):
            return audio.resample_mono(blocks, int(sampling_rate or 0), self.rate)
        if isinstance(source, str | os.PathLike):
            return audio.read_mono(Path(os.path.expanduser(source)), self.rate)  # noqa: PTH111  "~take.wav" is a file.
        return audio.read_mono(BytesIO(source if isinstance(source, bytes) else source.read()), self.rate)


def _channel_means(array: NDArray[np.floating] | Tensor, rate: int | None) -> Iterator[NDArray[np.float32]]:
    if rate not in RATES:
        raise InputError(f"an array needs its sampling_rate, from {RATES[0]:,} to {RATES[-1]:,} Hz, not {rate}")
    if isinstance(array, Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if not np.issubdtype(array.dtype, np.floating):
        raise InputError(f"the audio must be floats with full scale at ±1, not {array.dtype}")
    channels = np.atleast_2d(array)
    if channels.ndim != 2 or not 0 < len(channels) <= MAX_CHANNELS:
        raise InputError(f"the audio must have the shape (samples,) or (channels, samples), not {array.shape}")
    if not np.isfinite(channels).all():
        raise InputError("the audio holds samples that are not finite numbers")
    starts = range(0, channels.shape[1], BLOCK_SAMPLES)
    return (channels[:, start : start + BLOCK_SAMPLES].astype(np.float32, order="C").mean(0) for start in starts)
