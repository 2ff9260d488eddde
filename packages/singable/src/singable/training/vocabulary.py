"""Which words an adapter learns to write, and how important each is."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import median

from singable.lexicon import UNWANTED, is_mark, pieces_of
from singable.training.works import Line
from singable.words import STOP_WORDS, is_countable, plain


def common_words(passages: Sequence[Sequence[Line]], min_count: int) -> list[str]:
    """The commonest first, and no names: those are seldom in lower case."""
    lower, capital = Counter[str](), Counter[str]()
    for line in (line for passage in passages for line in passage):
        for place, word in enumerate(re.findall(r"\w+(?:'\w+)*", plain(line.text))):
            if word.islower() or word.partition("'")[0] == "I":
                lower[word.lower()] += 1
            elif place:
                capital[word.lower()] += 1
    return [
        word
        for word, count in lower.most_common()
        if count >= max(min_count, capital[word] / 3) and is_countable(word) and not UNWANTED.fullmatch(word)
    ]


class Importance:
    """The paper's three classes: stop words, and the lower and upper half of the others by TF-IDF."""

    def __init__(self, passages: Sequence[Sequence[Line]]) -> None:
        counts = [self._counts(passage) for passage in passages]
        holders = Counter(word for count in counts for word in count)
        self.rarest = math.log(len(passages) + 1)
        self.idf = {word: self.rarest - math.log(number) for word, number in holders.items()}
        self.middle = median([n * self.idf[word] for count in counts for word, n in count.items()] or [0])

    def classes(self, passage: Sequence[Line]) -> dict[str, int]:
        """Of the passage's words, leaving out class 0."""
        counts = self._counts(passage)
        return {word: 1 + (n * self.idf.get(word, self.rarest) > self.middle) for word, n in counts.items()}

    @staticmethod
    def _counts(passage: Sequence[Line]) -> Counter[str]:
        pieces = (piece for line in passage for piece in pieces_of(line.text))
        return Counter(piece for piece in pieces if not is_mark(piece) and piece not in STOP_WORDS)
