"""Running the engine in a background thread, so that a server's jobs join the batch as they arrive."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yue2.inference.job import GenerationJob
from yue2.inference.request_context import RequestContext, RequestProgress
from yue2.inference.song_engine import Task
from yue2.pipeline import YuE2Pipeline
from yue2.protocol import SongRequest
from yue2.results import SymbolicPlan
from yue2.workflows.cover import CoverSource, SourceTranscription, transcribe_source
from yue2.workflows.job_factory import create_job
from yue2.workflows.output_directory import create_directory_task


class JobFuture[T](Future[T]):
    """The future of a worker's job.

    Attributes:
        progress: The job's current stage, completed fraction and partial score.
        audio_chunks: The (samples, 2) blocks that a streamed song has emitted so far.
        is_stopped: Whether `stop` has been called.
    """

    def __init__(self, create_task: Callable[[RequestContext], Task[T]]) -> None:
        super().__init__()
        self.create_task = create_task
        self.progress = RequestProgress()
        self.audio_chunks: list[NDArray[np.float32]] = []
        self.is_stopped = False

    def stop(self) -> None:
        """Cancel the job. If it is already running, it fails with InterruptedError at its next step."""
        self.is_stopped = True
        self.cancel()


class Worker:
    """Runs jobs on a background thread with continuous batching. Jobs start in submission order.

    Until `close`, the worker has exclusive use of the pipeline's models, and their progress bars are disabled.
    Jobs are submitted as factories, so that a queued revision does not hold its parent song in memory.

    Args:
        pipe: The pipeline whose models run the jobs.
        batch_size: The maximum number of concurrent jobs; by default, as many full-length songs as fit in memory.
    """

    def __init__(self, pipe: YuE2Pipeline, batch_size: int | None = None) -> None:
        self._engine = pipe._engine
        self.models = self._engine.models
        default_job = create_job(SongRequest("", ""), pipe.generation_config)
        self.batch_size = batch_size or self._engine.get_max_batch_size([default_job])
        self._previous_progress = self.models.progress
        self.models.progress = False
        _ = self.models.runner  # An error in creating it would end the thread, and leave every future pending.
        self._queue: SimpleQueue[JobFuture[Any] | None] = SimpleQueue()  # None signals shutdown.
        self._active_futures: dict[int, JobFuture[Any]] = {}
        self._is_closing = False
        self._thread = Thread(target=self._run_engine, name="yue2 worker", daemon=True)
        self._thread.start()

    def validate_job(self, job: GenerationJob) -> None:
        """Raise InputError if `job` is known to fail. Any thread may call this."""
        self._engine.validate_job(job)

    def submit_plan(self, get_job: Callable[[], GenerationJob]) -> JobFuture[SymbolicPlan]:
        """Queue only the planning stage of a job."""
        return self._submit(lambda context: self._engine.plan(get_job(), context))

    def submit_song(self, get_job: Callable[[], GenerationJob], output_directory: Path) -> JobFuture[dict[str, Any]]:
        """Queue the equivalent of `yue2 generate --output OUTPUT_DIRECTORY --id ID --resume`."""

        def create_task(context: RequestContext) -> Task[dict[str, Any]]:
            job = get_job()
            return create_directory_task(
                self._engine, job, context, output_directory, has_explicit_id=True, resume=True
            )

        return self._submit(create_task)

    def submit_transcription(self, get_source: Callable[[], CoverSource]) -> JobFuture[SourceTranscription]:
        """Queue the transcription of a recording's music, and of its lyrics if the source has a `recogniser`."""
        return self.submit_call(lambda context: transcribe_source(self.models, get_source(), context))

    def submit_call[T](self, function: Callable[[RequestContext], T]) -> JobFuture[T]:
        """Queue `function`, which runs between two decode steps with exclusive use of the device."""
        return self._submit(lambda context: self._engine.call(partial(function, context)))

    def close(self) -> None:
        """Cancel all jobs and wait for the thread to exit. Songs keep the checkpoints of their completed stages."""
        self._is_closing = True
        self._queue.put(None)
        self._thread.join()
        self.models.progress = self._previous_progress

    def _submit[T](self, create_task: Callable[[RequestContext], Task[T]]) -> JobFuture[T]:
        future = JobFuture(create_task)
        self._queue.put(future)
        return future

    def _run_engine(self) -> None:
        for index, outcome in self._engine.run_batch(self._poll_tasks(), self.batch_size):
            future = self._active_futures.pop(index)
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def _poll_tasks(self) -> Iterator[Task[Any] | None]:
        """Yield queued tasks, or None if the queue is empty. Blocks only while no task is active."""
        indices = count()
        while True:
            try:
                future = self._queue.get(block=not self._active_futures)
            except Empty:
                yield None
                continue
            if future is None:
                return
            if self._is_closing:
                future.cancel()
            if future.set_running_or_notify_cancel():
                self._active_futures[next(indices)] = future
                yield self._run_job(future)

    def _run_job[T](self, future: JobFuture[T]) -> Task[T]:
        """Call the job's factory inside the task, so that an exception in it fails only this job."""
        context = RequestContext(
            cancelled=lambda: future.is_stopped or self._is_closing,
            on_audio=future.audio_chunks.append,
            show_token_progress=False,
            progress=future.progress,
        )
        return (yield from future.create_task(context))
