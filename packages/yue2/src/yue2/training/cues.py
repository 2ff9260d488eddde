"""Where in its score each frame of a song lies, if the score is played in strict tempo. `guide.py` learns from this."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from yue2.protocol import FRAME_RATE
from yue2_score import Chord, ChordLabel, Score

IGNORED = -100
# The classes of each fact about a row. A note's `end` is its last sixteenth; a frame's is its place in its sixteenth.
FACTS = {"pitch": 32, "place": 16, "end": 16, "chord": 32, "bar": 32}
WRITTEN = re.compile(rb'"(?P<chord>[^"]*)"|\[.*?\]|(?P<note>[_^=]*[A-Ga-gzZ][,\']*)(?P<length>\d*)-?|\|')


class Cues(NamedTuple):
    """One more frame follows the song's last, and points just past the score."""

    token_facts: Tensor  # (score tokens, facts)
    frame_facts: Tensor  # (frames + 1, facts)
    pointers: Tensor  # (frames + 1, 2): the score's token for the note or rest that sounds, and for the chord.


class Written(NamedTuple):
    """A note, rest or chord symbol. Times are in sixteenths."""

    last_byte: int
    start: float
    length: float
    kind: str


def cues(text: str, token_lengths: list[int], frames: int) -> Cues | None:
    """Of a native score whose tokens have so many bytes. None if it does not last as long as the song."""
    score = Score.from_abc(text)
    if abs(score.seconds * FRAME_RATE - frames) > 1:
        return None
    barlines, sixteenth = 4 * np.array(score.barlines, float), 60 * FRAME_RATE / (4 * score.tempo)

    def clock(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bars = barlines.searchsorted(times, "right") - 1
        return bars, (times - barlines[bars]).astype(int)

    times, owners = np.arange(frames + 1) / sixteenth, np.repeat(np.arange(len(token_lengths)), token_lengths)
    pointers = np.full((frames + 1, 2), IGNORED)
    token_facts = {fact: np.full(len(token_lengths), IGNORED) for fact in FACTS}
    pitches = {voice: _by_onset(getattr(score, voice)) for voice in ("vocal", "instrumental")}
    chords = _by_onset(score.chords)
    # Later ones win a frame: a note over a rest, and the voice over the instrument.
    for last_byte, start, length, kind in sorted(_written(text, score), key=_precedence):
        token, first = owners[last_byte], times.searchsorted(start)
        (token_facts["bar"][token], _), places = clock(np.array([start, start + max(length - 1, 0)]))
        token_facts["place"][token] = places[0]
        if kind == "chord":
            pointers[first:, 1] = token
            token_facts["chord"][token] = _chord_class(chords(start))
        else:
            pointers[first : times.searchsorted(start + length), 0] = token
            token_facts["end"][token] = places[1]
            token_facts["pitch"][token] = 0 if kind == "rest" else 1 + pitches[kind](start).pitch % 31
    pointers[-1] = len(token_lengths), IGNORED
    frame_facts = {fact: np.full(frames + 1, IGNORED) for fact in FACTS}
    frame_facts["bar"], frame_facts["place"] = clock(times)
    frame_facts["end"] = (np.arange(frames + 1) % sixteenth).astype(int)
    return Cues(_table(token_facts), _table(frame_facts), torch.from_numpy(pointers))


def _written(text: str, score: Score) -> Iterator[Written]:
    """Whole bars of rest are passed over."""
    bars, voice, offset = {"vocal": 0, "instrumental": 0}, "vocal", 0
    for line in text.encode().splitlines(keepends=True):
        if line.startswith(b"V:"):
            voice = "vocal" if b"Vocal" in line else "instrumental"
        place = 0.0
        for found in WRITTEN.finditer(line) if line.endswith(b"|\n") and not line.startswith(b"%") else ():
            start, last_byte = 4 * float(score.barlines[bars[voice]]) + place, offset + found.end() - 1
            if found[0] == b"|":
                bars[voice], place = bars[voice] + 1, 0
            elif found["chord"]:
                yield Written(last_byte, start, 0, "chord")
            elif found["note"] == b"Z":
                bars[voice] += int(found["length"] or 1) - 1
            elif found["note"]:
                place += (length := int(found["length"] or 1) * 16 / score.unit)
                yield Written(last_byte, start, length, "rest" if found["note"] == b"z" else voice)
        offset += len(line)


def _precedence(written: Written) -> tuple[int, float]:
    return ("chord", "rest", "instrumental", "vocal").index(written.kind), -written.length


def _by_onset(events: Sequence[Any]) -> Callable[[float], Any]:
    """Finds the last note or chord that has begun by a time."""
    onsets = [4 * float(event.onset) for event in events]
    return lambda time: events[bisect_right(onsets, time) - 1]


def _chord_class(chord: Chord) -> int:
    label = ChordLabel.from_symbol(chord.symbol)
    return label.root_class + 12 * (3 in label.intervals)


def _table(facts: dict[str, np.ndarray]) -> Tensor:
    columns = [np.where(facts[fact] < 0, IGNORED, facts[fact] % classes) for fact, classes in FACTS.items()]
    return torch.from_numpy(np.stack(columns, axis=1))
