"""A transcription against its score.

The reference is the score, and comes first. Every measure but `tempo_log_error` runs from 0 to 1. One is None if the
score has no such content, or if the transcriber does not report it. Content that was not heard scores zero.
"""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import mir_eval
import numpy as np

from yue2_eval.agreement.content import MODES, SLACK, UNKNOWN, Content, rotated
from yue2_eval.agreement.sequences import best_total, matches, partners, similarity
from yue2_eval.heard import Heard
from yue2_score import Score, key_on

Scores = dict[str, float | None]

MEASURES = (
    *("melody", "chords", "rhythm", "key_exact", "key_weighted"),
    *("tempo_log_error", "tempo_accuracy", "tempo_accuracy_octave", "form", "boundaries"),
)
INTERVAL_TOLERANCE, INTERVAL_SHARE = 0.125, 0.25  # Quarter notes, and of the interval: the smaller holds.
TEMPO_TOLERANCE = 0.08
BOUNDARY_WINDOW = 2.0  # Quarter notes.
UNKNOWN_ROLES = ("", "unknown", "x")


def evaluate(score: Score, heard: Heard, transposed: bool = False) -> Scores:
    """All the measures. With `transposed`, the score is first moved by its `best_shift`."""
    reference, estimate = Content.of(score), Content.of(heard)
    return compare(reference.shifted(_best_shift(reference, estimate)) if transposed else reference, estimate)


def best_shift(score: Score, heard: Heard) -> int:
    """The semitones by which the score must move for its melody and chords to agree best; of equals, the fewest."""
    return _best_shift(Content.of(score), Content.of(heard))


def compare(reference: Content, estimate: Content) -> Scores:
    scores = _pitched(reference, estimate) | tempo(reference, estimate)
    scores |= {"rhythm": rhythm(reference, estimate), "boundaries": boundaries(reference, estimate)}
    return {name: scores[name] for name in MEASURES}


def companion(reference: Content, estimate: Content) -> Scores:
    """The measures of table 17 that one song-wide transposition changes."""
    return _pitched(reference.shifted(_best_shift(reference, estimate)), estimate)


def melody(reference: Content, estimate: Content) -> float | None:
    is_defined = len(reference.melody) and estimate.heard.notes is not None
    return similarity(reference.melody, estimate.melody) if is_defined else None


def chords(reference: Content, estimate: Content) -> float | None:
    is_defined = len(reference.chords.symbols) and estimate.heard.chords is not None
    return similarity(reference.harmony, estimate.harmony) if is_defined else None


def rhythm(reference: Content, estimate: Content) -> float | None:
    """F1 of the intervals between onsets, matched in order, each on its own beat grid."""
    if len(reference.melody) < 2 or estimate.heard.notes is None or estimate.heard.beats is None:
        return None
    if estimate.heard.tempo is None:
        return 0.0
    wanted, found = (np.diff(each.heard.quarters(each.notes.starts)) for each in (reference, estimate))
    tolerances = np.minimum(INTERVAL_TOLERANCE, INTERVAL_SHARE * wanted) + SLACK
    near = (abs(found - interval) <= tolerance for interval, tolerance in zip(wanted, tolerances, strict=True))
    return 2 * best_total(near, len(found)) / (len(wanted) + len(found))


def key(reference: Content, estimate: Content) -> Scores:
    """One key is judged over the recording's time; changing keys at each note, or else at each chord."""
    undefined: Scores = {"key_exact": None, "key_weighted": None}
    if estimate.heard.keys is None:
        return undefined
    if len(set(reference.keys.symbols)) == 1:
        starts, ends, found = estimate.keys
        wanted, weights = np.full_like(found, reference.keys.symbols[0]), ends - starts
        total = max(weights.sum(), ends.max() - starts[0]) if len(found) else 0  # Gaps count, and gain nothing.
    else:
        if melody(reference, estimate) is not None:
            ours, theirs = reference.notes, estimate.notes
        elif chords(reference, estimate) is not None:
            ours, theirs = reference.chords.merged(), estimate.chords.merged()
        else:
            return undefined
        kept, partner = partners(ours.symbols, theirs.symbols)
        wanted, found = reference.keys.at(ours.starts[kept]), estimate.keys.at(theirs.starts[partner])
        weights, total = (ours.ends - ours.starts)[kept], (ours.ends - ours.starts).sum()
    credits = {"key_exact": wanted == found, "key_weighted": np.array(list(map(_key_credit, wanted, found)))}
    return {name: float((credit * weights).sum() / total) if total else 0.0 for name, credit in credits.items()}


