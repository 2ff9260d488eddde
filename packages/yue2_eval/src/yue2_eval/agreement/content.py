"""A score or a transcription, reduced to the symbols that are compared.

A chord is 12 × its triad's quality + its root, and a key is 12 × its mode + its tonic, so both transpose alike.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import mir_eval
import numpy as np

from yue2_eval.agreement.sequences import Array
from yue2_eval.heard import Heard, Span
from yue2_score import Score

TRIADS = ((4, 7), (3, 7), (3, 6), (4, 8), (5, 7), (2, 7))  # Major, minor, diminished, augmented, sus4, sus2.
MODES = ("major", "minor")
UNKNOWN = 255  # No symbol of a score's.
NO_CHORD, SILENCE = "N", "silence"
SLACK = 1e-6  # By which times may differ through rounding alone.


class Events(NamedTuple):
    """In order of time, in seconds."""

    starts: Array
    ends: Array
    symbols: Array

    def where(self, chosen: Array) -> Events:
        return Events(*(column[chosen] for column in self))

    def at(self, times: Array) -> Array:
        """The symbol that holds at each time."""
        index = np.searchsorted(self.starts, times + SLACK) - 1
        return np.where(times < np.append(self.ends, -np.inf)[index], np.append(self.symbols, UNKNOWN)[index], UNKNOWN)

    def merged(self) -> Events:
        """Neighbours with the same symbol as one."""
        if not len(self.symbols):
            return self
        changes = self.symbols[1:] != self.symbols[:-1]
        firsts, lasts = np.append(True, changes), np.append(changes, True)
        return Events(self.starts[firsts], self.ends[lasts], self.symbols[firsts])


@dataclass(frozen=True)
class Content:
    """What `heard` does not report is empty here. Silence is not a section, nor "N" a chord."""

    heard: Heard
    notes: Events
    chords: Events
    keys: Events
    sections: Events

    @staticmethod
    def of(music: Score | Heard) -> Content:
        heard = Heard.from_score(music) if isinstance(music, Score) else music
        return Content(
            heard,
            notes=_events(heard.notes or (), int),
            chords=_events([chord for chord in heard.chords or () if chord.label != NO_CHORD], triad),
            keys=_events(heard.keys or (), key_symbol),
            sections=_events([each for each in heard.sections or () if role(each.label) != SILENCE], role).merged(),
        )

    @property
    def melody(self) -> Array:
        return self.notes.symbols

    @cached_property
    def harmony(self) -> Array:
        return self.chords.merged().symbols

    def shifted(self, semitones: int) -> Content:
        return replace(
            self,
            notes=self.notes._replace(symbols=self.melody + semitones),
            chords=self.chords._replace(symbols=rotated(self.chords.symbols, semitones)),
            keys=self.keys._replace(symbols=rotated(self.keys.symbols, semitones)),
        )

    def between(self, start: float, end: float) -> Content:
        """With only the notes that start, and the chords that sound, in that time."""
        notes = self.notes.where((self.notes.starts > start - SLACK) & (self.notes.starts < end - SLACK))
        chords = self.chords.where((self.chords.ends > start + SLACK) & (self.chords.starts < end - SLACK))
        return Content(self.heard, notes, chords, self.keys, self.sections)


def rotated(symbols: Array, semitones: int) -> Array:
    return symbols // 12 * 12 + (symbols + semitones) % 12


@lru_cache(maxsize=4096)
def triad(label: str) -> int:
    """Without extensions and inversions: "C:7/3" is "C:maj"."""
    try:
        root, tones, _ = mir_eval.chord.encode(label.partition("/")[0])
    except mir_eval.chord.InvalidChordException:
        return UNKNOWN
    fitting = (quality for quality, (third, fifth) in enumerate(TRIADS) if tones[third] == tones[fifth] == 1)
    return next((12 * quality + int(root) for quality in fitting), UNKNOWN)


def key_symbol(label: str) -> int:
    match = re.fullmatch("([A-G][#b]?) (major|minor)", label)
    return 12 * MODES.index(match[2]) + mir_eval.chord.pitch_class_to_semitone(match[1]) if match else UNKNOWN


def role(label: str) -> str:
    """ "Verse 2" → "verse"."""
    return label.casefold().strip().rstrip("0123456789 _")


def _events(events: Sequence[Span | tuple[float, float, int]], symbol: Callable[[Any], int | str]) -> Events:
    starts, ends = (np.array([event[side] for event in events], float) for side in (0, 1))
    return Events(starts, ends, np.array([symbol(event[2]) for event in events], None if events else int))
