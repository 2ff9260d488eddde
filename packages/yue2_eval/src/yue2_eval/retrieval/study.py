"""Retrieval from tables of embedding files, with each query's ranks kept so that a run can be resumed."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from yue2_base import InputError, commands
from yue2_base.files import write_json
from yue2_base.tables import Row, read_table
from yue2_eval.judges.judge import local_path
from yue2_eval.results import Result, ResultFolder, Table
from yue2_eval.retrieval.embeddings import read_embedding
from yue2_eval.retrieval.gallery import Distance
from yue2_eval.retrieval.ranking import Recording, scores, search, without_matches

FILE = ("embedding", "embedding_file", "embedding_path", "file", "path")
WORK = ("work", "work_id", "clique", "clique_id")
SOURCE = ("source", "source_id", "source_file")
ONLY_SYSTEM = "all"


class CoverStudy:
    """Every file is checked here, before the search. A bad query scores zero; a bad gallery recording is left out."""

    def __init__(self, queries: Path, gallery: Path, distance: Distance | None = None, progress: bool = True) -> None:
        rows = read_table(queries, FILE, WORK, SOURCE)
        listed = _recordings(read_table(gallery, FILE, WORK), gallery)
        self.systems = [row.text("system", ONLY_SYSTEM) for row in rows]
        self.queries = _with_sources(_recordings(rows, queries), listed, queries)
        without_matches(listed, self.queries)

        self.faults: dict[Path, str] = {}
        self.shapes: dict[Path, tuple[int, ...]] = {}
        self.digests: dict[Path, str] = {}
        paths = dict.fromkeys(each.item for each in [*listed, *self.queries])
        with commands.progress("reading", len(paths), "embeddings", progress) as advance:
            for path in paths:
                self._check(path)
                advance(1)
        for group in (listed, self.queries):
            if all(each.item in self.faults for each in group):
                raise InputError(f"no embedding can be read; {self.faults[group[0].item]}")

        self.gallery = [each for each in listed if each.item not in self.faults]
        self.absent = [each for each in listed if each.item in self.faults]
        gone = {each.id for each in self.absent}
        self.queries = [replace(query, source=None) if query.source in gone else query for query in self.queries]
        self.lonely = set(without_matches(self.gallery, self.queries))
        if len(self.lonely) == len(set(self.queries)):
            raise InputError(f"the gallery has no other recording of any query's work, such as {self.queries[0].work}")
        longest = max(self.shapes, key=self.shapes.__getitem__)
        self.distance: Distance = distance or ("bpwr" if self.shapes[longest][0] > 1 else "cosine")
        if self.distance == "cosine" and self.shapes[longest][0] > 1:
            raise InputError(f"{longest} has segments; cosine compares one vector for each recording")

    def fill(self, results: ResultFolder, device: str) -> None:
        """Search for this rank's share of the queries that have not been."""
        cache, known = self._cache(results)
        mine = [q for q in self.queries[results.rank :: results.ranks] if q.item in self.digests]
        mine = [query for query in mine if self._key(query) not in known and query not in self.lonely]
        if not mine:
            return
        # In order of length, blocks are packed as they are read, and batches need little padding.
        gallery, mine = (sorted(group, key=lambda each: self.shapes[each.item]) for group in (self.gallery, mine))
        with commands.progress("retrieval", len(mine), "queries", results.progress) as advance:
            for batch in search(gallery, mine, read_embedding, self.distance, device):
                found = {self._key(query): ranks for query, ranks in batch}
                write_json(cache / f"{_digest(found)}.json", found)
                advance(len(batch))

    def gather(self, results: ResultFolder) -> Result:
        known = self._cache(results)[1]
        problems = {each.id: f"left out of the gallery: {self.faults[each.item]}" for each in self.absent}
        rows, by_system = [], defaultdict(list)
        for system, query in zip(self.systems, self.queries, strict=True):
            name = query.id if system == ONLY_SYSTEM else f"{system}: {query.id}"
            if query in self.lonely:
                problems[name] = "not in the means: the gallery has no other recording of its work"
                continue
            ranks = known.get(self._key(query), [])
            if not ranks:
                problems[name] = f"scored as zero: {self.faults.get(query.item, 'not measured yet')}"
            by_system[system].append(ranks)
            row = {"query": query.id, "system": system, "work": query.work, "first_match": min(ranks, default=None)}
            rows.append(row | {"average_precision": scores([ranks])["map"]})
        systems = {system: {"queries": len(found)} | scores(found) for system, found in by_system.items()}
        totals = [{"system": system} | values for system, values in systems.items()]
        note = f"From 0 to 1, by {self.distance} among {len(self.gallery):,} recordings, without each query's source."
        sources = sum(query.source is not None for query in self.queries)
        summary = {
            "distance": self.distance,
            "gallery": len(self.gallery),
            "sources_left_out": sources,
            "systems": systems,
        }
        return Result(summary, [Table("Retrieval", totals, note), Table("Queries", rows)], problems)

    def _check(self, path: Path) -> None:
        try:
            segments = read_embedding(path)
        except InputError as error:
            self.faults[path] = commands.describe(error)
            return
        first, shape = next(iter(self.shapes.items()), (path, segments.shape))
        if shape[1] != segments.shape[1]:
            raise InputError(f"{path} has {segments.shape[1]} dimensions, but {first} has {shape[1]}")
        self.shapes[path] = tuple(segments.shape)
        self.digests[path] = hashlib.sha256(segments.contiguous().numpy().data).hexdigest()

    def _key(self, query: Recording) -> str:
        return _digest([self.digests.get(query.item), query.work, query.source])

    def _cache(self, results: ResultFolder) -> tuple[Path, dict[str, list[int]]]:
        gallery = sorted((each.id, each.work, self.digests[each.item]) for each in self.gallery)
        folder = results.cache / "covers" / _digest([self.distance, gallery])
        known: dict[str, list[int]] = {}
        for path in folder.glob("*.json"):
            with suppress(ValueError):
                known |= json.loads(path.read_bytes())
        return folder, known


def _recordings(rows: Sequence[Row], table: Path) -> list[Recording]:
    """Files are named from the table's own folder."""
    recordings = []
    for row in rows:
        file, work, source = (_cell(row, names) for names in (FILE, WORK, SOURCE))
        if not file or not work:
            raise InputError(f"{row.place}: {'work' if file else 'embedding'} is empty")
        path = (table.parent / local_path(file.replace("\\", "/"))).resolve()
        recordings.append(Recording(row.text("id", file), path, work.casefold(), source))
    return recordings


def _with_sources(queries: list[Recording], gallery: list[Recording], table: Path) -> list[Recording]:
    """A source is named by its id, its file, or its file's name. A query that is in the gallery is its own source."""
    for kind, names in (("id", [each.id for each in gallery]), ("file", [each.item for each in gallery])):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"the gallery has the {kind} {repeated[0]} twice")
    by_path = {each.item: each.id for each in gallery}
    by_name = defaultdict(set)
    for each in gallery:
        for name in (each.id, each.item.name, each.item.stem):
            by_name[each.work, name.casefold()].add(each.id)

    def source_of(query: Recording) -> str | None:
        if query.source is None:
            return by_path.get(query.item)
        named = by_name[query.work, query.source.casefold()]
        path = (table.parent / query.source.replace("\\", "/")).resolve()
        return min(named) if len(named) == 1 else by_path.get(path, query.source)

    return [replace(query, source=source_of(query)) for query in queries]


def _cell(row: Row, names: Sequence[str]) -> str | None:
    return next((row.text(name) for name in names if name in row.cells), None)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
