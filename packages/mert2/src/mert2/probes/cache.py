"""Frozen features on disk, a file for each recording, so that the encoder hears it only once."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load
from torch import Tensor

from mert2.features import Embedder
from mert2.model import MERT2
from yue2_base import commands
from yue2_base.checkpoints import write_tensors


class FeatureCache:
    """`settings` are whatever else changes the features: the model's digests and its precision."""

    def __init__(self, folder: Path, pool: bool, excerpt_seconds: float, settings: dict[str, Any]) -> None:
        self.folder, self.pool, self.excerpt_seconds, self.settings = folder, pool, excerpt_seconds, settings

    def fill(
        self, encoder: MERT2, recordings: Sequence[Path], layers: Sequence[int], progress: bool
    ) -> Iterator[tuple[Path, Exception]]:
        """Extract what is missing. Yields each bad recording with its error."""
        missing = [path for path in recordings if not self._stored(path).issuperset(map(str, layers))]
        if not missing:
            return
        del encoder.layers[max(layers) :]
        encoder.load(progress)
        # The means of the layers on the way cost next to nothing, and the next probe may want one.
        embedder = Embedder(encoder, range(max(layers) + 1) if self.pool else layers, self.pool, self.excerpt_seconds)
        with commands.progress("embed", len(missing), "recordings", progress) as advance:
            for path, features in zip(missing, embedder.run(missing), strict=True):
                if isinstance(features, Exception):
                    yield path, features
                else:
                    new = {str(layer): x[None] if self.pool else x.half() for layer, x in features.items()}
                    with FileLock(self.folder / ".lock"):  # Another probe may be adding other layers.
                        earlier = load(self._file(path).read_bytes()) if self._stored(path) else {}
                        write_tensors(self._file(path), earlier | new, {})
                advance(1)

    def read(self, recording: Path, layers: Sequence[int]) -> Tensor:
        """(frames, layers × width)."""
        with safe_open(self._file(recording), "pt") as file:
            return torch.cat([file.get_tensor(str(layer)) for layer in layers], dim=1)

    def _stored(self, recording: Path) -> set[str]:
        try:
            with safe_open(self._file(recording), "pt") as file:
                return set(file.keys())
        except FileNotFoundError, SafetensorError:
            return set()

    def _file(self, recording: Path) -> Path:
        status = recording.stat()  # Hashing a benchmark's audio would take longer than the probe.
        origin = [str(recording.resolve()), status.st_size, status.st_mtime_ns, self.pool, self.excerpt_seconds]
        return self.folder / f"{hashlib.sha256(json.dumps([origin, self.settings]).encode()).hexdigest()}.safetensors"
