"""Chords and keys as annotation files name them. Chords are in Harte's syntax: "Bb:7/b7" is the symbol Bb7/Ab."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from yue2_score import chords
from yue2_score.errors import ScoreError
from yue2_score.pitch import NOTE_NAME, SIGNS, fifths, key_on, note_name, pitch_class

SUFFIXES = {
    "maj": "",
    "min": "m",
    "7": "7",
    "min7": "m7",
    "maj7": "maj7",
    "dim": "dim",
    "aug": "aug",
    "sus4": "sus4",
    "sus2": "sus2",
    "maj6": "6",
    "min6": "m6",
    "sus4(b7)": "7sus4",
    "hdim7": "m7b5",
    "dim7": "dim7",
    "minmaj7": "m(maj7)",
}
DEGREES = ("1", "b2", "2", "b3", "3", "4", "b5", "5", "b6", "6", "b7", "7")  # By semitones above the root.
LABEL = re.compile(f"({NOTE_NAME}):({'|'.join(map(re.escape, SUFFIXES))})(?:/({'|'.join(DEGREES)}))?")
MODES = {
    **dict.fromkeys(("", "maj", "major", "ionian"), "major"),
    **dict.fromkeys(("m", "min", "minor", "aeolian"), "minor"),
    **dict.fromkeys(("other", "modal", "dorian", "phrygian", "lydian", "mixolydian", "locrian"), "other"),
}


@dataclass(frozen=True)
class ChordLabel:
    """A chord of one of the native qualities. `str` gives its label."""

    root: str
    quality: str
    inversion: int = 0  # The bass, in semitones above the root.

    @staticmethod
    def parse(label: str) -> ChordLabel:
        match = LABEL.fullmatch(label)
        if not match:
            raise ScoreError(f"{label!r} is not the label of a native chord; write it like C:maj or F#:min7/b3")
        return ChordLabel(match[1], match[2], DEGREES.index(match[3] or "1"))

    @staticmethod
    def from_symbol(symbol: str) -> ChordLabel:
        """The label of one of a score's chords."""
        root, suffix, bass = chords.split(symbol)
        quality = next(quality for quality, own in SUFFIXES.items() if own == suffix)
        return ChordLabel(root, quality, (pitch_class(bass or root) - pitch_class(root)) % 12)

    @staticmethod
    def nearest(root: int, intervals: Collection[int], inversion: int = 0) -> ChordLabel:
        """To any chord: the pitch class of its root, and its tones and bass in semitones above that."""
        symbol = chords.spell(root, chords.nearest_suffix(intervals), None, "C")
        return replace(ChordLabel.from_symbol(symbol), inversion=inversion)

    def __str__(self) -> str:
        return f"{self.root}:{self.quality}" + (f"/{DEGREES[self.inversion]}" if self.inversion else "")

    @property
    def symbol(self) -> str:
        bass = pitch_class(self.root) + self.inversion if self.inversion else None
        return chords.symbol_at(fifths(self.root), SUFFIXES[self.quality], bass)

    @property
    def root_class(self) -> int:
        return pitch_class(self.root)

    @property
    def intervals(self) -> list[int]:
        """Each tone's semitones above the root, the bass among them."""
        return sorted({*chords.INTERVALS[SUFFIXES[self.quality]], self.inversion})

    def spelled_in(self, key: str) -> ChordLabel:
        """The same sound, with its root named to suit a key such as "F#m"."""
        return replace(self, root=note_name(chords.root_place(self.root_class, SUFFIXES[self.quality], key)))


def key_name(text: str) -> str:
    """mir_eval's name for a key as data sets write it: "F#:minor", "Gb min" and "F#m" are all "F# minor"."""
    match = re.fullmatch(r"(?:key\W+)?([A-G])([#b]?)[\s:,_]*+(\w*)", text.strip().translate(SIGNS), re.IGNORECASE)
    # Some data sets mean A minor by "a", and others A major.
    if not match or match[3].lower() not in MODES or (match[1].islower() and not match[3]):
        raise ScoreError(f"{text!r:.40} is not a key; write it like F# minor or Bb:major")
    tonic = pitch_class(match[1].upper() + match[2].lower())
    mode = "major" if match[3] == "M" else MODES[match[3].lower()]
    return f"{key_on(tonic, mode == 'minor').removesuffix('m')} {mode}"
