"""The tab-separated files, in the official code's layouts."""

import json
from collections.abc import Iterable, Iterator, Sequence

from sheetsage2.annotations import Annotations
from sheetsage2.beats import Beat
from sheetsage2.events import Onset
from sheetsage2.records import rhythm_record
from sheetsage2.timing import TimedEvent
from sheetsage2.vocabulary import INSTRUMENTAL, VOCAL, Vocabulary


def labs(heard: Annotations, events: Sequence[TimedEvent]) -> dict[str, str]:
    """The text of each .lab file, by its stem."""
    pulse = (timed for timed in events if timed.event.has_rhythm or timed.event.timestamp is not None)
    return {
        "melody_full": table(heard.notes),
        "melody_vocal": table(note[:3] for note in heard.track(VOCAL)),
        "melody_instrumental": table(note[:3] for note in heard.track(INSTRUMENTAL)),
        "chord": table(heard.chords),
        "key": table(heard.keys),
        "structure": table(heard.sections),
        "beat": _beat_table(heard.beats),
        "downbeat": table([beat.time] for beat in heard.beats if beat.number == 1),
        "rhythm_events": table((timed.time, json.dumps(rhythm_record(timed.event))) for timed in pulse),
    }


def notation_tables(tidy: Annotations) -> dict[str, str]:
    """What the score was made from, by file name."""
    return {
        "song_beats.txt": _beat_table(tidy.beats),
        "song_chords.txt": table(tidy.chords),
        "song_keys.txt": table(tidy.keys),
        "song_structures.txt": table(tidy.sections),
    }


def event_table(events: Iterable[TimedEvent]) -> str:
    rows = ((timed.time, timed.step, "; ".join(_fields(timed))) for timed in events)
    return table([("time", "global_subbeat", "fields"), *rows])


def token_table(windows: Iterable[Sequence[int]], vocabulary: Vocabulary) -> str:
    """The index starts again with each window."""
    return table((index, token, vocabulary.name(token)) for tokens in windows for index, token in enumerate(tokens))


def table(rows: Iterable[Iterable[object]]) -> str:
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def _beat_table(beats: Iterable[Beat]) -> str:
    return table((beat.time, beat.number, *beat.meter) for beat in beats)


def _fields(timed: TimedEvent) -> Iterator[str]:
    event = timed.event
    if event.timestamp is not None:
        yield f"timestamp={timed.time}"
    if event.has_rhythm:
        meter = [f"meter:{tuple(event.meter)}"] if event.meter else []
        yield "rhythm=" + ",".join(meter + [f"eighth_position:{event.position}"] * (event.position is not None))
    for name, label in (("structure", event.structure), ("key", event.key), ("chord", event.chord)):
        if label:
            yield f"{name}={label}"
    if event.melody:
        yield f"melody=[{','.join(map(_onset_text, event.melody))}]"


def _onset_text(note: Onset) -> str:
    return f"pitch={note.pitch}:track={note.track}:dur_bin={note.duration_bin or 0}:dur_steps={note.steps}"
