"""Decoding on CUDA: a captured graph holds the embedding, the layers, the head and the sampler.

The host replays it for a burst of steps, and then reads the tokens with one transfer. Tokens after a sequence's end
are discarded. Each new graph, and the first pass of each kind, is compared with plain torch on the same state; after
a mismatch or an error, the runner continues in the next slower execution mode.
"""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from yue2_base import commands
from yue2_base.inference import execution
from yue2_base.inference.batch_sampler import MAX_CANDIDATES, MAX_FAST_TOP_K, NON_FINITE
from yue2_base.inference.decode_batch import DecodeBatch, PagedDecodeContext
from yue2_base.inference.decode_operators import DecodeOperators
from yue2_base.inference.decoder import Decoder
from yue2_base.inference.execution import ExecutionMode, Step
from yue2_base.inference.model_runner import Forward, ModelRunner, SequenceContext
from yue2_base.inference.paged_kv_cache import PagedKVCache, count_pages
from yue2_base.inference.sampler import create_non_finite_error
from yue2_base.inference.sequence import Sequence, SequenceGroup

PLAIN_OPERATORS = DecodeOperators()
FLOAT32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1  # Of the relative error against plain torch in the same dtype.
PAGE_COUNT_STEP = 4  # Plain attention reads whole block tables, so its graphs are captured for each such length.
MAX_GRAPH_COUNT = 32

logger = logging.getLogger(__name__)


class GraphKey(NamedTuple):
    row_count: int
    grammar_states: frozenset[int]
    candidate_count: int
    page_count: int


class VerificationError(RuntimeError):
    """A fast path disagrees with plain torch."""


