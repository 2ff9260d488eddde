"""The songs: ordinary result folders, one or two levels below one folder, whoever made them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from yue2 import SymbolicPlan
from yue2_base import InputError
from yue2_base.audio import read_mono
from yue2_base.files import read_json, read_text, write_text
from yue2_studio.limits import Missing

RESULT, AUDIO, TITLE = "result.json", "audio.flac", "title.txt"
WAVEFORM_POINTS, WAVEFORM_RATE = 400, 48_000


class Song(BaseModel):
    id: str
    title: str
    style: str
    seconds: float
    created: float
    operation: str | None
    truncated: bool
    identity: str
    parent_identity: str | None = Field(exclude=True)
    generator: Any = Field(exclude=True)


class Version(Song):
    parent: str | None
    changes: list[str]


class Library:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._known: dict[str, tuple[object, Song]] = {}

    def path(self, name: str) -> Path:
        """The only way from a request to a file. It must exist inside the library, and not be hidden."""
        with suppress(OSError, RuntimeError, ValueError):
            parts = PurePosixPath(name).parts
            # Before any look at the disk: on Windows, even that would reach the host of a network path.
            if parts and (self.root / name).is_relative_to(self.root) and not any(part[0] == "." for part in parts):
                path = (self.root / name).resolve(strict=True)
                if path.is_relative_to(self.root):
                    return path
        raise Missing(f"the library has no {name!r}")

    def song(self, name: str) -> Song:
        try:
            folder = self.path(f"{name}/{RESULT}").parent
            name, stamp = folder.relative_to(self.root).as_posix(), _stamp(str(folder))
            if name not in self._known or self._known[name][0] != stamp:
                self._known[name] = stamp, _read(name, folder)
            return self._known[name][1]
        except AttributeError, KeyError, OSError, TypeError, ValueError:  # Other commands write a result.json too.
            raise Missing(f"the library has no song {name!r}") from None

    def songs(self, search: str = "") -> list[Song]:
        """Newest first. A song that is known costs two looks at the disk, since pages ask again and again."""
        found = {}
        for name, stamp in _stamps_below(str(self.root), depth=2):
            with suppress(Missing):
                known = self._known.get(name)
                song = known[1] if known and known[0] == stamp else self.song(name)
                if search.casefold() in f"{song.id}\n{song.title}\n{song.style}".casefold():
                    found[song.id] = song
        return sorted(found.values(), key=lambda song: -song.created)

    def plan(self, name: str) -> SymbolicPlan:
        return SymbolicPlan.load_unverified(self.path(self.song(name).id))

    def score(self, name: str) -> str:
        if (abc := self.plan(name).abc) is None:
            raise Missing(f"{name} was made without a score; transcribe it to get one")
        return abc

    def audio(self, name: str) -> Path:
        return self.path(f"{self.song(name).id}/{AUDIO}")

    def waveform(self, name: str) -> list[float]:
        return _waveform(self.audio(name), self.song(name).created)

    def versions(self, name: str) -> list[Version]:
        asked = self.song(name)
        songs = {song.identity: song for song in [*self.songs(), asked]}

        def first(song: Song) -> str:
            line = [song.identity]
            while (older := songs[line[-1]].parent_identity) in songs and older not in line:
                line.append(str(older))
            return line[-1]

        def version(song: Song) -> Version:
            parent = songs.get(song.parent_identity or "")
            changes = _changes(self.root / parent.id, self.root / song.id, song.identity) if parent else []
            return Version(**dict(song), parent=parent.id if parent else None, changes=changes)

        origin = first(asked)
        family = [song for song in songs.values() if first(song) == origin]
        return list(map(version, sorted(family, key=lambda song: song.created)))

    def rename(self, name: str, title: str) -> Song:
        write_text(self.path(self.song(name).id) / TITLE, title)
        return self.song(name)

    def remove(self, name: str) -> None:
        """Into a hidden folder, from which the user can take it back."""
        folder, trash = self.path(self.song(name).id), self.root / ".trash"
        trash.mkdir(exist_ok=True)
        folder.rename(free_path(trash, folder.name))


def free_path(folder: Path, name: str) -> Path:
    paths = (folder / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _stamp(folder: str) -> list[object]:
    """Empty if it has no result."""
    stamp: list[object] = []
    with suppress(OSError):
        for name in (RESULT, TITLE):
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116  Paths would take most of the time.
            stamp.append((status.st_ino, status.st_mtime_ns))
    return stamp


def _stamps_below(folder: str, depth: int) -> Iterator[tuple[str, list[object]]]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if entry.name[0] != "."):
            if stamp := _stamp(entry.path):
                yield entry.name, stamp
            elif depth > 1:
                yield from ((f"{entry.name}/{name}", stamp) for name, stamp in _stamps_below(entry.path, depth - 1))


def _read(name: str, folder: Path) -> Song:
    result, request = read_json(folder / RESULT), read_json(folder / "request.json")
    parent = read_json(folder / "config.json").get("origin", {}).get("parent", {})
    title = read_text(folder / TITLE).strip() if (folder / TITLE).is_file() else ""
    return Song(
        id=name,
        title=title or name,
        style=request["style"],
        seconds=result["audio_seconds"],
        created=(folder / RESULT).stat().st_mtime,
        operation=parent.get("operation"),
        truncated=any(result["truncated"].values()),
        identity=result["identity"],
        parent_identity=parent.get("identity"),
        generator=result["weights"]["mot"].get("files"),
    )


@lru_cache(4096)
def _changes(old: Path, new: Path, _identity: str) -> list[str]:
    try:
        return SymbolicPlan.load_unverified(new).describe_changes(SymbolicPlan.load_unverified(old))
    except InputError, OSError:
        return ["a plan.json is missing or damaged"]


@lru_cache(256)
def _waveform(audio: Path, _created: float) -> list[float]:
    """The level in equal spans, with the loudest at 1."""
    spans = np.array_split(np.concatenate(list(read_mono(audio, WAVEFORM_RATE))), WAVEFORM_POINTS)
    levels = np.array([span.std() for span in spans], float)
    return (levels / max(levels.max(), 1e-6)).round(2).tolist()
