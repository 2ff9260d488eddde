"""Sampling a whole batch on the device, with static shapes and no host read, so that a graph can capture it.

It has the distribution of `sampler`, in float32. Its noise is a hash of (seed, token index, token id), so neither the
rest of the batch nor the back end changes it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

HISTORY_LENGTH = 128  # A power of two, and at least the longest penalty window and decode burst.
MAX_FAST_TOP_K = 128
MAX_CANDIDATES = 256  # Up to that `top_k`, the k best scores and as many ties with the last of them as fit.
NON_FINITE = -1  # Recorded instead of a token id.


class SamplerState(NamedTuple):
    """One entry for each row, in int32 or float32. Both rows of a guided pair sample the same token."""

    # Advanced by each step.
    token_ids: Tensor
    positions: Tensor
    token_counts: Tensor
    grammar_states: Tensor
    history: Tensor  # (rows, HISTORY_LENGTH): a ring buffer in which token i has slot i % HISTORY_LENGTH.
    # Constant.
    positive_rows: Tensor
    negative_rows: Tensor
    seeds: Tensor  # (rows, 2): the low and the high 32 bits.
    end_ids: Tensor
    min_tokens: Tensor
    top_ks: Tensor
    min_candidates: Tensor
    penalty_windows: Tensor
    guidance_scales: Tensor
    repetition_penalties: Tensor
    temperatures: Tensor
    top_ps: Tensor


def sample_tokens(
    logits: Tensor, column_ids: Tensor, transitions: Tensor, state: SamplerState, candidate_count: int
) -> None:
    """Sample from the (rows, columns) logits of the ascending `column_ids`, and advance `state` in place."""
    scores = compute_scores(logits, column_ids, transitions, state)
    columns = scores.topk(min(candidate_count, scores.shape[1]), sorted=False).indices.sort().values
    scores, order = scores.gather(1, columns).sort(descending=True, stable=True)  # Ties are in the order of their ids.
    ids, is_finite = column_ids[columns.gather(1, order)], scores[:, 0].isfinite()

    kth_scores = scores.gather(1, state.top_ks.long().clamp(max=scores.shape[1])[:, None] - 1)
    scores = scores.masked_fill(scores < kth_scores, -torch.inf)
    probabilities, ranks = scores.softmax(-1), torch.arange(scores.shape[1], device=scores.device)
    is_kept = probabilities.cumsum(-1) - probabilities <= state.top_ps[:, None]
    is_kept |= ranks < state.min_candidates[:, None]
    noisy_scores = (scores + compute_gumbel_noise(ids, state)).masked_fill(~is_kept, -torch.inf)
    winners = torch.where(state.temperatures > 0, noisy_scores.argmax(-1), 0)
    tokens = ids.gather(1, winners[:, None])[:, 0]

    slots = (state.token_counts.long() % HISTORY_LENGTH)[:, None]
    state.history.scatter_(1, slots, torch.where(is_finite, tokens, NON_FINITE).int()[:, None])
    state.token_ids.copy_(torch.where(is_finite, tokens, 0))
    state.grammar_states.copy_(transitions[state.grammar_states, state.token_ids].clamp(min=0))
    state.token_counts.add_(1)
    state.positions.add_(1)


def compute_scores(logits: Tensor, column_ids: Tensor, transitions: Tensor, state: SamplerState) -> Tensor:
    """Float32 (rows, columns) after guidance, the repetition penalty, the temperature and the masks."""
    positive, negative = logits[state.positive_rows].float(), logits[state.negative_rows].float()
    scores = negative + state.guidance_scales[:, None] * (positive - negative)

    token_counts = state.token_counts[:, None]
    ages = (token_counts - 1 - torch.arange(HISTORY_LENGTH, device=logits.device)) % HISTORY_LENGTH
    is_recent = ages < torch.minimum(token_counts, state.penalty_windows[:, None])
    repetitions = scores.new_zeros(len(scores), transitions.shape[1])
    repetitions.scatter_add_(1, state.history.long().clamp(min=0), is_recent.float())
    factors = state.repetition_penalties[:, None] ** repetitions[:, column_ids]
    scores = torch.where(scores < 0, scores * factors, scores / factors)
    scores /= torch.where(state.temperatures > 0, state.temperatures, 1)[:, None]

    is_early_end = (column_ids == state.end_ids[:, None]) & (token_counts < state.min_tokens[:, None])
    is_forbidden = (transitions[state.grammar_states][:, column_ids] < 0) | is_early_end
    return scores.masked_fill(scores.isnan(), torch.inf).masked_fill(is_forbidden, -torch.inf)


def compute_gumbel_noise(ids: Tensor, state: SamplerState) -> Tensor:
    """(rows, candidates) ids → their noise. Adding it to scores and taking the maximum samples their softmax."""
    seed_low, seed_high = (state.seeds.long() & 0xFFFFFFFF).T
    keys = _mix_bits(_mix_bits(_mix_bits(seed_low) ^ state.token_counts) ^ seed_high)[:, None]
    bits = _mix_bits(_mix_bits(ids ^ keys) ^ keys)
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def _mix_bits(x: Tensor) -> Tensor:
    """An invertible hash of unsigned 32-bit integers, which are held in int64."""
    x = (x ^ (x >> 16)) * 0x7FEB352D & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x5BD1E995 & 0xFFFFFFFF
    return x ^ (x >> 16)
