"""How a word's stresses lie on its notes."""

from collections.abc import Sequence

from singable.melody import Phrase, Sung
from singable.words import LEANING, PRIMARY, STOP_WORDS, UNSTRESSED, Reading


def clashes(reading: Reading, notes: Sequence[Sung]) -> bool:
    """Whether the metre would move its stress, as in "ba-BY": an unstressed neighbour has the stronger beat."""
    beats = [(syllable.stress, note.beat) for syllable, note in zip(reading, notes, strict=True)]
    return any(
        stress == PRIMARY and other == UNSTRESSED and other_beat > beat
        for place, (stress, beat) in enumerate(beats)
        for other, other_beat in beats[max(0, place - 1) : place + 2]
    )


def strain(word: str, reading: Reading, phrase: Phrase, start: int) -> float:
    """About 1 for each light syllable on a strong note, and less for a heavy one on a weak note."""
    total = 0.0
    for syllable, strength in zip(reading, phrase.strengths[start:], strict=False):
        if syllable.stress == UNSTRESSED or (len(reading) == 1 and word in LEANING):
            total += strength
        elif syllable.stress == PRIMARY and word not in STOP_WORDS:
            total += 0.5 * (strength == 0)
    return total


def weight(word: str, reading: Reading, phrase: Phrase, start: int) -> float:
    """For a word that carries meaning: a half, and more if it has a long note or a peak."""
    span = slice(start, start + len(reading))
    return 0 if word in STOP_WORDS else 0.5 + any(phrase.long_notes()[span]) + 0.5 * any(phrase.peaks()[span])
