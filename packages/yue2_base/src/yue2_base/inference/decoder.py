"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from yue2_base.operators import AttentionContext, Operators, RMSNorm

FORBIDDEN = -1


class Grammar:
    """A finite automaton over token ids. `transitions[state, token_id]` is the next state, or FORBIDDEN."""

    def __init__(self, transitions: NDArray[np.int8]) -> None:
        self.transitions = transitions
        self._successors = [set(np.flatnonzero(np.bincount(row[row != FORBIDDEN])).tolist()) for row in transitions]

    def get_next_state(self, state: int, token_id: int) -> int:
        return int(self.transitions[state, token_id])

    def find_reachable_states(self, states: set[int]) -> frozenset[int]:
        """These states, and all that any tokens lead to from them."""
        expanded = states.union(*(self._successors[state] for state in states))
        return frozenset(states) if expanded == states else self.find_reachable_states(expanded)


class OutputHead(NamedTuple):
    """Computes the logits of a subset of the vocabulary: the (columns,) `token_ids`, ascending, on the CPU."""

    token_ids: Tensor
    layers: Sequence[nn.Module]
    norm: RMSNorm | None = None

    def compute_logits(self, hidden_states: Tensor, operators: Operators) -> Tensor:
        """(rows, hidden) → (rows, columns)."""
        return operators.linear(hidden_states, self.layers, norm=self.norm)


class CacheLayout(NamedTuple):
    layer_count: int
    kv_head_count: int
    head_dim: int
    max_length: int  # Of one sequence, the encoder's included.
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layer_count * self.kv_head_count * self.head_dim * self.dtype.itemsize


class Decoder(Protocol):
    grammar: Grammar

    def load_weights(self, grammar_states: frozenset[int]) -> None:
        """Called before each prefill (with no states) and decode, and never inside one."""

    def compute_hidden_states(self, token_ids: Tensor, positions: Tensor, context: AttentionContext) -> Tensor:
        """(rows,) ids at (rows,) positions → (rows, hidden). It must not read a tensor's values on the host."""

    def get_output_head(self, grammar_states: frozenset[int]) -> OutputHead:
        """A head that covers every token that any of these states allows."""
