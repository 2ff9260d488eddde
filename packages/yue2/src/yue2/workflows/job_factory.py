"""The conversion from a request to a `GenerationJob`, for the Python API, the command line and servers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from yue2.controls.score_controls import NO_CONTROLS, ScoreControls, fit_token_limits, select_cot
from yue2.inference.job import GenerationJob, ParentSong
from yue2.protocol import GenerationConfig, SongRequest, get_field_names
from yue2_score import Score


def create_job(
    request: SongRequest,
    generation: GenerationConfig,
    controls: ScoreControls = NO_CONTROLS,
    *,
    score_prefix: str = "",
    parent: ParentSong | None = None,
    streamed: bool = False,
) -> GenerationJob:
    """Create the job for `request`. A target duration in `controls` sets the token limits of the codes.

    Raises:
        InputError: `controls` cannot be applied to `request`.
    """
    if controls.seconds:
        generation = replace(generation, semantic=fit_token_limits(generation.semantic, controls.seconds))
    return GenerationJob(request, generation, controls, score_prefix, parent, streamed)


def create_job_from_fields(
    fields: Mapping[str, Any], generation: GenerationConfig, *, infer_cot: bool = False, streamed: bool = False
) -> GenerationJob:
    """Create a job from a flat mapping.

    Args:
        fields: Fields of `SongRequest` and of `ScoreControls`, `tags`, `abc_sampling` and `semantic_sampling`.
        generation: The settings to which the two sampling overrides are applied.
        infer_cot: If `fields` has `abc` but no `cot`, select `cot` by whether the score has chords.
        streamed: Whether the job emits audio blocks while it runs.

    Raises:
        InputError: A value is invalid.
        TypeError: A key is unknown, or `style` or `lyrics` is not a string.
    """
    controls, request_fields = split_controls(fields)
    abc_sampling = request_fields.pop("abc_sampling", None)
    semantic_sampling = request_fields.pop("semantic_sampling", None)
    generation = generation.with_sampling(abc_sampling, semantic_sampling)
    if infer_cot:
        request_fields = add_inferred_cot(request_fields)
    return create_job(SongRequest.from_dict(request_fields), generation, controls, streamed=streamed)


def split_controls(fields: Mapping[str, Any]) -> tuple[ScoreControls, dict[str, Any]]:
    """Return the `ScoreControls` that `fields` specifies, and the remaining fields."""
    remaining = dict(fields)
    values = {name: remaining.pop(name) for name in get_field_names(ScoreControls) if name in fields}
    return ScoreControls(**values), remaining


def add_inferred_cot(fields: dict[str, Any]) -> dict[str, Any]:
    """If `fields` has `abc` but no `cot`, return a copy whose `cot` matches the score."""
    if fields.get("abc") is None or fields.get("cot") is not None:
        return fields
    return fields | {"cot": select_cot(Score.from_abc(fields["abc"]))}


def drop_unset_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `fields` whose value is not None."""
    return {name: value for name, value in fields.items() if value is not None}
