"""From each song's values to a system's means, and on to a table beside the published systems."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from yue2_eval import indices, selection
from yue2_eval.indices import Metrics
from yue2_eval.results import Table, Values
from yue2_eval.songs import Song, by_prompt

Prompts = Sequence[Sequence[Values]]  # For each prompt, the values of each of its candidates.
COUNTS = ("_edits", "_tokens")


def means(prompts: Prompts) -> tuple[dict[str, float], dict[str, int]]:
    """Each metric's mean, and how many songs are in it. Prompts weigh the same, but error rates pool their counts."""
    songs = [values for candidates in prompts for values in candidates]
    names = dict.fromkeys(name for values in songs for name, value in values.items() if isinstance(value, int | float))
    result, counts = {}, {}
    for name in (name for name in names if not name.endswith(COUNTS)):
        having = [[values for values in candidates if values.get(name) is not None] for candidates in prompts]
        pooled = [values for candidates in having for values in candidates]
        edits, tokens = ([values.get(name + suffix) for values in pooled] for suffix in COUNTS)
        if None not in edits and None not in tokens and any(tokens):
            result[name] = sum(filter(None, edits)) / sum(filter(None, tokens))
        else:
            result[name] = fmean(fmean(values[name] for values in candidates) for candidates in having if candidates)
        counts[name] = len(pooled)
    return result, counts


def settings(name: str, songs: Sequence[Song], values: Mapping[str, Values]) -> dict[str, Prompts]:
    """The system with all its songs, and under each of the paper's selections for which it has the metrics."""
    prompts = [[values.get(song.id, {}) for song in candidates] for candidates in by_prompt(songs)]
    found: dict[str, Prompts] = {name: prompts}
    if (most := max(map(len, prompts))) > 1:
        pairs = [candidates[:2] for candidates in prompts]
        found[f"{name} (lower PER of 2)"] = _chosen(pairs, selection.lowest_per, ["per"])
        found[f"{name} (best of {most})"] = _chosen(prompts, selection.best_of, selection.BEST_OF_METRICS)
    return {label: chosen for label, chosen in found.items() if any(any(candidates) for candidates in chosen)}


def comparison(systems: Mapping[str, Metrics], coverage: Mapping[str, Sequence[int]] | None = None) -> Table:
    """These systems' indices and main metrics, above the published ones'.

    `coverage` has the fewest songs in any of a system's means, and how many there should be. A system that
    lacks some is kept off the front, since the missing songs may be its worst.
    """
    everyone = {**systems, **{f"{name} [paper]": each for name, each in indices.published().items()}}
    counts = {name: f"{least} of {total}" for name, (least, total) in (coverage or {}).items()}
    partial = {name for name, (least, total) in (coverage or {}).items() if least < total}
    front = indices.front({name: each for name, each in everyone.items() if name not in partial})
    columns = [*indices.WEIGHTS, *indices.published()["YuE2"]]
    rows = []
    for name, each in everyone.items():
        figures = {**each, **indices.evaluate(each)}
        rows.append(
            {"system": name, "songs": counts.get(name), "front": "yes" * (name in front)}
            | {key: figures.get(key) for key in columns}
        )
    note = "Rows marked [paper] are its authors' figures on WildSongBench. Others compare only on the same prompts and "
    return Table("Systems", rows, note + "judges, and our Q3O prompt is not the paper's.")


def _chosen(prompts: Prompts, choose: Callable[[Sequence[Metrics]], int], metrics: Sequence[str]) -> Prompts:
    """A prompt with no judged candidate keeps its first song, so that it stays in the other means."""
    judged = [[values for values in candidates if values.keys() >= set(metrics)] for candidates in prompts]
    if not any(judged):
        return []
    return [
        [having[choose(having)] if having else next(filter(None, candidates), {})]
        for having, candidates in zip(judged, prompts, strict=True)
    ]


def sources(measures: Mapping[str, Mapping[str, Values]]) -> Table:
    """For each system, the model or the file behind each measure."""
    rows = [
        {"system": system, "measure": name, "by": ", ".join(f"{key} {value}" for key, value in used.items() if value)}
        for system, each in measures.items()
        for name, used in each.items()
    ]
    return Table("Measured by", rows)
