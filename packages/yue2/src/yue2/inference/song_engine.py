"""The state machine of a song, as tasks for the shared engine, and the drivers that run them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray

from oobleck_vae import OobleckVAE
from yue2.inference import audio_decoding, codes, inpainting, planning, streaming, synthesis
from yue2.inference.job import GenerationJob, GenerationState, Stage
from yue2.inference.loader import ModelBundle
from yue2.inference.request_context import RequestContext
from yue2.inference.session import SongSession
from yue2.protocol import FRAME_RATE, GenerationConfig, Sampling
from yue2.results import SemanticResult, SongResult, SymbolicPlan
from yue2.storage import identity
from yue2_base import InputError, commands
from yue2_base.inference.engine import Engine, Outcome
from yue2_base.inference.scheduler import Task as Task, WorkUnit


class SongEngine:
    """Runs generation tasks on one `ModelBundle`. Only one driver (`run`, `stream`, `run_batch`) runs at a time."""

    def __init__(self, models: ModelBundle) -> None:
        self.models = models
        self._retained_session: tuple[SymbolicPlan, SongSession] | None = None
        self._is_running_batch = False

    def validate_job(self, job: GenerationJob, check_prompt_length: bool = True) -> None:
        """Raise InputError if `job` is known to fail. No weights are loaded, and any thread may call this.

        A batch passes `check_prompt_length=False`, so that an overlong prompt fails only its own task.
        """
        if job.parent:
            job.parent.validate_weights(self.models.weights)
        seconds = job.controls.seconds
        if seconds and seconds * FRAME_RATE > self.models.get_remaining_tokens(job.request):
            raise InputError(f"seconds={seconds:g} exceeds the context length of {self.models.context_length:,} tokens")
        self.models.memory.validate_job(job)
        if check_prompt_length:
            self.models.get_remaining_tokens(job.request)

    def get_max_batch_size(self, jobs: Sequence[GenerationJob]) -> int:
        """Return how many of `jobs` fit in the memory budget together, at their maximum lengths."""
        return self.models.memory.get_max_batch_size(jobs)

    def close(self) -> None:
        """Free the sequence that was retained for the next stage call. The engine remains usable."""
        if self._retained_session:
            self._retained_session[1].close()
            self._retained_session = None

    # Tasks

    def generate_song(self, job: GenerationJob, state: GenerationState, context: RequestContext) -> Task[SongResult]:
        """Run the stages that `state` lacks. Each result is stored in `state`, then `context.on_stage` is called."""
        start_time, models = perf_counter(), self.models
        inpainted_parent = job.parent if job.parent and job.parent.retains_frames else None
        audio, stage_seconds = None, {}
        with closing(self._open_session(context)) as session:
            while audio is None:
                stage, stage_start_time = state.next_stage, perf_counter()
                if state.plan:
                    context.progress.get_score = partial(str, state.plan.abc or "")
                match stage:
                    case Stage.PLAN:
                        state.plan = yield from planning.plan_job(session, job)
                    case Stage.CODES if job.streamed and not inpainted_parent:
                        audio = yield from streaming.stream_song(session, job.generation, state)
                    case Stage.CODES:
                        assert state.plan
                        state.semantic = yield from codes.generate_job_codes(session, job, state.plan)
                    case Stage.LATENTS:
                        assert state.semantic
                        state.latents = yield from (
                            inpainting.inpaint_latents(
                                session, state.semantic, job.generation.ode_steps, inpainted_parent
                            )
                            if inpainted_parent
                            else synthesis.synthesize_latents(session, state.semantic, job.generation)
                        )
                        state.flow_seconds = perf_counter() - stage_start_time
                    case Stage.AUDIO:
                        assert state.latents is not None
                        session.close()
                        audio = yield from (
                            inpainting.inpaint_audio(session, state.latents, inpainted_parent)
                            if inpainted_parent
                            else audio_decoding.decode_audio(session, state.latents)
                        )
                stage_seconds[stage] = perf_counter() - stage_start_time
                if context.on_stage and stage is not Stage.AUDIO:
                    context.on_stage()

        assert state.semantic
        assert state.latents is not None
        timing = {
            "abc": state.semantic.plan.timing,
            "semantic": state.semantic.timing,
            "nar_seconds": state.flow_seconds,
            "vae_seconds": stage_seconds.get(Stage.AUDIO, 0.0),
            "execution": models.runner.execution_mode,  # After any fallback, the flow's included.
            "load": dict(models.load_timing),
            "e2e_seconds": perf_counter() - start_time,
        }
        config = models.build_song_config(job)
        return SongResult(
            audio=audio,
            sample_rate=models.vae_config.sample_rate,
            semantic=state.semantic,
            latents=state.latents,
            config=config,
            weights=models.weights,
            timing=timing,
            request_identity=identity({"request": job.request.to_dict(), "config": config, "weights": models.weights}),
        )

    def plan(self, job: GenerationJob, context: RequestContext) -> Task[SymbolicPlan]:
        """Generate or validate the score, and apply the job's controls."""
        return self._run_stage(context, None, lambda session: planning.plan_job(session, job))

    def generate_codes(self, plan: SymbolicPlan, sampling: Sampling, context: RequestContext) -> Task[SemanticResult]:
        """Generate the semantic codes of `plan`."""
        return self._run_stage(context, plan, lambda session: codes.generate_codes(session, plan, sampling))

    def synthesize_latents(
        self, semantic: SemanticResult, generation: GenerationConfig, context: RequestContext
    ) -> Task[NDArray[np.float32]]:
        """Solve the flow for the (frames, 64) latents of `semantic`."""
        plan = getattr(semantic, "plan", None)
        return self._run_stage(
            context, plan, lambda session: synthesis.synthesize_latents(session, semantic, generation)
        )

    def decode_audio(
        self, latents: NDArray[np.float32], context: RequestContext, vae: OobleckVAE | None = None, tiled: bool = True
    ) -> Task[NDArray[np.float32]]:
        """Decode (frames, 64) latents to (samples, 2) audio, with `vae` or by default the bundle's VAE."""
        return audio_decoding.decode_audio(SongSession(self.models, context), latents, vae, tiled)

    def call[T](self, function: Callable[[], T]) -> Task[T]:
        """Run `function` as one unit of work, with exclusive use of the device."""
        yield WorkUnit()
        return function()

    def call_in_background[T](self, function: Callable[[], T]) -> Task[T]:
        """Run host work, such as encoding a file, in a thread, so that a GPU stays busy with the other songs."""
        if self.models.device.type == "cpu":
            return function()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(function)
            yield future
            return future.result()

    # Drivers

    def run[T](self, task: Task[T]) -> T:
        """Run `task` alone, and return its result or raise its exception."""
        ((_, result),) = [outcome for outcomes in self._iterate_steps(task) for outcome in outcomes]
        return result

    def stream(self, job: GenerationJob, context: RequestContext) -> Iterator[NDArray[np.float32]]:
        """Run `job` as a streamed job, and yield its (samples, 2) audio blocks."""
        blocks: deque[NDArray[np.float32]] = deque()
        context = replace(context, on_audio=blocks.append)
        with closing(
            self._iterate_steps(self.generate_song(replace(job, streamed=True), GenerationState(), context))
        ) as steps:
            for _ in steps:
                while blocks:
                    yield blocks.popleft()

    def run_batch[T](
        self, tasks: Iterable[Task[T] | None], max_batch_size: int
    ) -> Generator[tuple[int, T | Exception]]:
        """Run `tasks` with continuous batching, with at most `max_batch_size` active at once.

        Yields each task's index and its result or exception, in order of completion. A None item, which takes no
        index, means that no task is available: `tasks` is polled again after the next step, and the batch ends if
        no task is active.
        """
        engine, reported_count = Engine(self.models.runner), 0
        self._is_running_batch = True
        try:
            with (
                commands.progress("all songs", None, "tokens", self.models.progress) as advance,
                closing(engine.iterate_steps(tasks, max_batch_size)) as steps,
            ):
                for outcomes in steps:
                    advance(engine.sampled_token_count - reported_count)
                    reported_count = engine.sampled_token_count
                    for index, outcome in outcomes:
                        yield index, self._explain_error(outcome) if isinstance(outcome, Exception) else outcome
        finally:
            self._is_running_batch = False

    def _iterate_steps[T](self, task: Task[T]) -> Generator[list[Outcome]]:
        """Run one task, and raise its exception."""
        with closing(Engine(self.models.runner).iterate_steps([task], 1)) as steps:
            for outcomes in steps:
                for _, outcome in outcomes:
                    if isinstance(outcome, Exception):
                        raise self._explain_error(outcome)
                yield outcomes

    def _explain_error(self, error: Exception) -> Exception:
        """Torch's out-of-memory message does not name the settings that can prevent it."""
        if not isinstance(error, torch.OutOfMemoryError):
            return error
        explained_error = torch.OutOfMemoryError(
            f"{self.models.device} ran out of memory within a budget of {self.models.memory_budget_gib:.3g} GiB; "
            f"lower --budget (memory_budget_gib) or the batch size: {commands.describe(error)}"
        )
        explained_error.__cause__ = error
        return explained_error

    def _run_stage[T](
        self, context: RequestContext, plan: SymbolicPlan | None, run_stage: Callable[[SongSession], Task[T]]
    ) -> Task[T]:
        """Run one stage, and retain its sequence for the next stage call with the same plan."""
        session = self._open_session(context, plan)
        try:
            result = yield from run_stage(session)
            if not self._is_running_batch:  # In a batch, the memory is needed for the next task.
                self._retained_session = result if isinstance(result, SymbolicPlan) else plan, session  # type: ignore[assignment]
            return result
        finally:
            if not self._retained_session:
                session.close()

    def _open_session(self, context: RequestContext, plan: SymbolicPlan | None = None) -> SongSession:
        """Reuse the retained sequence only if it was built for this `plan` object, and otherwise free it.

        In half precision, a cache from another request changes rounding, so the output would depend on call order.
        """
        if not self._retained_session or self._retained_session[0] is not plan:
            self.close()
            return SongSession(self.models, context)
        (_, session), self._retained_session = self._retained_session, None
        session.context = context
        return session
