"""The parts of a MusicXML score with each element at its exact time, and finding the melody among them."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from statistics import mean
from typing import NamedTuple
from xml.etree.ElementTree import Element

from yue2_score.choice import INSTRUMENTAL_NAME, VOCAL_NAME, choose, is_melody_name
from yue2_score.errors import MAX_BARS, ScoreError, on_some_grid
from yue2_score.events import Meter
from yue2_score.normal_form import MAX_BEATS, UNITS

UNIT_FIELD = "yue2-unit"  # In the files that we write: the score's grid.
LONGEST_BAR = 512  # Quarter notes: 128/1, the longest meter that a score can have.


class Timed(NamedTuple):
    """An element of a bar. Times are quarter notes from the barline."""

    offset: Fraction
    duration: Fraction
    xml: Element

    @property
    def end(self) -> Fraction:
        return self.offset + self.duration


class Measure(NamedTuple):
    notes: list[Timed]  # With the rests.
    marks: list[Timed]  # Everything else.
    length: Fraction
    meter: Meter | None = None  # None in free time.


@dataclass(eq=False)
class Part:
    name: str
    xml: Element
    measures: list[Measure]

    @property
    def syllables(self) -> int:
        return sum(map(_has_lyric, self.xml.iter("note")))

    @property
    def has_notes(self) -> bool:
        return self.xml.find("measure/note/pitch") is not None


@contextmanager
def in_bar(index: int) -> Iterator[None]:
    """Gives errors their place. Bars are counted as written, with an upbeat as the first."""
    try:
        yield
    except ScoreError as error:
        raise ScoreError(error.cause, bar=index + 1) from None


@lru_cache(maxsize=1024)
def number(text: str | None, what: str, lowest: int, highest: int) -> Fraction:
    # Fraction() alone would try to work out "1e999999999".
    text = (text or "").strip()
    if not re.fullmatch(r"[+-]?(\d{1,12}\.?|\d{0,12}\.\d{1,20})", text) or not lowest <= Fraction(text) <= highest:
        raise ScoreError(f"{what} must be a number from {lowest:,} to {highest:,}, not {text!r:.40}")
    return Fraction(text)


def parts_of(root: Element) -> list[Part]:
    """All with the same number of bars."""
    names = {entry.get("id"): entry.findtext("part-name", "") for entry in root.iterfind("part-list/score-part")}
    elements = root.findall("part")
    sizes = [len(part.findall("measure")) for part in elements]
    if not any(sizes):
        raise ScoreError("there are no bars in it")
    if max(sizes) > MAX_BARS or max(sizes) * len(sizes) > 20 * MAX_BARS:
        raise ScoreError(f"it is too long: the limits are {MAX_BARS:,} bars, and {20 * MAX_BARS:,} in all parts")
    parts = [Part(" ".join(names.get(part.get("id"), "").split()), part, list(_measures(part))) for part in elements]
    for part in parts:
        part.measures += [Measure([], [], Fraction(0))] * (max(sizes) - len(part.measures))
    return parts


def _measures(part: Element) -> Iterator[Measure]:
    divisions: str | None = "1"
    meter = None
    for index, measure in enumerate(part.iterfind("measure")):
        notes: list[Timed] = []
        marks: list[Timed] = []
        time = length = none = Fraction(0)
        with in_bar(index):
            for child in measure:
                if child.tag not in ("note", "forward", "backup"):
                    divisions = child.findtext("divisions", divisions)
                    meter = meter if (signature := child.find("time")) is None else _meter(signature)
                    shift = _quarters(child.findtext("offset", "0"), divisions)
                    marks.append(Timed(max(time + shift, none), none, child))
                    continue
                duration = _quarters(child.findtext("duration"), divisions) if child.find("grace") is None else none
                if duration < 0:
                    raise ScoreError("a duration is negative")
                if notes and child.find("chord") is not None:
                    notes.append(Timed(notes[-1].offset, duration, child))
                elif child.tag == "backup":
                    time = on_some_grid(max(time - duration, none))
                else:
                    if child.tag == "note":
                        notes.append(Timed(time, duration, child))
                    time = on_some_grid(time + duration)
                    length = max(length, time)
                if length > LONGEST_BAR or duration > LONGEST_BAR:
                    raise ScoreError(f"the bar is too long: the limit is {LONGEST_BAR} quarter notes")
        yield Measure(notes, marks, length, meter)


@lru_cache(maxsize=1024)
def _quarters(duration: str | None, divisions: str | None) -> Fraction:
    if not (per_quarter := number(divisions, "the divisions of a quarter note", 0, 10**9)):
        raise ScoreError("a quarter note has no divisions")
    return number(duration, "a duration", -(10**11), 10**11) / per_quarter


def _meter(time: Element) -> Meter | None:
    """None for free time. Added meters, such as 3+2/8 or 2/4+3/8, become their sum."""
    terms = [
        (number(beats, "a meter's beats", 1, MAX_BEATS), int(number(beat.text, "a meter's beat", 1, UNITS[-1])))
        for group, beat in zip(time.findall("beats"), time.findall("beat-type"), strict=False)
        for beats in (group.text or "").split("+")
    ]
    if not terms:
        return None
    denominator = max(beat for _, beat in terms)
    return Meter(round(sum(beats * denominator / beat for beats, beat in terms)), denominator)


def melody_part(parts: Sequence[Part], wanted: int | str | None) -> Part:
    """The first that has a fair share of the lyrics, or a singer's name, or notes that are not far below the rest."""
    if wanted is not None:
        return parts[choose(wanted, [part.name for part in parts], "part")]
    if ours := [part for part in parts if part.name == VOCAL_NAME]:
        return ours[0]
    pitched = [part for part in parts if part.has_notes and part.name != INSTRUMENTAL_NAME]
    if most := max((part.syllables for part in pitched), default=0):
        return next(part for part in pitched if 2 * part.syllables >= most)
    if named := [part for part in pitched if is_melody_name(part.name)]:
        return named[0]
    highest = max(map(_mean_octave, pitched), default=0)
    return next((part for part in pitched if _mean_octave(part) >= highest - 1), parts[0])


