"""Which track of a MIDI file is the tune, which a second melody, and which the accompaniment."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from yue2_score.choice import INSTRUMENTAL_NAME, LEAD_NAME, MELODY_NAME, choose, listing, numbered
from yue2_score.midi.file import Text, Track
from yue2_score.midi.notes import is_polyphonic, strokes

SECOND_NAME = re.compile(
    r"(?i)^bridge$|\bins(?:t\w*)?\W+melod|counter|melod\w* ?2|(?:second|2nd|sub)\W*melod|obbligato"
)
BACKING_NAME = re.compile(r"(?i)chord|bass(?!oon)|accomp|back|harmon(?!ica)|\bpad\b")
CHORD_NAME = re.compile(r"(?i)\bchord")
LOWEST_TUNE = 50  # A line whose mean pitch is lower is a bass.


class Roles(NamedTuple):
    vocal: Track | None
    instrumental: Track | None
    backing: list[Track]


def assign(tracks: list[Track], syllables: Sequence[Text], melody: int | str | None, report: list[str]) -> Roles:
    names = [track.name for track in tracks]
    if melody is None:
        vocal, reason = _tune(tracks, syllables)
    else:
        vocal, reason = tracks[choose(melody, names, "track")], "as asked"
    others = [track for track in tracks if track is not vocal]
    instrumental = next((track for track in others if SECOND_NAME.search(track.name)), None)
    if len(tracks) > 1:
        called = dict(zip(map(id, tracks), numbered(names), strict=True))
        line = f"the melody is track {called[id(vocal)]} ({reason})" if vocal else "no track is a sung melody"
        line += f" and the instrumental one track {called[id(instrumental)]}" if instrumental else ""
        report.append(f"{line}; the tracks are {listing(names)}")
    backing = [track for track in others if track is not instrumental and "melod" not in track.name.lower()]
    return Roles(vocal, instrumental, backing)


def _tune(tracks: list[Track], syllables: Sequence[Text]) -> tuple[Track | None, str]:
    tracks = [track for track in tracks if track.name != INSTRUMENTAL_NAME and not CHORD_NAME.match(track.name)]
    if not tracks:
        return None, ""
    if syllables:
        sung = max(tracks, key=lambda track: _sings(track, syllables))
        if _sings(sung, syllables) > 0.3:
            return sung, "it has the lyrics"
    leading = [track for track in tracks if not (BACKING_NAME.search(track.name) or SECOND_NAME.search(track.name))]
    for pattern in (MELODY_NAME, LEAD_NAME):
        if named := [track for track in leading if pattern.search(track.name)]:
            return named[0], "by its name"
    tracks = leading or tracks
    most = max(len(strokes(track.notes)) for track in tracks)

    def tunefulness(track: Track) -> tuple[bool, bool, float]:
        """A few high notes are an ornament, and chords must lie much higher than a single line to beat it."""
        tops = [max(note.pitch for note in stroke) for stroke in strokes(track.notes)]
        return fmean(tops) >= LOWEST_TUNE, len(tops) >= most / 5, fmean(tops) - 9 * is_polyphonic(track.notes)

    return max(tracks, key=tunefulness), "the highest line"


def _sings(track: Track, syllables: Sequence[Text]) -> float:
    """How well its onsets are those of the syllables, from 0 to 1, and half more if they are in the same track."""
    played, sung = ({round(4 * event.onset) for event in events} for events in (track.notes, syllables))
    return len(played & sung) / len(played | sung) + 0.5 * (track.chunk == syllables[0].chunk)
