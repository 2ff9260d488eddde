"""Annotations in LAB files. Notes have no usual order of columns, so theirs must be named."""

from collections.abc import Callable, Sequence
from pathlib import Path

import mir_eval
import numpy as np

from yue2_base import InputError, timed_tables as tables
from yue2_base.tables import Row, column_name
from yue2_eval.transcription.annotations import Floats, Segments
from yue2_score import key_name

SHEETSAGE2_NOTES = ("melody_full.lab", "melody_vocal.lab", "melody_instrumental.lab")


def read_beats(path: Path) -> tuple[Floats, Floats | None]:
    """The times of all beats, and those of the downbeats if the beats are numbered within their bars."""
    rows = tables.beat_rows(path)
    times = np.array([tables.seconds_in(row, "start") for row in rows])
    downbeats = tables.downbeats_among(rows)
    return times, times[downbeats] if downbeats or not rows else None


def read_segments(path: Path, spell: Callable[[str], str] = str) -> Segments:
    spans = tables.read_spans(path, spell)
    return Segments(np.array([span[:2] for span in spans]).reshape(-1, 2), [label for _, _, label in spans])


def read_chords(path: Path) -> Segments:
    return read_segments(path, _chord_label)


def read_key(path: Path) -> str:
    """That of the longest segment, or the only one named."""
    lines = [(place, line) for place, line in tables.filled_lines(path).items() if column_name(line) != "key"]
    if len(lines) == 1 and not any(map(str.isdigit, lines[0][1])):
        return tables.spelled(key_name, lines[0][1].strip(tables.DELIMITERS + '"'), lines[0][0])
    intervals, keys = read_segments(path, lambda name: "" if name.upper() in tables.NO_KEY else key_name(name))
    lengths = [(end - start, key) for (start, end), key in zip(intervals, keys, strict=True) if key]
    if not lengths:
        raise InputError(f"{path} names no key")
    if len(set(keys) - {""}) > 1 and lengths[-1][0] == np.inf:
        raise InputError(f'{path} does not say when its last key ends; add a last row with that time and "end"')
    return max(lengths, key=lambda each: each[0])[1]


def read_notes(path: Path, columns: Sequence[str] = (), vocal: bool = False) -> Floats:
    """`columns` are for a file that has no header and is not SheetSage2's. `vocal` leaves out tracks other than 0."""
    layout = ("start", "end", "midi", "track") if path.name in SHEETSAGE2_NOTES else [*map(tables.heading, columns)]
    rows = tables.timed_rows(path, lambda _: layout)
    notes = [_note(row) for row in rows if not vocal or row.text("track", "0") == "0"]
    return np.array(notes).reshape(-1, 2)


def _note(row: Row) -> tuple[float, float]:
    unit = next((column for column in ("midi", "hz", "pitch") if column in row.cells), None)
    if unit is None:
        raise InputError(
            f"{row.place}: cannot tell where the pitch is; name the columns in a header or "
            "with --columns, like start,hz,duration or start,end,midi"
        )
    tables.end_of(row, np.inf)  # Unused, but a note that ends before it starts shows that the columns are misnamed.
    pitch = row.number(unit)
    if unit == "pitch" and not (pitch.is_integer() and 0 <= pitch <= 127):
        raise InputError(f"{row.place}: {pitch:g} is no MIDI note; call its column hz or midi instead of pitch")
    if not (pitch > 8 if unit == "hz" else 0 <= pitch <= 127):
        raise InputError(f"{row.place}: {pitch:g} is not a pitch in {'Hz' if unit == 'hz' else 'MIDI'}")
    return tables.seconds_in(row, "start"), float(mir_eval.util.hz_to_midi(pitch)) if unit == "hz" else pitch


def _chord_label(label: str) -> str:
    try:
        mir_eval.chord.encode(label)
    except mir_eval.chord.InvalidChordException:
        raise InputError(f"{label!r:.40} is not a chord; write it like C:maj, F#:min7/b3 or N") from None
    return label
