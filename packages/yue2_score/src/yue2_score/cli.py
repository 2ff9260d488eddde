"""The `yue2-score` command."""

import sys
import tempfile
import webbrowser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yue2_base import commands
from yue2_base.commands import Overwrite, spread
from yue2_base.files import write_text
from yue2_score import __version__, differences, files, page
from yue2_score.errors import ScoreError
from yue2_score.options import ScoreFile
from yue2_score.overview import summary
from yue2_score.score import Score

app = commands.application("Check, convert, edit, compare and show lead sheets for YuE2.")

Source = Annotated[Path, Argument(help="An ABC, MIDI or MusicXML file.")]
Output = Annotated[
    Path | None, Argument(help=f"The file to write: {', '.join(files.WRITABLE)}. Without it, ABC is printed.")
]
Many = list[str] | None


@app.command()
@spread
def check(source: ScoreFile) -> None:
    """Sum a score up, or say where it is broken."""
    score = source.load(report=False)
    for name, value in [*summary(score).items(), *(("note", line) for line in score.report)]:
        print(f"{name:14}{value}")


@app.command()
@spread
def convert(source: ScoreFile, output: Output = None, overwrite: Overwrite = False) -> None:
    """Write a score in another format. ABC comes out in YuE2's dialect."""
    _check_output(output, overwrite)
    _write(source.load(), output)


@app.command()
@spread
def edit(
    source: ScoreFile,
    output: Output = None,
    notes: Annotated[Many, Option(metavar="BAR:ABC", help="New vocal bars, such as '5:c4d4e8|g16'.")] = None,
    ins_notes: Annotated[Many, Option(metavar="BAR:ABC", help="The same for the instrument.")] = None,
    chords: Annotated[Many, Option(metavar="BAR:CHORDS", help="New chords, such as '5:C|Am F|G . . G7'.")] = None,
    sections: Annotated[str | None, Option(metavar="BAR:LABEL,…", help="New sections: '1:intro,5:verse'.")] = None,
    order: Annotated[str | None, Option(metavar="SECTION,…", help="Play just these: 'chorus,verse 2,chorus'.")] = None,
    repeat: Annotated[Many, Option(metavar="SECTION[:TIMES]", help="Play it twice, or TIMES times.")] = None,
    drop: Annotated[Many, Option(metavar="SECTION", help="Leave it out.")] = None,
    rename: Annotated[Many, Option(metavar="SECTION:LABEL", help="Give it another label.")] = None,
    transpose: Annotated[int | None, Option(metavar="SEMITONES", help="Move notes, chords and keys.")] = None,
    key: Annotated[str | None, Option(help="Transpose to this key, such as Bb or F#m.")] = None,
    bpm: Annotated[int | None, Option(help="Quarter notes a minute.")] = None,
    melody_only: Annotated[bool, Option("--melody-only", help="Remove the chords.")] = False,
    instrumental: Annotated[bool, Option("--instrumental", help="Move the tune to the instrument.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Change a score, and say on stderr what changed. Edits apply in the order in which they are listed here."""
    _check_output(output, overwrite)
    score = original = source.load()
    for voice, changes in (("vocal", notes), ("instrumental", ins_notes)):
        for bar, music in map(_at_bar, changes or ()):
            score = score.replace_notes(bar, music, voice)
    for bar, symbols in map(_at_bar, chords or ()):
        score = score.replace_chords(bar, symbols)
    if sections is not None:
        score = score.with_sections(dict(map(_at_bar, sections.split(","))))
    if order is not None:
        score = score.reorder(order.split(","))
    for text in repeat or ():
        section, _, times = text.partition(":")
        score = score.repeat(section, _number(times or "2", text))
    if drop:
        score = score.drop(*drop)
    for text in rename or ():
        section, _, label = text.partition(":")
        score = score.rename(section, label)
    score = score if transpose is None else score.transpose(transpose)
    score = score if key is None else score.in_key(key)
    score = score if bpm is None else score.with_tempo(bpm)
    score = score.melody_only() if melody_only else score
    score = score.to_instrument() if instrumental else score
    _write(score, output)
    print("\n".join(differences.diff(original, score)) or "nothing changed", file=sys.stderr)


@app.command()
def diff(old: Source, new: Source) -> None:
    """Say what differs between two scores."""
    print("\n".join(differences.diff(files.load(old), files.load(new))) or "no musical difference")


@app.command()
@spread
def show(
    source: ScoreFile,
    output: Annotated[Path | None, Argument(help="The .html file to write. Without it, a temporary one.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """See and hear a score on one web page. From a terminal, it opens in the browser."""
    if output and output.suffix.lower() != ".html":
        raise ScoreError("the name must end in .html; `convert` writes other formats", source=output)
    if output:
        commands.check_output(output, overwrite)
    html = page.html(source.load(), source.path.name)
    output = output or Path(tempfile.mkdtemp(prefix="yue2-score-"), "score.html")
    write_text(output, html)
    print(output)
    if sys.stdout.isatty():
        webbrowser.open(output.absolute().as_uri())


def _check_output(output: Path | None, overwrite: bool) -> None:
    if output:
        files.check_name(output)
        commands.check_output(output, overwrite)


def _write(score: Score, output: Path | None) -> None:
    if (not output or output.suffix.lower() == ".abc") and score.lyrics:
        print("note: the dialect has no place for the lyrics; convert the source to .txt for them", file=sys.stderr)
    if output:
        score.save(output)
        print(output)
    else:
        print(score.to_abc(), end="")


def _at_bar(text: str) -> tuple[int, str]:
    bar, _, rest = text.partition(":")
    if not rest.strip():
        raise ScoreError(f"{text!r} must be a bar's number, a colon, and what goes there")
    return _number(bar, text), rest


def _number(digits: str, text: str) -> int:
    if not digits.strip().isdecimal() or len(digits) > 9:
        raise ScoreError(f"in {text!r}, {digits!r} must be a number")
    return int(digits)


def main() -> None:
    commands.run(app, __version__)
