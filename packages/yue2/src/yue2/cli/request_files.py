"""Parsing requests and settings from JSON files, JSON Lines files and flags."""

from pathlib import Path
from typing import Any

from yue2.controls.score_input import load_user_score
from yue2.inference.job import GenerationJob
from yue2.protocol import GenerationConfig, SongRequest, get_field_names, validate_keys
from yue2.workflows.job_factory import create_job_from_fields, drop_unset_fields
from yue2_base import InputError
from yue2_base.files import parse_json, read_json, read_text

JOB_KEYS = (*get_field_names(SongRequest), "tags", "abc_sampling", "semantic_sampling")
IGNORED_KEYS = ("lang", "eval_index", "clip_id", "style_target")  # Present in the benchmark's request files.
VALID_KEYS = (*JOB_KEYS, "abc_path", "prompt", *IGNORED_KEYS)

DEMO_REQUEST = {
    "id": "first_song",
    "style": "Mandarin, folk pop, warm female vocal, acoustic guitar, piano, 88 BPM",
    "lyrics": "[Verse]\n清晨的风推开小窗\n露水还睡在叶子上\n我把昨天折成纸船\n放它顺着河水远航\n\n"
    "[Chorus]\n唱吧 唱给路过的云\n唱吧 唱给回家的人\n山那边有一盏灯\n一直亮到天明\n",
}


def read_generation_config(path: Path | None) -> GenerationConfig:
    """Return the settings in the JSON file at `path`, or the defaults if `path` is None."""
    values = read_json(path) if path else {}
    try:
        return GenerationConfig.from_dict(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_request(path: Path | None, flags: dict[str, Any], generation: GenerationConfig) -> tuple[GenerationJob, bool]:
    """Return the job for the request file at `path` overridden by `flags`, and whether either specifies its id.

    Without a file, a style and lyrics, the request is `DEMO_REQUEST`.
    """
    flags = drop_unset_fields(flags)
    values = read_json(path) if path else {}
    has_explicit_id = "id" in values or "id" in flags
    if not path and "style" not in flags and "lyrics" not in flags:
        values = DEMO_REQUEST
    return _parse_request(values, flags, generation, path, location=str(path) if path else None), has_explicit_id


def read_batch(path: Path, flags: dict[str, Any], generation: GenerationConfig) -> list[GenerationJob]:
    """Return one job for each non-blank line of the JSON Lines file at `path`, overridden by `flags`."""
    flags = drop_unset_fields(flags)
    jobs_by_id: dict[str, GenerationJob] = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        if line.lstrip().startswith("[") or line.strip() == "{":
            raise InputError(f"{location}: expected JSON Lines, with one complete request per line and no list")
        values = parse_json(line, location)
        job = _parse_request(values, flags, generation, path, location)
        normalized_id = job.request.id.lower()  # Directory names are case-insensitive on macOS and Windows.
        if "id" not in values or normalized_id in jobs_by_id:
            raise InputError(f"{location}: each request needs a unique id")
        jobs_by_id[normalized_id] = job
    if not jobs_by_id:
        raise InputError(f"{path} contains no requests")
    return list(jobs_by_id.values())


def _parse_request(
    values: dict[str, Any], flags: dict[str, Any], generation: GenerationConfig, path: Path | None, location: str | None
) -> GenerationJob:
    """Create the job for one request. Any error becomes an InputError that starts with `location`."""
    try:
        validate_keys(values, VALID_KEYS)
        job = create_job_from_fields(_merge_fields(values, flags, path), generation)
        if values.get("prompt") not in (None, job.request.text()):
            raise InputError("prompt does not match style, lyrics and cot; omit it")
    except (InputError, TypeError) as error:
        raise InputError(f"{location}: {error}" if location else str(error)) from None
    return job


def _merge_fields(values: dict[str, Any], flags: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """Override the `values` from the file at `path` with `flags`, and load the score that either of them names."""
    fields = {name: values[name] for name in JOB_KEYS if name in values} | flags
    if "style" in flags:
        fields.pop("tags", None)
    if path and values.get("abc_path") is not None and "abc" not in flags:
        if values.get("abc") is not None:
            raise InputError("pass abc or abc_path, not both")
        fields["abc"] = path.parent / values["abc_path"]
    if isinstance(fields.get("abc"), str | Path):
        score = load_user_score(fields["abc"], str(fields.get("id", "score")))
        fields["abc"] = score.abc
        if score.lyrics and (fields.get("lyrics") is None or values is DEMO_REQUEST):
            fields["lyrics"] = score.lyrics
    return fields
