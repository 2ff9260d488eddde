"""Composing: phrases of four bars on diatonic chords, in which a motif returns and a cadence ends the line.

Everything is written in C major or A minor, with times in sixteenths, and transposed at the end.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from random import Random
from typing import NamedTuple

from yue2_score import Chord, ChordLabel, Key, Meter, Note, Score, Section

TEMPOS = (75, 125)  # The only usual whole tempos whose sixteenths are whole frames of 40 ms.
LEAD = range(60, 84)  # C4 to B5.
MAX_SECONDS = 31
PHRASE_BARS, INTRO_BARS = 4, 2
MINOR_SHARE, WALTZ_SHARE, INTRO_SHARE, INSTRUMENTAL_SHARE = 0.4, 0.25, 0.15, 0.08

# A section's name stands once for each of its phrases.
FORMS = (
    ("verse", "chorus"),
    ("verse", "verse"),
    ("chorus", "chorus"),
    ("verse", "verse", "chorus"),
    ("verse", "chorus", "chorus"),
    ("verse", "chorus", "outro"),
    ("verse", "verse", "chorus", "chorus"),
    ("verse", "chorus", "verse", "chorus"),
    ("verse", "chorus", "bridge", "chorus"),
)
REGISTERS = {"intro": 2, "verse": -2, "chorus": 2, "bridge": 0, "outro": -1}  # Semitones from the tune's middle.

# The lengths that fill one or two beats, and how common each figure is. A negative length is a rest.
FIGURES = {(4,): 8, (2, 2): 6, (8,): 2, (6, 2): 2, (2, 4, 2): 1, (3, 3, 2): 0.5, (-2, 2): 0.5}
SLOW_FIGURES = FIGURES | {(8,): 1, (3, 1): 1, (2, 1, 1): 1, (1, 1, 2): 0.5}
LEAPS = (0.6, 3, 3, 1.5, 1.2, 0.7, 0.02, 0.4, 0.1, 0.1)  # How common a move of so many semitones is.
MOTIF_PULL = 12


class Mode(NamedTuple):
    tonic: str
    dominant: str
    moves: dict[str, str]  # The chords that may follow each chord.


MAJOR = Mode(
    "C", "G", {"C": "F G Am Dm Em", "Dm": "G F Am", "Em": "Am F Dm", "F": "G C Dm", "G": "C Am F Em", "Am": "F Dm G Em"}
)
MINOR = Mode(
    "Am", "E", {"Am": "Dm F G C E", "Dm": "E G Am F", "C": "F G Dm", "F": "G Dm C E", "G": "C Am F", "E": "Am F"}
)


class Bar(NamedTuple):
    chord: str
    lengths: tuple[int, ...]
    pitches: tuple[int, ...]  # One for each length that is not a rest.


def compose(random: Random) -> Score:
    """A lead sheet of 8 to 18 bars, in any of the 24 keys."""
    mode = MINOR if random.random() < MINOR_SHARE else MAJOR
    tempo = random.choices(TEMPOS, (1, 2))[0]
    beats = 3 if random.random() < WALTZ_SHARE else 4
    room = most_bars(tempo, beats)
    form = random.choice([form for form in FORMS if len(form) * PHRASE_BARS <= room])
    has_intro = len(form) * PHRASE_BARS + INTRO_BARS <= room and random.random() < INTRO_SHARE
    shift = random.randrange(-6, 6)
    composer = Composer(random, mode, beats, SLOW_FIGURES if tempo < 100 else FIGURES, shift)

    bars = [("intro", bar) for bar in composer.intro()] if has_intro else []
    for label, following in zip(form, [*form[1:], None], strict=True):
        is_closed = following is None or (following != label and random.random() < 0.5)
        bars += [(label, bar) for bar in composer.phrase(label, mode.tonic if is_closed else mode.dominant)]
    score = _score(bars, tempo, beats, mode.tonic).transpose(shift)
    return score.to_instrument() if random.random() < INSTRUMENTAL_SHARE else score


def most_bars(tempo: int, beats: int) -> int:
    return MAX_SECONDS * tempo // (60 * beats)


class Composer:
    """Writes one tune's phrases, and remembers how each section opens."""

    def __init__(
        self, random: Random, mode: Mode, beats: int, figures: dict[tuple[int, ...], float], shift: int
    ) -> None:
        self.random, self.mode, self.beats, self.figures = random, mode, beats, figures
        self.compass = range(LEAD.start - shift, LEAD.stop - shift)
        self.middle = self.last = random.choice(self.compass[6:-6])
        self.openings: dict[str, tuple[Bar, Bar]] = {}

    def intro(self) -> list[Bar]:
        return [self.bar("intro", self.mode.tonic, self.rhythm()), self.cadence("intro", self.mode.dominant)]

    def phrase(self, label: str, goal: str) -> list[Bar]:
        """The section's two opening bars, its motif again on another chord, and a cadence on the chord `goal`."""
        if label not in self.openings:
            chord = self.random.choice(list(self.mode.moves)) if self.openings else self.mode.tonic
            first = self.bar(label, chord, self.rhythm())
            second = self.bar(label, self.random.choice(self.mode.moves[chord].split()), self.rhythm())
            self.openings[label] = first, second
        motif, answer = self.openings[label]
        self.last = answer.pitches[-1]
        approaches = [chord for chord, moves in self.mode.moves.items() if goal in moves.split()]
        weights = [6 if chord == self.mode.dominant else 1 for chord in approaches]
        varied = self.bar(label, self.random.choices(approaches, weights)[0], motif.lengths, motif.pitches)
        return [motif, answer, varied, self.cadence(label, goal)]

    def rhythm(self) -> tuple[int, ...]:
        lengths: tuple[int, ...] = ()
        while left := 4 * self.beats - sum(map(abs, lengths)):
            fitting = [figure for figure in self.figures if sum(map(abs, figure)) <= left]
            lengths += self.random.choices(fitting, [self.figures[figure] for figure in fitting])[0]
        return lengths

    def bar(self, label: str, chord: str, lengths: tuple[int, ...], motif: Sequence[int] = ()) -> Bar:
        """Long notes and strong beats take the chord's tones, and the line rises and falls as `motif` does."""
        pitches: list[int] = []
        for onset, length in _timed(lengths):
            classes = tones(chord) if onset % 8 == 0 or length > 4 else _scale(chord)
            at = len(pitches)
            pitches.append(self.step(label, classes, motif[at] - motif[at - 1] if motif and at else None))
        return Bar(chord, lengths, tuple(pitches))

    def cadence(self, label: str, chord: str) -> Bar:
        """A note or two, a long one, and a breath. The tune comes to rest only on its tonic."""
        lead_in = self.random.choice([(), (4,), (2, 2)])
        breath = self.random.choice([2, 4])
        pitches = self.bar(label, chord, lead_in).pitches
        last = self.step(
            label, {ChordLabel.from_symbol(chord).root_class} if chord == self.mode.tonic else tones(chord)
        )
        return Bar(chord, (*lead_in, min(4 * self.beats - sum(lead_in) - breath, 8), -breath), (*pitches, last))

    def step(self, label: str, classes: set[int], like: int | None = None) -> int:
        """The next pitch: near the last one, near the section's register, and by about the interval `like`."""

        def weight(pitch: int) -> float:
            move = pitch - self.last
            leap = LEAPS[abs(move)] if abs(move) < len(LEAPS) else 1e-3
            pull = MOTIF_PULL if like is not None and abs(move - like) <= 1 and move * like >= 0 else 1
            return float(leap * pull * 0.5 ** ((pitch - self.middle - REGISTERS[label]) / 4.5) ** 2)

        choices = [pitch for pitch in self.compass if pitch % 12 in classes]
        self.last = self.random.choices(choices, list(map(weight, choices)))[0]
        return self.last


