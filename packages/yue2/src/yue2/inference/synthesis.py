"""The third stage: from noise to latents along the flow, one frame for each code."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yue2.inference import flow
from yue2.inference.codes import are_ids_below, validate_plan
from yue2.inference.memory import SongSize
from yue2.inference.session import SongSession
from yue2.protocol import GenerationConfig
from yue2.results import SemanticResult
from yue2_base import InputError
from yue2_base.devices import dtype_name
from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.scheduler import Task
from yue2_base.inference.sequence import Sequence


@dataclass
class FlowSolver:
    """Solves chunks of one song, each of which attends only to itself and to `prefix`.

    `advance` counts the evaluations, and `sequence` holds the keys and values of the chunk's tokens.
    """

    session: SongSession
    sequence: Sequence
    prefix: list[int]
    steps: int
    advance: Callable[[float], None]
    # Fixing frames disturbs a solver that remembers its previous step, so callers that fix some use the default.
    method: str = "midpoint"

    def solve_chunk(
        self, codes: list[int], noise: Tensor, fixed_start: Tensor | None = None, fixed_end: Tensor | None = None
    ) -> Task[Tensor]:
        """Float32 (frames, latent_dim) latents on the CPU. The first and the last frames may be fixed."""
        models = self.session.models
        vocabulary = models.model_config.vocabulary
        noise = noise.to(models.device, models.dtype)
        first, last = (noise[:0] if frames is None else frames.to(noise) for frames in (fixed_start, fixed_end))
        free = slice(len(first), len(noise) - len(last))

        def fix_frames(z: Tensor, t: float) -> Tensor:
            """Put the fixed frames where the flow from their noise would be at time t."""
            before, after = (1 - t) * first + t * noise[: free.start], (1 - t) * last + t * noise[free.stop :]
            return torch.cat([before, z[free], after])

        yield from self.session.wait_for_turn(self.advance)
        token_ids = [*self.prefix, *(vocabulary.codes[code] for code in codes), vocabulary.music_end]
        yield Prefill(self.sequence, token_ids, on_chunk=lambda: self.advance(0))
        z = yield from flow.solve_ode(lambda z, t: self._evaluate(fix_frames(z, t), t), noise, self.steps, self.method)
        return self._require_finite(fix_frames(z, 0).float().cpu())

    def _evaluate(self, z: Tensor, t: float) -> Task[Tensor]:
        models, start = self.session.models, len(self.sequence)
        offloader, slot_count = models.offloader, len(z) + 2
        working_bytes = slot_count * models.memory.flow_bytes_per_frame
        if offloader.can_interleave(working_bytes):
            yield from self.session.wait_for_turn(self.advance)
        models.runner.cache.reserve(self.sequence, slot_count, is_temporary=True)
        offloader.require_modules(["acoustic_expert"], working_bytes)
        velocity = models.runner.run_forward(
            "flow", lambda context: offloader.model.compute_velocity(z, t, start, context), self.sequence
        )
        self.advance(1)
        return self._require_finite(velocity) if velocity.is_cpu else velocity  # A GPU would have to synchronize.

    def _require_finite(self, latents: Tensor) -> Tensor:
        if not latents.isfinite().all():
            raise InputError(
                f"the latents are not finite (dtype={dtype_name(self.session.models.dtype)}); "
                "use dtype bfloat16 or float32, or verify the checkpoint"
            )
        return latents


def synthesize_latents(
    session: SongSession, semantic: SemanticResult, generation: GenerationConfig
) -> Task[NDArray[np.float32]]:
    """The (frames, latent_dim) latents of the codes. A song too long for the context is solved in chunks."""
    if not isinstance(semantic, SemanticResult):
        raise TypeError(f"expected the SemanticResult of generate_semantic, not {type(semantic).__name__}")
    models, plan, codes = session.models, semantic.plan, semantic.tokens
    validate_plan(models, plan)
    require_codes(codes)
    if not are_ids_below(codes, models.model_config.codebook_size):
        raise InputError(f"codes must be whole numbers from 0 to {models.model_config.codebook_size - 1}")
    size = SongSize(len(plan.prefix), len(codes))
    models.memory.validate_size(size, size)

    noise = flow.sample_noise(len(codes), models.model_config.latent_dim, plan.request.seed)
    chunks = flow.split_into_chunks(len(codes), len(plan.prefix), models.context_length)
    evaluation_count = len(chunks) * flow.count_evaluations(generation.ode_steps, generation.ode_method)
    latents = torch.empty_like(noise)
    with session.track_progress("latents", evaluation_count, "evaluations") as advance:
        solver = FlowSolver(
            session, session.sequence, plan.prefix, generation.ode_steps, advance, generation.ode_method
        )
        for chunk in chunks:
            latents[chunk] = yield from solver.solve_chunk(codes[chunk], noise[chunk])
    return latents.numpy()


def require_codes(codes: list[int]) -> None:
    if not len(codes):
        raise InputError("the song ended before its first code; raise min_tokens or try another seed")
