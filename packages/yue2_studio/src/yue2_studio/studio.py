"""Turning orders into work for the one copy of the model. The page, the API and the tools all go through here."""

import shutil
import zlib
from collections.abc import Callable
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from threading import Semaphore
from typing import IO, Any

from pydantic import BaseModel

from yue2 import (
    CoverSource,
    GenerationJob,
    ScoreControls,
    SongRequest,
    SongResult,
    SymbolicPlan,
    Worker,
    YuE2Pipeline,
    create_edit_job,
    create_extension_job,
    create_job_from_fields,
    create_retake_job,
)
from yue2_base import InputError
from yue2_base.audio import read_mono
from yue2_base.files import whole_file
from yue2_score import Score
from yue2_studio import limits, sheets, words
from yue2_studio.jobs import Job, Jobs, OnTurn, Record, Result, Started, new_id
from yue2_studio.library import Library, Song
from yue2_studio.orders import Extend, Making, Measure, Order, Plan, Render, Retake, Transcribe, WriteLyrics

UPLOAD = "the recording"  # A file's name, chosen for how it reads in an error.
COUNTING_RATE = 8000
JOB_FIELDS = {field.name for cls in (SongRequest, ScoreControls) for field in fields(cls)}


class Abilities(BaseModel):
    model: str
    sings_words: bool
    tempos: list[int]
    checks_lyrics: bool
    writes_lyrics: bool


class WholeSong(Song):
    lyrics: str
    abc: str | None
    seed: int
    is_revisable: bool


