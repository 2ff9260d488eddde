"""What the stages of one song share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property

from yue2.inference.loader import ModelBundle
from yue2.inference.request_context import RequestContext
from yue2_base.inference.scheduler import Task, WorkUnit
from yue2_base.inference.sequence import Sequence


class SongSession:
    """The models, the caller's callbacks, and the song's sequence in the KV cache.

    Each stage leaves its tokens in `sequence` for the next, so that no token is run twice.
    """

    def __init__(self, models: ModelBundle, context: RequestContext) -> None:
        self.models, self.context = models, context
        self._exit_stack = ExitStack()

    @cached_property
    def sequence(self) -> Sequence:
        return self._exit_stack.enter_context(self.models.runner.cache.open_sequence())

    def close(self) -> None:
        """Free the sequence. The session remains usable."""
        vars(self).pop("sequence", None)
        self._exit_stack.close()

    def track_progress(
        self, name: str, total: float | None, unit: str, show: bool = True
    ) -> AbstractContextManager[Callable[[float], None]]:
        return self.context.track_progress(name, total, unit, show and self.models.progress)

    def wait_for_turn(self, advance: Callable[[float], None]) -> Task[None]:
        """Let other songs run before the next unit of work. `advance` raises if this one is cancelled meanwhile."""
        errors: list[Exception] = []

        def poll_cancellation() -> bool:
            # The callback may return true only once, or raise. Either must end this song and no other.
            try:
                advance(0)
            except Exception as error:
                errors.append(error)
            return bool(errors)

        yield WorkUnit(poll_cancellation)
        if errors:
            raise errors.pop()
