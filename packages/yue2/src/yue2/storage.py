"""The format of a song directory, which is that of the official package: file names, identity and verification."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from yue2_base import InputError
from yue2_base.files import file_record, read_json

SCORE_FILE = "score.abc"
SCORE_TOKENS_FILE = "abc_tokens.npy"
PREFIX_FILE = "prefix.npy"
PLAN_FILE = "plan.json"
PLAN_MANIFEST_FILE = "plan_manifest.json"
CODES_FILE = "semantic.npy"
LATENTS_FILE = "latent.npy"
AUDIO_FILE = "audio.flac"
REQUEST_FILE = "request.json"
CONFIG_FILE = "config.json"
RESULT_FILE = "result.json"  # Written last: its presence marks the song as finished.

# These exist only while a song is unfinished.
UNFINISHED_FILE = "unfinished.json"
FAILURE_FILE = "failure.json"

REQUIRED_FILES = (AUDIO_FILE, PREFIX_FILE, CODES_FILE, LATENTS_FILE, REQUEST_FILE, CONFIG_FILE)

# Keys of the official `config.json` whose values never vary here.
FIXED_CONFIG_FIELDS = {
    "backend": "torch",
    "offload_ar": False,
    "vae_decode": "halo_crop",
    "vae_halo_frames": 16,
    "validation_status": "unvalidated",
}


def identity(value: Any) -> str:
    """Return the SHA-256 digest of `value` serialized as canonical JSON."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def verify_result(
    directory: str | Path, expected_identity: str | None = None, only: Collection[str] = ()
) -> dict[str, Any]:
    """Verify that `directory` contains a finished, unmodified song, and return the contents of its `result.json`.

    Args:
        directory: The song directory.
        expected_identity: If given, the identity that the song must have.
        only: If not empty, the names of the only files whose sizes and digests are checked.

    Raises:
        ValueError: The song is unfinished or has another identity, or a listed file is missing or modified.
    """
    directory = Path(directory)
    result_path = directory / RESULT_FILE
    result = read_json(result_path) if result_path.is_file() else {}
    if result.get("status") != "complete":
        raise InputError(f"{directory} contains no finished song")
    if expected_identity is not None and result.get("identity") != expected_identity:
        raise InputError(f"{directory} contains the song of another request, configuration or model")
    artifacts = result.get("artifacts")
    if not isinstance(artifacts, dict) or not all(name in artifacts for name in REQUIRED_FILES):
        raise InputError(f"{result_path} must list {', '.join(REQUIRED_FILES)}")
    for name, expected_record in artifacts.items():
        path = directory / name
        if not path.resolve().is_relative_to(directory.resolve()):
            raise InputError(f"{result_path} lists {name}, which is outside the song directory")
        if only and name not in only:
            continue
        if not path.is_file() or file_record(path) != expected_record:
            raise InputError(f"{path} is missing or has changed since the song was generated")
    return result