class Studio:
    """`hearing` has the fields of `CoverSource` that name models. Any method may block, and any thread may call it."""

    def __init__(
        self,
        pipe: YuE2Pipeline,
        library: Path,
        model: str,
        batch_size: int | None = None,
        hearing: dict[str, Any] | None = None,
        lyricist: str | None = None,
    ) -> None:
        self.pipe, self.library, self.hearing = pipe, Library(library), hearing or {}
        self.lyricist = lyricist
        self._checking = Semaphore(2)  # A check may hold a whole song.
        self.worker = Worker(pipe, batch_size)
        model_config = self.worker.models.model_config
        self.abilities = Abilities(
            model=model,
            sings_words=not model_config.wordless,
            tempos=list(model_config.tempos),
            checks_lyrics=words.can_check(),
            writes_lyrics=words.can_write(),
        )
        self.jobs = Jobs(self.library.root, self._start)
        self.jobs.resume()

    def submit(self, order: Order) -> Job:
        """Whatever can be known to fail is refused here, before it waits for its turn."""
        if job := self.jobs.repeated(order):
            return job
        self.jobs.require_room()
        title = order.title.strip() or self._title(order)
        name = order.id or new_id(title)
        with self._checking:
            self._check(name, order)
        return self.jobs.accept(name, order, title)

    def upload(self, file: IO[bytes], title: str, lyrics: bool) -> Job:
        """Transcribe a recording that is not in the library."""
        self.jobs.require_room()
        folder = self.jobs.folder(name := new_id(title))
        try:
            with whole_file(folder / UPLOAD) as copy:
                shutil.copyfileobj(file, copy)
            return self.submit(Transcribe(id=name, title=title[:200], lyrics=lyrics))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def song(self, name: str) -> WholeSong:
        song, plan = self.library.song(name), self.library.plan(name)
        texts: dict[str, Any] = {"lyrics": plan.request.lyrics, "abc": plan.abc, "seed": plan.request.seed}
        is_ours = song.generator == self.pipe.weights["mot"]["files"]
        return WholeSong(**dict(song), **texts, is_revisable=is_ours)

    def close(self) -> None:
        self.jobs.close()
        self.worker.close()

    def _title(self, order: Order) -> str:
        if isinstance(order, Making) and order.parent:
            return self.library.song(order.parent).title
        return " ".join((getattr(order, "style", None) or order.kind).split())[:60]

    def _check(self, name: str, order: Order) -> None:
        match order:
            case Plan(cot="off"):
                raise InputError("with cot off there is no score to plan")
            case Plan() | Render() | Retake() | Extend():
                self.worker.validate_job(self._create_job(name, order))
            case Transcribe():
                _check_length(self._recording(name, order))
            case Measure():
                if not find_spec("yue2_eval"):
                    raise InputError("measuring needs the evaluator: pip install packages/yue2_eval")
                self._target(order)
                self.library.audio(order.song)
            case WriteLyrics():
                words.check(order)

    def _start(self, record: Record, on_turn: OnTurn) -> Started:
        """The library is read only once the work begins, so that a song that has gone fails just its own job."""

        def later[T](function: Callable[..., T], *arguments: Any) -> Callable[..., T]:
            def in_turn(*_: Any) -> T:
                on_turn()
                return function(*arguments)

            return in_turn

        name = record.id
        match order := record.order:
            case Plan():
                return self.worker.submit_plan(later(self._create_job, name, order)), _planned
            case Render() | Retake() | Extend():
                work = self.worker.submit_song(later(self._create_job, name, order), self.jobs.folders)
                return work, lambda made: {"truncated": any(made["truncated"].values())}
            case Transcribe():
                hearing = self.worker.submit_transcription(later(self._create_cover_source, name, order))
                return hearing, lambda heard: {"abc": heard.music["abc"], "lyrics": heard.lyrics}
            case Measure():
                hearing = self.worker.submit_transcription(
                    later(self._create_cover_source, name, Transcribe(recording=order.song))
                )
                return hearing, lambda heard: self._agreement(order, heard.music)
            case WriteLyrics():
                seed = _seed(name, order.seed)
                hub_options = self.worker.models.hub_options
                writing = self.worker.submit_call(later(words.write, order, seed, self.lyricist, hub_options))
                return writing, lambda lyrics: {"lyrics": lyrics}

    def _create_job(self, name: str, order: Plan | Making) -> GenerationJob:
        generation, seed = self.pipe.generation_config, _seed(name, order.seed)
        if isinstance(order, Retake):
            return create_retake_job(self._load(order.parent), generation, order.start, order.end, seed).with_id(name)
        if isinstance(order, Extend):
            return create_extension_job(self._load(order.parent), generation, order.lyrics, seed).with_id(name)
        values = order.model_dump(include=JOB_FIELDS, exclude_none=True) | {"id": name}
        if isinstance(order, Render) and order.abc is not None:
            sheets.read(order.abc)  # Enforces the size limits.
        if isinstance(order, Render) and order.parent:
            parent = self._load(order.parent)
            job = create_edit_job(parent, generation, values)
            if not job.controls and job.request == replace(parent.request, id=name, abc=parent.abc or None):
                job = replace(job, request=replace(job.request, seed=seed))  # The parent's seed would repeat its song.
            return replace(job, streamed=order.stream)
        streamed = isinstance(order, Render) and order.stream
        values = {"lyrics": "", **values, "seed": seed}
        return create_job_from_fields(values, generation, infer_cot=True, streamed=streamed)

    def _load(self, song: str) -> SongResult:
        return SongResult.load(self.library.audio(song).parent)

    def _recording(self, name: str, order: Transcribe) -> Path:
        if order.recording is not None:
            path = self.library.path(order.recording)
            return self.library.audio(order.recording) if path.is_dir() else path
        if not (path := self.jobs.folder(name) / UPLOAD).exists():
            raise InputError("name a recording in the library, or upload one to /api/recordings")
        return path

    def _create_cover_source(self, name: str, order: Transcribe) -> CoverSource:
        return CoverSource(
            self._recording(name, order), **self.hearing | ({} if order.lyrics else {"recogniser": None})
        )

    def _target(self, order: Measure) -> Score:
        return sheets.read(order.abc or self.library.score(order.song))

    def _agreement(self, order: Measure, transcription: Any) -> Result:
        from yue2_eval import Heard, agreement

        found = agreement.evaluate(self._target(order), Heard.from_sheetsage2(transcription))
        return {"agreement": found, "heard": transcription["abc"]}


def _seed(job: str, given: int | None) -> int:
    """The same after a restart."""
    return zlib.crc32(job.encode()) if given is None else given


def _planned(plan: SymbolicPlan) -> Result:
    return {"abc": plan.abc, "style": plan.request.style, "lyrics": plan.request.lyrics, "truncated": plan.truncated}


def _check_length(recording: Path) -> None:
    """By decoding it, since a header can say anything."""
    samples = 0
    for block in read_mono(recording, COUNTING_RATE):
        if (samples := samples + len(block)) > limits.SECONDS * COUNTING_RATE:
            raise limits.TooLarge(f"a recording may last {limits.SECONDS // 60} minutes; this one is longer")
