"""Constrained decoding: a beam search for one line, which can only spell whole words up to the exact syllable count.

Each draft walks the lexicon's trees. A word is offered only if it fits the syllables that are left, and the line's end
only when none are. A one-syllable word always fits, so no draft gets stuck. All else is a preference, in nats.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from singable.lexicon import COMMA, Lexicon, Node, cased, is_mark, pieces_of
from singable.melody import Phrase
from singable.stress import clashes, strain, weight
from singable.words import STOP_WORDS, rhyme_of

LogProbabilities = NDArray[np.float32]  # (drafts, vocabulary), of the next token.


class Brief(NamedTuple):
    """What a model is told of a paragraph."""

    melody: Sequence[Phrase]
    label: str = "verse"
    about: str = ""
    hints: Sequence[str] = ()  # Words or lines to work in.


class Paragraph(Protocol):
    """A model at work on one paragraph."""

    def start(self, lines: Sequence[str]) -> LogProbabilities:
        """Begin the line after these, with one draft."""

    def advance(self, drafts: Sequence[Draft]) -> LogProbabilities:
        """Each of these has added its `token` to the draft in that `row` of the last result."""


class Model(Protocol):
    def at_work(self) -> AbstractContextManager[None]: ...
    def lexicon(self, about: str = "") -> Lexicon: ...
    def begin(self, brief: Brief) -> Paragraph: ...


@dataclass(frozen=True)
class Taste:
    beams: int = 8
    tries: int = 6  # Tokens that are drawn for each draft.
    whim: float = 0.5  # The spread of a random liking for each token, which lasts a line.
    pace: float = 2.5  # What a syllable usually costs, so that drafts of unlike progress can be compared.
    clash: float = 4.0
    strain: float = 0.3
    weight: float = 1.2  # Left alone, a search fills lines with "it was" and "of the".
    brevity: float = 0.8  # For each further syllable of a word, or "anything" would be the cheapest three.
    rhyme: float = 3.5
    repeat: float = 2.0
    echo: float = 3.0
    loose_end: float = 3.0


class Goal(NamedTuple):
    notes: Phrase
    others: Sequence[str] = ()  # Nearby lines, which it should not repeat.
    rhyme: str = ""  # A line to rhyme with.
    echo: str = ""  # A line to stay close to.
    is_last: bool = False


class Draft(NamedTuple):
    node: Node  # Where it is in the word or mark that it is spelling.
    pieces: tuple[str, ...] = ()  # The words and marks before that,
    before: int = 0  # and their syllables.
    score: float = 0.0  # Of all its tokens and those pieces.
    row: int = 0
    token: int = 0

    @property
    def sung(self) -> int:
        return self.before + len(self.node.syllables)


class Search:
    def __init__(self, lexicon: Lexicon, goal: Goal, taste: Taste, random: np.random.Generator) -> None:
        self.lexicon, self.goal, self.taste, self.random = lexicon, goal, taste, random
        self.length, self.echoed = len(goal.notes), set(_words(pieces_of(goal.echo)))
        others = [_words(pieces_of(line)) for line in goal.others]
        self.used = Counter(word for line in others for word in line if word not in STOP_WORDS)
        self.used_pairs = Counter(pair for line in others for pair in pairwise(["", *line]))
        (self.rhymed,) = _words(pieces_of(goal.rhyme))[-1:] or [""]
        self.rhymes = lexicon.rhymes(rhyme_of(self.rhymed))
        self.lie = cache(self._lie)

    def line(self, paragraph: Paragraph, earlier: Sequence[str]) -> str:
        chances = paragraph.start(earlier)
        whims = self.taste.whim * self.random.standard_normal(chances.shape[1], np.float32)
        drafts, whole = [Draft(self.lexicon.opening)], list[Draft]()
        while drafts:
            grown = [new for row, draft in enumerate(drafts) for new in self._grown(draft, row, chances[row] + whims)]
            whole += [draft for draft in grown if draft.node.ends_line]
            drafts = sorted((x for x in grown if not x.node.ends_line), key=self._promise, reverse=True)
            best = max(map(self._promise, whole), default=-np.inf)
            drafts = [draft for draft in drafts[: self.taste.beams] if self._promise(draft) > best - self.taste.pace]
            if drafts:
                chances = paragraph.advance(drafts)
        chosen = max(whole, key=self._promise)
        text = "".join(x if is_mark(x) else f" {cased(x)}" for x in (*chosen.pieces, chosen.node.text or "")).strip()
        return text[0].upper() + text[1:]

    def options(self, draft: Draft) -> Iterator[tuple[Draft, int]]:
        """The constraint: the draft with its word going on, and with that word done, each with the syllables left."""
        yield draft, self.length - draft.before
        if draft.node.text is not None and draft.node.needs <= self.length - draft.before:
            left = self.length - draft.sung
            yield self.done(draft, self.lexicon.after(draft.node) if left else self.lexicon.endings), left

    def done(self, draft: Draft, root: Node) -> Draft:
        return Draft(root, (*draft.pieces, draft.node.text or ""), draft.sung, draft.score + self._merit(draft))

    def _grown(self, draft: Draft, row: int, chances: NDArray[np.float32]) -> Iterator[Draft]:
        """A few continuations, drawn without replacement. A rhyme is seldom drawn, so the likeliest is always tried."""
        ways = [(base, base.node.tokens_within(left)) for base, left in self.options(draft)]
        tokens = np.concatenate([some for _, some in ways])
        likely = np.nan_to_num(chances[tokens], nan=-1e4, neginf=-1e4)
        keys = likely - np.log(self.random.standard_exponential(len(tokens), np.float32) + 1e-20)
        keys += self.taste.weight * self.lexicon.is_important[tokens]
        last, rhymes = ways[-1][0], self.rhymes.get(self.length - draft.sung)
        if rhymes and last.node in (self.lexicon.inner, self.lexicon.after_comma):
            rhyming = np.flatnonzero(np.isin(tokens, rhymes))
            keys[rhyming[np.argsort(-likely[rhyming])[:1]]] = np.inf
        starts = np.cumsum([len(some) for _, some in ways])
        for place in np.argpartition(-keys, min(self.taste.tries, len(keys) - 1))[: self.taste.tries]:
            base, token = ways[np.searchsorted(starts, place, "right")][0], int(tokens[place])
            yield Draft(base.node.children[token], base.pieces, base.before, base.score + likely[place], row, token)

    def _promise(self, draft: Draft) -> float:
        return draft.score + self._merit(draft) + self.taste.pace * draft.sung

    def _merit(self, draft: Draft) -> float:
        """Of the word that it has spelled, in its place."""
        word, taste = draft.node.text, self.taste
        if draft.node.ends_line:
            return -taste.loose_end * (self.goal.is_last and word in (COMMA, ""))
        if not word or not draft.node.syllables or draft.sung > self.length:
            return 0.0
        merit, line = self.lie(draft.node, draft.before), ["", *_words(draft.pieces)]
        if word in self.echoed and word not in line:
            return merit + taste.echo
        if draft.sung == self.length and self.rhymed:
            is_rhyme = rhyme_of(word) == rhyme_of(self.rhymed) != ""
            merit += -taste.rhyme if word == self.rhymed else taste.rhyme * is_rhyme
        repeats: float = self.used[word] + self.used_pairs[line[-1], word]
        repeats += line.count(word) * (0.5 if word in STOP_WORDS else 3) + 2 * ((line[-1], word) in pairwise(line))
        return merit - taste.repeat * repeats

    def _lie(self, word: Node, start: int) -> float:
        """How it lies on the notes from `start`."""
        notes = self.goal.notes
        cost = self.taste.clash * clashes(word.syllables, notes[start : start + len(word.syllables)])
        cost += self.taste.brevity * (len(word.syllables) - 1)
        place = word.text or "", word.syllables, notes, start
        return self.taste.weight * weight(*place) - self.taste.strain * strain(*place) - cost


def _words(pieces: Sequence[str]) -> list[str]:
    return [piece for piece in pieces if not is_mark(piece)]
