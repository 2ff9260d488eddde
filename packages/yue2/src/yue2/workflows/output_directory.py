"""Generating a song into a directory: allocation, locking, a checkpoint after each stage, and resumption.

This module does not import torch, so that a command can validate its output directory before it loads a model.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from yue2.inference.job import GenerationJob, GenerationState
from yue2.inference.request_context import RequestContext
from yue2.results import SemanticResult, SymbolicPlan
from yue2.storage import (
    AUDIO_FILE,
    CODES_FILE,
    CONFIG_FILE,
    FAILURE_FILE,
    LATENTS_FILE,
    PLAN_MANIFEST_FILE,
    REQUEST_FILE,
    RESULT_FILE,
    SCORE_FILE,
    UNFINISHED_FILE,
    verify_result,
)
from yue2_base import InputError
from yue2_base.commands import describe
from yue2_base.files import PARTIAL_FILES, file_record, locked, read_json, write_array, write_json

if TYPE_CHECKING:
    from yue2.inference.loader import ModelBundle
    from yue2.inference.song_engine import SongEngine, Task

LOCK_FILE = ".lock"

# The values that must be equal for a stored song to be resumed. The id, device and memory budget are not among them.
type ResumeKey = dict[str, Any]

logger = logging.getLogger(__name__)


# Generation


def generate_in_directory(
    engine: SongEngine,
    job: GenerationJob,
    output_directory: Path,
    *,
    has_explicit_id: bool,
    resume: bool,
    plan_only: bool = False,
) -> dict[str, Any]:
    """Validate `job` and run its `create_directory_task` alone."""
    if job.parent or not plan_only:  # A plan alone does not need the memory of a complete song.
        engine.validate_job(job)
    task = create_directory_task(
        engine,
        job,
        RequestContext(),
        output_directory,
        has_explicit_id=has_explicit_id,
        resume=resume,
        plan_only=plan_only,
    )
    with log_resume_hint_on_interrupt(output_directory):
        return engine.run(task)


def create_directory_task(
    engine: SongEngine,
    job: GenerationJob,
    context: RequestContext,
    output_directory: Path,
    *,
    has_explicit_id: bool,
    resume: bool,
    plan_only: bool = False,
) -> Task[dict[str, Any]]:
    """Generate `job` into a subdirectory of `output_directory`, and return the summary that `yue2 generate` prints.

    Args:
        engine: The engine that drives this task.
        job: The song to generate.
        context: The request's callbacks. Its `on_stage` is replaced by checkpointing.
        output_directory: The parent of the song's directory.
        has_explicit_id: If true, the directory must be named by the request's id. Otherwise a number may be appended.
        resume: Continue from the checkpoint of the same song, if there is one. A finished song is only verified.
        plan_only: Stop after the planning stage.

    Raises:
        FileExistsError: The directory contains another song, or is locked by another process.
    """
    engine.models.get_remaining_tokens(job.request)  # Reject an overlong prompt before a directory is created.
    resume_key = build_resume_key(engine.models, job) if resume else None
    with _allocate_song_directory(output_directory, job.request.id, has_explicit_id, resume_key) as directory:
        if (directory / RESULT_FILE).exists():
            result = verify_result(directory)
            return {"resumed": True, "output": str(directory), "result": result, "truncated": result["truncated"]}
        state = load_checkpoint(directory)
        with suppress(InputError):  # The name of a directory that the user renamed may not be a valid id.
            job = job.with_id(state.plan.request.id if state.plan else directory.name)
        with _record_failure(directory, job):
            return (yield from _generate_with_checkpoints(engine, job, state, context, directory, plan_only))


def _generate_with_checkpoints(
    engine: SongEngine,
    job: GenerationJob,
    state: GenerationState,
    context: RequestContext,
    directory: Path,
    plan_only: bool,
) -> Task[dict[str, Any]]:
    save_state = partial(save_checkpoint, directory, _build_song_metadata(engine.models, job), state)
    save_state()
    if plan_only:
        if state.plan is None:
            state.plan = yield from engine.plan(job, context)
            save_state()
        return {"stage": "plan", "output": str(directory), "truncated": state.plan.truncated}

    song = yield from engine.generate_song(job, state, replace(context, on_stage=save_state))
    _preserve_edited_score(directory, song.abc)
    result = yield from engine.call_in_background(partial(song.save_artifacts, directory))
    return {
        "status": result["status"],
        "output": str(directory),
        "audio": str(directory / AUDIO_FILE),
        "audio_seconds": round(result["audio_seconds"], 2),
        "truncated": result["truncated"],
        "seconds": result["timing"]["e2e_seconds"],
        "identity": result["identity"],
    }


def _preserve_edited_score(directory: Path, planned_abc: str | None) -> None:
    """Rename `score.abc` if the user edited it during generation, so that saving the song does not overwrite it."""
    score_path = directory / SCORE_FILE
    if planned_abc is None or not score_path.exists() or score_path.read_bytes() == planned_abc.encode():
        return
    edited_path = score_path.rename(directory / f"edited-{file_record(score_path)['sha256']:.8}.abc")
    command = f"yue2 generate --request {directory / REQUEST_FILE} --abc-file {edited_path} --id NEW_NAME"
    logger.warning(f"warning: the score was edited after it was planned; to perform the edit: {command}")


def build_failure_record(job: GenerationJob, error: Exception) -> dict[str, Any]:
    """Describe a failed job for `failure.json` and `batch.json`."""
    return {"id": job.request.id, "status": "failed", "type": type(error).__name__, "reason": describe(error)}


@contextmanager
def _record_failure(directory: Path, job: GenerationJob) -> Iterator[None]:
    (directory / FAILURE_FILE).unlink(missing_ok=True)
    try:
        yield
    except Exception as error:
        with suppress(OSError):  # The original error may be a full disk.
            write_json(directory / FAILURE_FILE, build_failure_record(job, error) | {"request": job.request.to_dict()})
        raise


@contextmanager
def log_resume_hint_on_interrupt(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        logger.warning(f"interrupted; the completed stages are saved in {output_directory}; pass --resume to continue")
        raise


# Stage checkpoints


def save_checkpoint(directory: Path, metadata: dict[str, Any], state: GenerationState) -> None:
    """Write the completed stages, then list them in `unfinished.json` with the song's `metadata`."""
    checkpoint = dict(metadata)
    # The plan is written only once, because the user may be editing `score.abc` during later stages.
    if state.plan and not (directory / PLAN_MANIFEST_FILE).exists():
        state.plan.save(directory)
    if state.semantic:
        write_array(directory / CODES_FILE, state.semantic.tokens, np.int32)
        checkpoint["semantic"] = {
            "file": file_record(directory / CODES_FILE),
            "timing": state.semantic.timing,
            "truncated": state.semantic.truncated,
        }
    if state.latents is not None:
        write_array(directory / LATENTS_FILE, state.latents, np.float32)
        checkpoint["latent"] = {"file": file_record(directory / LATENTS_FILE), "seconds": state.flow_seconds}
    write_json(directory / UNFINISHED_FILE, checkpoint)


