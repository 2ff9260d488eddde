"""Choosing a tune, voice, part or track by the number or name that the user gave, or by its own name."""

import re
from collections.abc import Sequence

from yue2_score.errors import ScoreError, first_few

VOCAL_NAME, INSTRUMENTAL_NAME = "Vocal Melody", "Ins Melody"  # In the files that we write.
MELODY_NAME = re.compile(
    r"(?i)melod|vocal|voice|voix|\bvoce|\bvox\b|\bsing|sopran|\btune\b|gesang|\bchant|\bcanto|旋律|人声|メロ|ボーカル"
)
LEAD_NAME = re.compile(r"(?i)\blead\b")


def choose(wanted: int | str, names: Sequence[str], kind: str) -> int:
    """The index of a number from 1, of a name in any letter case, or of the only name that contains the text."""
    text = str(wanted).strip().casefold()
    folded = [name.strip().casefold() for name in names]
    if text.isdecimal() and len(text) < 9 and 1 <= int(text) <= len(names):
        return int(text) - 1
    if text in folded:
        return folded.index(text)
    if not text.isdecimal() and len(found := [index for index, name in enumerate(folded) if text in name]) == 1:
        return found[0]
    raise ScoreError(f"{wanted!r:.40} does not name one {kind}; there are {listing(names)}")


def is_melody_name(name: str) -> bool:
    return bool(MELODY_NAME.search(name) or LEAD_NAME.search(name))


def listing(names: Sequence[str]) -> str:
    return first_few(numbered(names), 12) or "none"


def numbered(names: Sequence[str]) -> list[str]:
    return [f"{number} {name!r:.40}" if name else str(number) for number, name in enumerate(names, 1)]