def tempo(reference: Content, estimate: Content) -> Scores:
    """Without two beats, the accuracies are zero and the error, which has no bound, is undefined."""
    wanted, found = reference.heard.tempo, estimate.heard.tempo
    return {
        "tempo_log_error": abs(math.log(found / wanted)) if found and wanted else None,
        "tempo_accuracy": tempo_accuracy(reference, estimate, TEMPO_TOLERANCE),
        "tempo_accuracy_octave": tempo_accuracy(reference, estimate, TEMPO_TOLERANCE, (1 / 2, 1, 2)),
    }


def tempo_accuracy(
    reference: Content, estimate: Content, tolerance: float, levels: Sequence[float] = (1,)
) -> float | None:
    if estimate.heard.beats is None or not (wanted := reference.heard.tempo):
        return None
    found = estimate.heard.tempo or 0
    return float(any(abs(found / (level * wanted) - 1) <= tolerance + SLACK for level in levels))


def form(reference: Content, estimate: Content) -> float | None:
    """Equation 18 over sections, where two of one role are as alike as their melodies and chords.

    It is undefined if any section of the score holds neither.
    """
    ours, theirs = _sections(reference), _sections(estimate)
    if not ours or estimate.heard.sections is None or any(_content(part, estimate) is None for _, part in ours):
        return None
    alike = [
        [_content(part, other) if role == its and role not in UNKNOWN_ROLES else 0 for its, other in theirs]
        for role, part in ours
    ]
    # A pair saves a deletion and an insertion, and costs one minus its likeness.
    cost = len(ours) + len(theirs) - best_total(1 + np.array(alike, float), len(theirs))
    return 1 - cost / max(len(ours), len(theirs))


def boundaries(reference: Content, estimate: Content) -> float | None:
    """F1 of the inner section starts, once the recording is moved by the median offset of its matching notes."""
    if len(reference.sections.starts) < 2 or estimate.heard.sections is None or estimate.heard.beats is None:
        return None
    if estimate.heard.tempo is None:
        return 0.0
    ours, theirs = reference.heard.quarters, estimate.heard.quarters
    kept, partner = matches(reference.melody, estimate.melody)
    offsets = ours(reference.notes.starts[kept]) - theirs(estimate.notes.starts[partner])
    wanted = ours(reference.sections.starts[1:])
    found = theirs(estimate.sections.starts[1:]) + (np.median(offsets) if len(offsets) else 0)
    return 2 * len(mir_eval.util.match_events(wanted, found, BOUNDARY_WINDOW + SLACK)) / (len(wanted) + len(found))


def _pitched(reference: Content, estimate: Content) -> Scores:
    scores = {"melody": melody(reference, estimate), "chords": chords(reference, estimate)}
    return scores | key(reference, estimate) | {"form": form(reference, estimate)}


def _content(reference: Content, estimate: Content) -> float | None:
    available = [value for value in (melody(reference, estimate), chords(reference, estimate)) if value is not None]
    return fmean(available) if available else None


def _sections(music: Content) -> list[tuple[str, Content]]:
    return [(role, music.between(start, end)) for start, end, role in zip(*music.sections, strict=True)]


def _best_shift(reference: Content, estimate: Content) -> int:
    tune, ours, theirs = reference.melody, reference.harmony, estimate.harmony
    by_chords = [similarity(rotated(ours, shift), theirs) if len(ours) else 0 for shift in range(12)]

    def agreement(shift: int) -> float:
        return round(by_chords[shift % 12] + (similarity(tune + shift, estimate.melody) if len(tune) else 0), 12)

    shifts = range(-tune.min(), 128 - tune.max()) if len(tune) else range(-6, 6)
    return max(sorted(shifts, key=abs), key=agreement)


@cache
def _key_credit(reference: int, estimate: int) -> float:
    if estimate == UNKNOWN:
        return 0.0
    names = (f"{key_on(each, minor=False)} {MODES[each // 12]}" for each in (reference, estimate))
    return mir_eval.key.weighted_score(*names)