def load_checkpoint(directory: Path) -> GenerationState:
    """Return the state that `save_checkpoint` wrote, or an empty state if no stage was completed."""
    if not (directory / UNFINISHED_FILE).exists() or not (directory / PLAN_MANIFEST_FILE).exists():
        return GenerationState()
    checkpoint = read_json(directory / UNFINISHED_FILE)
    plan = SymbolicPlan.load(directory)
    state = GenerationState(plan)
    if entry := checkpoint.get("semantic"):
        codes = _load_verified_array(directory / CODES_FILE, entry["file"])
        state.semantic = SemanticResult(plan, codes.tolist(), entry["timing"], entry["truncated"])
    if entry := checkpoint.get("latent"):
        state.latents = _load_verified_array(directory / LATENTS_FILE, entry["file"])
        state.flow_seconds = entry["seconds"]
    return state


def _load_verified_array(path: Path, expected_record: dict[str, Any]) -> NDArray[Any]:
    if file_record(path) != expected_record:
        raise InputError(f"cannot resume: {path} has changed since it was saved")
    return np.load(path)


# Resume keys


def build_resume_key(models: ModelBundle, job: GenerationJob) -> ResumeKey:
    """Return the resume key of `job` when it is generated with `models`."""
    return _extract_resume_key(_build_song_metadata(models, job))


