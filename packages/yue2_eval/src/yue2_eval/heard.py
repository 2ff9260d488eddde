"""What a transcriber recovered from a recording. Times are in seconds.

A field is None if the transcriber does not report it, which leaves its measures undefined. It is empty if the
transcriber listened and heard none, which scores zero.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from yue2_score import ChordLabel, Score

Floats = NDArray[np.float64]


class Tone(NamedTuple):
    start: float
    end: float
    pitch: int  # MIDI.


class Span(NamedTuple):
    start: float
    end: float
    label: str


class Beat(NamedTuple):
    time: float
    quarters: float  # Until the next beat: 1 in 4/4, and 0.5 in 6/8.


@dataclass(frozen=True)
class Heard:
    """Chords are labelled as "F#:min7/b3" or "N", keys as "F# minor", and sections by their roles."""

    notes: Sequence[Tone] | None = None  # The vocal line.
    chords: Sequence[Span] | None = None
    keys: Sequence[Span] | None = None
    sections: Sequence[Span] | None = None
    beats: Sequence[Beat] | None = None

    def __post_init__(self) -> None:
        for name, kind in {"notes": Tone, "chords": Span, "keys": Span, "sections": Span, "beats": Beat}.items():
            if (events := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(sorted(kind(*event) for event in events)))
        if self.beats:  # Two at one time are one.
            object.__setattr__(self, "beats", tuple({beat.time: beat for beat in self.beats}.values()))

    @staticmethod
    def from_score(score: Score) -> Heard:
        """A perfect performance."""
        pace = 60 / score.tempo

        def sounding(onset: Fraction, duration: Fraction) -> tuple[float, float]:
            start = float(onset)  # Exact, and far quicker to add to than a fraction.
            return start * pace, (start + float(duration)) * pace

        def spans(starts: Sequence[tuple[Fraction, str]]) -> list[Span]:
            times = [*(float(onset) * pace for onset, _ in starts), score.seconds]
            return [Span(times[at], times[at + 1], label) for at, (_, label) in enumerate(starts)]

        beats = [
            Beat((barline + count * 4 / denominator) * pace, 4 / denominator)
            for barline, (numerator, denominator) in zip(map(float, score.barlines), score.meters, strict=False)
            for count in range(numerator)
        ]
        return Heard(
            notes=[Tone(*sounding(*note[:2]), note.pitch) for note in score.vocal],
            chords=[Span(*sounding(*each[:2]), str(ChordLabel.from_symbol(each.symbol))) for each in score.chords],
            keys=spans([(onset, key_label(name)) for onset, name in score.keys]),
            sections=spans(score.sections),
            beats=[*beats, Beat(score.seconds, beats[-1].quarters)],
        )

    @staticmethod
    def from_sheetsage2(result: Mapping[str, Any]) -> Heard:
        """What `SheetSage2.transcribe` returned."""

        def events(stem: str, task: str, make: Callable[..., Any]) -> list[Any] | None:
            rows = (line.split("\t") for line in result["labs"][stem].splitlines())
            is_asked = any(prompt.startswith(task) for prompt in result["prompts"])
            return [make(float(time), *others) for time, *others in rows] if is_asked else None

        def span(start: float, end: str, label: str) -> Span:
            return Span(start, float(end), label)

        return Heard(
            notes=events("melody_vocal", "melody", lambda start, end, pitch: Tone(start, float(end), int(pitch))),
            chords=events("chord", "chord", span),
            keys=events("key", "key", lambda start, end, label: span(start, end, label.replace(":", " "))),
            sections=events("structure", "structure", span),
            beats=events("beat", "downbeat", lambda time, *count: Beat(time, 4 / int(count[-1]))),
        )

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def key(self) -> str | None:
        """The one that lasts longest."""
        seconds: dict[str, float] = defaultdict(float)
        for start, end, label in self.keys or ():
            seconds[label] += end - start
        return max(seconds, key=seconds.__getitem__, default=None)

    @property
    def tempo(self) -> float | None:
        """Quarter notes a minute: the median over the beats, each weighted by its length. It takes two beats."""
        times, positions = self._grid
        if len(times) < 2:
            return None
        lengths = np.diff(positions)
        return float(np.quantile(60 * lengths / np.diff(times), 0.5, weights=lengths, method="inverted_cdf"))

    def quarters(self, seconds: ArrayLike) -> Floats:
        """Positions in quarter notes from the first beat. Outside the beats, the tempo carries on."""
        if (tempo := self.tempo) is None:
            raise ValueError("positions in quarter notes take at least two beats")
        times, positions = self._grid
        moments = np.asarray(seconds, float)
        return np.interp(moments, times, positions) + (moments - moments.clip(times[0], times[-1])) * tempo / 60

    @cached_property
    def _grid(self) -> tuple[Floats, Floats]:
        times, lengths = np.array(self.beats or (), float).reshape(-1, 2).T
        return times, np.cumsum(lengths) - lengths


Transcriber = Callable[[Path], Heard]


def key_label(name: str) -> str:
    """A score's "F#m" → "F# minor"."""
    return f"{name[:-1]} minor" if name.endswith("m") else f"{name} major"
