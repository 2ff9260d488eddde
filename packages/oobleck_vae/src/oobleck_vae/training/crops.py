"""The examples: crops of prepared recordings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oobleck_vae.config import OobleckConfig
from oobleck_vae.training.prepare import FIELD, FULL_SCALE
from yue2_base.training.feed import Examples, Random
from yue2_base.training.shards import Song


def excerpt(song: Song, start: int, samples: int) -> Tensor:
    """float32 (2, samples), with silence after the song's end."""
    audio = song.read(FIELD, start, start + samples).T / FULL_SCALE
    return F.pad(audio, (0, samples - audio.shape[1]))


class Crop(NamedTuple):
    audio: Tensor  # (2, samples)
    noise: Tensor  # (latent_dim, frames): which sample of the posterior is decoded.


class Crops(Examples):
    """Of just the length that the decoder gives back."""

    def __init__(self, songs: Sequence[Song], config: OobleckConfig, frames: int, aligned: bool) -> None:
        super().__init__(songs)
        self.samples, self.latent_shape = config.decoded_samples(frames), (config.latent_dim, frames)
        self.grid = config.hop if aligned else 1

    def make(self, song: Song, random: Random) -> Crop:
        last = max(0, song.length(FIELD) - self.samples)
        start = self.grid * int(random.integers(last // self.grid + 1))
        noise = random.standard_normal(self.latent_shape, dtype=np.float32)
        return Crop(excerpt(song, start, self.samples), torch.from_numpy(noise))

    def some(self, count: int) -> Tensor:
        """The audio of `count` crops, the same on every rank."""
        random = np.random.default_rng(0)
        indices = random.choice(len(self.songs), count).tolist()
        return torch.stack([self.make(self.songs[index], random).audio for index in indices])
