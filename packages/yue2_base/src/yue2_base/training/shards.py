"""Prepared songs: tensors and facts in safetensors shards, which are read through memory maps.

A folder has `dataset.json` (the format and how the songs were made), the shards, and from each rank that prepared
it an index of the songs that belong. A song whose source was edited is prepared again, and the index then passes
over its old entry.
"""

import json
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from yue2_base import InputError, commands
from yue2_base.checkpoints import write_tensors
from yue2_base.files import locked, read_json, require_writable, write_json

FORMAT = 1
DATASET, SHARDS, INDEXES = "dataset.json", "shard-*.safetensors", "index-[0-9]*-of-[0-9]*.json"
SHARD_BYTES, SHARD_SECONDS = 2**28, 60  # The most that waits in memory, and the most work that a crash loses.

logger = logging.getLogger(__name__)


class Stamped(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def stamp(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Song:
    name: str
    stamp: str
    facts: dict[str, Any]
    shapes: dict[str, list[int]]
    shard: Path
    slot: int

    def __contains__(self, field: str) -> bool:
        return field in self.shapes or field in self.facts

    def length(self, field: str) -> int:
        return self.shapes[field][0]

    def read(self, field: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Those rows of a tensor. Only their pages are touched."""
        return _opened(self.shard).get_tensor(f"{self.slot}/{field}")[start:stop].clone()


class Settings(dict[str, Any]):
    def __missing__(self, key: str) -> None:
        raise InputError(f"the songs were prepared without {key}; run the `prepare` of the package that trains on them")


class Shards(tuple[Song, ...]):
    """The songs of prepared folders, in order of name. `settings` says how they were made."""

    settings: dict[str, Any]
    place: str

    @classmethod
    def open(cls, *folders: Path, like: Path | None = None) -> Shards:
        """They must all have been made in one way, and as the folder `like` was."""
        settings = _settings(like or folders[0])
        for folder in folders:
            _require_same(settings, folder, f"{like or folders[0]} was", "so they cannot be used together")
        songs = cls(song for folder in folders for song in _indexed(folder))
        songs.settings, songs.place = Settings(settings), " and ".join(map(str, folders))
        if not songs:
            raise InputError(f"{songs.place} holds no prepared songs")
        return songs

    def require(self, field: str, remedy: str) -> list[Song]:
        """The songs that have this field. There must be one."""
        if not (songs := [song for song in self if field in song]):
            raise InputError(f"no song in {self.place} has {field}; {remedy}")
        return songs


def is_prepared(folder: Path) -> bool:
    return (folder / DATASET).is_file() and any(folder.glob(INDEXES))


def check_folder(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse a folder that cannot be written, or that holds songs which were made in another way."""
    require_writable(folder)
    if (folder / DATASET).exists() and not (folder / DATASET).read_bytes().startswith(b'{\n  "format": '):
        raise InputError(f"{folder / DATASET} would be overwritten; choose another --output")
    if (folder / DATASET).exists() and any(folder.glob(SHARDS)):
        _require_same(json.loads(json.dumps(settings)), folder, "now", "so choose another --output")


def prepare[Item: Stamped](
    items: Sequence[Item],
    folder: Path,
    settings: dict[str, Any],
    make: Callable[[Item], dict[str, Any]],
    progress: bool = True,
) -> dict[str, Any]:
    """Store the tensors and JSON facts that `make` gives for this rank's items, unless they are there already.

    An item for which it raises an `InputError` or `OSError` is listed and skipped.
    """
    rank, ranks = commands.torchrun_rank()
    stamps, skipped = {item.name: item.stamp for item in items[rank::ranks]}, dict[str, str]()
    with locked(folder / f".lock-{rank}", f"another command is preparing songs in {folder}"):
        check_folder(folder, settings)
        stored = {(song.name, song.stamp) for song in _stored(folder)}
        pending = [item for item in items[rank::ranks] if (item.name, stamps[item.name]) not in stored]
        if rank == 0 and (gone := sorted({name for name, _ in stored} - {item.name for item in items})):
            logger.warning(f"warning: {len(gone)} songs in {folder} are no longer given and are left out: {gone[0]}, …")
        write_json(folder / DATASET, {"format": FORMAT, "settings": settings})
        write_json(index := folder / f"index-{rank}-of-{ranks}.json", {"songs": stamps, "skipped": skipped})
        for other in set(folder.glob(INDEXES)) - set(folder.glob(f"index-*-of-{ranks}.json")):
            other.unlink(missing_ok=True)
        bar = commands.progress("prepare", len(pending), "songs", progress)
        with closing(_Writer(folder)) as writer, bar as advance:
            for item in pending:
                try:
                    fields = make(item)
                except (InputError, OSError) as error:
                    skipped[item.name] = commands.describe(error)
                    logger.warning(f"warning: skipped {item.name}: {skipped[item.name]}")
                else:
                    writer.add(item.name, stamps[item.name], fields)
                advance(1)
        write_json(index, {"songs": stamps, "skipped": skipped})
    if ranks == 1 and len(skipped) == len(items):
        raise InputError(f"nothing could be prepared; {items[0].name}: {skipped[items[0].name]}")
    counts = {"prepared": len(pending) - len(skipped), "already_prepared": len(stamps) - len(pending)}
    return {"output": str(folder), **counts, "skipped": skipped}


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.since, self.size = folder, time.monotonic(), 0
        self.waiting: list[tuple[dict[str, Any], dict[str, Tensor]]] = []

    def add(self, name: str, stamp: str, fields: dict[str, Any]) -> None:
        tensors = {key: value.detach().cpu().clone() for key, value in fields.items() if isinstance(value, Tensor)}
        facts = {key: value for key, value in fields.items() if key not in tensors and value is not None}
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        self.waiting.append(({"name": name, "stamp": stamp, "facts": facts, "shapes": shapes}, tensors))
        self.size += sum(tensor.nbytes for tensor in tensors.values())
        if self.size > SHARD_BYTES or time.monotonic() - self.since > SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        waiting, self.waiting, self.since, self.size = self.waiting, [], time.monotonic(), 0
        if waiting:
            tensors = {f"{slot}/{key}": value for slot, (_, own) in enumerate(waiting) for key, value in own.items()}
            path = self.folder / SHARDS.replace("*", secrets.token_hex(8))
            write_tensors(path, tensors, {"songs": json.dumps([entry for entry, _ in waiting])})

    close = flush  # After Ctrl-C too.


def _settings(folder: Path) -> dict[str, Any]:
    if not (folder / DATASET).is_file():
        raise InputError(f"{folder} is not a prepared folder: it has no {DATASET}; run `prepare` first")
    dataset = read_json(folder / DATASET)
    if dataset.get("format") != FORMAT:
        raise InputError(f"{folder / DATASET} is not of format {FORMAT}; a newer version or another program wrote it")
    return dataset["settings"]


def _require_same(settings: dict[str, Any], folder: Path, than: str, consequence: str) -> None:
    found = _settings(folder)
    if other := sorted(key for key in settings | found if settings.get(key) != found.get(key)):
        raise InputError(f"{folder} was prepared with another {other[0]} than {than}, {consequence}")


def _indexed(folder: Path) -> list[Song]:
    indexes = [read_json(path) for path in folder.glob(INDEXES)]
    stamps = {name: stamp for index in indexes for name, stamp in index["songs"].items()}
    songs = {song.name: song for song in _stored(folder) if stamps.get(song.name) == song.stamp}
    if unfinished := len(stamps.keys() - songs.keys() - {name for index in indexes for name in index["skipped"]}):
        logger.warning(f"warning: {unfinished} songs of {folder} are not prepared yet; run `prepare` again to add them")
    return [songs[name] for name in sorted(songs)]


def _stored(folder: Path) -> Iterator[Song]:
    for shard in sorted(folder.absolute().glob(SHARDS)):
        for slot, entry in enumerate(json.loads(_opened(shard).metadata()["songs"])):
            yield Song(**entry, shard=shard, slot=slot)


@lru_cache(maxsize=4096)
def _opened(shard: Path) -> Any:
    try:
        return safe_open(shard, "pt")
    except SafetensorError as error:
        raise InputError(f"{shard} is damaged ({error}); delete it and run `prepare` again") from None
