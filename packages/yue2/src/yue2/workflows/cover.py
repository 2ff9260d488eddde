"""Covers (§2.5 of the paper): the transcription of a recording replaces the planned score."""

import gc
import hashlib
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from yue2.inference.job import GenerationJob
from yue2.inference.loader import ModelBundle
from yue2.inference.request_context import RequestContext
from yue2.inference.song_engine import SongEngine
from yue2.protocol import CODE_SAMPLING, FRAME_RATE
from yue2.workflows.lyrics_transcription import LyricsTranscriber
from yue2_base import InputError
from yue2_base.devices import release_memory

if TYPE_CHECKING:
    from mert2 import Recording, Source
    from sheetsage2 import SheetSage2, Transcription

TRANSCRIBER_BYTES_PER_SECOND = 3 * 2**20  # Working memory per second of the transcriber's input window.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CoverSource:
    """A recording, and the models that transcribe it.

    Attributes:
        audio: A file, or a waveform at `sampling_rate`.
        sampling_rate: The sample rate of a waveform, in Hz.
        max_seconds: Use only this many seconds from the start.
        transcriber: The SheetSage2 checkpoint; by default, the one in the generator's configuration.
        base_model: The MERT2 checkpoint that `transcriber` adapts; by default, the one that it names.
        recogniser: The speech model that transcribes the lyrics; None skips them.
        lyrics_directory: Where transcribed lyrics are cached, so that the user can correct them.
    """

    audio: Source
    sampling_rate: int | None = None
    max_seconds: float | None = None
    transcriber: str | Path | None = None
    base_model: str | Path | None = None
    recogniser: str | None = None
    lyrics_directory: Path | None = None


class SourceTranscription(NamedTuple):
    music: Transcription
    lyrics: str | None  # None if the source has no `recogniser`.


def build_cover_job(
    engine: SongEngine, job: GenerationJob, source: CoverSource, context: RequestContext, plan_only: bool = False
) -> GenerationJob:
    """Return `job` with the score transcribed from `source`: its melody, or with cot="full" also its chords.

    `job` is validated before the transcription starts. With `plan_only`, only its prompt length is checked.
    """
    models = engine.models
    request = job.request
    if request.cot == "off" or request.abc is not None:
        raise InputError("a cover takes its score from the recording, so cot cannot be off and abc cannot be given")
    if plan_only:
        models.get_remaining_tokens(request)
    else:
        engine.validate_job(job)
    if models.model_config.wordless or job.controls.instrumental:
        source = replace(source, recogniser=None)

    engine.close()  # The transcriber needs the memory of any retained KV cache.
    max_song_seconds = max(job.generation.semantic.max_tokens, CODE_SAMPLING.max_tokens) / FRAME_RATE
    music, lyrics = transcribe_source(models, source, context, request.cot == "melody", max_song_seconds)
    request = replace(request, abc=music["abc"], lyrics=request.lyrics if lyrics is None else lyrics)

    assert music.score
    controls = job.controls
    tempo = music.score.tempo
    supported_tempos = models.model_config.tempos
    if supported_tempos and tempo not in supported_tempos and not controls.bpm:
        nearest_tempo = min(supported_tempos, key=lambda supported: abs(math.log(supported / tempo)))
        controls = replace(controls, bpm=nearest_tempo)
        logger.warning(f"warning: {request.id}: this model does not support {tempo} BPM; using {nearest_tempo} BPM")
    return replace(job, request=request, controls=controls)


def transcribe_source(
    models: ModelBundle,
    source: CoverSource,
    context: RequestContext,
    melody_only: bool = False,
    max_song_seconds: float | None = None,
) -> SourceTranscription:
    """Transcribe up to `max_song_seconds` of `source`. The transcription models are freed before this returns."""
    try:
        from mert2 import MERT2Config, Recording
        from sheetsage2 import SheetSage2
    except ModuleNotFoundError:
        raise InputError("covers need the transcriber: pip install packages/mert2 packages/sheetsage2") from None

    # Decode first, so that an invalid recording is rejected before any weights are downloaded.
    with Recording(source.audio, MERT2Config(), source.sampling_rate, source.max_seconds) as recording:
        seconds = max_song_seconds or recording.seconds
        if recording.seconds > seconds + 1:
            logger.warning(f"warning: {recording.name} exceeds the maximum song length; using its first {seconds:g} s")
        waveform = recording.read(0, min(recording.samples, round(seconds * recording.rate)))

    transcriber = SheetSage2.from_pretrained(
        source.transcriber or models.model_config.transcriber,
        source.base_model,
        defer=["encoder"],
        device=models.device,
        progress=models.progress,
        **models.hub_options,
    )
    lyrics = _transcribe_lyrics(models, source, recording, waveform) if source.recogniser else None
    music = _transcribe_music(models, transcriber, recording, waveform, context, melody_only)
    del transcriber
    gc.collect()
    release_memory(models.device)
    return SourceTranscription(music, lyrics)


def _transcribe_lyrics(models: ModelBundle, source: CoverSource, recording: Recording, waveform: Tensor) -> str:
    cache_path = None
    if source.lyrics_directory:
        digest = hashlib.sha256(waveform.numpy().tobytes()).hexdigest()
        cache_path = source.lyrics_directory / f"{Path(recording.name).stem:.60}-{digest:.8}.txt"
    models.offload_weights(None)
    transcriber = LyricsTranscriber(str(source.recogniser), str(models.device), models.hub_options["local_files_only"])
    lyrics = transcriber.transcribe(waveform.numpy(), cache_path, recording.rate)
    if cache_path:
        logger.warning(f"The lyrics were transcribed from the recording. Correct them in {cache_path}, and run again.")
    return lyrics


def _transcribe_music(
    models: ModelBundle,
    transcriber: SheetSage2,
    recording: Recording,
    waveform: Tensor,
    context: RequestContext,
    melody_only: bool,
) -> Transcription:
    weight_bytes = sum(weight.nbytes for weight in transcriber.parameters())
    models.offload_weights(weight_bytes + transcriber.config.input_audio_length * TRANSCRIBER_BYTES_PER_SECOND)
    transcriber.load(models.progress, label="load its encoder")
    completed_seconds = 0.0

    def report_progress(event: dict[str, Any]) -> None:
        nonlocal completed_seconds
        advance(event["seconds"] - completed_seconds)
        completed_seconds = event["seconds"]

    with context.track_progress("transcription", len(waveform) / recording.rate, "seconds", models.progress) as advance:
        transcription = transcriber.transcribe(
            waveform, sampling_rate=recording.rate, melody_only=melody_only, progress=report_progress
        )
    if transcription["abc"] is None:
        raise InputError(f"cannot transcribe a score from {recording.name}: {transcription['abc_error']}")
    for warning in transcription["warnings"]:
        logger.warning(f"warning: {recording.name}: {warning}")
    return transcription
