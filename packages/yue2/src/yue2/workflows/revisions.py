"""Jobs that derive a new song from a finished one: an edit (§2.5 of the paper), an extension or a retake."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from yue2.controls.score_controls import fit_token_limits
from yue2.controls.score_input import load_user_score, trim_incomplete_group
from yue2.inference.job import GenerationJob, ParentSong
from yue2.lyrics import split_sections
from yue2.protocol import CODE_SAMPLING, FRAME_RATE, SEED_LIMIT, GenerationConfig, SongRequest
from yue2.results import SongResult
from yue2.workflows.job_factory import add_inferred_cot, create_job, drop_unset_fields, split_controls
from yue2_base import InputError

ENDING_FRAMES = 25  # An extension discards these final frames, in which the model was already ending the song.


def create_edit_job(song: SongResult, generation: GenerationConfig, changes: Mapping[str, Any]) -> GenerationJob:
    """Create a job that performs `song` again with `changes`.

    `changes` contains fields of `SongRequest` and of `ScoreControls`; None keeps the song's value. `abc` may be ABC
    text or the path of a score file, and then determines `cot` unless that is also given.
    """
    controls, fields = split_controls(changes)
    if fields.get("abc") is not None:
        fields["abc"] = load_user_score(fields["abc"], song.request.id).abc
    request = _update_request(replace(song.request, abc=song.abc or None), add_inferred_cot(fields))

    # The token limits must neither pad a short song nor truncate one that is longer than the default maximum.
    frame_count = len(song.latents)
    sampling = generation.semantic
    fitted = fit_token_limits(sampling, frame_count / FRAME_RATE)
    if frame_count < sampling.min_tokens:
        sampling = replace(sampling, min_tokens=fitted.min_tokens)
    if frame_count > CODE_SAMPLING.max_tokens:
        sampling = replace(sampling, max_tokens=fitted.max_tokens)
    return create_job(request, replace(generation, semantic=sampling), controls, parent=ParentSong(song, "edit"))


def create_extension_job(
    song: SongResult, generation: GenerationConfig, lyrics: str | None = None, seed: int | None = None
) -> GenerationJob:
    """Create a job that continues the score and the codes of `song` with `lyrics`, or by default with an outro."""
    if sections := split_sections(lyrics or ""):
        label = sections[0].label or "verse"
    else:
        label = "verse" if lyrics else "outro"
        lyrics = f"[{label.title()}]\n{lyrics or ''}"
    combined_lyrics = f"{song.request.lyrics.rstrip()}\n\n{lyrics}".lstrip()
    request = _update_request(replace(song.request, abc=None, lyrics=combined_lyrics), {"seed": seed})

    # The token limits include the retained codes.
    frame_count = len(song.latents)
    max_tokens = frame_count + generation.semantic.max_tokens
    sampling = replace(generation.semantic, min_tokens=frame_count + 1, max_tokens=max_tokens)
    return create_job(
        request,
        replace(generation, semantic=sampling),
        score_prefix=f"{trim_incomplete_group(song.abc)}% {label}\n" if song.abc else "",
        parent=ParentSong(song, "extend", start_frame=max(0, frame_count - ENDING_FRAMES)),
    )


def create_retake_job(
    song: SongResult, generation: GenerationConfig, start: float, end: float, seed: int | None = None
) -> GenerationJob:
    """Create a job that regenerates `song` from `start` to `end` seconds. `seed` defaults to the song's seed + 1."""
    frame_count = len(song.latents)
    duration = frame_count / FRAME_RATE
    if not 0 <= start < end <= math.ceil(duration) or start >= duration:
        raise InputError(
            f"the span from start={start:g} to end={end:g} must be non-empty and within the song's {duration:.1f} s"
        )
    # Rounding first keeps floating-point error from moving a time across a frame boundary.
    start_frame = math.floor(round(start * FRAME_RATE, 6))
    stop_frame = math.ceil(round(end * FRAME_RATE, 6))
    stop_frame = min(max(stop_frame, start_frame + 1), frame_count)

    if seed is None:
        seed = (song.request.seed + 1) % SEED_LIMIT
    sampling = replace(generation.semantic, min_tokens=stop_frame, max_tokens=stop_frame)
    return create_job(
        replace(song.request, seed=seed),
        replace(generation, semantic=sampling),
        parent=ParentSong(song, "retake", start_frame, stop_frame),
    )


def _update_request(request: SongRequest, changes: Mapping[str, Any]) -> SongRequest:
    return SongRequest.from_dict(request.to_dict() | drop_unset_fields(changes))
