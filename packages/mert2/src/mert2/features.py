"""Features of whole recordings: long ones are cut into pieces, and short ones share a pass."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from mert2.recording import Recording, Source
from yue2_base import InputError
from yue2_base.devices import exact_inference

if TYPE_CHECKING:
    from mert2.model import MERT2

Features = dict[int, Tensor]

# Padding included. A CPU's products are at full speed by here, and more padding would only cost.
CPU_BATCH_FRAMES, BATCH_FRAMES = 1024, 18_000


@dataclass
class Job:
    """One recording on its way through the batches."""

    name: str = ""
    frames: int = 0
    done: int = 0
    features: Features = field(default_factory=dict)
    error: InputError | None = None


class Piece(NamedTuple):
    job: Job
    frames: range
    waveform: Tensor


class Embedder:
    """The arguments are those of `MERT2.embed`."""

    def __init__(
        self, model: MERT2, layers: int | Iterable[int] | str | None, pool: bool, window_seconds: float | None
    ) -> None:
        config = model.config
        self.model, self.pool, self.layers = model, pool, layer_numbers(layers, config.num_hidden_layers)
        self.window_seconds = float(config.context_seconds if window_seconds is None else window_seconds)
        if not 1 <= self.window_seconds < inf:
            raise InputError(f"the window must be at least 1 second, not {window_seconds}")

    def run(
        self,
        recordings: Iterable[Source],
        sampling_rate: int | None = None,
        on_seconds: Callable[[float], None] = lambda _: None,
    ) -> Iterator[Features | InputError]:
        jobs: deque[Job] = deque()
        for batch in self._batches(self._pieces(recordings, sampling_rate, jobs)):
            if batch:
                self._encode(batch)
                on_seconds(sum(len(piece.frames) for piece in batch) / self.model.config.frame_rate)
            while jobs and jobs[0].done == jobs[0].frames:
                job = jobs.popleft()
                yield job.error or job.features

    def _pieces(self, recordings: Iterable[Source], sampling_rate: int | None, jobs: deque[Job]) -> Iterator[Piece]:
        config = self.model.config
        for source in recordings:
            try:
                recording = Recording(source, config, sampling_rate)
            except InputError as error:
                jobs.append(Job(error=error))
                continue
            with recording:
                job = Job(recording.name, recording.samples // config.frame_samples)
                shape = (config.hidden_size,) if self.pool else (job.frames, config.hidden_size)
                job.features = {layer: (torch.zeros if self.pool else torch.empty)(shape) for layer in self.layers}
                jobs.append(job)
                for frames, waveform in recording.pieces(self.window_seconds):
                    yield Piece(job, frames, waveform)

    def _batches(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        limit = CPU_BATCH_FRAMES if self.model.device.type == "cpu" else BATCH_FRAMES
        batch: list[Piece] = []
        for piece in pieces:
            if (len(batch) + 1) * max(len(each.frames) for each in (*batch, piece)) > limit:
                yield batch
                batch = []
            batch.append(piece)
        yield batch

    def _encode(self, batch: list[Piece]) -> None:
        with exact_inference(self.model.device):
            states = islice(self.model.states([piece.waveform for piece in batch]), self.layers[-1] + 1)
            for layer, state in enumerate(states):
                if layer in self.layers:
                    for piece, row in zip(batch, state, strict=True):
                        self._store(piece, layer, row[: len(piece.frames)])
        for piece in batch:
            piece.job.done += len(piece.frames)

    def _store(self, piece: Piece, layer: int, frames: Tensor) -> None:
        job = piece.job
        if not frames.sum().isfinite():
            job.error = InputError(f"the features of {job.name} are not finite: it is far too loud, or overflows dtype")
        elif self.pool:
            job.features[layer] += frames.sum(0).cpu() / job.frames
        else:
            job.features[layer][piece.frames.start : piece.frames.stop] = frames


def layer_numbers(layers: int | Iterable[int] | str | None, deepest: int) -> list[int]:
    if isinstance(layers, str) and layers == "all":
        return list(range(1, deepest + 1))
    chosen: list[Any] = [deepest] if layers is None else list(layers) if isinstance(layers, Iterable) else [layers]
    if not chosen or not all(isinstance(layer, Integral) and layer in range(deepest + 1) for layer in chosen):
        raise InputError(f'layers must be "all", or numbers from 0 to {deepest}, not {layers!r}')
    return sorted(set(map(int, chosen)))
