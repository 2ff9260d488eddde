"""Greedy decoding of a window under the grammar, on the shared engine."""

from bisect import bisect_left
from collections.abc import Callable
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn

from sheetsage2 import grammar
from sheetsage2.config import SheetSage2Config
from sheetsage2.network import Decoder
from yue2_base.inference.decoder import FORBIDDEN, CacheLayout, Grammar, OutputHead
from yue2_base.inference.kv_cache import KVCache
from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.scheduler import Task
from yue2_base.inference.sequence import SamplingParams, Sequence, SequenceGroup
from yue2_base.layers import PackedLinear, frozen_copy, frozen_linear, optimize_for_single_rows
from yue2_base.operators import AttentionContext


class WindowDecoder:
    """Holds a frozen copy of the decoder in `dtype`. Use it without gradients."""

    def __init__(self, config: SheetSage2Config, decoder: Decoder, embedding: nn.Embedding, dtype: torch.dtype) -> None:
        self.config, self.embedding, self.decoder = config, embedding, frozen_copy(decoder, dtype)
        for name, module in list(self.decoder.named_modules()):
            if isinstance(module, nn.LayerNorm):  # They would convert their weights at each step.
                self.decoder.set_submodule(name, deepcopy(module).float())
            elif isinstance(module, PackedLinear):
                self.decoder.set_submodule(name, optimize_for_single_rows(module))
        self.grammar = Grammar(grammar.build_transitions(config.vocabulary, FORBIDDEN))
        head_count, max_length = config.num_attention_heads, max(config.max_output_seq_len, config.window_frames + 1)
        self.cache_layout = CacheLayout(
            config.decoder_layers,
            head_count,
            config.hidden_size // head_count,
            max_length,
            dtype,
            embedding.weight.device,
        )
        examples = grammar.list_state_examples(config.vocabulary)
        self._allowed_blocks = [grammar.get_allowed_blocks(config.vocabulary, tokens) for tokens in examples]
        self._heads: dict[frozenset[range], OutputHead] = {}

    def load_weights(self, grammar_states: frozenset[int]) -> None:
        """They are always resident."""

    def compute_hidden_states(self, token_ids: Tensor, positions: Tensor, context: AttentionContext) -> Tensor:
        return self.decoder(self.embedding(token_ids), positions, context)

    def get_output_head(self, grammar_states: frozenset[int]) -> OutputHead:
        """Only the allowed rows of the tied embedding: few states allow the time tokens, which are nearly all."""
        blocks = frozenset(block for state in grammar_states for block in self._allowed_blocks[state])
        if blocks not in self._heads:
            token_ids = torch.tensor(sorted(chain(*blocks)))
            weight = self.embedding.weight.detach()[token_ids].to(self.cache_layout.dtype)
            self._heads[blocks] = OutputHead(token_ids, [optimize_for_single_rows(frozen_linear(weight))])
        return self._heads[blocks]

    def decode_window(
        self,
        cache: KVCache,
        memory: Tensor,
        prefix: list[int],
        stop_time: float | None,
        on_tokens: Callable[[list[int]], None] = lambda _: None,
    ) -> Task[list[int]]:
        """The prefix, then the tokens that follow from the (frames, hidden) `memory`, and `eos`.

        Decoding also ends at the first time token from `stop_time` seconds on. `on_tokens` gets the new ids so far.
        """
        vocabulary = self.config.vocabulary
        late_ids = vocabulary.time[:0] if stop_time is None else vocabulary.time[self._count_ticks(stop_time) :]
        max_tokens = max(1, self.config.max_output_seq_len - len(prefix))
        params = SamplingParams(end_id=vocabulary.eos, max_tokens=max_tokens, stop_ids=late_ids)
        with cache.open_sequence() as audio, cache.open_sequence() as sequence:
            self.cache_memory(cache, audio, memory)
            yield Prefill(sequence, prefix[:-1], audio)
            state = grammar.get_state(vocabulary, prefix)
            group = SequenceGroup([sequence], [prefix[-1]], params, state, encoder_sequence=audio)
            while not group.is_finished:
                yield group
                on_tokens(group.output_ids)
        return [*prefix, *group.output_ids] + [vocabulary.eos] * (group.output_ids[-1] != vocabulary.eos)

    def cache_memory(self, cache: KVCache, audio: Sequence, memory: Tensor) -> None:
        """Fill the empty sequence `audio` with the keys and values of cross-attention."""
        cache.reserve(audio, len(memory))
        for layer_index in range(self.config.decoder_layers):
            cache.write(audio, layer_index, *self.decoder.project_memory(layer_index, memory))
        audio.token_ids = [self.config.vocabulary.pad] * len(memory)

    def _count_ticks(self, seconds: float) -> int:
        """The time tokens before `seconds`."""
        vocabulary = self.config.vocabulary
        return bisect_left(range(len(vocabulary.time)), seconds, key=lambda tick: tick / vocabulary.time_hz)
