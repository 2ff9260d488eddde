"""The tie-adjusted preference S = (W + T/2) / (W + T + L), with cluster-robust intervals (Appendix D.4.4).

An average over pairs of systems weighs the pairs equally, and the answers equally within each pair. Its error is that
of a regression with one mean for each pair, so differences between pairs do not count as noise.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import t

from yue2_base import InputError

Pair = tuple[str, str]

CONFIDENCE = 0.95
CHECKS_TO_PASS = 4 / 5
NEGLIGIBLE = 1e-18  # A variance that is only rounding.


@dataclass(frozen=True)
class Rating:
    """`score` is 1 for the system that was played as A, 0 for B, 0.5 for a tie, and None for "unable to judge"."""

    listener: str
    song: str
    a: str
    b: str
    score: float | None
    criterion: str = "overall"
    batch: str = ""
    is_check: bool = False

    def score_of(self, system: str) -> float | None:
        """The same whichever was played first."""
        return self.score if self.score is None or system == self.a else 1 - self.score


@dataclass(frozen=True)
class Preference:
    """For the first system of each pair. There is no interval from a single cluster, or from answers that all agree."""

    wins: int
    ties: int
    losses: int
    unable: int
    preference: float | None = None
    standard_error: float | None = None
    degrees_of_freedom: int | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None  # Two-sided, against 0.5.


def evaluate(ratings: Iterable[Rating], pairs: Sequence[Pair], two_way: bool = True) -> Preference:
    """One pair, or the average of several, on one criterion. Clusters are listeners, and songs too if `two_way`."""
    places = {frozenset(pair): index for index, pair in enumerate(pairs)}
    if not pairs or len(places) < len(pairs) or any(first == second for first, second in pairs):
        raise InputError("name each pair once, with two different systems")
    mine = [(r, places[key]) for r in ratings if (key := frozenset((r.a, r.b))) in places and not r.is_check]
    if len({rating.criterion for rating, _ in mine}) > 1:
        raise InputError("the ratings must be on one criterion")
    judged = [(rating, place) for rating, place in mine if rating.score is not None]
    pair = np.array([place for _, place in judged], dtype=int)
    scores = np.array([rating.score_of(pairs[place][0]) for rating, place in judged], dtype=float)
    wins, ties, losses = (int(np.sum(scores == score)) for score in (1, 0.5, 0))
    if wins + ties + losses < len(scores):
        raise InputError("a score must be 1, 0.5, 0 or None")
    counts = wins, ties, losses, len(mine) - len(judged)
    sizes = np.bincount(pair, minlength=len(pairs))
    if not sizes.all():
        return Preference(*counts)

    means = np.bincount(pair, scores) / sizes
    preference = float(means.mean())
    influence = (scores - means[pair]) / (sizes[pair] * len(pairs))
    clusterings = [[rating.listener for rating, _ in judged], *[[rating.song for rating, _ in judged]] * two_way]
    freedom = min(len(set(clusters)) for clusters in clusterings) - 1
    if not freedom or not influence.any() or (variance := _variance(influence, clusterings, len(pairs))) < NEGLIGIBLE:
        return Preference(*counts, preference)
    error = variance**0.5
    margin = float(t.ppf((1 + CONFIDENCE) / 2, freedom)) * error
    p_value = 2 * float(t.sf(abs(preference - 0.5) / error, freedom))
    return Preference(*counts, preference, error, freedom, preference - margin, preference + margin, p_value)


def failed_batches(ratings: Sequence[Rating]) -> set[tuple[str, str]]:
    """The listener and name of each batch with fewer than four in five of its hidden checks right.

    The same system on both sides needs a tie. A repeated question needs the listener's first answer.
    """

    def question(rating: Rating) -> Hashable:
        return rating.listener, rating.song, rating.criterion, frozenset((rating.a, rating.b))

    firsts = {question(rating): rating for rating in reversed(ratings) if not rating.is_check}
    passes = defaultdict(list)
    for check in (rating for rating in ratings if rating.is_check):
        if check.a != check.b and question(check) not in firsts:
            raise InputError(
                f"{check.listener}'s check on {check.song} repeats no answer of theirs on {check.criterion}"
            )
        expected = 0.5 if check.a == check.b else firsts[question(check)].score_of(check.a)
        passes[check.listener, check.batch].append(check.score == expected)
    return {batch for batch, each in passes.items() if np.mean(each) < CHECKS_TO_PASS}


def _variance(influence: NDArray[np.float64], clusterings: list[list[str]], means: int) -> float:
    """Two ways: the sum of the two, less what they share. If nothing is left, as may be in a small test, the larger."""
    each = [_cr1(influence, clusters, means) for clusters in clusterings]
    if len(each) == 1:
        return each[0]
    both = sum(each) - _cr1(influence, list(zip(*clusterings, strict=True)), means)
    return both if both > NEGLIGIBLE else max(each)


def _cr1(influence: NDArray[np.float64], clusters: Sequence[Hashable], means: int) -> float:
    numbers = {cluster: number for number, cluster in enumerate(dict.fromkeys(clusters))}
    sums = np.bincount([numbers[cluster] for cluster in clusters], influence)
    groups, answers = len(sums), len(influence)
    return groups / (groups - 1) * (answers - 1) / (answers - means) * float(sums @ sums)
