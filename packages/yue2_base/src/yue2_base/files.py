"""Reading text as people save it, and writing files that appear whole or not at all."""

import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import chardet

from yue2_base import InputError

MAX_TEXT_BYTES = 256 * 2**20
PARTIAL_FILES = ".*.partial"
ABANDONED_SECONDS = 24 * 3600  # A partial file this old was left by a command that was killed.

RECORDING_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".au", ".caf", ".wma", ".wv"),
    *(".ape", ".mka", ".mp4", ".mkv", ".mov", ".webm"),
)
SCORE_SUFFIXES = ("abc", "musicxml", "mxl", "xml", "mid", "midi")


def read_text(path: Path) -> str:
    """The text of a file in any common encoding, without a byte-order mark and with LF line ends."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is too large: the limit for text files is {MAX_TEXT_BYTES >> 20} MiB")
    data = path.read_bytes()
    try:
        return data.decode(encoding_of(data) or "").replace("\r\n", "\n").replace("\r", "\n")
    except LookupError, UnicodeDecodeError:
        raise InputError(f"{path} is not a text file; save it as plain UTF-8") from None


def encoding_of(data: bytes) -> str | None:
    """None if it is not text."""
    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(data, encoding_era=era, prefer_superset=True, max_bytes=MAX_TEXT_BYTES)["encoding"]


def parse_json(text: str, source: object) -> dict[str, Any]:
    """The JSON object in `text`. `source` names it in errors."""
    try:
        value = json.loads(text, strict=False)  # People paste lyrics with their line breaks.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{source} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), path)


def read_array(path: Path) -> Any:
    """The NumPy array in a .npy file. It is mapped first, so that a damaged header cannot claim much memory."""
    import numpy as np

    try:
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except OverflowError, SyntaxError, TokenError, TypeError, ValueError:
        raise InputError(f"{path} is cut short, or is not a plain .npy file of numbers") from None


def write_array(path: Path, values: Any, dtype: type) -> None:
    import numpy as np

    np.save(saved := BytesIO(), np.ascontiguousarray(values, dtype))  # On a file, NumPy hides why a write failed.
    with whole_file(path) as file:
        file.write(saved.getbuffer())


def recordings_below(folder: Path) -> Iterator[Path]:
    """Hidden files are left out: macOS puts a "._" one beside each recording on a shared disk."""
    seen = set()
    for top, folders, files in os.walk(folder, followlinks=True):
        seen.add(Path(top).resolve())
        folders[:] = [name for name in folders if name[0] != "." and Path(top, name).resolve() not in seen]
        yield from (Path(top, name) for name in files if name[0] != "." and name.lower().endswith(RECORDING_SUFFIXES))


def file_record(path: Path, on_bytes: Callable[[int], None] = lambda _: None) -> dict[str, Any]:
    """A file's digest and size, as manifests list them."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
            on_bytes(len(block))
        return {"sha256": digest.hexdigest(), "bytes": file.tell()}


def require_writable(folder: Path) -> None:
    """Create `folder` and prove that it takes files, so that long work does not end in a failed write."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = _partial_in(folder)  # Not `tempfile`, which on Windows retries a denied folder almost for ever.
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise InputError(f"cannot write to the folder {folder}: {cause}") from None
    for partial in folder.glob(PARTIAL_FILES.replace("*", "[0-9a-f]" * 16)):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_SECONDS:
                partial.unlink()


@contextmanager
def locked(lock: Path, refusal: str, error: type[Exception] = InputError) -> Iterator[None]:
    """Hold a lock file against other commands, or refuse at once. It is freed however the process ends."""
    from filelock import FileLock, Timeout

    require_writable(lock.parent)
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise error(refusal) from None
    with held:
        yield


@contextmanager
def whole_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block ends well, and vanishes otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_in(path.parent)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or partial.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    with whole_path(path) as partial, partial.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # A file's name need not be valid Unicode.


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _partial_in(folder: Path) -> Path:
    return folder / PARTIAL_FILES.replace("*", secrets.token_hex(8))