def read_resume_key(directory: Path) -> ResumeKey | None:
    """Return the resume key of the finished or unfinished song in `directory`, or None if there is no such song."""
    with suppress(InputError, KeyError, OSError, TypeError):
        if not (directory / RESULT_FILE).exists():
            return _extract_resume_key(read_json(directory / UNFINISHED_FILE))
        metadata = {
            "request": read_json(directory / REQUEST_FILE),
            "config": read_json(directory / CONFIG_FILE),
            "weights": read_json(directory / RESULT_FILE)["weights"],
        }
        return _extract_resume_key(metadata)
    return None


def _build_song_metadata(models: ModelBundle, job: GenerationJob) -> dict[str, Any]:
    return {"request": job.request.to_dict(), "config": models.build_song_config(job), "weights": models.weights}


def _extract_resume_key(metadata: dict[str, Any]) -> ResumeKey:
    config = metadata["config"]
    origin = config.get("origin", {})
    return {
        **origin.get("request", metadata["request"]),
        "id": None,
        "sampling": config["generation"],
        "precision": [config["model_dtype"], config["quantization"]],
        "weights": metadata["weights"],
        **{name: origin.get(name) for name in ("directions", "parent", "streamed")},
    }


# Allocation and locking


def is_unused_directory(directory: Path) -> bool:
    """Return whether `directory` is absent, or has only the files of a run that ended before its first stage."""
    if not directory.is_dir():
        return not directory.exists()
    return all(
        path.name in (LOCK_FILE, FAILURE_FILE, UNFINISHED_FILE) or path.match(PARTIAL_FILES)
        for path in directory.iterdir()
    )


def validate_song_directory(directory: Path, resume_key: ResumeKey | None) -> None:
    """Raise FileExistsError unless `directory` is unused, or contains the song with `resume_key`."""
    if is_unused_directory(directory):
        return
    if resume_key is None:
        raise FileExistsError(f"{directory} is not empty; choose another id, or pass --resume to continue its song")
    stored_key = read_resume_key(directory)
    if stored_key is None:
        raise FileExistsError(f"{directory} is not empty and contains no song to resume; choose another id")
    if differences := [name for name, value in resume_key.items() if stored_key.get(name) != value]:
        raise FileExistsError(f"{directory} contains a song with different {', '.join(differences)}; choose another id")


@contextmanager
def lock_song_directory(directory: Path, resume_key: ResumeKey | None) -> Iterator[None]:
    """Validate `directory`, lock it against other processes, and delete its incomplete temporary files."""
    validate_song_directory(directory, resume_key)
    with locked(directory / LOCK_FILE, f"another command is writing to {directory}", FileExistsError):
        try:
            validate_song_directory(directory, resume_key)  # Another process may have written before we got the lock.
            for path in directory.glob(PARTIAL_FILES):
                path.unlink()
            yield
        finally:
            with suppress(OSError):  # On Windows the file is deleted when the lock is released.
                (directory / LOCK_FILE).unlink()


def iter_unused_directories(output_directory: Path, name: str) -> Iterator[Path]:
    """Yield the unused directories among `name`, `name-2`, `name-3` and so on."""
    for number in count(1):
        directory = output_directory / (name if number == 1 else f"{name}-{number}")
        if is_unused_directory(directory):
            yield directory


@contextmanager
def _allocate_song_directory(
    output_directory: Path, song_id: str, has_explicit_id: bool, resume_key: ResumeKey | None
) -> Iterator[Path]:
    """Select the song's directory, and hold its lock for the duration of the block."""
    required = output_directory / song_id if has_explicit_id else _find_stored_song(output_directory, resume_key)
    with ExitStack() as stack:
        for directory in [required] if required else iter_unused_directories(output_directory, song_id):
            try:
                stack.enter_context(lock_song_directory(directory, resume_key))
                break
            except FileExistsError:
                # Try the next name only if a concurrent process took this one for a different song.
                if required or (resume_key and read_resume_key(directory) == resume_key):
                    raise
        yield directory


def _find_stored_song(output_directory: Path, resume_key: ResumeKey | None) -> Path | None:
    """Return a subdirectory with `resume_key`, preferring an unfinished song: that is the run that was interrupted."""
    if resume_key is None:
        return None
    matches = [path for path in sorted(output_directory.iterdir()) if read_resume_key(path) == resume_key]
    return min(matches, key=lambda directory: (directory / RESULT_FILE).exists(), default=None)
