"""The subcommands that derive a new song from a finished one."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from yue2.cli.generate import run_job
from yue2.cli.options import AbcFile, ControlOptions, LyricsOptions, ModelOptions, OutputOptions, Style
from yue2.inference.job import GenerationJob
from yue2.results import SongResult, SymbolicPlan
from yue2.storage import SCORE_FILE
from yue2.workflows.revisions import create_edit_job, create_extension_job, create_retake_job
from yue2_base import NANO, InputError, commands
from yue2_base.files import read_text

SongDirectory = Annotated[Path, Argument(help="The directory of a finished song. It is never changed.")]
Seed = Annotated[int | None, Option(help="Another seed gives another performance.")]

TIME_PATTERN = re.compile(r"(?:(?P<minutes>\d{1,3}):(?=[0-5]\d))?(?P<seconds>\d{1,5}(?:[.,]\d+)?)s?")


def edit_song(
    song: SongDirectory,
    style: Style = None,
    *,
    lyrics_options: LyricsOptions,
    abc_file: AbcFile = None,
    seed: Seed = None,
    control_options: ControlOptions,
    output_options: OutputOptions,
    model_options: ModelOptions,
) -> None:
    """Perform a song again with another score, style or lyrics. If you have edited its score.abc, that is used."""
    source = SongResult.load(song)
    score_path = song / SCORE_FILE
    if not abc_file and score_path.is_file() and read_text(score_path) != source.abc:
        abc_file = score_path
    changes = {"style": style, "lyrics": lyrics_options.read_lyrics(), "abc": abc_file, "seed": seed}
    job = create_edit_job(source, model_options.load_generation_config(), changes | vars(control_options))
    summary = _run_revision(job, output_options, model_options)
    new_plan = SymbolicPlan.load_unverified(Path(summary["output"]))
    commands.print_result(summary | {"changes": new_plan.describe_changes(source.semantic.plan)})


def extend_song(
    song: SongDirectory,
    lyrics_options: LyricsOptions,
    seed: Seed = None,
    *,
    output_options: OutputOptions,
    model_options: ModelOptions,
) -> None:
    """Add sections to a song, or without lyrics an outro. All but its last seconds are retained."""
    source = SongResult.load(song)
    job = create_extension_job(source, model_options.load_generation_config(), lyrics_options.read_lyrics(), seed)
    commands.print_result(_run_revision(job, output_options, model_options))


def retake_span(
    song: SongDirectory,
    start: Annotated[str, Option("--from", help="The start time, such as 62 or 1:02.")],
    end: Annotated[str, Option("--to", help="The end time, such as 1:20.5.")],
    seed: Seed = None,
    *,
    output_options: OutputOptions,
    model_options: ModelOptions,
) -> None:
    """Regenerate one span of a song, and retain the rest."""
    source = SongResult.load(song)
    job = create_retake_job(source, model_options.load_generation_config(), _parse_time(start), _parse_time(end), seed)
    commands.print_result(_run_revision(job, output_options, model_options))


def _run_revision(job: GenerationJob, output_options: OutputOptions, model_options: ModelOptions) -> dict[str, Any]:
    """Run `job`. The id defaults to SOURCE_ID-OPERATION, and the model to nano if nano generated the source."""
    parent = job.parent
    assert parent
    has_explicit_id = bool(output_options.id)
    job = job.with_id(output_options.id or f"{job.request.id:.150}-{parent.operation}")
    output_options.validate_for_job(job, has_explicit_id)
    from yue2.inference.loader import is_nano_fingerprint

    if not model_options.model and is_nano_fingerprint(parent.song.weights["mot"]):
        model_options.model = NANO
    return run_job(model_options.load_engine(), job, output_options, has_explicit_id)


def _parse_time(text: str) -> float:
    """Parse [MINUTES:]SECONDS into seconds."""
    match = TIME_PATTERN.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text!r} is not a time; use a format such as 62, 1:02 or 1:02.5")
    return 60 * int(match["minutes"] or 0) + float(match["seconds"].replace(",", "."))
