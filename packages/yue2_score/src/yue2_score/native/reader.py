"""Reading the native dialect: a header, then groups of bars in which `Vocal` is followed by `Ins`.

A score that YuE2 could be given as it stands comes back with an empty report.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import takewhile

from yue2_score.errors import MAX_BARS, ScoreError, count
from yue2_score.events import Key, Meter, Section
from yue2_score.native.voice import Voice, split_bars
from yue2_score.native.writer import GROUP_BARS, VOICE_LINES
from yue2_score.normal_form import legal_meter, legal_tempo, legal_unit
from yue2_score.score import Score

VOICES = ("Vocal", "Ins")
FIELDS = {
    "M": (r"(\d{1,4})/(\d{1,4})", "M:4/4"),
    "L": (r"1/(\d{1,4})", "L:1/16"),
    "Q": (r"1/4=(\d{1,4})", "Q:1/4=96"),
    "K": (r"(\S+)", "K:F#m"),
}

NO_GROUP = "the score ends before its first whole group: bars of Vocal, then as many of Ins"

Line = tuple[int, str]


@dataclass
class Part:
    """One voice's share of a group."""

    line: int
    name: str
    fields: dict[str, Line] = field(default_factory=dict)
    music: Line | None = None


@dataclass
class Group:
    labels: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


def read(text: str) -> Score:
    raw = text.split("\n")
    is_ended = not raw[-1].strip()
    lines = [(number, line.strip()) for number, line in enumerate(raw, 1) if line.strip()]
    tidied = {"blank space"} if len(lines) < len(raw) - is_ended or re.search(r"^[ \t]+\S", text, re.M) else set()
    header, body = _header(lines, tidied)
    is_cut = bool(body) and not body[-1][1].endswith("|")
    if is_cut:
        number, line = body[-1]
        is_music = not re.match("%|[A-Z]:", line)
        if is_music and is_ended:  # Perhaps a person only forgot the barline.
            with suppress(ScoreError):
                groups = _groups([*body[:-1], (number, f"{line}|")], tidied)
                if _is_complete(groups[-1], is_ended=False):
                    return _score(header, groups, None, tidied | {"the last barline"}, is_cut=False)
        if is_music or not is_ended:
            whole_bars = line[: line.rfind("|") + 1] if is_music else ""
            body = body[:-1] + [(number, whole_bars)] * bool(whole_bars)
    groups = _groups(body, tidied)
    tail = groups.pop() if groups and not _is_complete(groups[-1], is_ended and not is_cut) else None
    if not groups and not tail:
        raise ScoreError(NO_GROUP, lines[-1][0], 1)
    return _score(header, groups, tail, tidied, is_cut or bool(tail))


def _header(lines: list[Line], tidied: set[str]) -> tuple[dict[str, Line], list[Line]]:
    end = next((index for index, (_, line) in enumerate(lines) if line.startswith("K:")), len(lines))
    header = {line[0]: (number, line[2:].strip()) for number, line in lines[: end + 1] if line[1:2] == ":"}
    if any("|" in line and line[1:2] != ":" and line[0] != "%" for _, line in lines[:end]):
        header.pop("K", None)  # That is a change of key, further down.
    for name, (_, example) in FIELDS.items():
        if name not in header:
            number, _ = lines[min(end, 7, len(lines) - 1)]
            raise ScoreError(f"the header has no {name}: line, such as {example}", number)
    usual = ["X:1", "T:", *(f"{name}:{header[name][1]}" for name in "MLQ"), *VOICE_LINES, f"K:{header['K'][1]}"]
    if [line for _, line in lines[: end + 1]] != usual:
        tidied.add("the header")
    return header, lines[end + 1 :]


def _numbers(name: str, line: Line) -> list[int]:
    pattern, example = FIELDS[name]
    if not (match := re.fullmatch(pattern, line[1], re.ASCII)):
        raise ScoreError(f"{name}:{line[1]:.20} must have the form {example}", line[0])
    return list(map(int, match.groups()))


def _meter(line: Line) -> Meter:
    beats, beat = _numbers("M", line)
    return legal_meter(beats, beat, line[0])


def _groups(body: list[Line], tidied: set[str]) -> list[Group]:
    groups: list[Group] = []
    for number, line in body:
        part = groups[-1].parts[-1] if groups and groups[-1].parts else None
        is_closed = not groups or (part is not None and part.name == "Ins" and part.music is not None)
        if line.startswith("%"):
            if is_closed:
                groups.append(Group())
            if groups[-1].parts or line.startswith("%%") or not line.strip("% "):
                tidied.add("comments")
            else:
                groups[-1].labels.append(line.strip("% "))
        elif line.startswith("V:"):
            name = line[2:].strip()
            if is_closed or (part and name == "Vocal"):
                groups.append(Group())
            groups[-1].parts.append(Part(number, name))
        elif part and not part.music and line[:2] in ("M:", "K:"):
            part.fields[line[0]] = number, line[2:].strip()
        elif part and not part.music and not re.match("[A-Z]:", line):
            part.music = number, line
        else:
            wanted = "V: Ins" if part and part.name == "Vocal" else "V: Vocal"
            cause = f"{line!r:.30} cannot stand here; the line {wanted} is missing, or this one is astray"
            raise ScoreError(cause, number)
    return groups


