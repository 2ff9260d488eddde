"""The last stage: from latents to audio, one VAE tile at a time."""

import numpy as np
import torch
from numpy.typing import NDArray

from oobleck_vae import OobleckVAE
from yue2.inference import memory
from yue2.inference.session import SongSession
from yue2_base.inference.scheduler import Task

RECEPTIVE_FIELD_FRAMES = 16  # Beyond these, a latent frame no longer affects the audio.


def decode_audio(
    session: SongSession,
    latents: NDArray[np.float32],
    vae: OobleckVAE | None = None,
    tiled: bool = True,
    show_progress: bool = True,
) -> Task[NDArray[np.float32]]:
    """(frames, 64) latents → (samples, 2) audio within ±1, by `vae` or else by the pipeline's."""
    models, frame_count = session.models, len(latents)
    offloader, config = models.offloader, models.vae_config if vae is None else vae.config
    audio = np.empty((config.decoded_samples(frame_count), config.audio_channels), np.float32)
    with session.track_progress("audio", len(audio) / config.sample_rate, "seconds", show_progress) as advance:
        yield from session.wait_for_turn(advance)
        tile_frames = models.memory.select_vae_tile([memory.VAE], offloader.cache_bytes, models.vae_core_frames)
        tile_bytes = min(frame_count, tile_frames) * memory.VAE_BYTES_PER_FRAME
        with offloader.hold_vae(tile_bytes if tiled else frame_count * memory.UNTILED_BYTES_PER_FRAME) as default_vae:
            vae, frames, start = vae or default_vae, torch.from_numpy(latents).T[None], 0
            for block in vae.decode_blocks(frames, tile_frames) if tiled else [vae.decode(frames)]:
                stop = start + block.shape[-1]
                torch.from_numpy(audio[start:stop]).copy_(block[0].T.float().clamp(-1, 1).contiguous())
                advance((stop - start) / config.sample_rate)
                start = stop
                if stop < len(audio) and offloader.can_interleave():
                    yield from session.wait_for_turn(advance)
    return audio
