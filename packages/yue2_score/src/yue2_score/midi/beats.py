"""Where the bars of a MIDI file lie: where it says, or, if the notes plainly disagree, where they put their weight."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from yue2_score.errors import MAX_BARS, ScoreError, count
from yue2_score.events import Meter
from yue2_score.midi.file import Played
from yue2_score.midi.frames import Floats, frames
from yue2_score.timeline import COMMON_TIME

BINS = 240  # Places within a quarter note.
SPREAD = 0.03  # Quarter notes by which a note may miss its place and still be on it.
FEWEST_NOTES = 32  # With fewer, the file is believed.
# In standard deviations of a beat's weight. Both were set on POP909 and the Nottingham tunes.
ODD_BAR_COST, PLAINLY_LIGHT = 5.0, 0.45
DEFAULT_METERS = (Meter(1, 4), Meter(2, 4), COMMON_TIME)  # What programs write when nobody sets a meter.

Bars = list[tuple[Fraction, Meter | None]]


class Layout(NamedTuple):
    origin: float  # The time in the file at which the first bar starts.
    bars: Bars


def stated_bars(meters: Mapping[Fraction, Meter], end: float) -> Bars:
    """The bars of the file's time signatures, up to the one that holds `end`."""
    changes = sorted({Fraction(0): COMMON_TIME, **meters}.items(), reverse=True)
    bars: Bars = []
    start = Fraction(0)
    while start < end or not bars:
        if len(bars) == MAX_BARS:
            raise ScoreError(f"the music is too long: the limit is {MAX_BARS:,} bars")
        while changes and changes[-1][0] <= start + SPREAD / 10:  # Some programs write events a tick late.
            meter = changes.pop()[1]
        cut_short = changes and changes[-1][0] < start + meter.quarters
        bars.append((changes[-1][0] - start if cut_short else meter.quarters, meter))
        start += bars[-1][0]
    return bars


def find_bars(
    melodies: Sequence[Played], backing: Sequence[Played], meters: Mapping[Fraction, Meter], report: list[str]
) -> Layout:
    notes = [*melodies, *backing]
    end = max((max(note.end - 0.12, note.onset + 0.12) for note in notes), default=0)  # As it will be on the grid.
    stated = stated_bars(meters, end)
    if len(notes) < FEWEST_NOTES:
        return Layout(0, _with_upbeat(stated))
    phase, on_grid = _phase(notes, backing or melodies)
    usual = max({meter for _, meter in stated if meter}, key=lambda meter: sum(n for n, m in stated if m == meter))
    plausible = on_grid and usual.numerator > 1
    unusual = usual.denominator > 8 or usual.numerator > 12  # Nobody leaves such a meter in a file by mistake.
    pulse = min(Fraction(4, usual.denominator), Fraction(1))
    if unusual or (plausible and (not backing or _barlines_bear_weight(backing, stated, float(pulse)))):
        return Layout(0, _with_upbeat(stated))

    first = phase + floor(min(note.onset for note in notes) - phase + 1 / 8)
    weights = _weights(backing or melodies, first + float(pulse) * np.arange(max(ceil((end - first) / pulse), 1) + 1))
    choices = [usual] if plausible or usual not in DEFAULT_METERS else [COMMON_TIME, Meter(3, 4)]
    (_, downbeats), meter = max((_downbeats(weights, ceil(meter.quarters / pulse)), meter) for meter in choices)
    bars: Bars = [((stop - start) * pulse, meter) for start, stop in pairwise(downbeats)]
    origin = first + downbeats[0] * float(pulse)
    report.append(
        f"the notes do not follow the file's bars, so these were found from the notes: {count(len(bars), 'bar')} "
        f"of {meter}, with the music moved by {0 - origin:+.2f} quarter notes"
    )
    return Layout(origin, bars)


def _with_upbeat(bars: Bars) -> Bars:
    """Notation programs give an upbeat a time signature of its own."""
    if len(bars) > 2 and bars[0][0] < bars[1][0] and bars[1][1] == bars[2][1]:
        return [(bars[0][0], bars[1][1]), *bars[1:]]
    return bars


