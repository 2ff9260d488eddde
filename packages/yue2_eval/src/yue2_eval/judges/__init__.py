"""The models that score a song, behind one interface. Nothing slow is imported until a judge is made."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yue2_base import InputError
from yue2_base.files import file_record
from yue2_eval.judges.alignment import AllMusicCaps, MuLan
from yue2_eval.judges.judge import Judge, local_path
from yue2_eval.judges.lyrics import Lyrics
from yue2_eval.judges.q3o import Q3O
from yue2_eval.judges.quality import AudioBox, SongBench, SongEval
from yue2_eval.songs import Song, read_whole

if TYPE_CHECKING:
    from yue2_eval.heard import Transcriber

__all__ = ["AGREEMENT", "JUDGES", "Judge", "load", "parse", "require", "settings"]

AGREEMENT = "agreement"  # It is named like a judge, and its model is a transcriber.
JUDGES: dict[str, type[Judge]] = {
    judge.name: judge for judge in (Lyrics, SongBench, SongEval, AudioBox, MuLan, AllMusicCaps, Q3O)
}


def parse(names: Iterable[str]) -> dict[str, str | None]:
    """Each NAME or NAME=MODEL → the model by the name."""
    return {name.strip().lower(): model or None for name, _, model in (each.partition("=") for each in names)}


def require(name: str, model: str | None = None) -> type[Judge]:
    """The named judge, if it can run here with `model` (by default its own). Nothing is loaded."""
    if name not in JUDGES:
        raise InputError(f"there is no judge {name!r}; choose from {', '.join(JUDGES)}")
    judge = JUDGES[name]
    if missing := [module for module in judge.modules if not find_spec(module)]:
        raise InputError(f"the judge {name} needs {', '.join(missing)}: {judge.install_command()}")
    if model and model.startswith((".", "/", "~")) and not local_path(model).exists():
        raise InputError(f"there is no {model}, which was given as the model of the judge {name}")
    judge.check(model or judge.default_model)
    return judge


def load(
    name: str, model: str | None, device: str, transcriber: Transcriber, local_files_only: bool = False
) -> Callable[[Song], dict[str, Any]]:
    """A judge that reads each song's audio itself."""
    from yue2_eval.pretrained import offline

    kind = JUDGES[name]
    with offline(local_files_only):
        judge = kind(model or kind.default_model or "", device, transcriber)
    return lambda song: judge(read_whole(Path(song.audio or ""), kind.rate), song)


def settings(name: str, model: str | None = None) -> dict[str, Any]:
    """What a judge's results depend on, beside the song."""
    model = model or JUDGES[name].default_model or ""
    if (path := local_path(model)).is_file():
        return {"sha256": file_record(path)["sha256"]}
    if model and path.is_dir():  # Too large to hash on each run.
        files = {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in path.iterdir() if file.is_file()}
        return {"model": model, "files": files}
    return {"model": model}
