"""The HTTP API. Engraving and MusicXML hold the interpreter for long, so they run in other processes."""

import struct
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal
from urllib.parse import quote

import numpy as np
from anyio import to_process
from fastapi import APIRouter, Body, Depends, Form, Query, Request, Response, UploadFile
from fastapi.concurrency import iterate_in_threadpool, run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.sse import EventSourceResponse
from numpy.typing import NDArray

from yue2_base import InputError
from yue2_base.audio import read_blocks, write_audio
from yue2_studio import limits, sheets, words
from yue2_studio.jobs import Job, Report
from yue2_studio.library import Song, Version
from yue2_studio.orders import Abc, Lyrics, Making, Name, Order
from yue2_studio.sheets import Sheet
from yue2_studio.studio import Abilities, Studio, WholeSong

LOOK_SECONDS, LONGEST_WAIT = 0.1, 300
MEDIA_TYPES = {
    "abc": "text/plain",
    "flac": "audio/flac",
    "mid": "audio/midi",
    "mp3": "audio/mpeg",
    "musicxml": "application/vnd.recordare.musicxml+xml",
    "svg": "image/svg+xml",
}


async def _studio(request: Request) -> Studio:
    return request.app.state.studio


async def _job(job: str, request: Request) -> Job:
    return (await _studio(request)).jobs[job]


TheStudio = Annotated[Studio, Depends(_studio)]
TheJob = Annotated[Job, Depends(_job)]
Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT, description="Answer when the job ends, or after so many seconds.")]
jobs, songs, scores = (APIRouter(prefix="/api", tags=[name]) for name in ("jobs", "songs", "scores"))


@jobs.get("/studio")
async def abilities(studio: TheStudio) -> Abilities:
    return studio.abilities


@jobs.post("/jobs", status_code=202)
async def submit(order: Order, studio: TheStudio, wait: Wait = 0) -> Report:
    """Once this has answered, the job survives a crash."""
    return await (await run_in_threadpool(studio.submit, order)).wait(wait)


@jobs.post("/recordings", status_code=202, max_body_size=limits.RECORDING_BYTES)
async def transcribe(
    file: UploadFile, studio: TheStudio, lyrics: Annotated[bool, Form()] = False, wait: Wait = 0
) -> Report:
    """Submit a job that hears the score of an audio or video file, and perhaps its lyrics. The file is not kept."""
    return await (await run_in_threadpool(studio.upload, file.file, Path(file.filename or "").stem, lyrics)).wait(wait)


@jobs.get("/jobs")
async def list_jobs(studio: TheStudio, ended: bool = True) -> list[Report]:
    return [job.report() for job in studio.jobs.listed(ended)]


@jobs.get("/jobs/{job}")
async def status(job: TheJob, wait: Wait = 0) -> Report:
    return await job.wait(wait)


@jobs.get("/jobs/{job}/events", response_class=EventSourceResponse)
async def follow(job: TheJob) -> AsyncIterable[Report]:
    """Server-sent events: the job whenever it has changed, until it ends."""
    last, may_change = None, True
    while may_change:
        may_change = job.may_change
        if (report := job.report()) != last:
            yield (last := report)
        await job.wait(LOOK_SECONDS)


@jobs.get("/jobs/{job}/stream", response_class=StreamingResponse)
async def stream(job: TheJob, studio: TheStudio) -> StreamingResponse:
    """The song as 16-bit WAV: while it is made if the job asked for `stream`, and otherwise once it is done."""
    if not isinstance(job.record.order, Making) or job.record.state in ("failed", "cancelled"):
        raise InputError(f"the job {job.record.id} gives no song")
    return StreamingResponse(_wav(job, studio), media_type="audio/wav")


@jobs.delete("/jobs/{job}")
def cancel(job: str, studio: TheStudio) -> Report:
    """If the answer says `cancelled`, there will be no song. A job that has ended stays as it is."""
    return studio.jobs.cancel(job).report()


@songs.get("/songs")
def list_songs(
    studio: TheStudio,
    search: str = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=0)] = 100,
) -> list[Song]:
    """Newest first. `search` looks in ids, titles and styles."""
    return studio.library.songs(search)[offset : offset + limit]


