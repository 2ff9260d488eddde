"""Finding each track's annotation files, and reading them.

A track is a folder of files named after their tasks (`song/chord.lab`, as `sheetsage2 transcribe` writes them), or
loose files named after it (`song.lab`, `song.beats`, `song_chords.txt`).
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yue2_base import InputError
from yue2_eval.results import CACHE
from yue2_eval.transcription import lab, midi
from yue2_eval.transcription.annotations import Task

WORDS: dict[Task, str] = {
    "beat": "beats?",
    "downbeat": "downbeats?",
    "key": "keys?",
    "chord": "chords?",
    "structure": "structures?|sections?|segments?",
    "vocal": "melody_vocal|vocals?",
    "melody": "melody(?!_vocal|_instrumental)(_full)?|notes",
}
MIDI_SUFFIXES = (".mid", ".midi")
SUFFIXES = (".lab", ".txt", ".csv", ".tsv", *MIDI_SUFFIXES)
NOT_ANNOTATIONS = re.compile(r"\..*|(readme|licen[cs]e)(\.txt)?|.*[._](lyrics|style)\.txt", re.IGNORECASE)
SCORE_SUFFIXES = (".abc", ".musicxml", ".mxl")
FOR_SCORES = "to compare recordings with their scores, use `yue2-eval songs --judge agreement`"
STAND_INS: dict[Task, Task] = {"downbeat": "beat", "vocal": "melody", "melody": "vocal"}


@dataclass(frozen=True)
class Track:
    files: dict[Task, list[Path]] = field(default_factory=dict)

    @property
    def tasks(self) -> list[Task]:
        """Those that it has files for. A file of beats may also give the downbeats."""
        return [task for task in WORDS if task in self.files or (task == "downbeat" and "beat" in self.files)]

    def read(self, task: Task, columns: Sequence[str] = (), midi_tracks: Sequence[str] = ()) -> Any | None:
        """The annotation, or None if the track has none."""
        held = task if task in self.files else STAND_INS.get(task, task)
        if held not in self.files:
            return None
        path, *others = [path for path in self.files[held] if not _is_midi(path)] or self.files[held]
        if others:
            raise InputError(f"{path} and {others[0].name} both hold the {held}; remove one, or choose with --files")
        match task:
            case "beat" | "downbeat":
                times, downbeats = lab.read_beats(path)
                return downbeats if task == "downbeat" and (held == "beat" or downbeats is not None) else times
            case "key":
                return lab.read_key(path)
            case "chord":
                return lab.read_chords(path)
            case "structure":
                return lab.read_segments(path)
        if _is_midi(path):
            return midi.read_notes(path, midi_tracks, vocal=task == "vocal")
        return lab.read_notes(path, columns, vocal=task == "vocal")


def find_tracks(root: Path, task: Task | None = None, pattern: str = "*") -> dict[str, Track]:
    """By their paths below `root`, or else by its own name. `task` is that of the files whose names do not tell."""
    if not root.exists():
        raise InputError(f"there is no file or folder {root}")
    tracks: dict[str, Track] = {}
    found = _in_folder(root, task, pattern) if root.is_dir() else [(root, _of_file(root, task), root)]
    for place, held, path in found:
        own_name = root.resolve().name if root.is_dir() else root.stem
        name = own_name if place == root else place.relative_to(root).as_posix()
        tracks.setdefault(name, Track()).files.setdefault(held, []).append(path)
    if not tracks:
        raise InputError(f"{root} holds no annotations, such as chord.lab, NAME/chord.lab or NAME.beats; {FOR_SCORES}")
    return tracks


def task_in_name(path: Path) -> Task | None:
    """The task that a file is named after, if it is just one."""
    if not path.is_file():
        return None
    named = [task for task, words in WORDS.items() if re.search(f"(?<![a-zA-Z ])(?i:{words})(?![a-z ])", path.name)]
    if _is_midi(path):
        return "vocal" if "vocal" in named else "melody"
    return "vocal" if named == ["vocal", "melody"] else named[0] if len(named) == 1 else None


def _of_file(path: Path, task: Task | None) -> Task:
    if path.suffix.lower() in SCORE_SUFFIXES:
        raise InputError(f"{path} is a score, which has no times; {FOR_SCORES}")
    named = task_in_name(path)
    if not (task := task or named):
        raise InputError(f"cannot tell from its name what {path} holds; pass --task")
    if _is_midi(path) and task not in ("vocal", "melody"):
        raise InputError(f"{path} is MIDI, from which only melodies are read")
    return "beat" if (task, named) == ("downbeat", "beat") else task


def _in_folder(folder: Path, task: Task | None, pattern: str) -> Iterator[tuple[Path, Task, Path]]:
    """Each file, after the path that names its track and its task."""
    if (folder / CACHE).is_dir():  # Our own results.
        return
    entries = sorted(path for path in folder.iterdir() if not NOT_ANNOTATIONS.fullmatch(path.name))
    files = [path for path in entries if path.is_file() and _is_annotation(path)]
    by_task: dict[Path, Task] = {path: held for path in files if (held := _task_of(path.stem, "({})(_.*)?"))}
    if 2 * len(by_task) >= len(files) > 0 or (by_task and (folder / "result.json").exists()):
        if not {"vocal", "melody"} & {*by_task.values()}:
            by_task |= {path: "melody" for path in files if _is_midi(path) and path not in by_task}
        for path, held in by_task.items():
            if path.match(pattern) and (held in ("vocal", "melody") or not _is_midi(path)):
                yield folder, held, path
        return
    yield from _loose([path for path in files if path.match(pattern)], task)
    for path in entries:
        if path.is_dir() and path.resolve() not in (folder.resolve(), *(up.resolve() for up in folder.parents)):
            yield from _in_folder(path, task, pattern)


def _loose(files: list[Path], task: Task | None) -> Iterator[tuple[Path, Task, Path]]:
    for path in files:
        name = path.stem if path.suffix.lower() in SUFFIXES else path.name
        if held := _task_of(name, ".+[._]({})"):
            yield path.with_name(re.sub(f"[._]({WORDS[held]})$", "", name, flags=re.IGNORECASE)), held, path
        elif _is_midi(path):
            yield path.with_name(name), "melody", path
        elif held := task or _task_of(path.resolve().parent.name, "{}"):
            yield path.with_name(name), held, path
        else:
            raise InputError(f"cannot tell from its name what {path} holds; pass --task, or leave it out")


def _task_of(name: str, form: str) -> Task | None:
    return next((task for task, words in WORDS.items() if re.fullmatch(form.format(words), name, re.IGNORECASE)), None)


def _is_annotation(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or _task_of(path.suffix[1:], "{}") is not None


def _is_midi(path: Path) -> bool:
    return path.suffix.lower() in MIDI_SUFFIXES
