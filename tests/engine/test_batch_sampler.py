import pytest
import torch

from tests.engine.sampler_cases import (
    CASES,
    VOCABULARY_SIZE,
    assert_reference_distribution,
    create_case,
    sample_batch,
    sample_case,
)
from yue2_base.inference.batch_sampler import NON_FINITE
from yue2_base.inference.decode_operators import DecodeOperators

OPERATORS = DecodeOperators()


@pytest.mark.parametrize("name", CASES)
def test_the_distribution_is_that_of_the_cpu_sampler(name):
    assert_reference_distribution(sample_case(OPERATORS, CASES[name], 1000), CASES[name])


def test_a_top_k_beyond_the_vocabulary_keeps_every_allowed_token():
    case = create_case({20: 0.1}, background=0.0, top_k=10**12)
    assert_reference_distribution(sample_case(OPERATORS, case, 4000, VOCABULARY_SIZE), case)


def test_the_noise_differs_between_the_tokens_of_one_seed():
    case = CASES["temperature"]
    groups = [case._replace(output_ids=[30] * token_count).create_group() for token_count in range(1000)]
    assert_reference_distribution(sample_batch(OPERATORS, groups, case.logits.repeat(1000, 1))[0], case)


def test_the_rest_of_the_batch_changes_no_token():
    groups = [case.create_group(seed) for seed, case in enumerate(CASES.values())]
    logits = [case.logits for case in CASES.values()]
    expected = [sample_batch(OPERATORS, [group], rows)[0][0] for group, rows in zip(groups, logits, strict=True)]
    assert sample_batch(OPERATORS, groups, torch.cat(logits))[0] == expected


def test_both_rows_of_a_guided_pair_advance_with_the_same_token():
    case = CASES["guidance"]
    (token_id,), state = sample_batch(OPERATORS, [case.create_group()], case.logits)
    assert (state.token_ids.tolist(), state.grammar_states.tolist()) == ([token_id] * 2, [token_id % 2] * 2)
    assert state.positions.tolist() == state.token_counts.tolist() == [1, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_logit_is_reported_for_its_row_only(value):
    cases = [create_case({20: value}), CASES["greedy_tie"]]
    logits = torch.cat([case.logits for case in cases])
    assert sample_batch(OPERATORS, [case.create_group() for case in cases], logits)[0] == [NON_FINITE, 40]
