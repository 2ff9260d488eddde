"""Bars, and the grid of four cells a beat that ties the recording's seconds to the score's quarter notes."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from statistics import mode

from sheetsage2.beats import Beat
from sheetsage2.vocabulary import METERS, STEPS_PER_BEAT
from yue2_score import Meter

TICKS = max(meter.denominator for meter in METERS)  # In a quarter note: the shortest cell is one.


@dataclass(frozen=True)
class Bar:
    start: float  # Seconds.
    end: float
    heard: Meter  # Its beats, counted.
    written: Meter  # Longer than that if it is padded with a rest.
    leading_rest: Fraction = Fraction(0)  # Quarter notes.

    @property
    def trailing_rest(self) -> Fraction:
        return self.written.quarters - self.heard.quarters - self.leading_rest


class Grid:
    """Made from two mended beats or more, of which the last only closes it. Its points are numbered from 0."""

    def __init__(self, beats: Sequence[Beat]) -> None:
        self.bars = _with_full_first_bar(list(_bars(beats)))
        times = [
            beat.time + (following.time - beat.time) * cell / STEPS_PER_BEAT
            for beat, following in pairwise(beats)
            for cell in range(STEPS_PER_BEAT)
        ]
        self.last_point = len(times)
        self._midpoints = [(early + late) / 2 for early, late in pairwise([*times, beats[-1].time])]
        self._ticks: list[int] = []
        self._barlines: list[int] = []  # For each point, in ticks: where its bar starts.
        barline = tick = 0
        for bar in self.bars:
            cells, cell = bar.heard.numerator * STEPS_PER_BEAT, TICKS // bar.heard.denominator
            first = barline + int(bar.leading_rest * TICKS)
            tick = first + cells * cell
            self._ticks += range(first, tick, cell)
            self._barlines += [barline] * cells
            barline += int(bar.written.quarters * TICKS)
        self._ticks.append(tick)
        self.quarters = Fraction(barline, TICKS)  # The whole score, with its padding.

    @property
    def tempo(self) -> int:
        """Quarter notes a minute, over the whole recording."""
        quarters = self.onset(self.last_point) - self.onset(0)
        return round(quarters / (self.bars[-1].end - self.bars[0].start) * 60)

    def point(self, seconds: float) -> int:
        """The nearest, and the earlier on a tie."""
        return bisect_left(self._midpoints, seconds)

    def onset(self, point: int) -> Fraction:
        """In quarter notes."""
        return Fraction(self._ticks[point], TICKS)

    def barline(self, point: int) -> Fraction:
        """The start, in quarter notes, of the bar that holds any point but the last."""
        return Fraction(self._barlines[point], TICKS)


def _bars(beats: Sequence[Beat]) -> Iterator[Bar]:
    """From downbeat to downbeat: the count of beats makes the meter, whatever the model declared."""
    last = len(beats) - 1
    downbeats = (index for index in range(1, last) if beats[index].number == 1)
    for first, stop in pairwise([0, *downbeats, last]):
        declared = [beat.meter for beat in beats[first:stop]]
        heard = Meter(len(declared), mode(meter.denominator for meter in declared))
        cut_short = beats[stop].number != 1 and len(set(declared)) == 1 and declared[0].numerator >= len(declared)
        yield Bar(beats[first].time, beats[stop].time, heard, declared[0] if cut_short else heard)


def _with_full_first_bar(bars: list[Bar]) -> list[Bar]:
    """The dialect has no pickups: a short first bar takes the second's meter, and begins with a rest."""
    if len(bars) > 1 and (rest := bars[1].written.quarters - bars[0].heard.quarters) > 0:
        return [replace(bars[0], written=bars[1].written, leading_rest=rest), *bars[1:]]
    return bars
