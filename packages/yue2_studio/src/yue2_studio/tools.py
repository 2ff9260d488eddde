"""The tools with which a language model edits songs (§5.4 of the paper), over the Model Context Protocol."""

import hashlib
import inspect
import re
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Annotated, Any

from anyio import to_thread
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from yue2_base import InputError
from yue2_base.files import write_text
from yue2_score import ScoreError
from yue2_studio import __version__, orders, sheets, words
from yue2_studio.jobs import Job
from yue2_studio.orders import Abc, Lyrics, Name, Seed, SongId, Style
from yue2_studio.studio import Studio

Answer = dict[str, Any]
Tool = Callable[..., Answer | Job]
ScoreName = Annotated[Abc, Field(description="A handle such as score:1a2b3c4d5e6f, a song's id, or ABC text.")]
WAIT_SECONDS = 45  # Clients commonly give a tool a minute.
INSTRUCTIONS = """\
YuE2 writes a score from a style and lyrics, and then performs that score as a song. To change the music, edit the
score: a key, a tempo or chords in the style text have no effect. Usually: plan (or read, or transcribe), edit, render,
measure. Pass scores by their handles, and read one only to see its notes. Nothing is ever overwritten."""
DIALECT = """\
After the header, a score has groups of one to four bars: a line "V: Vocal" and its bars, then "V: Ins" and as many
bars. The lengths in a bar, in units of the L: line, must fill the meter exactly: 16 for M:4/4 with L:1/16. z is a
rest, Z a silent bar, and - a tie. Chords such as "Am7" stand before notes in Vocal, again in every bar. A line such as
"% chorus" starts a section."""


def server(studio: Studio) -> MCPServer:
    tools, served = Tools(studio), MCPServer("yue2", instructions=INSTRUCTIONS, version=__version__, log_level=None)
    reading: list[Tool] = [tools.list_songs, tools.read, tools.check, tools.compare, tools.measure]
    making: list[Tool] = [tools.plan, tools.edit, tools.render, tools.transcribe, tools.write_lyrics, tools.wait]
    for tool in reading + making:
        hints = ToolAnnotations(read_only_hint=tool in reading, destructive_hint=False, open_world_hint=False)
        served.add_tool(tools.explaining(tool), annotations=hints)
    return served


