"""The songs to be measured: a folder of audio from any system, and what was asked of each."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yue2_base import InputError
from yue2_base.files import file_record, read_json, read_text, recordings_below
from yue2_base.tables import Row, read_table

if TYPE_CHECKING:
    from yue2_base.audio import Audio

NAMING_COLUMNS = ("id", "audio", "path", "file")
GROUPING_COLUMNS = ("prompt_index", "eval_index")
MAX_MINUTES = 20
SILENT_PEAK = 1e-3  # −60 dB
RECORDS = ("failure.json", "unfinished.json", "result.json")  # Each folder that yue2 wrote has one.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Song:
    """Songs with the same `prompt` are candidates for one request. `audio` is None for one that was never made."""

    id: str
    audio: Path | None
    prompt: str = ""
    style: str = ""
    lyrics: str = ""
    style_target: str = ""  # A standard description of the style, which the embedding judges prefer.
    abc: str | None = None
    cot: str = "full"
    seed: int | None = None
    is_score_cut: bool = False

    @cached_property
    def digest(self) -> str | None:
        return file_record(self.audio)["sha256"] if self.audio and self.audio.is_file() else None


def read_whole(path: Path, rate: int) -> Audio:
    """Mono (samples,), for the judges that take a song in one piece."""
    import numpy as np

    from yue2_base.audio import read_mono

    blocks, samples = [], 0
    for block in read_mono(path, rate):
        blocks.append(block)
        if (samples := samples + len(block)) > MAX_MINUTES * 60 * rate:
            raise InputError(f"{path} is longer than {MAX_MINUTES} minutes")
    return np.concatenate(blocks)


def find_songs(folder: Path, prompts: Path | None = None) -> list[Song]:
    """The songs that `prompts` lists, whether or not they are there, or else all in the folder."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    found = _in_folder(folder)
    songs = _listed(prompts, found, folder) if prompts else found
    if not any(song.audio for song in songs):
        cause = f"none of the songs that {prompts} lists, such as {songs[0].id}" if prompts else "no recordings"
        raise InputError(f"{folder} holds {cause}")
    if repeated := [name for name, count in Counter(song.id for song in songs).items() if count > 1]:
        raise InputError(f"two songs have the id {repeated[0]}")
    if shared := [path for path, count in Counter(song.audio for song in songs).items() if path and count > 1]:
        raise InputError(f"{prompts} lists {shared[0]} twice")
    if unlisted := sorted({song.audio for song in found if song.audio} - {song.audio for song in songs}):
        logger.warning(f"warning: {prompts} leaves out {len(unlisted)} of the recordings, such as {unlisted[0]}")
    # A request that has no name is known by its first song. A style alone, such as "pop", makes no request.
    firsts: dict[tuple[str, str], str] = {}
    for index, song in enumerate(songs):
        first = firsts.setdefault((song.style, song.lyrics), song.id) if song.lyrics else song.id
        songs[index] = replace(song, prompt=song.prompt or first)
    return songs


def by_prompt(songs: Iterable[Song]) -> list[list[Song]]:
    """Each prompt's candidates, in order."""
    prompts = defaultdict(list)
    for song in songs:
        prompts[song.prompt or song.id].append(song)
    return list(prompts.values())


def _in_folder(folder: Path) -> list[Song]:
    """A folder that `yue2` wrote is one song. A loose recording has its texts beside it, as for training."""
    recordings = list(recordings_below(folder))
    places = {path.parent for path in recordings} | {path.parent for path in folder.rglob("*.json")}
    made = {place for place in places if _is_made_by_yue2(place)}
    audio = {path.parent: path for path in sorted(recordings) if path.stem == "audio"}
    songs = [_made_by_yue2(place, audio.get(place), folder) for place in made]
    loose = [path for path in recordings if path.parent not in made]
    stems = Counter(path.with_suffix("") for path in loose)
    for path in loose:
        name = (path if stems[path.with_suffix("")] > 1 else path.with_suffix("")).relative_to(folder).as_posix()
        style, lyrics, plain, abc = (
            _text(path.with_suffix(end)) for end in (".style.txt", ".lyrics.txt", ".txt", ".abc")
        )
        songs.append(Song(name, path, style=(style or "").strip(), lyrics=lyrics or plain or "", abc=abc))
    if (folder / "batch.json").exists() and "expected" in (batch := read_json(folder / "batch.json")):
        songs += [Song(name, None) for name in {row["id"] for row in batch["results"]} - {song.id for song in songs}]
        if len(songs) < batch["expected"]:
            logger.warning(f"warning: {folder} has only {len(songs)} of its batch's {batch['expected']} songs")
    # "take-2" comes before "take-10".
    return sorted(songs, key=lambda song: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), song.id), song.id))


def _is_made_by_yue2(place: Path) -> bool:
    is_finished = (place / "request.json").exists() and (place / "result.json").exists()
    return is_finished or (place / "unfinished.json").exists() or (place / "failure.json").exists()


def _made_by_yue2(made: Path, audio: Path | None, folder: Path) -> Song:
    record = {key: value for name in RECORDS if (made / name).exists() for key, value in read_json(made / name).items()}
    request = read_json(made / "request.json") if (made / "request.json").exists() else record.get("request", {})
    fields = {name: request[name] for name in ("style", "lyrics", "cot", "seed") if request.get(name) is not None}
    name = made.resolve().name if made == folder else made.relative_to(folder).as_posix()
    is_cut = record.get("truncated", {}).get("abc", False)
    return Song(name, audio, abc=_text(made / "score.abc"), is_score_cut=is_cut, **fields)


def folded(name: str) -> str:
    """In any letter case, and with its accents apart, as macOS stores names, or joined, as people type them."""
    return unicodedata.normalize("NFC", name).casefold()


class SongIndex:
    """Finds the song that a row names: by its file's path from the folder, or else by its id."""

    def __init__(self, songs: Sequence[Song], folder: Path) -> None:
        self.folder = folder
        names = {song.audio.absolute().as_posix(): song for song in songs if song.audio}
        names |= {song.id: song for song in songs}
        self._songs = {folded(name): song for name, song in names.items()} | names

    def find(self, row: Row) -> Song | None:
        name = _file(row) or row.text("id")
        keys = name, (self.folder / name).absolute().as_posix(), Path(name).absolute().as_posix()
        return next((self._songs[each] for key in keys for each in (key, folded(key)) if each in self._songs), None)


def _listed(prompts: Path, found: list[Song], folder: Path) -> list[Song]:
    index, rows, songs = SongIndex(found, folder), read_table(prompts, NAMING_COLUMNS), []
    for row in sorted(rows, key=lambda row: row.number("candidate_index") if "candidate_index" in row.cells else 0):
        file = _file(row)
        name = row.text("id", file)
        song = index.find(row) or Song(name, folder / file if file and (folder / file).is_file() else None)
        texts: dict[str, Any] = {"style": row.text("tags")} if "tags" in row.cells else {}
        texts |= {name: row.text(name) for name in ("style", "lyrics", "style_target", "cot") if name in row.cells}
        if song.abc is None and row.cells.keys() & {"abc", "abc_path"}:
            texts["abc"] = row.text("abc", "") or read_text(prompts.parent / row.text("abc_path"))
        group = next((row.text(column) for column in GROUPING_COLUMNS if column in row.cells), "")
        songs.append(replace(song, id=name, prompt=group, **texts))
    return songs


def _file(row: Row) -> str | None:
    return next((row.text(column).replace("\\", "/") for column in NAMING_COLUMNS[1:] if column in row.cells), None)


def _text(path: Path) -> str | None:
    return read_text(path) if path.is_file() else None
