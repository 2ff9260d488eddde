"""The styles, and playing a score in one of them."""

import re
from collections.abc import Iterator
from fractions import Fraction
from random import Random
from typing import NamedTuple

import numpy as np

from yue2.training.synthetic import sounds
from yue2.training.synthetic.sounds import SAMPLE_RATE, Drum, Timbre
from yue2_base.audio import Audio
from yue2_score import Score, voicing

LEAD_GAIN = 0.225
FULL_SCALE = 2**15  # Rounding to 16 bits halves the files.


class Part(NamedTuple):
    """The pattern has a sign for each sixteenth of a bar; 3/4 leaves out the last four.

    "B" is the bass, "C" the chord, and a digit one of its tones. "-" holds, and "." rests.
    """

    timbre: Timbre
    gain: float
    pattern: str


class Style(NamedTuple):
    words: tuple[str, ...]
    voice: Timbre
    parts: tuple[Part, ...]
    drums: dict[Drum, str]


STYLES = {
    "pop": Style(
        ("bright", "electric piano", "backbeat"),
        sounds.FLUTE,
        (Part(sounds.PIANO, 0.062, "C---C---C---C---"), Part(sounds.BASS, 0.11, "B-----B-B---B---")),
        {sounds.KICK: "x.......x.......", sounds.SNARE: "....x.......x...", sounds.TICK: "..x...x...x...x."},
    ),
    "ballad": Style(
        ("gentle", "organ", "soft drums"),
        sounds.FLUTE,
        (Part(sounds.ORGAN, 0.04, "C-------C-------"), Part(sounds.BASS, 0.115, "B-------B-------")),
        {sounds.KICK: "x...............", sounds.TICK: "....x...x...x..."},
    ),
    "dance": Style(
        ("energetic", "synthesizer", "four on the floor"),
        sounds.REED,
        (Part(sounds.ORGAN, 0.056, "..C-..C-..C-..C-"), Part(sounds.BASS, 0.11, "B-B-B-B-B-B-B-B-")),
        {sounds.KICK: "x...x...x...x...", sounds.SNARE: "....x.......x...", sounds.TICK: "..x...x...x...x."},
    ),
    "folk": Style(
        ("warm", "plucked guitar", "woodblock"),
        sounds.REED,
        (Part(sounds.PLUCK, 0.125, "0-1-2-1-0-1-2-1-"), Part(sounds.BASS, 0.15, "B---....B---....")),
        {sounds.KICK: "x...............", sounds.BLOCK: "....x.......x..."},
    ),
}


def describe(style: str, score: Score, random: Random) -> str:
    """A style text: the name, with some of the style's words."""
    words = STYLES[style].words
    tags = [style, *random.sample(words, random.randint(0, len(words)))]
    return ", ".join(tags if score.vocal else [*tags, "instrumental"])


def perform(score: Score, style: str) -> Audio:
    """(2, samples) at 48 kHz, in strict tempo from time zero. Both channels are the same."""
    mix = lead(score, style) + accompaniment(score, style)
    return np.stack([np.round(mix * FULL_SCALE) / FULL_SCALE] * 2)


def lead(score: Score, style: str) -> Audio:
    track = Track(score)
    for notes, timbre in ((score.vocal, STYLES[style].voice), (score.instrumental, sounds.BELL)):
        for note in notes:
            track.play(timbre, LEAD_GAIN, note.pitch, note.onset, note.end)
    return track.samples


def accompaniment(score: Score, style: str) -> Audio:
    track = Track(score)
    for part in STYLES[style].parts:
        for sign, start, end in _strokes(score, part.pattern):
            for chord in score.chords:
                if chord.onset < end and start < chord.end:  # A change of chord strikes a held note again.
                    bass, *tones = voicing(chord.symbol)
                    for pitch in [bass] if sign == "B" else tones if sign == "C" else [tones[int(sign)]]:
                        track.play(part.timbre, part.gain, pitch, max(start, chord.onset), min(end, chord.end))
    for drum, pattern in STYLES[style].drums.items():
        for _, start, _ in _strokes(score, pattern):
            track.add(sounds.hit(drum), start)
    return track.samples


class Track:
    """One channel, as long as the score. Times are in quarter notes."""

    def __init__(self, score: Score) -> None:
        self.quarter = 60 * SAMPLE_RATE / score.tempo
        self.samples = np.zeros(self.sample(score.barlines[-1]), np.float32)

    def sample(self, time: Fraction) -> int:
        return round(time * self.quarter)

    def play(self, timbre: Timbre, gain: float, pitch: int, start: Fraction, end: Fraction) -> None:
        self.add(gain * sounds.note(timbre, pitch, self.sample(end) - self.sample(start)), start)

    def add(self, sound: Audio, start: Fraction) -> None:
        place = self.samples[self.sample(start) :][: len(sound)]
        place += sound[: len(place)]


def _strokes(score: Score, pattern: str) -> Iterator[tuple[str, Fraction, Fraction]]:
    """The sign, start and end of each stroke, in every bar."""
    for barline, meter in zip(score.barlines, score.meters, strict=False):
        for stroke in re.finditer(r"\w-*", pattern[: int(4 * meter.quarters)]):
            yield stroke[0][0], barline + Fraction(stroke.start(), 4), barline + Fraction(stroke.end(), 4)