def _is_complete(group: Group, is_ended: bool) -> bool:
    """Whether the last group was written to its end. A line that was ended was not cut, however short it is."""
    music = [part.music for part in group.parts if part.music]
    return len(music) >= 2 and (is_ended or len(split_bars(music[1][1])) >= len(split_bars(music[0][1])))


def _score(header: dict[str, Line], groups: list[Group], tail: Group | None, tidied: set[str], is_cut: bool) -> Score:
    meter = _meter(header["M"])
    unit = legal_unit(_numbers("L", header["L"])[0], header["L"][0])
    tempo = legal_tempo(_numbers("Q", header["Q"])[0], header["Q"][0])
    vocal, ins = voices = [Voice(name, unit, "C") for name in VOICES]
    for voice in voices:
        voice.line = header["K"][0]
        voice.set_key(header["K"][1])
    meters: list[Meter] = []
    sections: list[Section] = []
    for group in groups:
        sections += [Section(Fraction(4 * vocal.time, unit), label) for label in group.labels]
        _check_voices(group, vocal.bar + 1)
        if "M" in group.parts[0].fields:
            meter = _meter(group.parts[0].fields["M"])
        bars = _read_group(group, voices, meter)
        meters += [meter] * bars
        if bars > GROUP_BARS:
            tidied.add("long lines")
    music = (part.music[1] for group in groups for part in group.parts if part.music)
    if vocal.has_odd_lengths or ins.has_odd_lengths or any("Z1|" in line for line in music):
        tidied.add("note lengths")
    report = [f"tidied into the native dialect: {', '.join(sorted(tidied))}"] if tidied else []
    if is_cut or vocal.tied_from is not None or ins.tied_from is not None:
        lost = f"; the rest, from line {tail.parts[0].line}, is left out" if tail and tail.parts else ""
        report.append(f"the score is cut off; it keeps {count(len(meters), 'whole bar')}{lost}")
    keys = [Key(Fraction(4 * time, unit), name) for time, name in vocal.keys.items()]
    events = vocal.notes(), ins.notes(), vocal.chords()
    if tail:
        _check_tail(tail, voices, meter)
    if not groups:
        raise ScoreError(NO_GROUP, vocal.line, 1)
    return Score(tempo, meters, keys, *events, sections, unit, report)


def _check_tail(tail: Group, voices: list[Voice], meter: Meter) -> None:
    """What follows the last whole group must be the beginning of another. Otherwise it is broken, not cut off."""
    first = voices[0].bar + 1
    for voice, part in zip(voices, tail.parts, strict=False):
        if part.name != voice.name:
            raise ScoreError(f"the voice {voice.name} is missing: this line is V: {part.name:.20}", part.line, first)
        meter = _meter(part.fields["M"]) if "M" in part.fields else meter
        if part.music:
            _read_part(part, voice, meter)
            if voice.bar - first >= GROUP_BARS:
                raise ScoreError("the bars of Ins are missing; for silence, write Z", part.music[0], first)


def _read_part(part: Part, voice: Voice, meter: Meter) -> None:
    assert part.music
    if "K" in part.fields:
        voice.line, key = part.fields["K"]
        voice.set_key(key)
    voice.line, text = part.music
    for bar in split_bars(text):
        if voice.bar >= MAX_BARS:
            raise voice.error(f"a score may have at most {MAX_BARS:,} bars")
        voice.read_bar(bar, meter)
    if not text.endswith("|"):
        raise voice.error("the line must end with a barline")


def _check_voices(group: Group, bar: int) -> None:
    for part, name in zip(group.parts, (*VOICES, VOICES[0]), strict=False):
        if part.name != name:
            raise ScoreError(f"the voice {name} is missing: this line is V: {part.name:.20}", part.line, bar)
        if not part.music:
            raise ScoreError(f"{name} has no music here", part.line, bar)
    first, *others = group.parts
    if not others:
        raise ScoreError("the voice Ins is missing after these bars; for silence, write Z", first.line, bar)
    if {name: value for name, (_, value) in first.fields.items()} != {n: v for n, (_, v) in others[0].fields.items()}:
        raise ScoreError("both voices must have the same M: and K: lines", others[0].line, bar)


def _read_group(group: Group, voices: list[Voice], meter: Meter) -> int:
    """Returns the number of bars."""
    (vocal, ins), before, first_time = voices, voices[0].bar, voices[0].time
    for voice, part in zip(voices, group.parts, strict=True):
        _read_part(part, voice, meter)
    if ins.bar != vocal.bar:
        cause = f"Ins has {count(ins.bar - before, 'bar')} where Vocal has {vocal.bar - before}"
        raise ScoreError(cause, ins.line, min(ins.bar, vocal.bar) + 1)
    if ins.chord_spans:
        number = before + 1 + (ins.chord_spans[0][0] - first_time) * (ins.bar - before) // (ins.time - first_time)
        raise ScoreError("chord symbols belong in Vocal, not in Ins", ins.line, number)
    if _keys_since(vocal, first_time) != _keys_since(ins, first_time):
        raise ins.error("both voices must change key at the same time")
    return ins.bar - before


def _keys_since(voice: Voice, time: int) -> list[tuple[int, str]]:
    return list(takewhile(lambda change: change[0] >= time, reversed(voice.keys.items())))