def tones(chord: str) -> set[int]:
    label = ChordLabel.from_symbol(chord)
    return {(label.root_class + interval) % 12 for interval in label.intervals}


def _scale(chord: str) -> set[int]:
    """The white keys. Over the minor key's dominant, G sharp takes the place of F and G."""
    return {0, 2, 4, 8, 9, 11} if chord == MINOR.dominant else {0, 2, 4, 5, 7, 9, 11}


def _timed(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each note's onset in its bar, and its length."""
    onset = 0
    for length in lengths:
        if length > 0:
            yield onset, length
        onset += abs(length)


def _score(bars: list[tuple[str, Bar]], tempo: int, beats: int, key: str) -> Score:
    vocal: list[Note] = []
    instrumental: list[Note] = []
    chords, sections = [], []
    for number, (label, bar) in enumerate(bars):
        start = Fraction(number * beats)
        chords.append(Chord(start, Fraction(beats), bar.chord))
        sections.append(Section(start, label))
        for (onset, length), pitch in zip(_timed(bar.lengths), bar.pitches, strict=True):
            voice = instrumental if label == "intro" else vocal
            voice.append(Note(start + Fraction(onset, 4), Fraction(length, 4), pitch))
    return Score(tempo, [Meter(beats, 4)] * len(bars), [Key(Fraction(0), key)], vocal, instrumental, chords, sections)
