"""The `sheetsage2` command."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import yue2_score
from mert2 import FolderRun, Item
from sheetsage2 import __version__
from sheetsage2.config import RELEASED
from sheetsage2.training import STAGES
from sheetsage2.vocabulary import DEFAULT_PROMPTS, Vocabulary
from yue2_base import InputError, commands
from yue2_base.commands import Dtype, Loading, Overwrite, Quiet
from yue2_base.files import read_json, write_json
from yue2_base.training.stages import add_train_command

if TYPE_CHECKING:
    from sheetsage2.labels import Labels
    from sheetsage2.transcriber import Job

app = commands.application("Transcribe recordings into lead sheets: melody, chords, beats, key and sections.")
logger = logging.getLogger(__name__)

LABELLED, UNFINISHED = "labels.json", ".unfinished-"

Inputs = Annotated[list[Path], Argument(help="Audio or video files, or folders to search for them.")]


@app.command()
@commands.spread
def transcribe(
    inputs: Inputs,
    *,
    output: Annotated[Path, Option(help="Each recording's files go to OUTPUT/NAME.")] = Path("transcriptions"),
    melody_only: Annotated[bool, Option("--melody-only", help="Leave the chords out of the score.")] = False,
    prompts: Annotated[str, Option(help="What to listen for.")] = ",".join(DEFAULT_PROMPTS),
    max_seconds: Annotated[float | None, Option(help="Hear only the start of each recording.")] = None,
    overlap: Annotated[float | None, Option(help="Seconds that two windows share.  [default: 2/3 of one]")] = None,
    lookahead: Annotated[float | None, Option(help="Seconds left to the next window.  [default: 1/3]")] = None,
    render_score: Annotated[bool, Option("--render-score", help="Also engrave the score, as score.svg.")] = False,
    render_audio: Annotated[bool, Option("--render-audio", help="Also play the score, as score.flac.")] = False,
    batch_size: Annotated[int, Option(min=1, help="Recordings at a time.")] = 4,
    model: Annotated[str, Option(help="nano, a checkpoint folder or a Hub repo.")] = RELEASED,
    base_model: Annotated[str | None, Option(help="An adapter's parent.  [default: the one that it names]")] = None,
    dtype: Dtype = "float32",
    overwrite: Overwrite = False,
    loading: Loading,
) -> None:
    """Transcribe each recording, going on from what is done. The exit status is 1 if any failed."""
    tasks, show = prompts.lower().replace(",", " ").split(), not loading.quiet
    Vocabulary().prompt(tasks)
    run = FolderRun(inputs, output, "", loading)
    from sheetsage2.model import SheetSage2
    from sheetsage2.transcriber import Transcriber

    network = SheetSage2.from_pretrained(model, base_model, dtype=dtype, defer=["encoder"], **run.options)
    transcriber = Transcriber(network, None, tasks, max_seconds, overlap, lookahead, melody_only, show)
    assert network.checkpoint
    settings: dict[str, Any] = {"model": network.checkpoint.fingerprint(progress=show), "dtype": dtype}
    settings |= {"prompts": sorted(tasks), "max_seconds": max_seconds, "margins": list(transcriber.margins)}
    items = run.pending(settings | {"melody_only": melody_only}, partial(_origin, "result.json"), overwrite)
    if items:
        network.load(show)
    for index, result in transcriber.run(map(_job, items), batch_size):
        item = items[index]
        try:
            if isinstance(result, Exception):
                raise result
            if melody_only and result.score is None:
                raise InputError(f"{item.source} has no melody score: {result['abc_error']}")
            facts = {"bars": result["abc_measures"], "notes": result["melody_notes"], "abc_error": result["abc_error"]}
            _publish(run, item, partial(result.save, extra={"origin": item.origin}), **facts)
        except (InputError, OSError) as error:
            run.fail(item.source, error)
            continue
        _windows_file(item).unlink(missing_ok=True)
        for warning in [*result["warnings"], *([f"no score: {result['abc_error']}"] if result.score is None else [])]:
            logger.warning(f"warning: {item.source}: {warning}")
    for source, folder in run.targets.items():
        try:
            if run.rows[source]["status"] != "failed":
                _render(folder, ["score.svg"] * render_score + ["score.flac"] * render_audio)
        except (InputError, OSError) as error:
            run.fail(source, error)
    run.finish()


@app.command()
@commands.spread
def label(
    inputs: Inputs,
    *,
    model: Annotated[str, Option(help="A Prober, as `train prober` leaves it: a folder or a Hub repo.")],
    output: Annotated[Path, Option(help="Each recording's tables go to OUTPUT/NAME.")] = Path("labels"),
    dtype: Dtype = "float32",
    overwrite: Overwrite = False,
    loading: Loading,
) -> None:
    """Annotate recordings with a Prober, for `prepare`, skipping those done. The exit status is 1 if any failed."""
    run = FolderRun(inputs, output, "", loading)
    from sheetsage2.prober.model import Prober

    prober = Prober.from_pretrained(model, dtype=dtype, **run.options)
    prober.trained_heads()  # Said once, and not for each recording.
    assert prober.checkpoint
    settings = {"model": prober.checkpoint.fingerprint(progress=not loading.quiet), "dtype": dtype}
    for item in run.pending(settings, partial(_origin, LABELLED), overwrite):
        try:
            labels = prober.label(item.source)
            _publish(run, item, partial(_save_labels, labels, item), beats=len(labels.beats or ()))
        except (InputError, OSError) as error:
            run.fail(item.source, error)
    run.finish()


@app.command()
def prepare(
    recordings: Annotated[Path, Argument(help="A folder, each with NAME/*.lab or a score beside it, or a manifest.")],
    output: Annotated[Path, Option(help="The folder for the shards.")],
    annotations: Annotated[Path | None, Option(help="The output of `label` or `transcribe` for them.")] = None,
    quiet: Quiet = False,
) -> None:
    """Store recordings with their annotations for `train`, going on from what is done."""
    from sheetsage2.training.prepare import prepare

    commands.print_result(prepare(recordings, output, annotations, not quiet))


add_train_command(app, "Train a model on annotated recordings.", list(STAGES.values()))


def _render(folder: Path, names: list[str]) -> None:
    """From the file, so that a later run can add them, and shows the user's corrections."""
    abc = folder / "score.abc"
    for path in (folder / name for name in names if abc.exists()):
        if not path.exists() or path.stat().st_mtime < abc.stat().st_mtime:
            yue2_score.load(abc).save(path)


