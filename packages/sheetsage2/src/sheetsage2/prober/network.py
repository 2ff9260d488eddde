"""The Prober's heads. Most read MERT2's frames; the melody's read a grid of four steps a beat."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sheetsage2.labels import TRACKS
from sheetsage2.prober.config import CLASSES, PULSES, REST, TICKS_PER_FRAME, ProberConfig
from sheetsage2.vocabulary import STEPS_PER_BEAT
from yue2_base.layers import LayerNorm, Linear

SAMPLES_PER_STEP = 3  # At 120 beats a minute, that is every frame.
KERNEL_STEPS = 5


class Head(Linear):
    """It starts at zero, and stays there for as long as its attribute is not annotated."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class Heads(nn.ModuleDict):
    def __init__(self, width: int) -> None:
        sizes = dict.fromkeys(PULSES, TICKS_PER_FRAME) | {name: len(classes) for name, classes in CLASSES.items()}
        sizes |= {"boundary": 1} | dict.fromkeys(TRACKS, REST + 1) | {f"{voice}_onset": 1 for voice in TRACKS}
        super().__init__({name: Head(width, size) for name, size in sizes.items()})

    def on_frames(self, features: Tensor) -> dict[str, Tensor]:
        """(…, frames, hidden) → logits: (…, ticks) of pulses, (…, frames) of boundaries, (…, frames, classes)."""
        events = {name: self[name](features).flatten(-2).float() for name in (*PULSES, "boundary")}
        return events | {name: self[name](features).float() for name in CLASSES}

    def on_steps(self, states: Tensor) -> dict[str, Tensor]:
        """(…, steps, hidden) → each voice's logits: (…, steps, pitches and rest), and (…, steps) of its onsets."""
        onsets = {name: self[name](states).flatten(-2).float() for name in (f"{voice}_onset" for voice in TRACKS)}
        return onsets | {voice: self[voice](states).float() for voice in TRACKS}

    def trained(self) -> set[str]:
        return {name for name, head in self.items() if any(tensor.any() for tensor in head.parameters())}


class GridEncoder(nn.Module):
    """Resamples the frames to the beat grid, where a melody looks the same at any tempo."""

    def __init__(self, config: ProberConfig) -> None:
        super().__init__()
        width, self.frame_rate = config.hidden_size, config.frame_rate
        self.samples = Linear(SAMPLES_PER_STEP * width, width)
        self.place_in_beat = nn.Parameter(torch.zeros(STEPS_PER_BEAT, width))
        self.norms = nn.ModuleList(LayerNorm(width) for _ in range(config.melody_layers))
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, KERNEL_STEPS, padding="same") for _ in self.norms)

    def forward(self, features: Tensor, grid: Tensor) -> Tensor:
        """(frames, hidden), and the (steps + 1,) edges in seconds of whole beats' steps → (steps, hidden)."""
        shares = (torch.arange(SAMPLES_PER_STEP).to(grid) + 0.5) / SAMPLES_PER_STEP
        times = grid[:-1, None] + grid.diff()[:, None] * shares
        x = self.samples(interpolate(features, times * self.frame_rate - 0.5).flatten(1))
        x = x + self.place_in_beat.repeat(len(x) // STEPS_PER_BEAT, 1)
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            x = x + convolution(F.gelu(norm(x)).T).T
        return x


def interpolate(rows: Tensor, positions: Tensor) -> Tensor:
    """(rows, width) at fractional (…) positions → (…, width). The first and last rows hold beyond the ends."""
    positions = positions.clamp(0, len(rows) - 1)
    before, after = (F.embedding(index.long(), rows) for index in (positions.floor(), positions.ceil()))
    return before + (after - before) * positions.frac()[..., None].to(rows)
