"""The events accepted so far, and how a later window is reminded of them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from sheetsage2.events import Event
from sheetsage2.timing import SLACK, TimedEvent

EDGE = 1e-4  # Seconds. An event this close before a boundary belongs to what follows.
LASTING = ("meter", "structure", "key", "chord")  # The fields that hold until they change.


class History:
    def __init__(self) -> None:
        self.events: list[TimedEvent] = []  # In order of acceptance.
        self._recent: list[TimedEvent] = []
        self._changes: dict[str, list[TimedEvent]] = {name: [] for name in LASTING}

    def extend(self, events: Iterable[TimedEvent]) -> None:
        for timed in events:
            self.events.append(timed)
            self._recent.append(timed)
            for name, changes in self._changes.items():
                if getattr(timed.event, name):
                    changes.append(timed)

    def recall(self, start: float, end: float) -> tuple[list[Event], int]:
        """The events between two times as a window at `start` would write them, and the step they count from.

        `start` must never go back: what lies before it is not looked at again.
        """
        self._recent = [timed for timed in self._recent if timed.time >= start - EDGE]
        within = sorted((timed for timed in self._recent if timed.time < end - EDGE), key=lambda t: (t.step, t.time))
        shared = list(dropwhile(lambda timed: timed.event.timestamp is None and not timed.event.has_rhythm, within))
        if not shared:
            return [], 0
        base = shared[0].step
        events = [
            replace(t.event, step=t.step - base, timestamp=None if t.event.timestamp is None else t.time - start)
            for t in shared
        ]
        return [self._completed(events[0], shared[0].time), *events[1:]], base

    def _completed(self, event: Event, time: float) -> Event:
        """A window opens by stating all that is in force."""
        lacking = [name for name in LASTING if not getattr(event, name)]
        if event.position is None and "meter" in lacking:
            lacking.remove("meter")
        return replace(event, **{name: self._in_force(name, time) for name in lacking})

    def _in_force(self, name: str, time: float) -> Any:
        changes = reversed(self._changes[name])
        return next((getattr(timed.event, name) for timed in changes if timed.time <= time + SLACK), None)