def _mean_octave(part: Part) -> float:
    return mean([int(number(octave.text, "an octave", -9, 9)) for octave in part.xml.iter("octave")] or [0])


def melody_notes(part: Part, left_out: Counter[str]) -> list[list[Timed]]:
    """For each bar, the notes of the part's leading voice. The others are counted in `left_out`, by kind."""
    bars = [_voices(measure, left_out) for measure in part.measures]
    syllables: Counter[str] = Counter()
    for voices in bars:
        for (staff, _), notes in voices.items():
            syllables[staff] += sum(_has_lyric(note.xml) for note in notes)
    sung_staff = max(sorted(syllables), key=syllables.__getitem__, default="1")
    lines = [_line(voices, sung_staff) for voices in bars]
    left_out["inner or lower note"] += sum(len(notes) for voices in bars for notes in voices.values())
    left_out["inner or lower note"] -= sum(map(len, lines))
    return lines


def _voices(measure: Measure, left_out: Counter[str]) -> dict[tuple[str, str], list[Timed]]:
    """The sounding notes by staff and voice. A voice that crosses between staves belongs to the upper."""
    by_voice: dict[str, list[Timed]] = {}
    for note in measure.notes:
        by_voice.setdefault(note.xml.findtext("voice", "1").strip(), []).append(note)
    voices: dict[tuple[str, str], list[Timed]] = {}
    for voice, notes in by_voice.items():
        staves = [note.xml.findtext("staff", "1").strip() for note in notes]
        # Some programs number the voices of each staff from 1, and so the same number overfills the bar.
        if sum(note.duration for note in notes if note.xml.find("chord") is None) <= measure.length:
            staves = [min(staves)] * len(staves)
        for staff, note in zip(staves, notes, strict=True):
            if note.xml.find("rest") is not None:
                continue
            if kind := _unsung_kind(note):
                left_out[kind] += 1
            else:
                voices.setdefault((staff, voice), []).append(note)
    return voices


def _unsung_kind(note: Timed) -> str | None:
    if not note.duration:
        return "grace note"
    if note.xml.find("cue") is not None:
        return "cue note"
    is_hidden = note.xml.get("print-object") == "no" or note.xml.findtext("notehead") == "none"
    if is_hidden and note.xml.find("tie") is None and not _has_lyric(note.xml):
        return "hidden note"
    if note.xml.find("unpitched") is not None or note.xml.findtext("notehead") == "slash":
        return "unpitched note"
    return None


def _line(voices: dict[tuple[str, str], list[Timed]], staff: str) -> list[Timed]:
    """One bar's melody: the staff's first voice. Another that has words fills its rests, or lends it the words."""
    sung = [name for name in sorted(voices) if any(_has_lyric(note.xml) for note in voices[name])]
    leader = min((name for name in voices if name[0] == staff), default=sung[0] if sung else None)
    if leader is None:
        return []
    line = sorted(voices[leader], key=lambda note: note.offset)
    wordless = set() if leader in sung else {note.offset for note in line}
    second = next((voices[name] for name in sung if name != leader and name[0] == leader[0]), [])
    joining = [note for note in second if note.offset in wordless or _is_free(note, line)]
    return sorted(line + joining, key=lambda note: note.offset)


def _is_free(note: Timed, line: list[Timed]) -> bool:
    before = bisect_left(line, note.end, key=lambda other: other.offset)
    return not before or line[before - 1].end <= note.offset


def _has_lyric(note: Element) -> bool:
    return any(lyric.findtext("text") for lyric in note.findall("lyric"))