def _windows_file(item: Item) -> Path:
    """Where a recording's finished windows wait for the rest."""
    return item.target.with_name(f"{UNFINISHED}{hashlib.sha256(os.fsencode(item.target.name)).hexdigest()[:16]}.json")


def _job(item: Item) -> Job:
    from sheetsage2.transcriber import Job

    stored = _stored(path := _windows_file(item))
    windows = stored["windows"] if stored.get("origin") == item.origin else []
    return Job(item.source, None, windows, lambda: write_json(path, {"origin": item.origin, "windows": windows}))


def _publish(run: FolderRun, item: Item, save: Callable[[Path], None], **facts: Any) -> None:
    """A new folder appears whole, and never in the place of one that another command has made in the meantime."""
    if not item.target.exists():
        item.target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=UNFINISHED, dir=item.target.parent) as scratch:
            save(folder := Path(scratch, item.target.name))
            if not item.target.exists():
                folder.rename(item.target)
                run.done(item, **facts)
                return
    if run.is_due(item):
        save(item.target)
        run.done(item, **facts)


def _save_labels(labels: Labels, item: Item, folder: Path) -> None:
    """No table of an earlier run is left, since `prepare` would read it."""
    for stale in [*folder.glob(LABELLED), *folder.glob("*.lab")]:
        stale.unlink()
    labels.save(folder)
    write_json(folder / LABELLED, {"origin": item.origin})


def _origin(record: str, folder: Path) -> object:
    return _stored(folder / record).get("origin")


def _stored(path: Path) -> dict[str, Any]:
    with suppress(InputError, OSError):
        return read_json(path)
    return {}


def main() -> None:
    commands.run(app, __version__)
