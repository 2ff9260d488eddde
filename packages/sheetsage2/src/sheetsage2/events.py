"""Tokens ⇄ events: what happens on each step, a step being a quarter of a beat."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import NamedTuple

from sheetsage2.notices import Notices
from sheetsage2.vocabulary import (
    CHORDS,
    DURATIONS,
    KEYS,
    MAX_SHIFT,
    METERS,
    PITCHES,
    POSITIONS,
    STRUCTURES,
    TASKS,
    TRIADS,
    Vocabulary,
)
from yue2_score import Meter


class Onset(NamedTuple):
    """A note that starts."""

    pitch: int
    track: int
    duration_bin: int | None = None  # The shortest notes usually go without a duration token.

    @property
    def steps(self) -> int:
        return DURATIONS[self.duration_bin or 0]


@dataclass(frozen=True, slots=True)
class Event:
    step: int
    timestamp: float | None = None  # Seconds from the window's start.
    meter: Meter | None = None
    position: int | None = None  # Eighth notes from the barline.
    structure: str | None = None
    key: str | None = None
    chord: str | None = None
    melody: tuple[Onset, ...] = ()
    tokens: tuple[int, ...] = field(default=(), compare=False)  # Those it was read from, without its shifts.

    @property
    def has_rhythm(self) -> bool:
        return self.meter is not None or self.position is not None


def decode(vocabulary: Vocabulary, tokens: Sequence[int], warnings: Notices) -> list[Event]:
    """The events of a whole sequence, prompt included. Whatever is irregular is read as well as it can be."""
    v, start = vocabulary, tokens.index(vocabulary.out) + 1
    asked = {name for token, name in zip(v.task, TASKS.values(), strict=True) if token in tokens[:start]}
    body = list(takewhile(lambda token: token not in (v.eos, v.pad), tokens[start:]))
    if body and body[0] not in v.shift:
        warnings.add("the model began a window without a shift; took its first event as step 0")
    if body and body[-1] in v.shift:
        warnings.add("the model ended a window on an empty event; ignored it")
    events, step = [], 0
    for are_shifts, run in groupby(body, key=v.shift.__contains__):
        if are_shifts:
            step += sum(map(v.shift.index, run))
        else:
            events.append(_event(v, step, tuple(run)))
    for name in dict.fromkeys(map(v.field, body)):
        if name and name not in asked:
            warnings.add(f"the model wrote {name} tokens that no prompt asked for; kept them")
    if any(event.meter and event.position is None for event in events):
        warnings.add("the model wrote a meter without a beat; applied it from the next beat")
    return events


def encode(vocabulary: Vocabulary, events: Iterable[Event]) -> list[int]:
    """The tokens of events that are in order of step, without a prompt or an end."""
    tokens, step = [], 0
    for event in events:
        full_shifts = max(event.step - step - 1, 0) // MAX_SHIFT
        tokens += [vocabulary.shift[MAX_SHIFT]] * full_shifts
        tokens += [vocabulary.shift[event.step - step - full_shifts * MAX_SHIFT], *_field_tokens(vocabulary, event)]
        step = event.step
    return tokens


def _event(v: Vocabulary, step: int, tokens: tuple[int, ...]) -> Event:
    def value[Value](block: range, values: Sequence[Value]) -> Value | None:
        for token in tokens:
            if token in block:
                return values[token - block.start]
        return None

    melody = []
    for token, following in zip(tokens, (*tokens[1:], v.eos), strict=True):
        if token in v.pitch:
            track, pitch = divmod(v.pitch.index(token), PITCHES)
            melody.append(Onset(pitch, track, v.duration.index(following) if following in v.duration else None))
    tick = value(v.time, range(len(v.time)))
    return Event(
        step=step,
        timestamp=None if tick is None else tick / v.time_hz,
        meter=value(v.meter, METERS),
        position=value(v.position, range(POSITIONS)),
        structure=value(v.structure, STRUCTURES),
        key=value(v.key, KEYS),
        chord=value(v.chord, CHORDS) or value(v.triad, TRIADS),
        melody=tuple(melody),
        tokens=tokens,
    )


def _field_tokens(v: Vocabulary, event: Event) -> Iterator[int]:
    if event.timestamp is not None:
        yield v.time[min(max(round(event.timestamp * v.time_hz), 0), len(v.time) - 1)]
    if event.meter:
        yield v.meter[METERS.index(event.meter)]
    if event.position is not None:
        yield v.position[event.position]
    if event.structure:
        yield v.structure[STRUCTURES.index(event.structure)]
    if event.key:
        yield v.key[KEYS.index(event.key)]
    if event.chord:
        yield v.chord[CHORDS.index(event.chord)]
    for onset in event.melody:
        yield v.pitch[onset.track * PITCHES + onset.pitch]
        if onset.duration_bin is not None:
            yield v.duration[onset.duration_bin]
