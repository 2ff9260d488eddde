import json
import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from yue2_base import InputError
from yue2_base.commands import Overwrite, Quiet, check_output, print_result
from yue2_base.files import write_text
from yue2_eval.commands.options import DEFAULT_MODELS, RESULTS, Models, Output, Prompts
from yue2_eval.results import Result, ResultFolder
from yue2_eval.songs import Song, find_songs

if TYPE_CHECKING:
    from yue2_eval.edits.experiment import Take

logger = logging.getLogger(__name__)


def edits(
    folder: Annotated[Path, Argument(help="Songs with their scores. The first score of each prompt is edited.")],
    requests: Annotated[Path | None, Option(help="Write the edits to this file, as input for `yue2 batch`.")] = None,
    performed: Annotated[Path | None, Option(help="Score the songs that were made from those requests.")] = None,
    kind: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="melody, harmony, rhythm, key or tempo; repeat it for more.  [default: all]"),
    ] = None,
    prompts: Prompts = None,
    output: Output = RESULTS,
    models: Models = DEFAULT_MODELS,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Edit scores in five ways; then, once they are performed, measure what changed and what was kept."""
    if (requests is None) == (performed is None):
        raise InputError("give either --requests FILE, to write the edits, or --performed FOLDER, to score them")
    from yue2_eval import transcribers
    from yue2_eval.edits import KINDS, experiment

    kinds = [each.strip().lower() for each in kind or KINDS]
    if unknown := [each for each in kinds if each not in KINDS]:
        raise InputError(f"there is no edit {unknown[0]!r}; choose from {', '.join(KINDS)}")
    if requests:
        check_output(requests, overwrite)
    else:
        transcribers.check(models.transcriber)
    takes, problems = experiment.plan(find_songs(folder, prompts), kinds)
    if not takes:
        causes = (f"{song}: {problem}" for song, problem in problems.items())
        raise InputError(f"no score in {folder} can be edited ({next(causes, 'these edits need a sung chorus')})")
    if requests:
        _write_requests(requests, takes, problems)
        return

    assert performed
    songs = _performances(performed, takes, problems)
    results = ResultFolder(output, not quiet)
    load = partial(transcribers.named, models.transcriber, results.device(models.device), **models.options(quiet))
    # A level below the measures that `songs` gathers.
    measure = replace(transcribers.measure(models.transcriber, models.base_model), name="edits/heard")
    transcribers.fill(results, measure, songs, load)

    def gather() -> Result:
        heard, lacking = transcribers.read(results, measure, songs)
        result = experiment.tables(takes, heard)
        return Result({"transcriber": models.transcriber, **result.summary}, result.tables, problems | lacking)

    results.publish("edits", gather)


def _write_requests(path: Path, takes: list[Take], problems: dict[str, str]) -> None:
    write_text(path, "".join(json.dumps(take.request(), ensure_ascii=False) + "\n" for take in takes))
    if problems:
        logger.warning(f"warning: {len(problems)} prompts have no edits, since they have no whole score")
    edited = Counter(kind for kind, _ in dict.fromkeys((take.edit.kind, take.song.id) for take in takes if take.edit))
    print_result({"requests": len(takes), "scores": edited, "problems": problems, "file": str(path)})


def _performances(folder: Path, takes: list[Take], problems: dict[str, str]) -> list[Song]:
    """A song for each take, even if it is missing. One that was made from another score goes to `problems` instead."""
    found = {song.id: song for song in find_songs(folder)}
    if not any(take.id in found for take in takes):
        raise InputError(f"{folder} holds none of the edited songs, such as {takes[-1].id}")
    songs = []
    for take in takes:
        if take.was_followed_by(song := found.get(take.id, Song(take.id, None))):
            songs.append(song)
        else:
            problems[take.id] = "it was made from another score than this edit"
    return songs
