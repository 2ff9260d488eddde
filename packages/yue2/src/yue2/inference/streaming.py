"""Audio while the codes are still being generated. This approximates the flow, which should see the whole song.

Each window is solved like a chunk of a long song. It starts with the last frames of the previous window, which are
fixed so that the audio is continuous, and ends with lookahead frames, which the next window solves again.
"""

from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray

from yue2.inference import flow
from yue2.inference.audio_decoding import RECEPTIVE_FIELD_FRAMES, decode_audio
from yue2.inference.codes import generate_codes
from yue2.inference.job import GenerationState
from yue2.inference.session import SongSession
from yue2.inference.synthesis import FlowSolver, require_codes
from yue2.protocol import GenerationConfig
from yue2.results import SymbolicPlan
from yue2_base.inference.scheduler import Task
from yue2_base.inference.sequence import Sequence

# Users of the released model report that shorter windows dull the sound.
FIRST_WINDOW_FRAMES, WINDOW_FRAMES = 250, 500
MARGIN_FRAMES = 25  # Fixed before a window, and lookahead after it.


def stream_song(
    session: SongSession, generation: GenerationConfig, state: GenerationState
) -> Task[NDArray[np.float32]]:
    """Give a planned `state` its codes and latents. Returns the (samples, 2) audio that `on_audio` got in blocks."""
    assert state.plan
    # The windows need a sequence of their own, because the session's must keep every code.
    with session.models.runner.cache.open_sequence() as sequence:
        stream = AudioStream(session, sequence, state.plan, generation.ode_steps)
        semantic = yield from generate_codes(session, state.plan, generation.semantic, on_codes=stream.process_codes)
    require_codes(semantic.tokens)
    state.semantic, state.latents, state.flow_seconds = semantic, stream.latents.numpy(), stream.flow_seconds
    return np.concatenate(stream.blocks)


class AudioStream:
    def __init__(self, session: SongSession, sequence: Sequence, plan: SymbolicPlan, steps: int) -> None:
        self.session, self.sequence, self.plan, self.steps = session, sequence, plan, steps
        self.max_frames = flow.get_max_chunk_frames(len(plan.prefix), session.models.context_length)
        self.margin = min(
            MARGIN_FRAMES, self.max_frames // 4
        )  # A very long prompt leaves space for small windows only.
        self.latents = torch.empty(0, session.models.model_config.latent_dim)
        self.blocks: list[NDArray[np.float32]] = []
        self.decoded_frames, self.flow_seconds = 0, 0.0

    def process_codes(self, codes: list[int], is_complete: bool) -> Task[None]:
        """Solve and decode each window that these codes fill."""
        while len(self.latents) < len(codes):
            stop = self._get_window_stop()
            if len(codes) < stop + self.margin and not is_complete:
                return
            is_last = is_complete and len(codes) <= stop + self.margin
            yield from self._solve_window(codes[: stop + self.margin], len(codes) if is_last else stop)
            # The audio of the newest frames depends on those that are still to come.
            final_frames = len(self.latents) - (0 if is_last else RECEPTIVE_FIELD_FRAMES)
            if final_frames > self.decoded_frames:
                yield from self._emit_audio(final_frames)

    def _get_window_stop(self) -> int:
        solved_frames = len(self.latents)
        window_frames = WINDOW_FRAMES if solved_frames else FIRST_WINDOW_FRAMES
        if self.session.models.model_config.whole_song_flow:
            window_frames = self.max_frames
        return solved_frames + min(window_frames, self.max_frames - 2 * self.margin)

    def _solve_window(self, codes: list[int], stop: int) -> Task[None]:
        session, prefix, start_time = self.session, self.plan.prefix, perf_counter()
        start = max(0, len(self.latents) - self.margin)
        fixed_start = self.latents[start:]
        noise = flow.sample_noise(len(codes), self.latents.shape[1], self.plan.request.seed)[start:]
        if not self.sequence.token_ids:
            session.models.runner.cache.share_prefix(session.sequence, self.sequence, len(prefix))
        evaluation_count = flow.count_evaluations(self.steps, "midpoint")
        with session.track_progress("latents", evaluation_count, "evaluations", show=False) as advance:
            solver = FlowSolver(session, self.sequence, prefix, self.steps, advance)
            solved = yield from solver.solve_chunk(codes[start:], noise, fixed_start)
        self.latents = torch.cat([self.latents, solved[len(fixed_start) : stop - start]])
        self.flow_seconds += perf_counter() - start_time

    def _emit_audio(self, stop: int) -> Task[None]:
        start, hop = max(0, self.decoded_frames - RECEPTIVE_FIELD_FRAMES), self.session.models.vae_config.hop
        audio = yield from decode_audio(self.session, self.latents[start:].numpy(), show_progress=False)
        self.blocks.append(audio[(self.decoded_frames - start) * hop : (stop - start) * hop])
        self.decoded_frames = stop
        if self.session.context.on_audio:
            self.session.context.on_audio(self.blocks[-1])
