"""Scores and verse, read once and split by author and tune into folders for training, validation and testing."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from singable.lexicon import is_mark, pieces_of
from singable.melody import Phrase, Sung
from singable.training.works import SCORES, VERSE, Line, Work, read_works
from yue2_base import InputError
from yue2_base.training import shards

WORKS, SETTINGS = "works", {"lyrics": 1}
SONG_SHARES = {"test": 0.12, "validation": 0.04}
VERSE_SHARES = {"test": 0.0, "validation": 0.02}  # Only melodies are tested on.
MOST_HELD_OUT = 1 / 3  # An author of more, such as the user, is always trained on.
TELLING_WORDS = 6  # A line of so many is seldom written twice.


class File(NamedTuple):
    name: str
    stamp: str
    path: Path
    author: str


class Part(NamedTuple):
    name: str
    stamp: str
    work: Work


def prepare(sources: Sequence[Path], output: Path, progress: bool = True) -> dict[str, Any]:
    """Fill `output`/train, validation and test. Files that were read before are not read again."""
    files = [file for source in sources for file in _files(source)]
    if len({file.name for file in files}) < len(files):
        raise InputError("two of the sources have the same name; rename one, or give the folder that holds both")
    read = shards.prepare(files, output / "read", SETTINGS, lambda x: _packed(read_works(x.path, x.author)), progress)
    works = {
        f"{song.name}#{place}": work
        for song in shards.Shards.open(output / "read")
        for place, work in enumerate(works_of([song]))
    }
    sizes = {}
    for name, chosen in split(works).items():
        parts = [Part(key, _digest(repr(work)), work) for key, work in chosen.items()]
        if parts:
            shards.prepare(parts, output / name, SETTINGS, lambda part: _packed([part.work]), progress=False)
        else:  # Or the songs of an earlier split would stay held out in name only.
            (output / name / shards.DATASET).unlink(missing_ok=True)
        lines = [line for work in chosen.values() for passage in work.passages for line in passage]
        sung = sum(bool(line.notes) for line in lines)
        songs = sum(bool(work.tune) for work in chosen.values())
        sizes[name] = {"songs": songs, "sung_lines": sung, "verse_lines": len(lines) - sung}
    return {"output": str(output), **sizes, "skipped": read["skipped"]}


def split(works: dict[str, Work]) -> dict[str, dict[str, Work]]:
    """Works that share an author or a tune stay together. Passages that quote a held-out song are not trained on."""
    leaders: dict[str, str] = {}

    def leader(key: str) -> str:
        while key in leaders:
            key = leaders[key]
        return key

    for work in works.values():
        first, second = sorted([leader(f"author {work.author}"), leader(f"tune {work.tune or work.author}")])
        if first != second:
            leaders[second] = first
    groups = {name: leader(f"author {work.author}") for name, work in works.items()}
    songs = Counter(groups[name] for name, work in works.items() if work.tune)
    books = Counter(groups[name] for name, work in works.items() if not work.tune)
    parts: dict[str, dict[str, Work]] = {"train": {}, "validation": {}, "test": {}}
    for name, group in groups.items():
        shares = SONG_SHARES if group in songs else VERSE_SHARES
        is_needed = any(kind[group] > MOST_HELD_OUT * kind.total() for kind in (songs, books))
        draw = 1 if is_needed else int(_digest(group), 16) / 16**16
        part = "test" if draw < shares["test"] else "validation" if draw < sum(shares.values()) else "train"
        parts[part][name] = works[name]
    held_out = [work for work in (parts["validation"] | parts["test"]).values() if work.tune]
    quoted = {words for work in held_out for passage in work.passages for words in _telling(passage)}
    for name, work in parts["train"].items():
        parts["train"][name] = work._replace(passages=[x for x in work.passages if quoted.isdisjoint(_telling(x))])
    return parts


def works_of(songs: Iterable[shards.Song]) -> Iterator[Work]:
    for song in songs:
        if WORKS not in song:
            raise InputError(f"{song.shard.parent} was not made by `singable prepare`")
        for author, tune, passages in json.loads(song.read(WORKS).numpy().tobytes()):
            lines = [[Line(text, Phrase(Sung(*x) for x in notes)) for text, notes in passage] for passage in passages]
            yield Work(author, tune, lines)


def _files(source: Path) -> list[File]:
    """A file's author is the folder that it is in, below the source, or else itself."""
    if not source.exists():
        raise InputError(f"there is no file or folder {source}")
    top, files = source.resolve(), []
    paths = sorted(top.rglob("*")) if top.is_dir() else [top]
    scores = {path.with_suffix("") for path in paths if path.suffix.lower() in SCORES}
    for path in paths:
        parts, suffix = path.relative_to(top.parent).parts, path.suffix.lower()
        is_wanted = suffix in SCORES or (suffix in VERSE and path.with_suffix("") not in scores)
        if is_wanted and path.is_file() and not any(part.startswith(".") for part in parts[1:]):
            stamp = f"{path.stat().st_size} {path.stat().st_mtime_ns}"
            files.append(File("/".join(parts), stamp, path, parts[min(1, len(parts) - 1)]))
    if not files:
        raise InputError(f"{source} holds no scores or verse: no name ends in {', '.join(SCORES + VERSE)}")
    return files


def _telling(passage: list[Line]) -> Iterator[str]:
    for line in passage:
        if len(words := [piece for piece in pieces_of(line.text) if not is_mark(piece)]) >= TELLING_WORDS:
            yield " ".join(words)


def _packed(works: list[Work]) -> dict[str, Any]:
    return {WORKS: torch.frombuffer(bytearray(json.dumps(works).encode()), dtype=torch.uint8)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
