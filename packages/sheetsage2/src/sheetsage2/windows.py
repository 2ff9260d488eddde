"""A recording of any length as overlapping windows, each of which goes on from what the earlier ones wrote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sheetsage2.events import Event, decode, encode
from sheetsage2.history import EDGE, History
from sheetsage2.notices import Notices
from sheetsage2.timing import SLACK, Clock, TimedEvent
from sheetsage2.vocabulary import TASKS, Vocabulary
from yue2_base import InputError

SHORTEST_NOTE = 0.04  # Seconds.
LEAST_ROOM = 128  # Tokens that a prefix must leave free.
MAX_TOKEN_RATE = 100  # In a second of audio. Music takes about 20 at most: a window that needs more is babbling.
CONTEXT_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 0)  # What is tried in turn, of an overlap with too many tokens.


@dataclass(frozen=True)
class Window:
    start: float  # Seconds from the recording's start.
    prefix: list[int]  # The prompt, then what earlier windows heard in this one.
    stop_time: float  # Seconds from the window's start.
    accept_start: float  # Its events count from here to `accept_end`, in seconds from the recording's start.
    accept_end: float
    base_step: int  # Its step 0, counted on from the windows before.


@dataclass(frozen=True)
class DecodedWindow:
    window: Window
    tokens: list[int]
    accept_end: float  # Earlier than planned if the tokens ran out.
    events: int
    accepted_events: int


def margins(window_seconds: float, overlap: float | None, lookahead: float | None) -> tuple[float, float]:
    """The seconds that a window shares with the next, and those at its end that it hears but leaves to the next."""
    overlap = window_seconds * 2 / 3 if overlap is None else overlap
    lookahead = window_seconds / 3 if lookahead is None else lookahead
    if not 0 <= overlap < window_seconds:
        raise InputError(f"the overlap must be from 0 to less than the window of {window_seconds:g} s, not {overlap:g}")
    if not 0 <= lookahead <= overlap:
        raise InputError(f"the lookahead must be from 0 to the overlap of {overlap:g} s, not {lookahead:g}")
    return overlap, lookahead


class Stitcher:
    """Hands out one window after another, and joins what is decoded from them into one list of events."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        duration: float,
        prompts: Sequence[str],
        max_tokens: int,
        overlap: float | None = None,
        lookahead: float | None = None,
    ) -> None:
        self.vocabulary, self.duration, self.max_tokens = vocabulary, duration, max_tokens
        self.overlap, self.lookahead = margins(vocabulary.window_seconds, overlap, lookahead)
        self._prompt = vocabulary.prompt(prompts)
        self.prompts = [task for token, task in zip(vocabulary.task, TASKS, strict=True) if token in self._prompt]
        self.progress = 0.0  # The seconds accepted so far.
        self.decoded: list[DecodedWindow] = []
        self.warnings = Notices()
        self._history = History()
        self._window = self._window_at(0.0)

    @property
    def events(self) -> list[TimedEvent]:
        return sorted(self._history.events, key=lambda timed: (timed.time, timed.step))

    def next_window(self) -> Window | None:
        """The window to decode now, or None when the recording is done. Starts never go back."""
        return self._window if self.progress < self.duration else None

    def accept(self, tokens: list[int]) -> None:
        """Take all that window's tokens, from prefix to end: one more than `max_tokens` if they ran out."""
        window = self._window
        events = decode(self.vocabulary, tokens, self.warnings)
        clock = Clock(events, self.vocabulary.window_seconds)
        end = self._reached(tokens, clock) if len(tokens) > self.max_tokens else window.accept_end
        accepted = list(self._placed(events, clock, end))
        self._history.extend(accepted)
        self.decoded.append(DecodedWindow(window, list(tokens), end, len(events), len(accepted)))
        self.progress = end
        if end < window.accept_end:
            self._window = self._takeover()
        elif end < self.duration:
            self._window = self._successor()

    def _reached(self, tokens: list[int], clock: Clock) -> float:
        """How far to accept a window that ran out of tokens."""
        window = self._window
        # Its last beat may be incomplete. The next window hears that beat again, perhaps a little earlier.
        end = window.start + self._whole_ticks(clock(clock.steps[-1] - 0.5))
        if end >= window.accept_end:
            return window.accept_end
        if (end - window.accept_start) * MAX_TOKEN_RATE < len(tokens) - len(window.prefix):
            self.warnings.add("a window ran out of tokens while barely advancing; music may be missing", self.progress)
            return window.accept_end
        self.warnings.add("a window ran out of tokens; the next one took over", end)
        return end

    def _placed(self, events: list[Event], clock: Clock, end: float) -> Iterator[TimedEvent]:
        window, earlier = self._window, self._history.events
        last_step = earlier[-1].step - window.base_step if earlier else -1
        for event in events:
            time = window.start + clock(event.step)
            # A window that starts between two time tokens may round a beat on the seam to just before it.
            early = 1 / self.vocabulary.time_hz if event.step > last_step else EDGE
            if window.accept_start - early <= time < end - EDGE:
                ends = (window.start + clock(event.step + onset.steps) for onset in event.melody)
                note_ends = tuple(min(self.duration, max(time + SHORTEST_NOTE, end)) for end in ends)
                yield TimedEvent(event, time, note_ends, window.base_step + event.step, len(self.decoded), window.start)

    def _successor(self) -> Window:
        """A hop later, or else ending with the recording."""
        length = self.vocabulary.window_seconds
        start = min(self._window.start + length - self.overlap, self.duration - length)
        window = self._window_within(start, self.max_tokens - min(LEAST_ROOM, self.max_tokens // 4))
        if window.start != start:
            self.warnings.add("the overlap of two windows held too many tokens; shortened it", self.progress)
        return window

    def _takeover(self) -> Window:
        """The music is dense here, so most of the tokens are kept for what is new."""
        start = max(self._window.start, self.progress - (self.overlap - self.lookahead))
        return self._window_within(start, self.max_tokens // 3)

    def _window_within(self, start: float, limit: int) -> Window:
        """The window at `start`, or later if its prefix would reach `limit`: a prefix must open with its audio."""
        contexts = [self._whole_ticks(share * (self.progress - start)) for share in CONTEXT_SHARES]
        for later in (start, *(self.progress - context for context in contexts)):
            window = self._window_at(later)
            if len(window.prefix) < limit:
                break
        return window

    def _window_at(self, start: float) -> Window:
        length = self.vocabulary.window_seconds
        events, base_step = self._history.recall(start, self.progress)
        prefix = self._prompt + encode(self.vocabulary, events)
        if start + length >= self.duration - SLACK:
            return Window(start, prefix, min(self.duration - start, length), self.progress, self.duration, base_step)
        return Window(start, prefix, length - self.lookahead, self.progress, start + length - self.lookahead, base_step)

    def _whole_ticks(self, seconds: float) -> float:
        """Windows that lie whole time tokens apart can give a beat the very same time."""
        return int(seconds * self.vocabulary.time_hz) / self.vocabulary.time_hz
