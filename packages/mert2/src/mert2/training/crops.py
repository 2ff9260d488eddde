"""The examples of every stage: a song, or as much of it as fits, with its targets frame by frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mert2.training.spectra import FRAME_SAMPLES, RATE
from yue2_base import InputError
from yue2_base.training.feed import Examples, Random
from yue2_base.training.shards import Song

FRAME_RATE = RATE / FRAME_SAMPLES


class Batch(NamedTuple):
    waveforms: list[Tensor]  # Each (samples,), of whole frames.
    frames: dict[str, Tensor]  # Each (all rows' frames, …), one row after another.
    lyrics: list[Tensor | None]  # Only a whole song has them.

    @property
    def lengths(self) -> list[int]:
        return [len(waveform) // FRAME_SAMPLES for waveform in self.waveforms]


@dataclass
class Masking:
    """Spans of the waveform become noise.

    Args:
        span_seconds: The length of each.
        share: Of the spans that are masked.
        noise: Its deviation, where full scale is 1.
    """

    span_seconds: float = 0.4
    share: float = 0.6
    noise: float = 0.1

    def __post_init__(self) -> None:
        if not (self.span_seconds * FRAME_RATE >= 1 and 0 < self.share < 1 and self.noise >= 0):
            raise InputError("masking needs span_seconds of at least 0.04, a share between 0 and 1, and noise from 0")

    def __call__(self, waveform: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        """The masked waveform, and which of its frames are masked."""
        frames = waveform.view(-1, FRAME_SAMPLES).clone()
        spans = np.arange(len(frames)) // round(self.span_seconds * FRAME_RATE)
        order = random.permutation(spans[-1] + 1)
        masked = torch.from_numpy(order[spans] < max(1, round(self.share * len(order))))
        noise = random.standard_normal((int(masked.sum()), FRAME_SAMPLES), np.float32)
        frames[masked] = self.noise * torch.from_numpy(noise)
        return frames.flatten(), masked


class Crops(Examples):
    """`fields` names the stored tensors to read. Each frame also gets a `ticket`, by which ranks draw frames alike."""

    def __init__(
        self, songs: Sequence[Song], fields: Sequence[str], max_seconds: float, masking: Masking | None = None
    ) -> None:
        super().__init__(songs)
        if not max_seconds >= 1:
            raise InputError(f"max_seconds must be at least 1, not {max_seconds}")
        self.fields, self.max_frames, self.masking = fields, int(max_seconds * FRAME_RATE), masking

    def make(self, item: Song, random: Random) -> Batch:
        total = item.length("mel")
        count = min(total, self.max_frames)
        start = int(random.integers(total - count + 1))
        frames = {field: item.read(field, start, start + count) for field in self.fields if field != "audio"}
        frames["ticket"] = torch.from_numpy(random.random(count, np.float32))
        if "audio" not in self.fields:
            return Batch([], frames, [])
        waveform = item.read("audio", start * FRAME_SAMPLES, (start + count) * FRAME_SAMPLES)
        if self.masking:
            waveform, frames["masked"] = self.masking(waveform, random)
        return Batch([waveform], frames, [item.read("lyrics") if "lyrics" in item and count == total else None])

    def collate(self, examples: list[Batch]) -> Batch:
        return Batch(
            [waveform for example in examples for waveform in example.waveforms],
            {field: torch.cat([example.frames[field] for example in examples]) for field in examples[0].frames},
            [lyrics for example in examples for lyrics in example.lyrics],
        )
