"""The subcommands that create training data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yue2.cli.options import BaseModel, LyricsOptions, Recogniser
from yue2.config import DEFAULT_TRANSCRIBER
from yue2.workflows.lyrics_transcription import DEFAULT_RECOGNISER
from yue2_base import commands
from yue2_base.commands import Device, Offline, Quiet


def build_corpus(
    output: Annotated[Path, Argument(help="The songs are written to OUTPUT/train and OUTPUT/held_out.")],
    songs: Annotated[int, Option(min=1, help="The total number of songs. One in twenty is held out.")] = 2000,
    seed: Annotated[int, Option(help="The same seed gives the same songs.")] = 0,
    tunes: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="A directory of scores, which supply every fourth song's melody."),
    ] = None,
    any_length: Annotated[bool, Option("--any-length", help="Cut and repeat the tunes to any number of bars.")] = False,
    quiet: Quiet = False,
) -> None:
    """Compose and synthesize short songs to train on. Run it again to finish or enlarge a corpus."""
    from yue2.training.synthetic.builder import build

    commands.print_result(build(output, songs, seed, tunes, any_length, progress=not quiet))


def prepare_dataset(
    recordings: Annotated[Path, Argument(help="A directory of recordings, or a manifest in CSV or JSON Lines.")],
    output: Annotated[Path, Option(help="The directory of prepared songs.")],
    tokenizer: Annotated[
        str | None, Option(help="The semantic tokenizer.  [default: none; only scores can be trained]")
    ] = None,
    vae: Annotated[str, Option(help="standard, legacy, nano, a directory or a Hub repo.")] = "standard",
    transcriber: Annotated[str, Option(help="The model that transcribes missing scores.")] = DEFAULT_TRANSCRIBER,
    base_model: BaseModel = None,
    recogniser: Recogniser = DEFAULT_RECOGNISER,
    style: Annotated[str | None, Option(help="The style of recordings that have none.")] = None,
    lyrics: Annotated[
        str | None, Option(help="The lyrics of recordings that have none.  [default: transcribed]")
    ] = None,
    offline: Offline = False,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Convert recordings to scores, codes and latents to train on. Run it again to resume, or to pick up edits.

    Each recording may have the sidecar files NAME.style.txt, NAME.lyrics.txt and a score such as NAME.abc.
    """
    from yue2.training.preparation import prepare

    summary = prepare(
        recordings,
        output,
        style=style,
        lyrics=LyricsOptions(lyrics).read_lyrics(),
        tokenizer=tokenizer,
        vae=vae,
        transcriber=transcriber,
        base_model=base_model,
        recogniser=recogniser,
        device=device,
        local_files_only=offline,
        progress=not quiet,
    )
    commands.print_result(summary)
