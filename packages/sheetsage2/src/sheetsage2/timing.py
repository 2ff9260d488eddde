"""From steps to seconds."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from sheetsage2.events import Event

USUAL_STEP = 0.125  # Seconds, at 120 beats a minute.
SLACK = 1e-6  # Seconds by which two times may differ through rounding alone.


@dataclass(frozen=True, slots=True)
class TimedEvent:
    """An event of one window, placed in the recording. Times are in seconds from the recording's start."""

    event: Event
    time: float
    note_ends: tuple[float, ...]  # One for each onset of its melody.
    step: int  # Counted on from the windows before.
    window_index: int
    window_start: float


class Clock:
    """The time of any step of a window: straight lines between its timestamps, and their usual pace beyond them."""

    def __init__(self, events: Iterable[Event], window_seconds: float) -> None:
        anchors = {event.step: event.timestamp for event in events if event.timestamp is not None} or {0: 0.0}
        self.steps, self._times, self._limit = list(anchors), list(anchors.values()), window_seconds
        self._slopes = [(end - start) / (last - first) for (first, start), (last, end) in pairwise(anchors.items())]
        pace = median(self._slopes or [0])
        self._pace = pace if pace > 0 else USUAL_STEP

    def __call__(self, step: float) -> float:
        anchor = max(bisect_right(self.steps, step) - 1, 0)
        slope = self._slopes[anchor] if self.steps[0] < step < self.steps[-1] else self._pace
        return min(max(slope * (step - self.steps[anchor]) + self._times[anchor], 0.0), self._limit)
