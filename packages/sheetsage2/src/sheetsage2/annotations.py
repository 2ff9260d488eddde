"""Events → annotations: notes, beats and labelled intervals, in seconds."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from sheetsage2.beats import Beat, read_beats
from sheetsage2.notices import Notices
from sheetsage2.timing import TimedEvent
from sheetsage2.vocabulary import KEY_NAMES, NO_CHORD
from yue2_score import ChordLabel


class PlayedNote(NamedTuple):
    start: float
    end: float
    pitch: int
    track: int


class Interval(NamedTuple):
    start: float
    end: float
    label: str


@dataclass(frozen=True)
class Annotations:
    duration: float
    notes: Sequence[PlayedNote]  # They may overlap.
    beats: Sequence[Beat]
    chords: Sequence[Interval]
    keys: Sequence[Interval]
    sections: Sequence[Interval]

    @staticmethod
    def from_events(events: Sequence[TimedEvent], duration: float, warnings: Notices) -> Annotations:
        """The events are in order of time."""
        notes = sorted(
            PlayedNote(timed.time, end, onset.pitch, onset.track)
            for timed in events
            for onset, end in zip(timed.event.melody, timed.note_ends, strict=True)
        )
        keys = _intervals(((timed.time, timed.event.key) for timed in events), duration)
        chords = _intervals(((timed.time, timed.event.chord) for timed in events), duration)
        sections = _intervals(((timed.time, timed.event.structure) for timed in events), duration)
        return Annotations(duration, notes, read_beats(events, warnings), spelled(chords, keys), keys, sections)

    def track(self, number: int) -> list[PlayedNote]:
        return [note for note in self.notes if note.track == number]

    def harmony(self) -> list[tuple[float, float, ChordLabel]]:
        """The chords that sound."""
        return [(start, end, ChordLabel.parse(label)) for start, end, label in self.chords if label != NO_CHORD]


def spelled(chords: Sequence[Interval], keys: Sequence[Interval]) -> list[Interval]:
    """The model knows only sharps. Each root is renamed to suit the key in the middle of its chord."""
    if not keys:
        return list(chords)
    ends = [key.end for key in keys[:-1]]
    return [
        Interval(start, end, _spelled(label, keys[bisect_left(ends, (start + end) / 2)].label))
        for start, end, label in chords
    ]


@cache
def _spelled(chord: str, key: str) -> str:
    return chord if chord == NO_CHORD else str(ChordLabel.parse(chord).spelled_in(KEY_NAMES[key]))


def _intervals(labels: Iterable[tuple[float, str | None]], duration: float) -> list[Interval]:
    """Each label holds until the next."""
    starts = [(time, label) for time, label in labels if label]
    ends = [*(time for time, _ in starts[1:]), duration]
    return [Interval(start, end, label) for (start, label), end in zip(starts, ends, strict=False) if end > start]
