"""Labels → events → the tokens of one window: the way back from a transcription to what the decoder wrote."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from sheetsage2.annotations import Interval, PlayedNote
from sheetsage2.events import Event, Onset, encode
from sheetsage2.history import History
from sheetsage2.labels import Labels
from sheetsage2.timing import SLACK, TimedEvent
from sheetsage2.vocabulary import DURATIONS, NO_CHORD, STEPS_PER_BEAT, Vocabulary
from yue2_score import ChordLabel

MINOR_THIRD = 3  # Semitones.
# For each field of an event, the tasks that ask for it, the fullest first, and the attributes that each needs.
NEEDS = (
    {"downbeat_meter": ("counts",)},
    {"structure": ("sections",)},
    {"key": ("keys",)},
    {"chord_full": ("chords",), "chord_majmin": ("chords",)},
    {"melody_full": ("vocal", "instrumental"), "melody_vocal": ("vocal",)},
)


class Steps:
    """Seconds ⇄ steps, along two beats or more. The first and last beats' paces go on beyond them."""

    def __init__(self, beats: Sequence[float]) -> None:
        self.beats, self.count = beats, len(beats) * STEPS_PER_BEAT

    def nearest(self, seconds: float) -> int:
        beat, start, length = self._beat(bisect_left(self.beats, seconds) - 1)
        return round((beat + (seconds - start) / length) * STEPS_PER_BEAT)

    def seconds(self, step: int) -> float:
        beat, start, length = self._beat(step // STEPS_PER_BEAT)
        return start + (step / STEPS_PER_BEAT - beat) * length

    def _beat(self, index: int) -> tuple[int, float, float]:
        index = min(max(index, 0), len(self.beats) - 2)
        return index, self.beats[index], self.beats[index + 1] - self.beats[index]


def possible_tasks(labels: Labels) -> list[list[str]]:
    """For each field that the labels can fill, beside the timestamps, its tasks."""
    fields = ([t for t, names in needs.items() if all(vars(labels)[n] is not None for n in names)] for needs in NEEDS)
    return [tasks for tasks in fields if tasks]


def timed_events(labels: Labels, tasks: Collection[str]) -> list[TimedEvent]:
    """All that a faultless transcriber would write for these tasks. What lies outside the beats is left out."""
    assert labels.beats
    steps = Steps(labels.beats)
    fields: dict[int, dict[str, Any]] = defaultdict(dict)
    for step, name, value in _statements(labels, tasks, steps):
        if 0 <= step < steps.count:
            fields[step][name] = value
    return [TimedEvent(Event(step, **fields[step]), steps.seconds(step), (), step, 0, 0.0) for step in sorted(fields)]


def window_tokens(
    vocabulary: Vocabulary, labels: Labels, tasks: Collection[str], start: float, end: float
) -> list[int]:
    """The whole sequence for the audio between two times, from its prompt to `eos`.

    It is what inference would recall of that span, so each prefix that inference gives a window begins one of these.
    """
    history = History()
    history.extend(timed_events(labels, tasks))
    events, _ = history.recall(start, end)
    return [*vocabulary.prompt(tasks), *encode(vocabulary, events), vocabulary.eos]


def _statements(labels: Labels, tasks: Collection[str], steps: Steps) -> Iterator[tuple[int, str, Any]]:
    """Each as its step, the field of an event, and its value."""
    counts = dict(zip(range(0, steps.count, STEPS_PER_BEAT), labels.counts or (), strict=False))
    yield from ((beat * STEPS_PER_BEAT, "timestamp", time) for beat, time in enumerate(steps.beats))
    if "downbeat_meter" in tasks:
        yield from _changes("meter", {step: count.meter for step, count in counts.items()})
        yield from ((step, "position", (n - 1) * 8 // meter.denominator) for step, (n, meter) in counts.items())
    if "structure" in tasks:
        yield from _changes("structure", _starts(labels.sections or (), steps))
    if "key" in tasks:
        yield from _changes("key", _starts(labels.keys or (), steps))
    if "chord_full" in tasks or "chord_majmin" in tasks:
        chords = _chord_starts(labels.chords or (), steps)
        chords = chords if "chord_full" in tasks else {step: _triad(chord) for step, chord in chords.items()}
        yield from _changes("chord", chords, {step for step, count in counts.items() if count.number == 1})
    if "melody_full" in tasks or "melody_vocal" in tasks:
        melody: dict[int, tuple[Onset, ...]] = defaultdict(tuple)
        for track in (labels.vocal, labels.instrumental if "melody_full" in tasks else None):
            for step, onset in _onsets(track or (), steps):
                melody[step] += (onset,)
        yield from ((step, "melody", onsets) for step, onsets in melody.items())


def _starts(intervals: Sequence[Interval], steps: Steps) -> dict[int, str]:
    """The label that each step starts. It holds over a gap that follows."""
    return {max(steps.nearest(start), 0): label for start, _, label in intervals}


def _chord_starts(chords: Sequence[Interval], steps: Steps) -> dict[int, str]:
    """A gap has no chord, from the first step that lies in it."""
    gaps = {0: NO_CHORD}
    for (_, end, _), following in zip(chords, [*(chord.start for chord in chords[1:]), math.inf], strict=False):
        step = steps.nearest(end)
        step += steps.seconds(step) < end - SLACK
        if steps.seconds(step + 1) <= following + SLACK:
            gaps[max(step, 0)] = NO_CHORD
    return gaps | _starts(chords, steps)


def _changes(name: str, starts: dict[int, Any], repeats: Collection[int] = ()) -> Iterator[tuple[int, str, Any]]:
    """A value is stated where it changes, and again at each of `repeats`."""
    held = None
    for step in sorted({*starts, *repeats}):
        before, held = held, starts.get(step, held)
        if held != before or step in repeats:
            yield step, name, held


def _onsets(notes: Sequence[PlayedNote], steps: Steps) -> Iterator[tuple[int, Onset]]:
    ends = {(steps.nearest(note.start), note.pitch, note.track): steps.nearest(note.end) for note in notes}
    following = dict(pairwise(sorted({start for start, _, _ in ends})))
    for (start, pitch, track), end in sorted(ends.items()):
        yield start, Onset(pitch, track, _duration_bin(end - start, legato=following.get(start) == end) or None)


@cache
def _duration_bin(length: int, legato: bool) -> int:
    """The nearest. But the score cuts a note where the next one starts, so for those the next longer is exact."""
    if legato:
        return bisect_left(DURATIONS, min(length, DURATIONS[-1]))
    return min(range(len(DURATIONS)), key=lambda index: abs(DURATIONS[index] - length))


@cache
def _triad(chord: str) -> str:
    if chord == NO_CHORD:
        return chord
    label = ChordLabel.parse(chord)
    return f"{label.root}:{'min' if MINOR_THIRD in label.intervals else 'maj'}"
