"""The static device buffers that a captured decode step reads and advances."""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from yue2_base.inference.batch_sampler import HISTORY_LENGTH, SamplerState
from yue2_base.inference.decode_operators import DecodeOperators, PagedKeys
from yue2_base.inference.paged_kv_cache import PagedKVCache, count_pages
from yue2_base.inference.sequence import SequenceGroup
from yue2_base.operators import AttentionContext, HeadLayout

FLOAT_FIELDS = ("guidance_scales", "repetition_penalties", "temperatures", "top_ps")
ALIGNMENT = 4  # Values. Triton would compile a kernel again for a pointer that is not a multiple of 16 bytes.


class DecodeBatch:
    """All buffers are views of one tensor, so that one transfer uploads them.

    The host's `SequenceGroup`s stay the source of truth: the buffers are filled again before each burst of steps.
    """

    def __init__(self, row_count: int, max_length: int, device: torch.device) -> None:
        table_shape = row_count, count_pages(max_length)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys([*SamplerState._fields, "encoder_lengths"], (row_count,))
        shapes |= {"history": (row_count, HISTORY_LENGTH), "seeds": (row_count, 2)}
        shapes |= {"block_tables": table_shape, "encoder_block_tables": table_shape}
        sizes = [ALIGNMENT * math.ceil(math.prod(shape) / ALIGNMENT) for shape in shapes.values()]
        offsets = dict(zip(shapes, accumulate(sizes, initial=0), strict=False))

        def create_views(buffer: Tensor) -> dict[str, Tensor]:
            views = {name: buffer[offsets[name] :][: math.prod(shape)].view(shape) for name, shape in shapes.items()}
            return views | {name: views[name].view(torch.float32) for name in FLOAT_FIELDS}

        self._host_buffer = torch.zeros(sum(sizes), dtype=torch.int32)
        self._device_buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self._host = {name: view.numpy() for name, view in create_views(self._host_buffer).items()}
        views = create_views(self._device_buffer)
        self.state = SamplerState(*(views[name] for name in SamplerState._fields))
        self.block_tables = views["block_tables"]
        self.encoder_block_tables, self.encoder_lengths = views["encoder_block_tables"], views["encoder_lengths"]

    def upload(self, groups: list[SequenceGroup]) -> None:
        """The groups' sequences take the first rows. The others decode greedily into the null page."""
        host, first_row = self._host, 0
        self._host_buffer.zero_()
        for name in ("top_ks", "repetition_penalties", "encoder_lengths"):
            host[name].fill(1)
        for group in groups:
            rows, params = slice(first_row, first_row + len(group.sequences)), group.params
            first_row = rows.stop
            for row, sequence in enumerate(group.sequences, rows.start):
                host["positions"][row] = len(sequence)
                host["block_tables"][row, : len(sequence.block_table)] = sequence.block_table
            if (encoder := group.encoder_sequence) is not None:
                host["encoder_lengths"][rows] = len(encoder)
                host["encoder_block_tables"][rows, : len(encoder.block_table)] = encoder.block_table
            token_count, recent_ids = len(group.output_ids), group.output_ids[-params.penalty_window :]
            host["history"][rows, np.arange(token_count - len(recent_ids), token_count) % HISTORY_LENGTH] = recent_ids
            values = {
                "token_ids": group.input_ids,
                "token_counts": token_count,
                "grammar_states": group.grammar_state,
                "positive_rows": rows.start,
                "negative_rows": rows.stop - 1,
                "seeds": np.array([params.seed], np.uint64).view(np.int32),
                "end_ids": params.end_id,
                "min_tokens": params.min_tokens,
                "top_ks": min(params.top_k, 2**30) if params.temperature else 1,
                "min_candidates": params.min_candidates,
                "penalty_windows": params.penalty_window,
                "guidance_scales": params.guidance_scale,
                "repetition_penalties": params.repetition_penalty,
                "temperatures": params.temperature,
                "top_ps": params.top_p if params.top_p < 1 else math.inf,  # Rounding must not remove a candidate.
            }
            for name, value in values.items():
                host[name][rows] = value
        self._device_buffer.copy_(self._host_buffer)

    def download_tokens(self, groups: list[SequenceGroup], step_count: int) -> list[list[int]]:
        """The tokens that `step_count` steps have sampled for each uploaded group. This waits for the device."""
        history = self.state.history.cpu().numpy()
        first_rows = accumulate((len(group.sequences) for group in groups), initial=0)
        return [
            history[row, (len(group.output_ids) + np.arange(step_count)) % HISTORY_LENGTH].tolist()
            for group, row in zip(groups, first_rows, strict=False)
        ]


class PagedDecodeContext(AttentionContext):
    """One token of each sequence of a batch, none of which has more than `page_count` pages."""

    operators: DecodeOperators

    def __init__(self, batch: DecodeBatch, cache: PagedKVCache, operators: DecodeOperators, page_count: int) -> None:
        self.batch, self.layers, self.operators, self.page_count = batch, cache.layers, operators, page_count

    def self_attend(self, layer_index: int, qkv: Tensor, layout: HeadLayout, causal: bool) -> Tensor:
        block_tables = self.batch.block_tables[:, : self.page_count]
        cached = PagedKeys(self.layers[layer_index], block_tables, self.batch.state.positions)
        return self.operators.append_and_attend(qkv, layout, cached)

    def cross_attend(self, layer_index: int, queries: Tensor) -> Tensor:
        block_tables = self.batch.encoder_block_tables[:, : self.page_count]
        cached = PagedKeys(self.layers[layer_index], block_tables, self.batch.encoder_lengths)
        return self.operators.attend_to_pages(queries, cached)
