"""A labelled folder or table → its recordings, each with its labels and its split."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from yue2_base import InputError
from yue2_base.files import recordings_below
from yue2_base.tables import Row, column_name, columns_of, read_table

SPLITS = ("train", "validation", "test")
SPELLINGS = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation", "testing": "test"}
AUDIO_COLUMNS = ("audio", "path", "file", "filename")


@dataclass(frozen=True)
class Clip:
    path: Path
    labels: Row
    split: str | None


def read_clips(data: Path, task: str, columns: Sequence[str] = ()) -> tuple[list[Clip], list[str]]:
    """The clips in the order of their paths, and the columns that hold their labels."""
    if not data.exists():
        raise InputError(f"there is no file or folder {data}")
    clips, found = _from_folder(data, task) if data.is_dir() else _from_table(data)
    chosen = [*map(column_name, columns)] or found
    if not found:
        raise InputError(f"{data} has no column of labels")
    if missing := [column for column in chosen if column not in found]:
        raise InputError(f"{data} has no labels in a column {missing[0]}; choose from {', '.join(found)}")
    if len(chosen) > 1 and task not in ("tags", "values"):
        raise InputError(f"{task} takes one column of labels; choose it with --column, from {', '.join(found)}")
    return sorted(clips, key=lambda clip: clip.path), list(dict.fromkeys(chosen))


def with_splits(clips: list[Clip], strata: Sequence[int], seed: int) -> list[Clip]:
    """Given splits are kept. A missing one takes every fifth training clip, evenly from each of the `strata`."""
    missing = [split for split in SPLITS[1:] if all(clip.split != split for clip in clips)]
    free = [index for index, clip in enumerate(clips) if clip.split in (None, "train")]
    random.Random(seed).shuffle(free)
    turns = [split if split in missing else "train" for split in ("train", "validation", "train", "test", "train")]
    dealt = dict(zip(sorted(free, key=strata.__getitem__), cycle(turns)))
    return [replace(clip, split=dealt.get(index, clip.split)) for index, clip in enumerate(clips)]


def _from_table(path: Path) -> tuple[list[Clip], list[str]]:
    rows = read_table(path, AUDIO_COLUMNS)
    columns = columns_of(row.cells for row in rows)
    audio = next((column for column in AUDIO_COLUMNS if column in columns), AUDIO_COLUMNS[0])
    clips: dict[Path, Clip] = {}
    for row in rows:
        split = _split_name(row.text("split")) if "split" in columns else None
        if split not in (None, *SPLITS):
            raise InputError(f"{row.place}: split must be train, validation or test, not {split!r:.40}")
        clip = Clip(named_file(path.parent, row, audio), row, split)
        if clips.setdefault(clip.path.resolve(), clip) is not clip:
            raise InputError(f"{row.place}: {clip.path} is listed twice")
    return list(clips.values()), [column for column in columns if column not in (audio, "split")]


def _from_folder(folder: Path, task: str) -> tuple[list[Clip], list[str]]:
    """[SPLIT/]LABEL/…/NAME.wav, or for beats [SPLIT/]…/NAME.wav beside NAME.beats."""
    if task in ("tags", "values"):
        raise InputError(f"{task} need a table, with a column audio and columns of labels, but {folder} is a folder")
    below = {path: path.relative_to(folder).parts[:-1] for path in recordings_below(folder)}
    if not below:
        raise InputError(f"{folder} holds no recordings")
    is_split = any(parts and _split_name(parts[0]) == "train" for parts in below.values())
    clips = []
    for path, parts in below.items():
        split = _split_name(parts[0]) if is_split and parts else None
        if is_split and split not in SPLITS:
            raise InputError(f"{path} must be below one of the folders train, validation and test")
        if task != "beats" and len(parts) <= is_split:
            raise InputError(f"{path} has no label; put it in a folder that is named after one, or give a table")
        label = str(path.with_suffix(".beats").relative_to(folder)) if task == "beats" else parts[is_split]
        clips.append(Clip(path, Row({"label": label}, str(path)), split))
    return clips, ["label"]


def named_file(folder: Path, row: Row, column: str) -> Path:
    path = folder / row.text(column).replace("\\", "/")  # The table may come from Windows.
    if not path.is_file():
        raise InputError(f"{row.place}: there is no file {path}")
    return path


def _split_name(text: str) -> str:
    name = text.strip().casefold()
    return SPELLINGS.get(name, name)
