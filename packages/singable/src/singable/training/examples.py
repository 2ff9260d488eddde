"""Batches of paragraphs. One example is a whole batch of paragraphs of like length, so that little is padding."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from singable.lexicon import COMMA, is_mark, pieces_of
from singable.melody import MAX_PHRASE
from singable.prompts import MAX_LINES, Prompter
from singable.training.vocabulary import Importance
from singable.training.works import Line
from singable.words import STOP_WORDS, read_to_fit, syllables_in, words_of
from yue2_base.training.feed import Examples, Random

IGNORED = -100
Paragraph = Sequence[Line]
# How often the masks leave some words, or some lines. Mostly they leave nothing, as when lyrics are written.
LEAVE_WORDS, LEAVE_LINES = 0.4, 0.1
RELINEATE = 0.3


class Batch(NamedTuple):
    sources: Tensor  # (paragraphs, positions, fields)
    present: Tensor  # (paragraphs, positions)
    steps: Tensor  # (paragraphs, steps, fields)
    targets: Tensor  # (paragraphs, steps)
    attributes: Tensor  # (paragraphs, positions, heads): the classes of each note's syllable.


class Paragraphs(Examples):
    """Passages without notes are verse. `size` paragraphs make an example."""

    def __init__(self, passages: Sequence[Paragraph], prompter: Prompter, size: int) -> None:
        self.passages, self.prompter, self.size = passages, prompter, size
        self.importance = Importance([passage for passage in passages if passage[0].notes])

    def epoch(self, random: Random) -> list[list[Paragraph]]:
        paragraphs = [part for passage in self.passages for part in _cut(passage, random)]
        paragraphs = [paragraphs[index] for index in random.permutation(len(paragraphs))]
        paragraphs.sort(key=lambda lines: self.prompter.size([line.text for line in lines]))
        batches = [paragraphs[start : start + self.size] for start in range(0, len(paragraphs), self.size)]
        return [batches[index] for index in random.permutation(len(batches))]

    def make(self, item: list[Paragraph], random: Random) -> list[tuple[Tensor, ...]]:
        masking = random.random()  # One draw for all, since hints of one kind have like lengths.
        return [self._tensors(paragraph, _hints(paragraph, masking, random)) for paragraph in item]

    def collate(self, examples: list[list[tuple[Tensor, ...]]]) -> Batch:
        fields = zip(*(paragraph for example in examples for paragraph in example), strict=True)
        paddings = (0, 0, 0, IGNORED, IGNORED)
        return Batch(*(pad_sequence(list(x), True, padding) for x, padding in zip(fields, paddings, strict=True)))

    def _tensors(self, lines: Paragraph, hints: list[str]) -> tuple[Tensor, ...]:
        melody = [line.notes for line in lines if line.notes]
        lengths = [len(line.notes) or syllables_in(line.text) for line in lines]
        sources, places = self.prompter.sources(lengths, hints, melody)
        steps = self.prompter.steps([line.text for line in lines], places)
        targets = [IGNORED, *(step.token for step in steps[2:]), self.prompter.end]
        attributes = self._attributes(lines) if melody else []
        attributes = [(IGNORED,) * 3] * (len(sources) - len(attributes)) + attributes
        return tuple(map(torch.tensor, (sources, [True] * len(sources), steps, targets, attributes)))

    def _attributes(self, lines: Paragraph) -> list[tuple[int, int, int]]:
        classes, found = self.importance.classes(lines), []
        for line in lines:
            words = words_of(line.text)
            for word, reading in zip(words, read_to_fit(words, len(line.notes)), strict=True):
                importance = classes.get(word.text.lower(), int(word.is_important))
                found += [(syllable.stress, importance, syllable.vowel_length) for syllable in reading]
        return found


def _cut(passage: Paragraph, random: Random) -> list[Paragraph]:
    """A stanza stays whole if it can. A song has no stanzas, so it is cut anew in each epoch."""
    if passage[0].notes:
        cuts = [0]
        while cuts[-1] < len(passage):
            cuts.append(cuts[-1] + int(random.choice([2, 4, 4, 4, 6, MAX_LINES])))
    else:
        passage = _relineated(passage, random) if random.random() < RELINEATE else passage
        cuts = [*range(0, len(passage), MAX_LINES), len(passage)]
    return [passage[start:end] for start, end in pairwise(cuts)]


def _relineated(stanza: Paragraph, random: Random) -> Paragraph:
    """Cut at commas, or joined in pairs: tunes have shorter and longer phrases than verse has lines."""
    texts = [line.text for line in stanza]
    if random.random() < 0.7:
        parts = [part for text in texts for part in text.replace(f"{COMMA} ", f"{COMMA}\n").split("\n")]
    else:
        parts = [" ".join(texts[start : start + 2]) for start in range(0, len(texts), 2)]
    return list(map(Line, parts)) if all(0 < syllables_in(part) <= MAX_PHRASE for part in parts) else stanza


def _hints(lines: Paragraph, masking: float, random: Random) -> list[str]:
    if masking < LEAVE_LINES:
        return [line.text for line in lines if random.random() < 0.3]
    if masking > LEAVE_LINES + LEAVE_WORDS:
        return []
    words = [x for line in lines for x in pieces_of(line.text) if not is_mark(x) and x not in STOP_WORDS]
    return [words[index] for index in random.permutation(len(words))[: random.integers(1, 4)]]
