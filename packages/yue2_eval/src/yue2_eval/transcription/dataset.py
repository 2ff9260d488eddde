"""A data set's estimates against its references."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from yue2_base import InputError, commands
from yue2_eval.results import Result, Table
from yue2_eval.songs import folded
from yue2_eval.transcription.annotations import Task
from yue2_eval.transcription.metrics import NAMES, Weighted, evaluate, pool
from yue2_eval.transcription.tracks import Track

Reader = Callable[[Track, Task], Any | None]


def pair_up(references: Mapping[str, Track], estimates: Mapping[str, Track]) -> dict[str, tuple[Track, Track]]:
    """Each reference with the estimate of its name, in any letter case, or with an empty one."""
    by_name = {folded(name): track for name, track in estimates.items()} | dict(estimates)
    pairs = {
        name: (track, by_name.get(name) or by_name.get(folded(name), Track())) for name, track in references.items()
    }
    if not any(estimate.files for _, estimate in pairs.values()):
        raise InputError(
            f"no track has both a reference, such as {min(references)}, and an estimate, such as {min(estimates)}"
        )
    return pairs


def score_tracks(
    pairs: Mapping[str, tuple[Track, Track]],
    task: Task | None = None,
    read_reference: Reader = Track.read,
    read_estimate: Reader = Track.read,
    progress: bool = False,
) -> Result:
    """By default on every task that a reference has. An estimate that is missing or unreadable scores zero."""
    tracks: dict[str, dict[str, Weighted]] = {name: {} for name in pairs}
    faults: list[tuple[str, str]] = []
    with commands.progress("transcription", len(pairs), "tracks", progress) as advance:
        for name, (reference, estimate) in pairs.items():
            for each in [task] if task else reference.tasks:
                if (true := read_reference(reference, each)) is None:
                    continue
                try:
                    if (estimated := read_estimate(estimate, each)) is None:
                        raise InputError(f"no {each} estimate" if estimate.files else "no estimate")
                except InputError as error:
                    estimated = None
                    faults.append((name, commands.describe(error)))
                try:
                    tracks[name] |= evaluate(each, true, estimated)
                except InputError as error:
                    raise InputError(f"{name}, {each}: {error}") from None
            advance(1)

    counts = Counter(score for scores in tracks.values() for score in scores)
    if not counts:
        raise InputError(f"the references have no {task} annotations")
    if len(faults) == sum(counts[names[0]] for names in NAMES.values()):
        raise InputError("nothing could be scored; {}: {}".format(*faults[0]))
    problems: dict[str, str] = {}
    for name, fault in dict.fromkeys(faults):
        problems[name] = f"{problems[name]}; {fault}" if name in problems else f"scored as zero: {fault}"

    pooled = pool(tracks.values())
    pooled = {score: pooled[score] for names in NAMES.values() for score in names if score in pooled}
    totals = [{"score": score, "value": value, "tracks": counts[score]} for score, value in pooled.items()]
    rows = [{"track": name} | {key: value.score for key, value in scores.items()} for name, scores in tracks.items()]
    note = "From 0 to 1. Chords are weighted by each reference's span; section frames and boundaries are pooled."
    summary = pooled | {"tracks": {score: counts[score] for score in pooled}}
    return Result(summary, [Table("Scores", totals, note), Table("Tracks", rows)], problems)
