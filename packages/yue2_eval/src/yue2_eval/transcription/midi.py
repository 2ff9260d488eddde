"""A melody in a MIDI file, in seconds. `yue2_score` would move it to a grid."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import mido
import numpy as np

from yue2_base import InputError
from yue2_base.commands import describe
from yue2_eval.transcription.annotations import Floats

DRUM_CHANNEL = 9
VOCAL = re.compile(r"(lead )?(vocals?|voice|vox|melody|melo)([ _]melody)?")
INSTRUMENTAL = re.compile(r"(ins|instrumental)([ _]melody)?|bridge")
CHORDS = "chords"


def read_notes(path: Path, tracks: Sequence[str] = (), vocal: bool = False) -> Floats:
    """The notes of the named `tracks` if it has them, else of those named like a melody, else of its only one."""
    try:
        parts = _parts(mido.MidiFile(path))
    except (OSError, EOFError, ValueError, LookupError, TypeError, mido.KeySignatureError) as error:
        raise InputError(f"{path} cannot be read as MIDI: {describe(error)}") from None
    chosen = [name for name in map(str.casefold, tracks) if name in parts]
    if not chosen and any(VOCAL.fullmatch(name) or INSTRUMENTAL.fullmatch(name) for name in parts):
        chosen = [name for name in parts if VOCAL.fullmatch(name) or (INSTRUMENTAL.fullmatch(name) and not vocal)]
    elif not chosen and len(chosen := [name for name in parts if name != CHORDS]) > 1:
        raise InputError(f"{path}: name the melody with --midi-track; its tracks are {', '.join(parts):.300}")
    return np.array(sorted(note for name in set(chosen) for note in parts[name])).reshape(-1, 2)


def _parts(midi: mido.MidiFile) -> dict[str, list[tuple[float, int]]]:
    """Onsets and pitches, by the name of the track, or of the channel where channels share a track."""
    if midi.ticks_per_beat <= 0 or (midi.type == 2 and len(midi.tracks) > 1):
        raise ValueError("export it as type 0 or 1, with ticks per quarter note")
    events = [list(zip(accumulate(message.time for message in track), track, strict=True)) for track in midi.tracks]
    changes = {0: 500_000} | {tick: m.tempo for track in events for tick, m in track if m.type == "set_tempo"}
    ticks, tempos = np.array(sorted(changes.items()), dtype=float).T
    pace = tempos / 1e6 / midi.ticks_per_beat  # Seconds a tick.
    seconds = np.append(0, np.cumsum(np.diff(ticks) * pace[:-1]))

    parts: dict[str, list[tuple[float, int]]] = {}
    for index, (track, timed) in enumerate(zip(midi.tracks, events, strict=True), 1):
        notes = [(tick, m) for tick, m in timed if m.type == "note_on" and m.velocity and m.channel != DRUM_CHANNEL]
        is_shared = len({note.channel for _, note in notes}) > 1
        title = track.name.strip("\0 ").casefold() or f"track {index}"
        for tick, note in notes:
            name = f"channel {note.channel + 1}" if is_shared else title
            last = np.searchsorted(ticks, tick, side="right") - 1
            parts.setdefault(name, []).append((seconds[last] + (tick - ticks[last]) * pace[last], note.note))
    return parts
