"""Annotations as MIDI files that keep the recording's own time, so that they play along with it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import pairwise
from typing import Any, NamedTuple

from mido import Message, MetaMessage, MidiFile, MidiTrack, bpm2tempo

from sheetsage2.annotations import Annotations
from sheetsage2.vocabulary import INSTRUMENTAL, VOCAL
from yue2_score import ChordLabel

BPM, TICKS_PER_BEAT = 120, 960  # Only a clock: the music's beats fall anywhere.
TICK = 60 / (BPM * TICKS_PER_BEAT)  # Seconds.
MELODY_VELOCITY, CHORD_VELOCITY = 100, 48
BASS_OCTAVE, CHORD_OCTAVE = 36, 48  # C2 and C3.


class Stroke(NamedTuple):
    """A note in ticks."""

    start: int
    end: int
    pitch: int


@dataclass(frozen=True)
class Track:
    name: str
    strokes: Sequence[Stroke]
    velocity: int

    def as_played(self) -> Track:
        """A player releases a pitch at its first note-off, even if it was struck twice."""
        releases = defaultdict(list)
        for stroke in sorted(self.strokes, key=lambda stroke: stroke.end):
            releases[stroke.pitch].append(stroke.end)
        strokes = [
            Stroke(start, releases[pitch][bisect_right(releases[pitch], start)], pitch)
            for start, _, pitch in self.strokes
        ]
        return replace(self, strokes=strokes)


def on_tick(seconds: float) -> float:
    return _tick(seconds) * TICK


def melody_tracks(music: Annotations) -> list[Track]:
    def strokes(track: int) -> list[Stroke]:
        spans = ((_tick(note.start), _tick(note.end), note.pitch) for note in music.track(track))
        return [Stroke(start, max(end, start + 1), pitch) for start, end, pitch in spans]

    return [Track("Vocal", strokes(VOCAL), MELODY_VELOCITY), Track("Ins", strokes(INSTRUMENTAL), MELODY_VELOCITY)]


def chord_track(chords: Sequence[tuple[float, float, ChordLabel]], barlines: Sequence[float]) -> Track:
    """Block chords, struck again at each barline."""
    strokes = []
    for start, end, chord in chords:
        ticks = map(_tick, (start, *barlines[bisect_right(barlines, start) : bisect_left(barlines, end)], end))
        pitches = voicing(chord)
        strokes += [Stroke(on, off, pitch) for on, off in pairwise(ticks) if off > on for pitch in pitches]
    return Track("Chords", strokes, CHORD_VELOCITY)


def voicing(chord: ChordLabel) -> list[int]:
    bass = BASS_OCTAVE + (chord.root_class + chord.inversion) % 12
    return [bass, *(CHORD_OCTAVE + chord.root_class + interval for interval in chord.intervals)]


def parts(vocal: Track, instrumental: Track, chords: Track) -> dict[str, bytes]:
    """The file of each part, by its stem. Those of the melody always have both its tracks."""
    return {
        "melody": midi_file([vocal, instrumental]),
        "melody_vocal": midi_file([vocal, replace(instrumental, strokes=())]),
        "melody_instrumental": midi_file([replace(vocal, strokes=()), instrumental]),
        "chords": midi_file([chords]),
    }


def midi_file(tracks: Sequence[Track]) -> bytes:
    clock = [MetaMessage("set_tempo", tempo=bpm2tempo(BPM)), MetaMessage("time_signature", numerator=4, denominator=4)]
    played = (_messages(track, channel) for channel, track in enumerate(tracks))
    closed = [MidiTrack([*messages, MetaMessage("end_of_track", time=1)]) for messages in (clock, *played)]
    file = BytesIO()
    MidiFile(ticks_per_beat=TICKS_PER_BEAT, tracks=closed).save(file=file)
    return file.getvalue()


def _tick(seconds: float) -> int:
    return round(seconds / TICK)


def _messages(track: Track, channel: int) -> Iterator[Any]:
    """A velocity of 0 is a release, and so sorts before a new stroke on the same pitch."""
    yield MetaMessage("track_name", name=track.name)
    yield Message("program_change", channel=channel, program=0)
    changes = [(start, pitch, track.velocity) for start, _, pitch in track.strokes]
    changes += [(end, pitch, 0) for _, end, pitch in track.strokes]
    now = 0
    for tick, pitch, velocity in sorted(changes):
        yield Message("note_on", skip_checks=True, channel=channel, note=pitch, velocity=velocity, time=tick - now)
        now = tick
