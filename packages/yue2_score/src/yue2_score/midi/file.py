"""What a MIDI file holds, before any musical decision: tracks of notes, texts and signatures, in quarter notes."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from io import BytesIO
from itertools import accumulate
from typing import Any, NamedTuple

import mido
from mido.midifiles.meta import MetaSpec, add_meta_spec

from yue2_base.files import encoding_of
from yue2_score.errors import MAX_NOTES, MAX_QUARTERS, ScoreError
from yue2_score.events import Key, Meter
from yue2_score.normal_form import legal_meter

MAX_MIDI_BYTES = 2**20  # A song takes about 30 kB, and mido needs seconds for each megabyte.
DRUM_CHANNEL = 9
TEXT_KINDS = ("text", "lyrics", "marker")

# What the writer puts in a file, and the reader knows it by.
CHORD_TRACK, GRID_MARK = "Chords", "YuE2 lead sheet, L:1/"

# mido 1.3 forgets the delay before a meta event that it does not know, which would move all later notes of the track.
for _type_byte in {*range(128)} - {*range(8), 0x09, 0x20, 0x21, 0x2F, 0x51, 0x54, 0x58, 0x59, 0x7F}:
    _spec = {
        "type_byte": _type_byte,
        "attributes": ["data"],
        "defaults": [()],
        "decode": lambda _, message, data: setattr(message, "data", tuple(data)),
        "encode": lambda _, message: list(message.data),
    }
    add_meta_spec(type(f"MetaSpec_unknown_{_type_byte}", (MetaSpec,), _spec))


class Played(NamedTuple):
    """A note on no grid."""

    onset: float
    end: float
    pitch: int


class Text(NamedTuple):
    onset: float
    text: str
    kind: str  # One of TEXT_KINDS.
    chunk: int  # The file's track that holds it.


class Track(NamedTuple):
    """One channel of one of the file's tracks."""

    name: str
    notes: list[Played]  # In order of time, and never empty.
    chunk: int


@dataclass
class Sequenced:
    encoding: str  # Of the texts, as guessed.
    tracks: list[Track] = field(default_factory=list)  # Without drums.
    texts: list[Text] = field(default_factory=list)
    meters: dict[Fraction, Meter] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=list)
    tempos: list[tuple[Fraction, float]] = field(default_factory=list)
    end: Fraction = Fraction(0)


def parse(data: bytes) -> Sequenced:
    midi = _opened(data)
    ticks, encoding = midi.ticks_per_beat, _encoding(midi)

    def decoded(text: str) -> str:
        return text.encode("latin-1").decode(encoding, errors="replace").replace("\0", "")

    song = Sequenced(encoding)
    for chunk, messages in enumerate(midi.tracks):
        events = list(zip(accumulate(message.time for message in messages), messages, strict=True))
        song.end = max(song.end, Fraction(events[-1][0] if events else 0, ticks))
        if song.end > MAX_QUARTERS:
            raise ScoreError(f"the music is too long: the limit is {MAX_QUARTERS:,} quarter notes")
        for tick, message in events:
            if message.type in TEXT_KINDS:
                song.texts.append(Text(tick / ticks, decoded(message.text), message.type, chunk))
            elif message.type == "set_tempo" and message.tempo:
                song.tempos.append((Fraction(tick, ticks), mido.tempo2bpm(message.tempo)))
            elif message.type == "key_signature":
                song.keys.append(Key(Fraction(tick, ticks), message.key))
            elif message.type == "time_signature":
                song.meters[Fraction(tick, ticks)] = legal_meter(message.numerator, message.denominator)
        channels = defaultdict(list)
        for channel, onset, end, pitch in _notes(events):
            channels[channel].append(Played(onset / ticks, end / ticks, pitch))
        name = decoded(messages.name).strip()
        for channel, notes in sorted(channels.items()):
            # Where channels share a track, as in type 0, its name is the song's.
            song.tracks.append(Track(name if len(channels) == 1 else f"channel {channel + 1}", sorted(notes), chunk))
    if sum(len(track.notes) for track in song.tracks) > MAX_NOTES:
        raise ScoreError(f"it has too many notes: the limit is {MAX_NOTES:,}")
    song.keys.sort(key=lambda key: key.onset)
    song.tempos.sort(key=lambda mark: mark[0])
    return song


def _opened(data: bytes) -> Any:
    if not data:
        raise ScoreError("the file is empty")
    if len(data) > MAX_MIDI_BYTES:
        raise ScoreError(f"the file is too large: the limit for MIDI is {MAX_MIDI_BYTES >> 20} MiB")
    start = data.find(b"MThd", 0, 256)  # RIFF and MacBinary put a header of their own in front.
    if start < 0:
        raise ScoreError("it is not a MIDI file: it does not start with MThd")
    if b"\1" * 30_000 in data.translate(bytes(byte >> 7 for byte in range(256))):  # mido would take minutes over it.
        raise ScoreError("the MIDI file is damaged: it holds a number that does not end")
    try:
        midi = mido.MidiFile(file=BytesIO(data[start:]))
    except EOFError:
        raise ScoreError("the MIDI file is cut off") from None
    except (OSError, ValueError, LookupError, mido.KeySignatureError) as error:
        raise ScoreError(f"the MIDI file is damaged: {error}") from None
    if midi.ticks_per_beat <= 0:
        raise ScoreError("it counts time in SMPTE frames, not in beats; export it with ticks per quarter note")
    if midi.type == 2 and len(midi.tracks) > 1:
        raise ScoreError("it is of type 2, a set of separate pieces; export one of them as type 0 or 1")
    return midi


def _encoding(midi: Any) -> str:
    """MIDI names none. It is told from all texts together, since a syllable is too short."""
    texts = [message.text for track in midi.tracks for message in track if message.type in TEXT_KINDS]
    texts += [track.name for track in midi.tracks]
    data = "".join(texts).replace("\0", "").encode("latin-1")
    return "ascii" if data.isascii() else encoding_of(data) or "latin-1"


def _notes(events: list[tuple[int, Any]]) -> Iterator[tuple[int, int, int, int]]:
    """The channel, first and last tick, and pitch of each note. One that is never released lasts to the track's end."""
    held: dict[tuple[int, int], deque[int]] = defaultdict(deque)
    for tick, message in events:
        if message.type in ("note_on", "note_off") and message.channel != DRUM_CHANNEL:
            onsets = held[message.channel, message.note]
            if message.type == "note_on" and message.velocity:
                onsets.append(tick)
            elif onsets:
                yield message.channel, onsets.popleft(), tick, message.note
    for (channel, pitch), onsets in held.items():
        for onset in onsets:
            yield channel, onset, events[-1][0], pitch
