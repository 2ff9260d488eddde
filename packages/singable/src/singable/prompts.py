"""What BART is given for a paragraph: length prompts, masked words and notes (§3.2 and §3.3.2 of the paper)."""

from collections.abc import Sequence
from typing import NamedTuple

from singable.lexicon import COMMA, Encode, Lexicon, cased, pieces_of
from singable.melody import MAX_PHRASE, Phrase
from singable.words import read_to_fit, words_of

LINE_BREAK = " /"  # The paper's <b>. BART has seen verse quoted this way.
MAX_LINES = 8
MAX_HINT_TOKENS, MAX_LINE_TOKENS = 200, 100  # BART has 1,024 positions.
NOTE_SIZES = {"onset": 640, "duration": 640, "rest": 240, "pitch": 128, "accent": 16}


class Source(NamedTuple):
    """One position of the encoder. A note has a duration, and a length prompt a length."""

    token: int
    length: int = 0
    onset: int = 0
    duration: int = 0
    rest: int = 0
    pitch: int = 0
    accent: int = 0


class Step(NamedTuple):
    """One position of the decoder: a token, and how far the paragraph has come with it."""

    token: int
    syllables_left: int = 0
    lines_left: int = 0
    next_note: int = 0  # Its position in the encoder, or 0 if there is none.


class Place(NamedTuple):
    """Where a line stands in its paragraph."""

    length: int
    lines_left: int
    first_note: int

    def step(self, token: int, sung: int) -> Step:
        left = max(0, self.length - sung)
        return Step(token, left, self.lines_left, self.first_note + sung if self.first_note and left else 0)


class Prompter:
    def __init__(self, words: Sequence[str], encode: Encode) -> None:
        self.lexicon = Lexicon(words, encode, LINE_BREAK)
        self._tokens: dict[str, list[int]] = {}
        self.start, self.end, self.blank, self.mask = (self.tokens(f"<{x}>")[0] for x in ("s", "/s", "unk", "mask"))

    def tokens(self, text: str) -> list[int]:
        if text not in self._tokens:
            (self._tokens[text],) = self.lexicon.encode([text])
        return self._tokens[text]

    def outputs(self) -> list[int]:
        """The tokens that it may write."""
        return sorted({*self.lexicon.tokens(), self.end})

    def sources(
        self, lengths: Sequence[int], hints: Sequence[str] = (), melody: Sequence[Phrase] = ()
    ) -> tuple[list[Source], list[Place]]:
        """`hints` are what the masks have left of the text: words or whole lines."""
        lengths, text = [min(length, MAX_PHRASE) for length in lengths], [self.mask]
        for hint in hints:
            text += [token for piece in pieces_of(hint) for token in self._piece(piece)] + [self.mask]
        sources = [Source(self.start), *(Source(self.blank, length) for length in lengths)]
        sources += map(Source, [*text[:MAX_HINT_TOKENS], self.end])
        places = [
            Place(length, len(lengths) - line, len(sources) + sum(lengths[:line]) if melody else 0)
            for line, length in enumerate(lengths)
        ]
        return sources + self._notes(melody), places

    def steps(self, lines: Sequence[str], places: Sequence[Place]) -> list[Step]:
        """Up to the start of the line after these, if `places` has one."""
        steps, opener = [Step(self.end)], self.start
        for line, place in zip(lines, places, strict=False):
            *spelled, (line_break, _) = self._spelled(line, place.length)
            steps += [place.step(token, sung) for token, sung in [(opener, 0), *spelled]]
            opener = line_break
        return [*steps, places[len(lines)].step(opener, 0) if len(lines) < len(places) else Step(opener)]

    def size(self, lines: Sequence[str]) -> int:
        """Their tokens."""
        return sum(1 + sum(len(self._piece(piece)) for piece in pieces_of(line)) for line in lines)

    def _spelled(self, line: str, length: int) -> list[tuple[int, int]]:
        """Each token, with the syllables so far. Part of a word counts if it is a word too, as in decoding."""
        *pieces, ending = pieces_of(line)
        words = [words_of(piece) for piece in pieces]
        readings = iter(read_to_fit([word for some in words for word in some], length))
        spelled, sung = [], 0
        for piece, some in zip(pieces, words, strict=True):
            (*first, last), node = self._piece(piece), self.lexicon.inner
            for token in first:
                node = node.children.get(token, self.lexicon.endings)
                spelled.append((token, sung + len(node.syllables)))
            sung += sum(len(next(readings)) for _ in some)
            spelled.append((last, sung))
        return spelled[-MAX_LINE_TOKENS:] + [(token, sung) for token in self.tokens(ending + LINE_BREAK)]

    def _piece(self, piece: str) -> list[int]:
        return self.tokens(piece if piece in ("", COMMA) else " " + cased(piece))

    def _notes(self, melody: Sequence[Phrase]) -> list[Source]:
        """Times in tenths of the shortest note (equations 2 to 5). The accent, from the metre and shape, is ours."""
        melody = [Phrase(phrase[:MAX_PHRASE]) for phrase in melody]
        unit = min((note.duration for phrase in melody for note in phrase), default=1) / 10
        sources, last_end = [], -1e9
        for phrase in melody:
            for note, is_long, is_peak in zip(phrase, phrase.long_notes(), phrase.peaks(), strict=True):
                times = (note.onset - melody[0][0].onset, note.duration, note.onset - last_end)
                accent = 4 * note.beat + 2 * is_long + is_peak
                values = *(int(time / unit + 1e-6) for time in times), note.pitch, accent
                sources.append(Source(self.blank, 0, *map(min, values, (size - 1 for size in NOTE_SIZES.values()))))
                last_end = note.end
        return sources
