"""The memory budget: what a song needs, and which weights can stay on the device beside it."""

import logging
import math
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import nn

from yue2.inference.job import GenerationJob
from yue2.inference.token_decoder import get_cache_layout
from yue2.model import YuE2Model
from yue2.protocol import GenerationConfig
from yue2_base import InputError
from yue2_base.devices import free_bytes
from yue2_base.inference.paged_kv_cache import PAGE_SIZE

GIB = 2**30
VAE = "vae"
# The modules that can be offloaded, starting with the one most worth keeping on the device.
OFFLOADABLE_MODULES = ("token_expert", "code_head", "acoustic_expert", "score_head", VAE, "token_embedding")
INT8_MODULES = ("token_expert", "score_head", "code_head")
RESERVE_BYTES = 0.3 * GIB  # For a prefill chunk, library workspaces and the allocator's slack.
PROCESS_BYTES = 1 * GIB  # Python, torch and heap fragmentation, where device memory is system memory.
PAGED_CACHE_OVERHEAD = 1.07  # A resize copies a few layers at a time, and the plain decode step gathers one.
VAE_TILE_FRAMES = (1024, 512, 256, 128)
VAE_BYTES_PER_FRAME = 6.5 * 2**20  # Of a tile, which every layer holds at once.
UNTILED_BYTES_PER_FRAME = 2.5 * 2**20
MAX_BATCH_SIZE, MAX_CUDA_BATCH_SIZE = 8, 32  # Beyond these, sharing the weights saves little.
MAX_PROMPT_TOKENS = 1024  # The style and lyrics of a long song.

logger = logging.getLogger(__name__)


class SongSize(NamedTuple):
    prefix_tokens: int
    frames: int
    sequence_count: int = 1  # Two with guidance.

    @classmethod
    def get_maximum(cls, job: GenerationJob) -> SongSize:
        score_tokens = 0 if job.request.cot == "off" else job.generation.abc.max_tokens
        sequence_count = 1 if job.request.guidance == 1 else 2
        return cls(MAX_PROMPT_TOKENS + score_tokens, job.generation.semantic.max_tokens, sequence_count)


