"""Attention on the fastest kernel of each device, and the contiguous KV cache of one layer."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import repeat

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from yue2_base.commands import describe
from yue2_base.kernels import cpu_attention
from yue2_base.kernels.onednn import supports_onednn_matmul
from yue2_base.layers import CHUNK_ROWS

CAPACITY_STEP = 256
MIN_CUDNN_QUERIES = 1500

logger = logging.getLogger(__name__)
_failed_backends: set[SDPBackend] = set()


def attention(queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Grouped-query attention of the last n positions of one sequence.

    queries: (n, heads, dim); keys, values: (kv_heads, length, dim); attention_mask: (n, length), true where a query
    attends to a key. Returns (n, heads * dim).
    """
    if (
        queries.is_cuda
        and attention_mask is None
        and (attended := _attend_with_grouped_kernel(queries, keys, values)) is not None
    ):
        return attended
    # The heads of a group become extra rows: each key is read once, and no device needs a grouped kernel.
    rows = rearrange(queries, "n (kv group) dim -> kv (n group) dim", kv=len(keys))
    if attention_mask is not None:
        attention_mask = attention_mask.repeat_interleave(queries.shape[1] // len(keys), dim=0)
    if cpu_attention.should_use_matmul_attention(rows):
        attended = cpu_attention.attend_with_matmul(rows, keys, values, attention_mask, len(queries))
    else:
        keys = keys if keys.stride(-1) == 1 else keys.contiguous()  # The fused kernels require it.
        chunk_rows = CHUNK_ROWS if rows.is_mps else rows.shape[1]  # MPS materializes all scores of a call.
        masks = repeat(None) if attention_mask is None else attention_mask.split(chunk_rows)
        chunks = zip(rows[None].split(chunk_rows, dim=2), masks, strict=False)
        with without_cudnn_attention():
            outputs = [F.scaled_dot_product_attention(x, keys[None], values[None], mask)[0] for x, mask in chunks]
        attended = torch.cat(outputs, 1)
    return rearrange(attended, "kv (n group) dim -> n (kv group dim)", n=len(queries))


def without_cudnn_attention() -> AbstractContextManager[None]:
    """cuDNN builds a plan for each new shape, which only many large calls of that shape repay."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _attend_with_grouped_kernel(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor | None:
    """Unmasked `attention` by cuDNN or flash attention, if either supports these CUDA tensors."""
    inputs = queries.transpose(0, 1)[None], keys[None], values[None]
    params = torch.backends.cuda.SDPAParams(*inputs, None, 0.0, False, True)
    support = {
        SDPBackend.CUDNN_ATTENTION: len(queries) >= MIN_CUDNN_QUERIES
        and torch.backends.cuda.can_use_cudnn_attention(params),
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.can_use_flash_attention(params),
    }
    for backend in [backend for backend in support if support[backend] and backend not in _failed_backends]:
        try:
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(*inputs, enable_gqa=True)[0].transpose(0, 1).flatten(1)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _failed_backends.add(backend)
            logger.warning(f"warning: {backend.name} failed ({describe(error):.200}); using the next attention kernel")
    return None


def batch_attention(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: Sequence[int] | None = None, causal: bool = False
) -> Tensor:
    """Attention within each row of (batch, n, heads, dim), over its first `lengths` keys. Returns (batch, n, width)."""
    if not causal and cpu_attention.should_use_matmul_attention(queries):
        rows = zip(queries, keys, values, lengths or repeat(None), strict=False)
        return torch.stack([attention(q, k[:end].transpose(0, 1), v[:end].transpose(0, 1)) for q, k, v, end in rows])
    attention_mask = None
    if lengths and min(lengths) < keys.shape[1] and not causal:  # Causal rows never attend to their padding.
        attention_mask = frame_mask(lengths, keys.device)[:, None, None]
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    if attention_mask is None and cpu_attention.should_use_unfused_attention(queries, keys):
        outputs = [cpu_attention.attend_unfused(queries, keys, values, causal)]
    else:
        chunks = queries.split(CHUNK_ROWS, dim=2) if queries.is_mps and not causal else [queries]
        outputs = [F.scaled_dot_product_attention(x, keys, values, attention_mask, is_causal=causal) for x in chunks]
    return rearrange(torch.cat(outputs, dim=2), "batch heads n dim -> batch n (heads dim)")


def frame_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """(batch, max(lengths)): true on frames, and false on padding."""
    return torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]


def causal_mask(query_count: int, length: int, device: torch.device) -> Tensor:
    """(query_count, length), for queries at the last positions. Torch's `is_causal` aligns them with the first."""
    return torch.ones(query_count, length, dtype=torch.bool, device=device).tril_(length - query_count)


class LayerKVCache:
    """One attention layer's keys and values for one sequence, in buffers that grow by multiples of CAPACITY_STEP.

    On an x86 CPU, `keys` is a view of the transposed layout that `cpu_attention.attend_single_query` reads.
    """

    def __init__(self, kv_head_count: int, dim: int, dtype: torch.dtype, device: torch.device) -> None:
        self.has_transposed_keys = device.type == "cpu" and supports_onednn_matmul(torch.float32)
        # (kv_heads, capacity, dim)
        self.keys = self.values = torch.empty(kv_head_count, 0, dim, dtype=dtype, device=device)
        self.length = 0

    def resize(self, start: int, row_count: int) -> None:
        """Keep the first `start` positions, and add `row_count` that the caller then writes."""
        self.length = start + row_count
        if self.length > self.values.shape[1]:
            padding = (0, 0, 0, self.length + -self.length % CAPACITY_STEP - start)
            self.keys, self.values = (F.pad(buffer[:, :start], padding) for buffer in (self.keys, self.values))
            if self.has_transposed_keys:
                self.transposed_keys = cpu_attention.transpose_keys(self.keys)
                self.keys = self.transposed_keys[:, :-1].mT

    def store(self, start: int, keys: Tensor, values: Tensor) -> None:
        """Write (n, kv_heads, dim) keys and values at position `start`, and discard all later positions."""
        self.resize(start, len(keys))
        self.keys[:, start : self.length] = keys.transpose(0, 1)
        self.values[:, start : self.length] = values.transpose(0, 1)

    def attend(self, queries: Tensor, causal: bool) -> Tensor:
        """As `attention`, for the queries of the positions stored last."""
        if len(queries) == 1 and self.has_transposed_keys:
            return cpu_attention.attend_single_query(queries[0], self.transposed_keys, self.values, self.length)
        length, attention_mask = self.length, None
        if causal:
            # Padding limits the number of shapes: on a GPU each costs a kernel plan, whose memory MPS never frees.
            padding = 0 if self.has_transposed_keys else -length % CAPACITY_STEP
            attention_mask = F.pad(causal_mask(len(queries), length, queries.device), (0, padding))
            length += padding
        return attention(queries, self.keys[:, :length], self.values[:, :length], attention_mask)
