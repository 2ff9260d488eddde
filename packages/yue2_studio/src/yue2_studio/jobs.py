"""Jobs that outlive the process. One is on disk before it is accepted, and its song enters the library exactly once.

A song is made in a hidden folder, where it goes on from its last stage after a restart. Then the job is recorded as
done, and then the folder is renamed into the library; a restart between the two only repeats the renaming.
"""

import asyncio
import logging
import os
import re
import secrets
import shutil
import time
import unicodedata
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal

import anyio
from pydantic import BaseModel, ValidationError

from yue2_base import InputError
from yue2_base.commands import describe
from yue2_base.files import write_text
from yue2_studio import limits
from yue2_studio.library import TITLE, free_path
from yue2_studio.orders import JobId, Making, Order

if TYPE_CHECKING:
    from yue2 import JobFuture

Result = dict[str, Any]
State = Literal["queued", "running", "done", "failed", "cancelled"]

logger = logging.getLogger(__name__)


class Record(BaseModel):
    format: Literal[1] = 1
    id: JobId
    order: Order
    title: str
    created: float
    state: State = "queued"
    result: Result | None = None
    error: str | None = None
    crashes: int = 0

    def but(self, **changes: Any) -> Record:
        return self.model_copy(update=changes)


class Report(BaseModel):
    """While a job runs, `share` is how much of its `stage` is done, and `abc` is its score so far."""

    id: str
    kind: str
    title: str
    created: float
    state: State
    stage: str | None = None
    share: float | None = None
    abc: str | None = None
    result: Result | None
    error: str | None


@dataclass
class Job:
    record: Record
    work: JobFuture[Any] | None = None
    may_change: bool = True  # Until it ends, or the studio closes.
    _waiters: set[Callable[[], object]] = field(default_factory=set)

    @property
    def is_open(self) -> bool:
        return self.record.state == "queued"

    def report(self) -> Report:
        record, work = self.record, self.work
        report = Report(**dict(record), kind=record.order.kind)
        if record.state == "queued" and work and (work.running() or work.done()):
            report.state, report.stage, report.share = "running", work.progress.stage or None, work.progress.fraction
            report.abc = work.progress.score or None
        return report

    async def wait(self, seconds: float) -> Report:
        woken = asyncio.Event()
        self._waiters.add(wake := partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set))
        try:
            if self.may_change and seconds:
                with anyio.move_on_after(seconds):
                    await woken.wait()
        finally:
            self._waiters.remove(wake)
        return self.report()

    def release_waiters(self) -> None:
        self.may_change = False
        for wake in self._waiters.copy():
            wake()


Started = tuple["JobFuture[Any]", Callable[[Any], Result]]  # The work, and what makes its output a result.
OnTurn = Callable[[], None]  # The work calls it first, when its turn has come.


