"""Changes to a window's sound that leave its labels true. They are not in the paper."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sheetsage2.training.prepare import AUDIO
from yue2_base import InputError
from yue2_base.training.feed import Random
from yue2_base.training.shards import Song


@dataclass
class Augmentation:
    """Each window draws every amount anew, evenly up to these limits.

    Args:
        gain_db: Louder or quieter.
        noise: The deviation of white noise, where full scale is 1.
        bleed: The factor with which another song is mixed in.
    """

    gain_db: float = 0.0
    noise: float = 0.0
    bleed: float = 0.0

    def __post_init__(self) -> None:
        if not all(amount >= 0 for amount in vars(self).values()):
            raise InputError("the augmentation's gain_db, noise and bleed cannot be negative")

    def __call__(self, audio: Tensor, other: Song, random: Random) -> Tensor:
        first = int(random.integers(max(other.length(AUDIO) - len(audio), 0) + 1))
        bleed = other.read(AUDIO, first, first + len(audio))
        mix = audio + random.uniform(0, self.noise) * torch.from_numpy(random.standard_normal(len(audio), np.float32))
        mix[: len(bleed)] += random.uniform(0, self.bleed) * bleed
        return mix * float(10 ** (random.uniform(-self.gain_db, self.gain_db) / 20))
