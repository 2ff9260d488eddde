"""The callbacks, cancellation and progress of one request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from yue2_base import commands

type CancellationCheck = Callable[[], bool]
type TokenCallback = Callable[[str, int], None]


@dataclass
class RequestProgress:
    """The progress of a request. The engine writes it, and other threads may read it.

    Attributes:
        stage: The name of the current stage; empty before the first one.
        fraction: The completed fraction of that stage; None if its length is unknown.
        get_score: Returns the score generated so far. A callable, so that tokens are decoded only on demand.
    """

    stage: str = ""
    fraction: float | None = None
    get_score: Callable[[], str] = str

    @property
    def score(self) -> str:
        """The ABC text generated so far."""
        return self.get_score()


@dataclass
class RequestContext:
    """Connects one running request to its caller.

    Attributes:
        cancelled: Polled after each unit of work. If it returns true, the request raises InterruptedError.
        on_token: Called with the phase ("abc" or "semantic") and the vocabulary id of each sampled token.
        on_audio: Called with each (samples, 2) audio block of a streamed job.
        on_stage: Called after a stage's result has been stored in the `GenerationState`.
        show_token_progress: Whether token phases show a progress bar. Requests in a batch share one bar instead.
        progress: The current progress.
    """

    cancelled: CancellationCheck | None = None
    on_token: TokenCallback | None = None
    on_audio: Callable[[NDArray[np.float32]], None] | None = None
    on_stage: Callable[[], None] | None = None
    show_token_progress: bool = True
    progress: RequestProgress = field(default_factory=RequestProgress)

    @contextmanager
    def track_progress(
        self, name: str, total: float | None, unit: str, show: bool = False
    ) -> Iterator[Callable[[float], None]]:
        """Yield `advance(units)`, which records completed work and raises InterruptedError after cancellation.

        Args:
            name: The name of the stage.
            total: The expected number of units; None if unknown.
            unit: The plural name of a unit, such as "tokens".
            show: Whether to display a progress bar on stderr.
        """
        completed = 0.0

        def advance(units: float) -> None:
            nonlocal completed
            advance_bar(units)
            completed += units
            self.progress.stage = name
            self.progress.fraction = min(1, completed / total) if total else None
            if self.cancelled and self.cancelled():
                raise InterruptedError(f"cancelled during stage {name!r}")

        with commands.progress(name, total, unit, show) as advance_bar:
            advance(0)
            yield advance