class MemoryPlanner:
    """Estimates the device memory of one pipeline, in bytes, from a model on the meta device."""

    def __init__(
        self,
        model: YuE2Model,
        device: torch.device,
        dtype: torch.dtype,
        int8: bool,
        vae_bytes: int,
        budget_gib: float | None,
    ) -> None:
        if budget_gib is not None and not 0 < budget_gib < math.inf:
            raise InputError(f"the memory budget must be a positive number of GiB, not {budget_gib}")
        self.device, self.is_cuda, self.has_explicit_budget = device, device.type == "cuda", budget_gib is not None
        rank_count = 1 if self.is_cuda else int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # They share system memory.
        available_bytes = free_bytes(device) / rank_count
        self.budget_bytes = available_bytes if budget_gib is None else budget_gib * GIB
        self.usable_bytes = min(self.budget_bytes, available_bytes)  # A larger budget refuses less, but keeps no more.

        config = model.config
        value_counts = {name: _count_values(model.get_submodule(name)) for name in OFFLOADABLE_MODULES if name != VAE}
        self.module_bytes = {
            name: value_count * (1 if int8 and name in INT8_MODULES else dtype.itemsize)
            for name, value_count in value_counts.items()
        } | {VAE: vae_bytes}
        self.streamed_expert_bytes = self.module_bytes["acoustic_expert"] / config.num_hidden_layers
        self.fixed_bytes = (_count_values(model) - sum(value_counts.values())) * dtype.itemsize + RESERVE_BYTES
        self.fixed_bytes += 0 if self.is_cuda else PROCESS_BYTES
        self.cache_overhead = PAGED_CACHE_OVERHEAD if self.is_cuda else 1
        self.kv_bytes_per_token = get_cache_layout(config, dtype, device).bytes_per_token
        self.flow_bytes_per_frame = 4 * (config.hidden_size + config.intermediate_size) * dtype.itemsize
        self.context_length = min(GenerationConfig.context, config.max_position_embeddings)
        self._has_warned, self._max_song_bytes = False, 0.0

    def count_bytes(self, modules: Collection[str], cache_bytes: float, working_bytes: float = 0) -> float:
        """The total with these modules on the device."""
        weight_bytes = sum(self.module_bytes[name] for name in modules)
        return self.fixed_bytes + weight_bytes + self.cache_overhead * cache_bytes + working_bytes

    def select_resident_modules(
        self, required: Collection[str], optional: Sequence[str], cache_bytes: float, working_bytes: float
    ) -> set[str]:
        """The `required` modules, and in their order the `optional` ones that still fit."""
        if (required_bytes := self.count_bytes(required, cache_bytes, working_bytes)) > self.budget_bytes:
            maximum = _format_gib(max(required_bytes, self._max_song_bytes))
            raise self._create_error(f"this song has outgrown it, and needs up to {maximum}")
        resident = set(required)
        for name in optional:
            if self.count_bytes(resident | {name}, cache_bytes, working_bytes) <= self.usable_bytes:
                resident.add(name)
        return resident

    def validate_job(self, job: GenerationJob) -> None:
        """As `validate_size`, before the score's length is known."""
        maximum = SongSize.get_maximum(job)
        self.validate_size(SongSize(0, job.generation.semantic.min_tokens, maximum.sequence_count), maximum)

    def validate_size(self, minimum: SongSize, maximum: SongSize) -> None:
        """Raise InputError if even `minimum` exceeds the budget, and warn once if `maximum` does."""
        min_bytes, max_bytes = self.estimate_song_bytes(minimum), self.estimate_song_bytes(maximum)
        self._max_song_bytes = max_bytes
        if min_bytes == max_bytes > self.budget_bytes:
            raise self._create_error(f"this song needs {_format_gib(max_bytes)}")
        if min_bytes > self.budget_bytes:
            raise self._create_error(
                f"the shortest song needs {_format_gib(min_bytes)}, and the longest allowed {_format_gib(max_bytes)}"
            )
        if max_bytes > self.budget_bytes and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"warning: the longest song allowed needs {_format_gib(max_bytes)} of memory, but the budget is "
                f"{self.budget_bytes / GIB:.3g} GiB; a song that exceeds it will stop, and report how much it needs"
            )

    def estimate_song_bytes(self, size: SongSize) -> float:
        """The smallest budget for a song of this size: that of its largest stage."""
        prefix_tokens, frames, sequence_count = size
        score_bytes = self.count_bytes(["token_expert", "score_head"], self._estimate_cache_bytes(prefix_tokens))
        cache_bytes = self._estimate_cache_bytes(prefix_tokens + frames)
        code_bytes = self.count_bytes(["token_expert", "code_head"], sequence_count * cache_bytes)
        working_bytes = min(frames, self.context_length // 2) * self.flow_bytes_per_frame
        if self.is_cuda:
            flow_bytes = self.count_bytes([], cache_bytes, working_bytes + self.streamed_expert_bytes)
        else:  # The contiguous cache also holds the frames' own keys and values.
            cache_bytes = self._estimate_cache_bytes(prefix_tokens + 2 * frames)
            flow_bytes = self.count_bytes(["acoustic_expert"], cache_bytes, working_bytes)
        vae_bytes = self.count_bytes([VAE], 0, min(frames, VAE_TILE_FRAMES[-1]) * VAE_BYTES_PER_FRAME)
        return max(score_bytes, code_bytes, flow_bytes, vae_bytes)

    def get_max_batch_size(self, jobs: Sequence[GenerationJob]) -> int:
        """How many of `jobs` fit together, if each is as long as its settings allow."""
        sizes = [SongSize.get_maximum(job) for job in jobs] or [SongSize(0, 0)]
        cache_bytes = max(count * self._estimate_cache_bytes(prefix + frames) for prefix, frames, count in sizes)
        spare_bytes = self.usable_bytes - max(map(self.estimate_song_bytes, sizes))
        if self.is_cuda:  # Both experts stay: on a GPU, reloading one costs more than a larger batch saves.
            spare_bytes -= sum(self.module_bytes.values()) - self.module_bytes["token_expert"]
        batch_size = 1 + int(spare_bytes // (self.cache_overhead * cache_bytes))
        return max(1, min(batch_size, MAX_CUDA_BATCH_SIZE if self.is_cuda else MAX_BATCH_SIZE))

    def select_vae_tile(self, modules: Collection[str], cache_bytes: float = 0, max_frames: int = 1024) -> int:
        """The largest tile, in frames, that fits beside these modules, or else the smallest."""
        spare_bytes = self.usable_bytes - self.count_bytes(modules, cache_bytes)
        sizes = (frames for frames in (max_frames, *VAE_TILE_FRAMES) if frames * VAE_BYTES_PER_FRAME <= spare_bytes)
        return min(max_frames, next(sizes, VAE_TILE_FRAMES[-1]))

    def _estimate_cache_bytes(self, token_count: int) -> int:
        """With a partly filled last page, and on CUDA the null page."""
        return (min(token_count, self.context_length) + PAGE_SIZE * (1 + self.is_cuda)) * self.kv_bytes_per_token

    def _create_error(self, requirement: str) -> InputError:
        budget = f"{self.budget_bytes / GIB:.3g} GiB"
        if self.has_explicit_budget:
            return InputError(
                f"a memory budget of {budget} is too small: {requirement}; "
                "raise --budget (memory_budget_gib), or lower semantic.max_tokens or the batch size"
            )
        return InputError(
            f"only {budget} of memory is free on {self.device}: {requirement}; set --budget to try anyway"
        )


def _count_values(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.state_dict().values())


def _format_gib(byte_count: float) -> str:
    """Rounded up, so that the figure works as a budget."""
    return f"{math.ceil(10 * byte_count / GIB) / 10} GiB"
