"""Labels as data sets write them: tags, keys and files of beats."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from yue2_base import InputError
from yue2_base.tables import Row
from yue2_base.timed_tables import beat_rows, seconds_in

TONICS = ("C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B")
KEYS = [f"{tonic} {mode}" for mode in ("major", "minor") for tonic in TONICS]
FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
LONGEST_BEAT_SECONDS = 10


def read_tags(rows: list[Row], columns: list[str]) -> list[set[str]]:
    """One column lists each row's tags. Of several, or if it holds only 1 and 0, each is a tag."""
    if len(columns) == 1 and any(row.text(columns[0], "0").casefold() not in FLAGS for row in rows):
        return [_listed(row.cells.get(columns[0], "")) for row in rows]
    return [{column for column in columns if _flag(row, column)} for row in rows]


def _listed(cell: object) -> set[str]:
    tags = map(str, cell) if isinstance(cell, list) else re.split(r"[,;|]", str(cell))
    return {tag.strip().casefold() for tag in tags} - {""}


def _flag(row: Row, column: str) -> bool:
    if (flag := FLAGS.get(row.text(column, "0").casefold())) is None:
        raise InputError(f"{row.place}: {column} must be 1 or 0; name the columns of tags with --column")
    return flag


def read_key(row: Row, column: str) -> int:
    """The index in KEYS. "F#:minor", "Gb min" and "F#m" are one key."""
    text = row.text(column).strip().translate(str.maketrans("♯♭", "#b"))
    match = re.fullmatch(r"([A-G])([#b]?)[\s:_-]*(major|maj|minor|min|m|)", text, re.IGNORECASE | re.ASCII)
    if not match or (match[1].islower() and not match[3]):  # "a" is A minor to some, and A major to others.
        raise InputError(f"{row.place}: {text!r:.40} is not a key; write it like F# minor or Bb major")
    tonic = TONICS.index(match[1].upper()) + {"#": 1, "b": -1, "": 0}[match[2].lower()]
    return tonic % 12 + 12 * (match[3] == "m" or match[3].lower().startswith("min"))


def read_beats(path: Path) -> NDArray[np.float64]:
    """Rising seconds."""
    beats = np.unique([seconds_in(row, "start") for row in beat_rows(path)])
    if len(beats) < 2 or np.median(np.diff(beats)) > LONGEST_BEAT_SECONDS:
        raise InputError(f"{path} must list at least two beats, one a line, in seconds")
    return beats
