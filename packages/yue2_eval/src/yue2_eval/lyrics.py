"""Phoneme and character error rates (PER, CER) of a transcript against the lyrics.

Both texts are treated alike. Section tags, punctuation, spaces and letter case count for nothing. A rate is the
unit-cost edit distance over the reference's length, and so can exceed 1. A system's rate is the micro average: all
edits over all reference tokens.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from yue2_base import InputError
from yue2_eval.phonemes import is_spoken, pronounce

SECTION_NAMES = r"intro|verse|(pre|post)?[ -]?chorus|refrain|bridge|interlude|outro|前奏|主歌|副歌|桥段|间奏|尾奏"
# Round brackets also hold backing vocals, so there a tag is known by its name and by having a line to itself.
SECTION_TAG = re.compile(rf"\[[^\[\]]*\]|【[^【】]*】|^[\s(\ufeff]*({SECTION_NAMES})[\s\d):]*$")


class Errors(NamedTuple):
    edits: int
    tokens: int  # Of the reference.

    @property
    def rate(self) -> float:
        if not self.tokens:
            raise InputError("there are no lyrics to compare with")
        return self.edits / self.tokens


def phonemes(text: str) -> list[str]:
    """ARPAbet with stress for English, and initials and finals with tones for Chinese."""
    return pronounce(_normalised(text))


def characters(text: str) -> list[str]:
    """The letters and digits, of any script."""
    return list(filter(is_spoken, _normalised(text)))


UNITS: dict[str, Callable[[str], list[str]]] = {"per": phonemes, "cer": characters}


def errors(reference: Sequence[str], estimate: Sequence[str]) -> Errors:
    return Errors(Levenshtein.distance(reference, estimate), len(reference))


def phoneme_error_rate(lyrics: str, transcript: str) -> float:
    return errors(phonemes(lyrics), phonemes(transcript)).rate


def character_error_rate(lyrics: str, transcript: str) -> float:
    return errors(characters(lyrics), characters(transcript)).rate


def evaluate(lyrics: str, transcript: str) -> dict[str, float]:
    """Both rates, each with the two counts that a micro average needs."""
    scores: dict[str, float] = {}
    for name, tokens in UNITS.items():
        found = errors(tokens(lyrics), tokens(transcript))
        scores |= {name: found.rate, f"{name}_edits": found.edits, f"{name}_tokens": found.tokens}
    return scores


def _normalised(text: str) -> str:
    lines = unicodedata.normalize("NFKC", text).casefold().splitlines()
    return "\n".join(SECTION_TAG.sub(" ", line) for line in lines)
