"""The transcribers by name, and keeping what they hear in a result folder."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from yue2_base import NANO, InputError
from yue2_base.extras import require_extra
from yue2_eval.heard import Heard, Transcriber
from yue2_eval.judges.judge import local_path
from yue2_eval.results import Measure, ResultFolder, Values
from yue2_eval.songs import Song

MEASURE = "heard"
PITCH, SHEETSAGE2 = "pitch", "sheetsage2"


def check(name: str) -> None:
    """Refuse a transcriber that is unknown or not installed. Nothing is loaded."""
    if name == PITCH:
        require_extra("the pitch tracker", ["swift_f0"], "yue2_eval", "pitch")
    elif name not in (SHEETSAGE2, NANO) and "/" not in name and not local_path(name).is_dir():
        raise InputError(
            f"there is no transcriber {name!r}; give sheetsage2, nano, pitch, or a SheetSage2 folder or repo"
        )
    elif not (find_spec("sheetsage2") and find_spec("mert2")):
        raise InputError("this transcriber needs SheetSage2: pip install packages/mert2 packages/sheetsage2")


def named(name: str = SHEETSAGE2, device: str = "auto", base_model: str | None = None, **options: Any) -> Transcriber:
    """ "pitch" gives only notes. "sheetsage2" is the released model, and any other name a checkpoint, for `options`."""
    check(name)
    if name == PITCH:
        from yue2_eval.pitch import PitchTracker

        return PitchTracker()
    from sheetsage2 import RELEASED, SheetSage2

    model = SheetSage2.from_pretrained(RELEASED if name == SHEETSAGE2 else name, base_model, device=device, **options)
    return lambda path: Heard.from_sheetsage2(model.transcribe(path, progress=False))


def measure(name: str, base_model: str | None = None) -> Measure:
    """Under which a transcription is kept."""
    if name == PITCH:
        return Measure(MEASURE, {"transcriber": name, "swift_f0": version("swift-f0")})
    transcriber = name if name == SHEETSAGE2 else _identity(name)
    return Measure(MEASURE, {"transcriber": transcriber, "base_model": base_model and _identity(base_model)})


def fill(folder: ResultFolder, kept: Measure, songs: Sequence[Song], load: Callable[[], Transcriber]) -> None:
    """Transcribe this rank's share of the songs that the folder lacks. `load` is called only if there are any."""

    def work() -> Callable[[Song], Values]:
        transcribe = load()
        return lambda song: transcribe(Path(song.audio or "")).to_dict()

    folder.fill(kept, songs, work)


def read(folder: ResultFolder, kept: Measure, songs: Sequence[Song]) -> tuple[dict[str, Heard], dict[str, str]]:
    """By song id: the transcriptions so far, and why the other songs have none."""
    values, problems = folder.read(kept, songs)
    return {song: Heard(**each) for song, each in values.items()}, problems


def _identity(checkpoint: str) -> str:
    """A folder is known by its weights' date too, since training writes new ones in the same place."""
    folder = local_path(checkpoint)
    dates = [int(path.stat().st_mtime) for path in folder.glob("*.safetensors")]
    return f"{folder.resolve()} ({max(dates)})" if dates else checkpoint
