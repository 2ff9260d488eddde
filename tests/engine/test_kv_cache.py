"""After any order of operations, no page is lost or held twice, and each sequence reads its own values."""

from contextlib import ExitStack, suppress
from itertools import count
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.engine.support import assert_pages_are_consistent
from yue2_base.inference import paged_kv_cache
from yue2_base.inference.decoder import CacheLayout
from yue2_base.inference.kv_cache import ContiguousKVCache
from yue2_base.inference.paged_kv_cache import PagedKVCache

LAYOUT = CacheLayout(2, 1, 2, 1000, torch.float32, torch.device("cpu"))
SETTINGS = settings(max_examples=40, stateful_step_count=30)


@pytest.fixture(autouse=True)
def use_small_pages(monkeypatch):
    monkeypatch.setattr(paged_kv_cache, "PAGE_SIZE", 4)
    monkeypatch.setattr(paged_kv_cache, "MIN_GROWTH_PAGES", 1)
    monkeypatch.setattr(paged_kv_cache, "release_memory", lambda _: None)


def create_rows(token_ids, layer_index):
    """(rows, 1, 2) keys and values that identify their token and their layer."""
    values = torch.tensor(token_ids, dtype=torch.float32).view(-1, 1, 1) + torch.tensor([0, 0.5]) + 1000 * layer_index
    return values / 1000, values


class CacheMachine(RuleBasedStateMachine):
    """Every written token has a new id, from which its keys and values follow."""

    cache_class = ContiguousKVCache

    def __init__(self):
        super().__init__()
        self.cache, self.new_ids = self.cache_class(LAYOUT), count(1)
        self.exit_stacks, self.expected_ids = {}, {}

    def get_sequence(self, index):
        return self.cache.sequences[index % len(self.cache.sequences)]

    def open_sequence(self):
        stack = ExitStack()
        sequence = stack.enter_context(self.cache.open_sequence())
        self.exit_stacks[sequence], self.expected_ids[sequence] = stack, []
        return sequence

    @torch.inference_mode()
    def append_tokens(self, sequence, row_count, unused_count=0):
        self.cache.reserve(sequence, row_count + unused_count)
        token_ids = [next(self.new_ids) for _ in range(row_count)]
        for layer_index in range(LAYOUT.layer_count):
            self.cache.write(sequence, layer_index, *create_rows(token_ids, layer_index))
        sequence.token_ids += token_ids
        self.expected_ids[sequence] += token_ids

    @rule(row_count=st.integers(1, 9))
    def admit(self, row_count):
        self.append_tokens(self.open_sequence(), row_count)

    @precondition(lambda self: self.cache.sequences)
    @rule(index=st.integers(0, 9), row_count=st.integers(1, 9), unused_count=st.integers(0, 5))
    def write(self, index, row_count, unused_count):
        self.append_tokens(self.get_sequence(index), row_count, unused_count)

    @precondition(lambda self: self.cache.sequences)
    @rule(index=st.integers(0, 9), length=st.integers(1, 20))
    def share(self, index, length):
        if length := min(length, len(source := self.get_sequence(index))):
            self.cache.share_prefix(source, target := self.open_sequence(), length)
            self.expected_ids[target] = self.expected_ids[source][:length]

    @precondition(lambda self: self.cache.sequences)
    @rule(index=st.integers(0, 9), length=st.integers(0, 20))
    def truncate(self, index, length):
        sequence = self.get_sequence(index)
        self.cache.truncate(sequence, min(length, len(sequence)))
        del self.expected_ids[sequence][length:]

    @precondition(lambda self: self.cache.sequences)
    @rule(index=st.integers(0, 9), is_cancelled=st.booleans())
    def finish_or_cancel(self, index, is_cancelled):
        with suppress(InterruptedError), self.exit_stacks.pop(self.get_sequence(index)):
            if is_cancelled:
                raise InterruptedError

    @rule()
    def compact(self):
        self.cache.release_unused_memory()

    def read_layer(self, sequence, layer_index):
        layer = self.cache._layers[sequence][layer_index]
        return [buffer[:, : len(sequence)].transpose(0, 1) for buffer in (layer.keys, layer.values)]

    @invariant()
    def check_values(self):
        for sequence in self.cache.sequences:
            assert sequence.token_ids == self.expected_ids[sequence]
            for layer_index in range(LAYOUT.layer_count * bool(sequence.token_ids)):
                expected = create_rows(sequence.token_ids, layer_index)
                assert all(map(torch.equal, self.read_layer(sequence, layer_index), expected))

    def teardown(self):
        for stack in self.exit_stacks.values():
            stack.close()
        self.cache.release_unused_memory()
        assert self.cache.allocated_bytes == self.cache_class(LAYOUT).allocated_bytes


class PagedCacheMachine(CacheMachine):
    cache_class = PagedKVCache

    def read_layer(self, sequence, layer_index):
        return [pool[sequence.block_table].flatten(0, 1)[: len(sequence)] for pool in self.cache.layers[layer_index]]

    @precondition(lambda self: self.cache.sequences)
    @rule(index=st.integers(0, 9), success_count=st.integers(0, 3), is_compaction=st.booleans())
    def run_out_of_memory(self, index, success_count, is_compaction):
        allocate_pages, call_indices = self.cache._allocate_pages, count()

        def allocate_or_fail(page_count):
            if next(call_indices) >= success_count:
                raise torch.OutOfMemoryError
            return allocate_pages(page_count)

        with patch.object(self.cache, "_allocate_pages", allocate_or_fail), suppress(torch.OutOfMemoryError):
            self.compact() if is_compaction else self.append_tokens(self.get_sequence(index), 9)

    @invariant()
    def check_pages(self):
        assert_pages_are_consistent(self.cache)


@pytest.mark.parametrize("machine", [CacheMachine, PagedCacheMachine])
def test_any_order_of_operations_keeps_pages_and_values(machine):
    run_state_machine_as_test(machine, settings=SETTINGS)


def test_a_shared_prefix_takes_no_page_until_it_is_written_to():
    machine = PagedCacheMachine()
    machine.admit(6)
    machine.share(0, 6)
    source, target = machine.cache.sequences
    assert target.block_table == source.block_table
    machine.write(1, 1, 0)
    assert [a == b for a, b in zip(source.block_table, target.block_table, strict=True)] == [True, False]


def test_the_pool_takes_only_the_required_pages_if_the_preferred_ones_do_not_fit(monkeypatch):
    cache = PagedKVCache(LAYOUT)
    allocate_pages = cache._allocate_pages

    def allocate_at_most_three(page_count):
        if page_count > 3:
            raise torch.OutOfMemoryError
        return allocate_pages(page_count)

    monkeypatch.setattr(cache, "_allocate_pages", allocate_at_most_three)
    with cache.open_sequence() as sequence:
        cache.reserve(sequence, 8)
        with pytest.raises(torch.OutOfMemoryError):
            cache.reserve(sequence, 9)
        assert sequence.block_table == [1, 2]
