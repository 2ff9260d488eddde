"""Labels → what each of the Prober's heads should say about one window. What is not annotated is `UNKNOWN`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sheetsage2.annotations import Interval, PlayedNote
from sheetsage2.labels import TRACKS, Labels
from sheetsage2.prober.config import CLASSES, REST, TICKS_PER_FRAME
from sheetsage2.prober.rhythm import subdivided
from sheetsage2.training.targets import Steps
from sheetsage2.vocabulary import STEPS_PER_BEAT

UNKNOWN = -1
# Seconds over which a target falls from 1 to 0, since neither players nor annotators are exact.
PULSE_WIDTH, BOUNDARY_WIDTH = 0.04, 0.5

Array = NDArray[Any]


def frame_targets(labels: Labels, start: float, frames: int, frame_rate: float) -> dict[str, Array]:
    """Shaped as `Heads.on_frames`: a float from 0 to 1 for a pulse or boundary, and otherwise a class's index."""
    ticks = start + np.arange(frames * TICKS_PER_FRAME) / (frame_rate * TICKS_PER_FRAME)
    times = start + (np.arange(frames) + 0.5) / frame_rate
    downbeats, meters = None, []
    if labels.beats and labels.counts:
        downbeats = [time for time, count in zip(labels.beats, labels.counts, strict=True) if count.number == 1]
        meters = [
            Interval(*span, str(count.meter))
            for span, count in zip(pairwise(labels.beats), labels.counts, strict=False)
        ]
    spans = {"meter": meters, "key": labels.keys, "chord": labels.chords, "structure": labels.sections}
    targets = {name: classes_at(spans[name] or (), classes, times) for name, classes in CLASSES.items()}
    boundaries = _peaks([section.start for section in labels.sections or ()], times, BOUNDARY_WIDTH)
    return targets | {
        "beat": _peaks(labels.beats, ticks, PULSE_WIDTH),
        "downbeat": _peaks(downbeats, ticks, PULSE_WIDTH),
        "boundary": np.where(targets["structure"] == UNKNOWN, UNKNOWN, boundaries),
    }


def step_targets(labels: Labels, start: float, end: float) -> tuple[Array, dict[str, Array]]:
    """The grid of the beats that begin in the window, in seconds from its start, and the melody on it."""
    beats = np.array(labels.beats or ())
    first, stop = STEPS_PER_BEAT * np.searchsorted(beats, [start, end])
    if len(beats) < 2 or first == stop:  # The heads run all the same, so that no rank waits for their gradient.
        return np.zeros(STEPS_PER_BEAT + 1), _voices(Labels(), Steps([0.0]))
    grid = subdivided(beats)[first : stop + 1]
    voices = _voices(labels, Steps(beats.tolist()))
    return grid - start, {name: np.where(grid[:-1] < end, row[first:stop], UNKNOWN) for name, row in voices.items()}


def _voices(labels: Labels, steps: Steps) -> dict[str, Array]:
    targets = {}
    for voice in TRACKS:
        targets[voice], targets[f"{voice}_onset"] = _melody(getattr(labels, voice), steps)
    return targets


def _melody(notes: Sequence[PlayedNote] | None, steps: Steps) -> tuple[Array, Array]:
    """As in a score, a note ends where the next starts, and of those that start together the highest stays."""
    if notes is None:
        return np.full(steps.count, UNKNOWN), np.full(steps.count, UNKNOWN, np.float32)
    pitches, onsets, stop = np.full(steps.count, REST), np.zeros(steps.count, np.float32), 0
    for first, pitch, end in sorted(
        (steps.nearest(start), pitch, steps.nearest(end)) for start, end, pitch, _ in notes
    ):
        if 0 <= first < steps.count:
            pitches[first:stop], stop = REST, max(end, first + 1)
            pitches[first:stop], onsets[first] = pitch, 1
    return pitches, onsets


def _peaks(events: Sequence[float] | None, times: Array, width: float) -> Array:
    if events is None:
        return np.full(len(times), UNKNOWN, np.float32)
    around = np.array([-np.inf, *events, np.inf])
    after = np.searchsorted(around, times)
    distance = np.minimum(around[after] - times, times - around[after - 1])
    return np.maximum(1 - distance / width, 0).astype(np.float32)


def classes_at(intervals: Sequence[Interval], classes: Sequence[object], times: Array) -> Array:
    """A meter that is not one of the five is unknown too."""
    indices: Mapping[str, int] = {str(label): index for index, label in enumerate(classes)}
    targets = np.full(len(times), UNKNOWN)
    for start, end, label in intervals:
        targets[slice(*np.searchsorted(times, [start, end]))] = indices.get(label, UNKNOWN)
    return targets
