"""Distances between recordings, given the embeddings of their segments.

- "bpwr", for CLEWS: the mean distance of the ten best pairs of segments, where no segment is used twice. That between
  two segments is their mean squared difference.
- "cosine", for Discogs-VINet: 1 − the cosine of two whole recordings' vectors.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from yue2_base import InputError
from yue2_base.devices import choose_device, exact_inference
from yue2_base.layers import frozen_linear
from yue2_eval.retrieval.embeddings import as_segments

Distance = Literal["bpwr", "cosine"]

BEST_PAIRS = 10
BLOCK = 64  # Recordings. Torch takes minima along a multiple of this ten times faster than along fewer.
BLOCK_SEGMENTS = 1024  # A block of short recordings grows until it has this many.
QUERY_BATCH = 16


class Gallery:
    """Holds each embedding once, in blocks of recordings of the same length."""

    def __init__(self, embeddings: Iterable[Any], distance: Distance = "bpwr", device: str = "auto") -> None:
        if distance not in ("bpwr", "cosine"):
            raise InputError(f"the distance must be bpwr or cosine, not {distance!r}")
        self.distance, self.device = distance, choose_device(device)
        self.dimensions = self.size = 0
        self.blocks: list[tuple[list[int], nn.Module]] = []
        waiting: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for embedding in embeddings:
            segments = self._prepared(embedding, f"recording {self.size} of the gallery")
            alike = waiting[len(segments)]
            alike[self.size] = segments
            self.size += 1
            if len(alike) % BLOCK == 0 and len(alike) * len(segments) >= BLOCK_SEGMENTS:
                self._pack(waiting.pop(len(segments)))
        while waiting:
            self._pack(waiting.popitem()[1])

    def distances(self, embeddings: Sequence[Any]) -> Tensor:
        """(queries, gallery), on the CPU. Memory grows with the queries: give about `QUERY_BATCH` at a time."""
        each = [self._prepared(embedding, "a query") for embedding in embeddings]
        queries = pad_sequence(each, batch_first=True).to(self.device)
        norms = pad_sequence([x.square().sum(-1) for x in each], batch_first=True, padding_value=torch.inf)
        norms = norms.to(self.device)  # The padding is infinitely far from everything.
        with exact_inference(self.device):
            found = queries.new_empty(len(each), self.size)
            for indices, block in self.blocks:
                squares = block(queries).add_(norms[..., None])
                found[:, indices] = best_pairs(squares.unflatten(-1, (-1, len(indices))))
            return found.clamp(min=0).cpu() / (2 if self.distance == "cosine" else self.dimensions)

    def _prepared(self, embedding: Any, name: str) -> Tensor:
        segments = as_segments(embedding, name).cpu()
        self.dimensions = self.dimensions or segments.shape[1]
        if segments.shape[1] != self.dimensions:
            raise InputError(f"{name} has {segments.shape[1]} dimensions, but the gallery has {self.dimensions}")
        if self.distance == "cosine" and len(segments) > 1:
            raise InputError(f"{name} has {len(segments)} segments; cosine compares one vector for each recording")
        return normalize(segments) if self.distance == "cosine" else segments

    def _pack(self, recordings: dict[int, Tensor]) -> None:
        """|x − y|² = |x|² + (−2y)·x + |y|², and the last two terms are a linear layer."""
        segments = torch.stack([*recordings.values()], dim=1).flatten(0, 1).to(self.device)
        self.blocks.append(([*recordings], frozen_linear(-2 * segments, segments.square().sum(-1))))


def best_pairs(distances: Tensor) -> Tensor:
    """(queries, their segments, the recordings' segments, recordings) → (queries, recordings). It uses up its input.

    The recordings come last, so that each step runs along all of them at once.
    """
    queries, rows, columns, recordings = distances.shape
    query = torch.arange(queries, device=distances.device)[:, None]
    recording = torch.arange(recordings, device=distances.device)
    best = []
    for _ in range(min(BEST_PAIRS, rows, columns)):
        least, row = distances.amin(2).min(1)
        column = distances[query, row, :, recording].argmin(-1)
        distances[query, row, :, recording] = distances[query, :, column, recording] = torch.inf
        best.append(least)
    return torch.stack(best).nan_to_num(posinf=torch.nan).nanmean(0)  # A short query runs out of pairs.
