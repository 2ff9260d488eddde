"""The recordings to train on, and what is known about each: from files beside it, or from a row of a manifest."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from yue2_base import InputError
from yue2_base.files import RECORDING_SUFFIXES, read_text, recordings_below
from yue2_base.tables import Row, read_table

AUDIO_COLUMNS = ("audio", "path", "file")


@dataclass(frozen=True)
class Source:
    """`files` belong to the recording. Their keys are what follows its stem ("lyrics.txt"), or a manifest's column."""

    name: str
    audio: Path
    files: Mapping[str, Path] = field(default_factory=dict)
    cells: Mapping[str, Any] = field(default_factory=dict)

    def file(self, *keys: str) -> Path | None:
        return next((self.files[key] for key in keys if key in self.files), None)

    def has(self, kind: str) -> bool:
        return kind in self.cells or self.file(f"{kind}_path", f"{kind}.txt") is not None

    def text(self, kind: str) -> str | None:
        """From the column KIND, the file in the column KIND_path, or NAME.KIND.txt."""
        if isinstance(self.cells.get(kind), list):
            return ("\n" if kind == "lyrics" else ", ").join(map(str, self.cells[kind]))
        if kind in self.cells:
            return str(self.cells[kind])
        path = self.file(f"{kind}_path", f"{kind}.txt")
        return read_text(path) if path else None

    @property
    def stamp(self) -> str:
        """Changes when any of this is edited."""
        paths = [self.audio, *sorted(self.files.values())]
        paths += [inner for path in paths if path.is_dir() for inner in sorted(path.iterdir())]
        versions = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
        return hashlib.sha256(repr((versions, sorted(self.cells.items()))).encode()).hexdigest()[:16]


def find_sources(given: Path) -> list[Source]:
    """Every recording below a folder, or those in the `audio` column of a manifest (CSV or JSON lines)."""
    if not given.exists():
        raise InputError(f"there is no folder or manifest {given}")
    listing = cache(_by_stem)
    if given.is_dir():
        paths = sorted(recordings_below(given))
        sources = [Source(path.relative_to(given).as_posix(), path, _beside(path, listing)) for path in paths]
    elif given.suffix.lower() in RECORDING_SUFFIXES:
        sources = [Source(given.name, given, _beside(given, listing))]
    else:
        sources = [_listed(row, given.parent, listing) for row in read_table(given, AUDIO_COLUMNS)]
    if not sources:
        raise InputError(f"{given} holds no recordings: no name ends in {', '.join(RECORDING_SUFFIXES)}")
    if repeated := [name for name, count in Counter(source.name for source in sources).items() if count > 1]:
        raise InputError(f"{given} lists {repeated[0]} twice")
    return sources


Listing = Callable[[Path], dict[str, dict[str, Path]]]


def _listed(row: Row, folder: Path, listing: Listing) -> Source:
    def path(column: str) -> Path:
        return folder / os.path.expanduser(row.text(column).replace("\\", "/"))  # noqa: PTH111

    column = next((name for name in AUDIO_COLUMNS if name in row.cells), AUDIO_COLUMNS[0])
    named = {name: path(name) for name in row.cells if name.endswith("_path")}
    cells = {name: value for name, value in row.cells.items() if name != column}
    return Source(row.text(column).replace("\\", "/"), path(column), _beside(path(column), listing) | named, cells)


def _beside(audio: Path, listing: Listing) -> dict[str, Path]:
    entries = listing(audio.parent).get(audio.stem.casefold(), {})
    return {key: path for key, path in entries.items() if not f".{key}".endswith(RECORDING_SUFFIXES)}


def _by_stem(folder: Path) -> dict[str, dict[str, Path]]:
    """ "a.lyrics.txt" is filed under "a", "a.lyrics" and its whole name, each time with the rest as its key."""
    stems: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        parts = path.name.casefold().split(".")
        for cut in range(1, len(parts) + 1):
            stems[".".join(parts[:cut])][".".join(parts[cut:])] = path
    return stems
