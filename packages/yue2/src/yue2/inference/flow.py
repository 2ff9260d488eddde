"""The flow's ODE solvers, its noise, and the chunks of a song that is too long for the context."""

from collections.abc import Callable

import torch
from torch import Tensor

from yue2_base.inference.scheduler import Task

# A chunk needs a code and a slot for each frame, and besides those MUSIC_END and the two empty slots.
CHUNK_OVERHEAD = 3
SMALLEST_CHUNK = CHUNK_OVERHEAD + 2


def solve_ode(
    velocity: Callable[[Tensor, float], Task[Tensor]], noise: Tensor, steps: int, method: str
) -> Task[Tensor]:
    """Integrate dz/dt = velocity(z, t) from t = 1 to t = 0.

    The released midpoint rule evaluates twice in each step. After its first step, Adams–Bashforth ("ab2")
    extrapolates the velocity at the midpoint from that of the previous step, and so evaluates once.
    """
    z, h, previous = noise, 1 / steps, None
    for step in range(steps):
        t = 1 - step * h
        current = yield from velocity(z, t)
        if previous is None:
            midpoint = yield from velocity(z - h / 2 * current, t - h / 2)
        else:
            midpoint = current + (current - previous) / 2
        z, previous = z - h * midpoint, current if method == "ab2" else None
    return z


def count_evaluations(steps: int, method: str) -> int:
    return steps + 1 if method == "ab2" else 2 * steps


def get_max_chunk_frames(prefix_length: int, context_length: int) -> int:
    """The most frames whose codes and slots fit the context together."""
    return (context_length - prefix_length - CHUNK_OVERHEAD) // 2


def split_into_chunks(frame_count: int, prefix_length: int, context_length: int) -> list[slice]:
    size = get_max_chunk_frames(prefix_length, context_length)
    return [slice(start, min(start + size, frame_count)) for start in range(0, frame_count, size)]


def sample_noise(frame_count: int, latent_dim: int, seed: int) -> Tensor:
    """Sampled on the CPU, so that it is the same on every device."""
    return torch.randn(frame_count, latent_dim, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))
