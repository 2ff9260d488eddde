"""Lyrics for a whole score: section by section, and line by line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from math import ceil
from pathlib import Path
from typing import Any, Self

import numpy as np

from singable.alignment import align
from singable.defaults import SHIPPED, TOPICAL
from singable.lyrics import role_of, sung_lines
from singable.melody import Phrase, phrases
from singable.prompts import MAX_LINES
from singable.search import Brief, Goal, Model, Search, Taste
from yue2_base import InputError, commands
from yue2_base.extras import require_extra
from yue2_score import Score

MAX_TOPIC_CHARACTERS = 500
NEARBY_LINES = 12
ALIKE = 0.5  # The share of two phrases' steps that makes them one tune.


@dataclass
class Slot:
    """A phrase, and its words once it has some."""

    notes: Phrase
    text: str = ""


@dataclass(frozen=True)
class Lyricist:
    model: Model
    takes_topics: bool
    taste: Taste = Taste()  # noqa: RUF009  It is frozen.

    @classmethod
    def from_pretrained(
        cls, name: str | Path = SHIPPED, *, device: str = "auto", progress: bool = True, **hub: Any
    ) -> Self:
        """Our adapter, one from `singable train`, or any instruction-tuned model: a folder or a Hub repo.

        `hub` goes to the download, as in `local_files_only=True`.
        """
        require_extra("writing lyrics", ["torch", "transformers"], "singable", "write")
        from singable import adapted, adapter
        from yue2_base.devices import choose_device

        chosen, checkpoint = choose_device(device), adapter.find(name, progress, **hub)
        if adapter.is_adapter(checkpoint):
            hub.pop("revision", None)  # It was the adapter's.
            return cls(adapted.Adapted(adapter.Adapter.read(checkpoint), chosen, progress, **hub), False)
        from singable import instructed

        return cls(instructed.Instructed(checkpoint.folder, chosen), True, instructed.TASTE)

    def write(
        self, score: Score, *, about: str | None = None, keep: str | None = None, seed: int = 0, progress: bool = False
    ) -> str:
        """English lyrics with section tags: a line for each phrase, and a syllable for each note.

        `keep` is lyrics for this score. They stay as they are, but for lines that are just "?" and phrases that they
        leave without words.
        """
        about, slots = topic(about), slots_of(score, keep)
        if about and not self.takes_topics:
            raise InputError(f"a topic needs an instruction-tuned model, such as {TOPICAL}; this one reads only notes")
        if seed < 0:
            raise InputError("the seed cannot be negative")
        labels = {-1: "verse"} | {place: section.label for place, section in enumerate(score.sections)}
        sections = {place: list(run) for place, run in groupby(slots, lambda slot: slot.notes.section)}
        random, choruses, written = np.random.default_rng(seed), list[list[Slot]](), list[str]()
        with self.model.at_work(), commands.progress("write", len(slots), "lines", progress) as advance:
            for place, section in sections.items():
                is_chorus = role_of(labels[place]) == "chorus"
                for play in _plays(section) if is_chorus else [section]:
                    echoes = _repeat(play, choruses if is_chorus else [])
                    for part in _paragraphs(len(play)):
                        brief = Brief([slot.notes for slot in play[part]], labels[place], about)
                        lines = self.lines(brief, random, [slot.text for slot in play[part]], echoes[part], written)
                        for slot, line in zip(play[part], lines, strict=True):
                            slot.text = line
                            written.append(line)
                            advance(1)
                    choruses += [play] * is_chorus
        return "\n\n".join(
            "\n".join([f"[{label.title()}]", *(slot.text for slot in sections.get(place, ()))])
            for place, label in labels.items()
            if place >= 0 or place in sections
        )

    def lines(
        self,
        brief: Brief,
        random: np.random.Generator,
        kept: Sequence[str] = (),
        echoes: Sequence[str] = (),
        before: Sequence[str] = (),
    ) -> Iterator[str]:
        """One paragraph. `kept` and `echoes` have a text, or an empty one, for each line."""
        blank = [""] * len(brief.melody)
        lines, echoes, nearby, paragraph = list(kept or blank), echoes or blank, before[-NEARBY_LINES:], None
        for place, notes in enumerate(brief.melody):
            if not lines[place]:
                hints = [echo for echo, line in zip(echoes, lines, strict=True) if echo and not line]
                paragraph = paragraph or self.model.begin(brief._replace(hints=hints))
                is_last = place == len(lines) - 1
                goal = Goal(notes, [*nearby, *lines], _rhyme_partner(lines, place), echoes[place], is_last)
                search = Search(self.model.lexicon(brief.about), goal, self.taste, random)
                lines[place] = search.line(paragraph, lines[:place])
            yield lines[place]


def topic(about: str | None) -> str:
    if len(about := " ".join((about or "").split())) > MAX_TOPIC_CHARACTERS:
        raise InputError(f"the topic has {len(about):,} characters; the limit is {MAX_TOPIC_CHARACTERS}")
    return about


def slots_of(score: Score, keep: str | None) -> list[Slot]:
    if not (keep and keep.strip()):
        return list(map(Slot, phrases(score)))
    slots = []
    for line, notes in align(score, sung_lines(keep)):
        if line and line.words and not notes:
            raise InputError(f'the score has no phrase left for the kept line "{line.text}"; see `singable check`')
        if notes:
            slots.append(Slot(notes, line.text if line and line.words else ""))
    return slots


def _paragraphs(lines: int) -> list[slice]:
    """Of like and even length."""
    size = 2 * ceil(lines / ceil(lines / MAX_LINES) / 2)
    return [slice(start, start + size) for start in range(0, lines, size)]


def _rhyme_partner(lines: Sequence[str], place: int) -> str:
    """A quatrain's second and fourth lines rhyme, and so do two that are left over."""
    first = place - place % 4
    pair = (first + 1, first + 3) if first + 3 < len(lines) else (len(lines) - 2, len(lines) - 1)
    return lines[sum(pair) - place] if place in pair and pair[0] >= 0 else ""


def _plays(section: list[Slot]) -> list[list[Slot]]:
    """A score holds a chorus that is sung twice in a row as one section."""
    steps = [_steps(slot.notes) for slot in section]
    sizes = (size for size in range(len(steps) // 2, 1, -1) if steps == steps[:size] * (len(steps) // size))
    size = next(sizes, len(steps))
    return [section[start : start + size] for start in range(0, len(steps), size)]


def _repeat(section: list[Slot], choruses: Sequence[list[Slot]]) -> list[str]:
    """Give each open phrase the words of its like in an earlier chorus. Where those do not fit, return them to echo."""
    echoes = []
    for place, slot in enumerate(section):
        likes = [
            (likeness + 0.3 * (len(other.notes) == len(slot.notes)) + 0.25 * (at == place), -at, other)
            for chorus in choruses
            for at, other in enumerate(chorus)
            if (likeness := SequenceMatcher(None, _steps(slot.notes), _steps(other.notes)).ratio()) >= ALIKE
            or at == place
        ]
        like = max(likes, key=lambda each: each[:2])[-1] if likes and not slot.text else Slot(Phrase())
        if len(like.notes) == len(slot.notes):
            slot.text = like.text
        echoes.append("" if slot.text else like.text)
    return echoes


def _steps(phrase: Phrase) -> list[tuple[int, float]]:
    """In pitch and time, which a change of key leaves alone."""
    return [(after.pitch - note.pitch, after.onset - note.onset) for note, after in pairwise(phrase)]
