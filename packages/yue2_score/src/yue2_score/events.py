"""What a score is made of. Times are exact fractions of quarter notes from its start."""

from fractions import Fraction
from typing import NamedTuple

LENGTHS = (48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)  # In units: all that the dialect can write.


class Note(NamedTuple):
    """A note with its ties merged. A `lyric` ends in "-" if its word goes on, and in a newline if it ends a line."""

    onset: Fraction
    duration: Fraction
    pitch: int  # MIDI: 60 is middle C.
    lyric: str = ""

    @property
    def end(self) -> Fraction:
        return self.onset + self.duration


class Chord(NamedTuple):
    onset: Fraction
    duration: Fraction
    symbol: str

    @property
    def end(self) -> Fraction:
        return self.onset + self.duration


class Key(NamedTuple):
    onset: Fraction
    name: str


class Section(NamedTuple):
    """It starts on a barline, and lasts until the next section."""

    onset: Fraction
    label: str


class Meter(NamedTuple):
    numerator: int
    denominator: int

    @property
    def quarters(self) -> Fraction:
        return Fraction(4 * self.numerator, self.denominator)

    def __str__(self) -> str:
        return f"{self.numerator}/{self.denominator}"


def pieces(units: int) -> list[int]:
    """A length as the dialect writes it: the longest legal pieces first."""
    result = []
    for length in LENGTHS:
        times, units = divmod(units, length)
        result += [length] * times
    return result
