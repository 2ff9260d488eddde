"""Latents as users hold them: frame-first arrays, as in a song's `latent.npy`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from yue2_base import InputError


def as_latent_frames(latents: ArrayLike, latent_dim: int) -> NDArray[np.float32]:
    """Finite float32 (frames, latent_dim), from that shape or from (1, latent_dim, frames)."""
    array = np.asarray(latents)
    frames = array[0].T if array.ndim == 3 and len(array) == 1 else array
    if frames.ndim != 2 or frames.shape[1] != latent_dim or not len(frames) or frames.dtype.kind != "f":
        raise InputError(
            f"latents must be floats of shape (frames, {latent_dim}) or (1, {latent_dim}, frames), "
            f"not {array.dtype} {array.shape}"
        )
    if not np.isfinite(frames).all():
        raise InputError("the latents hold values that are not finite")
    return frames.astype(np.float32)
