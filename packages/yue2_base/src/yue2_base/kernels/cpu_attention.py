"""Attention on x86 CPUs, built from operators that are faster there than `scaled_dot_product_attention`."""

from functools import lru_cache
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from yue2_base.kernels import onednn
from yue2_base.kernels.onednn import supports_onednn_matmul
from yue2_base.kernels.row_bags import RowBags
from yue2_base.layers import CHUNK_ROWS, MEMORY_BOUND_ROWS, cpu_linear

CHUNK_SCORES = 2**22  # The attention scores of one chunk of queries, which then fit in the CPU cache.
CAUSAL_CHUNK_ROWS = 256
SIGMOID_OFFSET = 56  # Avoids underflow in bfloat16, and lets the maximum score exceed its estimate by 49.


def should_use_matmul_attention(queries: Tensor) -> bool:
    """Torch's fused CPU attention multiplies through MKL, at a third of oneDNN's speed, except with AMX."""
    return (
        queries.is_cpu
        and queries.shape[1] > MEMORY_BOUND_ROWS
        and not torch.is_grad_enabled()
        and supports_onednn_matmul(torch.float32)
        and not (queries.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"))
    )


def attend_with_matmul(
    queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, position_count: int
) -> Tensor:
    """Attention of the last `position_count` positions, whose grouped heads are consecutive rows of `queries`.

    queries and result: (kv_heads, rows, dim); keys, values: (kv_heads, length, dim); attention_mask: (rows, length).
    """
    dtype = queries.dtype if supports_onednn_matmul(queries.dtype) else torch.float32
    attended = torch.empty_like(queries)
    queries = _append_logit_offset(queries.to(dtype), keys.to(dtype), position_count)
    chunk_rows = max(CHUNK_ROWS, CHUNK_SCORES // keys.shape[1] // 64 * 64)
    biases = (
        repeat(None)
        if attention_mask is None
        else torch.where(attention_mask, 0, -torch.inf).to(dtype).split(chunk_rows)
    )
    for head in range(len(queries)):
        # As weights, both are read fastest with their output axis innermost.
        head_keys, head_values = transpose_keys(keys[head].to(dtype)).T, values[head].to(dtype).contiguous().T
        chunks = zip(queries[head].split(chunk_rows), biases, attended[head].split(chunk_rows), strict=False)
        for chunk, bias, output in chunks:
            output.copy_(_attend_chunk(chunk, head_keys, head_values, bias))
    return attended


def _attend_chunk(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Far below zero the sigmoid equals the exponential, and oneDNN can apply it to a product before rounding.

    That is faster and more accurate than a softmax. A row sum out of range shows that the approximation failed.
    """
    if queries.dtype == torch.bfloat16 and bias is None:
        offset_queries = queries.clone()
        offset_queries[:, -1] -= SIGMOID_OFFSET
        weights = onednn.apply_linear(offset_queries, keys, activation="sigmoid")
        row_sums = weights.sum(-1, keepdim=True)
        if ((row_sums > 2**-110) & (row_sums < 2**-10)).all():
            return cpu_linear(weights, values) / row_sums
    scores = cpu_linear(queries, keys) if bias is None else cpu_linear(queries, keys).add_(bias)
    return cpu_linear(torch.softmax(scores, -1, out=scores), values)


def attend_single_query(query: Tensor, transposed_keys: Tensor, values: Tensor, length: int) -> Tensor:
    """A (heads, dim) query attends to the first `length` positions of a cache. Returns (1, heads · dim).

    With keys from `transpose_keys`, both products are weighted sums of rows. That is `embedding_bag`, which reads
    half precision three times as fast as the matrix kernels do with so few queries.
    """
    (kv_head_count, capacity, dim), head_count = values.shape, len(query)
    queries = query.view(kv_head_count, -1, dim) * dim**-0.5
    if query.dtype == torch.float32:
        scores = torch.bmm(queries, transposed_keys[:, :-1, :length])
    else:
        first_and_own_keys = transposed_keys[:, :-1, : length : max(1, length - 1)]
        offsets = torch.bmm(queries, first_and_own_keys).amax(-1, keepdim=True).neg_()  # See `_append_logit_offset`.
        channels = _get_head_bags(head_count, kv_head_count, dim + 1, dim + 1)
        scores = channels.sum_rows(transposed_keys.flatten(0, 1), torch.cat([queries, offsets], -1))[:, :length]
    positions = _get_head_bags(head_count, kv_head_count, capacity, length)
    return positions.sum_rows(values.flatten(0, 1), scores.softmax(-1)).view(1, -1)


def transpose_keys(keys: Tensor) -> Tensor:
    """(…, length, dim) → contiguous (…, dim + 1, length), whose last channel is all ones."""
    return F.pad(keys.mT, (0, 0, 0, 1), value=1).contiguous()


def _append_logit_offset(queries: Tensor, keys: Tensor, position_count: int) -> Tensor:
    """Scaled queries for `transpose_keys`, with a last channel that subtracts an estimate of each row's maximum score.

    Softmax is invariant to that. But these kernels round the scores to the model's dtype, and the large offset that
    trained heads add to all scores would consume its mantissa. The estimate uses the first key and the row's own key.
    """
    queries = queries * queries.shape[-1] ** -0.5
    if queries.dtype == torch.float32:
        return F.pad(queries, (0, 1))
    own_keys = keys[:, -position_count if position_count <= keys.shape[1] else -1 :, None].contiguous()
    own_scores = torch.linalg.vecdot(queries.unflatten(1, (position_count, -1)), own_keys).flatten(1)
    max_scores = torch.maximum(own_scores, torch.linalg.vecdot(queries, keys[:, :1].contiguous()))
    return torch.cat([queries, max_scores.neg_()[..., None]], dim=-1)


@lru_cache(maxsize=64)
def _get_head_bags(head_count: int, kv_head_count: int, stride: int, row_count: int) -> RowBags:
    """For each head, the first `row_count` rows of its part of a table that has `stride` rows for each kv head."""
    first_rows = torch.arange(head_count)[:, None] // (head_count // kv_head_count) * stride
    return RowBags(first_rows + torch.arange(row_count))


def should_use_unfused_attention(queries: Tensor, keys: Tensor) -> bool:
    """The fused kernel's backward pass is slow on a CPU. The unfused form stores all scores, so they must be few."""
    is_small = queries[..., 0].numel() * keys.shape[2] <= 2 * CHUNK_SCORES
    is_native = queries.is_cpu and queries.dtype == torch.bfloat16 and supports_onednn_matmul(torch.bfloat16)
    return is_native and is_small and queries.requires_grad


def attend_unfused(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
    """Differentiable attention of (batch, heads, n, dim) inputs. Each chunk of causal rows skips the keys after it."""
    keys = (keys - keys.detach().mean(2, keepdim=True)).contiguous()  # Reduces rounding; softmax is invariant to it.
    queries, values = (queries * queries.shape[-1] ** -0.5).contiguous(), values.contiguous()
    if not causal:
        return (queries @ keys.mT).softmax(-1) @ values
    attended, end = [], 0
    for chunk in queries.split(CAUSAL_CHUNK_ROWS, dim=2):
        end += chunk.shape[2]
        bias = chunk.new_full((chunk.shape[2], end), -torch.inf).triu_(end - chunk.shape[2] + 1)
        attended.append((chunk @ keys[:, :, :end].mT).add_(bias).softmax(-1) @ values[:, :, :end])
    return torch.cat(attended, dim=2)