@songs.get("/songs/{song:path}/audio.{format}", response_class=Response)
def audio(song: str, format: Literal["flac", "mp3"], studio: TheStudio) -> Response:
    path, headers = studio.library.audio(song), _download(studio.library.song(song), format)
    if format == "flac":
        return FileResponse(path, headers=headers, media_type=MEDIA_TYPES[format])
    with TemporaryDirectory() as folder:
        rate = studio.pipe._models.vae_config.sample_rate
        write_audio(mp3 := Path(folder, "audio.mp3"), read_blocks(path, rate), rate)
        return Response(mp3.read_bytes(), headers=headers, media_type=MEDIA_TYPES[format])


@songs.get("/songs/{song:path}/score.{format}", response_class=Response)
async def score(song: str, format: Literal["abc", "mid", "musicxml", "svg"], studio: TheStudio) -> Response:
    abc = await run_in_threadpool(studio.library.score, song)
    data = abc if format == "abc" else await to_process.run_sync(sheets.exported, abc, format)
    return Response(data, headers=_download(studio.library.song(song), format), media_type=MEDIA_TYPES[format])


@songs.get("/songs/{song:path}/waveform.json")
def waveform(song: str, studio: TheStudio) -> list[float]:
    return studio.library.waveform(song)


@songs.get("/songs/{song:path}/versions.json")
def versions(song: str, studio: TheStudio) -> list[Version]:
    """All that descend from the same first song, oldest first, each with what changed since its parent."""
    return studio.library.versions(song)


@songs.get("/songs/{song:path}")
def fetch(song: str, studio: TheStudio) -> WholeSong:
    return studio.song(song)


@songs.patch("/songs/{song:path}")
def rename(song: str, title: Annotated[Name, Body(embed=True)], studio: TheStudio) -> Song:
    return studio.library.rename(song, title)


@songs.delete("/songs/{song:path}", status_code=204)
def remove(song: str, studio: TheStudio) -> None:
    """Move the song's folder to `.trash` in the library."""
    studio.library.remove(song)


@scores.post("/scores/check")
async def check(asked: sheets.Check, studio: TheStudio) -> Sheet:
    """A broken score is an answer here, not an error."""
    return await to_process.run_sync(sheets.check, asked, studio.abilities.tempos)


@scores.post("/scores/edit")
def edit(abc: Annotated[Abc, Body()], edits: sheets.Edits) -> Sheet:
    return sheets.edit(abc, edits)


@scores.post("/scores/compare")
def compare(old: Annotated[Abc, Body()], new: Annotated[Abc, Body()]) -> list[str]:
    return sheets.compare(old, new)


@scores.post("/scores/fit")
def fit_lyrics(abc: Annotated[Abc, Body()], lyrics: Annotated[Lyrics, Body()]) -> words.Fit:
    """Syllables against notes, line by line."""
    return words.fit(abc, lyrics)


@scores.post("/scores/import", max_body_size=limits.SCORE_BYTES)
async def import_score(file: UploadFile) -> Sheet:
    """ABC, MIDI or MusicXML, by the name's suffix."""
    return await to_process.run_sync(sheets.imported, await file.read(), file.filename or "")


@scores.post("/scores/export.{format}", response_class=Response)
async def export_score(abc: Annotated[Abc, Body(embed=True)], format: sheets.Format) -> Response:
    """The audio formats are a synthesised preview."""
    return Response(await to_process.run_sync(sheets.exported, abc, format), media_type=MEDIA_TYPES[format])


def _download(song: Song, format: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=utf-8''{quote(song.title[:100], safe='')}.{format}"}


async def _wav(job: Job, studio: Studio) -> AsyncIterator[bytes]:
    rate, unknown = studio.pipe._models.vae_config.sample_rate, 2**32 - 1
    layout = 16, 1, 2, rate, 4 * rate, 4, 16  # Its size; PCM; channels; samples and bytes a second; bytes, bits each.
    yield struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", unknown, b"WAVEfmt ", *layout, b"data", unknown)
    work, sent, may_change = job.work, 0, True
    while may_change:
        may_change, work = job.may_change, job.work or work
        for block in work.audio_chunks[sent:] if work else ():
            sent += 1
            yield _pcm(block)
        await job.wait(LOOK_SECONDS)
    if not sent and job.record.result:
        async for block in iterate_in_threadpool(read_blocks(studio.library.audio(job.record.result["song"]), rate)):
            yield _pcm(block.T)


def _pcm(block: NDArray[np.float32]) -> bytes:
    """Of (samples, 2) within ±1."""
    return (block * 32767).round().astype("<i2").tobytes()
