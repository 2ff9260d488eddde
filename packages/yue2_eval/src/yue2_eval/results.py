"""A folder of results, which any number of runs, environments and `torchrun` ranks fill together."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock
from typer import Exit

from yue2_base import InputError, commands
from yue2_base.files import read_json, require_writable, write_json, write_text
from yue2_base.tables import column_name, write_csv
from yue2_eval.songs import SILENT_PEAK, Song

CACHE = ".yue2-eval"  # It also marks a folder as ours.

Values = dict[str, Any]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measure:
    """Work on one song that is worth keeping. It depends on the audio, on `settings`, and on the song's `fields`."""

    name: str
    settings: Values
    fields: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """Cells are text, finite numbers, paths or None. In the report, the path in a column `audio` becomes a player."""

    title: str
    rows: Sequence[Values]
    note: str = ""


@dataclass(frozen=True)
class Result:
    """`problems` says, by the name of a song or a track, why it is not in a mean, or counts as a miss."""

    summary: Values
    tables: Sequence[Table]
    problems: dict[str, str] = field(default_factory=dict)


class ResultFolder:
    def __init__(self, folder: Path, progress: bool = True) -> None:
        self.folder, self.cache, self.progress = folder, folder / CACHE, progress
        self.rank, self.ranks = commands.torchrun_rank()
        self._faults: dict[str | None, str | None] = {None: "missing"}
        if folder.is_dir() and any(folder.glob("[!.]*")) and not self.cache.is_dir():
            raise InputError(f"{folder} holds other files; choose a new folder, or one of earlier results")
        require_writable(self.cache)

    def device(self, name: str) -> str:
        from yue2_base.devices import rank_device

        return rank_device(name, self.ranks)

    def fill(self, measure: Measure, songs: Sequence[Song], load: Callable[[], Callable[[Song], Values]]) -> None:
        """Measure this rank's share of the songs that lack a value. `load` is called only if there are any.

        A song for which the work raises InputError is recorded as a problem, and is tried again by the next run.
        """
        mine = [song for song in songs[self.rank :: self.ranks] if "values" not in self._entry(measure, song)]
        mine = [song for song in mine if not self.fault(song)]
        work = load() if mine else None
        # Only now, so that a model which cannot be loaded hides no earlier results.
        write_json(self.cache / measure.name / "latest.json", {"measure": asdict(measure), "time": time.time()})
        if not work:
            return
        with commands.progress(measure.name, len(mine), "songs", self.progress) as advance:
            for song in mine:
                try:
                    entry = json.dumps({"values": work(song)}, allow_nan=False)
                except ValueError as error:  # An InputError, or a value that is not finite.
                    entry = json.dumps({"problem": commands.describe(error)})
                write_text(self._path(measure, song), entry)
                advance(1)

    def read(self, measure: Measure, songs: Sequence[Song]) -> tuple[dict[str, Values], dict[str, str]]:
        """By song id: the values that all ranks and runs have so far, and why the other songs have none."""
        values, problems = {}, {}
        for song in songs:
            entry = self._entry(measure, song)
            if "values" in entry:
                values[song.id] = entry["values"]
            else:
                problems[song.id] = self.fault(song) or f"{measure.name}: {entry.get('problem', 'not measured yet')}"
        return values, problems

    def measures(self) -> list[Measure]:
        """All that have been run here, each with its latest settings, from the oldest to the newest."""
        runs = sorted(map(read_json, self.cache.glob("*/latest.json")), key=lambda run: run["time"])
        return [Measure(**run["measure"]) for run in runs]

    def fault(self, song: Song) -> str | None:
        """Why nothing can be measured of a song, if so: it is missing, unreadable or silent."""
        if song.digest not in self._faults:
            from yue2_base.audio import read_blocks

            assert song.audio
            try:
                is_heard = any(abs(block).max() > SILENT_PEAK for block in read_blocks(song.audio, 16_000))
                self._faults[song.digest] = None if is_heard else "silent"
            except InputError as error:
                return commands.describe(error)
        return self._faults[song.digest]

    def publish(self, name: str, gather: Callable[[], Result]) -> None:
        """Write NAME.json, a CSV file for each table and the report, and print the summary.

        Ranks gather in turn, so the last to finish writes all. Alone, the exit status is 1 if there are problems.
        """
        from yue2_eval.report import write_report

        with FileLock(self.cache / "lock"):
            result = gather()
            path = self.folder / f"{name}.json"
            for earlier in read_json(path)["tables"] if path.exists() else []:
                self._csv(name, earlier["title"]).unlink(missing_ok=True)
            write_text(path, json.dumps(asdict(result), indent=1, allow_nan=False, default=os.path.abspath) + "\n")
            for table in result.tables:
                write_csv(self._csv(name, table.title), table.rows)
            write_report(self.folder, self.progress)
        if self.ranks > 1 and any("not measured yet" in problem for problem in result.problems.values()):
            logger.warning(f"rank {self.rank} is done; the last rank completes the results in {self.folder}")
            return
        if result.problems:
            song, problem = next(iter(result.problems.items()))
            logger.warning(f"warning: {len(result.problems)} could not be measured in full, such as {song} ({problem})")
        commands.print_result(
            result.summary | {"problems": result.problems, "report": str(self.folder / "report.html")}
        )
        if result.problems and self.ranks == 1:  # torchrun would stop the other ranks.
            raise Exit(1)

    def _csv(self, name: str, title: str) -> Path:
        return self.folder / f"{name}-{column_name(title)}.csv"

    def _entry(self, measure: Measure, song: Song) -> Values:
        with suppress(OSError, ValueError):
            return json.loads(self._path(measure, song).read_bytes())
        return {}

    def _path(self, measure: Measure, song: Song) -> Path:
        key = json.dumps(
            [measure.settings, song.digest, [getattr(song, name) for name in measure.fields]], sort_keys=True
        )
        return self.cache / measure.name / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
