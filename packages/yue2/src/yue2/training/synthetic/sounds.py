"""The instruments. A sound depends only on its timbre, pitch and length, so a small model can learn it by heart.

Every partial lies on a semitone, as on a drawbar organ, and none is high. A few latents can then hold them all.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from yue2_base.audio import Audio

SAMPLE_RATE = 48_000
ATTACK, RELEASE = 0.024, 0.04  # Seconds. Both lie within the note's own time.
BRIGHTEST, SILENT = 84, 97  # Between these pitches, partials fade out.


class Timbre(NamedTuple):
    partials: tuple[tuple[int, float], ...]  # Semitones above the note, and amplitude.
    decay: float  # Seconds.
    sustain: float  # The share of its level that a long note keeps.


class Drum(NamedTuple):
    partials: tuple[tuple[int, float], ...]  # Pitch and amplitude.
    seconds: float


FLUTE = Timbre(((0, 1), (12, 0.3), (19, 0.08)), decay=0.3, sustain=0.8)
REED = Timbre(((0, 1), (12, 0.12), (19, 0.4)), decay=0.3, sustain=0.8)
BELL = Timbre(((0, 1.45), (12, 0.7)), decay=0.2, sustain=0.2)
PIANO = Timbre(((0, 1), (12, 0.35)), decay=0.3, sustain=0.15)
ORGAN = Timbre(((0, 1), (12, 0.5)), decay=1, sustain=1)
PLUCK = Timbre(((0, 1), (12, 0.5), (19, 0.25)), decay=0.15, sustain=0.1)
BASS = Timbre(((0, 1), (12, 0.4)), decay=0.3, sustain=0.5)

KICK = Drum(((33, 0.22), (40, 0.1)), seconds=0.12)
SNARE = Drum(((54, 0.09), (61, 0.05), (70, 0.04), (77, 0.035), (83, 0.03), (88, 0.03)), seconds=0.08)
TICK = Drum(((91, 0.03), (94, 0.03)), seconds=0.04)
BLOCK = Drum(((79, 0.05), (86, 0.04)), seconds=0.04)


@lru_cache(maxsize=2048)
def note(timbre: Timbre, pitch: int, samples: int) -> Audio:
    time = np.arange(samples) / SAMPLE_RATE
    partials = [(pitch + above, level * _brightness(pitch + above)) for above, level in timbre.partials]
    level = timbre.sustain + (1 - timbre.sustain) * np.exp(-time / timbre.decay)
    return (_sines(partials, time) * level * _rise(time / ATTACK) * _rise(time[::-1] / RELEASE)).astype(np.float32)


@lru_cache
def hit(drum: Drum) -> Audio:
    time = np.arange(round(drum.seconds * SAMPLE_RATE)) / SAMPLE_RATE
    level = _rise(time / 0.004) * (1 - time / drum.seconds) ** 2
    return (_sines(list(drum.partials), time) * level).astype(np.float32)


def _sines(partials: list[tuple[int, float]], time: np.ndarray) -> np.ndarray:
    pitches, levels = np.array(partials).T
    return np.asarray(levels @ np.sin(2 * np.pi * np.outer(440 * 2 ** ((pitches - 69) / 12), time)))


def _brightness(pitch: int) -> float:
    return min(max((SILENT - pitch) / (SILENT - BRIGHTEST), 0), 1)


def _rise(progress: np.ndarray) -> np.ndarray:
    return np.asarray(np.sin(np.pi / 2 * np.minimum(progress, 1)) ** 2)