class Tools:
    def __init__(self, studio: Studio) -> None:
        self.studio, self.shelf = studio, studio.library.root / ".studio/scores"

    def list_songs(self, search: Name = "") -> Answer:
        """List the library's 50 newest songs, or those with `search` in their id, title or style."""
        wanted = {"id", "title", "style", "seconds"}
        songs = [song.model_dump(include=wanted) for song in self.studio.library.songs(search)[:50]]
        return {"songs": songs, "library": str(self.studio.library.root), "studio": self.studio.abilities.model_dump()}

    def plan(
        self,
        style: Style,
        lyrics: Lyrics,
        key: Name | None = None,
        bpm: int | None = None,
        seconds: float | None = None,
        seed: Seed | None = None,
    ) -> Job:
        """Compose a score for a style and lyrics, without performing it. Gives its handle, sections and chords."""
        return self.studio.submit(orders.Plan(style=style, lyrics=lyrics, key=key, bpm=bpm, seconds=seconds, seed=seed))

    def read(self, score: ScoreName) -> Answer:
        """Give a score's ABC text. For a song's id, also its style, lyrics, audio file and versions."""
        abc = self.studio.library.plan(score).abc if _is_song(score) else self._abc(score)
        answer: Answer = {"abc": abc} | ({"dialect": DIALECT} | self._described(abc) if abc else {})
        if _is_song(score):
            answer |= self.studio.song(score).model_dump(include={"title", "style", "lyrics", "seconds"})
            wanted = {"id", "parent", "operation", "changes"}
            answer["versions"] = [each.model_dump(include=wanted) for each in self.studio.library.versions(score)]
            answer["audio"] = str(self.studio.library.audio(score))
        return answer

    def check(self, score: ScoreName, style: Style = "", lyrics: Lyrics = "") -> Answer:
        """Check a score that you wrote, and get a handle for it. A broken one is an error that shows the place.

        With a style and lyrics, also warn where they contradict it, and tell how each line's syllables fit its notes.
        """
        abc = self._legal(score)
        sheet = sheets.check(sheets.Check(abc=abc, style=style, lyrics=lyrics), self.studio.abilities.tempos)
        answer = self._described(abc) | sheet.model_dump(include={"notes", "warnings"})
        if lyrics:
            fit = words.fit(abc, lyrics)
            answer["fit"] = fit.text or fit.problem
        return answer

    def edit(self, score: ScoreName, edits: sheets.Edits) -> Answer:
        """Change a score's chords, notes, form, key or tempo, and leave the rest exactly as it is.

        Gives a new handle and the changes. Bars count from 1; each section's first bar is in the score's description.
        """
        sheet = sheets.edit(self._legal(score), edits)
        return self._described(sheet.abc or "") | {"changes": sheet.changes}

    def compare(self, old: ScoreName, new: ScoreName) -> Answer:
        """List the musical differences between two scores or songs, by section and bar."""
        return {"changes": sheets.compare(self._legal(old), self._legal(new))}

    def render(
        self,
        style: Style | None = None,
        lyrics: Lyrics | None = None,
        score: ScoreName | None = None,
        parent: SongId | None = None,
        title: Name = "",
        instrumental: bool = False,
        seed: Seed | None = None,
    ) -> Job:
        """Perform a song, and put it in the library. Without a score, the model composes one.

        With a `parent`, it is a new version of that song, and whatever you leave out stays as it is there.
        """
        abc = None if score is None else self._legal(score)
        texts: Answer = {"style": style, "lyrics": lyrics, "abc": abc, "title": title}
        return self.studio.submit(orders.Render(**texts, parent=parent, instrumental=instrumental, seed=seed))

    def transcribe(self, recording: SongId, lyrics: bool = False) -> Job:
        """Hear the score, and perhaps the lyrics, of a song or of an audio file that lies in the library's folder.

        `list_songs` names that folder. For a cover, render the score in another style.
        """
        return self.studio.submit(orders.Transcribe(recording=recording, lyrics=lyrics))

    def measure(self, song: SongId, score: ScoreName | None = None) -> Job:
        """Listen to a song, and tell how well its melody, chords, rhythm, key, tempo and form agree with a score.

        1 is perfect. Without `score`, it is the song's own. Give an earlier version's to learn what an edit kept.
        """
        abc = None if score is None else self._legal(score)
        return self.studio.submit(orders.Measure(song=song, abc=abc))

    def write_lyrics(
        self, score: ScoreName, about: Name | None = None, keep: Lyrics | None = None, seed: Seed | None = None
    ) -> Job:
        """Write English lyrics with one syllable for each note of the melody, perhaps `about` a topic.

        To rewrite only some lines, give the lyrics as `keep`, with ? in place of each of those lines.
        """
        abc = self._legal(score)
        return self.studio.submit(orders.WriteLyrics(abc=abc, about=about, keep=keep, seed=seed))

    def wait(self, job: Name, cancel: bool = False) -> Job:
        """Go on waiting for a job that another tool left unfinished, or cancel it."""
        return self.studio.jobs.cancel(job) if cancel else self.studio.jobs[job]

    def explaining(self, tool: Tool) -> Callable[..., Awaitable[Answer]]:
        """The tool as it is served: it waits a while for its job, and its mistakes reach the agent."""

        @wraps(tool)
        async def served(**arguments: Any) -> Answer:
            try:
                answer = await to_thread.run_sync(lambda: tool(**arguments))
                return await self._outcome(answer) if isinstance(answer, Job) else answer
            except (InputError, OSError) as error:
                raise ToolError(str(error) if isinstance(error, _Unmended) else self.studio.jobs.cause(error)) from None

        served.__signature__ = inspect.signature(tool).replace(return_annotation=Answer)  # type: ignore[attr-defined]
        return served

    async def _outcome(self, job: Job) -> Answer:
        report = await job.wait(WAIT_SECONDS)
        if report.error:
            raise InputError(report.error)
        if report.result is None:
            progress = report.model_dump(include={"state", "stage", "share"})
            return {"job": report.id, **progress} | ({"next": "call wait"} if job.is_open else {})
        result = dict(report.result)
        if song := result.get("song"):
            result["audio"] = str(self.studio.library.audio(song))
        if "heard" in result:
            result["heard"] = (await to_thread.run_sync(self._described, result["heard"]))["score"]
        abc = self.studio.library.plan(song).abc if song else result.pop("abc", None)
        return result | (await to_thread.run_sync(self._described, abc) if abc else {})

    def _abc(self, score: str) -> str:
        if handle := re.fullmatch(r"score:([0-9a-f]{12})", score.strip()):
            if not (path := self.shelf / f"{handle[1]}.abc").exists():
                raise InputError(f"there is no {handle[0]}")
            return path.read_bytes().decode()
        return self.studio.library.score(score) if _is_song(score) else score

    def _legal(self, score: str) -> str:
        """Its ABC, or an error that shows an agent what to mend."""
        try:
            sheets.read(abc := self._abc(score))
        except ScoreError as error:
            quoted = abc.splitlines()[error.line - 1 : error.line] if error.line else []
            lines = [str(error), *(f"That line is: {line:.400}" for line in quoted), DIALECT]
            raise _Unmended("\n".join(lines)) from None
        return abc

    def _described(self, abc: str) -> Answer:
        """Even a score that the model wrote may have a problem."""
        name = hashlib.sha256(abc.encode()).hexdigest()[:12]
        write_text(self.shelf / f"{name}.abc", abc)
        sheet = sheets.check(sheets.Check(abc=abc))
        return {"score": f"score:{name}"} | sheet.model_dump(
            include={"problem", "summary", "sections"}, exclude_defaults=True
        )


class _Unmended(InputError):
    """Its message has several lines."""


def _is_song(score: str) -> bool:
    return "\n" not in score.strip() and not score.strip().startswith("score:")