class GraphModelRunner(ModelRunner):
    attention_backend = "paged"
    max_step_count = 32  # The host's work between two bursts is then about 1% of the time.
    steps_per_work_unit = 4
    cache: PagedKVCache

    def __init__(self, decoder: Decoder, cache: PagedKVCache, modes: list[ExecutionMode], show_progress: bool) -> None:
        super().__init__(decoder, cache)
        self.modes, self.show_progress = modes, show_progress
        self._transitions = torch.from_numpy(decoder.grammar.transitions).to(cache.layout.device)
        self._graphs: dict[GraphKey, tuple[DecodeBatch, Step]] = {}
        self._cache_version = cache.version
        self._verified_names: set[str] = set()

    @property
    def execution_mode(self) -> str:
        return self.modes[0].name

    def invalidate_weights(self) -> None:
        self._graphs.clear()

    def run_forward(self, name: str, forward: Forward, sequence: Sequence, encoder: Sequence | None = None) -> Tensor:
        def run(mode: ExecutionMode) -> Tensor:
            context = SequenceContext(self.cache, sequence, encoder, mode.operators)
            if name in self._verified_names or not mode.uses_triton:
                return forward(context)
            with self._track_compilation(name) as advance:
                expected = forward(SequenceContext(self.cache, sequence, encoder, PLAIN_OPERATORS))
                self._verify_close(name, output := forward(context), expected)
                advance(1)
            self._verified_names.add(name)
            return output

        return self._run_with_fallback(run)

    def decode(self, groups: list[SequenceGroup], step_count: int) -> list[Exception | None]:
        grammar = self.decoder.grammar
        grammar_states = grammar.find_reachable_states({group.grammar_state for group in groups})
        self.decoder.load_weights(grammar_states)

        def run(mode: ExecutionMode) -> list[list[int]]:
            batch, step = self._get_graph(groups, grammar_states, mode)
            batch.upload(groups)
            for _ in range(step_count):
                step()
            return batch.download_tokens(groups, step_count)

        errors: list[Exception | None] = [None] * len(groups)
        for index, (group, token_ids) in enumerate(zip(groups, self._run_with_fallback(run), strict=True)):
            for token_id in token_ids:
                if token_id == NON_FINITE:
                    errors[index] = create_non_finite_error(group, self.cache.layout.dtype)
                    break
                group.append_token(token_id, grammar.get_next_state(group.grammar_state, token_id))
                if group.is_finished:
                    break
        return errors

    def _run_with_fallback[T](self, run: Callable[[ExecutionMode], T]) -> T:
        initial_modes = list(self.modes)
        while True:
            try:
                return run(self.modes[0])
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) or len(self.modes) == 1:
                    if len(self.modes) == 1 < len(initial_modes):  # Plain torch fails too, so the input is at fault.
                        self.modes = initial_modes
                        self._graphs.clear()
                        self._verified_names.clear()
                    raise
                failed_mode = self.modes.pop(0)
                self._graphs.clear()
                self._verified_names.clear()
                cause = commands.describe(error)
                logger.warning(f"warning: {failed_mode.name} failed ({cause:.200}); using {self.execution_mode}")

    def _get_graph(
        self, groups: list[SequenceGroup], grammar_states: frozenset[int], mode: ExecutionMode
    ) -> tuple[DecodeBatch, Step]:
        if self._cache_version != self.cache.version:
            self._cache_version = self.cache.version
            self._graphs.clear()
        sequences = [sequence for group in groups for sequence in group.sequences]
        encoders = [group.encoder_sequence for group in groups if group.encoder_sequence is not None]
        longest_count = max(len(sequence.block_table) for sequence in sequences + encoders)
        page_count = PAGE_COUNT_STEP * math.ceil(longest_count / PAGE_COUNT_STEP)
        has_large_top_k = any(group.params.temperature and group.params.top_k > MAX_FAST_TOP_K for group in groups)
        key = GraphKey(
            round_up_row_count(len(sequences)),
            grammar_states,
            self._transitions.shape[1] if has_large_top_k else MAX_CANDIDATES,
            count_pages(self.cache.layout.max_length) if mode.uses_triton else page_count,
        )
        if key not in self._graphs:
            # Each graph has a memory pool. That of plain attention holds a copy of one layer's keys and values.
            if len(self._graphs) >= (MAX_GRAPH_COUNT if mode.uses_triton else 1):
                del self._graphs[next(iter(self._graphs))]
            with self._track_compilation("decode") as advance:
                self._graphs[key] = self._create_graph(groups, key, mode, page_count)
                advance(1)
            self._verified_names.add("decode")
        return self._graphs[key]

    def _create_graph(
        self, groups: list[SequenceGroup], key: GraphKey, mode: ExecutionMode, used_page_count: int
    ) -> tuple[DecodeBatch, Step]:
        """Each trial step writes the keys and values that the first real step writes again."""
        decoder, cache, transitions = self.decoder, self.cache, self._transitions
        batch = DecodeBatch(key.row_count, cache.layout.max_length, cache.layout.device)
        head = decoder.get_output_head(key.grammar_states)
        column_ids = head.token_ids.to(cache.layout.device)

        def compute_logits(operators: DecodeOperators, page_count: int) -> Tensor:
            context = PagedDecodeContext(batch, cache, operators, page_count)
            hidden_states = decoder.compute_hidden_states(batch.state.token_ids, batch.state.positions, context)
            return head.compute_logits(hidden_states, operators)

        def step() -> Tensor:
            logits = compute_logits(mode.operators, key.page_count)
            mode.operators.sample_tokens(logits, column_ids, transitions, batch.state, key.candidate_count)
            return logits

        if not mode.uses_graph:
            return batch, step
        batch.upload(groups)
        replay = execution.capture_graph(step)
        batch.upload(groups)
        logits, token_ids = replay(), batch.download_tokens(groups, 1)

        batch.upload(groups)
        used_rows = slice(sum(len(group.sequences) for group in groups))
        self._verify_close("decode", logits[used_rows], compute_logits(PLAIN_OPERATORS, used_page_count)[used_rows])
        PLAIN_OPERATORS.sample_tokens(logits, column_ids, transitions, batch.state, key.candidate_count)
        if token_ids != batch.download_tokens(groups, 1):
            raise VerificationError("its sampler chose other tokens than plain torch")

        def replay_step(inputs: object = column_ids) -> Tensor:  # A graph keeps no reference to what it reads.
            return replay()

        return batch, replay_step

    def _verify_close(self, name: str, actual: Tensor, expected: Tensor) -> None:
        """Rows that are not finite in plain torch either are the model's fault, and are reported as such later."""
        is_finite = expected.isfinite().all(-1)
        actual, expected = actual[is_finite].float(), expected[is_finite].float()
        tolerance = FLOAT32_TOLERANCE if self.cache.layout.dtype == torch.float32 else HALF_TOLERANCE
        if not (error := torch.dist(actual, expected)) <= tolerance * expected.norm():
            raise VerificationError(f"its {name} differs from plain torch by {float(error / expected.norm()):.2g}")

    def _track_compilation(self, name: str) -> commands.ProgressContext:
        is_first = name not in self._verified_names
        return commands.progress(f"prepare the GPU kernels for {name}", None, "passes", self.show_progress and is_first)


def round_up_row_count(row_count: int) -> int:
    """The batch sizes that get a graph: 1, 2, 4, and the multiples of 8."""
    return 1 << (row_count - 1).bit_length() if row_count <= 8 else 8 * math.ceil(row_count / 8)
