"""A narrower front end for a small encoder. It is not in the paper, and changes only the stored mel filters."""

from dataclasses import dataclass

from torch import Tensor

from mert2.config import MERT2Config
from mert2.mel import LEAST_POWER, mel_filters
from yue2_base import InputError


@dataclass
class Hearing:
    """What a new encoder can hear.

    Args:
        highest_hertz: Where the mel bands end. Fewer bands can then tell low semitones apart.
        floor_db: Below a full-scale sine. Anything quieter is silence, so faint noise in an empty band goes unheard.
    """

    highest_hertz: float
    floor_db: float

    def filters(self, config: MERT2Config) -> Tensor:
        """(bins, mels), scaled so that the front end's fixed floor falls at `floor_db`."""
        if not (0 < self.highest_hertz <= config.sampling_rate / 2 and self.floor_db < 0):
            raise InputError(f"hearing needs highest_hertz up to {config.sampling_rate // 2}, and floor_db below 0")
        full_scale = (config.n_fft / 4) ** 2  # The peak power of a sine under a Hann window.
        return mel_filters(config, self.highest_hertz) * LEAST_POWER / (full_scale * 10 ** (self.floor_db / 10))
