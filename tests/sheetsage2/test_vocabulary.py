import numpy as np
import pytest
from hypothesis import given, strategies as st

from sheetsage2 import grammar
from sheetsage2.vocabulary import CHORDS, DEFAULT_PROMPTS, FINGERPRINT, KEY_NAMES, Vocabulary
from tests.sheetsage2.composing import VOCABULARY
from tests.support import SHEETSAGE2
from yue2_base import InputError

FACTS = SHEETSAGE2.facts["vocabulary"]
TRANSITIONS = grammar.build_transitions(VOCABULARY, -1)
BLOCKS = {name: range(*ends) for name, ends in FACTS["blocks"].items()}


def test_the_ids_and_names_are_the_released_ones():
    v = VOCABULARY
    ours = [v.shift, v.time, v.meter, v.position, v.structure, v.key, v.triad, v.chord, v.pitch, v.duration]
    assert ours == list(BLOCKS.values())
    assert (v.size, v.pad, v.sos, v.eos, v.out, FINGERPRINT) == (31678, 0, 1, 2, 3, FACTS["fingerprint"])
    assert {token: v.name(int(token)) for token in FACTS["names"]} == FACTS["names"]
    assert list(CHORDS) == FACTS["chord_full"]
    assert SHEETSAGE2.facts["spelling"]["abc_keys"] == KEY_NAMES


def test_a_short_window_has_fewer_time_tokens_and_no_gap_after_them():
    small = Vocabulary(12.0, 50)
    assert (small.time, small.meter.start, small.size) == (range(517, 1117), 1117, 31678 - 30000 + 600)
    assert small.name(1116) == "<time_11.98s>"
    assert len({small.name(token) for token in range(small.size)}) == small.size


def test_a_prompt_lists_its_tasks_once_and_in_order():
    assert VOCABULARY.prompt(DEFAULT_PROMPTS) == [1, 4, 5, 6, 7, 9, 11, 3]
    assert VOCABULARY.prompt(iter(["key", "timestamp", "key"])) == [1, 4, 7, 3]


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        ([], "must include timestamp"),
        (["key"], "must include timestamp"),
        (["timestamp", "lyrics"], "'lyrics' is not a prompt"),
        ("timestamp key", "'timestamp key' is not a prompt"),
        (["timestamp", "melody_full", "melody_vocal"], "melody_full and melody_vocal exclude each other"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(tasks, cause):
    with pytest.raises(InputError, match=cause):
        VOCABULARY.prompt(tasks)


@pytest.mark.parametrize("name", ["song", "random_walk"])
def test_the_grammar_allows_what_the_official_one_does(name):
    facts, blocks = SHEETSAGE2.facts["grammar"], BLOCKS | {"eos": range(2, 3)}
    tokens = facts[name]["tokens"]
    for length, index in enumerate(facts[name]["allowed"], tokens.index(VOCABULARY.out) + 1):
        assert grammar.get_allowed_blocks(VOCABULARY, tokens[:length]) == tuple(
            blocks[kind] for kind in facts["sets"][index]
        )


@given(st.randoms(use_true_random=False))
def test_the_transition_table_allows_exactly_the_blocks_of_the_grammar(rng):
    tokens, state = [VOCABULARY.sos, VOCABULARY.out], 0
    while tokens[-1] != VOCABULARY.eos and len(tokens) < 30:
        blocks = grammar.get_allowed_blocks(VOCABULARY, tokens)
        assert state == grammar.get_state(VOCABULARY, tokens)
        assert np.array_equal(
            np.flatnonzero(TRANSITIONS[state] >= 0), np.concatenate([np.arange(b.start, b.stop) for b in blocks])
        )
        tokens.append(rng.choice(rng.choice([*blocks, *[block for block in blocks if block == VOCABULARY.shift] * 5])))
        state = TRANSITIONS[state, tokens[-1]]
