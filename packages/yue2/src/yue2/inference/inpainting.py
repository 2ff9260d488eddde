"""New latents and audio for part of a song. The flow fixes the frames around it, and all other samples stay."""

import numpy as np
import torch
from numpy.typing import NDArray

from yue2.inference import flow
from yue2.inference.audio_decoding import RECEPTIVE_FIELD_FRAMES, decode_audio
from yue2.inference.job import ParentSong
from yue2.inference.session import SongSession
from yue2.inference.synthesis import FlowSolver
from yue2.results import SemanticResult
from yue2_base.inference.scheduler import Task

BLEND_FRAMES = 12  # On each side: their codes stay, but their latents may adapt to the new ones.
CONTEXT_FRAMES = 125  # On each side, fixed. With a span of 10 s, the flow's window is as wide as a stream's.
CROSSFADE_SECONDS = 0.1


def get_regenerated_frames(parent: ParentSong, frame_count: int) -> range:
    assert parent.start_frame is not None
    stop = frame_count if parent.stop_frame is None else min(frame_count, parent.stop_frame + BLEND_FRAMES)
    return range(max(0, parent.start_frame - BLEND_FRAMES), stop)


def inpaint_latents(
    session: SongSession, semantic: SemanticResult, steps: int, parent: ParentSong
) -> Task[NDArray[np.float32]]:
    """The parent's (frames, 64) latents, with the regenerated frames solved again in as few windows as fit."""
    config, codes, prefix = session.models.model_config, semantic.tokens, semantic.plan.prefix
    regenerated = get_regenerated_frames(parent, len(codes))
    max_frames = flow.get_max_chunk_frames(len(prefix), session.models.context_length)
    context_frames = max_frames // 2 if config.whole_song_flow else min(CONTEXT_FRAMES, max_frames // 4)
    noise = flow.sample_noise(len(codes), config.latent_dim, semantic.plan.request.seed)
    latents, parent_latents = torch.zeros_like(noise), torch.from_numpy(parent.song.latents)[: len(codes)]
    latents[: len(parent_latents)] = parent_latents
    with session.track_progress("latents", None, "evaluations") as advance:
        solver, start = FlowSolver(session, session.sequence, prefix, steps, advance), regenerated.start
        while start < regenerated.stop:
            first = max(0, start - context_frames)
            window = slice(first, min(len(codes), regenerated.stop + context_frames, first + max_frames))
            fixed_start, fixed_end = latents[first:start], latents[regenerated.stop : window.stop]
            solved = yield from solver.solve_chunk(codes[window], noise[window], fixed_start, fixed_end)
            stop = min(regenerated.stop, window.stop)
            latents[start:stop] = solved[start - first : stop - first]
            start = stop
    return latents.numpy()


def inpaint_audio(session: SongSession, latents: NDArray[np.float32], parent: ParentSong) -> Task[NDArray[np.float32]]:
    """The parent's (samples, 2) audio with the changed part decoded again.

    The crossfades lie where the old and the new latents give the same audio.
    """
    config, parent_audio = session.models.vae_config, parent.song.audio
    regenerated, hop = get_regenerated_frames(parent, len(latents)), config.hop
    start = max(0, regenerated.start - RECEPTIVE_FIELD_FRAMES)
    stop = min(len(latents), regenerated.stop + RECEPTIVE_FIELD_FRAMES)
    halo = min(start, RECEPTIVE_FIELD_FRAMES)
    decoded = yield from decode_audio(session, latents[start - halo : stop + RECEPTIVE_FIELD_FRAMES])
    middle = decoded[halo * hop :][: (stop - start) * hop]
    before, after = parent_audio[: start * hop], parent_audio[stop * hop :] if stop < len(latents) else parent_audio[:0]
    fade_length = round(CROSSFADE_SECONDS * config.sample_rate)
    fade = np.linspace(0, 1, fade_length, dtype=np.float32)[:, None]
    if len(before):
        middle[:fade_length] = (1 - fade) * parent_audio[start * hop :][:fade_length] + fade * middle[:fade_length]
    if len(after):
        middle[-fade_length:] = (1 - fade) * middle[-fade_length:] + fade * parent_audio[: stop * hop][-fade_length:]
    return np.concatenate([before, middle, after])
