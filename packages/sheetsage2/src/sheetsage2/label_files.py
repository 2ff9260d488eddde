"""Reading a recording's labels: a folder with any of the tables that `transcribe` writes, or a score."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import yue2_score
from sheetsage2.annotations import Interval, PlayedNote
from sheetsage2.labels import TABLES, TRACKS, Count, Labels, chord_class, key_class, section_class
from sheetsage2.vocabulary import METERS, NO_CHORD, PITCHES, STRUCTURES
from yue2_base import InputError, timed_tables as tables
from yue2_base.tables import Row
from yue2_score import ChordLabel, Meter

DOWNBEATS, BOTH_MELODIES = "downbeat.lab", "melody_full.lab"
UNKNOWN = ""  # The label of a span that is left unannotated.
DOWNBEAT_SLACK = 0.07  # Seconds from its beat, as in the beat measures.
SCORE_SLACK = 4.0  # Seconds by which a score and its recording may differ: a last chord rings on, or is cut off.


def read_labels(path: Path, seconds: float) -> Labels:
    """For a recording of this length."""
    if not path.is_dir():
        score = yue2_score.load(path)
        if abs(score.seconds - seconds) > SCORE_SLACK:
            lengths = f"{path} lasts {score.seconds:.1f} s at its tempo, and the recording {seconds:.1f} s"
            raise InputError(f"{lengths}; a score must be played in strict tempo from time zero")
        return Labels.from_score(score)
    if not (files := tables_in(path)):
        raise InputError(f"{path} holds none of {', '.join(TABLES.values())}")
    found = {name: files[file_name] for name, file_name in TABLES.items() if file_name in files}
    beats, counts = _rhythm(found["beats"], files.get(DOWNBEATS)) if "beats" in found else (None, None)
    keys, chords, sections = (
        _intervals(found[name], spell, seconds) if name in found else None
        for name, spell in (("keys", _key), ("chords", _chord), ("sections", _section))
    )
    vocal, instrumental = (_notes(found.get(name), files.get(BOTH_MELODIES), track) for name, track in TRACKS.items())
    return Labels(beats, counts, keys, chords, sections, vocal, instrumental)


def tables_in(folder: Path) -> dict[str, Path]:
    names = (*TABLES.values(), DOWNBEATS, BOTH_MELODIES)
    return {path.name.lower(): path for path in folder.iterdir() if path.name.lower() in names}


def _rhythm(path: Path, downbeats: Path | None) -> tuple[list[float] | None, list[Count] | None]:
    by_time = {_start(row): row for row in tables.beat_rows(path)}
    rows = [by_time[time] for time in sorted(by_time)]
    if len(rows) < 2:
        return None, None
    times = [*map(_start, rows)]
    if any("denominator" in row.cells for row in rows):
        return times, [*map(_count, rows)]
    if not (firsts := tables.downbeats_among(rows)) and downbeats:
        firsts = sorted({_beat_at(row, times) for row in tables.beat_rows(downbeats)})
    return times, _counted(firsts, len(times), path) if len(firsts) > 1 else None


def _count(row: Row) -> Count:
    number, numerator, denominator = map(row.number, ("number", "numerator", "denominator"))
    if (numerator, denominator) not in METERS or denominator > 8 or number not in range(1, int(numerator) + 1):
        raise InputError(f"{row.place}: the transcriber cannot count beat {number:g} of {numerator:g}/{denominator:g}")
    return Count(int(number), Meter(int(numerator), int(denominator)))


def _beat_at(row: Row, beats: Sequence[float]) -> int:
    time = _start(row)
    after = bisect_left(beats, time - DOWNBEAT_SLACK)
    if after == len(beats) or beats[after] > time + DOWNBEAT_SLACK:
        raise InputError(f"{row.place}: there is no beat at {time:g} s")
    return after


def _counted(downbeats: Sequence[int], beats: int, path: Path) -> list[Count]:
    """In quarter notes, from downbeat to downbeat. Beats outside those go on in the nearest bar's meter."""
    lengths = [stop - first for first, stop in pairwise(downbeats)]
    if Meter(max(lengths), 4) not in METERS:
        raise InputError(f"{path}: the transcriber cannot count a bar of {max(lengths)} beats")
    spans = [
        (range(-downbeats[0], 0), lengths[0]),
        *((range(length), length) for length in lengths),
        (range(beats - downbeats[-1]), lengths[-1]),
    ]
    return [Count(place % length + 1, Meter(length, 4)) for places, length in spans for place in places]


def _intervals(path: Path, spell: Callable[[str], str], seconds: float) -> list[Interval] | None:
    spans = (Interval(max(start, 0), min(end, seconds), label) for start, end, label in tables.read_spans(path, spell))
    return [span for span in spans if span.label != UNKNOWN and span.end > span.start] or None


def _key(label: str) -> str:
    if label.upper() in tables.NO_KEY:
        return UNKNOWN
    tonic, mode = yue2_score.key_name(label).split()
    return {"major": key_class(tonic), "minor": key_class(f"{tonic}m")}.get(mode, UNKNOWN)


@cache
def _chord(label: str) -> str:
    if label in (NO_CHORD, "X"):
        return UNKNOWN if label == "X" else NO_CHORD
    try:
        return chord_class(ChordLabel.parse(label))
    except InputError:
        from mir_eval import chord  # It takes a second to import, and only chords beyond the vocabulary need it.

    try:
        root, tones, bass = chord.encode(label)
    except chord.InvalidChordException:
        raise InputError(f"{label!r:.40} is not a chord; write it like C:maj, F#:min7/b3 or N") from None
    return chord_class(ChordLabel.nearest(int(root), tones.nonzero()[0].tolist(), int(bass)))


def _section(label: str) -> str:
    if not (section := section_class(label)):
        raise InputError(f"{label!r:.40} is not a section; choose from {', '.join(STRUCTURES)}")
    return section


def _notes(own: Path | None, both: Path | None, track: int) -> list[PlayedNote] | None:
    """A track's own table comes before the one that holds both."""
    if not (path := own or both):
        return None
    rows = tables.timed_rows(path, lambda _: ("start", "end", "midi", "track"))
    return sorted(_note(row, track) for row in rows if own or _track(row) == track)


def _track(row: Row) -> float:
    if (track := row.number("track")) not in TRACKS.values():
        raise InputError(f"{row.place}: the track must be 0 for the voice or 1 for an instrument, not {track:g}")
    return track


def _note(row: Row, track: int) -> PlayedNote:
    pitch, end = round(row.number("pitch" if "pitch" in row.cells else "midi")), tables.end_of(row, math.inf)
    if pitch not in range(PITCHES) or end == math.inf:
        raise InputError(f"{row.place}: a note needs a start, an end and a MIDI pitch from 0 to {PITCHES - 1}")
    return PlayedNote(_start(row), end, pitch, track)


def _start(row: Row) -> float:
    return tables.seconds_in(row, "start")
