"""How well lyrics fit a melody: line by line, and by the paper's seven measures (§4.4)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from singable.alignment import Pair, align
from singable.lyrics import sung_lines
from singable.melody import Phrase
from singable.stress import clashes
from singable.words import UNSTRESSED, Word, read_to_fit
from yue2_base import InputError
from yue2_score import Score

WARN_RATIO = 1.5  # Users report that words get lost from here on.
EXACT, CLOSE, TOO_MANY, TOO_FEW, NO_NOTES, NO_WORDS = "exact", "close", "too many", "too few", "no notes", "no words"
COEXISTENCES = {  # The paper's name: what the notes are, and what their syllables should be.
    "dur_str": ("long notes", "stressed"),
    "peak_str": ("peaks", "stressed"),
    "dur_imp": ("long notes", "important"),
    "peak_imp": ("peaks", "important"),
    "dur_vow": ("long notes", "with long vowels"),
}


@dataclass(frozen=True)
class LineFit:
    """A line and its notes. Either may be missing."""

    text: str
    bars: tuple[int, int] | None  # The first and the last.
    syllables: int
    notes: int
    verdict: str  # Of its syllables: exact, close, too many or too few; or else no notes or no words.
    guessed: tuple[str, ...]  # Words that are not in the dictionary.
    misstressed: tuple[str, ...]  # Words whose stress the metre would move.
    coexistences: dict[str, tuple[int, int]]  # For an English line of exact length: so many of so many notes.


@dataclass(frozen=True)
class Fit:
    lines: tuple[LineFit, ...]
    measures: dict[str, float | None]  # From 0 to 1, or None where one does not apply.

    @property
    def ok(self) -> bool:
        """Whether each line has notes, each phrase has words, and neither has 1.5 times as many as the other."""
        return all(line.verdict in (EXACT, CLOSE) for line in self.lines)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        rows = [("bars", "notes", "syllables", "", "long", "peaks", ""), *map(_row, self.lines)]
        table = ["{:>9} {:>5} {:>9} {:<8} {:>5} {:>5}  {}".format(*row).rstrip() for row in rows]
        faults = sum(line.verdict not in (EXACT, CLOSE) for line in self.lines)
        names = {"line_count": "a line for each phrase", "line_length": "lines of exact length"}
        if any(line.coexistences for line in self.lines):
            names |= {name: " ".join(pair) for name, pair in COEXISTENCES.items()}
        figures = [f"{x:>5.0%} {names[name]}" for name, x in self.measures.items() if name in names and x is not None]
        verdict = f"Lines that do not fit: {faults} of {len(self.lines)}." if faults else "The lyrics fit."
        return "\n".join([*table, "", *figures, "", verdict])


def check(score: Score, lyrics: str) -> Fit:
    """Set English or Chinese lyrics, with section tags or without, against the score's vocal line."""
    lines = sung_lines(lyrics)
    if not any(line.words for line in lines):
        raise InputError("the lyrics have no words")
    return measure(align(score, lines))


def measure(pairs: Sequence[Pair]) -> Fit:
    fits = [_line_fit(line.text, line.words, notes) if line else _line_fit("", [], notes) for line, notes in pairs]
    measures: dict[str, float | None] = {
        "line_count": float(all(fit.notes and fit.syllables for fit in fits)),
        "line_length": fmean(fit.verdict == EXACT for fit in fits),
    }
    english = [(fit, notes) for fit, (line, notes) in zip(fits, pairs, strict=True) if line and _is_english(line.words)]
    for name, (kind, _) in COEXISTENCES.items():  # Equation 6: a line of the wrong length scores 0.
        counts = [fit.coexistences.get(name, (0, 1)) for fit, notes in english if any(_kinds(notes)[kind])]
        measures[name] = fmean(joint / count for joint, count in counts) if counts else None
    return Fit(tuple(fits), measures)


def _line_fit(text: str, words: Sequence[Word], notes: Phrase) -> LineFit:
    readings = list(zip(words, read_to_fit(words, len(notes)), strict=True))
    syllables = [(word, syllable) for word, reading in readings for syllable in reading]
    misstressed, coexistences = [], {}
    if len(syllables) == len(notes) and _is_english(words):
        unsung = iter(notes)
        misstressed = [word.text for word, reading in readings if clashes(reading, [next(unsung) for _ in reading])]
        has = _kinds(notes) | {
            "stressed": [syllable.stress != UNSTRESSED for _, syllable in syllables],
            "important": [word.is_important for word, _ in syllables],
            "with long vowels": [syllable.vowel_length > 0 for _, syllable in syllables],
        }
        for name, (kind, quality) in COEXISTENCES.items():
            coexistences[name] = sum(map(bool.__and__, has[kind], has[quality])), sum(has[kind])
    guessed = tuple(word.text for word in words if word.is_guessed)
    counts = len(syllables), len(notes)
    bars = notes.bars if notes else None
    return LineFit(text, bars, *counts, _verdict(*counts), guessed, tuple(misstressed), coexistences)


def _verdict(syllables: int, notes: int) -> str:
    if not (syllables and notes):
        return NO_WORDS if notes else NO_NOTES
    if syllables >= WARN_RATIO * notes:
        return TOO_MANY
    return TOO_FEW if notes >= WARN_RATIO * syllables else EXACT if syllables == notes else CLOSE


def _kinds(notes: Phrase) -> dict[str, list[bool]]:
    return {"long notes": notes.long_notes(), "peaks": notes.peaks()}


def _is_english(words: Sequence[Word]) -> bool:
    return bool(words) and all(word.is_english for word in words)


def _row(line: LineFit) -> tuple[Any, ...]:
    stressed = (line.coexistences.get(name, (0, 0)) for name in ("dur_str", "peak_str"))
    remarks = {"guessed": line.guessed, "against the beat": line.misstressed}
    text = "  ".join([line.text, *(f"({name}: {', '.join(words)})" for name, words in remarks.items() if words)])
    bars = "–".join(map(str, dict.fromkeys(line.bars or ())))
    shares = (f"{joint}/{count}" if count else "" for joint, count in stressed)
    return bars, line.notes, line.syllables, line.verdict, *shares, text