class Jobs:
    def __init__(self, library: Path, start: Callable[[Record, OnTurn], Started]) -> None:
        self.library, self.records, self.folders = library, library / ".studio/jobs", library / ".studio/work"
        self._start, self._lock, self._is_closed = start, RLock(), False
        self._jobs: dict[str, Job] = {}

    def resume(self) -> None:
        """Take up what the last process left."""
        for folder in self.folders.glob("*"):
            if not self._file(folder.name).exists():  # An upload that was never accepted.
                shutil.rmtree(folder, ignore_errors=True)
        records = []
        for path in self.records.glob("*.json"):
            try:
                records.append(Record.model_validate_json(path.read_bytes()))
            except ValidationError:
                logger.warning(f"warning: {path} is not a job, and is left out")
        with self._lock:
            for record in sorted(records, key=lambda record: record.created):
                if record.state == "queued" and record.crashes >= limits.CRASHES:
                    cause = f"the studio died {record.crashes} times during this job, perhaps for lack of memory"
                    record = record.but(state="failed", error=cause)
                    logger.error(f"error: {record.id}: {cause}")
                self._jobs[record.id] = job = Job(record, may_change=record.state == "queued")
                if job.is_open:
                    self._begin(job)
                elif record.state == "done" and isinstance(record.order, Making) and self.folder(record.id).exists():
                    self._publish(job, record.result or {})
                else:
                    self._tidy(record)

    def __getitem__(self, name: str) -> Job:
        if not (job := self._jobs.get(name)):
            raise limits.Missing(f"there is no job {name!r}")
        return job

    def listed(self, ended: bool) -> list[Job]:
        """Oldest first."""
        return [job for job in list(self._jobs.values()) if ended or job.is_open]

    def folder(self, name: str) -> Path:
        return self.folders / name

    def repeated(self, order: Order) -> Job | None:
        """The job of an order that was sent before, unless it failed: then the order is another try."""
        if not (job := self._jobs.get(order.id or "")):
            return None
        if job.record.order.model_copy(update={"id": order.id}) != order:
            raise limits.Taken(f"the job {order.id} was another request; choose another id")
        return None if job.record.state == "failed" else job

    def require_room(self) -> None:
        if len(self.listed(ended=False)) >= limits.WAITING_JOBS:
            raise limits.Busy(f"{limits.WAITING_JOBS} jobs are waiting, which is the limit; try again later")

    def accept(self, name: str, order: Order, title: str) -> Job:
        with self._lock:
            if job := self.repeated(order):
                return job
            self.require_room()
            if isinstance(order, Making) and (self.library / name).exists():
                raise limits.Taken(f"the library already has {name}; choose another id")
            job = Job(self._saved(Record(id=name, order=order, title=title, created=time.time())))
            self._jobs[name] = job
            self._begin(job)
            return job

    def cancel(self, name: str) -> Job:
        """A job that this leaves cancelled never gives a song. One that has ended stays as it is."""
        with self._lock:
            if (job := self[name]).is_open:
                job.record = self._saved(job.record.but(state="cancelled"))
                job.release_waiters()
                if job.work:
                    job.work.stop()
            return job

    def close(self) -> None:
        """From now on, work that is interrupted stays open for the next start."""
        with self._lock:
            self._is_closed = True
            for job in self.listed(ended=False):
                job.release_waiters()
                if job.report().state == "running":
                    with suppress(OSError):
                        self._saved(job.record)  # This was no crash.

    def cause(self, error: BaseException) -> str:
        """With the names of files as a client knows them."""
        ours = re.escape(f"{self.folders}{os.sep}") + r"[\w-]+[/\\]|" + re.escape(f"{self.library}{os.sep}")
        return re.sub(ours, "", describe(error))

    def _begin(self, job: Job) -> None:
        job.work, finish = self._start(job.record, partial(self._expect_crash, job))
        job.work.add_done_callback(partial(self._end, job, finish))

    def _expect_crash(self, job: Job) -> None:
        """A crash cannot record itself. So the disk has one too many, until the job ends or the studio closes."""
        with self._lock:
            if job.is_open and not self._is_closed:
                self._saved(job.record.but(crashes=job.record.crashes + 1))

    def _end(self, job: Job, finish: Callable[[Any], Result], work: Future[Any]) -> None:
        with self._lock:
            if self._is_closed:
                return
            if job.is_open and isinstance(work.exception(), FileExistsError) and self.folder(job.record.id).exists():
                shutil.rmtree(self.folder(job.record.id))  # It was begun with other weights or settings.
                self._begin(job)
                return
            if job.is_open:
                self._settle(job, lambda: finish(work.result()))
                job.release_waiters()
            job.work = None
            self._tidy(job.record)
            for old in [each for each in self._jobs.values() if not each.is_open][: -limits.ENDED_JOBS]:
                self._forget(old.record.id)

    def _settle(self, job: Job, result: Callable[[], Result]) -> None:
        try:
            if isinstance(job.record.order, Making):
                self._publish(job, result())
            else:
                job.record = self._saved(job.record.but(state="done", result=result()))
        except Exception as error:
            is_fault = not isinstance(error, InputError | OSError)
            logger.error(f"error: {job.record.id}: {describe(error)}", exc_info=is_fault)
            job.record = job.record.but(state="failed", error=self.cause(error))
            with suppress(OSError):  # With a full disk, it stays open for the next start.
                self._saved(job.record)

    def _publish(self, job: Job, result: Result) -> None:
        made, place = self.folder(job.record.id), free_path(self.library, job.record.id)
        write_text(made / TITLE, job.record.title)
        record = self._saved(job.record.but(state="done", result=result | {"song": place.name}))
        made.rename(place)
        job.record = record

    def _tidy(self, record: Record) -> None:
        if not (record.state == "failed" and isinstance(record.order, Making)):  # Another try goes on from its stages.
            shutil.rmtree(self.folder(record.id), ignore_errors=True)

    def _forget(self, name: str) -> None:
        del self._jobs[name]
        self._file(name).unlink(missing_ok=True)
        shutil.rmtree(self.folder(name), ignore_errors=True)

    def _saved(self, record: Record) -> Record:
        write_text(self._file(record.id), record.model_dump_json(indent=2))
        return record

    def _file(self, name: str) -> Path:
        return self.records / f"{name}.json"


def new_id(title: str) -> str:
    plain = unicodedata.normalize("NFKD", title.casefold()).encode("ascii", "ignore").decode()
    return "-".join([*re.findall(r"[a-z0-9]+", plain.lower()[:40]), secrets.token_hex(4)])
