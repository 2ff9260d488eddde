"""Generating many songs with continuous batching, in memory or into directories with a `batch.json` report."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from yue2.inference.job import GenerationJob, GenerationState
from yue2.inference.request_context import RequestContext
from yue2.inference.song_engine import SongEngine, Task
from yue2.protocol import is_integer_in_range
from yue2.results import SongResult
from yue2.storage import FAILURE_FILE
from yue2.workflows.output_directory import (
    build_failure_record,
    build_resume_key,
    create_directory_task,
    log_resume_hint_on_interrupt,
    validate_song_directory,
)
from yue2_base import InputError
from yue2_base.commands import describe
from yue2_base.files import read_json, write_json

REPORT_FILE = "batch.json"
REPORT_LOCK_FILE = ".batch.lock"

logger = logging.getLogger(__name__)


def run_jobs[T](
    engine: SongEngine,
    jobs: Sequence[GenerationJob],
    create_task: Callable[[int, RequestContext], Task[T]],
    batch_size: int | None = None,
) -> Generator[tuple[int, T | Exception]]:
    """Validate `jobs`, then run `create_task(index, context)` for each of them in one batch.

    Yields each job's index and its result or exception, in order of completion. `batch_size` defaults to the number
    of jobs that fit in memory.
    """
    if batch_size is not None and not is_integer_in_range(batch_size, 1):
        raise InputError(f"batch_size must be a positive integer, not {batch_size!r}")
    for job in jobs:
        engine.validate_job(job, check_prompt_length=False)
    tasks = (create_task(index, RequestContext(show_token_progress=False)) for index in range(len(jobs)))
    yield from engine.run_batch(tasks, batch_size or engine.get_max_batch_size(jobs))


def generate_batch(
    engine: SongEngine,
    jobs: Sequence[GenerationJob],
    batch_size: int | None = None,
    cancelled: Callable[[int], bool] | None = None,
    on_token: Callable[[int, str, int], None] | None = None,
) -> list[SongResult | Exception]:
    """Return the song or exception of each job, in job order. The callbacks take the job's index first."""

    def create_task(index: int, context: RequestContext) -> Task[SongResult]:
        context.cancelled = partial(cancelled, index) if cancelled else None
        context.on_token = partial(on_token, index) if on_token else None
        return engine.generate_song(jobs[index], GenerationState(), context)

    outcomes = dict(run_jobs(engine, jobs, create_task, batch_size))
    return [outcomes[index] for index in range(len(jobs))]


def generate_batch_in_directory(
    engine: SongEngine,
    jobs: Sequence[GenerationJob],
    output_directory: Path,
    *,
    resume: bool,
    batch_size: int | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> bool:
    """Generate this rank's shard of `jobs`, each into `output_directory`/ID, and return whether all succeeded.

    A failed job does not stop the others. `batch.json` is updated after each job.
    """
    shard = jobs[rank::world_size]
    for job in shard:
        resume_key = build_resume_key(engine.models, job) if resume else None
        validate_song_directory(output_directory / job.request.id, resume_key)

    def create_task(index: int, context: RequestContext) -> Task[dict[str, Any]]:
        job = shard[index]
        return create_directory_task(engine, job, context, output_directory, has_explicit_id=True, resume=resume)

    # Rows from an earlier run may be stale.
    _update_report(output_directory, jobs, {job.request.id: None for job in shard})
    all_succeeded = True
    with (
        log_resume_hint_on_interrupt(output_directory),
        closing(run_jobs(engine, shard, create_task, batch_size)) as outcomes,
    ):
        for completed_count, (index, outcome) in enumerate(outcomes, 1):
            song_id = shard[index].request.id
            if isinstance(outcome, Exception):
                logger.error(f"error: {song_id}: {describe(outcome)}")
                all_succeeded = False
                row = build_failure_record(shard[index], outcome)
                if not (output_directory / song_id).exists():  # The job failed before it created its directory.
                    write_json(output_directory / song_id / FAILURE_FILE, row)
            else:
                logger.info(f"song {completed_count} of {len(shard)} is done: {song_id}")
                result = outcome["result"] if outcome.get("resumed") else outcome
                row = {"id": song_id, "status": "complete", "identity": result["identity"]}
            _update_report(output_directory, jobs, {song_id: row})
    return all_succeeded


def _update_report(
    output_directory: Path, jobs: Sequence[GenerationJob], changed_rows: dict[str, dict[str, Any] | None]
) -> None:
    """Set rows of `batch.json` by song id, or remove those mapped to None. Other ranks update the same file."""
    path = output_directory / REPORT_FILE
    with FileLock(output_directory / REPORT_LOCK_FILE):
        rows_by_id: dict[str, Any] = {}
        with suppress(InputError, KeyError, OSError, TypeError):  # A missing or corrupt report is replaced.
            rows_by_id = {row["id"]: row for row in read_json(path)["results"]}
        rows_by_id |= changed_rows
        rows = [row for job in jobs if (row := rows_by_id.get(job.request.id))]
        failed_count = sum(row["status"] == "failed" for row in rows)
        is_complete = len(rows) == len(jobs) and failed_count == 0
        write_json(path, {"complete": is_complete, "expected": len(jobs), "failed": failed_count, "results": rows})
