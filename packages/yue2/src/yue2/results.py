"""The result of each stage, and its serialization in the official format."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from yue2.protocol import SongRequest
from yue2.storage import (
    AUDIO_FILE,
    CODES_FILE,
    CONFIG_FILE,
    FAILURE_FILE,
    LATENTS_FILE,
    PLAN_FILE,
    PLAN_MANIFEST_FILE,
    PREFIX_FILE,
    REQUEST_FILE,
    RESULT_FILE,
    SCORE_FILE,
    SCORE_TOKENS_FILE,
    UNFINISHED_FILE,
    verify_result,
)
from yue2_base import InputError
from yue2_base.files import file_record, read_json, write_array, write_json, write_text
from yue2_score import Score, ScoreError, diff

REQUIRED_PLAN_FILES = (SCORE_TOKENS_FILE, PREFIX_FILE, PLAN_FILE)
LOADED_SONG_FILES = (AUDIO_FILE, CODES_FILE, LATENTS_FILE, PLAN_FILE, CONFIG_FILE)
TEMPORARY_FILES = (FAILURE_FILE, UNFINISHED_FILE)


@dataclass
class SymbolicPlan:
    """The result of the planning stage.

    Attributes:
        request: The request that the score belongs to.
        abc: The score in ABC notation; None with cot="off".
        abc_ids: The token ids of the score.
        prefix: All token ids that precede the codes.
        timing: Durations and token counts of the stage.
        truncated: Whether the score reached `max_tokens` before its end token.
    """

    request: SongRequest
    abc: str | None
    abc_ids: list[int]
    prefix: list[int]
    timing: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False

    def save(self, directory: str | Path) -> None:
        """Write the plan's files and their manifest to `directory`, replacing any previous plan."""
        directory = Path(directory)
        if self.abc is not None:
            write_text(directory / SCORE_FILE, self.abc)
        elif (directory / PLAN_MANIFEST_FILE).exists():
            (directory / SCORE_FILE).unlink(missing_ok=True)  # It belongs to the previous plan.
        write_array(directory / SCORE_TOKENS_FILE, self.abc_ids, np.int32)
        write_array(directory / PREFIX_FILE, self.prefix, np.int32)
        write_json(directory / PLAN_FILE, vars(self) | {"request": self.request.to_dict()})
        names = REQUIRED_PLAN_FILES if self.abc is None else (SCORE_FILE, *REQUIRED_PLAN_FILES)
        write_json(directory / PLAN_MANIFEST_FILE, {name: file_record(directory / name)["sha256"] for name in names})

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Load a saved plan. To perform an edited score, pass it as the `abc` of a new request instead.

        Raises:
            ValueError: A file is missing, does not match the manifest, or is inconsistent with `plan.json`.
        """
        directory = Path(directory)
        manifest = _verify_plan_manifest(directory)
        plan = cls.load_unverified(directory)
        abc = (directory / SCORE_FILE).read_bytes().decode() if SCORE_FILE in manifest else None
        abc_ids = np.load(directory / SCORE_TOKENS_FILE).tolist()
        prefix = np.load(directory / PREFIX_FILE).tolist()
        if (abc, abc_ids, prefix) != (plan.abc, plan.abc_ids, plan.prefix):
            raise InputError(f"the score or the token files in {directory} do not match {PLAN_FILE}")
        return plan

    @classmethod
    def load_unverified(cls, directory: Path) -> Self:
        """Load a plan from `plan.json` alone, ignoring the manifest and any edit to `score.abc`."""
        values = read_json(directory / PLAN_FILE)
        try:
            return cls(SongRequest(**values.pop("request")), **values)
        except (KeyError, TypeError) as error:
            raise InputError(f"{directory / PLAN_FILE} is not a valid plan: {error}") from None

    def describe_changes(self, previous: SymbolicPlan) -> list[str]:
        """Return one line for each difference from `previous` in the style, the lyrics and the score."""
        changes = []
        if self.request.style != previous.request.style:
            changes.append("style changed")
        if self.request.lyrics != previous.request.lyrics:
            changes.append("lyrics changed")
        if self.abc != previous.abc:
            with suppress(ScoreError):  # A generated score may be invalid ABC.
                changes += diff(Score.from_abc(previous.abc or ""), Score.from_abc(self.abc or ""))
        return changes


def _verify_plan_manifest(directory: Path) -> dict[str, str]:
    """Check the digest of each plan file, and return the manifest."""
    manifest_path = directory / PLAN_MANIFEST_FILE
    manifest = read_json(manifest_path)
    if manifest.keys() - {SCORE_FILE} != set(REQUIRED_PLAN_FILES):
        raise InputError(f"{manifest_path} must list {', '.join(REQUIRED_PLAN_FILES)} and optionally {SCORE_FILE}")
    for name, digest in manifest.items():
        path = directory / name
        if path.is_symlink() or not path.is_file() or file_record(path)["sha256"] != digest:
            hint = "; pass an edited score as abc= or --abc-file" if name == SCORE_FILE else ""
            raise InputError(f"{path} is missing or has changed since the plan was saved{hint}")
    return manifest


@dataclass
class SemanticResult:
    """The result of the semantic stage.

    Attributes:
        plan: The plan that the codes perform.
        tokens: The codes, 25 per second, as zero-based codebook indices without the end token.
        timing: Durations and token counts of the stage.
        truncated: Whether the codes reached `max_tokens` before their end token.
    """

    plan: SymbolicPlan
    tokens: list[int]
    timing: dict[str, Any]
    truncated: bool


@dataclass
class SongResult:
    """A finished song, with the intermediate results and settings that produced it.

    Attributes:
        audio: Shape (samples, 2), within [-1, 1].
        sample_rate: In Hz.
        semantic: The codes and their plan.
        latents: Shape (frames, 64).
        config: The contents of `config.json`.
        weights: The fingerprints of the generator, the VAE and any LoRA adapters.
        timing: Durations of the stages, in seconds.
        request_identity: The digest of the request, `config` and `weights`.
        directory: The directory that the song was loaded from, if any.
    """

    audio: NDArray[np.float32]
    sample_rate: int
    semantic: SemanticResult
    latents: NDArray[np.float32]
    config: dict[str, Any]
    weights: dict[str, Any]
    timing: dict[str, Any]
    request_identity: str
    directory: Path | None = None

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Load a song that this package or the official one saved.

        Only the files that are read are verified, so `score.abc` and the user's own files may have changed.

        Raises:
            ValueError: The song is unfinished, or a required file is missing or modified.
        """
        from yue2_base.audio import read_audio  # Imports av, which only file I/O needs.

        result = verify_result(directory, only=LOADED_SONG_FILES)
        directory = Path(directory).resolve()
        semantic = SemanticResult(
            plan=SymbolicPlan.load_unverified(directory),
            tokens=np.load(directory / CODES_FILE).tolist(),
            timing=result["timing"].get("semantic", {}),
            truncated=result["truncated"]["semantic"],
        )
        return cls(
            audio=np.ascontiguousarray(read_audio(directory / AUDIO_FILE, result["sample_rate"]).T),
            sample_rate=result["sample_rate"],
            semantic=semantic,
            latents=np.load(directory / LATENTS_FILE),
            config=read_json(directory / CONFIG_FILE),
            weights=result["weights"],
            timing=result["timing"],
            request_identity=result["identity"],
            directory=directory,
        )

    @property
    def request(self) -> SongRequest:
        return self.semantic.plan.request

    @property
    def parent(self) -> dict[str, Any] | None:
        """For a revision, the source song's `id` and `identity`, the `operation`, and its `start` and `stop` frames."""
        return self.config.get("origin", {}).get("parent")

    @property
    def abc(self) -> str | None:
        return self.semantic.plan.abc

    @property
    def truncated(self) -> dict[str, bool]:
        """For each token phase, whether it reached `max_tokens` before its end token."""
        return {"abc": self.semantic.plan.truncated, "semantic": self.semantic.truncated}

    def save(self, path: str | Path) -> str:
        """Write the audio as .flac (24-bit), .wav (float32) or .mp3, and return `path` as a string."""
        from yue2_base.audio import write_audio  # Imports av, which only file I/O needs.

        write_audio(path, self.audio.T, self.sample_rate)
        return str(path)

    def save_artifacts(self, directory: str | Path) -> dict[str, Any]:
        """Write the audio and all intermediate results to `directory`, and return the contents of `result.json`."""
        directory = Path(directory)
        (directory / RESULT_FILE).unlink(missing_ok=True)
        self.save(directory / AUDIO_FILE)
        self.semantic.plan.save(directory)
        write_array(directory / CODES_FILE, self.semantic.tokens, np.int32)
        write_array(directory / LATENTS_FILE, self.latents, np.float32)
        write_json(directory / REQUEST_FILE, self.request.to_dict())
        write_json(directory / CONFIG_FILE, self.config)
        result = {
            "status": "complete",
            "identity": self.request_identity,
            "truncated": self.truncated,
            "sample_rate": self.sample_rate,
            "audio_seconds": len(self.audio) / self.sample_rate,
            "weights": self.weights,
            "timing": self.timing,
            "artifacts": _list_artifacts(directory),
        }
        write_json(directory / RESULT_FILE, result)
        for name in TEMPORARY_FILES:
            (directory / name).unlink(missing_ok=True)
        return result


def _list_artifacts(directory: Path) -> dict[str, dict[str, Any]]:
    """Return the size and digest of each file below `directory`, except hidden and temporary files."""
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file())
    return {name: file_record(directory / name) for name in names if name not in TEMPORARY_FILES}


class BatchError(RuntimeError):
    """Some songs of a batch failed. `outcomes` contains each request's song or exception, in request order."""

    def __init__(self, outcomes: list[SongResult | Exception]) -> None:
        super().__init__(outcomes)
        self.outcomes = outcomes

    def __str__(self) -> str:
        errors = [
            f"request {index}: {outcome}"
            for index, outcome in enumerate(self.outcomes)
            if isinstance(outcome, Exception)
        ]
        return f"{len(errors)} of {len(self.outcomes)} songs failed (see .outcomes): {'; '.join(errors[:3])}"
