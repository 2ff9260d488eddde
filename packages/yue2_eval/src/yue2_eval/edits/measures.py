"""Whether a performance attains an edit, and preserves the rest. All run from 0 to 1, and None is undefined.

A local edit is found in the recording by the unchanged notes around it, in seconds. So the performance may start late
or take another tempo, and no beats are needed. An edit that cannot be found is not attained.
"""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np
from scipy.stats import siegelslopes

from yue2_eval.agreement import measures
from yue2_eval.agreement.content import SLACK, UNKNOWN, Content
from yue2_eval.agreement.measures import Scores
from yue2_eval.agreement.sequences import Array, best_pairs, matches, similarity
from yue2_eval.edits.correspondence import resolved
from yue2_eval.edits.interventions import FEWEST_ANCHORS, REACH, Edit
from yue2_eval.heard import Heard
from yue2_score import Score

CONTEXT_NOTES = 8  # On either side.
NOTE_WINDOW, ONSET_TOLERANCE = 1.0, 1 / 8  # Quarter notes.
CHORD_SAMPLES = 32  # In a quarter note.
TEMPO_TOLERANCE, TEMPO_LEVELS = 0.04, (1 / 3, 1 / 2, 1, 2, 3)


def evaluate(edit: Edit, heard: Heard) -> Scores:
    """The `attainment`, and how much of the unedited `melody` and `harmony` is kept.

    A rhythm edit adds its `coverage`, the share of pairs that could be found, and a tempo edit `acc1`.
    """
    target, estimate = Content.of(edit.score), Content.of(heard)
    scores = {"attainment": None, "melody": measures.melody(target, estimate)}
    scores["harmony"] = measures.chords(target, estimate)
    return scores | MEASURES[edit.kind](edit, target, estimate)


def _melody(edit: Edit, target: Content, estimate: Content) -> Scores:
    """The share of the raised notes that are sung at their new pitch, and near their time."""
    assert edit.phrase
    if estimate.heard.notes is None:
        return {}
    edited, onsets, masked = edit.phrase.notes, _onsets(edit.score), target.melody.copy()
    masked[edited] = UNKNOWN
    if not (line := _located(onsets, masked, edited, estimate)):
        return {"attainment": 0.0, "melody": None}
    pace, origin = line
    around = _with_context(edited, len(onsets))
    errors = abs(onsets[around][:, None] - (estimate.notes.starts - origin) / pace)
    # One more match outweighs all the errors, which only break ties.
    gains = np.where(errors <= NOTE_WINDOW + SLACK, 1 - errors / (2 * NOTE_WINDOW * len(around)), -1)
    sung = {around[row]: column for row, column in best_pairs(gains).items() if around[row] in edited}
    passage = slice(min(sung.values()), max(sung.values()) + 1) if sung else slice(0)
    return {
        "attainment": sum(int(target.melody[ours] == estimate.melody[its]) for ours, its in sung.items()) / len(edited),
        "melody": similarity(np.delete(target.melody, edited), np.delete(estimate.melody, passage)),
    }


def _harmony(edit: Edit, target: Content, estimate: Content) -> Scores:
    """The share of time with the right triad: in the chorus's new chords, and in all that did not change."""
    assert edit.phrase
    if estimate.heard.chords is None or estimate.heard.notes is None:
        return {"harmony": None}
    times = (np.arange(int(edit.score.barlines[-1] * CHORD_SAMPLES)) + 0.5) / CHORD_SAMPLES
    old, new = (each.chords.at(times * 60 / edit.score.tempo) for each in (Content.of(edit.source), target))
    onsets, scores = _onsets(edit.score), dict[str, float | None](attainment=0.0, harmony=None)
    if line := _located(onsets, target.melody, edit.phrase.notes, estimate):
        pace, origin = line
        judged = (old != new) & (times > float(edit.phrase.start)) & (times < float(edit.phrase.end))
        scores["attainment"] = float(np.mean(estimate.chords.at(origin + pace * times[judged]) == new[judged]))
    # Elsewhere the time is known only between two matching notes that are near each other.
    ours, theirs = matches(target.melody, estimate.melody)
    gaps = np.diff(onsets[ours], prepend=-np.inf, append=np.inf)[np.searchsorted(onsets[ours], times)]
    if (judged := (old == new) & (old != UNKNOWN) & (gaps <= REACH)).any():
        seconds = np.interp(times[judged], onsets[ours], estimate.notes.starts[theirs])
        scores["harmony"] = float(np.mean(estimate.chords.at(seconds) == old[judged]))
    return scores


def _rhythm(edit: Edit, target: Content, estimate: Content) -> Scores:
    """The share of moved onsets that lie where they should, between their unmoved neighbours (equation 19)."""
    if estimate.heard.notes is None:
        return {}
    old, new = _onsets(edit.source), _onsets(edit.score)
    moved = set(np.flatnonzero(old != new).tolist())
    times = {at: estimate.notes.starts[its] for at, its in resolved(old, target.melody, moved, estimate.notes).items()}

    def is_attained(i: int, j: int) -> bool | None:
        k = min((at for at in times if at > j and at not in moved and old[at] - old[i] <= REACH), default=None)
        if i not in times or j not in times or k is None or times[k] <= times[i]:
            return None
        onset = old[i] + (times[j] - times[i]) / (times[k] - times[i]) * (old[k] - old[i])
        # The old onset is half a beat away, so one that is this near is also nearer to the new.
        return bool(abs(onset - new[j]) <= ONSET_TOLERANCE + SLACK)

    results = [is_attained(j - 1, j) for j in moved]
    return {"attainment": fmean(map(bool, results)), "coverage": fmean(each is not None for each in results)}


def _key(edit: Edit, target: Content, estimate: Content) -> Scores:
    return {"attainment": measures.key(target, estimate)["key_weighted"]}


def _tempo(edit: Edit, target: Content, estimate: Content) -> Scores:
    accuracy = partial(measures.tempo_accuracy, target, estimate, TEMPO_TOLERANCE)
    return {"attainment": accuracy(TEMPO_LEVELS), "acc1": accuracy()}


MEASURES: dict[str, Callable[[Edit, Content, Content], Scores]] = {
    "melody": _melody,
    "harmony": _harmony,
    "rhythm": _rhythm,
    "key": _key,
    "tempo": _tempo,
}


def _located(onsets: Array, pitches: Array, notes: range, estimate: Content) -> tuple[float, float] | None:
    """The line from quarter notes to the recording's seconds, as (pace, origin), through the matches around `notes`."""
    ours, theirs = matches(pitches, estimate.melody)
    is_near = np.isin(ours, _with_context(notes, len(onsets)))
    if is_near.sum() < FEWEST_ANCHORS:
        return None
    # Medians, so that a few notes that matched by chance do not tilt it.
    pace, origin = siegelslopes(estimate.notes.starts[theirs[is_near]], onsets[ours[is_near]])
    return (pace, origin) if pace > 0 else None


def _with_context(notes: range, count: int) -> range:
    return range(max(notes.start - CONTEXT_NOTES, 0), min(notes.stop + CONTEXT_NOTES, count))


def _onsets(score: Score) -> Array:
    return np.array([float(note.onset) for note in score.vocal])
