"""Reading a tune in ordinary ABC: finding its melody among the voices, and playing out its parts and repeats."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import groupby, pairwise

from yue2_score import chords, repeats
from yue2_score.abc import fields as abc_fields
from yue2_score.abc.voice import Voice
from yue2_score.choice import choose, is_melody_name, listing
from yue2_score.errors import ScoreError
from yue2_score.repeats import WrittenBar
from yue2_score.score import Score

MUSIC, SECTION = "music", "section"

Line = tuple[int, str]
Entry = tuple[int, str, str]  # Line, a field's letter or MUSIC or SECTION, text.


@dataclass
class Source:
    """A voice's share of the tune."""

    name: str = ""
    entries: list[Entry] = field(default_factory=list)

    def has(self, kind: str, containing: str = "") -> bool:
        return any(entry[1] == kind and containing in entry[2] for entry in self.entries)


def read(lines: list[Line], melody: int | str | None, report: list[str], strict: bool) -> Score:
    """A `strict` tune is a native score with ordinary signs in it: its bars must be full and its voices agree."""
    common, sources = _voices(lines, strict)
    if not sources:
        raise ScoreError("there is no music after the header", lines[-1][0])
    names = [source.name for source in sources]
    chosen = sources[choose(melody, names, "voice")] if melody is not None else _likeliest(sources)
    second = next((source for source in sources if source is not chosen and re.match(r"Ins\b", source.name)), None)
    lead = _parse(common, chosen, strict)
    if len(sources) > 1 + bool(second):
        report.append(f"the melody is voice {chosen.name!r}, of {listing(names)}")
    if strict and not second:
        raise ScoreError("the voice Ins is missing", chosen.entries[0][0], 1)
    if second:
        for bar, other in _beside(lead, _parse(common, second, strict), strict):
            bar.instrumental = other.vocal
    for bar in lead.bars if strict else ():
        # As in the dialect, no chord outlasts its bar. A written one comes first.
        bar.chords.append((Fraction(0), None))
    accompanist = next((source for source in sources if source is not chosen and source.has(MUSIC, '"')), None)
    if accompanist and not any(bar.chords for bar in lead.bars):
        harmony = _parse(common, accompanist, strict)
        lead.respelled = harmony.respelled
        for bar, other in _beside(lead, harmony, strict):
            bar.chords = other.chords
    if chosen is not sources[0] and sources[0].has(MUSIC, "[Q:"):
        for bar, other in _beside(lead, _parse(common, sources[0], strict), strict):
            bar.tempos = other.tempos
    report += chords.report(lead.respelled)
    if lead.dropped:
        report.append("dropped: " + "; ".join(sorted(lead.dropped)[:6]))
    return repeats.play(lead.bars, _order(common, lead.bars, report), report).to_score()


def _voices(lines: list[Line], strict: bool) -> tuple[list[Entry], list[Source]]:
    """The fields that come before any music, and the voices that have music."""
    common: list[Entry] = []
    sources: dict[str, Source] = {}
    labels: list[Entry] = []  # They wait for the next music, whichever voice it is in.
    current, in_header = None, True
    for number, line in lines:
        label = re.fullmatch(r"% *(\w.*)" if strict else rf"(?:% *|\[)({abc_fields.SECTION_NAME})\]?", line.strip())
        if label and not in_header:
            labels.append((number, SECTION, label[1] if strict else label[1].lower()))
            continue
        line = re.sub("^%%(?=propagate-accidentals)", "I:", line)
        line = re.sub(r"(?<!\\)%.*", "", line).strip()
        is_field = re.match(r"[A-Za-z+]:(?![|:])", line)
        for index, piece in enumerate([line] if is_field else re.split(r"\[(V:[^\[\]]*)\]", line)):
            kind, text = (piece[0], piece[2:].strip()) if is_field or index % 2 else (MUSIC, piece.strip())
            if kind in "ABCDEFGV" and len(kind) == 1 and not in_header and "|" in text:
                raise ScoreError(f"{kind}: starts a field, but this line holds music; give that its own line", number)
            if kind == "V":
                name, _, settings = text.partition(" ")
                source = sources.setdefault(name, Source(name))
                if title := re.search(r'\b(?:name|nm)="([^"]*)"', settings):
                    source.name = f"{name} {title[1]}"
                source.entries.append((number, kind, settings))
                current = None if in_header else source
            elif kind == MUSIC and in_header:
                if "|" in text:
                    raise ScoreError("the music starts before a K: line, such as K:G, has given its key", number)
            elif current or (kind == MUSIC and text):
                current = current or next(iter(sources.values()), None) or sources.setdefault("1", Source("1"))
                if text and kind == MUSIC:
                    current.entries += labels
                    labels = []
                current.entries += [(number, kind, text)] if text else []
            elif kind != MUSIC:
                common.append((number, "order" if in_header and kind in "PY" else kind, text))
                in_header = in_header and kind != "K"
    if in_header:
        raise ScoreError("this is not ABC music: it has no K: line, such as K:G", lines[0][0] if lines else None)
    return common, [source for source in sources.values() if source.has(MUSIC)]


