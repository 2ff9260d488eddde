"""Runs of bars, and finding where one returns, so that a new harmony holds wherever its phrase is sung."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from operator import attrgetter

import mir_eval
import numpy as np

from yue2_eval.agreement.content import triad
from yue2_eval.agreement.sequences import Array, similarity
from yue2_score import Chord, ChordLabel, Score

FEWEST_NOTES, ONSET_TOLERANCE = 4, 1 / 8
MELODY_AGREEMENT, CHORD_AGREEMENT = 0.8, 0.75

ONSET, END = attrgetter("onset"), attrgetter("end")


@dataclass(frozen=True)
class Phrase:
    """Its notes and chords are given by their indices in the score."""

    score: Score
    bars: range  # Numbered from 1.

    @property
    def start(self) -> Fraction:
        return self.score.barlines[self.bars.start - 1]

    @property
    def end(self) -> Fraction:
        return self.score.barlines[self.bars.stop - 1]

    @cached_property
    def notes(self) -> range:
        """Those that start in it."""
        return range(*(bisect_left(self.score.vocal, time, key=ONSET) for time in (self.start, self.end)))

    @property
    def whole_chords(self) -> range:
        chords = self.score.chords
        return range(bisect_left(chords, self.start, key=ONSET), bisect_right(chords, self.end, key=END))

    @cached_property
    def progression(self) -> list[Chord]:
        """The chords that sound in it, cut to fit, and timed from its start."""
        chords, start, end = self.score.chords, self.start, self.end
        return [
            Chord(max(chord.onset, start) - start, min(chord.end, end) - max(chord.onset, start), chord.symbol)
            for chord in chords[bisect_right(chords, start, key=END) : bisect_left(chords, end, key=ONSET)]
        ]

    def returns(self) -> Iterator[Phrase]:
        """The other runs of bars, each within one section, that match this one."""
        for section in self.score.section_bars():
            for first in range(section.start, section.stop - len(self.bars) + 1):
                other = Phrase(self.score, range(first, first + len(self.bars)))
                if first != self.bars.start and self._matches(other):
                    yield other

    def _matches(self, other: Phrase) -> bool:
        if other.end - other.start != self.end - self.start:
            return False
        if other.progression == self.progression:
            return True
        if min(len(self.notes), len(other.notes)) < FEWEST_NOTES:
            return False
        (onsets, classes), (other_onsets, other_classes) = self._tune(), other._tune()
        together = mir_eval.util.match_events(onsets, other_onsets, ONSET_TOLERANCE)
        onset_f1 = 2 * len(together) / (len(onsets) + len(other_onsets))
        is_same_tune = min(similarity(classes, other_classes), onset_f1) >= MELODY_AGREEMENT
        return is_same_tune and self._shared_chords(other) >= CHORD_AGREEMENT

    def _tune(self) -> tuple[Array, Array]:
        notes = [self.score.vocal[at] for at in self.notes]
        return np.array([float(note.onset - self.start) for note in notes]), np.array([n.pitch % 12 for n in notes])

    def _shared_chords(self, other: Phrase) -> Fraction:
        """The share of this phrase's harmonized time in which the other has the same triad."""
        overlaps = (
            max(min(ours.end, theirs.end) - max(ours.onset, theirs.onset), Fraction(0))
            for ours in self.progression
            for theirs in other.progression
            if triad_of(ours) == triad_of(theirs)
        )
        return Fraction(sum(overlaps), sum(chord.duration for chord in self.progression))


def transferred(shifts: Mapping[int, int], phrase: Phrase) -> dict[int, int]:
    """Chord index → semitones: the phrase's `shifts`, and the same for its chords wherever it returns.

    A chord follows only if its symbol, place and length are the same. A return that contradicts another is skipped.
    """
    chords, result = phrase.score.chords, dict(shifts)
    wanted = {chords[at]._replace(onset=chords[at].onset - phrase.start): shift for at, shift in shifts.items()}
    for other in phrase.returns() if shifts else ():
        placed = {at: chords[at]._replace(onset=chords[at].onset - other.start) for at in other.whole_chords}
        proposed = {at: wanted[chord] for at, chord in placed.items() if chord in wanted}
        if all(result.get(at, shift) == shift for at, shift in proposed.items()):
            result |= proposed
    return result


def triad_of(chord: Chord) -> int:
    return triad(str(ChordLabel.from_symbol(chord.symbol)))
