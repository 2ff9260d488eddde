"""The words under a score's notes, as a YuE2 request's lyrics."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from yue2_score.events import Note

if TYPE_CHECKING:
    from yue2_score.score import Score

UNSPACED = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"  # Chinese and Japanese.
LINE_REST_QUARTERS = 1
LONGEST_LINE = 16  # Syllables, where the score does not say how its lines run.


def text(score: Score) -> str:
    blocks = {index: [f"[{section.label.title()}]"] for index, section in enumerate(score.sections)}
    starts, index = [section.onset for section in score.sections], -1
    lines = list(_lines(score.vocal))
    for line in lines:
        # By its middle, since a line often starts with an upbeat in the section before.
        while index + 1 < len(starts) and starts[index + 1] <= line[len(line) // 2].onset:
            index += 1
        blocks.setdefault(index, []).append(_spelled(line))
    return "\n\n".join("\n".join(blocks[index]) for index in sorted(blocks)) if lines else ""


def joined(earlier: str, later: str) -> str:
    """Two syllables that share a note."""
    return (earlier[:-1] if earlier.endswith("-") else earlier and f"{earlier.strip()} ") + later


def _lines(notes: Sequence[Note]) -> Iterator[list[Note]]:
    """Unless the score marks them, lines end at a rest, or where punctuation is followed by a capital."""
    sung = [note for note in notes if note.lyric]
    are_marked = any(note.lyric.endswith("\n") for note in sung)
    rested = {after.onset for note, after in pairwise(notes) if after.onset - note.end >= LINE_REST_QUARTERS}
    line: list[Note] = []
    for note, after in zip(sung, [*sung[1:], None], strict=False):
        line.append(note)
        pauses = after and (after.onset in rested or (_is_punctuated(note) and not after.lyric[0].islower()))
        if not after or (_ends_word(note) and (note.lyric.endswith("\n") if are_marked else pauses)):
            yield from [line] if are_marked else _divided(line)
            line = []


def _divided(line: list[Note]) -> list[list[Note]]:
    """At the word that is held longest, which many lead sheets leave as the only sign of a line's end."""

    def pause(cut: int) -> tuple[float, int]:
        note, after = line[cut - 1 : cut + 1]
        signs = 1 + _is_punctuated(note) + after.lyric[0].isupper()
        return float(after.onset - note.onset) * signs, -abs(2 * cut - len(line))

    margin = max(4, len(line) // 5)
    cuts = [cut for cut in range(margin, len(line) - margin + 1) if _ends_word(line[cut - 1])]
    if len(line) <= LONGEST_LINE or not cuts:
        return [line]
    cut = max(cuts, key=pause)
    return _divided(line[:cut]) + _divided(line[cut:])


def _is_punctuated(note: Note) -> bool:
    return bool(re.search(r"[.,;:!?，。！？]\W*$", note.lyric[-8:]))


def _ends_word(note: Note) -> bool:
    return not note.lyric.rstrip().endswith("-")


def _spelled(line: list[Note]) -> str:
    syllables = (note.lyric.strip() for note in line)
    words = "".join(syllable[:-1] if syllable.endswith("-") else f"{syllable} " for syllable in syllables).strip()
    return re.sub(f"(?<={UNSPACED}) (?={UNSPACED})", "", words)
