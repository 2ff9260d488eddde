"""Naming the chords that an accompaniment plays."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from yue2_score.chords import INTERVALS, nearest_suffix
from yue2_score.midi.beats import Bars
from yue2_score.midi.file import Played
from yue2_score.midi.frames import SILENT, frames
from yue2_score.midi.notes import strokes

HIGHEST_BASS = 52  # E3. A chord that lies higher is inverted for the hand's sake, and not for its bass.
LONGEST_REST = 4  # Quarter notes of silence from which on there is no chord.

# Broken chords are full of passing notes, so rarer qualities must earn their place.
HANDICAPS = {"": 0, "m": 0, "7": 0.06, "m7": 0.06, "maj7": 0.08, "sus4": 0.1, "sus2": 0.1, "dim": 0.08}
CANDIDATES = [(root, suffix) for suffix in HANDICAPS for root in range(12)]
BASS_ON_ROOT = 0.25
TUNE_WEIGHT = 0.25  # Enough to supply the third that a bare bass or fifth leaves open.
CHANGE_AT_BAR, CHANGE_AT_HALF, CHANGE_ELSEWHERE = 0.05, 0.15, 0.5


class Harmony(NamedTuple):
    """In pitch classes, since spelling needs the key."""

    root: int
    suffix: str
    bass: int | None


Changes = list[tuple[float, Harmony | None]]


def is_blocks(notes: Sequence[Played]) -> bool:
    """Whether nearly all of the notes are struck as whole chords."""
    struck = sum(len(stroke) for stroke in strokes(notes) if len({note.pitch % 12 for note in stroke}) >= 3)
    return struck >= 0.95 * len(notes)


def block_chords(notes: Sequence[Played], end: float) -> Changes:
    """A chord at each stroke of three or more pitch classes."""
    blocks = [stroke for stroke in strokes(notes) if len({note.pitch % 12 for note in stroke}) >= 3]
    changes: Changes = []
    for block, following in zip(blocks, [*(block[0].onset for block in blocks[1:]), end], strict=False):
        changes.append((block[0].onset, _named([note.pitch for note in block])))
        if following - (release := max(note.end for note in block)) >= LONGEST_REST:
            changes.append((release, None))
    return changes


def _named(pitches: list[int]) -> Harmony:
    """The chord that misses the fewest tones. Of two names for the same tones, such as C6 and Am7, the bass decides."""
    lowest = min(pitches)

    def fit(root: int) -> tuple[int, bool, int, Harmony]:
        intervals = {(pitch - root) % 12 for pitch in pitches}
        suffix = nearest_suffix(intervals)
        inverted = root != lowest % 12
        # A bass may be foreign to its chord, and a fifth may be left out.
        wrong = 2 * len(intervals ^ INTERVALS[suffix]) - (7 in INTERVALS[suffix] - intervals)
        bass = lowest % 12 if inverted and lowest <= HIGHEST_BASS else None
        return wrong, inverted, list(INTERVALS).index(suffix), Harmony(root, suffix, bass)

    return min(map(fit, {pitch % 12 for pitch in pitches}))[-1]


def broken_chords(notes: Sequence[Played], tune: Sequence[Played], bars: Bars) -> Changes:
    """The series of chords, at most one a beat, that explains the notes best and changes least off the barlines."""
    onsets, change_costs = zip(*_beats(bars), strict=True)
    edges = np.array([*onsets, float(sum(length for length, _ in bars))])
    chroma, bass = frames(notes, edges)
    chroma += TUNE_WEIGHT * frames(tune, edges)[0]
    tones = np.array([[(tone - root) % 12 in INTERVALS[suffix] for tone in range(12)] for root, suffix in CANDIDATES])
    chroma = np.sqrt(chroma)  # A doubled tone says little more than a single one.
    chroma /= np.maximum(np.linalg.norm(chroma, axis=1, keepdims=True), 1e-9)
    fits = chroma @ tones.T / np.sqrt(tones.sum(axis=1)) - [HANDICAPS[suffix] for _, suffix in CANDIDATES]
    # A bass that arpeggiates upwards says less than the low note that it starts from.
    firm = (bass <= np.roll(bass, 1) + 2) | (np.array(change_costs) < CHANGE_ELSEWHERE)
    fits += BASS_ON_ROOT * firm[:, None] * (bass[:, None] % 12 == [root for root, _ in CANDIDATES])
    fits[bass == SILENT] = 0

    totals, switches = np.zeros(len(CANDIDATES)), []
    for fit, cost in zip(fits, change_costs, strict=True):
        leader = int(totals.argmax())
        switches.append((leader, totals < totals[leader] - cost))
        totals = np.maximum(totals, totals[leader] - cost) + fit
    path = [int(totals.argmax())]
    for leader, switched in switches[:0:-1]:
        path.append(leader if switched[path[-1]] else path[-1])
    path.reverse()

    changes: Changes = []
    playing = None
    for beat, (onset, chosen) in enumerate(zip(onsets, path, strict=True)):
        if (bass[beat : beat + LONGEST_REST] == SILENT).all() and change_costs[beat] == CHANGE_AT_BAR:
            changes.append((onset, playing := None))
        elif chosen != playing and bass[beat] != SILENT:
            playing = chosen
            root, suffix = CANDIDATES[chosen]
            lowest = int(bass[beat])
            inverted = lowest <= HIGHEST_BASS and (lowest - root) % 12 in INTERVALS[suffix] - {0}
            changes.append((onset, Harmony(root, suffix, lowest % 12 if inverted else None)))
    return changes


def _beats(bars: Bars) -> Iterator[tuple[float, float]]:
    """Each beat's onset, and the cost of changing the chord there."""
    start = Fraction(0)
    for length, meter in bars:
        compound = meter and meter.denominator >= 8 and meter.numerator % 3 == 0
        beats = max(round(length / (1.5 if compound else 1)), 1)
        for beat in range(beats):
            cost = CHANGE_AT_BAR if beat == 0 else CHANGE_AT_HALF if 2 * beat == beats else CHANGE_ELSEWHERE
            yield float(start + length * beat / beats), cost
        start += length
