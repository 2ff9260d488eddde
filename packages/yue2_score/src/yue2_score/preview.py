"""A quick sound of a score: both melodies over soft chords, from a few sine waves each."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yue2_score.chords import voicing
from yue2_score.score import Score

SAMPLE_RATE = 32_000  # The lowest at which MP3 has its full range of bit rates.
BLOCK_SAMPLES = 16_384
LOOP_SECONDS = 0.25

Samples = NDArray[np.float32]


class Instrument(NamedTuple):
    harmonics: tuple[float, ...]
    gains: tuple[float, float]  # The peak on the left and on the right.
    attack: float  # Seconds, like the next two.
    decay: float
    release: float
    sustain: float  # The share of the peak to which a long note falls.


# Each plays one sound at a time, and the gains of a side add up to less than 1, so nothing clips.
VOICE = Instrument((1, 0.4, 0.2, 0.08), (0.42, 0.42), attack=0.015, decay=0.3, release=0.04, sustain=0.65)
LEAD = Instrument((1, 0.15, 0.3, 0.05, 0.08), (0.18, 0.28), attack=0.006, decay=0.2, release=0.04, sustain=0.3)
PAD = Instrument((1, 0.3, 0.1), (0.34, 0.26), attack=0.03, decay=0.8, release=0.08, sustain=0.5)


class Sound(NamedTuple):
    start: int  # In samples.
    stop: int
    pitches: tuple[int, ...]
    instrument: Instrument


def blocks(score: Score) -> Iterator[Samples]:
    """Stereo blocks (2, samples) that together last `score.seconds`."""

    def sample(time: Fraction) -> int:
        return round(time * 60 * SAMPLE_RATE / score.tempo)

    sounds = [Sound(sample(chord.onset), sample(chord.end), voicing(chord.symbol), PAD) for chord in score.chords]
    for notes, instrument in ((score.vocal, VOICE), (score.instrumental, LEAD)):
        sounds += [Sound(sample(note.onset), sample(note.end), (note.pitch,), instrument) for note in notes]
    waiting, total = deque(sorted(sounds)), sample(score.barlines[-1])
    playing: list[Sound] = []
    for start in range(0, total, BLOCK_SAMPLES):
        stop = min(start + BLOCK_SAMPLES, total)
        while waiting and waiting[0].start < stop:
            playing.append(waiting.popleft())
        block = np.zeros((2, stop - start), np.float32)
        for sound in playing:
            first, last = max(sound.start, start), min(sound.stop, stop)
            wave = _wave(sound, first - sound.start, last - first)
            for side, gain in zip(block, sound.instrument.gains, strict=True):
                side[first - start : last - start] += gain * wave
        playing = [sound for sound in playing if sound.stop > stop]
        yield block


def _wave(sound: Sound, age: int, length: int) -> Samples:
    """`length` samples of a sound from `age` on. It rises from silence and returns to it within its own time."""
    instrument = sound.instrument
    wave = np.zeros(length, np.float32)
    for pitch in sound.pitches:
        loop, period = _loop(pitch, instrument.harmonics)
        wave += loop[age % period :][:length]
    steps = np.arange(length, dtype=np.float32)
    since, until = (age + steps) / SAMPLE_RATE, (sound.stop - sound.start - age - steps) / SAMPLE_RATE
    fade = np.minimum(np.minimum(since / instrument.attack, until / instrument.release), 1)
    level = instrument.sustain + (1 - instrument.sustain) / (1 + since / instrument.decay)
    wave *= fade * level / len(sound.pitches)
    return wave


@lru_cache(maxsize=128)
def _loop(pitch: int, harmonics: tuple[float, ...]) -> tuple[Samples, int]:
    """A steady tone with a peak of 1, and the samples after which it repeats. A block can be cut from any of those."""
    hertz = 440 * 2 ** ((pitch - 69) / 12)
    cycles = round(hertz * LOOP_SECONDS)
    period = round(cycles * SAMPLE_RATE / hertz)
    phase = 2 * np.pi * cycles / period * np.arange(period)
    audible = harmonics[: int(SAMPLE_RATE / 2 / hertz)]
    tone = np.sum([weight * np.sin(number * phase) for number, weight in enumerate(audible, 1)], axis=0)
    return np.resize(tone / np.abs(tone).max(), period + BLOCK_SAMPLES).astype(np.float32), period
