"""Scores as clients send and get them. The music is all `yue2_score`'s, and no model runs."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from pydantic import BaseModel, Field

import yue2_score
from yue2 import SongRequest, find_request_conflicts
from yue2_score import Part, Score, ScoreError
from yue2_studio import limits
from yue2_studio.orders import Abc, Closed, Lyrics, Name, Style

Format = Literal["abc", "mid", "musicxml", "svg", "flac", "mp3"]
SUFFIXES = (".abc", ".txt", ".mid", ".midi", ".kar", ".musicxml", ".xml", ".mxl")
Few = Field(max_length=100)


class Check(Closed):
    abc: Abc
    style: Style = ""
    lyrics: Lyrics = ""
    width: Annotated[int, Field(ge=300, le=4000)] | None = None
    """Also engrave it, so many pixels wide."""


class Notes(Closed):
    bar: int
    """The first bar to replace, from 1."""
    abc: Lyrics = Field(description="Whole bars in the score's unit (its L: line) and key, such as 'c4d4e8|g16|'.")
    voice: Literal["vocal", "instrumental"] = "vocal"


class Chords(Closed):
    bar: int
    """The first bar to replace, from 1."""
    symbols: Lyrics = Field(description="Whole bars, such as 'C | Am F | G . . G7'. A bar's symbols share it equally.")


class Edits(Closed):
    """They apply in this order."""

    notes: Annotated[tuple[Notes, ...], Few] = ()
    chords: Annotated[tuple[Chords, ...], Few] = ()
    order: Annotated[list[Name], Few] | None = None
    """Play just these sections, such as ["verse", "chorus", "verse 2", "chorus"]."""
    transpose: int | None = None
    """Semitones."""
    key: Name | None = None
    """Transpose to this key, such as Bb or F#m."""
    tempo: int | None = None
    """Quarter notes a minute."""
    melody_only: bool = False
    """Remove the chords, so that the model chooses its own."""


class Problem(BaseModel):
    cause: str
    line: int | None
    bar: int | None


class Sheet(BaseModel):
    """Either a `problem`, or the score in the model's dialect. `notes` tell what reading it changed."""

    problem: Problem | None = None
    abc: str | None = None
    lyrics: str = ""
    tempo: int | None = None
    has_chords: bool = False
    summary: dict[str, str] = {}
    sections: list[Part] = []
    notes: list[str] = []
    warnings: list[str] = []
    changes: list[str] = []
    svg: str | None = None


def read(abc: str) -> Score:
    return _within_limits(Score.from_abc(abc))


def check(asked: Check, tempos: Sequence[int] = ()) -> Sheet:
    try:
        score = read(asked.abc)
    except (ScoreError, limits.TooLarge) as error:
        found = error if isinstance(error, ScoreError) else ScoreError(str(error))
        return Sheet(problem=Problem(cause=found.cause, line=found.line, bar=found.bar))
    sheet = described(score)
    sheet.warnings = list(find_request_conflicts(SongRequest(asked.style, asked.lyrics), score, tempos))
    sheet.svg = score.to_svg(asked.width) if asked.width else None
    return sheet


def edit(abc: str, edits: Edits) -> Sheet:
    score = original = read(abc)
    for notes in edits.notes:
        score = score.replace_notes(notes.bar, notes.abc, notes.voice)
    for chords in edits.chords:
        score = score.replace_chords(chords.bar, chords.symbols)
    score = score if edits.order is None else score.reorder(edits.order)
    score = score if edits.transpose is None else score.transpose(edits.transpose)
    score = score if edits.key is None else score.in_key(edits.key)
    score = score if edits.tempo is None else score.with_tempo(edits.tempo)
    sheet = described(score := _within_limits(score.melody_only() if edits.melody_only else score))
    sheet.changes = yue2_score.diff(original, score)
    return sheet


def compare(old: str, new: str) -> list[str]:
    return yue2_score.diff(read(old), read(new))


def imported(data: bytes, name: str) -> Sheet:
    """Of the file's name, only the suffix counts."""
    if (suffix := PurePath(name).suffix.lower()) not in SUFFIXES:
        raise ScoreError(f"a score's name must end in {', '.join(SUFFIXES)}")
    with TemporaryDirectory() as folder:
        (path := Path(folder, f"score{suffix}")).write_bytes(data)
        try:
            return described(_within_limits(yue2_score.load(path)))
        except ScoreError as error:
            raise ScoreError(error.cause, error.line, error.bar) from None


def exported(abc: str, format: Format) -> bytes:
    """The audio formats are the synthesised preview."""
    with TemporaryDirectory() as folder:
        read(abc).save(path := Path(folder, f"score.{format}"))
        return path.read_bytes()


def described(score: Score) -> Sheet:
    return Sheet(
        abc=score.to_abc(),
        lyrics=score.lyrics,
        tempo=score.tempo,
        has_chords=bool(score.chords),
        summary=yue2_score.summary(score),
        sections=yue2_score.outline(score),
        notes=list(score.report),
    )


def _within_limits(score: Score) -> Score:
    if len(score.meters) > limits.BARS or score.seconds > limits.SECONDS:
        raise limits.TooLarge(f"a score may have {limits.BARS:,} bars and last {limits.SECONDS // 60} minutes")
    return score
