"""mAP, MRR and Hit@k, from 0 to 1.

A query's source is left out of the gallery, and the other recordings of its work are relevant. In a tie they come
last, so that the order of a table earns nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from yue2_base import InputError
from yue2_eval.retrieval.embeddings import read_embedding
from yue2_eval.retrieval.gallery import QUERY_BATCH, Distance, Gallery

HITS = (1, 5)


@dataclass(frozen=True)
class Recording:
    """`item` is what the embedding function takes. A query's `source` is the id of the recording that it covers."""

    id: str
    item: Any
    work: str
    source: str | None = None


def ranks(relevant: ArrayLike, distances: ArrayLike) -> list[int]:
    """Where the relevant recordings come, counted from 1, with the nearest first."""
    relevant = np.asarray(relevant, dtype=bool)
    return (np.flatnonzero(relevant[np.lexsort((relevant, np.asarray(distances)))]) + 1).tolist()


def scores(queries: Sequence[Sequence[int]]) -> dict[str, float]:
    """The means over queries, each given by its `ranks`. One with none scores zero."""
    precisions = [sum(n / rank for n, rank in enumerate(each, 1)) / max(1, len(each)) for each in queries]
    first = np.array([each[0] if len(each) else np.inf for each in queries])
    hits = {f"hit_at_{k}": float(np.mean(first <= k)) for k in HITS}
    return {"map": float(np.mean(precisions)), "mrr": float(np.mean(1 / first)), **hits}


def without_matches(gallery: Sequence[Recording], queries: Sequence[Recording]) -> list[Recording]:
    """The queries that could find nothing. A source that is not in the gallery, or is of another work, is refused."""
    works: dict[str, set[str]] = {}
    for recording in gallery:
        works.setdefault(recording.work, set()).add(recording.id)
    for query in queries:
        if query.source is not None and query.source not in works.get(query.work, ()):
            raise InputError(f"{query.id}: the gallery has no recording {query.source} of the work {query.work}")
    return [query for query in queries if not works.get(query.work, set()) - {query.source}]


def search(
    gallery: Sequence[Recording],
    queries: Sequence[Recording],
    embed: Callable[[Any], Any] = read_embedding,
    distance: Distance = "bpwr",
    device: str = "auto",
) -> Iterator[list[tuple[Recording, list[int]]]]:
    """Each query with its ranks, a batch at a time."""
    embedded = Gallery((embed(recording.item) for recording in gallery), distance, device)
    ids, works = np.array([each.id for each in gallery]), np.array([each.work for each in gallery])
    for start in range(0, len(queries), QUERY_BATCH):
        batch, found = queries[start : start + QUERY_BATCH], []
        for query, distances in zip(batch, embedded.distances([embed(q.item) for q in batch]).numpy(), strict=True):
            others = ids != query.source
            found.append((query, ranks(works[others] == query.work, distances[others])))
        yield found


def evaluate(
    gallery: Sequence[Recording],
    queries: Sequence[Recording],
    embed: Callable[[Any], Any] = read_embedding,
    distance: Distance = "bpwr",
    device: str = "auto",
) -> dict[str, float]:
    """`embed` turns an item into a vector, or into (segments, dimensions). By default, items are embedding files."""
    if not queries:
        raise InputError("there are no queries")
    if lonely := without_matches(gallery, queries):
        raise InputError(f"{lonely[0].id}: the gallery has no other recording of the work {lonely[0].work}")
    return scores([found for batch in search(gallery, queries, embed, distance, device) for _, found in batch])
