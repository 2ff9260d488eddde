"""Inputs for the batch samplers, and the CPU sampler's distribution for them."""

from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.stats import chisquare
from torch import Tensor

from yue2_base.inference.batch_sampler import MAX_CANDIDATES
from yue2_base.inference.decode_batch import DecodeBatch
from yue2_base.inference.sampler import compute_distribution
from yue2_base.inference.sequence import SamplingParams, Sequence, SequenceGroup

# The head starts at id 10. The grammar forbids id 11, and moves to state 1 after an odd id.
VOCABULARY_SIZE, END_ID, FORBIDDEN_ID = 310, 10, 11
COLUMN_IDS = torch.arange(END_ID, VOCABULARY_SIZE)
TRANSITIONS = (torch.arange(VOCABULARY_SIZE) % 2).to(torch.int8).repeat(2, 1)
TRANSITIONS[:, FORBIDDEN_ID] = -1


class SamplerCase(NamedTuple):
    logits: Tensor  # (sequences, columns)
    params: SamplingParams
    output_ids: list[int]

    def create_group(self, seed=0):
        sequences = [Sequence() for _ in self.logits]
        return SequenceGroup(sequences, [0] * len(sequences), replace(self.params, seed=seed), 0, self.output_ids[:])


def create_case(*logit_rows, background=-9.0, output_ids=(), **fields):
    """Each row maps token ids to logits."""
    logits = torch.full((len(logit_rows), len(COLUMN_IDS)), background)
    for row, values in zip(logits, logit_rows, strict=True):
        row[torch.tensor(list(values)) - END_ID] = torch.tensor(list(values.values()), dtype=torch.float32)
    params = SamplingParams(**{"end_id": END_ID, "max_tokens": 1000, "temperature": 1.0, "top_k": 4} | fields)
    return SamplerCase(logits, params, list(output_ids))


CASES = {
    "greedy_tie": create_case({200: 2, 40: 2, 41: 2, 13: 1}, temperature=0.0),
    "temperature": create_case({20: 1, 21: 0.5, 150: 0, 309: -0.5, 30: -0.6}, temperature=0.7),
    "negative_scores": create_case({20: -1, 90: -1.5, 150: -2, 309: -2.5}, top_k=3),
    "tie_at_top_k": create_case({20: 1, 21: 0, 60: 0, 61: 0, 300: 0, 25: -0.01}, top_k=2),
    "tie_at_top_p": create_case({250: 1, 20: 0, 60: 0, 61: 0, 300: 0}, top_k=5, top_p=0.6),
    "min_candidates": create_case({20: 1, 40: 0.5, 60: 0, 80: -0.5}, top_p=0.01, min_candidates=3),
    "masks": create_case({END_ID: 5, FORBIDDEN_ID: 5, 20: 1, 40: 0}, top_k=2, min_tokens=1),
    "end_allowed": create_case({END_ID: 1, 20: 1}, top_k=2, min_tokens=1, output_ids=[30]),
    "guidance": create_case({20: 1, 40: 1, 60: 0}, {20: 1.5, 40: 0.5, 60: 0}, top_k=3, guidance_scale=2.0),
    "penalty_across_the_ring_buffer": create_case(
        {20: 2, 40: -0.3, 60: 1, 80: 0},
        output_ids=[60] * 126 + [20, 40, 20, 40],
        repetition_penalty=1.5,
        penalty_window=4,
    ),
}


def sample_batch(operators, groups, logits, candidate_count=MAX_CANDIDATES):
    """One step for these groups and their (rows, columns) logits. Returns their tokens and the advanced state."""
    batch = DecodeBatch(len(logits), 1, torch.device("cpu"))
    batch.upload(groups)
    operators.sample_tokens(logits, COLUMN_IDS, TRANSITIONS, batch.state, candidate_count)
    return [token_id for (token_id,) in batch.download_tokens(groups, 1)], batch.state


def sample_case(operators, case, seed_count, candidate_count=MAX_CANDIDATES):
    groups = [case.create_group(seed * (2**40 + 1)) for seed in range(seed_count)]
    return sample_batch(operators, groups, case.logits.repeat(seed_count, 1), candidate_count)[0]


def assert_reference_distribution(token_ids, case):
    forbidden_columns = torch.tensor([FORBIDDEN_ID - END_ID])
    ids, probabilities = compute_distribution(case.create_group(), case.logits, COLUMN_IDS, forbidden_columns)
    ids, probabilities = ids[probabilities > 0].tolist(), probabilities[probabilities > 0].double()
    assert sorted(set(token_ids)) == ids
    expected_counts = probabilities / probabilities.sum() * len(token_ids)
    assert len(ids) == 1 or chisquare([token_ids.count(token_id) for token_id in ids], expected_counts).pvalue > 1e-3
