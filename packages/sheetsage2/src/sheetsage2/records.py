"""Events, windows and bars as plain data, under the names that the official code gives them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from sheetsage2.events import Event
from sheetsage2.grid import Bar
from sheetsage2.midi import TICK, Track
from sheetsage2.timing import TimedEvent
from sheetsage2.vocabulary import Vocabulary
from sheetsage2.windows import DecodedWindow

Record = dict[str, Any]


def event_record(event: Event, vocabulary: Vocabulary) -> Record:
    melody = [
        {"pitch": note.pitch, "track": note.track, "duration_bin": note.duration_bin or 0, "duration_steps": note.steps}
        for note in event.melody
    ]
    values = {
        "timestamp": event.timestamp,
        "rhythm": rhythm_record(event) or None,
        "structure": event.structure,
        "key": event.key,
        "chord": event.chord,
        "melody": melody or None,
    }
    tokens = {field: list(run) for field, run in groupby(event.tokens, key=vocabulary.field)}
    return {"subbeat": event.step, "tokens_by_field": tokens, "values": _present(values)}


def rhythm_record(event: Event) -> Record:
    return _present({"meter": event.meter and list(event.meter), "eighth_position": event.position})


def timed_record(timed: TimedEvent, vocabulary: Vocabulary) -> Record:
    record = event_record(timed.event, vocabulary)
    if timed.event.timestamp is not None:
        record["values"]["timestamp"] = timed.time
    for note, end in zip(record["values"].get("melody", ()), timed.note_ends, strict=True):
        note["end_time"] = end
    return record | {
        "time": timed.time,
        "window_index": timed.window_index,
        "window_start": timed.window_start,
        "source_subbeat": timed.event.step,
        "global_subbeat": timed.step,
    }


def window_record(decoded: DecodedWindow, vocabulary: Vocabulary, duration: float) -> Record:
    window = decoded.window
    return {
        "start": window.start,
        "end": min(window.start + vocabulary.window_seconds, duration),
        "accept_start": window.accept_start,
        "accept_end": decoded.accept_end,
        "prefix_end": window.accept_start,
        "generation_stop": window.stop_time if window.accept_end < duration else None,
        "stop_time": window.stop_time,
        "prefix_tokens": 0 if window.prefix[-1] == vocabulary.out else len(window.prefix),
        "subbeat_base": window.base_step,
        "events": decoded.events,
        "accepted_events": decoded.accepted_events,
    }


def playback_record(tracks: Sequence[Track], bars: Sequence[Bar], duration: float, warnings: list[str]) -> Record:
    """What a player needs to follow the score along with the recording."""
    return {
        "version": 1,
        "duration": duration,
        "midi": "transcription.mid",
        "tracks": [_track_record(track) for track in tracks],
        "measures": list(_bar_records(bars, duration)),
        "warnings": warnings,
    }


def _bar_records(bars: Sequence[Bar], duration: float) -> Iterator[Record]:
    """Where each bar lies in the recording, in seconds, and in the score, in whole notes."""
    barline = 0.0
    for index, bar in enumerate(bars):
        length = float(bar.written.quarters / 4)
        yield {
            "index": index,
            "start": bar.start,
            "end": min(bar.end, duration),
            "score_start": barline,
            "score_end": barline + length,
            "leading_rest": float(bar.leading_rest / 4),
            "trailing_rest": float(bar.trailing_rest / 4),
        }
        barline += length


def _track_record(track: Track) -> Record:
    notes = [
        {"pitch": pitch, "start": start * TICK, "end": end * TICK, "velocity": track.velocity}
        for start, end, pitch in track.strokes
    ]
    return {"name": track.name, "program": 0, "notes": notes}


def _present(values: Record) -> Record:
    return {name: value for name, value in values.items() if value is not None}
