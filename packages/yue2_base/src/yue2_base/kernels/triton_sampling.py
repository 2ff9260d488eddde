"""The batched sampler in two kernels, with no sort. `inference.batch_sampler.sample_tokens` is its reference.

The k best scores lie in the k chunks with the best maxima. So the first kernel computes all scores and each chunk's
maximum in parallel, and the second reads only those chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yue2_base.inference.batch_sampler import HISTORY_LENGTH, MAX_CANDIDATES, SamplerState
from yue2_base.kernels.triton_launch import get_launch_options, launch_next_kernel, wait_for_inputs

MIN_CHUNK = 16
MAX_CHUNK_COUNT = 8192  # The maxima of more chunks would spill from the registers.
SAMPLER_WARPS = 16
SCORE_BLOCK = 1024
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def score_kernel(
    logit_ptr, column_id_ptr, transition_ptr, state, score_ptr, maximum_ptr,
    COLUMNS: tl.constexpr, VOCABULARY: tl.constexpr, HISTORY: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Guidance, the repetition penalty, the temperature and the grammar's mask."""
    launch_next_kernel(PDL)
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(column_id_ptr + columns, columns < COLUMNS, 0).to(tl.int32)
    token_count = tl.load(state.token_counts + row)
    next_states = tl.load(transition_ptr + tl.load(state.grammar_states + row) * VOCABULARY + ids)
    masked_end_id = tl.where(token_count < tl.load(state.min_tokens + row), tl.load(state.end_ids + row), -1)
    is_allowed = (columns < COLUMNS) & (next_states >= 0) & (ids != masked_end_id)
    repetitions = tl.zeros((BLOCK,), tl.float32)
    first_recent = tl.maximum(token_count - tl.load(state.penalty_windows + row), 0)
    for index in tl.range(first_recent, token_count, loop_unroll_factor=4):
        repetitions += (ids == tl.load(state.history + row * HISTORY + index % HISTORY)).to(tl.float32)
    factors = tl.exp(tl.log(tl.load(state.repetition_penalties + row)) * repetitions)
    temperature = tl.load(state.temperatures + row)
    positive_ptr = logit_ptr + tl.load(state.positive_rows + row) * COLUMNS
    negative_ptr = logit_ptr + tl.load(state.negative_rows + row) * COLUMNS
    guidance_scale = tl.load(state.guidance_scales + row)
    wait_for_inputs(PDL)

    positive = tl.load(positive_ptr + columns, is_allowed, 0).to(tl.float32)
    negative = tl.load(negative_ptr + columns, is_allowed, 0).to(tl.float32)
    scores = negative + guidance_scale * (positive - negative)
    scores = tl.where(scores < 0, scores * factors, scores / factors) / tl.where(temperature > 0, temperature, 1)
    scores = tl.where(is_allowed, tl.where(scores == scores, scores, INFINITY), -INFINITY)
    block_index = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(score_ptr + block_index * BLOCK + tl.arange(0, BLOCK), scores)
    maxima = tl.max(tl.reshape(scores, (BLOCK // CHUNK, CHUNK)), 1)
    tl.store(maximum_ptr + block_index * (BLOCK // CHUNK) + tl.arange(0, BLOCK // CHUNK), maxima)


@triton.jit
def convert_key_to_float(key):
    """The float32 at this index in the ascending order of all float32 values, counted from +0."""
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def select_top_k(values, indices, k, scratch_ptr, CAPACITY: tl.constexpr):
    """The (CAPACITY,) indices of the k largest finite values and of ties with the last of them, padded with -1."""
    if k == 1:
        threshold = tl.maximum(tl.max(values), -3.4e38)
    else:  # Bisection over the bits of the k-th largest value.
        key = tl.where(tl.sum((values >= 0).to(tl.int32)) >= k, 0, -(2**31)).to(tl.int32)
        for bit in range(31):
            trial = key + (0x40000000 >> bit)
            key = tl.where(tl.sum((values >= convert_key_to_float(trial)).to(tl.int32)) >= k, trial, key)
        threshold = convert_key_to_float(tl.maximum(key, -0x7F800000))
    # Ties go last, so that only they can exceed the capacity. Both counts share one prefix sum.
    is_above, is_tie = values > threshold, values == threshold
    flags = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)
    ranks, totals = tl.cumsum(flags, 0), tl.sum(flags)
    slots = tl.where(is_above, ranks & 0xFFFF, (totals & 0xFFFF) + (ranks >> 16)) - 1
    tl.store(scratch_ptr + slots, indices, (is_above | is_tie) & (slots < CAPACITY))
    tl.debug_barrier()
    lanes = tl.arange(0, CAPACITY)
    return tl.load(scratch_ptr + lanes, lanes < (totals & 0xFFFF) + (totals >> 16), -1)


@triton.jit
def mix_bits(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x5BD1E995
    return x ^ (x >> 16)


@triton.jit
def sample_kernel(
    score_ptr, maximum_ptr, column_id_ptr, transition_ptr, state, scratch_ptr,
    CHUNKS: tl.constexpr, VOCABULARY: tl.constexpr, HISTORY: tl.constexpr, CAPACITY: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Top-k, top-p and the Gumbel-max draw of one row. It then advances that row's state."""
    row = tl.program_id(0)
    score_ptr += row * CHUNKS * CHUNK
    scratch_ptr += row * 2 * CAPACITY
    top_k, token_count = tl.load(state.top_ks + row), tl.load(state.token_counts + row)
    wait_for_inputs(PDL)

    all_chunks = tl.arange(0, BLOCK_CHUNKS)
    maxima = tl.load(maximum_ptr + row * CHUNKS + all_chunks, all_chunks < CHUNKS, -INFINITY)
    chunks = select_top_k(maxima, all_chunks, top_k, scratch_ptr, CAPACITY)
    chunk_columns = tl.reshape(chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], (CAPACITY * CHUNK,))
    chunk_scores = tl.load(score_ptr + chunk_columns, chunk_columns >= 0, -INFINITY)
    columns = select_top_k(chunk_scores, chunk_columns, top_k, scratch_ptr + CAPACITY, CAPACITY)
    scores = tl.load(score_ptr + columns, columns >= 0, -INFINITY)
    ids = tl.load(column_id_ptr + columns, columns >= 0, 0).to(tl.int32)
    best_score = tl.max(scores)

    if tl.load(state.temperatures + row) > 0:
        weights = tl.exp(scores - best_score)
        candidate_count = tl.sum((columns >= 0).to(tl.int32))
        weight_before, rank = tl.zeros((CAPACITY,), tl.float32), tl.zeros((CAPACITY,), tl.int32)
        for start in range(0, candidate_count, 16):
            lanes = start + tl.arange(0, 16)[None, :]
            other_columns = tl.load(scratch_ptr + CAPACITY + lanes, lanes < candidate_count, 0)
            other_scores = tl.load(score_ptr + other_columns, lanes < candidate_count, -INFINITY)
            is_tie_before = (other_scores == scores[:, None]) & (other_columns < columns[:, None])
            is_before = (other_scores > scores[:, None]) | is_tie_before
            weight_before += tl.sum(tl.where(is_before, tl.exp(other_scores - best_score), 0), 1)
            rank += tl.sum(is_before.to(tl.int32), 1)
        is_kept = weight_before <= tl.load(state.top_ps + row) * tl.sum(weights)
        is_kept |= rank < tl.load(state.min_candidates + row)
        seed_low, seed_high = tl.load(state.seeds + 2 * row), tl.load(state.seeds + 2 * row + 1)
        key = mix_bits(mix_bits(mix_bits(seed_low.to(tl.uint32)) ^ token_count.to(tl.uint32)) ^ seed_high.to(tl.uint32))
        bits = mix_bits(mix_bits(ids.to(tl.uint32) ^ key) ^ key)
        uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
        scores = tl.where(is_kept, scores - tl.log(-tl.log(uniform)), -INFINITY)

    is_finite = tl.abs(best_score) < INFINITY
    token = tl.where(is_finite, tl.min(tl.where((scores == tl.max(scores)) & (columns >= 0), ids, VOCABULARY)), 0)
    next_state = tl.load(transition_ptr + tl.load(state.grammar_states + row) * VOCABULARY + token)
    next_position = tl.load(state.positions + row) + 1
    tl.debug_barrier()
    tl.store(state.history + row * HISTORY + token_count % HISTORY, tl.where(is_finite, token, -1))
    tl.store(state.grammar_states + row, tl.maximum(next_state.to(tl.int32), 0))
    tl.store(state.token_counts + row, token_count + 1)
    tl.store(state.token_ids + row, token)
    tl.store(state.positions + row, next_position)


def sample_tokens(logits: Tensor, column_ids: Tensor, transitions: Tensor, state: SamplerState, use_pdl: bool) -> None:
    """Contiguous (rows, columns) logits, for `top_k` up to `batch_sampler.MAX_FAST_TOP_K`."""
    (row_count, column_count), vocabulary_size = logits.shape, transitions.shape[1]
    block_count = triton.cdiv(column_count, SCORE_BLOCK)
    chunk = max(MIN_CHUNK, triton.next_power_of_2(column_count) // MAX_CHUNK_COUNT)
    scores = logits.new_empty(row_count, block_count * SCORE_BLOCK, dtype=torch.float32)
    maxima = scores.new_empty(row_count, scores.shape[1] // chunk)
    scratch = scores.new_empty(row_count, 2, MAX_CANDIDATES, dtype=torch.int32)
    score_kernel[(block_count, row_count)](
        logits, column_ids, transitions, state, scores, maxima,
        column_count, vocabulary_size, HISTORY_LENGTH, SCORE_BLOCK, chunk, use_pdl,
        **get_launch_options(use_pdl, warp_count=8),
    )  # fmt: skip
    sample_kernel[(row_count,)](
        scores, maxima, column_ids, transitions, state, scratch,
        maxima.shape[1], vocabulary_size, HISTORY_LENGTH, MAX_CANDIDATES,
        chunk, triton.next_power_of_2(maxima.shape[1]), use_pdl,
        **get_launch_options(use_pdl, SAMPLER_WARPS),
    )  # fmt: skip
