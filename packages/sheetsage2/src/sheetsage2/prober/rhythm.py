"""Rhythm is decoded first: beats that keep their tempo, and then each beat's place in its bar."""

import numpy as np

from sheetsage2.labels import Count
from sheetsage2.prober.config import METERS
from sheetsage2.prober.viterbi import Floats, Integers, viterbi
from sheetsage2.vocabulary import STEPS_PER_BEAT

SHORTEST_BEAT, LONGEST_BEAT = 0.15, 1.5  # Seconds. In 6/8 a beat is an eighth note.
TEMPO_WOBBLE, TEMPO_STIFFNESS = 0.08, 3.0  # A change of 2% from beat to beat costs 0.2, and a doubling costs 13.
UNHEARD_BEAT = -2.0  # The least that a beat earns, so that the pulse goes on through a break.
METER_CHANGE = -8.0

PLACES = [Count(number, meter) for meter in METERS for number in range(1, meter.numerator + 1)]


def decode_beats(logits: Floats, rate: float) -> Integers:
    """(ticks,) beat logits at `rate` → the ticks of the beats. A state is the time from one beat to the next."""
    periods = np.arange(round(SHORTEST_BEAT * rate), round(LONGEST_BEAT * rate) + 1)
    change = np.log(periods[:, None] / periods)
    continuity = -TEMPO_STIFFNESS * np.log1p((change / TEMPO_WOBBLE) ** 2)
    ticks, _ = viterbi(np.maximum(logits, UNHEARD_BEAT)[:, None], continuity, periods)
    heard = np.flatnonzero(logits[ticks] > UNHEARD_BEAT)  # The pulse does not reach into the silence at either end.
    return ticks[heard[0] : heard[-1] + 1] if len(heard) else ticks[:0]


def decode_bars(downbeats: Floats, meters: Floats) -> list[Count]:
    """(beats,) downbeat logits and (beats, meters) logits → each beat's number in its bar, and the bar's meter."""
    scores = np.stack([meters[:, METERS.index(meter)] + downbeats * (number == 1) for number, meter in PLACES], axis=1)
    transitions = np.array([[_counting(place, following) for following in PLACES] for place in PLACES])
    return [PLACES[state] for state in viterbi(scores, transitions)[1]]


def subdivided(beats: Floats) -> Floats:
    """Two beats or more → the edges of four steps for each. The last beat lasts as long as the one before."""
    closed = np.append(beats, 2 * beats[-1] - beats[-2])
    return np.interp(np.arange(len(beats) * STEPS_PER_BEAT + 1) / STEPS_PER_BEAT, np.arange(len(closed)), closed)


def _counting(place: Count, following: Count) -> float:
    """Beats count on, and the meter changes only at a barline."""
    if following.number != place.number % place.meter.numerator + 1:
        return -np.inf
    if following.meter == place.meter:
        return 0.0
    return METER_CHANGE if following.number == 1 else -np.inf
