"""A KV cache in one pool of fixed-size pages, so that a captured graph can decode any sequences."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from yue2_base.attention import attention, causal_mask
from yue2_base.devices import release_memory
from yue2_base.inference.block_allocator import BlockAllocator
from yue2_base.inference.decoder import CacheLayout
from yue2_base.inference.kv_cache import KVCache, RequestMemory, grant_preferred_bytes
from yue2_base.inference.sequence import Sequence

PAGE_SIZE = 256  # Tokens.
MIN_GROWTH_PAGES = 16  # Each resize invalidates the captured graphs, so the pool grows by at least this, or by half.


def count_pages(token_count: int) -> int:
    return math.ceil(token_count / PAGE_SIZE)


class PagedKVCache(KVCache):
    """Sequences share the pages of a common prefix, and copy one before they write to it.

    `layers` holds each layer's (pages, PAGE_SIZE, kv_heads, dim) keys and values. Unwritten slots may hold NaN.
    `version` changes whenever their addresses do.
    """

    def __init__(self, layout: CacheLayout, request_memory: RequestMemory = grant_preferred_bytes) -> None:
        super().__init__(layout, request_memory)
        self.allocator, self.version = BlockAllocator(), 0
        self.page_bytes = PAGE_SIZE * layout.bytes_per_token
        self._pools = [self._allocate_pages(1) for _ in range(2 * layout.layer_count)]
        self._device_table: tuple[list[int], Tensor] | None = None

    @property
    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._pools[::2], self._pools[1::2], strict=True))

    @property
    def allocated_bytes(self) -> int:
        return self.allocator.page_count * self.page_bytes

    def release_unused_memory(self) -> None:
        """Move the pages in use to the start of the pool, and free the rest."""
        allocator = self.allocator
        used_count = allocator.page_count - allocator.free_page_count
        moved_pages: dict[int, int] = {}
        for sequence in self.sequences:
            for index, page in enumerate(sequence.block_table):
                if page >= used_count:
                    if page in moved_pages:
                        sequence.block_table[index] = allocator.share_page(moved_pages[page])
                    else:
                        sequence.block_table[index] = moved_pages[page] = self._copy_page(page)
                    allocator.release_page(page)
        self._resize(used_count)

    def truncate(self, sequence: Sequence, length: int) -> None:
        super().truncate(sequence, length)
        while len(sequence.block_table) > count_pages(length):
            self.allocator.release_page(sequence.block_table.pop())

    def share_prefix(self, source: Sequence, target: Sequence, length: int) -> None:
        target.block_table = [self.allocator.share_page(page) for page in source.block_table[: count_pages(length)]]
        target.token_ids = source.token_ids[:length]

    def reserve(self, sequence: Sequence, row_count: int, is_temporary: bool = False) -> None:
        if is_temporary:
            return
        table, allocator = sequence.block_table, self.allocator
        page_count = count_pages(len(sequence) + row_count)
        written_indices = range(len(sequence) // PAGE_SIZE, min(page_count, len(table)))
        shared_indices = [index for index in written_indices if allocator.is_shared(table[index])]
        missing_count = len(shared_indices) + max(0, page_count - len(table)) - allocator.free_page_count
        if missing_count > 0:
            required_count = allocator.page_count + missing_count
            preferred_count = required_count + max(MIN_GROWTH_PAGES, allocator.page_count // 2)
            granted_bytes = self.request_memory(required_count * self.page_bytes, preferred_count * self.page_bytes)
            with suppress(torch.OutOfMemoryError):  # The device may have less free memory than the budget.
                self._resize(granted_bytes // self.page_bytes)
            self._resize(max(required_count, allocator.page_count))
        for index in shared_indices:
            shared_page = table[index]
            table[index] = self._copy_page(shared_page)
            allocator.release_page(shared_page)
        table += [allocator.allocate_page() for _ in range(page_count - len(table))]

    def write(self, sequence: Sequence, layer_index: int, keys: Tensor, values: Tensor) -> None:
        positions = torch.arange(len(sequence), len(sequence) + len(keys), device=keys.device)
        slots = self._get_device_table(sequence)[positions // PAGE_SIZE], positions % PAGE_SIZE
        self._pools[2 * layer_index][slots] = keys
        self._pools[2 * layer_index + 1][slots] = values

    def attend(
        self, sequence: Sequence, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool
    ) -> Tensor:
        if causal:
            self.write(sequence, layer_index, keys, values)
        all_keys = self._gather(sequence, self._pools[2 * layer_index], keys)
        all_values = self._gather(sequence, self._pools[2 * layer_index + 1], values)
        mask = causal_mask(len(queries), all_keys.shape[1], keys.device) if causal else None
        return attention(queries, all_keys, all_values, mask)

    def attend_to_cached(self, sequence: Sequence, layer_index: int, queries: Tensor) -> Tensor:
        keys, values = (self._gather(sequence, pool, pool[0, :0]) for pool in self.layers[layer_index])
        return attention(queries, keys, values)

    def _gather(self, sequence: Sequence, pool: Tensor, new_rows: Tensor) -> Tensor:
        """(kv_heads, length + rows, dim): the cached rows of one pool and then `new_rows`, in a scratch buffer."""
        length, page_count = len(sequence) + len(new_rows), count_pages(len(sequence))
        scratch = self._allocate_pages(count_pages(length))
        torch.index_select(pool, 0, self._get_device_table(sequence)[:page_count], out=scratch[:page_count])
        rows = scratch.flatten(0, 1)[:length]
        rows[len(sequence) :] = new_rows
        return rows.transpose(0, 1)

    def _get_device_table(self, sequence: Sequence) -> Tensor:
        """Uploading synchronizes with the device, so the last block table is kept for the other layers."""
        if self._device_table is None or self._device_table[0] != sequence.block_table:
            table = torch.tensor(sequence.block_table, dtype=torch.int64, device=self.layout.device)
            self._device_table = list(sequence.block_table), table
        return self._device_table[1]

    def _copy_page(self, page: int) -> int:
        copy = self.allocator.allocate_page()
        with torch.inference_mode():
            for pool in self._pools:
                pool[copy] = pool[page]
        return copy

    def _resize(self, page_count: int) -> None:
        """Even if an allocation fails, every pool has at least the allocator's pages."""
        self.allocator.resize(min(page_count, self.allocator.page_count))
        try:
            self._resize_pools(page_count)
        except torch.OutOfMemoryError:
            with suppress(torch.OutOfMemoryError):
                self._resize_pools(self.allocator.page_count)
            raise
        self.allocator.resize(page_count)

    @torch.inference_mode()
    def _resize_pools(self, page_count: int) -> None:
        """One pool at a time, so that the old and the new cache are never both in memory."""
        kept_count = self.allocator.min_page_count
        for index in range(len(self._pools)):
            if len(self._pools[index]) == page_count:
                continue
            self.version += 1
            resized = self._allocate_pages(page_count)
            resized[:kept_count] = self._pools[index][:kept_count]
            self._pools[index] = resized
            if (len(self._pools) - 1 - index) % 4 == 0:
                release_memory(self.layout.device)

    def _allocate_pages(self, page_count: int) -> Tensor:
        shape = page_count, PAGE_SIZE, self.layout.kv_head_count, self.layout.head_dim
        return torch.empty(shape, dtype=self.layout.dtype, device=self.layout.device)
