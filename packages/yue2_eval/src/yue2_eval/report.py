"""One HTML page for a folder of results. It needs no other file, runs no script and fetches nothing."""

import hashlib
import os
from base64 import b64encode
from collections.abc import Mapping
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from yue2_base import InputError, commands
from yue2_base.audio import read_blocks, write_audio
from yue2_base.files import read_json, write_text
from yue2_base.tables import columns_of
from yue2_eval.plot import quality_and_alignment
from yue2_eval.results import CACHE

VERBS = ("compare", "songs", "edits", "covers", "transcription", "listening")
RATE, BIT_RATE = 48_000, 64_000
AUDIO_SECONDS = 5760  # For the whole page: 46 MB, and 30 s for each of 192 songs.
SHORTEST_EXCERPT, LONGEST_EXCERPT = 10, 400
MOST_BLOCKS = 440  # Ten minutes.
MOST_ROWS = 5000  # The CSV files have all.
FOLDED_FROM = 60  # Characters in a cell.

STYLE = """
:root { color-scheme: light dark; font: 14px system-ui, sans-serif }
body { margin: 2rem auto; max-width: 90rem; padding: 0 1rem }
h2 { border-bottom: 1px solid #8886; margin-top: 2.5rem }
.table { max-height: 42rem; overflow: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: left; white-space: nowrap }
th { background: Canvas; position: sticky; top: 0; white-space: normal; vertical-align: bottom; z-index: 1 }
tr:nth-child(even) { background: #8881 }
.number { text-align: right }
details[open] { min-width: 24rem; white-space: pre-wrap }
audio { height: 2rem; vertical-align: middle }
.problems { border-left: 4px solid #d9480f; padding-left: 1rem }
svg { max-width: 60rem; font-size: 12px; fill: currentColor }
.grid { stroke: #8883 } .leader { stroke: #888; stroke-width: 1 }
circle.paper { fill: #4c8bd6aa } circle.yours, text.yours { fill: #e8590c; font-weight: bold }
circle.front { stroke: currentColor; stroke-width: 2 }
"""


def write_report(folder: Path, progress: bool) -> None:
    results = {verb: read_json(folder / f"{verb}.json") for verb in VERBS if (folder / f"{verb}.json").exists()}
    rows = [row for result in results.values() for table in result["tables"] for row in table["rows"][:MOST_ROWS]]
    players = _players([*dict.fromkeys(row["audio"] for row in rows if row.get("audio"))], folder, progress)
    title = escape(f"Evaluation: {folder.resolve().name}")
    page = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><link rel="icon" href="data:,">'
    page += f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style><h1>{title}</h1>\n'
    write_text(folder / "report.html", page + "\n".join(_section(*each, players) for each in results.items()))


def _section(verb: str, result: Mapping[str, Any], players: Mapping[str, str]) -> str:
    parts = [f"<h2>{verb.capitalize()}</h2>"]
    if problems := result["problems"]:
        listed = {"title": f"Not measured in full: {len(problems)}", "note": ""}
        listed |= {"rows": [{"name": name, "problem": problem} for name, problem in problems.items()]}  # type: ignore[dict-item]
        parts.append(f'<div class="problems">{_table(listed, {})}</div>')
    for table in result["tables"]:
        parts.append(_table(table, players))
        if table["title"] == "Systems":
            parts.append(quality_and_alignment(table["rows"]))
            parts.append(
                "<p>Blue is from the paper. An outline marks the Pareto front, and area the production quality. "
            )
            parts.append("A system appears once it has both indices.</p>")
    return "\n".join(parts)


def _table(table: Mapping[str, Any], players: Mapping[str, str]) -> str:
    rows, note = table["rows"][:MOST_ROWS], table["note"]
    if len(rows) < len(table["rows"]):
        note += f" These are the first {len(rows):,} of {len(table['rows']):,} rows; the CSV file has all."
    columns = [column for column in columns_of(rows) if any(row.get(column) is not None for row in rows)]
    head = "".join(f"<th>{escape(column.replace('_', ' '))}</th>" for column in columns)
    body = "\n".join(
        "<tr>" + "".join(players.get(row.get(c), "<td>") if c == "audio" else _cell(row.get(c), c) for c in columns)
        for row in rows
    )
    heading = f"<h3>{escape(table['title'])}</h3><p>{escape(note)}</p>"
    return f'{heading}<div class="table"><table><thead><tr>{head}<tbody>{body}</table></div>'


def _cell(value: Any, column: str) -> str:
    if isinstance(value, float):
        shape = ".2f" if column.endswith("_index") else ".1e" if 0 < abs(value) < 5e-4 else ".4f"
        return f'<td class="number">{value:{shape}}'
    text = "" if value is None else str(value)
    if len(text) > FOLDED_FROM and column != "problem":
        return f"<td><details><summary>{escape(text[: FOLDED_FROM // 2])}…</summary>{escape(text)}</details>"
    return ('<td class="number">' if isinstance(value, int) else "<td>") + escape(text)


def _players(paths: list[str], folder: Path, progress: bool) -> dict[str, str]:
    """Songs are embedded, each cut to its share of the page. If that is too short to hear, players use the files."""
    seconds, players = min(AUDIO_SECONDS // max(len(paths), 1), LONGEST_EXCERPT), {}
    with commands.progress("report", len(paths), "songs", progress) as advance:
        for path in paths:
            try:
                link = quote(Path(os.path.relpath(path, folder.resolve())).as_posix(), errors="surrogateescape")
            except ValueError:  # Another drive, on Windows.
                link = Path(path).as_uri()
            try:
                source = _excerpt(Path(path), seconds, folder) if seconds >= SHORTEST_EXCERPT else link
            except InputError, FileNotFoundError:
                continue  # It is among the problems, or has been moved since.
            players[path] = f'<td><audio controls preload="none" src="{source}"></audio> <a href="{link}">file</a>'
            advance(1)
    return players


def _excerpt(path: Path, seconds: int, folder: Path) -> str:
    """The middle of a song, as a data URL."""
    status = path.stat()
    name = hashlib.sha256(f"{path!r} {status.st_size} {status.st_mtime_ns} {seconds}".encode()).hexdigest()[:32]
    if not (stored := folder / CACHE / "excerpts" / f"{name}.mp3").exists():
        audio = np.concatenate(list(islice(read_blocks(path, RATE), MOST_BLOCKS)), axis=1)
        start = max(0, audio.shape[1] - seconds * RATE) // 2
        write_audio(stored, audio[:, start : start + seconds * RATE].clip(-1, 1), RATE, BIT_RATE)
    return "data:audio/mpeg;base64," + b64encode(stored.read_bytes()).decode()
