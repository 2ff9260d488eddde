"""Writing the native dialect in its canonical form. Times here are whole units."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, NamedTuple

from yue2_score import pitch
from yue2_score.events import Chord, Note, pieces

if TYPE_CHECKING:
    from yue2_score.score import Score

VOICE_LINES = (
    'V: Vocal clef=treble name="Vocal Melody" snm="Vocal"',
    'V: Ins clef=treble name="Ins Melody" snm="Inst."',
)
GROUP_BARS = 4
ACCIDENTALS = {-2: "__", -1: "_", 0: "=", 1: "^", 2: "^^"}


class Segment(NamedTuple):
    """A stretch of one bar of one voice in which nothing changes."""

    start: int
    end: int
    note: Note | None
    tied: bool  # The note goes on.
    chord: str | None  # A symbol to write before it.
    key: str
    changes_key: bool  # Inside the bar.


def write(score: Score) -> str:
    voices = {
        "Vocal": [_bar_text(bar) for bar in segments(score, score.vocal, score.chords)],
        "Ins": [_bar_text(bar) for bar in segments(score, score.instrumental, ())],
    }
    labels, keys = labels_by_bar(score), dict(score.keys[1:])
    fields = [
        [f"M:{meter}"] * (meter != score.meters[max(bar - 1, 0)]) + ([f"K:{keys[start]}"] if start in keys else [])
        for bar, (meter, start) in enumerate(zip(score.meters, score.barlines, strict=False))
    ]
    breaks = [bar for bar in range(len(fields)) if bar == 0 or fields[bar] or bar in labels]
    lines = ["X:1", "T:", f"M:{score.meters[0]}", f"L:1/{score.unit}", f"Q:1/4={score.tempo}", *VOICE_LINES]
    lines.append(f"K:{score.keys[0].name}")
    for first, stop in pairwise([*breaks, len(fields)]):
        for start in range(first, stop, GROUP_BARS):
            lines += [f"% {label}" for label in labels.get(start, ())]
            for name, bars in voices.items():
                lines += [f"V: {name}", *fields[start], _music_line(bars[start : min(start + GROUP_BARS, stop)])]
    return "\n".join(lines) + "\n"


def labels_by_bar(score: Score) -> dict[int, list[str]]:
    """Bars count from 0 here. One has several labels if all but the last of its sections are empty."""
    starts = groupby(score.sections, lambda section: score.bar_at(section.onset) - 1)
    return {bar: [section.label for section in sections] for bar, sections in starts}


def segments(score: Score, notes: Sequence[Note], chords: Sequence[Chord]) -> Iterator[list[Segment]]:
    """Each bar of a voice, cut where a note, chord or key starts or ends."""

    def units(time: Fraction) -> int:
        return time.numerator * score.unit // (4 * time.denominator)

    barlines = {units(time) for time in score.barlines}
    keys = {units(key.onset): key.name for key in score.keys}
    # Starts come second, so that they replace the ends at the same time.
    note_at: dict[int, Note | None] = {units(note.onset) + units(note.duration): None for note in notes}
    note_at |= {units(note.onset): note for note in notes}
    chord_at: dict[int, str | None] = {units(chord.end): None for chord in chords}
    chord_at |= {units(chord.onset): chord.symbol for chord in chords}
    bar, note, chord, key = [], None, None, keys[0]
    for start, end in pairwise(sorted({*barlines, *keys, *note_at, *chord_at})):
        note, chord, key = note_at.get(start, note), chord_at.get(start, chord), keys.get(start, key)
        symbol = chord if start in barlines or start in chord_at else None
        tied = note is not None and end not in note_at
        bar.append(Segment(start, end, note, tied, symbol, key, start in keys and start not in barlines))
        if end in barlines:
            yield bar
            bar = []


def _bar_text(bar: list[Segment]) -> str:
    if not any(segment.note or segment.chord or segment.changes_key for segment in bar):
        return "Z"
    text, alterations = "", pitch.signature(pitch.SHARPS[bar[0].key])
    for segment in bar:
        if segment.changes_key:
            text += f"[K:{segment.key}]"
            alterations = pitch.signature(pitch.SHARPS[segment.key])
        if segment.chord:
            text += f'"{segment.chord}"'
        lengths = [str(length) if length > 1 else "" for length in pieces(segment.end - segment.start)]
        if segment.note is None:
            text += "".join(f"z{length}" for length in lengths)
            continue
        letter, alteration, octave = pitch.spell(segment.note.pitch, segment.key)
        name = letter + "," * (4 - octave) if octave <= 4 else letter.lower() + "'" * (octave - 5)
        if alterations[letter] != alteration:
            name, alterations[letter] = ACCIDENTALS[alteration] + name, alteration
        text += "-".join(name + length for length in lengths) + "-" * segment.tied
    return text


def _music_line(bars: list[str]) -> str:
    text = ""
    for bar, run in groupby(bars):
        times = len(list(run))
        text += f"Z{times}|" if bar == "Z" and times > 1 else f"{bar}|" * times
    return text
