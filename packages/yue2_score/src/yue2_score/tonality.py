"""Telling the key from notes, each an onset and an end in quarter notes and a MIDI pitch."""

from collections.abc import Iterable

from yue2_score.pitch import SHARPS, key_on

# How much each semitone above the tonic speaks for a key: the tonic most, then its triad, then its scale.
MAJOR = (5, 0, 3, 0, 4, 2.5, 0, 4.5, 0, 3, 0, 2.5)
MINOR = (5, 0, 2.5, 4, 0, 3, 0, 4.5, 2.5, 0, 2.5, 0.5)

Notes = Iterable[tuple[float, float, int]]


def estimate_key(notes: Notes) -> str:
    """The key that best fits these (onset, end, MIDI pitch), timed in quarter notes. It is C if there are none."""
    lengths = _lengths(notes)
    fits = {
        key_on(tonic, minor): sum(weight * lengths[(tonic + step) % 12] for step, weight in enumerate(profile))
        for minor, profile in ((False, MAJOR), (True, MINOR))
        for tonic in range(12)
    }
    return max(fits, key=fits.__getitem__)


def share_in_scale(notes: Notes, key: str) -> float:
    lengths = _lengths(notes)
    return sum(lengths[7 * place % 12] for place in range(SHARPS[key] - 1, SHARPS[key] + 6)) / sum(lengths)


def _lengths(notes: Notes) -> list[float]:
    """How long each pitch class sounds. No one note counts for nothing, or for everything."""
    lengths = [0.0] * 12
    for onset, end, pitch in notes:
        lengths[pitch % 12] += min(max(end - onset, 0.25), 4)
    return lengths
