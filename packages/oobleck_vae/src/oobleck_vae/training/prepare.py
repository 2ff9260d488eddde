"""Recordings into shards. The field "stereo" is int16 (samples, 2)."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oobleck_vae.config import OobleckConfig
from yue2_base.training import shards
from yue2_base.training.sources import Source, find_sources

FIELD = "stereo"
SAMPLE_RATE = OobleckConfig.sample_rate
FULL_SCALE = 2**15


def prepare(recordings: str | Path, output: str | Path, progress: bool = True) -> dict[str, Any]:
    return shards.prepare(find_sources(Path(recordings)), Path(output), {"sample_rate": SAMPLE_RATE}, _song, progress)


def _song(source: Source) -> dict[str, Tensor]:
    from yue2_base.audio import read_blocks  # Training from shards needs no av.

    blocks = list(read_blocks(source.audio, SAMPLE_RATE))
    peak = max(1.0, *(float(np.abs(block).max()) for block in blocks))  # Lossy and resampled files overshoot.
    for index, block in enumerate(blocks):  # One by one, since an hour in float32 takes 1.4 GB.
        blocks[index] = (block.T * (FULL_SCALE / peak)).round().clip(max=FULL_SCALE - 1).astype(np.int16, order="C")
    return {FIELD: torch.from_numpy(np.concatenate(blocks))}
