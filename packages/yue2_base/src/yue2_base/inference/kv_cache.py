"""The interface of a KV cache, and the contiguous layout that is fastest on a CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from yue2_base.attention import CAPACITY_STEP, LayerKVCache
from yue2_base.inference.decoder import CacheLayout
from yue2_base.inference.sequence import Sequence

# Called before the cache grows, with the total bytes that it needs and those that it would prefer. It returns a size
# between the two, or raises.
type RequestMemory = Callable[[int, int], int]


def grant_preferred_bytes(required_bytes: int, preferred_bytes: int) -> int:
    return preferred_bytes


class KVCache(ABC):
    def __init__(self, layout: CacheLayout, request_memory: RequestMemory = grant_preferred_bytes) -> None:
        self.layout, self.request_memory = layout, request_memory
        self.sequences: list[Sequence] = []

    @contextmanager
    def open_sequence(self) -> Iterator[Sequence]:
        """An empty sequence, which is freed on exit."""
        self.sequences.append(sequence := Sequence())
        try:
            yield sequence
        finally:
            self.sequences.remove(sequence)
            self.truncate(sequence, 0)

    def truncate(self, sequence: Sequence, length: int) -> None:
        del sequence.token_ids[length:]
        if length < sequence.prompt_length:
            sequence.prompt_length = 0

    def find_prompt(self, token_ids: list[int]) -> Sequence | None:
        """A sequence that was prefilled with exactly these tokens.

        Partial matches are not used: in half precision, other chunk borders would change the rounding.
        """
        candidates = (sequence for sequence in self.sequences if sequence.prompt_length == len(token_ids))
        return next((sequence for sequence in candidates if sequence.token_ids[: len(token_ids)] == token_ids), None)

    @property
    @abstractmethod
    def allocated_bytes(self) -> int: ...

    @abstractmethod
    def release_unused_memory(self) -> None: ...

    @abstractmethod
    def share_prefix(self, source: Sequence, target: Sequence, length: int) -> None:
        """Give the empty `target` the first `length` tokens of `source`. Later writes to either stay its own."""

    @abstractmethod
    def reserve(self, sequence: Sequence, row_count: int, is_temporary: bool = False) -> None:
        """Prepare for `row_count` rows after the sequence's tokens. Temporary rows last for one layer only."""

    @abstractmethod
    def write(self, sequence: Sequence, layer_index: int, keys: Tensor, values: Tensor) -> None:
        """Store (rows, kv_heads, dim) keys and values after the sequence's tokens."""

    @abstractmethod
    def attend(
        self, sequence: Sequence, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool
    ) -> Tensor:
        """Attend to the sequence's tokens and to these rows, which are stored if `causal`, and else temporary."""

    @abstractmethod
    def attend_to_cached(self, sequence: Sequence, layer_index: int, queries: Tensor) -> Tensor:
        """(rows, heads, dim) queries attend to all of the sequence's tokens. Returns (rows, heads · dim)."""


class ContiguousKVCache(KVCache):
    """Each sequence has buffers of its own, so a shared prefix is a copy."""

    def __init__(self, layout: CacheLayout, request_memory: RequestMemory = grant_preferred_bytes) -> None:
        super().__init__(layout, request_memory)
        self._layers: dict[Sequence, list[LayerKVCache]] = {}
        self._capacities: dict[Sequence, int] = {}

    @property
    def allocated_bytes(self) -> int:
        return sum(self._capacities.values()) * self.layout.bytes_per_token

    def release_unused_memory(self) -> None:
        """There is none: a sequence's buffers are freed with it."""

    def truncate(self, sequence: Sequence, length: int) -> None:
        super().truncate(sequence, length)
        if not length:
            self._layers.pop(sequence, None)
            self._capacities.pop(sequence, None)

    def share_prefix(self, source: Sequence, target: Sequence, length: int) -> None:
        self.reserve(target, length)
        for layer_index, layer in enumerate(self._layers[source]):
            keys, values = layer.keys[:, :length], layer.values[:, :length]
            self.write(target, layer_index, keys.transpose(0, 1), values.transpose(0, 1))
        target.token_ids = source.token_ids[:length]

    def reserve(self, sequence: Sequence, row_count: int, is_temporary: bool = False) -> None:
        capacity, length = self._capacities.get(sequence, 0), len(sequence) + row_count
        if length > capacity:
            new_capacity = length + -length % CAPACITY_STEP
            required_bytes = self.allocated_bytes + (new_capacity - capacity) * self.layout.bytes_per_token
            self.request_memory(required_bytes, required_bytes)
            self._capacities[sequence] = new_capacity
        if sequence not in self._layers:
            layer_count, kv_head_count, head_dim, _, dtype, device = self.layout
            self._layers[sequence] = [LayerKVCache(kv_head_count, head_dim, dtype, device) for _ in range(layer_count)]

    def get_layer(self, sequence: Sequence, layer_index: int) -> LayerKVCache:
        return self._layers[sequence][layer_index]

    def write(self, sequence: Sequence, layer_index: int, keys: Tensor, values: Tensor) -> None:
        self._layers[sequence][layer_index].store(len(sequence), keys, values)

    def attend(
        self, sequence: Sequence, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool
    ) -> Tensor:
        # Temporary rows are stored too: the next pass overwrites them, and the prefix is read in place.
        self.write(sequence, layer_index, keys, values)
        return self._layers[sequence][layer_index].attend(queries, causal)

    def attend_to_cached(self, sequence: Sequence, layer_index: int, queries: Tensor) -> Tensor:
        return self._layers[sequence][layer_index].attend(queries, causal=False)
