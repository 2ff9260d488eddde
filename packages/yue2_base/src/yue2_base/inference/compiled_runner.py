"""Decoding on a CPU with compiled layers: `torch.compile` traces one layer, and all layers run its code.

The code is generated for a fixed example length, and the choice of this path depends on the requests only. A seed
therefore repeats whatever the state of the compile cache.
"""

import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from yue2_base import commands
from yue2_base.inference.decoder import CacheLayout, Decoder, OutputHead
from yue2_base.inference.eager_runner import EagerDecodeContext, EagerModelRunner
from yue2_base.inference.execution import EXECUTION_VARIABLE
from yue2_base.inference.kv_cache import ContiguousKVCache, KVCache
from yue2_base.inference.sequence import SequenceGroup
from yue2_base.kernels.cpu_decode import BLOCK_POSITIONS, COMPILER_OPTIONS, CacheView, GemvOperators, store_and_attend
from yue2_base.kernels.onednn import supports_onednn_matmul
from yue2_base.operators import AttentionContext, Operators, RotaryEmbedding

MIN_KV_WIDTH = 1024  # A proxy for a layer's size. A narrower model would not repay the compilation.
MIN_TOKEN_BUDGET = 512  # The `max_tokens` from which the time saved exceeds that of a compilation with an empty cache.
MAX_ROWS = 2  # One sequence, or a pair for guidance. Each row count is compiled separately.
MAX_GRAPHS = 64  # For each combination of weight format, row count and head in one process.
EXAMPLE_LENGTH = 4096
TOLERANCE = 0.1  # Of the logits' relative error against the eager step in half precision.

logger = logging.getLogger(__name__)

type Logits = list[tuple[Tensor, Tensor]]


def should_compile(layout: CacheLayout) -> bool:
    """Whether this is a large model whose half precision an x86 CPU must emulate, and a C++ compiler is present."""
    return (
        layout.device.type == "cpu"
        and layout.kv_head_count * layout.head_dim >= MIN_KV_WIDTH
        and supports_onednn_matmul(torch.float32)
        and not supports_onednn_matmul(layout.dtype)
        and os.environ.get(EXECUTION_VARIABLE) != "torch-eager"
        and shutil.which(os.environ.get("CXX", "g++")) is not None
    )


class TracedContext(AttentionContext):
    """The context inside a compiled layer. It ignores `layer_index`, so that the layers share one graph."""

    operators = GemvOperators()

    def __init__(self, views: list[CacheView]) -> None:
        self.views = views

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        return torch.stack([store_and_attend(*row) for row in zip(queries, keys, values, self.views, strict=True)])


def _run_layer(layer: nn.Module, x: Tensor, rotary: RotaryEmbedding, views: list[CacheView]) -> Tensor:
    return layer(x, rotary, TracedContext(views))


def _run_head(head: OutputHead, hidden_states: Tensor) -> Tensor:
    return head.compute_logits(hidden_states, TracedContext.operators)


@cache
def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=COMPILER_OPTIONS, recompile_limit=MAX_GRAPHS)  # type: ignore[call-overload]


def _create_bias(position: int) -> Tensor:
    """It has at least two blocks, because a size of one would be compiled separately."""
    bias = torch.zeros(max(2, position // BLOCK_POSITIONS + 1), BLOCK_POSITIONS)
    bias.view(-1)[position + 1 :] = -torch.inf
    return bias


class CompiledDecodeContext(EagerDecodeContext):
    def __init__(self, cache: KVCache, groups: list[SequenceGroup], operators: Operators) -> None:
        super().__init__(cache, groups, operators)
        assert isinstance(cache, ContiguousKVCache)
        self.cache = cache
        self.positions = [torch.tensor([len(row.sequence)]) for row in self.rows]
        self.biases = [_create_bias(len(row.sequence)) for row in self.rows]

    def run_layer(self, layer_index: int, layer: nn.Module, x: Tensor, rotary: RotaryEmbedding) -> Tensor:
        _ = rotary.factors  # Computed once, outside the graph.
        views = []
        for row, position, bias in zip(self.rows, self.positions, self.biases, strict=True):
            layer_cache = self.cache.get_layer(row.sequence, layer_index)
            # The capacity must exceed the length of `bias`: equal sizes would be compiled separately.
            layer_cache.resize(len(row.sequence), 2 * BLOCK_POSITIONS + 1)
            views.append(CacheView(layer_cache.transposed_keys, layer_cache.values, position, bias))
            if not layer_index:  # Only the first layer can cause a compilation.
                torch._dynamo.mark_dynamic(layer_cache.transposed_keys, 2, hint_override=EXAMPLE_LENGTH)
                torch._dynamo.mark_dynamic(layer_cache.values, 1, hint_override=EXAMPLE_LENGTH)
                torch._dynamo.mark_dynamic(bias, 0, hint_override=EXAMPLE_LENGTH // BLOCK_POSITIONS // 2)
        return compile_function(_run_layer)(layer, x, rotary, views)

    def run_head(self, head: OutputHead, hidden_states: Tensor) -> Tensor:
        return compile_function(_run_head)(head, hidden_states)


class CompiledModelRunner(EagerModelRunner):
    """The first compiled step of each shape is compared with the eager one. After any failure, all steps are eager."""

    def __init__(self, decoder: Decoder, cache: KVCache, show_progress: bool = False) -> None:
        super().__init__(decoder, cache)
        self.show_progress = show_progress
        self._has_failed = self._is_step_compiled = False
        self._verified_shapes: set[tuple[Any, ...]] = set()

    @property
    def execution_mode(self) -> str:
        """That of the latest step."""
        return "torch-compile" if self._is_step_compiled else super().execution_mode

    def compute_logits(self, groups: list[SequenceGroup]) -> Logits:
        row_states = tuple(sorted(group.grammar_state for group in groups for _ in group.sequences))
        # The choice changes the rounding, so it depends on the requests only, and not on what is already compiled.
        is_long = any(group.params.max_tokens >= MIN_TOKEN_BUDGET for group in groups)
        self._is_step_compiled = is_long and len(row_states) <= MAX_ROWS and not self._has_failed
        if not self._is_step_compiled:
            return super().compute_logits(groups)
        # A repeated step overwrites the same keys and values. An error in the eager one is not the compiler's.
        expected = None if row_states in self._verified_shapes else super().compute_logits(groups)
        try:
            if expected is None:
                return self.run_step(groups, CompiledDecodeContext)
            with commands.progress("compile the decode step", None, "steps", self.show_progress) as advance:
                logits = self.run_step(groups, CompiledDecodeContext)
                advance(1)
            _verify_logits(logits, expected)
        except Exception as error:
            logits = super().compute_logits(groups)
            self._has_failed, self._is_step_compiled = True, False
            cause = commands.describe(error).partition("\n")[0]
            logger.warning(f"warning: torch-compile failed ({cause:.200}); using {self.execution_mode}")
        else:
            self._verified_shapes.add(row_states)
        return logits


def _verify_logits(actual: Logits, expected: Logits) -> None:
    for (actual_rows, _), (expected_rows, _) in zip(actual, expected, strict=True):
        error = torch.dist(actual_rows.float(), expected_rows.float()) / expected_rows.float().norm()
        if expected_rows.isfinite().all() and not error <= TOLERANCE:
            raise RuntimeError(f"its logits differ from plain torch by {float(error):.2g}")
