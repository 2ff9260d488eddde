"""Attention of one query for each sequence over a paged KV cache, split over the keys (flash decoding)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yue2_base.kernels.triton_elementwise import load_encoded_heads
from yue2_base.kernels.triton_launch import get_launch_options, launch_next_kernel, prefetch_to_l2, wait_for_inputs
from yue2_base.operators import HeadLayout

MAX_SPLITS = 32
PREFETCH_KEYS = 256  # Of each split.
MASKED = tl.constexpr(-1e30)  # Finite, so that an empty split gives no NaN.


@triton.jit
def paged_attention_kernel(
    input_ptr, query_norm_ptr, key_norm_ptr, rotary_ptr, key_ptr, value_ptr, block_table_ptr, length_ptr,
    partial_ptr, log_sum_ptr, eps,
    TABLE_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr, APPEND: tl.constexpr, BLOCK: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One split of the cached keys of one KV head of one sequence.

    With APPEND, the input row also holds a new key and value: split 0 attends to them and writes them to the cache.
    """
    launch_next_kernel(PDL)
    kv_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lanes, channels = tl.arange(0, 16), tl.arange(0, DIM)[None, :]  # tl.dot needs 16 rows.
    length = tl.load(length_ptr + row)
    span = tl.cdiv(tl.cdiv(length, 16), tl.num_programs(1)) * 16
    first, stop = split * span, tl.minimum((split + 1) * span, length)
    block_table_ptr += row * TABLE_STRIDE
    input_ptr += row * KV_HEADS * (GROUP + 2 * APPEND) * DIM
    if PREFETCH:
        early = tl.maximum(tl.minimum(first + tl.arange(0, PREFETCH), stop - 1), 0)
        lines = locate_heads(block_table_ptr, early, kv_head, KV_HEADS, DIM, PAGE)[:, None]
        lines += tl.arange(0, 2)[None, :] * (DIM // 2)
        prefetch_to_l2(key_ptr + lines)
        prefetch_to_l2(value_ptr + lines)
    wait_for_inputs(PDL)

    heads = kv_head * GROUP + lanes % GROUP
    if rotary_ptr is not None:
        query = load_encoded_heads(
            input_ptr + heads[:, None] * DIM, query_norm_ptr, rotary_ptr + length * 2 * DIM, eps, DIM
        )
    else:
        query = tl.load(input_ptr + heads[:, None] * DIM + channels).to(tl.float32)
    query = query.to(key_ptr.dtype.element_ty)
    maximum, total = tl.full((16,), MASKED, tl.float32), tl.zeros((16,), tl.float32)
    output = tl.zeros((16, DIM), tl.float32)
    if APPEND:  # noqa: SIM102  Decided at compile time, unlike the next condition.
        if split == 0:
            new_key_ptr = input_ptr + (KV_HEADS * GROUP + kv_head) * DIM
            if rotary_ptr is not None:
                new_key = load_encoded_heads(new_key_ptr, key_norm_ptr, rotary_ptr + length * 2 * DIM, eps, DIM)
            else:
                new_key = tl.load(new_key_ptr + channels)
            new_key = new_key.to(query.dtype)
            new_value = tl.load(new_key_ptr + KV_HEADS * DIM + channels)
            slot = locate_heads(block_table_ptr, length, kv_head, KV_HEADS, DIM, PAGE) + channels
            tl.store(key_ptr + slot, new_key)
            tl.store(value_ptr + slot, new_value)
            maximum = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1) * DIM**-0.5
            total += 1
            output += new_value.to(tl.float32)

    for start in range(first, stop, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        is_cached = positions < stop
        slots = locate_heads(block_table_ptr, tl.minimum(positions, stop - 1), kv_head, KV_HEADS, DIM, PAGE)
        offsets = tl.multiple_of(slots, DIM)[:, None] + channels
        keys = tl.load(key_ptr + offsets, is_cached[:, None], 0.0)
        values = tl.load(value_ptr + offsets, is_cached[:, None], 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * DIM**-0.5
        scores = tl.where(is_cached[None, :], scores, MASKED)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total, maximum = total * decay + tl.sum(weights, 1), new_maximum
        output = tl.dot(weights.to(values.dtype), values, output * decay[:, None], input_precision="ieee")

    index = (row * KV_HEADS * GROUP + heads) * tl.num_programs(1) + split
    total = tl.maximum(total, 1e-30)
    tl.store(partial_ptr + index[:, None] * DIM + channels, output / total[:, None], (lanes < GROUP)[:, None])
    tl.store(log_sum_ptr + index, maximum + tl.log(total), lanes < GROUP)


@triton.jit
def locate_heads(block_table_ptr, positions, kv_head, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr):
    """Offsets into a (pages, PAGE, KV_HEADS, DIM) cache."""
    pages = tl.load(block_table_ptr + positions // PAGE).to(tl.int64)
    return ((pages * PAGE + positions % PAGE) * KV_HEADS + kv_head) * DIM


@triton.jit(do_not_specialize=["split_count"])
def merge_splits_kernel(
    partial_ptr, log_sum_ptr, output_ptr, split_count, DIM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    launch_next_kernel(PDL)
    splits, channels = tl.arange(0, BLOCK), tl.arange(0, DIM)
    index = tl.program_id(0) * split_count + splits
    wait_for_inputs(PDL)
    log_sums = tl.load(log_sum_ptr + index, splits < split_count, MASKED)
    partials = tl.load(partial_ptr + index[:, None] * DIM + channels[None, :], (splits < split_count)[:, None], 0.0)
    weights = tl.exp(log_sums - tl.max(log_sums))
    tl.store(output_ptr + tl.program_id(0) * DIM + channels, tl.sum(partials * weights[:, None], 0) / tl.sum(weights))


def select_attention_tile(row_count: int, dtype: torch.dtype) -> tuple[int, int, int, int, int]:
    """Splits, keys for each iteration, prefetched keys, warps and pipeline stages."""
    split_count = max(4, MAX_SPLITS // row_count)
    prefetch_count = PREFETCH_KEYS if row_count <= 2 else 0
    return (split_count, 16, 0, 8, 1) if dtype == torch.float32 else (split_count, 64, prefetch_count, 4, 3)


def apply_paged_attention(
    inputs: Tensor,
    layout: HeadLayout,
    rotary_table: Tensor | None,
    pages: tuple[Tensor, Tensor],
    block_tables: Tensor,
    lengths: Tensor,
    use_pdl: bool,
) -> Tensor:
    """Attend to the first `lengths` positions of the (pages, page size, kv_heads, dim) keys and values.

    `inputs` is contiguous (rows, width). If it holds keys and values after the queries, they are appended to the
    cache at position `lengths`, and attended to. Returns (rows, heads · dim).
    """
    row_count, (head_count, kv_head_count, head_dim, encoding) = len(inputs), layout
    split_count, block, prefetch_count, warp_count, stage_count = select_attention_tile(row_count, inputs.dtype)
    partials = inputs.new_empty(row_count, head_count, split_count, head_dim, dtype=torch.float32)
    log_sums = partials.new_empty(partials.shape[:3])
    norms = (encoding.query_norm.weight, encoding.key_norm.weight) if encoding else (None, None)
    paged_attention_kernel[(kv_head_count, split_count, row_count)](
        inputs, *norms, rotary_table, *pages, block_tables, lengths, partials, log_sums,
        encoding.query_norm.eps if encoding else 0.0,
        block_tables.stride(0), kv_head_count, head_count // kv_head_count, head_dim, pages[0].shape[1],
        int(inputs.shape[1] > head_count * head_dim), block, prefetch_count if use_pdl else 0, use_pdl,
        **get_launch_options(use_pdl, warp_count, stage_count),
    )  # fmt: skip
    output = inputs.new_empty(row_count, head_count * head_dim)
    merge_splits_kernel[(row_count * head_count,)](
        partials, log_sums, output, split_count, head_dim, MAX_SPLITS, use_pdl, **get_launch_options(use_pdl)
    )
    return output
