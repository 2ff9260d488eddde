"""A loss that asks each frame of the memory for what the decoder will look up there. It is not in the paper.

Next-token loss reaches a frame only through attention, which at first looks nowhere. These heads are not exported.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sheetsage2.config import SheetSage2Config
from sheetsage2.labels import Labels
from sheetsage2.training.prober_targets import UNKNOWN, Array, classes_at
from sheetsage2.vocabulary import CHORDS, PITCHES, STEPS_PER_BEAT
from yue2_base.layers import Linear

# Each fact's classes, beside the frame's own number. The last class stands for all larger values too.
CLASSES = {
    "step": STEPS_PER_BEAT,  # Within the beat.
    "pace": 40,  # Frames to a beat.
    "count": 12,  # Beats since the barline.
    "bar": 13,  # Beats to a bar.
    "chord": len(CHORDS),
    "pitch": 2 * PITCHES + 1,  # As in the vocabulary, and then a rest.
    "age": 8,  # Frames since the note began.
    "length": 17,  # Of the note, in steps.
}


def frame_facts(config: SheetSage2Config, labels: Labels, start: float) -> Tensor:
    """(frames, 1 + facts) classes for the window at `start` seconds, `UNKNOWN` where the labels do not tell."""
    rate, numbers = config.backbone_config.frame_rate, np.arange(config.window_frames)
    times = start + (numbers + 0.5) / rate
    facts = {name: np.full(len(times), UNKNOWN) for name in CLASSES}
    facts["chord"] = classes_at(labels.chords or (), CHORDS, times)
    beats = np.array(labels.beats or ())
    beats = np.append(beats, 2 * beats[-1] - beats[-2])  # The last beat lasts as long as the one before.
    inside = np.flatnonzero((beats[0] <= times) & (times < beats[-1]))
    beat = np.searchsorted(beats, times[inside], "right") - 1
    period = beats[beat + 1] - beats[beat]
    facts["step"][inside] = (times[inside] - beats[beat]) / period * STEPS_PER_BEAT
    facts["pace"][inside] = np.round(period * rate)
    if labels.counts:
        counts = np.array([(number - 1, meter.numerator) for number, meter in labels.counts])
        facts["count"][inside], facts["bar"][inside] = counts[beat].T
    if labels.vocal is not None and labels.instrumental is not None:
        facts["pitch"][:] = 2 * PITCHES
    for onset, end, pitch, track in (*(labels.instrumental or ()), *(labels.vocal or ())):
        if onset <= times[-1] and times[0] < end:
            held = slice(*np.searchsorted(times, [onset, end]))
            facts["pitch"][held], facts["age"][held] = track * PITCHES + pitch, (times[held] - onset) * rate
            facts["length"][held] = round(_beats_in(beats, onset, end) * STEPS_PER_BEAT)
    return torch.from_numpy(np.stack([numbers, *(facts[n].clip(max=size - 1) for n, size in CLASSES.items())], 1))


def _beats_in(beats: Array, start: float, end: float) -> float:
    first, last = np.interp([start, end], beats, np.arange(len(beats)))
    return float(last - first)


class FactHeads(nn.ModuleDict):
    def __init__(self, config: SheetSage2Config) -> None:
        sizes = {"number": config.window_frames, **CLASSES}
        super().__init__({name: Linear(config.hidden_size, size) for name, size in sizes.items()})

    def forward(self, memory: Tensor, facts: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """For each fact, the sum of the cross-entropies and the number of frames that know it."""
        frames, columns = memory.flatten(0, 1), facts.flatten(0, 1).T
        return {
            name: (F.cross_entropy(head(frames), true, ignore_index=UNKNOWN, reduction="sum"), (true != UNKNOWN).sum())
            for (name, head), true in zip(self.items(), columns, strict=True)
        }
