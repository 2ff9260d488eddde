"""The best path through a semi-Markov conditional random field. Every attribute is decoded by it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]

CONTENDERS = 3  # A label that is never among so many of the best is left out of the search.


def viterbi(scores: Floats, transitions: Floats, durations: Integers | None = None) -> tuple[Integers, Integers]:
    """The steps at which the best path enters a state, and those states.

    Entering state s at step t earns `scores[t, s]`, and coming from r earns `transitions[r, s]`. A state lasts for its
    duration, by default one step. The path covers all steps, and may begin and end in the middle of a state.
    """
    steps, states = len(scores), np.arange(len(transitions))
    durations = np.ones_like(states) if durations is None else durations
    transitions, shortest, longest = transitions.astype(np.float32), durations.min(), durations.max()
    best = np.zeros((steps + longest, len(states)), np.float32)  # Negative steps wrap round to the spare rows.
    for first in range(0, steps, shortest):  # No state both begins and ends within such a block.
        block = np.arange(first, min(first + shortest, steps))
        ending = best[block[:, None] - durations, states]
        best[block] = scores[block] + (ending[:, :, None] + transitions).max(axis=1)

    closing = np.arange(max(steps - longest, 0), steps)
    finished = np.where(closing[:, None] + durations >= steps, best[closing], -np.inf)
    row, state = np.unravel_index(finished.argmax(), finished.shape)
    step, path = closing[row], []
    while step >= 0:  # Choosing again on the way back is cheaper than keeping every choice.
        path.append((step, state))
        state = (best[step - durations, states] + transitions[:, state]).argmax()
        step -= durations[state]
    entered, visited = np.array(path[::-1]).T
    return entered, visited


class Segment(NamedTuple):
    first: int
    stop: int
    label: int


def segments(scores: Floats, starts: Floats) -> list[Segment]:
    """Cut (cells, labels) scores into runs of one label. Beginning one earns `starts`, broadcast to that shape.

    Where a start earns more than nothing, a label may follow itself: a repeated note, or a second verse.
    """
    labels = np.unique(np.argsort(-scores, axis=1)[:, :CONTENDERS])
    count = len(labels)
    # Each label has a state that begins it, which may follow any other, and a state that holds it.
    holding = np.where(np.eye(count, dtype=bool), 0, -np.inf)
    transitions = np.tile(np.hstack([np.zeros((count, count)), holding]), (2, 1))
    _, states = viterbi(np.hstack([(scores + starts)[:, labels], scores[:, labels]]), transitions)
    firsts = [cell for cell, state in enumerate(states) if state < count or cell == 0]
    stops = [*firsts[1:], len(scores)]
    return [Segment(first, stop, int(labels[states[first] % count])) for first, stop in zip(firsts, stops, strict=True)]
