"""MusicXML's repeat signs, endings and jumps, which any part may carry."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from xml.etree.ElementTree import Element

from yue2_score.musicxml.parts import Part, in_bar, number
from yue2_score.repeats import WrittenBar

MAX_PASSES = 100
SOUNDS = {
    "segno": "segno",
    "coda": "coda",
    "tocoda": "to coda",
    "fine": "fine",
    "dacapo": "da capo",
    "dalsegno": "dal segno",
}
WORDS = {
    "da capo": re.compile(r"\b(D\. ?C\b|DC\b|(?i:da capo))"),
    "dal segno": re.compile(r"\b(D\. ?S\b|DS\b|(?i:dal segno))"),
    # These must be the whole text, since "rall. al fine" is no sign.
    "to coda": re.compile(r"^\W*(to|al|alla) coda\W*$", re.I),
    "coda": re.compile(r"^\W*coda\W*$", re.I),
    "fine": re.compile(r"^\W*fine\W*$", re.I),
}


@dataclass
class _Ending:
    first: int  # Indices of bars.
    last: int
    passes: set[int]


def mark_repeats(bars: Sequence[WrittenBar], parts: Sequence[Part], report: list[str]) -> None:
    for part in parts:
        for index, measure in enumerate(part.measures):
            for mark in measure.marks:
                bars[index].signs |= _signs(mark.xml)
                with in_bar(index):
                    _mark_repeat_sign(bars, index, mark.xml)
    _pair_signs(bars, report)
    endings = next(filter(None, (_endings(bars, part) for part in parts)), [])
    for group in _groups(bars, endings):
        if _mend(bars, group):
            report.append(f"the endings from bar {group[0].first + 1} lacked a number or a repeat sign, and got one")
        for ending in group:
            for bar in bars[ending.first : ending.last + 1]:
                bar.endings = frozenset(ending.passes)


def order_report(bars: Sequence[WrittenBar], order: Sequence[int]) -> Iterator[str]:
    """A jump that is written, but is not taken in this order."""
    turned_back = {index for index, following in pairwise(order) if following <= index}
    if ignored := {index for index in order if bars[index].signs & {"da capo", "dal segno"}} - turned_back:
        yield f"the D.C. or D.S. in bar {min(ignored) + 1} was not taken"


def _mark_repeat_sign(bars: Sequence[WrittenBar], index: int, barline: Element) -> None:
    for repeat in barline.findall("repeat"):
        if repeat.get("direction") == "forward":
            bars[min(index + (barline.get("location") == "right"), len(bars) - 1)].starts_repeat = True
        else:
            times = number(repeat.get("times", "2"), "the count of a repeat", 0, MAX_PASSES)
            bars[max(index - (barline.get("location") == "left"), 0)].times = max(int(times), 1)


def _signs(xml: Element) -> set[str]:
    """Playback instructions count if there are any; otherwise the words, and last the symbols."""
    text = " ".join(word.text or "" for word in xml.iter("words"))[:200]
    return (
        {SOUNDS[name] for sound in xml.iter("sound") for name in SOUNDS if sound.get(name, "no") != "no"}
        or {sign for sign, words in WORDS.items() if text and words.search(text)}
        or {element.tag for element in xml.iter() if element.tag in ("segno", "coda")}
    )


def _pair_signs(bars: Sequence[WrittenBar], report: list[str]) -> None:
    # The same symbol often stands for both the leap to the coda and the coda.
    codas = [bar for bar in bars if "coda" in bar.signs]
    for bar in codas[:-1]:
        bar.signs.remove("coda")
    if len(codas) > 1 and not any("to coda" in bar.signs for bar in bars):
        codas[0].signs.add("to coda")
    jumps = [index for index, bar in enumerate(bars) if "dal segno" in bar.signs]
    if jumps and not any("segno" in bar.signs for bar in bars[: jumps[0] + 1]):
        report.append(f"the D.S. in bar {jumps[0] + 1} has no sign to go back to, and was not taken")
        for index in jumps:
            bars[index].signs.remove("dal segno")


def _endings(bars: Sequence[WrittenBar], part: Part) -> list[_Ending]:
    """The brackets as they are drawn. One that is never closed ends at a repeat sign."""
    endings: list[_Ending] = []
    is_open = False
    for index, (bar, measure) in enumerate(zip(bars, part.measures, strict=True)):
        brackets = [bracket for mark in measure.marks for bracket in mark.xml.findall("ending")]
        if start := [bracket for bracket in brackets if bracket.get("type") == "start"]:
            with in_bar(index):
                endings.append(_Ending(index, index, _passes(start[0])))
        elif is_open and not bar.starts_repeat:
            endings[-1].last = index
        else:
            is_open = False
            continue
        is_open = bar.times == 1 and len(start) == len(brackets)
    return endings


def _passes(bracket: Element) -> set[int]:
    passes: set[int] = set()
    text = bracket.get("number", "").strip() or bracket.text or ""
    for first, last in re.findall(r"(\d+)(?:\.? ?[-–] ?(\d+))?", text[:400]):
        low, high = (int(number(end, "the number of an ending", 0, MAX_PASSES)) for end in (first, last or first))
        passes.update(range(max(low, 1), high + 1))
    return passes or {1}


def _groups(bars: Sequence[WrittenBar], endings: list[_Ending]) -> Iterator[list[_Ending]]:
    """The endings that belong together. Each lasts until its repeat sign, though its bracket is often drawn shorter."""
    group = endings[:1]
    for ending, after in pairwise(endings):
        gap = bars[ending.last + 1 : after.first]
        is_later = min(after.passes) > min(ending.passes)
        if gap and is_later and gap[-1].times > 1 and not any(bar.starts_repeat for bar in gap):
            ending.last = after.first - 1
        if ending.last + 1 < after.first or bars[after.first].starts_repeat:
            yield group
            group = []
        group.append(after)
    if group:
        yield group


def _mend(bars: Sequence[WrittenBar], group: list[_Ending]) -> bool:
    """Sees to it that every pass has one ending, and every ending is reached. True if that took a change."""
    before = [(set(ending.passes), bars[ending.last].times) for ending in group]
    if len(group) > 1 and group[0].passes == group[1].passes:
        group[0].passes, group[1].passes = {1}, {2}
    taken: set[int] = set()
    for ending in group:
        ending.passes = ending.passes - taken or {max(taken) + 1}
        taken |= ending.passes
    if len(group) > 1:
        group[0].passes |= set(range(1, max(taken))) - taken  # Some programs export "1, 2" as "1".
    for ending in group[:-1]:
        bar = bars[ending.last]
        if bar.times == 1 and not any(bar.signs for bar in bars[ending.first : ending.last + 1]):
            bar.times = 2
    return before != [(ending.passes, bars[ending.last].times) for ending in group]
