"""A whole listening test: every pair of systems on every criterion, and averages over pairs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain

from yue2_base import InputError
from yue2_eval.listening.statistics import Pair, Rating, evaluate, failed_batches
from yue2_eval.results import Result, Table


def summarize(
    ratings: Sequence[Rating], first: Sequence[str] = (), averages: Sequence[str] = (), two_way: bool = True
) -> Result:
    """The systems in `first` lead their pairs; otherwise the one with more rivals does.

    An average is written "X vs Y, X vs Z". By default, each system that has several rivals gets one over them.
    """
    failed = failed_batches(ratings)
    problems = {f"{who} {batch}".strip(): "left out: failed the hidden checks" for who, batch in sorted(failed)}
    groups: dict[str, dict[frozenset[str], list[Rating]]] = defaultdict(lambda: defaultdict(list))
    for rating in ratings:
        if not rating.is_check and (rating.listener, rating.batch) not in failed:
            groups[rating.criterion][frozenset((rating.a, rating.b))].append(rating)
    if not groups:
        raise InputError("no ratings are left without the checks, and the batches that failed them")

    met = {pair for by_pair in groups.values() for pair in by_pair}
    rivals = Counter(chain.from_iterable(met))
    order = [
        *dict.fromkeys([*(_system(name, rivals) for name in first), *sorted(rivals, key=lambda s: (-rivals[s], s))])
    ]
    pairs = [(x, y) for index, x in enumerate(order) for y in order[index + 1 :] if {x, y} in met]
    comparisons = {f"{x} vs {y}": [(x, y)] for x, y in pairs}
    means = {text: _pairs(text, rivals, met) for text in averages} or {
        f"{x} vs its {rivals[x]} rivals": [(x, y) for y in order if {x, y} in met] for x in order if rivals[x] > 1
    }

    tables: list[Table] = []
    summary: dict[str, dict[str, object]] = defaultdict(dict)
    clusters = "listener and song" if two_way else "listener"
    note = f"Ties count half. Intervals are 95%, clustered by {clusters}; p-values test 0.5 and are not adjusted."
    for title, named in (("Pairs", comparisons), ("Averages", means)):
        rows = []
        for criterion, by_pair in groups.items():
            for name, each in named.items():
                if mine := [rating for pair in each for rating in by_pair.get(frozenset(pair), ())]:
                    summary[criterion][name] = values = asdict(evaluate(mine, each, two_way))
                    rows.append({"criterion": criterion, "comparison": name} | values)
        tables += [Table(title, rows, note)] if rows else []
    return Result({"clustered_by": clusters, "criteria": dict(summary)}, tables, problems)


def _system(name: str, systems: Counter[str]) -> str:
    for system in systems:
        if system.casefold() == " ".join(name.casefold().split()):
            return system
    raise InputError(f"there is no system {name.strip()!r}; they are {', '.join(sorted(systems)):.300}")


def _pairs(text: str, systems: Counter[str], met: set[frozenset[str]]) -> list[Pair]:
    pairs = []
    for part in text.split(";" if ";" in text else ","):
        if len(names := re.split(r"\s+vs\.?\s+", part, flags=re.IGNORECASE)) != 2:
            raise InputError(f'write an average like "X vs Y, X vs Z", not {text!r:.80}')
        pairs.append((_system(names[0], systems), _system(names[1], systems)))
        if frozenset(pairs[-1]) not in met:
            raise InputError(f"no ratings compare {part.strip()}")
    return pairs
