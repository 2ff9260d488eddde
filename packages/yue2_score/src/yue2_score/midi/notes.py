"""From a track as it was played to one line of written notes."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from math import floor, inf
from statistics import median

from yue2_score.events import Note
from yue2_score.midi.file import Played

# In quarter notes.
SIXTEENTH, THIRTY_SECOND = 1 / 4, 1 / 8
TOGETHER = 1 / 10  # Onsets this close are one stroke, if the notes then sound together.
EXACT = 1 / 80  # A sequencer's notes are this close to their places.
LEGATO = 1 / 5  # By up to this much, a note of a line may overlap the next.
BLIP = 1 / 24  # A note shorter than this may be a slip of the finger.


def strokes(notes: Sequence[Played]) -> list[list[Played]]:
    """The notes in groups that are struck together, or rolled. A quick run is no roll, as its notes do not ring on."""
    groups: list[list[Played]] = []
    for note in notes:
        last = groups[-1][-1] if groups else None
        if last and (gap := note.onset - last.onset) <= TOGETHER and last.end - note.onset >= 2 * gap:
            groups[-1].append(note)
        else:
            groups.append([note])
    return groups


def is_polyphonic(notes: Sequence[Played]) -> bool:
    """Whether a good part of the notes sound mostly together with the one before, unlike those of a legato line."""
    overlaps = sum(before.end > (note.onset + note.end) / 2 for before, note in pairwise(notes))
    return overlaps > len(notes) / 4


def without_blips(notes: Sequence[Played]) -> list[Played]:
    """Without very short notes that crowd another. One that stands alone is a staccato, or a note struck again."""
    far = Played(inf, inf, 0)
    return [
        note
        for before, note, after in zip([far, *notes], notes, [*notes[1:], far], strict=False)
        if note.end - note.onset >= BLIP or min(abs(note.onset - before.onset), after.onset - note.onset) > TOGETHER
    ]


def top_line(notes: Sequence[Played]) -> tuple[list[Played], list[Played]]:
    """The tune, and the notes that lie under it."""
    polyphonic = is_polyphonic(notes)
    line: list[Played] = []
    below: list[Played] = []
    for stroke in strokes(notes):
        *lower, top = sorted(stroke, key=lambda note: note.pitch)
        below += lower
        held = line[-1] if polyphonic and line else None
        if held and held.pitch > top.pitch and held.end - top.onset > min((top.end - top.onset) / 2, LEGATO):
            below.append(top)
        else:
            line.append(top._replace(onset=stroke[0].onset))
    return line, sorted(below)


def as_they_are(line: Sequence[Played]) -> list[tuple[Played, Note]]:
    """Like `written`, for notes that are known to be on a grid."""
    return [(note, Note(Fraction(note.onset), Fraction(note.end - note.onset), note.pitch)) for note in line]


def written(line: Sequence[Played]) -> list[tuple[Played, Note]]:
    """The notes that are kept, each with its written form: on sixteenths, or on thirty-seconds where that is needed."""
    sequenced = sum(_is_on(note.onset, 1 / 24) for note in line) >= 0.95 * len(line)
    line = _with_full_lengths(line)
    steps = [THIRTY_SECOND if sequenced and _is_on(note.onset, THIRTY_SECOND) else SIXTEENTH for note in line]

    placed: list[tuple[float, Played]] = []
    for index, note in enumerate(line):
        onset = _nearest(note.onset, steps[index])
        crowded = index + 1 < len(line) and _nearest(line[index + 1].onset, steps[index + 1]) <= onset
        if crowded or (placed and placed[-1][0] >= onset):
            onset = _nearest(note.onset, THIRTY_SECOND)
        if not placed or placed[-1][0] < onset:
            placed.append((max(onset, 0), note))
        elif (later := placed[-1][0] + THIRTY_SECOND) - note.onset <= THIRTY_SECOND + EXACT:
            placed.append((later, note))
        elif note.end - note.onset > placed[-1][1].end - placed[-1][1].onset:
            placed[-1] = placed[-1][0], note

    # Players release loosely, so an end lies between sixteenths only in a track whose ends are exact.
    exact_ends = sequenced and sum(_is_on(note.end, 1 / 24) for note in line) >= 0.95 * len(line)
    pairs = []
    for (onset, note), following in zip(placed, [*placed[1:], None], strict=False):
        end = _nearest(note.end, THIRTY_SECOND if exact_ends and _is_on(note.end, THIRTY_SECOND) else SIXTEENTH)
        end = max(end, (floor(onset / SIXTEENTH) + 1) * SIXTEENTH) if end <= onset else end
        if following and (end > following[0] or note.end >= following[1].onset - EXACT):
            end = following[0]
        pairs.append((note, Note(Fraction(onset), Fraction(end - onset), note.pitch)))
    return pairs


def _with_full_lengths(line: Sequence[Played]) -> list[Played]:
    """Undo a sequencer's articulation, which sounds every note for the same share of its written length."""
    shares = [(note.end - note.onset) / (after.onset - note.onset) for note, after in pairwise(line)]
    share = median(shares) if shares else 1
    if not 0.78 < share < 0.98 or sum(abs(other - share) < 0.015 for other in shares) < len(shares) / 2:
        return list(line)
    return [note._replace(end=note.onset + _nearest((note.end - note.onset) / share, 1 / 24)) for note in line]


def _nearest(time: float, step: float) -> float:
    """The later of two, as with the other formats."""
    return floor(time / step + 0.5 + 1e-6) * step


def _is_on(time: float, step: float) -> bool:
    return abs(time - _nearest(time, step)) <= EXACT