def _likeliest(sources: list[Source]) -> Source:
    return max(sources, key=lambda source: (source.has("w"), is_melody_name(source.name)))


def _parse(common: list[Entry], source: Source, strict: bool) -> Voice:
    voice = Voice(strict)
    settings = [entry for entry in source.entries[:1] if entry[1] == "V"]
    # A voice's transposition must be known before the key, and the unit before a tempo that is counted in it.
    header = sorted(common, key=lambda entry: entry[1] == "Q")
    for voice.line, kind, text in [*settings, *header, *source.entries]:
        if kind == MUSIC:
            voice.unit = voice.unit or voice.default_unit()
            voice.music(text)
        elif kind == SECTION:
            voice.section(text)
        elif kind == "w":
            voice.words(text)
        elif len(kind) == 1:
            voice.field(kind, text)
    voice.close_bar()
    _close_last_endings(voice.bars)
    for number, (bar, line) in enumerate(zip(voice.bars, voice.lines, strict=False), 1):
        if strict and bar.meter and bar.length != bar.meter.quarters:
            cause = f"the bar has {bar.length} quarter notes, but {bar.meter} needs {bar.meter.quarters}"
            raise ScoreError(cause, line, number)
    return voice


def _close_last_endings(bars: list[WrittenBar]) -> None:
    """A last ending that no double bar closes runs on into the next strain. It is as long as the ending before it."""
    runs = [list(run) for _, run in groupby(bars, lambda bar: bar.endings)]
    for before, run, after in zip(runs, runs[1:], [*runs[2:], [WrittenBar()]], strict=False):
        if before[0].endings and run[0].endings and min(after[0].endings, default=0) <= min(run[0].endings):
            for bar in run[len(before) :] if min(run[0].endings) > 1 else ():
                bar.endings = frozenset()


def _beside(lead: Voice, other: Voice, strict: bool) -> Iterator[tuple[WrittenBar, WrittenBar]]:
    if strict and len(lead.bars) != len(other.bars):
        raise ScoreError(f"one voice has {len(lead.bars)} bars and the other {len(other.bars)}", other.line)
    for number, (a, b, line) in enumerate(zip(lead.bars, other.bars, other.lines, strict=False), 1):
        if strict and ((a.meter, a.key) != (b.meter, b.key) or b.times not in (1, a.times) or b.chords):
            cause = "both voices must have the same meters, keys and repeats, and only Vocal has chords"
            raise ScoreError(cause, line, number)
    return zip(lead.bars, other.bars, strict=False)


def _order(common: list[Entry], bars: list[WrittenBar], report: list[str]) -> Iterator[int]:
    """The bars as they are played: in the order of parts that the header gives, if any, and with their repeats."""
    starts = [index for index, bar in enumerate(bars) if bar.sections]
    parts = {
        bars[start].sections[-1]: range(start, stop) for start, stop in reversed(list(pairwise([*starts, len(bars)])))
    }
    spans = [range(len(bars))]
    for line, kind, text in common:
        if kind == "order":
            try:
                order = abc_fields.part_order(text)
            except ValueError as error:
                raise ScoreError(str(error), line) from None
            if order and parts.keys() >= set(order):
                spans = [range(starts[0]), *(parts[letter] for letter in order)]
                report.append(f"the parts were played in the order {order:.40}")
            else:
                report.append(f"the order {text!r:.40} does not name the tune's parts, so they are played as written")
    return (span[index] for span in spans for index in repeats.play_order(bars[span.start : span.stop]))
