"""The `singable` command."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import singable
from singable import __version__
from singable.defaults import TOPICAL
from singable.training import STAGES
from yue2_base import commands
from yue2_base.commands import Loading, Overwrite, Quiet, spread
from yue2_base.extras import require_extra
from yue2_base.files import read_text, write_text
from yue2_base.training.stages import add_train_command
from yue2_score import ScoreFile

app = commands.application("Lyrics that fit a melody: check them, or write them.")
logger = logging.getLogger(__name__)


@app.command()
@spread
def check(
    source: ScoreFile,
    lyrics: Annotated[Path, Argument(help="A text file, in English or Chinese, with one sung line on each line.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Set lyrics against the notes, line by line. The exit status is 1 if they do not fit."""
    text = read_text(lyrics)
    fit = singable.check(source.load(), text)
    if as_json:
        commands.print_result(fit.to_dict())
    else:
        print(fit)
    raise Exit(0 if fit.ok else 1)


@app.command()
@spread
def write(
    source: ScoreFile,
    about: Annotated[str | None, Option(help="A topic. It needs an instruction-tuned model.")] = None,
    keep: Annotated[Path | None, Option(help="Lyrics to keep, with ? in place of each line to rewrite.")] = None,
    seed: Annotated[int, Option(min=0, help="Another seed gives other words.")] = 0,
    output: Annotated[Path | None, Option(help="Write them to this file too.")] = None,
    model: Annotated[
        str | None, Option(help=f"A folder or Hub repo. The default is our adapter, or with --about {TOPICAL}.")
    ] = None,
    overwrite: Overwrite = False,
    *,
    loading: Loading,
) -> None:
    """Print English lyrics with a syllable for each note, ready for `yue2 generate`."""
    from singable.lyricist import Lyricist, slots_of, topic

    if output:
        commands.check_output(output, overwrite)
    about, kept, score = topic(about), read_text(keep) if keep else None, source.load()
    slots_of(score, kept)  # Mistakes are found before a model loads.
    lyricist = Lyricist.from_pretrained(model or singable.default_model(about), **loading.options)
    lyrics = lyricist.write(score, about=about, keep=kept, seed=seed, progress=not loading.quiet)
    print(lyrics)
    if output:
        write_text(output, lyrics + "\n")
    if kept and not singable.check(score, lyrics).ok:
        logger.warning("warning: some kept lines do not fit their notes; `singable check` shows which")


@app.command()
def prepare(
    sources: Annotated[list[Path], Argument(help="Scores with lyrics, verse as .txt or .jsonl, or folders of them.")],
    output: Annotated[Path, Option(help="It gets train, validation and test.")],
    quiet: Quiet = False,
) -> None:
    """Read songs and verse for `train`, and split them by author and tune, going on from what is done."""
    require_extra("preparing", ["torch"], "singable", "train")
    from singable.training.prepare import prepare

    commands.print_result(prepare(sources, output, not quiet))


add_train_command(app, "Train an adapter that writes lyrics.", list(STAGES.values()))


def main() -> None:
    commands.run(app, __version__)
