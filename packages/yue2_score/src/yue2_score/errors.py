"""What goes wrong with a score, and the limits on its size."""

from collections.abc import Sequence
from fractions import Fraction

from yue2_base import InputError

# A six-minute song has about 200 bars, 1,500 notes and 800 quarter notes.
MAX_BYTES = 64 * 2**20  # Of a file, and of what a zipped one unpacks to.
MAX_BARS = 20_000  # With the repeats played out.
MAX_NOTES = 200_000
MAX_QUARTERS = 100_000
MAX_DIVISIONS = 10**60  # Of a quarter note, by all tuplets together.


class ScoreError(InputError):
    """A score that cannot be read or made. `line` and `bar` count from 1, and are None where they do not apply."""

    def __init__(self, cause: str, line: int | None = None, bar: int | None = None, source: object = None) -> None:
        self.cause, self.line, self.bar = cause, line, bar
        place = [str(part) for part in (source, line and f"line {line}", bar and f"bar {bar}") if part]
        super().__init__(f"{', '.join(place)}: {cause}" if place else cause)


def on_some_grid(time: Fraction) -> Fraction:
    """Sums of ever new fractions grow ever longer, and would take hours."""
    if time.denominator > MAX_DIVISIONS:
        raise ScoreError("its note lengths divide the beat in too many different ways")
    return time


def count(number: int, noun: str) -> str:
    """For messages: "1 bar", "2 bars"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Sequence[object], most: int = 6) -> str:
    return ", ".join(map(str, items[:most])) + f" and {len(items) - most:,} more" * (len(items) > most)
