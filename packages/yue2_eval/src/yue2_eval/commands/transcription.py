from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from yue2_base import InputError, commands
from yue2_eval.commands.options import RESULTS, Output
from yue2_eval.results import ResultFolder


def transcription(
    reference: Annotated[Path, Argument(help="A LAB or MIDI file, one track's folder, or a folder of tracks.")],
    estimate: Annotated[Path, Argument(help="The same, such as the output of sheetsage2 transcribe.")],
    task: Annotated[
        Literal["beat", "downbeat", "key", "chord", "structure", "vocal", "melody"] | None,
        Option(case_sensitive=False, help="Score only this. It is also what files hold whose names do not tell."),
    ] = None,
    columns: Annotated[str, Option(help="Of notes with no header, like start,hz,duration or start,end,midi.")] = "",
    estimate_columns: Annotated[str, Option(help="The estimates' columns, if they differ.")] = "",
    midi_track: Annotated[list[str] | None, Option(metavar="NAME", help="It has the melody. May be repeated.")] = None,
    files: Annotated[str, Option(help="Read only the references with such names, like '*_audio.txt'.")] = "*",
    output: Output = RESULTS,
    quiet: commands.Quiet = False,
) -> None:
    """Score beats, downbeats, key, chords, sections and melody against reference annotations."""
    from yue2_eval.transcription.dataset import pair_up, score_tracks
    from yue2_eval.transcription.tracks import Track, find_tracks, task_in_name

    named = [each for each in map(task_in_name, (reference, estimate)) if each]
    if not task and len({*named}) > 1 and {*named} != {"vocal", "melody"}:
        raise InputError(f"{reference} is named as {named[0]} but {estimate} as {named[1]}; pass --task")
    unnamed = task or next(iter(named), None)
    references, estimates = find_tracks(reference, unnamed, files or "*"), find_tracks(estimate, unnamed)
    if len(references) == len(estimates) == 1:  # Then their names need not agree.
        estimates = dict(zip(references, estimates.values(), strict=True))
    pairs = pair_up(references, estimates)

    readers = (
        partial(Track.read, columns=names.replace(",", " ").split(), midi_tracks=midi_track or ())
        for names in (columns, estimate_columns or columns)
    )
    result = score_tracks(pairs, task, next(readers), next(readers), progress=not quiet and len(pairs) > 1)
    ResultFolder(output, not quiet).publish("transcription", lambda: result)
