"""Decoding on a CPU or MPS: one pass over the weights for the batch, then attention and sampling for each sequence."""

from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from yue2_base import InputError
from yue2_base.inference.decoder import FORBIDDEN, Decoder, OutputHead
from yue2_base.inference.kv_cache import KVCache
from yue2_base.inference.model_runner import Forward, ModelRunner, SequenceContext
from yue2_base.inference.sampler import sample_token
from yue2_base.inference.sequence import Sequence, SequenceGroup
from yue2_base.operators import AttentionContext, Operators


class PrefillComplete(Exception):
    """Ends a prefill pass early."""


class PrefillContext(SequenceContext):
    """A prefill needs only keys and values, so the rest of the last layer is skipped."""

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        if layer_index < self.cache.layout.layer_count - 1:
            return super().attend(layer_index, queries, keys, values, causal)
        self.cache.write(self.sequence, layer_index, keys, values)
        raise PrefillComplete


class EagerDecodeContext(AttentionContext):
    """One token of each sequence of the groups."""

    def __init__(self, cache: KVCache, groups: list[SequenceGroup], operators: Operators) -> None:
        self.operators = operators
        self.rows = [
            SequenceContext(cache, sequence, group.encoder_sequence, operators)
            for group in groups
            for sequence in group.sequences
        ]

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        if len(self.rows) == 1:
            return self.rows[0].attend(layer_index, queries, keys, values, causal)
        inputs = zip(self.rows, queries.split(1), keys.split(1), values.split(1), strict=True)
        return torch.cat([row.attend(layer_index, query, key, value, causal) for row, query, key, value in inputs])

    def cross_attend(self, layer_index: int, queries: Tensor) -> Tensor:
        inputs = zip(self.rows, queries.split(1), strict=True)
        return torch.cat([row.cross_attend(layer_index, query) for row, query in inputs])

    def run_head(self, head: OutputHead, hidden_states: Tensor) -> Tensor:
        return head.compute_logits(hidden_states, self.operators)


class EagerModelRunner(ModelRunner):
    attention_backend = "cached"
    max_step_count = 1
    steps_per_work_unit = 32

    def __init__(self, decoder: Decoder, cache: KVCache) -> None:
        super().__init__(decoder, cache)
        self.operators = Operators()
        self._forbidden_columns: dict[int, Tensor] = {}  # Of each grammar state's head.

    @property
    def execution_mode(self) -> str:
        return "eager"

    def run_forward(self, name: str, forward: Forward, sequence: Sequence, encoder: Sequence | None = None) -> Tensor:
        return forward(SequenceContext(self.cache, sequence, encoder, self.operators))

    def run_prefill(self, forward: Forward, sequence: Sequence, encoder: Sequence | None) -> None:
        with suppress(PrefillComplete):
            forward(PrefillContext(self.cache, sequence, encoder, self.operators))

    def decode(self, groups: list[SequenceGroup], step_count: int) -> list[Exception | None]:
        grammar, errors = self.decoder.grammar, []
        for group, (logits, token_ids) in zip(groups, self.compute_logits(groups), strict=True):
            state = group.grammar_state
            if state not in self._forbidden_columns:
                is_forbidden = torch.from_numpy(grammar.transitions[state])[token_ids] == FORBIDDEN
                self._forbidden_columns[state] = is_forbidden.nonzero()[:, 0]
            error: Exception | None = None
            try:
                vocabulary_size = grammar.transitions.shape[1]
                token_id = sample_token(group, logits, token_ids, self._forbidden_columns[state], vocabulary_size)
                group.append_token(token_id, grammar.get_next_state(state, token_id))
            except InputError as sampling_error:
                error = sampling_error
            errors.append(error)
        return errors

    def compute_logits(self, groups: list[SequenceGroup]) -> list[tuple[Tensor, Tensor]]:
        """For each group, the (sequences, columns) logits that its grammar state needs, and their token ids."""
        return self.run_step(groups, EagerDecodeContext)

    def run_step(
        self, groups: list[SequenceGroup], context_class: type[EagerDecodeContext]
    ) -> list[tuple[Tensor, Tensor]]:
        groups_by_state: dict[int, list[int]] = defaultdict(list)
        for index, group in enumerate(groups):
            groups_by_state[group.grammar_state].append(index)
        self.decoder.load_weights(frozenset(groups_by_state))
        input_ids = [token_id for group in groups for token_id in group.input_ids]
        lengths = [len(sequence) for group in groups for sequence in group.sequences]
        ids, positions = torch.tensor([input_ids, lengths], device=self.cache.layout.device)
        context = context_class(self.cache, groups, self.operators)
        row_counts = [len(group.sequences) for group in groups]
        hidden_states = self.decoder.compute_hidden_states(ids, positions, context).split(row_counts)
        results = {}
        for state, indices in groups_by_state.items():
            head = self.decoder.get_output_head(frozenset([state]))
            logits = context.run_head(head, torch.cat([hidden_states[index] for index in indices])).cpu()
            for index, rows in zip(indices, logits.split([row_counts[index] for index in indices]), strict=True):
                results[index] = rows, head.token_ids
        return [results[index] for index in range(len(groups))]
