"""Which tokens may come next. An event is a run of shifts, and then any of its fields in a fixed order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sheetsage2.vocabulary import Vocabulary

MAX_SHIFT_RUN = 4


def get_allowed_blocks(vocabulary: Vocabulary, tokens: Sequence[int]) -> tuple[range, ...]:
    """The blocks of ids, ascending, that may follow `tokens`, which begin with the prompt."""
    v, last = vocabulary, tokens[-1]
    fields = (v.time, v.meter, v.position, v.structure, v.key, v.chord, v.pitch)
    if last == v.out or last in v.shift:
        run_is_full = all(token in v.shift for token in tokens[-MAX_SHIFT_RUN:])
        return fields if run_is_full else (v.shift, *fields)
    endings = (range(v.eos, v.eos + 1), v.shift)
    if last in v.meter:
        return (*endings, v.position)
    if last in v.pitch:
        return (*endings, v.pitch, v.duration)
    if last in v.duration:
        return (*endings, v.pitch)
    return (*endings, *(block for block in fields if block.start > last))


def list_state_examples(vocabulary: Vocabulary) -> list[list[int]]:
    """Tokens that end in each state of the automaton: a run of 0 to MAX_SHIFT_RUN shifts, or a field."""
    v = vocabulary
    runs = [[v.out] + [v.shift.start] * length for length in range(MAX_SHIFT_RUN + 1)]
    return runs + [[v.out, block.start] for block in _list_field_blocks(v)]


def get_state(vocabulary: Vocabulary, tokens: Sequence[int]) -> int:
    """The index in `list_state_examples` of the state after `tokens`."""
    for index, block in enumerate(_list_field_blocks(vocabulary)):
        if tokens[-1] in block:
            return MAX_SHIFT_RUN + 1 + index
    run_lengths = (length for length in range(MAX_SHIFT_RUN) if tokens[-1 - length] not in vocabulary.shift)
    return next(run_lengths, MAX_SHIFT_RUN)


def build_transitions(vocabulary: Vocabulary, forbidden: int) -> NDArray[np.int8]:
    """(states, vocabulary): the state after each token, or `forbidden`."""
    examples = list_state_examples(vocabulary)
    transitions = np.full((len(examples), vocabulary.size), forbidden, np.int8)
    for state, tokens in enumerate(examples):
        for block in get_allowed_blocks(vocabulary, tokens):
            transitions[state, block.start : block.stop] = get_state(vocabulary, [*tokens, block.start])
    return transitions


def _list_field_blocks(v: Vocabulary) -> list[range]:
    return [v.time, v.meter, v.position, v.structure, v.key, v.triad, v.chord, v.pitch, v.duration]
