"""What is known about a recording, to train on: any of its attributes, in seconds and in the vocabulary's words."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sheetsage2.annotations import Interval, PlayedNote, spelled
from sheetsage2.tables import table
from sheetsage2.vocabulary import CHORDS, INSTRUMENTAL, KEYS, METERS, NO_CHORD, ROOTS, STRUCTURES, VOCAL
from yue2_base import InputError
from yue2_base.files import write_text
from yue2_score import ChordLabel, Meter, Score

CLASSES = {"keys": KEYS, "chords": CHORDS, "sections": STRUCTURES}
TRACKS = {"vocal": VOCAL, "instrumental": INSTRUMENTAL}
TABLES = {
    "beats": "beat.lab",
    "keys": "key.lab",
    "chords": "chord.lab",
    "sections": "structure.lab",
    "vocal": "melody_vocal.lab",
    "instrumental": "melody_instrumental.lab",
}
SECTION_SYNONYMS = {"inst": "instrumental", "refrain": "chorus", "coda": "outro", "break": "interlude"}


class Count(NamedTuple):
    """A beat's place in its bar."""

    number: int  # From 1.
    meter: Meter


@dataclass(frozen=True)
class Labels:
    """An attribute that is None is not annotated, and nor is the time that no interval covers. Each is in order."""

    beats: Sequence[float] | None = None
    counts: Sequence[Count] | None = None  # One for each beat.
    keys: Sequence[Interval] | None = None
    chords: Sequence[Interval] | None = None
    sections: Sequence[Interval] | None = None
    vocal: Sequence[PlayedNote] | None = None
    instrumental: Sequence[PlayedNote] | None = None

    @staticmethod
    def from_score(score: Score, tempo: float | None = None, start: float = 0.0) -> Labels:
        """As it sounds from `start` seconds on, in strict `tempo`: quarter notes a minute, by default its own."""

        def seconds(quarters: Fraction) -> float:
            return start + float(quarters * 60) / (tempo or score.tempo)

        def lasting(changes: Mapping[Fraction, str]) -> list[Interval]:
            times = [*map(seconds, (*changes, score.barlines[-1]))]
            return [span for span in map(Interval, times, times[1:], changes.values()) if span.end > span.start]

        beats, counts = [], []
        for barline, meter in zip(score.barlines, map(_as_counted, score.meters), strict=False):
            beats += [seconds(barline + Fraction(4 * beat, meter.denominator)) for beat in range(meter.numerator)]
            counts += [Count(beat + 1, meter) for beat in range(meter.numerator)]
        chords = {Fraction(0): NO_CHORD}
        for chord in score.chords:
            chords |= {chord.onset: chord_class(ChordLabel.from_symbol(chord.symbol)), chord.end: NO_CHORD}
        sections = {onset: section_class(label) or "" for onset, label in score.sections}
        vocal, instrumental = (
            [PlayedNote(seconds(note.onset), seconds(note.end), note.pitch, track) for note in getattr(score, name)]
            for name, track in TRACKS.items()
        )
        return Labels(
            beats,
            counts,
            keys=lasting({onset: key_class(name) for onset, name in score.keys}),
            chords=lasting(chords) if score.chords else None,
            sections=lasting(sections) if sections and all(sections.values()) else None,
            vocal=vocal,
            instrumental=instrumental,
        )

    @staticmethod
    def from_arrays(arrays: Mapping[str, Any]) -> Labels:
        """From `arrays()`, as arrays or tensors. Other entries, such as the audio, are not read."""
        rows = {name: arrays[name].tolist() for name in ("counts", *TABLES) if name in arrays}
        if "counts" in rows:
            rows["counts"] = [Count(int(number), Meter(int(n), int(d))) for number, n, d in rows["counts"]]
        for name in rows.keys() & CLASSES:
            rows[name] = [Interval(start, end, CLASSES[name][int(index)]) for start, end, index in rows[name]]
        for name in rows.keys() & TRACKS:
            rows[name] = [PlayedNote(start, end, int(pitch), TRACKS[name]) for start, end, pitch in rows[name]]
        return Labels(**rows)

    def arrays(self) -> dict[str, NDArray[np.float64]]:
        """For each attribute that is annotated, (rows, 3) with the columns of its table; the beats are (beats,)."""
        rows: dict[str, Any] = {name: values for name, values in vars(self).items() if values is not None}
        if "counts" in rows:
            rows["counts"] = [(number, *meter) for number, meter in rows["counts"]]
        for name in rows.keys() & CLASSES:
            rows[name] = [(start, end, CLASSES[name].index(label)) for start, end, label in rows[name]]
        for name in rows.keys() & TRACKS:
            rows[name] = [note[:3] for note in rows[name]]
        return {name: np.array(each, float).reshape(-1 if name == "beats" else (-1, 3)) for name, each in rows.items()}

    def save(self, folder: str | Path) -> None:
        """Write the tables of what is annotated, as `transcribe` does."""
        rows: dict[str, Any] = vars(self) | {"chords": self.chords and spelled(self.chords, self.keys or ())}
        if self.beats is not None:
            places = [(number, *meter) for number, meter in self.counts] if self.counts else [()] * len(self.beats)
            rows["beats"] = [(time, *place) for time, place in zip(self.beats, places, strict=True)]
        for name, file_name in TABLES.items():
            if rows[name] is not None:
                write_text(Path(folder, file_name), table(row[:3] if name in TRACKS else row for row in rows[name]))


@cache
def chord_class(chord: ChordLabel) -> str:
    """The vocabulary has only sharps, and few inversions."""
    sharp = replace(chord, root=ROOTS[chord.root_class])
    return str(sharp if str(sharp) in CHORDS else replace(sharp, inversion=0))


def key_class(name: str) -> str:
    """Of a key as a score names it: "Gb" is "F#:major"."""
    return KEYS[ChordLabel(name.removesuffix("m"), "maj").root_class + len(ROOTS) * name.endswith("m")]


@cache
def section_class(name: str) -> str | None:
    """ "Verse 2" is "verse", and "PreChorus" is "pre-chorus". None if the vocabulary has no such section."""
    letters = re.sub("[^a-z]", "", name.casefold())
    return next((each for each in STRUCTURES if re.sub("[^a-z]", "", each) == letters), SECTION_SYNONYMS.get(letters))


def _as_counted(meter: Meter) -> Meter:
    """Beats are quarters or eighths, as in the paper's meters: nobody can hear whether 4/4 was written as 2/2."""
    denominator = min(max(meter.denominator, 4), 8)
    numerator, rest = divmod(meter.numerator * denominator, meter.denominator)
    if rest or (numerator, denominator) not in METERS:
        raise InputError(f"the transcriber cannot count a bar of {meter}")
    return Meter(numerator, denominator)
