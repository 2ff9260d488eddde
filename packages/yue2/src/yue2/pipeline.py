"""The public Python API: one method for each of a song's four stages, and the workflows that run them all."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from oobleck_vae import as_latent_frames
from yue2.config import RELEASED
from yue2.controls.score_controls import ScoreControls
from yue2.inference.job import GenerationJob, GenerationState
from yue2.inference.loader import RUNTIME_SHA256, ModelBundle
from yue2.inference.request_context import CancellationCheck, RequestContext, TokenCallback
from yue2.inference.song_engine import SongEngine
from yue2.model import YuE2Model
from yue2.protocol import DEFAULT_SEED, GenerationConfig, SamplingOverrides, SongRequest, get_preset
from yue2.results import BatchError, SemanticResult, SongResult, SymbolicPlan
from yue2.tokenizer import Tokenizer
from yue2.workflows.batch import generate_batch
from yue2.workflows.best_of import CandidateSelector, Judges, Selection
from yue2.workflows.cover import CoverSource, build_cover_job
from yue2.workflows.job_factory import create_job, drop_unset_fields
from yue2.workflows.lyrics_transcription import DEFAULT_RECOGNISER
from yue2.workflows.revisions import create_edit_job, create_extension_job, create_retake_job
from yue2_base import InputError

if TYPE_CHECKING:
    from mert2 import Source


class YuE2Pipeline:
    """Generates songs: style and lyrics → `plan` → `generate_semantic` → `synthesize` → `decode`.

    A pipeline serves one call at a time. It loads its weights on first use, and frees them on `close` or at the end
    of a `with` block. The constructor takes the arguments of `from_pretrained`.

    Attributes:
        generation_config: The default sampling and solver settings.
        runtime_sha256: A digest of the package versions, which is recorded in each song's `config.json`.
    """

    runtime_sha256 = RUNTIME_SHA256

    def __init__(
        self,
        model: str | Path = RELEASED,
        vae: str | Path | None = None,
        *,
        revision: str | None = None,
        vae_revision: str | None = None,
        local_files_only: bool = False,
        token: str | bool | None = None,
        cache_dir: str | Path | None = None,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "bfloat16",
        generation_config: GenerationConfig | None = None,
        memory_budget_gib: float | None = None,
        preset: str = "exact",
        int8: bool | None = None,
        half_vae: bool | None = None,
        progress: bool = True,
        verify_hashes: bool = True,
    ) -> None:
        resolved_preset = replace(get_preset(preset), **_collect_set_fields(int8=int8, half_vae=half_vae))
        if not isinstance(generation_config, GenerationConfig | None):
            raise TypeError("generation_config must be a GenerationConfig; create one with GenerationConfig.from_dict")
        self.generation_config = resolved_preset.apply_solver_defaults(generation_config or GenerationConfig())
        self._models = ModelBundle(
            model,
            vae,
            revision=revision,
            vae_revision=vae_revision,
            hub_options={"local_files_only": local_files_only, "token": token, "cache_dir": cache_dir},
            device=device,
            dtype=dtype,
            preset=resolved_preset,
            memory_budget_gib=memory_budget_gib,
            verify_hashes=verify_hashes,
            progress=progress,
        )
        self._engine = SongEngine(self._models)

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path = RELEASED,
        *,
        vae: str | Path | None = None,
        revision: str | None = None,
        vae_revision: str | None = None,
        local_files_only: bool = False,
        token: str | bool | None = None,
        cache_dir: str | Path | None = None,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "bfloat16",
        generation_config: GenerationConfig | None = None,
        memory_budget_gib: float | None = None,
        preset: str = "exact",
        int8: bool | None = None,
        half_vae: bool | None = None,
        progress: bool = True,
        verify_hashes: bool = True,
    ) -> Self:
        """Locate, download and verify the checkpoints, and return a pipeline.

        Args:
            model: The generator: a checkpoint directory, a Hub repository or "nano".
            vae: The VAE: as `model`, or "standard" or "legacy". By default, the one that `model` names.
            revision: The branch, tag or commit of the generator's repository.
            vae_revision: The branch, tag or commit of the VAE's repository.
            local_files_only: Use only files that are already downloaded.
            token: The Hub access token.
            cache_dir: The Hub cache directory.
            device: "auto", "cuda", "cuda:N", "mps" or "cpu".
            dtype: The generator's precision: "bfloat16", "float16" or "float32".
            generation_config: The default sampling and solver settings.
            memory_budget_gib: The device memory limit; by default, the memory that is free now.
            preset: "exact", or the approximations "fast" and "draft".
            int8: Whether to quantize the token expert; by default, as in `preset`.
            half_vae: Whether to run the VAE in half precision; by default, as in `preset`.
            progress: Show progress on stderr.
            verify_hashes: Verify the weights against their manifest, if they have one.

        Raises:
            ValueError: An option is invalid, or a checkpoint is corrupt or incompatible.
            TypeError: `generation_config` is not a `GenerationConfig`.
        """
        return cls(
            model,
            vae,
            revision=revision,
            vae_revision=vae_revision,
            local_files_only=local_files_only,
            token=token,
            cache_dir=cache_dir,
            device=device,
            dtype=dtype,
            generation_config=generation_config,
            memory_budget_gib=memory_budget_gib,
            preset=preset,
            int8=int8,
            half_vae=half_vae,
            progress=progress,
            verify_hashes=verify_hashes,
        )

    # Complete songs

    def __call__(
        self,
        style: str | None = None,
        lyrics: str | None = None,
        *,
        tags: str | None = None,
        cot: str = "full",
        seed: int = DEFAULT_SEED,
        abc: str | None = None,
        cfg_scale: float | None = None,
        id: str = "song",
        key: str | None = None,
        bpm: int | None = None,
        seconds: float | None = None,
        instrumental: bool = False,
        abc_sampling: SamplingOverrides = None,
        semantic_sampling: SamplingOverrides = None,
        cancelled: CancellationCheck | None = None,
        on_token: TokenCallback | None = None,
    ) -> SongResult:
        """Generate a song.

        Args:
            style: Language, genre, voice, instruments and mood. Required, but may be empty.
            lyrics: Lyrics in sections such as `[Verse]`. Required, but may be empty.
            tags: An alias of `style`.
            cot: What is planned: "full" (melody and chords), "melody", or "off" (no score).
            seed: From 0 to 2**63 - 1.
            abc: A score in ABC notation to perform instead of planning one.
            cfg_scale: The guidance scale of the codes, from 0 to 20; by default 1, or 1.01 with cot="off".
            id: The song's name in warnings and saved files.
            key: Transpose the score to this key, such as "D" or "F#m".
            bpm: Set the score's tempo, in quarter notes per minute.
            seconds: Fit the score to this duration, from 4 to 600.
            instrumental: Move the melody to an instrument, and remove the words.
            abc_sampling: Overrides of the score's sampling parameters: a dict or a `Sampling`.
            semantic_sampling: Overrides of the codes' sampling parameters: a dict or a `Sampling`.
            cancelled: Polled after each token, flow evaluation and VAE tile.
            on_token: Called with the phase ("abc" or "semantic") and the vocabulary id of each sampled token.

        Raises:
            ValueError: An argument is invalid, or the song does not fit the context or the memory budget.
            TypeError: `style` or `lyrics` is not a string.
            InterruptedError: `cancelled` returned true.
        """
        request = _build_request(style, tags, lyrics, cot=cot, seed=seed, abc=abc, cfg_scale=cfg_scale, id=id)
        generation = self.generation_config.with_sampling(abc_sampling, semantic_sampling)
        job = create_job(request, generation, ScoreControls(instrumental, key, bpm, seconds))
        return self._run_job(job, RequestContext(cancelled, on_token))

    def stream(
        self,
        style: str | None = None,
        lyrics: str | None = None,
        *,
        tags: str | None = None,
        cot: str = "full",
        seed: int = DEFAULT_SEED,
        abc: str | None = None,
        cfg_scale: float | None = None,
        id: str = "song",
        key: str | None = None,
        bpm: int | None = None,
        seconds: float | None = None,
        instrumental: bool = False,
        abc_sampling: SamplingOverrides = None,
        semantic_sampling: SamplingOverrides = None,
        cancelled: CancellationCheck | None = None,
        on_token: TokenCallback | None = None,
    ) -> Iterator[NDArray[np.float32]]:
        """Generate a song, yielding (samples, 2) audio blocks while the codes are still being generated.

        The arguments and exceptions are those of `__call__`. So are the score and the codes, but the flow is solved
        in windows, so the audio is an approximation.
        """
        request = _build_request(style, tags, lyrics, cot=cot, seed=seed, abc=abc, cfg_scale=cfg_scale, id=id)
        generation = self.generation_config.with_sampling(abc_sampling, semantic_sampling)
        job = create_job(request, generation, ScoreControls(instrumental, key, bpm, seconds), streamed=True)
        self._engine.validate_job(job)
        return self._engine.stream(job, RequestContext(cancelled, on_token, show_token_progress=False))

    def batch(
        self,
        requests: Iterable[SongRequest],
        *,
        batch_size: int | None = None,
        abc_sampling: SamplingOverrides = None,
        semantic_sampling: SamplingOverrides = None,
        cancelled: Callable[[int], bool] | None = None,
        on_token: Callable[[int, str, int], None] | None = None,
    ) -> list[SongResult]:
        """Generate many songs with continuous batching, and return them in request order.

        Args:
            requests: One request for each song.
            batch_size: The maximum number of concurrent songs; by default, as many as fit in memory, up to 8.
            abc_sampling: Overrides of the score's sampling parameters, for all songs.
            semantic_sampling: Overrides of the codes' sampling parameters, for all songs.
            cancelled: Polled with a request's index. Returning true cancels only that song.
            on_token: Called with the request's index, the phase and the id of each sampled token.

        Raises:
            BatchError: Some songs failed or were cancelled. It is raised after the others finish, and contains them.
            ValueError: An argument is invalid, or the memory budget is too small for any song.
            TypeError: A request is not a `SongRequest`.
        """
        generation = self.generation_config.with_sampling(abc_sampling, semantic_sampling)
        jobs = [create_job(request, generation) for request in requests]
        if not all(isinstance(job.request, SongRequest) for job in jobs):
            raise TypeError("requests must be SongRequest objects; create one from a dict with SongRequest.from_dict")
        outcomes = generate_batch(self._engine, jobs, batch_size, cancelled, on_token)
        songs = [outcome for outcome in outcomes if isinstance(outcome, SongResult)]
        if len(songs) < len(outcomes):
            raise BatchError(outcomes)
        return songs

    def best_of(
        self,
        count: int,
        style: str | None = None,
        lyrics: str | None = None,
        *,
        judges: Judges = None,
        tags: str | None = None,
        cot: str = "full",
        seed: int = DEFAULT_SEED,
        abc: str | None = None,
        cfg_scale: float | None = None,
        id: str = "song",
        key: str | None = None,
        bpm: int | None = None,
        seconds: float | None = None,
        instrumental: bool = False,
    ) -> Selection:
        """Generate candidates with consecutive seeds in one batch. The result's `best` is the selected song.

        Args:
            count: The number of candidates, from 1 to 64.
            judges: Names of `yue2_eval` judges, or a function that gives better songs higher scores. By default,
                "lyrics" if it is applicable and available, and otherwise "agreement".

        The other arguments are those of `__call__`.

        Raises:
            BatchError: Every candidate failed.
            ValueError: An argument is invalid, or a judge is unavailable or not applicable.
        """
        request = _build_request(style, tags, lyrics, cot=cot, seed=seed, abc=abc, cfg_scale=cfg_scale, id=id)
        job = create_job(request, self.generation_config, ScoreControls(instrumental, key, bpm, seconds))
        return CandidateSelector(self._engine, job, count, judges).select_in_memory()

    def cover(
        self,
        recording: Source,
        style: str | None = None,
        lyrics: str | None = None,
        *,
        keep: Literal["melody", "full"] = "melody",
        sampling_rate: int | None = None,
        max_seconds: float | None = None,
        transcriber: str | Path | None = None,
        base_model: str | Path | None = None,
        recogniser: str = DEFAULT_RECOGNISER,
        tags: str | None = None,
        seed: int = DEFAULT_SEED,
        cfg_scale: float | None = None,
        id: str = "song",
        key: str | None = None,
        bpm: int | None = None,
        seconds: float | None = None,
        instrumental: bool = False,
        semantic_sampling: SamplingOverrides = None,
        cancelled: CancellationCheck | None = None,
        on_token: TokenCallback | None = None,
    ) -> SongResult:
        """Transcribe a recording, and perform its score in another style.

        Args:
            recording: An audio or video file, or a waveform at `sampling_rate`.
            lyrics: The lyrics to sing; by default, `recogniser` transcribes them from the recording.
            keep: "melody" lets the model choose the chords; "full" keeps the recording's chords too.
            sampling_rate: The sample rate of a waveform, in Hz.
            max_seconds: Use only this many seconds from the start of the recording.
            transcriber: The SheetSage2 checkpoint; by default, the one that the generator names.
            base_model: The MERT2 checkpoint that `transcriber` adapts; by default, the one that it names.
            recogniser: The speech model: a checkpoint directory or a Hub repository.

        The other arguments are those of `__call__`.

        Raises:
            ValueError: An argument is invalid, the recording yields no score, or a required package is missing.
            InterruptedError: `cancelled` returned true.
        """
        if keep not in ("melody", "full"):
            raise InputError(f"keep must be melody or full, not {keep!r}")
        initial_lyrics = "" if lyrics is None else lyrics
        request = _build_request(style, tags, initial_lyrics, cot=keep, seed=seed, cfg_scale=cfg_scale, id=id)
        generation = self.generation_config.with_sampling(None, semantic_sampling)
        job = create_job(request, generation, ScoreControls(instrumental, key, bpm, seconds))
        source = CoverSource(
            recording, sampling_rate, max_seconds, transcriber, base_model, recogniser if lyrics is None else None
        )
        context = RequestContext(cancelled, on_token)
        return self._run_job(build_cover_job(self._engine, job, source, context), context)

    # Revisions

    def edit(
        self,
        song: SongResult,
        *,
        style: str | None = None,
        lyrics: str | None = None,
        cot: str | None = None,
        seed: int | None = None,
        abc: str | Path | None = None,
        cfg_scale: float | None = None,
        id: str | None = None,
        key: str | None = None,
        bpm: int | None = None,
        seconds: float | None = None,
        instrumental: bool = False,
    ) -> SongResult:
        """Perform all of `song` again with changes.

        The keyword arguments are those of `__call__`; None keeps the song's value. `abc` may also be the path of an
        ABC, MIDI or MusicXML file, and determines `cot` unless that is given.

        Raises:
            ValueError: An argument is invalid, or `song` was generated by another model.
        """
        changes = _collect_set_fields(
            style=style, lyrics=lyrics, cot=cot, seed=seed, abc=abc, cfg_scale=cfg_scale, id=id
        )
        changes |= _collect_set_fields(key=key, bpm=bpm, seconds=seconds, instrumental=instrumental)
        return self._run_job(create_edit_job(song, self.generation_config, changes), RequestContext())

    def extend(self, song: SongResult, lyrics: str | None = None, seed: int | None = None) -> SongResult:
        """Continue `song`, retaining all but its last seconds.

        Args:
            song: The song to continue.
            lyrics: The sections to add; by default, an outro without words.
            seed: By default, the song's seed.

        Raises:
            ValueError: `song` fills the context, or was generated with another model, VAE or set of adapters.
        """
        return self._run_job(create_extension_job(song, self.generation_config, lyrics, seed), RequestContext())

    def retake(self, song: SongResult, start: float, end: float, seed: int | None = None) -> SongResult:
        """Regenerate one span of `song`, retaining the rest.

        Args:
            song: The song to revise.
            start: The start of the span, in seconds.
            end: The end of the span, in seconds.
            seed: By default, the song's seed + 1.

        Raises:
            ValueError: The span is invalid, or `song` was generated with another model, VAE or set of adapters.
        """
        return self._run_job(create_retake_job(song, self.generation_config, start, end, seed), RequestContext())

    # Single stages

    def plan(
        self,
        style: str | None = None,
        lyrics: str | None = None,
        *,
        request: SongRequest | None = None,
        tags: str | None = None,
        cot: str | None = None,
        seed: int | None = None,
        abc: str | None = None,
        cfg_scale: float | None = None,
        id: str | None = None,
        key: str | None = None,
        bpm: int | None = None,
        seconds: float | None = None,
        instrumental: bool = False,
        abc_sampling: SamplingOverrides = None,
        cancelled: CancellationCheck | None = None,
        on_token: TokenCallback | None = None,
    ) -> SymbolicPlan:
        """Generate the score. No model runs with cot="off", or with `abc`, which is validated instead.

        Pass either `request` or its fields. The other arguments, their defaults and the exceptions are those of
        `__call__`.
        """
        fields = _collect_set_fields(
            style=style, tags=tags, lyrics=lyrics, cot=cot, seed=seed, abc=abc, cfg_scale=cfg_scale, id=id
        )
        if request is None:
            request = SongRequest.from_dict(fields)
        elif fields:
            raise InputError(f"pass either request or its fields ({', '.join(fields)}), not both")
        generation = self.generation_config.with_sampling(abc_sampling, None)
        job = create_job(request, generation, ScoreControls(instrumental, key, bpm, seconds))
        return self._engine.run(self._engine.plan(job, RequestContext(cancelled, on_token)))

    def generate_semantic(
        self,
        plan: SymbolicPlan,
        *,
        sampling: SamplingOverrides = None,
        cancelled: CancellationCheck | None = None,
        on_token: TokenCallback | None = None,
    ) -> SemanticResult:
        """Generate the semantic codes that perform `plan`.

        Args:
            plan: The result of `plan` or of `SymbolicPlan.load`.
            sampling: Overrides of the codes' sampling parameters: a dict or a `Sampling`.
            cancelled: Polled after each token.
            on_token: Called with "semantic" and the vocabulary id of each sampled token.

        Raises:
            TypeError: `plan` is not a `SymbolicPlan`.
            ValueError: The plan's score or prefix does not match its token ids.
            InterruptedError: `cancelled` returned true.
        """
        sampling = self.generation_config.semantic.with_overrides(sampling)
        return self._engine.run(self._engine.generate_codes(plan, sampling, RequestContext(cancelled, on_token)))

    def synthesize(
        self, semantic: SemanticResult, *, cancelled: CancellationCheck | None = None
    ) -> NDArray[np.float32]:
        """Solve the flow, and return latents of shape (frames, 64).

        Args:
            semantic: The result of `generate_semantic`.
            cancelled: Polled after each flow evaluation.

        Raises:
            TypeError: `semantic` is not a `SemanticResult`.
            ValueError: The codes are empty or out of range, or the plan is inconsistent.
            InterruptedError: `cancelled` returned true.
        """
        task = self._engine.synthesize_latents(semantic, self.generation_config, RequestContext(cancelled))
        return self._engine.run(task)

    def decode(
        self,
        latents: ArrayLike,
        *,
        full: bool = False,
        vae: str | Path | None = None,
        cancelled: CancellationCheck | None = None,
    ) -> NDArray[np.float32]:
        """Decode latents, and return audio of shape (samples, 2) within [-1, 1].

        Args:
            latents: An array or tensor of shape (frames, 64) or (1, 64, frames).
            full: Decode in one pass instead of in tiles.
            vae: Another VAE to use for this call.
            cancelled: Polled after each tile.

        Raises:
            ValueError: `latents` has another shape, or is not finite.
            InterruptedError: `cancelled` returned true.
        """
        if isinstance(latents, torch.Tensor):
            latents = latents.detach().float().cpu().numpy()
        frames = as_latent_frames(latents, self._models.vae_config.latent_dim)
        decoder = None if vae is None else self._models.load_alternative_vae(vae)
        return self._engine.run(self._engine.decode_audio(frames, RequestContext(cancelled), decoder, tiled=not full))

    # Settings and weights

    def effective_config(
        self, request: SongRequest, abc_sampling: SamplingOverrides = None, semantic_sampling: SamplingOverrides = None
    ) -> dict[str, Any]:
        """Return the `config.json` of the song that `request` would give with these sampling overrides."""
        generation = self.generation_config.with_sampling(abc_sampling, semantic_sampling)
        return self._models.build_song_config(create_job(request, generation))

    def load_lora(self, path: str | Path, strength: float = 1, acoustic_strength: float | None = None) -> None:
        """Add a LoRA adapter to any that are already loaded.

        Args:
            path: The adapter's safetensors file.
            strength: The scale of the adapter, from -4 to 4.
            acoustic_strength: A separate scale for the acoustic expert; by default, `strength`.

        Raises:
            ValueError: A strength is out of range, or the adapter does not fit the model.
        """
        self._engine.close()
        self._models.load_lora(Path(path), strength, strength if acoustic_strength is None else acoustic_strength)

    def unload_lora(self) -> None:
        """Remove all LoRA adapters, restoring the original weights exactly."""
        self._engine.close()
        self._models.unload_lora()

    def close(self) -> None:
        """Free the weights and the KV cache. A later call loads the weights again."""
        self._engine.close()
        self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def model(self) -> YuE2Model:
        """The fully loaded generator. It then stays on the device until `close`, regardless of the memory budget."""
        return self._models.model

    @property
    def tokenizer(self) -> Tokenizer:
        """The text tokenizer."""
        return self._models.tokenizer

    @property
    def device(self) -> torch.device:
        """The device on which the models run."""
        return self._models.device

    @property
    def model_dir(self) -> Path:
        """The generator's checkpoint directory."""
        return self._models.model_dir

    @property
    def vae_dir(self) -> Path:
        """The VAE's checkpoint directory."""
        return self._models.vae_dir

    @property
    def weights(self) -> dict[str, Any]:
        """The fingerprints of the generator ("mot"), the VAE ("vae") and any adapters ("lora")."""
        return self._models.weights

    @property
    def load_timing(self) -> dict[str, float]:
        """The seconds spent loading weights since the last `close`."""
        return self._models.load_timing

    @property
    def memory_budget_gib(self) -> float:
        """The effective device memory limit."""
        return self._models.memory_budget_gib

    @property
    def vae_core_frames(self) -> int:
        """The VAE's tile size in latent frames. The default depends on the memory budget."""
        return self._models.vae_core_frames

    @vae_core_frames.setter
    def vae_core_frames(self, frame_count: int) -> None:
        self._models.vae_core_frames = frame_count

    def _run_job(self, job: GenerationJob, context: RequestContext) -> SongResult:
        self._engine.validate_job(job)
        return self._engine.run(self._engine.generate_song(job, GenerationState(), context))


def _build_request(style: str | None, tags: str | None, lyrics: str | None, **fields: Any) -> SongRequest:
    return SongRequest.from_dict({"style": style, "tags": tags, "lyrics": lyrics, **fields})


def _collect_set_fields(**fields: Any) -> dict[str, Any]:
    return drop_unset_fields(fields)
