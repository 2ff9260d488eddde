"""Continuous batching of tasks on one model runner. A task that fails or is cancelled ends alone."""

import traceback
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import count
from typing import Any

from yue2_base.devices import exact_inference
from yue2_base.inference import execution
from yue2_base.inference.compiled_runner import CompiledModelRunner, should_compile
from yue2_base.inference.decoder import CacheLayout, Decoder
from yue2_base.inference.eager_runner import EagerModelRunner
from yue2_base.inference.graph_runner import GraphModelRunner
from yue2_base.inference.kv_cache import ContiguousKVCache, RequestMemory, grant_preferred_bytes
from yue2_base.inference.model_runner import ModelRunner, Prefill
from yue2_base.inference.paged_kv_cache import PagedKVCache
from yue2_base.inference.scheduler import Request, Scheduler, Task
from yue2_base.inference.sequence import SequenceGroup

TRITON_HEAD_DIMS = (16, 32, 64, 128)
FUTURE_POLL_SECONDS = 0.02  # While only background threads work, new tasks are still admitted this often.

type Outcome = tuple[int, Any]  # A request's index, with its task's result or exception.


def create_model_runner(
    decoder: Decoder,
    layout: CacheLayout,
    request_memory: RequestMemory = grant_preferred_bytes,
    show_progress: bool = False,
) -> ModelRunner:
    has_triton_kernels = layout.head_dim in TRITON_HEAD_DIMS
    modes = [
        mode for mode in execution.list_execution_modes(layout.device) if has_triton_kernels or not mode.uses_triton
    ]
    if modes:
        return GraphModelRunner(decoder, PagedKVCache(layout, request_memory), modes, show_progress)
    cache = ContiguousKVCache(layout, request_memory)
    if should_compile(layout):
        return CompiledModelRunner(decoder, cache, show_progress)
    return EagerModelRunner(decoder, cache)


class Engine:
    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.device = runner, runner.cache.layout.device
        self.scheduler = Scheduler(runner.max_step_count, runner.steps_per_work_unit)
        self.sampled_token_count = 0
        self._indices = count()
        self._outcomes: list[Outcome] = []

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.requests or self._outcomes)

    def add_request(self, task: Task[Any]) -> int:
        """Run the task up to its first wait. Returns its index; indices count from 0."""
        self.scheduler.requests.append(request := Request(next(self._indices), task))
        with exact_inference(self.device):
            self._resume(request)
        return request.index

    def step(self) -> list[Outcome]:
        """Run one schedule. Returns the requests that have ended since the last call."""
        with exact_inference(self.device):  # Not around the caller's loop, where it would cover the caller's code.
            schedule = self.scheduler.schedule()
            match [request.wait for request in schedule.requests]:
                case [SequenceGroup(), *_]:
                    self._decode(schedule.requests, schedule.step_count)
                case [Prefill() as prefill]:
                    self._prefill(schedule.requests[0], prefill)
                case [_]:
                    self._resume(schedule.requests[0])
            self._poll_futures(block=not schedule.requests and not self._outcomes)
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def iterate_steps(self, tasks: Iterable[Task[Any] | None], max_batch_size: int) -> Generator[list[Outcome]]:
        """Run `tasks` with at most `max_batch_size` active at once, and yield the result of each `step`.

        A `None` item means that no task is available; `tasks` is polled again after the next step.
        """
        waiting_tasks = iter(tasks)
        try:
            while True:
                # Outcomes go first: `tasks` may block until its owner knows that the engine is idle, or not at all.
                while self.scheduler.active_count < max_batch_size and not self._outcomes:
                    if (task := next(waiting_tasks, None)) is None:
                        break
                    self.add_request(task)
                if not self.has_requests:
                    return
                yield self.step()
        finally:
            while self.scheduler.requests:
                self.scheduler.requests.pop().task.close()

    def _prefill(self, request: Request, prefill: Prefill) -> None:
        try:
            if not self.runner.prefill_chunk(prefill):
                prefill.on_chunk()
                return
        except Exception as error:
            self._resume(request, error)
        else:
            self._resume(request)

    def _decode(self, requests: list[Request], step_count: int) -> None:
        groups: dict[Request, SequenceGroup] = {}
        for request in requests:
            group = request.wait
            assert isinstance(group, SequenceGroup)
            try:
                for sequence in group.sequences:
                    self.runner.cache.reserve(sequence, step_count)
                groups[request] = group
            except Exception as error:
                self._resume(request, error)
        if not groups:
            return
        if (errors := self._decode_groups([*groups.values()], step_count)) is None:
            # Each tries alone, the newest first. One that fails frees its memory before the next one tries.
            for request in reversed(groups):
                self._decode([request], step_count)
            return
        self.sampled_token_count += step_count * len(groups)
        for request, group_error in zip(groups, errors, strict=True):
            self._resume(request, group_error)

    def _decode_groups(self, groups: list[SequenceGroup], step_count: int) -> list[Exception | None] | None:
        """Each group's own error, or None if a pass that several groups share has failed."""
        try:
            return self.runner.decode(groups, step_count)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            return [error] if len(groups) == 1 else None

    def _poll_futures(self, block: bool) -> None:
        futures = {request.wait: request for request in self.scheduler.requests if isinstance(request.wait, Future)}
        if futures:
            for future in wait(futures, FUTURE_POLL_SECONDS if block else 0, FIRST_COMPLETED).done:
                self._resume(futures[future])

    def _resume(self, request: Request, error: Exception | None = None) -> None:
        try:
            next_wait = next(request.task) if error is None else request.task.throw(error)
        except StopIteration as stop:
            outcome = stop.value
        except Exception as task_error:
            traceback.clear_frames(task_error.__traceback__)  # They would keep the task's tensors in memory.
            outcome = task_error
        else:
            self.scheduler.set_wait(request, next_wait)
            return
        self.scheduler.requests.remove(request)
        self._outcomes.append((request.index, outcome))
