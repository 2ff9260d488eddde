"""Scoring a system's songs into a result folder, and gathering all that the folder has on them."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from yue2_base import InputError
from yue2_base.files import file_record
from yue2_base.tables import Row, column_name, read_table
from yue2_eval import agreement, indices, systems, transcribers
from yue2_eval.heard import Heard
from yue2_eval.results import Measure, Result, ResultFolder, Table, Values
from yue2_eval.songs import NAMING_COLUMNS, Song, SongIndex, by_prompt

NOT_METRICS = {*NAMING_COLUMNS, "seed", "prompt", "prompt_index", "eval_index", "candidate_index"}
IMPORTED = "scores-"
NOT_A_NUMBER = ("nan", "na", "n/a", "#n/a", "null", "none", "-")

logger = logging.getLogger(__name__)


def imported(path: Path, songs: Sequence[Song], root: Path) -> tuple[Measure, Callable[[Song], Values]]:
    """Scores from elsewhere, as a measure. Each column that holds a number is a metric."""
    rows, index = read_table(path, NAMING_COLUMNS), SongIndex(songs, root)
    metrics = {column for row in rows for column in row.cells if column not in NOT_METRICS and _is_number(row, column)}
    values: dict[str, Values] = {}
    for row in rows:
        if (song := index.find(row)) and song.id in values:
            raise InputError(f"{row.place}: {song.id} is listed twice")
        if song:
            given = (column for column in row.cells if row.text(column).casefold() not in NOT_A_NUMBER)
            values[song.id] = {column: row.number(column) for column in given if column in metrics}
    if not any(values.values()):
        raise InputError(f"{path} has no numbers for these songs, whose ids are such as {songs[0].id}")
    if len(values) < len(rows):
        logger.warning(f"warning: {len(rows) - len(values)} of the rows in {path} name none of the songs")

    def look_up(song: Song) -> Values:
        if song.id not in values:
            raise InputError(f"{path.name} does not list it")
        return values[song.id]

    # By its columns too, since many tools call their file result.csv.
    name = f"{IMPORTED}{column_name(path.stem)[:40]}-{hashlib.sha256(repr(sorted(metrics)).encode()).hexdigest()[:6]}"
    return Measure(name, {"file": path.name, "sha256": file_record(path)["sha256"]}, ("id",)), look_up


def gather(folder: ResultFolder, name: str, source: Path, songs: Sequence[Song]) -> Result:
    problems = {song.id: [fault] for song in songs if (fault := folder.fault(song))}
    values: dict[str, Values] = {song.id: {} for song in songs}
    summary: Values = {"name": name, "folder": str(source), "songs": len(songs), "prompts": len(by_prompt(songs))}
    summary["measures"], agreeing = {}, []

    def note(found: dict[str, str]) -> None:
        for song, problem in found.items():
            problems[song] = [*dict.fromkeys([*problems.get(song, []), problem])]

    for measure, measured, lacking in _newest(folder, songs):
        summary["measures"][measure.name] = measure.settings
        note(lacking)
        if measure.name == transcribers.MEASURE:
            result = agreement.tables(songs, {song: Heard(**each) for song, each in measured.items()})
            summary["agreement"], agreeing = result.summary, list(result.tables)
            note({song: problem for song, problem in result.problems.items() if song not in lacking})
            continue
        columns = {column for each in measured.values() for column in each if measure.name.startswith(IMPORTED)}
        for song, each in measured.items():
            if empty := columns - each.keys():
                note({song: f"{measure.settings['file']}: {min(empty)} is empty"})
            values[song] |= each

    settings = systems.settings(name, songs, values)
    figures = {label: systems.means(prompts) for label, prompts in settings.items()}
    totals = {label: sum(map(len, prompts)) for label, prompts in settings.items()}
    summary["systems"] = {label: means for label, (means, _) in figures.items()}
    summary["indices"] = {label: indices.evaluate(means) for label, means in summary["systems"].items()}
    main = indices.published()["YuE2"].keys()
    summary["coverage"] = {
        label: [min((counts[metric] for metric in counts.keys() & main or counts), default=0), totals[label]]
        for label, (_, counts) in figures.items()
    }
    mean_rows = [
        {"system": label, "metric": metric, "mean": mean, "songs": counts[metric], "of": totals[label]}
        for label, (means, counts) in figures.items()
        for metric, mean in means.items()
    ]
    song_rows = [
        {"id": song.id, "audio": song.audio, "prompt": song.prompt, **values[song.id], "style": song.style}
        for song in songs
    ]
    tables = [systems.comparison(summary["systems"], summary["coverage"]), Table("Means", mean_rows)]
    tables += [systems.sources({name: summary["measures"]}), *agreeing, Table("Songs", song_rows)]
    return Result(summary, [table for table in tables if table.rows], {k: "; ".join(v) for k, v in problems.items()})


def _newest(folder: ResultFolder, songs: Sequence[Song]) -> list[tuple[Measure, dict[str, Values], dict[str, str]]]:
    """Each measure with its values and problems. A metric that several give is taken from the newest, for all songs."""
    kept, taken = [], set[str]()
    for measure in reversed(folder.measures()):
        measured, lacking = folder.read(measure, songs)
        given = {column for each in measured.values() for column in each if measure.name != transcribers.MEASURE}
        if replaced := given & taken:
            logger.warning(f"warning: a newer measure replaces the {min(replaced)} of {measure.name}")
        if not given or given != replaced:
            own = {song: {key: each[key] for key in each if key not in replaced} for song, each in measured.items()}
            kept.append((measure, own, lacking))
        taken |= {column + suffix for column in given for suffix in ("", *systems.COUNTS)}
    return kept[::-1]


def _is_number(row: Row, column: str) -> bool:
    with suppress(InputError):
        return row.number(column) is not None
    return False