def _phase(notes: Sequence[Played], backing: Sequence[Played]) -> tuple[float, bool]:
    """Where in the file's quarter note the beat falls, and whether the file's own grid fits the notes too."""
    onsets = np.array([note.onset for note in notes])
    density = _around_the_beat(onsets, np.ones(len(notes)))
    straight, swung = (np.tile(density.reshape(parts, -1).sum(axis=0), parts) for parts in (4, 6))
    fit = swung if swung.max() > 1.1 * straight.max() else straight  # Six places catch more notes by chance.
    accents = _around_the_beat(np.array([note.onset for note in backing]), _accents(backing))
    phase = np.argmax(np.where(fit >= 0.9 * fit.max(), accents, 0)) / BINS
    misses = (onsets - phase + 0.5) % 1 - 0.5
    near = misses[np.abs(misses) < 2 * SPREAD]
    return float(phase + (np.median(near) if len(near) else 0)), bool(fit[0] >= 0.7 * fit.max())


def _around_the_beat(onsets: Floats, weights: Floats) -> Floats:
    """How much weight falls near each of the places in a quarter note."""
    places = np.arange(BINS) / BINS
    distances = (places[:, None] - places + 0.5) % 1 - 0.5
    histogram = np.bincount(np.round(onsets * BINS).astype(int) % BINS, weights, BINS)
    return np.exp(-((distances / SPREAD) ** 2) / 2) @ histogram


def _accents(notes: Sequence[Played]) -> Floats:
    """Long and low notes mark the beat. Each octave down counts double."""
    onsets, ends, pitches = np.array(notes).T
    return np.clip(ends - onsets, 0.25, 2) * 2 ** ((60 - pitches) / 12)


def _barlines_bear_weight(backing: Sequence[Played], bars: Bars, pulse: float) -> bool:
    """Whether they are not plainly lighter than other beats, and no place in the bar has far stronger accents."""
    starts = np.cumsum([0, *(float(length) for length, _ in bars)])
    onsets = np.array([note.onset for note in backing]) + 1 / 8
    places = (onsets - starts[np.searchsorted(starts, onsets, side="right") - 1]) * 4
    accents = np.bincount(places.astype(int), _accents(backing))
    weights = _weights(backing, pulse * np.arange(ceil(starts[-1] / pulse) + 1))
    return bool(accents[0] >= accents.max() / 3 and weights[(starts[:-1] / pulse).astype(int)].mean() > -PLAINLY_LIGHT)


def _weights(notes: Sequence[Played], beats: Floats) -> Floats:
    """How much each beat is like the start of a bar: by a new harmony, a new and low bass, and long notes."""
    chroma, bass = frames(notes, beats)
    total = np.cumsum(np.pad(chroma, ((5, 4), (0, 0))), axis=0)

    def novelty(span: int) -> Floats:
        earlier, now, later = (total[4 + step :][: len(chroma)] for step in (-span, 0, span))
        before, after = now - earlier, later - now
        norms = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
        return np.where(norms > 0, 1 - (before * after).sum(axis=1) / np.maximum(norms, 1e-9), 0)

    places = np.searchsorted(beats[1:], [note.onset + 1 / 8 for note in notes])
    on_beat = np.array([note.onset for note in notes]) - beats[places] < 1 / 8
    accents = np.zeros(len(beats))
    np.maximum.at(accents, places, np.sqrt(_accents(notes) * on_beat))  # One low note outweighs a chord above it.
    new_bass = (bass <= np.roll(bass, -1)) & (bass % 12 != np.roll(bass, 2) % 12)
    signs = novelty(2), novelty(4), accents[:-1], new_bass.astype(float)
    return _standardised(np.sum([_standardised(sign) for sign in signs], axis=0))


def _standardised(values: Floats) -> Floats:
    return (values - values.mean()) / (values.std() or 1)


def _downbeats(weights: Floats, beats: int) -> tuple[float, list[int]]:
    """The heaviest series of downbeats, from at or before the first beat to past the last, and its merit.

    Bars have `beats` beats, or at a cost fewer, as where a song adds half a bar.
    """
    best: dict[int, tuple[float, int | None]] = dict.fromkeys(range(1 - beats, 0), (0.0, None))
    for beat in range(len(weights) + beats):
        ways: list[tuple[float, int | None]] = [
            (best[beat - length][0] - ODD_BAR_COST * (length != beats) * (1 + length % 2 / 2), beat - length)
            for length in range(min(2, beats), beats + 2)
            if beat > 0 and -beats < beat - length < len(weights)
        ]
        merit, before = max(ways, default=(0.0, None))
        best[beat] = merit + (weights[beat] if beat < len(weights) else 0), before
    path = [max(range(len(weights), len(weights) + beats), key=lambda beat: best[beat][0])]
    while (before := best[path[-1]][1]) is not None:
        path.append(before)
    return best[path[0]][0], path[::-1]
