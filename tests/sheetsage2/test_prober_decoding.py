"""The Prober's decoders find known music in noisy activations."""

from itertools import pairwise, product

import numpy as np
import pytest

from sheetsage2.annotations import Interval, PlayedNote
from sheetsage2.labels import Count
from sheetsage2.prober.config import METERS, REST
from sheetsage2.prober.decoding import StructuredDecoder
from sheetsage2.prober.rhythm import decode_bars, decode_beats
from sheetsage2.prober.viterbi import viterbi
from sheetsage2.vocabulary import CHORDS, KEYS, STRUCTURES
from yue2_base import InputError
from yue2_score import Meter

COMMON = Meter(4, 4)


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def peaks(rng, ticks, length):
    """Logits that are about 4 at these ticks and −4 three ticks away."""
    distance = np.abs(np.arange(length)[:, None] - ticks).min(axis=1)
    return 4 - 8 * np.minimum(distance / 3, 1) + rng.normal(0, 0.7, length)


def favouring(rng, labels, classes, margin):
    return margin * np.eye(classes)[labels] + rng.normal(0, 1, (len(labels), classes))


def counted(meters):
    return [Count(number + 1, meter) for meter in meters for number in range(meter.numerator)]


def steady(bars):
    """Bars of 4/4 that last 48 frames: three for each step."""
    return StructuredDecoder(np.arange(4 * bars) * 0.48, counted([COMMON] * bars), 48 * bars, 25.0)


def spans(edges, labels, seconds):
    return [
        Interval(round(a * seconds, 4), round(b * seconds, 4), x)
        for (a, b), x in zip(pairwise(edges), labels, strict=True)
    ]


def test_viterbi_finds_the_best_of_all_paths(rng):
    scores, transitions, durations = rng.normal(size=(9, 3)), rng.normal(size=(3, 3)), np.array([2, 3, 4])

    def paths():
        for states in product(range(3), repeat=6):  # The first began before step 0.
            for first in range(-durations[states[0]], 0):
                steps = first + np.cumsum(durations[list(states[:-1])])
                entered = [(step, *pair) for step, pair in zip(steps, pairwise(states), strict=True) if step < 9]
                total = sum(scores[step, state] + transitions[before, state] for step, before, state in entered)
                yield total, [(step, state) for step, _, state in entered]

    assert list(zip(*viterbi(scores, transitions, durations), strict=True)) == max(paths())[1]


@pytest.mark.parametrize(("first", "last"), [(50, 50), (70, 45), (18, 24), (110, 135)])
def test_beats_follow_a_drifting_tempo_past_missing_and_false_peaks(rng, first, last):
    ticks = 200 + np.cumsum(np.linspace(first, last, 24)).round().astype(int)
    false = (ticks[[3, 9, 19]] + ticks[[4, 10, 20]]) // 2
    logits = peaks(rng, np.append(np.delete(ticks, [6, 13, 14]), false), ticks[-1] + 300)
    found = decode_beats(np.where(logits < 0, logits - 2, logits), 100)
    assert len(found) == len(ticks)
    assert np.abs(np.delete(found - ticks, [6, 13, 14])).max() <= 1
    assert np.abs(found - ticks).max() <= 0.1 * first


def test_beats_follow_a_sudden_change_of_tempo(rng):
    ticks = np.cumsum([60] * 12 + [37] * 16)
    assert np.abs(decode_beats(peaks(rng, ticks, ticks[-1] + 9), 100) - ticks).max() <= 1


@pytest.mark.parametrize("meter", METERS, ids=str)
def test_bars_keep_their_meter_and_pickup_through_wrong_downbeats(rng, meter):
    counts = counted([meter] * 12)[meter.numerator - 1 :]
    downbeats = np.array([3.0 if count.number == 1 else -3.0 for count in counts])
    downbeats[rng.choice(len(counts), 3, replace=False)] *= -1
    meters = favouring(rng, [METERS.index(meter)] * len(counts), len(METERS), 2)
    assert decode_bars(downbeats, meters) == counts


def test_the_meter_changes_at_a_barline(rng):
    counts = counted([COMMON] * 6 + [Meter(2, 4)] + [COMMON] * 6 + [Meter(6, 8)] * 4)
    downbeats = np.array([4.0 if count.number == 1 else -4.0 for count in counts]) + rng.normal(0, 1, len(counts))
    meters = favouring(rng, [METERS.index(count.meter) for count in counts], len(METERS), 4)
    assert decode_bars(downbeats, meters) == counts


def test_no_pulse_gives_no_grid():
    with pytest.raises(InputError, match="fewer than two beats"):
        StructuredDecoder.from_rhythm({"beat": np.full(400, -6.0)}, 25)


def test_chords_are_found_where_most_frames_are_wrong(rng):
    edges, labels = [0, 8, 12, 19, 24, 32], rng.choice(len(CHORDS), 5, replace=False)  # In half beats.
    truth = np.repeat(labels, 6 * np.diff(edges))
    logits = favouring(rng, truth, len(CHORDS), 2.7)
    assert (logits.argmax(axis=1) == truth).mean() < 0.5
    assert steady(4).chords(logits) == spans(edges, [CHORDS[label] for label in labels], 0.24)


def test_a_key_outlasts_a_stray_bar_but_not_a_modulation(rng):
    logits = favouring(rng, np.repeat([7, 2, 7, 21], 48 * np.array([4, 1, 5, 6])), len(KEYS), 2)
    assert steady(16).keys(logits) == spans([0, 10, 16], ["G:major", "A:minor"], 1.92)


def test_a_boundary_parts_two_sections_of_one_name(rng):
    names = ["intro", "verse", "verse", "chorus"]
    logits = favouring(rng, np.repeat([STRUCTURES.index(name) for name in names], 4 * 48), len(STRUCTURES), 2)
    boundaries = peaks(rng, np.array([4, 8]) * 48, 16 * 48)  # The third is missed.
    assert steady(16).sections(logits, boundaries) == spans([0, 4, 8, 12, 16], names, 1.92)


def test_notes_keep_their_repeats_and_rests_and_lose_their_slips(rng):
    edges, pitches = np.array([0, 4, 8, 9, 12, 16, 26, 32]), [REST, 60, 60, 67, REST, 72, 71]
    truth = np.repeat(pitches, np.diff(edges))
    logits = favouring(rng, truth, REST + 1, 8)
    logits[20, [72, 60]] = 6, 8  # An octave slip.
    onsets = np.where(np.isin(np.arange(32), edges) & (truth != REST), 4, -4) + rng.normal(0, 1, 32)
    notes = [PlayedNote(*span, 1) for span in spans(edges, pitches, 0.12) if span.label != REST]
    assert steady(2).notes(logits, onsets, 1) == notes
