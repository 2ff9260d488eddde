"""Choosing what runs next: a prefill chunk, a batch of decode steps, or one unit of other work."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.sequence import SequenceGroup


@dataclass(frozen=True)
class WorkUnit:
    """The task is about to occupy the device for a while, for instance with one flow evaluation or one VAE tile."""

    is_cancelled: Callable[[], bool] | None = None  # Such a task skips the queue, so that it can end at once.


# A task yields what it waits for. It is resumed once the prefill is complete, the group has more tokens, its turn for
# a unit of work has come, or the future is done. If that fails, the exception is raised at the yield.
type Wait = Prefill | SequenceGroup | WorkUnit | Future[Any]
type Task[T] = Generator[Wait, None, T]


@dataclass(eq=False)
class Request:
    index: int
    task: Task[Any]
    wait: Wait | None = None  # None until it starts.


@dataclass
class Schedule:
    """Requests that all wait for the same type of work, and for a decode batch its number of steps."""

    requests: list[Request] = field(default_factory=list)
    step_count: int = 0


class Scheduler:
    """Prefills go first, so that new sequences join the batch. Units of work alternate with decode steps.

    Units of work run in first-come order, so that one request at a time holds their activations. Nothing depends on
    the clock: in half precision, another batch composition would give other tokens.
    """

    def __init__(self, max_step_count: int, steps_per_work_unit: int) -> None:
        self.max_step_count, self.steps_per_work_unit = max_step_count, steps_per_work_unit
        self.requests: list[Request] = []
        self._steps_until_work = 0

    @property
    def active_count(self) -> int:
        """Requests that only wait for a background thread no longer use the device."""
        return len(self.requests) - len(self.select_requests(Future))

    def select_requests(self, wait_type: type) -> list[Request]:
        return [request for request in self.requests if isinstance(request.wait, wait_type)]

    def set_wait(self, request: Request, wait: Wait) -> None:
        """A request that leaves the decode batch joins the end of the queue for other work."""
        if isinstance(request.wait, SequenceGroup) and not isinstance(wait, SequenceGroup):
            self.requests.remove(request)
            self.requests.append(request)
        request.wait = wait

    def schedule(self) -> Schedule:
        if prefills := self.select_requests(Prefill):
            return Schedule(prefills[:1])
        decodes, work_units = self.select_requests(SequenceGroup), self.select_requests(WorkUnit)
        for request in work_units:
            if (is_cancelled := request.wait.is_cancelled) and is_cancelled():  # type: ignore[union-attr]
                return Schedule([request])
        if work_units and (not decodes or self._steps_until_work <= 0):
            self._steps_until_work = self.steps_per_work_unit
            return Schedule(work_units[:1])
        remaining_counts = [request.wait.remaining_token_count for request in decodes]  # type: ignore[union-attr]
        step_count = min([self.max_step_count, *remaining_counts, *([self._steps_until_work] if work_units else [])])
        self._steps_until_work -= step_count
        return Schedule(decodes, step_count)
