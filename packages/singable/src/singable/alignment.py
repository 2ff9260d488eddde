"""Which notes each line of given lyrics is sung to."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from singable.lyrics import Line, role_of
from singable.melody import CUT_COST, Phrase, pauses, phrases
from singable.words import syllable_range
from yue2_score import Score

LONGEST_LINE = 32  # Notes.
# Costs. Holding a syllable over two notes is usual; squeezing two onto one is not.
SPARE_NOTE, SPARE_SYLLABLE, NEW_CUT, WORST_CUT = 0.5, 0.9, 1.0, 4.0
WORDLESS_RUN, WORDLESS_NOTE, UNSUNG_LINE, UNSUNG_SYLLABLE = 4.0, 0.3, 2.0, 0.5
WRONG_SECTION = 3.0


class Pair(NamedTuple):
    """A phrase may have no line, and a line no notes."""

    line: Line | None
    notes: Phrase


def align(score: Score, lines: Sequence[Line]) -> list[Pair]:
    """In order. Phrases are joined or divided at the melody's pauses, where that suits the lines much better."""
    melody = phrases(score)
    if len(melody) == len(lines) and sum(map(_fits, lines, melody)) >= 0.75 * len(lines):
        return list(map(Pair, lines, melody))
    notes = [note for phrase in melody for note in phrase]
    cuts = list(accumulate(map(len, melody), initial=0))

    def wordless(start: int, end: int) -> list[Pair]:
        edges = sorted({start, end, *(cut for cut in cuts if start < cut < end)})
        return [Pair(None, Phrase(notes[first:last])) for first, last in pairwise(edges)]

    pairs, sung = [], 0
    for line, (start, end) in zip(lines, _cheapest_spans(score, melody, lines), strict=True):
        pairs += [*wordless(sung, start), Pair(line, Phrase(notes[start:end]))]
        sung = end
    return pairs + wordless(sung, len(notes))


def _fits(line: Line, phrase: Phrase) -> bool:
    fewest, most = syllable_range(line.words)
    return not line.words or fewest <= len(phrase) <= most


def _cheapest_spans(score: Score, melody: Sequence[Phrase], lines: Sequence[Line]) -> list[tuple[int, int]]:
    """Dynamic programming over (lines placed, notes used). Arrays are (notes in the line, the line's end)."""
    notes = [note for phrase in melody for note in phrase]
    ends, sizes = np.arange(len(notes) + 1), np.arange(1, LONGEST_LINE + 1)[:, None]
    starts = (ends - sizes).clip(0)
    is_cut = np.isin(ends, list(accumulate(map(len, melody), initial=0)))
    gain = np.array(pauses(notes)) - CUT_COST
    crossed = np.cumsum(np.where(is_cut, gain.clip(0), 0))
    phrasing = np.where(is_cut, 0, (NEW_CUT - gain).clip(0, WORST_CUT)) + crossed[ends - 1] - crossed[starts]
    phrasing[sizes > ends] = np.inf
    named = [role_of(section.label) for section in score.sections] + [""]
    roles = np.array([named[note.section] for note in notes] + [""])[(starts + ends) // 2]
    misplaced = {
        role: WRONG_SECTION * ((roles != role) & (roles != "") & (role != "")) for role in {x.role for x in lines}
    }

    cost, choices = np.where(ends == 0, 0, np.inf), []
    for place, line in enumerate(lines):
        # Before the line, whole phrases may go without words.
        left = cost - WORDLESS_NOTE * ends
        least = np.minimum.accumulate(left)
        resumed = np.where(is_cut, least + WORDLESS_NOTE * ends + WORDLESS_RUN, np.inf)
        before = np.where(resumed < cost, np.maximum.accumulate(np.where(left == least, ends, 0)), ends)
        fewest, most = syllable_range(line.words) if line.words else (1, LONGEST_LINE)
        misfit = SPARE_NOTE * (sizes - most).clip(0) + SPARE_SYLLABLE * (fewest - sizes).clip(0)
        if not line.words:  # A gap stands for one phrase, of any length.
            misfit = NEW_CUT * (np.cumsum(is_cut)[ends - 1] - np.cumsum(is_cut)[starts])
        sung = np.minimum(cost, resumed)[starts] + phrasing + misfit + misplaced[line.role]
        lateness = 1e-6 * place  # Of equal lines, the last are left over.
        unsung = cost + UNSUNG_LINE + UNSUNG_SYLLABLE * fewest - lateness
        options = np.vstack([unsung, sung])
        cost = options.min(0)
        choices.append((options.argmin(0).astype(np.int8), before.astype(np.int16)))

    end, spans = int((cost - WORDLESS_NOTE * ends).argmin()), []
    for size, before in reversed(choices):
        spans.append((start := end - int(size[end]), end))
        end = int(before[start]) if start < end else end
    return spans[::-1]
