"""Writing a score as a type 1 MIDI file: a track for each melody, and one of block chords under their symbols."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from io import BytesIO
from typing import Any

from mido import Message, MetaMessage, MidiFile, MidiTrack, bpm2tempo

from yue2_score.choice import INSTRUMENTAL_NAME, VOCAL_NAME
from yue2_score.chords import NO_CHORD, voicing
from yue2_score.errors import ScoreError
from yue2_score.events import Note
from yue2_score.midi.file import CHORD_TRACK, GRID_MARK
from yue2_score.score import Score

TICKS = 768  # In a quarter note: the finest unit fits, and so do triplets that are added later.
SLOWEST_TEMPO = 4  # MIDI has three bytes for the microseconds of a quarter note.
PIANO, ELECTRIC_PIANO, FLUTE = 0, 4, 73  # General MIDI programs.

Event = tuple[Fraction, Any]


def write(score: Score) -> bytes:
    if score.tempo < SLOWEST_TEMPO:
        raise ScoreError(f"MIDI cannot hold a tempo below {SLOWEST_TEMPO}")
    harmony = [Note(onset, duration, pitch) for onset, duration, symbol in score.chords for pitch in voicing(symbol)]
    tracks = [
        _conductor(score),
        _part(VOCAL_NAME, score.vocal, channel=0, program=FLUTE, velocity=100),
        _part(INSTRUMENTAL_NAME, score.instrumental, channel=1, program=PIANO, velocity=88),
        [*_part(CHORD_TRACK, harmony, channel=2, program=ELECTRIC_PIANO, velocity=56), *_symbols(score)],
    ]
    file = BytesIO()
    MidiFile(ticks_per_beat=TICKS, tracks=[_track(events, score.barlines[-1]) for events in tracks]).save(file=file)
    return file.getvalue()


def _conductor(score: Score) -> Iterator[Event]:
    yield Fraction(0), _text("text", f"{GRID_MARK}{score.unit}")
    yield Fraction(0), MetaMessage("set_tempo", tempo=bpm2tempo(score.tempo))
    for onset, meter, before in zip(score.barlines, score.meters, [None, *score.meters], strict=False):
        if meter != before:
            yield onset, MetaMessage("time_signature", numerator=meter.numerator, denominator=meter.denominator)
    for key in score.keys:
        yield key.onset, MetaMessage("key_signature", key=key.name)
    for section in score.sections:
        yield section.onset, _text("marker", section.label)


def _part(name: str, notes: Iterable[Note], channel: int, program: int, velocity: int) -> Iterator[Event]:
    """Notes come in order of time, so a pitch is released before it is struck again."""
    yield Fraction(0), MetaMessage("track_name", name=name)
    yield Fraction(0), Message("program_change", channel=channel, program=program)
    for note in notes:
        if note.lyric:
            yield note.onset, _text("lyrics", note.lyric if note.lyric.endswith(("-", "\n")) else f"{note.lyric} ")
        yield note.onset, Message("note_on", skip_checks=True, channel=channel, note=note.pitch, velocity=velocity)
        yield note.end, Message("note_off", skip_checks=True, channel=channel, note=note.pitch)


def _symbols(score: Score) -> Iterator[Event]:
    starts = {chord.onset for chord in score.chords} | {score.barlines[-1]}
    for chord in score.chords:
        yield chord.onset, _text("text", chord.symbol)
        if chord.end not in starts:
            yield chord.end, _text("text", NO_CHORD)


def _text(kind: str, text: str) -> Any:
    """In UTF-8. mido writes Latin-1, which passes any bytes through."""
    return MetaMessage(kind, text=text.encode().decode("latin-1"))


def _track(events: Iterable[Event], end: Fraction) -> Any:
    """It lasts to the end of the score, which keeps silent bars there."""
    timed = [(int(time * TICKS), message) for time, message in [*events, (end, MetaMessage("end_of_track"))]]
    track, now = MidiTrack(), 0
    for tick, message in sorted(timed, key=lambda event: event[0]):
        message.time, now = tick - now, tick
        track.append(message)
    return track
