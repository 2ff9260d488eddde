"""Choosing one of a prompt's candidates (appendix A.3). Each function takes their metrics, and returns an index."""

from collections.abc import Sequence

from yue2_base import InputError
from yue2_eval.indices import Metrics, dominates

MARGIN = 0.10
BEST_OF_METRICS = ("songbench_musicality", "q3o", "per")


def lowest_per(candidates: Sequence[Metrics]) -> int:
    """The standard comparison. The first wins a tie."""
    _require(candidates, ["per"])
    return min(range(len(candidates)), key=lambda index: candidates[index]["per"])


def best_of(candidates: Sequence[Metrics], metrics: Sequence[str] = BEST_OF_METRICS) -> int:
    """Of those that none dominates: near the best musicality, then near the best Q3O, then the lowest PER.

    Other `metrics` are taken in the same way: near the best of each in turn, and the best of the last.
    """
    _require(candidates, metrics)
    points = [tuple(-each[name] if name == "per" else each[name] for name in metrics) for each in candidates]
    kept = [index for index, point in enumerate(points) if not any(dominates(other, point) for other in points)]
    for axis in range(len(metrics) - 1):
        best = max(points[index][axis] for index in kept)
        kept = [index for index in kept if round(best - points[index][axis], 9) <= MARGIN]
    return max(kept, key=lambda index: points[index][-1])


def _require(candidates: Sequence[Metrics], metrics: Sequence[str]) -> None:
    if not candidates or not all(metric in each for each in candidates for metric in metrics):
        raise InputError(f"choosing needs at least one candidate, and for each: {', '.join(metrics)}")
