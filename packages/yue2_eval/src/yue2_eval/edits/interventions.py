"""The five edits. Each depends on the score alone, and gives None where it does not apply or cannot be measured."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from yue2_eval.agreement.content import key_symbol, role
from yue2_eval.edits.phrases import Phrase, transferred, triad_of
from yue2_eval.heard import key_label
from yue2_score import Chord, ChordLabel, Note, Score, ScoreError, key_on

KINDS = ("melody", "harmony", "rhythm", "key", "tempo")
EDITED_BARS = 4
SCALES = ((0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10))  # Major and natural minor.
SCALE_STEPS = 2
ROOT_SHIFTS = (5, 7, 2, 3)
KEY_SHIFTS = (-5, -2, 2, 5)
TEMPO_FACTORS = (0.8, 1.2)
EXCHANGED = {Fraction(1), Fraction(1, 2)}
REACH = 8  # Quarter notes: the furthest that one onset is measured against another.
FEWEST_ANCHORS = 2  # Unchanged notes, by which a local edit is found in a recording.


@dataclass(frozen=True)
class Edit:
    """`name` tells the strengths of a kind apart. A local edit has the `phrase` in which it is judged."""

    kind: str
    name: str
    source: Score
    score: Score
    phrase: Phrase | None = None


def all_edits(score: Score, kinds: Collection[str] = KINDS) -> list[Edit]:
    """Those of the paper's nine conditions that apply."""
    edits = [melody(score), harmony(score), rhythm(score)]
    edits += [key(score, shift) for shift in KEY_SHIFTS] + [tempo(score, factor) for factor in TEMPO_FACTORS]
    return [edit for edit in edits if edit and edit.kind in kinds]


def melody(score: Score) -> Edit | None:
    """Raise the notes that start in the opening of the first chorus by two steps of the scale."""
    if not (phrase := _chorus(score)) or len(score.vocal) - len(phrase.notes) < FEWEST_ANCHORS:
        return None
    vocal = [_raised(note, score) if at in phrase.notes else note for at, note in enumerate(score.vocal)]
    return _edit("melody", "melody", score, phrase, vocal=vocal)


def harmony(score: Score) -> Edit | None:
    """Move the root of each chord in the opening of the first chorus, and again wherever that phrase returns."""
    if not (phrase := _chorus(score)) or len(score.vocal) < FEWEST_ANCHORS:
        return None
    chords, shifts = list(score.chords), {}
    for at in phrase.whole_chords:
        neighbours = {triad_of(chords[other]) for other in (at - 1, at + 1) if 0 <= other < len(chords)}
        shifts[at] = next(up for up in ROOT_SHIFTS if triad_of(_moved(chords[at], up, score)) not in neighbours)
        chords[at] = _moved(chords[at], shifts[at], score)
    for at, shift in transferred(shifts, phrase).items():
        chords[at] = _moved(score.chords[at], shift, score)
    return _edit("harmony", "harmony", score, phrase, chords=chords)


def rhythm(score: Score) -> Edit | None:
    """Let each quarter note and neighbouring eighth of another pitch, in the same bars, exchange their lengths."""
    if not (phrase := _chorus(score)):
        return None
    vocal, at = list(score.vocal), phrase.notes.start
    while at < phrase.notes.stop and at + 2 < len(vocal):
        first, second, following = vocal[at : at + 3]
        is_pair = {first.duration, second.duration} == EXCHANGED and first.end == second.onset
        is_pair = is_pair and first.pitch != second.pitch and second.end <= phrase.end
        # The new onset is measured against the following one, so a pair that ends a passage is left alone.
        if is_pair and following.onset - first.onset <= REACH:
            vocal[at] = first._replace(duration=second.duration)
            vocal[at + 1] = second._replace(onset=first.onset + second.duration, duration=first.duration)
            at += 1
        at += 1
    return _edit("rhythm", "rhythm", score, phrase, vocal=vocal)


def key(score: Score, semitones: int) -> Edit | None:
    name = f"key-{'up' if semitones > 0 else 'down'}{abs(semitones)}"
    try:
        return Edit("key", name, score, score.transpose(semitones)) if semitones % 12 else None
    except ScoreError:  # A note would leave MIDI's range.
        return None


def tempo(score: Score, factor: float) -> Edit | None:
    return _edit("tempo", f"tempo-{round(100 * factor)}", score, None, tempo=round(score.tempo * factor))


def _edit(kind: str, name: str, score: Score, phrase: Phrase | None, **changes: Any) -> Edit | None:
    try:
        edited = replace(score, report=(), **changes)
    except ScoreError:  # A pitch or the tempo would leave its range.
        return None
    return None if edited == score else Edit(kind, name, score, edited, phrase)


def _chorus(score: Score) -> Phrase | None:
    sections = zip(score.sections, score.section_bars(), strict=False)
    return next((Phrase(score, bars[:EDITED_BARS]) for each, bars in sections if role(each.label) == "chorus"), None)


def _raised(note: Note, score: Score) -> Note:
    """A note from outside the scale counts from the degree below it."""
    mode, tonic = divmod(key_symbol(key_label(score.key_at(note.onset))), 12)
    above = [pitch for pitch in range(note.pitch + 1, note.pitch + 12) if (pitch - tonic) % 12 in SCALES[mode]]
    return note._replace(pitch=above[SCALE_STEPS - 1])


def _moved(chord: Chord, semitones: int, score: Score) -> Chord:
    label = ChordLabel.from_symbol(chord.symbol)
    moved = replace(label, root=key_on(label.root_class + semitones, minor=False))
    return chord._replace(symbol=moved.spelled_in(score.key_at(chord.onset)).symbol)
