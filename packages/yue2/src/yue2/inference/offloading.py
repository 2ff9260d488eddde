"""Loading and offloading the large modules as the memory budget demands.

An offloaded module is read from the checkpoint again when it is next needed, so no value changes.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import torch
from torch import nn

from oobleck_vae import OobleckVAE
from yue2.inference.host_modules import MemoryMappedEmbedding, PinnedEmbedding, StreamedLinear
from yue2.inference.memory import OFFLOADABLE_MODULES, VAE, MemoryPlanner
from yue2.inference.token_decoder import TokenDecoder, get_cache_layout
from yue2.model import YuE2Model
from yue2.weights import released_name
from yue2_base.devices import release_memory
from yue2_base.inference.engine import create_model_runner
from yue2_base.inference.model_runner import ModelRunner

GENERATOR_MODULES = frozenset(OFFLOADABLE_MODULES) - {VAE}
TIMING_KEYS = {"acoustic_expert": "acoustic_seconds", VAE: "vae_seconds"}  # The others count as "mot_seconds".


class WeightOffloader:
    """`model` starts with all of GENERATOR_MODULES unread. The seconds spent on loading accumulate in `timing`."""

    def __init__(
        self,
        model: YuE2Model,
        load_vae: Callable[[], OobleckVAE],
        planner: MemoryPlanner,
        timing: dict[str, float],
        show_progress: bool,
    ) -> None:
        self.model, self.planner, self.timing = model, planner, timing
        self.resident_modules: set[str] = set()
        self.vae: OobleckVAE | None = None
        self._load_vae, self._show_progress = load_vae, show_progress
        self._host_modules: set[str] = set()  # Not resident, but usable from host memory.
        self._pinned_modules: frozenset[str] = frozenset()
        self._latest_modules: Collection[str] = ()
        self._vae_working_bytes: list[float] = []  # Of each decode in progress.

    def create_runner(self) -> ModelRunner:
        """The runner of the token expert. The offloader refers to it weakly, so that dropping it frees both."""
        layout = get_cache_layout(self.model.config, self.model.dtype, self.model.device)
        decoder = TokenDecoder(self.model, self.require_modules)
        runner = create_model_runner(decoder, layout, self._request_cache_memory, self._show_progress)
        self._runner = weakref.proxy(runner)
        return runner

    @property
    def cache_bytes(self) -> int:
        return self._runner.cache.allocated_bytes

    def require_modules(self, names: Collection[str], working_bytes: float = 0) -> None:
        """Make these modules usable, with `working_bytes` free beside them. Others stay as far as they fit."""
        planner, self._latest_modules = self.planner, names
        required = {*names, *([VAE] if self._vae_working_bytes else [])}
        working_bytes += sum(self._vae_working_bytes)
        if (
            planner.count_bytes(required | self.resident_modules, self.cache_bytes, working_bytes)
            > planner.usable_bytes
        ):
            self._runner.cache.release_unused_memory()
        exceeds_memory = planner.count_bytes(required, self.cache_bytes, working_bytes) > planner.usable_bytes
        streams_expert = planner.is_cuda and exceeds_memory and "acoustic_expert" in required
        if streams_expert:
            required.remove("acoustic_expert")
            working_bytes += planner.streamed_expert_bytes
        needs_embedding = "token_expert" in names
        optional = self._list_resident_modules()
        if needs_embedding and "token_embedding" not in self._host_modules:
            optional.append("token_embedding")
        self._set_resident_modules(planner.select_resident_modules(required, optional, self.cache_bytes, working_bytes))
        usable_modules = self.resident_modules | self._host_modules
        if needs_embedding and "token_embedding" not in usable_modules:
            self._keep_embedding_on_host()
        if streams_expert and "acoustic_expert" not in usable_modules:
            self._load_module("acoustic_expert", self._move_linear_to_host)
            self._host_modules.add("acoustic_expert")

    def offload_all_modules(self) -> None:
        self._runner.cache.release_unused_memory()
        self._set_resident_modules(set())

    def pin_generator(self) -> None:
        """Keep the whole generator from now on: the user may change its weights, which reloading would undo."""
        self._set_resident_modules(self.resident_modules | GENERATOR_MODULES)
        self._pinned_modules = GENERATOR_MODULES

    @contextmanager
    def hold_vae(self, working_bytes: float) -> Iterator[OobleckVAE]:
        """Keep the VAE, and count its activations, while other songs run between its tiles."""
        self.require_modules([VAE], working_bytes)
        assert self.vae is not None
        self._vae_working_bytes.append(working_bytes)
        try:
            yield self.vae
        finally:
            self._vae_working_bytes.remove(working_bytes)

    def can_interleave(self, working_bytes: float = 0) -> bool:
        """Whether other songs can decode between units of this work, without reloading an expert each time."""
        working_bytes += sum(self._vae_working_bytes)
        return (
            self.planner.count_bytes(OFFLOADABLE_MODULES, self.cache_bytes, working_bytes) <= self.planner.usable_bytes
        )

    def _request_cache_memory(self, required_bytes: int, preferred_bytes: int) -> int:
        """Beyond `required_bytes`, the cache gets at most half of what is left."""
        planner, working_bytes = self.planner, sum(self._vae_working_bytes)
        required = [VAE] if self._vae_working_bytes else []
        optional = sorted(self._list_resident_modules(), key=lambda name: name not in self._latest_modules)
        self._set_resident_modules(planner.select_resident_modules(required, optional, required_bytes, working_bytes))
        spare_bytes = planner.usable_bytes - planner.count_bytes(self.resident_modules, required_bytes, working_bytes)
        return min(preferred_bytes, required_bytes + max(0, int(spare_bytes / 2)))

    def _list_resident_modules(self) -> list[str]:
        return [name for name in OFFLOADABLE_MODULES if name in self.resident_modules]

    def _set_resident_modules(self, names: set[str]) -> None:
        """Modules are offloaded before others are loaded."""
        names = names | self._pinned_modules
        if names == self.resident_modules:
            return
        offloaded = (self.resident_modules - names) | (self._host_modules & names)
        self.resident_modules &= names
        self._host_modules -= names
        if VAE in offloaded:
            self.vae = None
        if offloaded - {VAE}:
            self._runner.invalidate_weights()
            with torch.inference_mode(False):
                self.model.unload(sorted(offloaded - {VAE}))
        release_memory(self.model.device)
        for name in OFFLOADABLE_MODULES:
            if name in names - self.resident_modules:
                self._load_module(name)
                self.resident_modules.add(name)

    @torch.inference_mode(False)
    def _load_module(self, name: str, on_module: Callable[[str], None] = lambda _: None) -> None:
        start_time = perf_counter()
        if name == VAE:
            self.vae = self._load_vae()
        else:
            label, show_progress = f"load the {name.replace('_', ' ')}", self._show_progress and "expert" in name
            self.model.load(show_progress, sorted(GENERATOR_MODULES - {name}), label, on_module)
        key = TIMING_KEYS.get(name, "mot_seconds")
        self.timing[key] = self.timing.get(key, 0) + perf_counter() - start_time

    def _keep_embedding_on_host(self) -> None:
        model = self.model
        assert model.checkpoint
        read_weight = partial(model.checkpoint.read, released_name("token_embedding.weight"))
        is_cuda = self.planner.is_cuda
        embedding = (
            PinnedEmbedding(read_weight(), model.dtype) if is_cuda else MemoryMappedEmbedding(read_weight, model.dtype)
        )
        model.set_submodule("token_embedding", embedding)
        self._host_modules.add("token_embedding")

    def _move_linear_to_host(self, path: str) -> None:
        if isinstance(layer := self.model.get_submodule(path), nn.Linear):
            self.model.set_submodule(path, StreamedLinear(layer))
