"""Which heard note is which note of the score, decided without the onsets that a rhythm edit moved."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from yue2_eval.agreement.content import SLACK, Events
from yue2_eval.agreement.sequences import Array, totals
from yue2_eval.edits.interventions import REACH

TIE_TOLERANCE = 1 / 4  # Quarter notes.


def resolved(onsets: Array, pitches: Array, moved: Collection[int], heard: Events) -> dict[int, int]:
    """Score note → heard note, where all the cheapest alignments of the pitches agree. `onsets` are in quarter notes.

    Between two such notes that did not move, the timing of the others that did not move may break a tie.
    """
    # A pair saves a deletion and an insertion, less 1 if it is a substitution.
    gains = 1 + (pitches[:, None] == heard.symbols).astype(np.int8)
    _, found = _certain(gains)
    for first, last in pairwise([at for at in found if at not in moved]):
        rows, columns = range(first + 1, last), range(found[first] + 1, found[last])
        ends = heard.starts[[found[first], found[last]]]
        if onsets[last] - onsets[first] > REACH or all(at in found for at in rows):
            continue
        places = np.interp(heard.starts[columns.start : columns.stop], ends, onsets[[first, last]])
        is_far = abs(onsets[rows][:, None] - places) > TIE_TOLERANCE + SLACK
        is_far[[at in moved for at in rows]] = False
        span = gains[rows.start : rows.stop, columns.start : columns.stop]
        total, pairs = _certain(np.where(is_far & (span == 2), -1, span))
        if total == _certain(span)[0]:
            found |= {rows[row]: columns[column] for row, column in pairs.items()}
    return found


def _certain(gains: Array) -> tuple[float, dict[int, int]]:
    """The best total, and the rows that every alignment with that total pairs with one equal column."""
    before, after = (np.array([row.astype(np.int32) for row in totals(g, g.shape[1])]) for g in (gains, np.flip(gains)))
    after, best, pairs = np.flip(after), before[-1, -1], {}
    for row, gain in enumerate(gains):
        (columns,) = np.nonzero(before[row, :-1] + gain + after[row + 1, 1:] == best)
        can_be_dropped = (before[row] + after[row + 1] == best).any()
        if len(columns) == 1 and gain[columns[0]] == 2 and not can_be_dropped:
            pairs[row] = int(columns[0])
    return best, pairs
