import logging
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yue2_base import InputError
from yue2_base.commands import Quiet
from yue2_base.files import read_json
from yue2_eval import judges
from yue2_eval.commands.options import DEFAULT_MODELS, RESULTS, Models, Output, Prompts
from yue2_eval.judges import AGREEMENT
from yue2_eval.results import Measure, ResultFolder
from yue2_eval.songs import find_songs

JUDGE_HELP = f"Repeat it for more. The names: {', '.join([*judges.JUDGES, AGREEMENT])}."

logger = logging.getLogger(__name__)


def songs(
    folder: Annotated[Path, Argument(help="Audio files from any system, or the songs that yue2 made.")],
    judge: Annotated[list[str] | None, Option(metavar="NAME[=MODEL]", help=JUDGE_HELP)] = None,
    prompts: Prompts = None,
    scores: Annotated[list[Path] | None, Option(metavar="CSV", help="From elsewhere: an id, and metrics.")] = None,
    output: Output = RESULTS,
    name: Annotated[str | None, Option(help="What to call the system.  [default: the folder's name]")] = None,
    models: Models = DEFAULT_MODELS,
    quiet: Quiet = False,
) -> None:
    """Score a folder of songs. The results also hold all that earlier runs scored into the same output."""
    from yue2_eval import scoring, transcribers

    chosen = judges.parse(judge or ())
    wants_agreement = AGREEMENT in chosen
    transcriber = chosen.pop(AGREEMENT, None) or models.transcriber
    for key, model in chosen.items():
        judges.require(key, model)
    if wants_agreement or "q3o" in chosen:
        transcribers.check(transcriber)
    found, source = find_songs(folder, prompts), folder.resolve()
    needs = {key: judges.JUDGES[key].fields for key in chosen} | ({AGREEMENT: ("abc",)} if wants_agreement else {})
    for key, fields in needs.items():
        if fields and not any(getattr(song, field) for song in found for field in fields):
            raise InputError(f"{key} needs each song's {fields[0]}, and none has one; list them with --prompts")
    tables = [scoring.imported(path, found, folder) for path in scores or []]
    results = ResultFolder(output, not quiet)
    earlier = read_json(output / "songs.json")["summary"] if (output / "songs.json").exists() else {}
    if earlier and earlier["folder"] != str(source) and name != earlier["name"]:
        cause = f"{output} holds the results of {earlier['folder']}"
        raise InputError(f"{cause}; choose another --output, or if the songs have moved, give --name {earlier['name']}")
    name = name or earlier.get("name") or source.name

    for measure, look_up in tables:
        results.fill(measure, found, lambda look_up=look_up: look_up)  # type: ignore[misc]
    device = results.device(models.device) if needs else models.device
    load_transcriber = cache(partial(transcribers.named, transcriber, device, **models.options(quiet)))
    hearing = partial(transcribers.measure, transcriber, models.base_model)
    if wants_agreement:
        transcribers.fill(results, hearing(), found, load_transcriber)
    for key, model in chosen.items():
        settings = judges.settings(key, model) | (hearing().settings if key == "q3o" else {})
        load = partial(judges.load, key, model, device, lambda path: load_transcriber()(path), models.offline)
        results.fill(Measure(key, settings, needs[key]), found, load)
    if not results.measures():
        logger.warning("warning: nothing is scored until you name a --judge, or give --scores")
    results.publish("songs", partial(scoring.gather, results, name, source, found))
