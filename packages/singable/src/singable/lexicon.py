"""The words that may be written, as a tree of a model's tokens.

A word whose count is in doubt, such as "fire" or "every", stays out: a singer might not count it as we do.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from singable.words import LEANING, STOP_WORDS, Reading, english, is_countable, plain, rhyme_of
from yue2_base import InputError

Encode = Callable[[list[str]], list[list[int]]]

COMMA, ENDINGS = ",", (",", ".", "?", "")
MARKS = {".": ".", "!": ".", "?": "?"}  # Any other is a comma.
PIECE = re.compile(r"'?\w+(?:['-]\w+)*'?|[,;:.!?—–]|--")
# Old verse is the verse that is free, but few want its grammar in a song, and nobody its slurs.
UNWANTED = re.compile(
    r"thee|thou|thy|thine|thyself|ye|hath|doth|dost|hast|shalt|wilt|wert|art|ere|oft|nay|yea|lo|yon|unto|tis|twas"
    r"|[b-hj-z]|de|dat|dey|der|em|ter|yer|wi|th|ll|er|en|an'|fer|wid|ole|na|ha"
    r"|nig(g\w+|er)|negro\w*|dark(e?y|ie)s?|coons?|squaws?|g[iy]ps(y|ies)|savages?|heathens?|fagg?ots?|queer|cripple\w*"
    r"|whores?|sluts?|bitch\w*|rape\w*|cocks?|ass(es)?|pussy"
)


@dataclass(eq=False, slots=True)
class Node:
    """Some tokens of a word or a mark. It has a `text` if they spell a whole one."""

    children: dict[int, Node] = field(default_factory=dict)
    text: str | None = None
    syllables: Reading = ()
    ends_line: bool = False
    needs: int = 0  # The syllables that a line must have left for this word: its own, and one more if it leans.
    room: int = 99  # The least that any word from here on needs.
    _within: dict[int, NDArray[np.int64]] = field(default_factory=dict)

    def add(self, tokens: list[int], text: str, syllables: Reading, ends_line: bool) -> None:
        node, needs = self, len(syllables) + (text in LEANING)
        for token in tokens:
            node = node.children.get(token) or node.children.setdefault(token, Node())
            node.room = min(node.room, needs)
        node.text, node.syllables, node.needs, node.ends_line = text, syllables, needs, ends_line

    def tokens_within(self, left: int) -> NDArray[np.int64]:
        """Those that lead to a word for which so many syllables are enough."""
        if left not in self._within:
            self._within[left] = np.array([token for token, x in self.children.items() if x.room <= left], np.int64)
        return self._within[left]


class Lexicon:
    """Trees of what may open a line, follow a word, follow a comma, and end the line."""

    def __init__(self, words: Iterable[str], encode: Encode, line_break: str) -> None:
        self.words = [word for word in dict.fromkeys(words) if is_countable(word)]
        self.encode = encode
        self.inner, self.endings = Node(), Node()
        self._plant(self.inner, "a", {word: " " + cased(word) for word in self.words} | {COMMA: COMMA})
        self._plant(self.endings, "a", {mark: mark + line_break for mark in ENDINGS})
        but_comma = {token: node for token, node in self.inner.children.items() if node.text != COMMA}
        self.opening = self.after_comma = Node(but_comma)
        if line_break == "\n":
            self.opening = Node()
            self._plant(self.opening, "a\n", {word: word.capitalize() for word in self.words})
        if not all(len(root.tokens_within(1)) for root in (self.opening, self.after_comma, self.endings)):
            raise InputError("this model cannot write lyrics: it cannot spell a word of one syllable, or end a line")

    def after(self, piece: Node) -> Node:
        return self.after_comma if piece.text == COMMA else self.inner

    def rhymes(self, rhyme: str) -> dict[int, list[int]]:
        """The words of one token that end in these sounds, by their syllables."""
        return self._rhymes.get(rhyme, {}) if rhyme else {}

    def tokens(self) -> list[int]:
        """All that the trees hold."""
        found, nodes = set[int](), [self.opening, self.inner, self.endings]
        for node in nodes:
            found.update(node.children)
            nodes.extend(node.children.values())
        return sorted(found)

    @cached_property
    def is_important(self) -> NDArray[np.bool_]:
        """For each token: whether it is other than a stop word or a mark."""
        found = np.ones(self.tokens()[-1] + 1, bool)
        for root in (self.opening, self.inner):
            light = [token for token, node in root.children.items() if node.text in STOP_WORDS or node.text == COMMA]
            found[light] = False
        return found

    @cached_property
    def _rhymes(self) -> dict[str, dict[int, list[int]]]:
        found: dict[str, dict[int, list[int]]] = {}
        for token, node in self.after_comma.children.items():
            if node.text and node.text not in LEANING:
                found.setdefault(rhyme_of(node.text), {}).setdefault(len(node.syllables), []).append(token)
        return found

    def _plant(self, root: Node, context: str, spellings: dict[str, str]) -> None:
        """After some `context`, because tokenizers treat the start of a text differently."""
        before, *encoded = self.encode([context, *(context + spelling for spelling in spellings.values())])
        for text, tokens in zip(spellings, encoded, strict=True):
            if tokens[: len(before)] == before != tokens:
                reading = () if text in ENDINGS else english(text).readings[0]
                root.add(tokens[len(before) :], text, reading, root is self.endings)


def cased(word: str) -> str:
    return word.capitalize() if word.partition("'")[0] == "i" else word


def pieces_of(line: str) -> list[str]:
    """A line as the lexicon would spell it: words in lower case, commas, and last of all one of the endings."""
    pieces: list[str] = []
    ending = ""
    for piece in PIECE.findall(plain(line).lower()):
        if is_mark(piece):
            ending = MARKS.get(piece, COMMA)
        else:
            pieces += [COMMA, piece] if ending and pieces else [piece]
            ending = ""
    return [*pieces, ending]


def is_mark(piece: str) -> bool:
    return not any(map(str.isalnum, piece))
