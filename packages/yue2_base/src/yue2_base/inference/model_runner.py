"""What all model runners share: prefill, and passes over rows that attend to a cached sequence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor

from yue2_base.inference.decoder import Decoder
from yue2_base.inference.kv_cache import KVCache
from yue2_base.inference.sequence import Sequence, SequenceGroup
from yue2_base.operators import AttentionContext, Operators

PREFILL_CHUNK_TOKENS = 1024  # Limits the attention mask size and the cancellation latency.

type Forward = Callable[[AttentionContext], Tensor]


@dataclass
class Prefill:
    """Make `sequence` hold exactly `token_ids`. Only the tokens after the prefix that it already has are run."""

    sequence: Sequence
    token_ids: list[int]
    encoder_sequence: Sequence | None = None
    on_chunk: Callable[[], None] = lambda: None  # Called between chunks. It may raise, to cancel.
    is_from_start: bool = False  # Set by the runner.


class SequenceContext(AttentionContext):
    """Rows that follow the cached tokens of one sequence."""

    def __init__(
        self, cache: KVCache, sequence: Sequence, encoder_sequence: Sequence | None, operators: Operators
    ) -> None:
        self.cache, self.sequence, self.encoder_sequence, self.operators = cache, sequence, encoder_sequence, operators

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        return self.cache.attend(self.sequence, layer_index, queries, keys, values, causal)

    def cross_attend(self, layer_index: int, queries: Tensor) -> Tensor:
        assert self.encoder_sequence is not None
        return self.cache.attend_to_cached(self.encoder_sequence, layer_index, queries)


class ModelRunner(ABC):
    """Executes a decoder on a KV cache. Call it within `exact_inference`."""

    attention_backend: str  # For a result's timing record, as is `execution_mode`.
    max_step_count: int  # Of one call to `decode`.
    steps_per_work_unit: int  # The decode steps between two units of other work.

    def __init__(self, decoder: Decoder, cache: KVCache) -> None:
        self.decoder, self.cache = decoder, cache

    @property
    @abstractmethod
    def execution_mode(self) -> str: ...

    @abstractmethod
    def decode(self, groups: list[SequenceGroup], step_count: int) -> list[Exception | None]:
        """Append up to `step_count` tokens to each group, whose rows are reserved. Returns each group's own error.

        If the shared pass raises, no group has changed.
        """

    @abstractmethod
    def run_forward(self, name: str, forward: Forward, sequence: Sequence, encoder: Sequence | None = None) -> Tensor:
        """Run a repeatable pass over reserved rows after `sequence`, on the fastest operators that work for `name`."""

    def run_prefill(self, forward: Forward, sequence: Sequence, encoder: Sequence | None) -> None:
        """As `run_forward`, when only the cached keys and values are needed."""
        self.run_forward("prefill", forward, sequence, encoder)

    def invalidate_weights(self) -> None:  # noqa: B027  Optional.
        """Call when the decoder's weights have been unloaded or moved."""

    def prefill_chunk(self, prefill: Prefill) -> bool:
        """Run the next chunk. Returns whether the prefill is complete."""
        sequence, token_ids, cache = prefill.sequence, prefill.token_ids, self.cache
        matches = takewhile(bool, map(eq, sequence.token_ids, token_ids))
        cache.truncate(sequence, sum(matches))
        if token_ids and not sequence.token_ids and prefill.encoder_sequence is None:
            prefill.is_from_start = True
            if (source := cache.find_prompt(token_ids)) is not None:
                cache.share_prefix(source, sequence, len(token_ids))
        start = len(sequence)
        if chunk := token_ids[start : start + PREFILL_CHUNK_TOKENS]:
            cache.reserve(sequence, len(chunk))
            self.decoder.load_weights(frozenset())
            ids = torch.tensor(chunk, device=cache.layout.device)
            positions = torch.arange(start, start + len(chunk), device=ids.device)

            def forward(context: AttentionContext) -> Tensor:
                return self.decoder.compute_hidden_states(ids, positions, context)

            self.run_prefill(forward, sequence, prefill.encoder_sequence)
            sequence.token_ids += chunk
        is_complete = len(sequence) == len(token_ids)
        if is_complete and prefill.is_from_start:
            sequence.prompt_length = len(token_ids)
        return is_complete
