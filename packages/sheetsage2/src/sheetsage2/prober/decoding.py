"""Logits → labels, in seconds. Key, chord, structure and melody change only on the grid that the rhythm gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sheetsage2.annotations import Interval, PlayedNote
from sheetsage2.labels import Count
from sheetsage2.prober.config import REST, TICKS_PER_FRAME
from sheetsage2.prober.rhythm import decode_bars, decode_beats, subdivided
from sheetsage2.prober.viterbi import Floats, Integers, segments
from sheetsage2.vocabulary import CHORDS, KEYS, STEPS_PER_BEAT, STRUCTURES
from yue2_base import InputError

# What a change earns, beside logits that are summed over seconds.
KEY_CHANGE = -12.0
CHORD_CHANGE_AT_BARLINE, CHORD_CHANGE_ON_BEAT, CHORD_CHANGE_OFF_BEAT = -0.2, -0.5, -0.8
NOTE_END = -0.5  # Beside one logit for each step.
DOWNBEAT_TICKS = np.arange(-2, 3)  # Its peak need not fall on the very tick of the beat's.


@dataclass(frozen=True)
class StructuredDecoder:
    """The rhythm of a recording of so many `frames`, and the decoding of the rest on it."""

    beats: Floats
    counts: Sequence[Count]
    frames: int
    frame_rate: float

    @classmethod
    def from_rhythm(cls, logits: Mapping[str, Floats], frame_rate: float) -> Self:
        rate = frame_rate * TICKS_PER_FRAME
        ticks = decode_beats(logits["beat"], rate)
        if len(ticks) < 2:
            raise InputError("fewer than two beats were heard, so there is no grid to label")
        downbeats = logits["downbeat"].take(ticks[:, None] + DOWNBEAT_TICKS, mode="clip").max(axis=1)
        counts = decode_bars(downbeats, logits["meter"][ticks // TICKS_PER_FRAME])
        return cls(ticks / rate, counts, len(logits["meter"]), frame_rate)

    @cached_property
    def grid(self) -> Floats:
        """The (steps + 1,) edges of the steps. The last few may lie past the end."""
        return subdivided(self.beats)

    def keys(self, logits: Floats) -> list[Interval]:
        """(frames, keys) → keys that change at barlines."""
        return self._intervals(logits, KEYS, self._barlines, np.full(len(self._barlines), KEY_CHANGE))

    def chords(self, logits: Floats) -> list[Interval]:
        """(frames, chords) → chords that change on half beats, and rather on strong ones."""
        steps = np.arange(0, len(self.grid) - 1, STEPS_PER_BEAT // 2)
        starts = np.where(steps % STEPS_PER_BEAT, CHORD_CHANGE_OFF_BEAT, CHORD_CHANGE_ON_BEAT)
        starts[np.isin(steps, self._barlines)] = CHORD_CHANGE_AT_BARLINE
        return self._intervals(logits, CHORDS, steps, starts)

    def sections(self, logits: Floats, boundaries: Floats) -> list[Interval]:
        """(frames, structures) and (frames,) → sections that begin at barlines."""
        return self._intervals(logits, STRUCTURES, self._barlines, boundaries[self._frames_at(self._barlines)])

    def notes(self, logits: Floats, onsets: Floats, track: int) -> list[PlayedNote]:
        """(steps, pitches and rest) and (steps,) → one note at a time."""
        starts = np.where(np.arange(REST + 1) == REST, NOTE_END, onsets[:, None])
        spans = ((*self._seconds(first, stop), pitch) for first, stop, pitch in segments(logits, starts))
        return [PlayedNote(start, end, pitch, track) for start, end, pitch in spans if pitch != REST and end > start]

    def _intervals(self, logits: Floats, classes: Sequence[str], steps: Integers, starts: Floats) -> list[Interval]:
        """Labels that may change at these steps, where doing so earns `starts`."""
        edges = np.append(steps, len(self.grid) - 1)
        scores = np.add.reduceat(logits, self._frames_at(edges))[:-1] / self.frame_rate
        found = segments(scores, starts[:, None])
        spans = (Interval(*self._seconds(edges[first], edges[stop]), classes[label]) for first, stop, label in found)
        return [span for span in spans if span.end > span.start]

    @cached_property
    def _barlines(self) -> Integers:
        """In steps. The first beat is one, even in a pickup."""
        return STEPS_PER_BEAT * np.union1d(0, np.flatnonzero([count.number == 1 for count in self.counts]))

    def _frames_at(self, steps: Integers) -> Integers:
        return np.minimum(np.rint(self.grid[steps] * self.frame_rate).astype(int), self.frames - 1)

    def _seconds(self, first: int, stop: int) -> tuple[float, float]:
        return round(float(self.grid[first]), 4), round(min(float(self.grid[stop]), self.frames / self.frame_rate), 4)
