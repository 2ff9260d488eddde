"""The paper's summary indices and Pareto front (appendices A.4 and A.5).

Each metric is standardised over the 15 published systems other than YuE2. The weighted sums are then scaled so that the
17 published settings span 10 to 90. A new system changes neither step, so it may fall outside that range.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, pstdev

from yue2_base.tables import read_table

Metrics = Mapping[str, float]

WEIGHTS = {
    "quality_index": {"songbench_avg": 2 / 3, "songeval_avg": 1 / 3},
    "alignment_index": {"mulan": 1 / 3, "amcaps": 1 / 3, "q3o": 1 / 3},
    "musicality_index": {"songbench_musicality": 2 / 3, "songeval_musicality": 1 / 3},
}
AXES = ("quality_index", "alignment_index")


@cache
def published() -> dict[str, Metrics]:
    """The means of Tables 1 and 2, by system."""
    rows = read_table(Path(__file__).with_name("published.csv"), "system")
    return {row.text("system"): {name: row.number(name) for name in row.cells if name != "system"} for row in rows}


def evaluate(means: Metrics) -> dict[str, float]:
    """Each index for which a system's means have all the metrics."""
    return {name: _index(means, weights) for name, weights in WEIGHTS.items() if weights.keys() <= means.keys()}


def front(systems: Mapping[str, Metrics]) -> list[str]:
    """The systems that no other beats in both quality and alignment."""
    indices = {name: evaluate(means) for name, means in systems.items()}
    points = {name: [each[axis] for axis in AXES] for name, each in indices.items() if each.keys() >= set(AXES)}
    return [name for name, point in points.items() if not any(dominates(other, point) for other in points.values())]


def dominates(one: Sequence[float], other: Sequence[float]) -> bool:
    return one != other and all(mine >= theirs for mine, theirs in zip(one, other, strict=True))


def _index(means: Metrics, weights: Metrics) -> float:
    composites = [_composite(system, weights) for system in published().values()]
    return 10 + 80 * (_composite(means, weights) - min(composites)) / (max(composites) - min(composites))


def _composite(means: Metrics, weights: Metrics) -> float:
    return sum(weight * (means[metric] - _spread(metric)[0]) / _spread(metric)[1] for metric, weight in weights.items())


@cache
def _spread(metric: str) -> tuple[float, float]:
    values = [means[metric] for name, means in published().items() if not name.startswith("YuE2")]
    return fmean(values), pstdev(values)
