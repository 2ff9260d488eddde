"""The scores of Table 8, from 0 to 1. `annotations` describes the arguments.

Each of the paper's figures for a data set is a weighted mean over its tracks, so `evaluate` gives a score with its
weight, and `pool` takes the mean:

- beat, downbeat, key, melody: all tracks weigh the same;
- chord: the span of the reference;
- section accuracy: the number of frames;
- boundary F1: the number of boundaries on both sides, which is the same as pooling the matches and the counts.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import mir_eval
import numpy as np

from yue2_base import InputError
from yue2_eval.transcription.annotations import Floats, Segments, Task, section_class
from yue2_score import key_name

FIRST_BEAT_SECONDS = 5.0
BEAT_WINDOW = 0.07
FRAME_SECONDS = 0.2
BOUNDARY_WINDOWS = (0.5, 3.0)
ONSET_WINDOW = 0.05
PITCH_WINDOW = 0.5  # Semitones.
NO_SEGMENTS = Segments(np.empty((0, 2)), [])
NAMES: dict[Task, list[str]] = {
    "beat": ["beat_f1"],
    "downbeat": ["downbeat_f1"],
    "key": ["key_score"],
    "chord": ["chord_majmin"],
    "structure": ["section_accuracy", *(f"boundary_f1_{window:g}s" for window in BOUNDARY_WINDOWS)],
    "vocal": ["vocal_f1"],
    "melody": ["melody_f1"],
}


class Weighted(NamedTuple):
    score: float
    weight: float = 1.0


def beat_f1(reference: Floats, estimate: Floats) -> float:
    """Of beats or of downbeats, within 70 ms, from 5 s on."""
    reference, estimate = (mir_eval.beat.trim_beats(np.sort(x), FIRST_BEAT_SECONDS) for x in (reference, estimate))
    return float(mir_eval.beat.f_measure(reference, estimate, BEAT_WINDOW)) if len(reference) * len(estimate) else 0.0


def key_score(reference: str, estimate: str) -> float:
    """1 for the key itself, 0.5 for its dominant or subdominant, 0.3 for its relative and 0.2 for its parallel."""
    keys = key_name(reference), key_name(estimate)
    # mir_eval credits only the fifth above. The paper corrects that.
    return max(mir_eval.key.weighted_score(*keys), mir_eval.key.weighted_score(*reversed(keys)))


def chord_recall(reference: Segments, estimate: Segments) -> Weighted:
    """The share of the reference's major, minor and chordless time for which the estimate has the right triad."""
    start, end = _span(reference)
    times = np.union1d(reference.boundaries(start, end), estimate.boundaries(start, end))
    labels = (segments.at(times[:-1], mir_eval.chord.NO_CHORD) for segments in (reference, estimate))
    with warnings.catch_warnings(action="ignore"):  # A reference with no such time scores zero.
        recall = mir_eval.chord.weighted_accuracy(mir_eval.chord.majmin(*labels), np.diff(times))
    return Weighted(float(recall), end - start)


def section_accuracy(reference: Segments, estimate: Segments) -> Weighted:
    """The share of frames, up to the reference's end, in the right one of seven classes. No section is silence."""
    frames = max(1, int(round(_span(reference)[1] / FRAME_SECONDS, 5)))
    times = np.round(np.arange(frames, dtype=np.float64) * FRAME_SECONDS, 5)
    true, estimated = (
        Segments(intervals, [*map(section_class, names)]).at(times, "silence")
        for intervals, names in (reference, estimate)
    )
    return Weighted(sum(map(str.__eq__, true, estimated)) / frames, frames)


def boundary_f1(reference: Segments, estimate: Segments, window: float) -> Weighted:
    """As in mir_eval, the estimate is cut or padded to the reference's end, and the start and the end count too."""
    end = _span(reference)[1]
    true, estimated = (np.unique(segments.boundaries(0, end).round(5)) for segments in (reference, estimate))
    if not len(estimate.labels):
        return Weighted(0.0, len(true))
    count = len(true) + len(estimated)
    return Weighted(2 * len(mir_eval.util.match_events(true, estimated, window)) / count, count)


def melody_f1(reference: Floats, estimate: Floats) -> float:
    """Notes match within 50 ms and 50 cents, in any octave, whenever they end. An empty reference scores zero."""
    reference, estimate = (np.array(sorted(map(tuple, notes))).reshape(-1, 2) for notes in (reference, estimate))
    # No match crosses a pause, so a long piece is matched passage by passage instead of each note against all.
    onsets = np.union1d(reference[:, 0], estimate[:, 0])
    cuts = onsets[1:][np.diff(onsets) > 1.1 * ONSET_WINDOW][::100]
    passages = (np.split(notes, np.searchsorted(notes[:, 0], cuts)) for notes in (reference, estimate))
    matches = sum(len(mir_eval.util.match_events(*both, ONSET_WINDOW, _apart)) for both in zip(*passages, strict=True))
    return 2 * matches / max(1, len(reference) + len(estimate))


def evaluate(task: Task, reference: Any, estimate: Any | None) -> dict[str, Weighted]:
    """One track's scores. With no estimate they are zero, and still have their weights."""
    if task not in NAMES:
        raise InputError(f"the task must be one of {', '.join(NAMES)}, not {task!r}")
    if estimate is None:
        weighed = evaluate(task, reference, NO_SEGMENTS if isinstance(reference, Segments) else reference)
        return {name: Weighted(0.0, weight) for name, (_, weight) in weighed.items()}
    match task:
        case "beat" | "downbeat":
            scores = [Weighted(beat_f1(reference, estimate))]
        case "key":
            scores = [Weighted(key_score(reference, estimate))]
        case "chord":
            scores = [chord_recall(reference, estimate)]
        case "structure":
            scores = [section_accuracy(reference, estimate)]
            scores += [boundary_f1(reference, estimate, window) for window in BOUNDARY_WINDOWS]
        case "vocal" | "melody":
            scores = [Weighted(melody_f1(reference, estimate))]
    return dict(zip(NAMES[task], scores, strict=True))


def pool(tracks: Iterable[Mapping[str, Weighted]]) -> dict[str, float]:
    """A data set's scores, each over the tracks that have it."""
    columns = defaultdict(list)
    for track in tracks:
        for name, weighted in track.items():
            columns[name].append(weighted)
    return {name: sum(s * w for s, w in column) / sum(w for _, w in column) for name, column in columns.items()}


def _span(reference: Segments) -> tuple[float, float]:
    start, end = reference.intervals.min(initial=np.inf), reference.intervals.max(initial=0)
    if not start < end:
        raise InputError("the reference has no segments")
    if end == np.inf:
        raise InputError('the reference does not say when it ends; add a last row with that time and "end"')
    return float(start), float(end)


def _apart(reference: Floats, estimate: Floats) -> Floats:
    """Seconds between onsets, or infinity between pitch classes. mir_eval's own note matching knows no octaves."""
    seconds, semitones = np.moveaxis(reference[:, None] - estimate, -1, 0)
    is_in_tune = abs((semitones + 6) % 12 - 6) <= PITCH_WINDOW
    return np.where(is_in_tune, abs(seconds).round(mir_eval.transcription.N_DECIMALS), np.inf)
