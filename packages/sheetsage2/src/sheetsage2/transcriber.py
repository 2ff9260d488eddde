"""Transcribing recordings window by window. Several at a time share each step of the decoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mert2 import Recording, Source
from sheetsage2.transcription import Transcription
from sheetsage2.vocabulary import DEFAULT_PROMPTS
from sheetsage2.window_decoder import WindowDecoder
from sheetsage2.windows import Stitcher, Window, margins
from yue2_base import InputError, commands
from yue2_base.devices import choose_dtype, dtype_name, exact_inference
from yue2_base.inference.engine import Engine, create_model_runner
from yue2_base.inference.kv_cache import KVCache
from yue2_base.inference.scheduler import Task, WorkUnit

if TYPE_CHECKING:
    from sheetsage2.model import SheetSage2

SILENT_PEAK = 1e-4  # −80 dB: dither and no more. The model would make up a piece for it.
BATCH_SIZE = 4
REPORT_EVERY_TOKENS = 32

Report = Callable[[dict[str, Any]], None]


@dataclass
class Job:
    """`windows` grows by each window's tokens, and `on_window` is then called. A job goes on from those given."""

    source: Source
    sampling_rate: int | None = None
    windows: list[list[int]] = field(default_factory=list)
    on_window: Callable[[], None] = lambda: None


class Transcriber:
    """The options are those of `SheetSage2.transcribe`. All are checked here, before any work."""

    def __init__(
        self,
        model: SheetSage2,
        dtype: str | torch.dtype | None = None,
        prompts: Sequence[str] | None = None,
        max_seconds: float | None = None,
        overlap_seconds: float | None = None,
        lookahead_seconds: float | None = None,
        melody_only: bool = False,
        progress: bool | Report | None = True,
    ) -> None:
        self.model, self.max_seconds, self.melody_only, self.progress = model, max_seconds, melody_only, progress
        self.dtype = model.dtype if dtype is None else choose_dtype(dtype, model.device)
        if model.dtype not in (torch.float32, self.dtype):
            raise InputError(f"the model was loaded in {dtype_name(model.dtype)}; load it in float32 to use {dtype}")
        if max_seconds is not None and not 0 < max_seconds < inf:
            raise InputError(f"max_seconds must be finite and above 0, not {max_seconds}")
        self.prompts = DEFAULT_PROMPTS if prompts is None else prompts
        model.config.vocabulary.prompt(self.prompts)
        self.margins = margins(model.config.input_audio_length, overlap_seconds, lookahead_seconds)
        self._opened_seconds = 0.0

    def run(
        self, jobs: Iterable[Job], batch_size: int = BATCH_SIZE
    ) -> Iterator[tuple[int, Transcription | InputError]]:
        """Yield each job's index with its result as it ends. The next job then joins the batch."""
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        model = self.model
        with exact_inference(model.device):
            decoder = WindowDecoder(model.config, model.decoder, model.token_embedding, self.dtype)
            engine = Engine(create_model_runner(decoder, decoder.cache_layout, show_progress=self.progress is True))
        with commands.progress("transcribe", lambda: self._opened_seconds, "seconds", self.progress is True) as advance:
            tasks = (self._transcribe(job, decoder, engine.runner.cache, advance) for job in jobs)
            with closing(engine.iterate_steps(tasks, batch_size)) as steps:
                for index, outcome in chain.from_iterable(steps):
                    if isinstance(outcome, Exception) and not isinstance(outcome, InputError):
                        raise outcome
                    yield index, outcome

    def _transcribe(
        self, job: Job, decoder: WindowDecoder, cache: KVCache, advance: Callable[[float], None]
    ) -> Task[Transcription]:
        config, started, counted = self.model.config, perf_counter(), 0.0

        def report(stage: str, seconds: float = 0, **facts: Any) -> None:
            nonlocal counted
            advance(max(seconds - counted, 0))
            counted = max(seconds, counted)
            if callable(self.progress):
                self.progress({"stage": stage, "seconds": counted, "duration_seconds": recording.seconds, **facts})

        with Recording(job.source, config.backbone_config, job.sampling_rate, self.max_seconds) as recording:
            self._opened_seconds += recording.seconds
            report("audio")
            stitcher = Stitcher(
                config.vocabulary, recording.seconds, self.prompts, config.max_output_seq_len, *self.margins
            )
            for tokens in job.windows:
                stitcher.accept(tokens)
            while recording.peak > SILENT_PEAK and (window := stitcher.next_window()):
                number = len(job.windows)
                yield WorkUnit()
                report("encoding", stitcher.progress, window=number)
                memory, on_tokens = self._encode_window(recording, window), self._track_tokens(report, window, number)
                tokens = yield from decoder.decode_window(cache, memory, window.prefix, window.stop_time, on_tokens)
                del memory
                stitcher.accept(tokens)
                job.windows.append(tokens)
                job.on_window()
                report("window_complete", stitcher.progress, window=number)
        report("notation", recording.seconds)
        result = Transcription.from_windows(stitcher, self.melody_only)
        result["elapsed_seconds"] = perf_counter() - started
        report("complete")
        return result

    def _encode_window(self, recording: Recording, window: Window) -> Tensor:
        samples = recording.read(round(window.start * recording.rate), self.model.config.window_samples)
        with torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype != self.model.dtype):
            memory = self.model.encode(samples[None])[0]
        if not memory.isfinite().all():
            raise InputError(f"the features of {recording.name} are not finite: it is far too loud, or overflows dtype")
        return memory

    def _track_tokens(self, report: Callable[..., None], window: Window, number: int) -> Callable[[list[int]], None]:
        """Reports the time that decoding has reached, once for every REPORT_EVERY_TOKENS tokens."""
        vocabulary, reported_count = self.model.config.vocabulary, len(window.prefix)

        def on_tokens(output_ids: list[int]) -> None:
            nonlocal reported_count
            token_count = len(window.prefix) + len(output_ids)
            if token_count // REPORT_EVERY_TOKENS > reported_count // REPORT_EVERY_TOKENS:
                reported_count, recent_ids = token_count, output_ids[-REPORT_EVERY_TOKENS:]
                ticks = [vocabulary.time.index(token) for token in recent_ids if token in vocabulary.time]
                seconds = min(window.start + max(ticks, default=0) / vocabulary.time_hz, window.accept_end)
                report("decoding", seconds, window=number, tokens=token_count)

        return on_tokens
