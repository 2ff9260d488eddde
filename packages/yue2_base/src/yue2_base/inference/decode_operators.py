"""The operations of a batched decode step on a paged KV cache, in plain torch with static shapes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from yue2_base.attention import without_cudnn_attention
from yue2_base.inference import batch_sampler
from yue2_base.inference.batch_sampler import SamplerState
from yue2_base.layers import concatenate
from yue2_base.operators import HeadLayout, Operators

GATHERED_ROWS = 2  # At a time. Each gets a copy of one layer's cache, padded to the longest sequence.


class PagedKeys(NamedTuple):
    """One layer's cached keys and values for each row of a batch."""

    pages: tuple[Tensor, Tensor]  # Keys and values: (pages, page size, kv_heads, dim).
    block_tables: Tensor  # (rows, pages of the longest sequence or more)
    lengths: Tensor  # (rows,)


class DecodeOperators(Operators):
    def append_and_attend(self, qkv: Tensor, layout: HeadLayout, cached: PagedKeys) -> Tensor:
        """Store each row's key and value at position `lengths`, and attend to all up to it: (rows, heads · dim)."""
        queries, keys, values = self.split_heads(qkv, layout)
        (key_pages, value_pages), block_tables, lengths = cached
        page_size = key_pages.shape[1]
        slots = block_tables.gather(1, lengths.long()[:, None] // page_size)[:, 0], lengths % page_size
        key_pages[slots], value_pages[slots] = keys, values
        return self.attend_to_pages(queries, cached._replace(lengths=lengths + 1))

    def attend_to_pages(self, queries: Tensor, cached: PagedKeys) -> Tensor:
        """(rows, heads, dim) queries attend to the first `lengths` positions. Returns (rows, heads · dim)."""
        chunks = (tensor.split(GATHERED_ROWS) for tensor in (queries, cached.block_tables, cached.lengths))
        with without_cudnn_attention():
            return concatenate([_gather_and_attend(cached.pages, *chunk) for chunk in zip(*chunks, strict=True)])

    def sample_tokens(
        self, logits: Tensor, column_ids: Tensor, transitions: Tensor, state: SamplerState, candidate_count: int
    ) -> None:
        batch_sampler.sample_tokens(logits, column_ids, transitions, state, candidate_count)


def _gather_and_attend(pages: tuple[Tensor, Tensor], queries: Tensor, block_tables: Tensor, lengths: Tensor) -> Tensor:
    keys, values = (pool[block_tables].flatten(1, 2).transpose(1, 2) for pool in pages)
    is_cached = (torch.arange(keys.shape[2], device=keys.device) < lengths[:, None])[:, None]
    for gathered in (keys, values):  # A mask alone would let the NaN of an unwritten slot through.
        gathered.masked_fill_(~is_cached[..., None], 0)
    queries = rearrange(queries, "rows (kv group) dim -> rows kv group dim", kv=keys.shape[1])
    return F.scaled_dot_product_attention(queries, keys, values, is_cached[:, None]).flatten(1)
