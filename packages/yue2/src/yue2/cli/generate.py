"""The subcommands that generate songs from a request, a recording or a list of requests."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from yue2.cli.options import (
    CHECKPOINT_HELP,
    AbcFile,
    BaseModel,
    CfgScale,
    ControlOptions,
    Cot,
    LyricsOptions,
    ModelOptions,
    OutputOptions,
    Recogniser,
    Resume,
    Seed,
    Style,
)
from yue2.cli.request_files import read_batch, read_request
from yue2.controls.score_controls import ScoreControls
from yue2.inference.job import GenerationJob
from yue2.inference.request_context import RequestContext
from yue2.workflows.job_factory import create_job
from yue2.workflows.lyrics_transcription import DEFAULT_RECOGNISER
from yue2.workflows.output_directory import generate_in_directory
from yue2_base import InputError, commands
from yue2_base.files import require_writable

if TYPE_CHECKING:
    from yue2.inference.song_engine import SongEngine


def generate_song(
    style: Style = None,
    *,
    lyrics_options: LyricsOptions,
    request: Annotated[Path | None, Option(help="A JSON request. Flags override it.")] = None,
    abc_file: AbcFile = None,
    cot: Cot = None,
    seed: Seed = None,
    cfg_scale: CfgScale = None,
    control_options: ControlOptions,
    output_options: OutputOptions,
    model_options: ModelOptions,
) -> None:
    """Generate one song. With no style, lyrics or request, it is a short demo in Mandarin."""
    lyrics = lyrics_options.read_lyrics()
    flags = {"style": style, "lyrics": lyrics, "abc": abc_file, "cot": cot, "seed": seed, "cfg_scale": cfg_scale}
    job, has_explicit_id = _parse_job(request, flags, control_options, output_options, model_options)
    commands.print_result(run_job(model_options.load_engine(), job, output_options, has_explicit_id))


def generate_cover(
    recording: Annotated[Path, Argument(exists=True, dir_okay=False, help="Any common audio or video file.")],
    style: Style = None,
    *,
    lyrics_options: LyricsOptions,
    keep: Annotated[
        Literal["melody", "full"], Option(case_sensitive=False, help="The melody alone, or with its chords.")
    ] = "melody",
    max_seconds: Annotated[float | None, Option(help="Cover only the start of the recording.")] = None,
    transcriber: Annotated[str | None, Option(help=f"{CHECKPOINT_HELP}  [default: the model's]")] = None,
    base_model: BaseModel = None,
    recogniser: Recogniser = DEFAULT_RECOGNISER,
    seed: Seed = None,
    cfg_scale: CfgScale = None,
    control_options: ControlOptions,
    output_options: OutputOptions,
    model_options: ModelOptions,
) -> None:
    """Transcribe a recording, and perform its score in another style."""
    lyrics = lyrics_options.read_lyrics()
    if style is None:
        raise InputError('a cover needs --style; pass "" to leave it empty')
    flags = {"style": style, "lyrics": lyrics or "", "cot": keep, "seed": seed, "cfg_scale": cfg_scale}
    job, has_explicit_id = _parse_job(None, flags, control_options, output_options, model_options)
    from yue2.workflows.cover import CoverSource, build_cover_job

    source = CoverSource(
        recording,
        max_seconds=max_seconds,
        transcriber=transcriber,
        base_model=base_model,
        recogniser=recogniser if lyrics is None else None,
        lyrics_directory=output_options.output / "lyrics",
    )
    engine = model_options.load_engine()
    job = build_cover_job(engine, job, source, RequestContext(), output_options.plan_only)
    commands.print_result(run_job(engine, job, output_options, has_explicit_id))


def generate_batch(
    input: Annotated[Path, Option(help="JSON Lines: one request per line, each with a unique id.")],
    output: Annotated[Path, Option(help="Each song is written to OUTPUT/ID.")] = Path("runs/batch"),
    batch_size: Annotated[
        int | None, Option(min=1, help="Concurrent songs.  [default: as many as fit in memory, up to 8]")
    ] = None,
    cot: Cot = None,
    resume: Resume = False,
    *,
    model_options: ModelOptions,
) -> None:
    """Generate many songs. OUTPUT/batch.json reports on them; the exit status is 1 if any failed.

    Under torchrun, each rank generates a shard of the requests, and failures appear only in the report.
    """
    jobs = read_batch(input, {"cot": cot}, model_options.load_generation_config())
    require_writable(output)
    from yue2.workflows.batch import generate_batch_in_directory
    from yue2_base.devices import rank_device

    rank, world_size = commands.torchrun_rank()
    model_options.device = rank_device(model_options.device, world_size)
    logging.getLogger("yue2").setLevel(logging.WARNING if model_options.quiet else logging.INFO)
    engine = model_options.load_engine()
    all_succeeded = generate_batch_in_directory(
        engine, jobs, output, resume=resume, batch_size=batch_size, rank=rank, world_size=world_size
    )
    if not all_succeeded and world_size == 1:  # On a nonzero exit status, torchrun would terminate the other ranks.
        raise Exit(1)


def run_job(engine: SongEngine, job: GenerationJob, options: OutputOptions, has_explicit_id: bool) -> dict[str, Any]:
    """Run the workflow that `options` select, and return the summary to print."""
    if options.best_of == 1:
        return generate_in_directory(
            engine,
            job,
            options.output,
            has_explicit_id=has_explicit_id,
            resume=options.resume,
            plan_only=options.plan_only,
        )
    from yue2.workflows.best_of import CandidateSelector

    engine.validate_job(job)
    selector = CandidateSelector(engine, job, options.best_of, options.judge)
    return selector.select_in_directory(options.output, has_explicit_id=has_explicit_id, resume=options.resume)


def _parse_job(
    request_path: Path | None,
    flags: dict[str, Any],
    control_options: ControlOptions,
    output_options: OutputOptions,
    model_options: ModelOptions,
) -> tuple[GenerationJob, bool]:
    """Return the validated job that the arguments specify, and whether they specify its id."""
    generation = model_options.load_generation_config()
    job, has_explicit_id = read_request(request_path, flags | {"id": output_options.id}, generation)
    # The controls are added separately, so that their errors are not attributed to the request file.
    job = create_job(job.request, job.generation, ScoreControls(**vars(control_options)))
    output_options.validate_for_job(job, has_explicit_id)
    return job, has_explicit_id
