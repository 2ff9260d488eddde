"""Beats: as they were decoded, continued to the end of the recording, and mended so that they make bars."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from sheetsage2.notices import Notices
from sheetsage2.timing import SLACK, USUAL_STEP, TimedEvent
from sheetsage2.vocabulary import STEPS_PER_BEAT
from yue2_score import Meter

COMMON_TIME = Meter(4, 4)
CLOSING_BEATS = 9  # The last so many set the pace to the end.
SHORTEST_BEAT = 0.1  # Seconds. A faster pace is a slip of the model's, and would fill the rest with countless bars.


class Beat(NamedTuple):
    time: float
    number: int  # In its bar, from 1.
    meter: Meter
    step: int

    def following(self, time: float) -> Beat:
        number = self.number + 1 if self.number < self.meter.numerator else 1
        return Beat(time, number, self.meter, self.step + STEPS_PER_BEAT)


def read_beats(events: Sequence[TimedEvent], warnings: Notices) -> list[Beat]:
    """Each position is a beat, from the first meter on."""
    beats: list[Beat] = []
    meter = None if any(timed.event.meter for timed in events) else COMMON_TIME
    if meter and any(timed.event.position is not None for timed in events):
        warnings.add(f"the model gave no meter; took {meter}")
    for timed in events:
        meter = timed.event.meter or meter
        if meter is None or timed.event.position is None:
            continue
        index, remainder = divmod(timed.event.position * meter.denominator, 8)
        if remainder or index >= meter.numerator:
            warnings.add("a beat's position did not fit its meter; counted on from the beat before", timed.time)
            index = beats[-1].number % meter.numerator if beats else 0
        beats.append(Beat(timed.time, index + 1, meter, timed.step))
    return beats


def continued(beats: Sequence[Beat], duration: float) -> list[Beat]:
    """Two beats or more, and then others at their last pace until one is at or past the end."""
    pace = median(later.time - earlier.time for earlier, later in pairwise(beats[-CLOSING_BEATS:]))
    if pace < SHORTEST_BEAT:
        pace = STEPS_PER_BEAT * USUAL_STEP
    result = list(beats)
    while result[-1].time < duration - SLACK:
        result.append(result[-1].following(result[-1].time + pace))
    return result


def mended(beats: Sequence[Beat], warnings: Notices) -> list[Beat]:
    """Beats whose times rise, and whose numbers either count on or return to 1."""
    result = [beats[0]]
    for beat in beats[1:]:
        last = result[-1]
        if beat.time <= last.time + SLACK:
            warnings.add("two beats fell at the same time; kept the first", beat.time)
        elif beat.number in (1, last.number + 1):
            result.append(beat)
        elif missed := list(_missed(last, beat)):
            warnings.add("the model missed a beat; filled it in", missed[0].time)
            result += [*missed, beat]
        else:
            warnings.add("a beat's number was repeated or skipped; counted on from the beat before", beat.time)
            result.append(beat._replace(number=last.following(beat.time).number))
    if not any(beat.number == 1 for beat in result):
        warnings.add("the model heard no downbeat; began the bar at the first beat")
    return result


def _missed(last: Beat, beat: Beat) -> Iterator[Beat]:
    """The beats between two, if their numbers and their steps agree on how many those are."""
    distance = (beat.number - last.number) % last.meter.numerator
    fits = max(last.number, beat.number) <= last.meter.numerator
    if fits and beat.step - last.step == distance * STEPS_PER_BEAT:
        start, pace = last.time, (beat.time - last.time) / max(distance, 1)
        for count in range(1, distance):
            yield (last := last.following(start + count * pace))
