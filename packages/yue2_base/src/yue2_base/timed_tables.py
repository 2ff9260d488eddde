"""Tables of times, as in LAB files: a row for each event, parted by tabs, commas, semicolons or spaces.

A header may name the columns. Without one they are time and beat number, or start, end and label, or start and label.
"""

import csv
import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from yue2_base import InputError
from yue2_base.files import read_text
from yue2_base.tables import Row, column_name

Layout = Callable[[list[str]], Sequence[str]]

HEADINGS = {
    "start": "(start|onset|begin|time|timestamp|seconds)(_time)?(_s|_sec|_seconds)?",
    "end": "(end|offset|stop)(_time)?(_s|_sec|_seconds)?",
    "duration": "(duration|dur|length)(_s|_sec|_seconds)?",
    "label": "label|name|value|chord|key|section|segment|structure",
    "number": "(beat_)?(number|position)|beat",
    "hz": r"(\w+_)?hz|frequency|freq|f0",
    "midi": r"midi(_\w+)?|\w+_midi|note_number",
    "pitch": "pitch|note",
}
NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,\d+)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
COMMENT = re.compile(r'[ "]*#(?!N/A|[A-Z/0]+[!?])')  # But not a spreadsheet's error, such as #REF!.
DELIMITERS = "\t; ,"
NO_KEY = ("N", "X", "SILENCE")
SAMPLE_LINES = 50
MAX_SECONDS = 30_000  # As in mir_eval. Later times are more likely milliseconds.


def beat_rows(path: Path) -> list[Row]:
    """Each has a start, and perhaps its number in the bar and the meter."""

    def layout(cells: list[str]) -> Sequence[str]:
        if len(cells) == 3 and cells[0] == cells[1]:  # Audacity writes each time twice.
            return ("start", "end", "number")
        return ("start", "number", "numerator", "denominator")

    return timed_rows(path, layout)


def downbeats_among(beats: Sequence[Row]) -> list[int]:
    """The indices of those numbered 1. There are none if the count has a 0, or never starts again."""
    numbers = [row.number("number") if NUMBER.fullmatch(row.text("number", "")) else None for row in beats]
    firsts = [index for index, number in enumerate(numbers) if number == 1]
    return firsts if len(firsts) > 1 and 0 not in numbers else []


def read_spans(path: Path, spell: Callable[[str], str] = str) -> list[tuple[float, float, str]]:
    """Rows with no end last until the next. The last of them then never ends, unless it is labelled "end"."""

    def layout(cells: list[str]) -> Sequence[str]:
        return ("start", "end", "label") if len(cells) > 1 and NUMBER.fullmatch(cells[1]) else ("start", "label")

    rows = sorted(timed_rows(path, layout), key=lambda row: seconds_in(row, "start"))
    starts = [seconds_in(row, "start") for row in rows]
    spans = []
    for row, start, following in zip(rows, starts, [*starts[1:], math.inf], strict=False):
        end, label = end_of(row, following), row.text("label")
        if end == start or (row is rows[-1] and label.casefold() == "end"):
            continue
        spans.append((start, end, spelled(spell, label, row.place)))
    return spans


def spelled(spell: Callable[[str], str], label: str, place: str) -> str:
    try:
        return spell(label)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def seconds_in(row: Row, column: str) -> float:
    if abs(seconds := row.number(column)) > MAX_SECONDS:
        raise InputError(f"{row.place}: {seconds:g} is too late; times must be in seconds")
    return seconds


def end_of(row: Row, default: float) -> float:
    start, end = seconds_in(row, "start"), default
    if "end" in row.cells:
        end = seconds_in(row, "end")
    elif "duration" in row.cells:
        end = start + seconds_in(row, "duration")
    if end < start - 1e-3:  # Rounding leaves some data sets with slivers of negative length.
        raise InputError(f"{row.place} ends at {end:g} s, before it starts")
    return max(start, end)


@lru_cache
def heading(text: str) -> str:
    name = column_name(text)
    return next((column for column, pattern in HEADINGS.items() if re.fullmatch(pattern, name)), name)


def timed_rows(path: Path, layout: Layout) -> list[Row]:
    """`layout` names the columns of a file that has no header, given its first row."""
    lines = filled_lines(path)
    delimiter = _delimiter([*lines.values()][:SAMPLE_LINES], path)
    header: Sequence[str] | None = None
    rows: list[Row] = []
    for place, line in lines.items():
        cells = _cells(line, delimiter)
        if not rows and not any(map(NUMBER.fullmatch, cells)):  # A header, or else a title.
            names = [*map(heading, cells)]
            header = names if "start" in names else header
            continue
        header = layout(cells) if header is None else header
        if header and header[-1] == "label":  # A label may hold the delimiter.
            cells[len(header) - 1 :] = [delimiter.join(cells[len(header) - 1 :]).rstrip(delimiter)]
        rows.append(Row({k: v for k, v in zip(header, cells, strict=False) if v}, place, delimiter != ","))
    if lines and header is None:
        raise InputError(f"{path} has no rows that start with a time")
    return rows


def filled_lines(path: Path) -> dict[str, str]:
    """By their places, without blank rows and comments. NumPy writes its header as a comment."""
    lines: dict[str, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.startswith("#") and not lines and re.match(rf"#\s*{HEADINGS['start']}\b", line, re.IGNORECASE):
            line = line.lstrip("# ")
        if re.search(r'[^\s,;"]', line) and not COMMENT.match(line):
            lines[f"{path}, line {number}"] = line[:10_000]
    return lines


def _cells(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _delimiter(lines: list[str], path: Path) -> str:
    """The one under which rows start with the most numbers, or else there is a header. Labels may hold any."""
    timed = [line.strip() for line in lines if line.lstrip()[0].isdigit()]
    if timed and all(re.fullmatch(r"\d+,\d+", line) for line in timed):
        raise InputError(f"{path}: {timed[0]!r:.40} could be one number or two; write times with a decimal point")

    def evidence(delimiter: str) -> tuple[int, int]:
        # Spaces would swallow an empty cell and shift its row, so they must not win by that.
        rows = [[*filter(None, _cells(line, delimiter))] for line in lines]
        leading = sum(len([*takewhile(NUMBER.fullmatch, row)]) for row in rows)
        return leading, leading or any("start" in map(heading, row) for row in rows)

    return max(DELIMITERS, key=evidence)
