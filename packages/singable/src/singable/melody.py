"""A score's vocal line as a singer meets it: notes that each take a syllable, in phrases that each take a line."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from singable.words import LEANING
from yue2_base import InputError
from yue2_score import Meter, Note, Score

OFF_BEAT, BEAT, HALF_BAR, DOWNBEAT = range(4)
MAX_NOTES = 10_000  # A six-minute song has under 1,500.
MAX_PHRASE = 24
USUAL_PHRASE = 8
LONGEST_MELISMA = 8  # More notes without words are a passage that has none yet.
CUT_COST = 1.5  # What a pause must be worth to end a line, when the lines' lengths do not care.


class Sung(NamedTuple):
    """A note for one syllable. Times are in quarter notes."""

    onset: float
    duration: float
    pitch: int
    beat: int  # From OFF_BEAT to DOWNBEAT.
    bar: int = 0
    section: int = -1  # Its place among the score's sections, or -1 before the first.
    lyric: str = ""

    @property
    def end(self) -> float:
        return self.onset + self.duration


class Phrase(tuple[Sung, ...]):
    """The notes of one line."""

    @property
    def section(self) -> int:
        """That of its middle, since a line often starts with an upbeat in the section before."""
        return self[len(self) // 2].section

    @property
    def bars(self) -> tuple[int, int]:
        return self[0].bar, self[-1].bar

    def long_notes(self) -> list[bool]:
        """Those in the upper half by duration. Notes of one length share their mean rank."""
        return [
            sum((other.duration < note.duration) - (other.duration > note.duration) for other in self) > 0
            for note in self
        ]

    def peaks(self) -> list[bool]:
        """Those that are higher than both neighbours."""
        pitches = [math.inf, *(note.pitch for note in self), math.inf]
        return [pitches[place] < note.pitch > pitches[place + 2] for place, note in enumerate(self)]

    @cached_property
    def strengths(self) -> list[float]:
        """1 for a beat that stands out from its neighbours', and less for a long note and for a peak."""
        around = [[other.beat for other in self[max(0, place - 1) : place + 2]] for place in range(len(self))]
        strong = [note.beat == max(beats) > min(beats) for note, beats in zip(self, around, strict=True)]
        return [
            beat + 0.5 * long + 0.25 * peak
            for beat, long, peak in zip(strong, self.long_notes(), self.peaks(), strict=True)
        ]


def phrases(score: Score) -> list[Phrase]:
    """The vocal line, cut at rests, held notes and bar lines, and where its own words, if any, end a line."""
    notes = sung_notes(score)
    worth = pauses(notes)
    best = [(0.0, 0)]  # For each number of notes: the least cost of cutting them up, and where the last phrase starts.
    for end in range(1, len(notes) + 1):
        starts = range(max(0, end - MAX_PHRASE), end)
        cost, start = min((best[start][0] + _length_cost(end - start), start) for start in starts)
        if cost == math.inf:
            raise InputError(
                f"bar {notes[start].bar} has a phrase that is too long to sing: over {MAX_PHRASE} notes "
                "with no rest, held note or bar line; put a rest in it"
            )
        best.append((cost + CUT_COST - worth[end], start))
    cuts = [len(notes)]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][1])
    return [Phrase(notes[start:end]) for start, end in pairwise(reversed(cuts))]


def sung_notes(score: Score) -> list[Sung]:
    """One for each vocal note. Where the score has words, the notes of a melisma are joined."""
    if not score.vocal:
        hint = "; its tune is in the instrumental voice" if score.instrumental else ""
        raise InputError(f"the score has no vocal notes, so there is nothing to sing{hint}")
    if len(score.vocal) > MAX_NOTES:
        raise InputError(f"the score has {len(score.vocal):,} vocal notes; the limit is {MAX_NOTES:,}")
    runs: list[list[Note]] = []
    for note in score.vocal:
        if runs and runs[-1][0].lyric and not note.lyric and note.onset == runs[-1][-1].end:
            runs[-1].append(note)
        else:
            runs.append([note])
    sections = {bar: place for place, bars in enumerate(score.section_bars()) for bar in bars} if score.sections else {}
    notes = []
    for run in runs:
        for note in [run[0]._replace(duration=run[-1].end - run[0].onset)] if len(run) <= LONGEST_MELISMA else run:
            bar = score.bar_at(note.onset)
            beat = _beat(note.onset - score.barlines[bar - 1], note.duration, score.meters[bar - 1])
            times = float(note.onset), float(note.duration)
            notes.append(Sung(*times, note.pitch, beat, bar, sections.get(bar, -1), note.lyric))
    return notes


def pauses(notes: Sequence[Sung]) -> list[float]:
    """How well a line can end before each note, and after the last: about 1 at a held note, 3 at a clear rest."""
    gaps = [after.onset - note.onset for note, after in pairwise(notes)]
    worth = [0.0]
    for place, (note, after) in enumerate(pairwise(notes)):
        rest, usual = after.onset - note.end, median(gaps[max(0, place - 6) : place + 7])
        heard = max(0, math.log2(gaps[place] / usual)) + (rest >= 0.5) + min(rest, 16) / 2
        heard += 0.3 * (after.bar > note.bar) + 0.5 * (after.section > note.section)
        written = _pause_in_words(note.lyric, after.lyric)
        worth.append(heard + written if heard or rest or written > 0 else -math.inf)
    return [*worth, 0.0]


def _pause_in_words(syllable: str, after: str) -> float:
    if not (syllable and after):
        return 0
    if syllable.rstrip().endswith("-"):
        return -8
    if syllable.endswith("\n"):
        return 8
    word = re.sub(r"^\W+|\W+$", "", after[:40])
    is_capital = word[:1].isupper() and word != "I"
    is_marked = bool(re.search(r"[.,;:!?，。！？]\W*$", syllable[-8:]))
    if not is_marked and syllable.strip().lower() in LEANING:
        return -4
    # "And" has a capital only where it opens a line; a name has one anywhere.
    return 1.5 * is_marked + 1.5 * is_capital + 1.5 * (is_capital and word.lower() in LEANING) - 1


def _length_cost(notes: int) -> float:
    return ((notes - USUAL_PHRASE) / 4) ** 2 + max(0, 3 - notes)


def _beat(place: Fraction, duration: Fraction, meter: Meter) -> int:
    """A note that comes just before a beat and holds through it is heard as on it."""
    is_compound = meter.numerator > 3 and meter.numerator % 3 == 0
    beat = Fraction(12 if is_compound else 4, meter.denominator)
    early = -place % beat
    if early > beat / 2 or early >= duration:
        return OFF_BEAT
    place = (place + early) % meter.quarters
    return DOWNBEAT if place == 0 else HALF_BAR if 2 * place == meter.quarters else BEAT
