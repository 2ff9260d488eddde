"""What a job can be asked to do. No field names a model, and any other field is refused."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

# In lower case, because a job's id names its files, and some file systems ignore case.
JobId = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,79}$")]
SongId = Annotated[str, Field(max_length=500, description="A song's id in the library.")]
Style = Annotated[str, Field(max_length=10_000, description="Language, genre, voice, instruments and mood.")]
Lyrics = Annotated[str, Field(max_length=50_000, description="The words, in sections such as [Verse] and [Chorus].")]
Abc = Annotated[str, Field(max_length=1_000_000, description="A score as ABC text.")]
Name = Annotated[str, Field(max_length=200)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Named(Closed):
    id: JobId | None = None
    """Give one to make it safe to send the request twice. It also names the song's folder."""
    title: Name = ""


class Seeded(Named):
    seed: Seed | None = None
    """By default it follows from the job's id. A version that changes something keeps its parent's."""


class Composed(Seeded):
    style: Style | None = None
    lyrics: Lyrics | None = None
    cot: Literal["full", "melody", "off"] | None = None
    """Plan melody and chords, the melody alone, or nothing."""
    instrumental: bool = False
    key: Name | None = None
    bpm: int | None = None
    seconds: float | None = None


class Plan(Composed):
    """Write a score. The result has its `abc`, and the `style` and `lyrics` that go with it."""

    kind: Literal["plan"] = "plan"


class Render(Composed):
    """Make a song. The result has the id of the `song`."""

    kind: Literal["render"] = "render"
    abc: Abc | None = None
    parent: SongId | None = None
    """Make a new version of this song. What is not given stays as it is there."""
    cfg_scale: float | None = None
    stream: bool = False
    """Give sound early, at the job's /stream. It approximates the whole song's."""


class Retake(Seeded):
    """Perform a span of a song again, between two times in seconds."""

    kind: Literal["retake"] = "retake"
    parent: SongId
    start: float
    end: float


class Extend(Seeded):
    """Go on with new sections, or without `lyrics` with an outro."""

    kind: Literal["extend"] = "extend"
    parent: SongId
    lyrics: Lyrics | None = None


class Transcribe(Named):
    """Hear a recording's score. The result has its `abc`, and its `lyrics` if they were asked for."""

    kind: Literal["transcribe"] = "transcribe"
    recording: SongId | None = None
    """A song's id, or the name of a recording that lies in the library. Upload others to /api/recordings."""
    lyrics: bool = False


class Measure(Named):
    """Transcribe a song, and tell how well that agrees with its own score, or with `abc`.

    The result has the `agreement`, and the score that was `heard`.
    """

    kind: Literal["measure"] = "measure"
    song: SongId
    abc: Abc | None = None


class WriteLyrics(Seeded):
    """Write English `lyrics` that fit a score's melody."""

    kind: Literal["lyrics"] = "lyrics"
    abc: Abc
    about: Name | None = None
    """A topic."""
    keep: Lyrics | None = None
    """Lyrics to keep, with ? in place of each line to rewrite."""


Making = Render | Retake | Extend
Order = Annotated[Plan | Making | Transcribe | Measure | WriteLyrics, Field(discriminator="kind")]
