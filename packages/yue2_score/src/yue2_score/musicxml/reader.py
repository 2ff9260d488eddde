"""Reading MusicXML. music21 is slow on whole scores, so it is given only the elements that a lead sheet keeps."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby
from xml.etree.ElementTree import Element

from music21.exceptions21 import Music21Exception
from music21.musicxml.xmlToM21 import MeasureParser
from music21.tempo import MetronomeMark

from yue2_score import chords, pitch, repeats
from yue2_score.choice import INSTRUMENTAL_NAME, numbered
from yue2_score.errors import MAX_NOTES, ScoreError, count, first_few
from yue2_score.events import Meter
from yue2_score.musicxml import chords as musicxml_chords, file as musicxml_file
from yue2_score.musicxml.parts import (
    UNIT_FIELD,
    Measure,
    Part,
    Timed,
    in_bar,
    melody_notes,
    melody_part,
    number,
    parts_of,
)
from yue2_score.musicxml.repeats import mark_repeats, order_report
from yue2_score.normal_form import UNITS
from yue2_score.repeats import WrittenBar, WrittenNote
from yue2_score.score import Score

MINOR_MODES = ("minor", "aeolian", "dorian", "phrygian", "locrian")
ROUNDING = Fraction(1, 24)  # Quarter notes. Rounded tuplets may miss the barline by less than this.
VERSE_NUMBER = re.compile(r"^\d{1,2}[.)](?!\d)[\s‿]*")


def read(data: bytes, melody: int | str | None) -> Score:
    """A plain or zipped file. `melody` picks the sung part, by number from 1 or by name."""
    root = musicxml_file.root_of(data)
    parts = parts_of(root)
    sung = melody_part(parts, melody)
    played = next((part for part in parts if part.name == INSTRUMENTAL_NAME and part is not sung), None)
    unit = _our_unit(root)
    reader = _Reader(len(sung.measures), ours=unit is not None)
    bars, report = reader.bars, _parts_report(parts, sung, played)

    for index, bar in enumerate(bars):
        bar.meter = sung.measures[index].meter
        bar.length = _bar_length([part.measures[index] for part in parts], bar.meter)
    reader.read_keys(sung)
    for bar, notes in zip(bars, reader.notes(sung), strict=True):
        bar.vocal = notes
    for bar, notes in zip(bars, reader.notes(played) if played else (), strict=False):
        bar.instrumental = notes
    for part in [sung, *(part for part in parts if part is not sung)]:
        reader.read_marks(part)
    if not any(mode.text in ("major", *MINOR_MODES) for mode in sung.xml.iter("mode")):
        _guess_minor(bars, report)
    mark_repeats(bars, parts, report)

    order = list(repeats.play_order(bars))
    timeline = repeats.play(bars, iter(order), [*report, *order_report(bars, order), *reader.report()])
    timeline.unit = unit
    return timeline.to_score()


class _Reader:
    """Fills the bars, and remembers what it changed or left out."""

    def __init__(self, size: int, ours: bool) -> None:
        self.bars = [WrittenBar() for _ in range(size)]
        self.ours = ours  # Then the text is taken to the letter.
        self.parser = MeasureParser()
        self.left_out: Counter[str] = Counter()
        self.changed_chords: dict[str, str | None] = {}
        self.microtones = 0

    def report(self) -> list[str]:
        lines = []
        if left_out := +self.left_out:
            lines.append(f"left out of the melody: {', '.join(count(n, kind) for kind, n in left_out.items())}")
        if self.microtones:
            lines.append(f"{count(self.microtones, 'microtone')} moved to the nearest semitone")
        return lines + chords.report(self.changed_chords)

    def read_keys(self, part: Part) -> None:
        key = "C"
        for index, (bar, measure, semitones) in enumerate(self._bars_of(part)):
            bar.key = key
            with in_bar(index):
                for offset, _, xml in measure.marks:
                    if (signature := xml.find("key[fifths]")) is not None:
                        sharps = int(number(signature.findtext("fifths"), "a key signature", -14, 14))
                        key = pitch.key_with(sharps + _fifths(semitones), signature.findtext("mode") in MINOR_MODES)
                        if not offset:
                            bar.key = key
                        elif offset < bar.length:
                            bar.key_changes.append((offset, key))

    def notes(self, part: Part) -> Iterator[list[WrittenNote]]:
        """The melody of each bar, at sounding pitch."""
        lines = melody_notes(part, self.left_out)
        if sum(map(len, lines)) > 2 * MAX_NOTES:  # Ties and stacked notes will make them fewer.
            raise ScoreError(f"a voice may have at most {MAX_NOTES:,} notes")
        for index, ((bar, _, semitones), line) in enumerate(zip(self._bars_of(part), lines, strict=True)):
            with in_bar(index):
                stacks = groupby(line, key=lambda note: note.offset)
                notes = [self._top_note(list(stack), semitones) for _, stack in stacks]
            if notes and abs(bar.length - notes[-1].offset - notes[-1].duration) < ROUNDING and not self.ours:
                notes[-1].duration = max(bar.length - notes[-1].offset, Fraction(0)) or notes[-1].duration
            yield notes

    def read_marks(self, part: Part) -> None:
        """Chords, tempos and sections. In each bar, the first part to have one of them gives it."""
        for index, (bar, measure, semitones) in enumerate(self._bars_of(part)):
            marks = [(min(offset, bar.length), xml) for offset, _, xml in measure.marks]
            with in_bar(index):
                bar.chords = bar.chords or [
                    (at, self._chord(xml, semitones)) for at, xml in marks if xml.tag == "harmony"
                ]
                bar.tempos = bar.tempos or [(at, tempo) for at, xml in marks if (tempo := self._tempo(xml))]
            texts = [mark.text or "" for _, xml in marks for mark in xml.iter("rehearsal")]
            bar.sections = bar.sections or [label for text in texts if (label := self._label(text))]

    def _bars_of(self, part: Part) -> Iterator[tuple[WrittenBar, Measure, int]]:
        """With the semitones from written to sounding pitch."""
        semitones = 0
        for index, (bar, measure) in enumerate(zip(self.bars, part.measures, strict=True)):
            for transpose in (element for mark in measure.marks for element in mark.xml.findall("transpose")):
                with in_bar(index):
                    semitones = round(number(transpose.findtext("chromatic", "0"), "a transposition", -60, 60))
                    semitones += 12 * round(number(transpose.findtext("octave-change", "0"), "an octave change", -5, 5))
            yield bar, measure, semitones

    def _top_note(self, stack: list[Timed], semitones: int) -> WrittenNote:
        self.left_out["inner or lower note"] += len(stack) - 1
        height, top = max(((self._pitch(note.xml) + semitones, note) for note in stack), key=lambda pair: pair[0])
        if height not in range(128):
            raise ScoreError(f"the pitch {height} is outside MIDI's range of 0 to 127")
        ties = [*top.xml.iter("tie"), *top.xml.iter("tied")]
        lyrics = {verse: text for note in stack for verse, text in self._lyrics(note.xml)}
        return WrittenNote(top.offset, top.duration, height, any(tie.get("type") == "start" for tie in ties), lyrics)

    def _pitch(self, note: Element) -> int:
        letter, octave = note.findtext("pitch/step", ""), note.findtext("pitch/octave", "").strip()
        if letter not in pitch.SEMITONES:
            raise ScoreError("a note needs a letter from A to G")
        if not re.fullmatch(r"-?\d", octave):
            raise ScoreError("a note needs an octave from 0 to 9")
        alteration = number(note.findtext("pitch/alter") or "0", "a note's alteration", -3, 3)
        self.microtones += alteration.denominator > 1
        return 12 * (int(octave) + 1) + pitch.SEMITONES[letter] + round(alteration)

    def _lyrics(self, note: Element) -> Iterator[tuple[int, str]]:
        for place, xml in enumerate(note.findall("lyric"), 1):
            text = " ".join(" ".join(piece.text or "" for piece in xml.findall("text")).split())
            if not self.ours:
                text = VERSE_NUMBER.sub("", text).lstrip("-–_ ").rstrip("_ ")  # Hyphens and extenders typed in.
            if not text:
                continue
            if [syllabic.text for syllabic in xml.findall("syllabic")][-1:] in (["begin"], ["middle"]):
                text = (text if self.ours else text.removesuffix("-")) + "-"
            ends_line = xml.find("end-line") is not None or xml.find("end-paragraph") is not None
            verse = re.search(r"\d{1,3}$", xml.get("number", ""))  # Sibelius writes "part1verse2".
            yield int(verse[0]) if verse else place, text + "\n" * ends_line

    def _chord(self, xml: Element, semitones: int) -> str | None:
        native, written = musicxml_chords.symbol(xml, _fifths(semitones))
        if written:
            self.changed_chords[written] = native
        return native

    def _tempo(self, xml: Element) -> float | None:
        """Quarter notes a minute, as played or else as printed."""
        for sound in xml.iter("sound"):
            if "tempo" in sound.attrib:
                return float(number(sound.get("tempo"), "a tempo", 0, 10_000))
        for metronome in xml.iter("metronome"):
            if beats := re.search(r"\d{1,4}(\.\d+)?", metronome.findtext("per-minute", "")):  # Also "c. 96".
                try:
                    mark = self.parser.xmlToTempoIndication(metronome)
                except Music21Exception:
                    raise ScoreError("a metronome mark has no beat that is a note value") from None
                if isinstance(mark, MetronomeMark):
                    return float(beats[0]) * float(mark.referent.quarterLength)
        return None

    def _label(self, text: str) -> str:
        """Words go to lower case, as in the model's own scores; letters such as "A" stay."""
        label = "".join(filter(str.isprintable, " ".join(text.split()))).strip()
        if self.ours:
            return label
        return label.lower() if re.search(r"[^\W\d]{3}", label) else label * bool(re.search(r"\w", label))


def _our_unit(root: Element) -> int | None:
    text = root.findtext(f"identification/miscellaneous/miscellaneous-field[@name='{UNIT_FIELD}']")
    return next((unit for unit in UNITS if str(unit) == text), None)


def _parts_report(parts: Sequence[Part], sung: Part, played: Part | None) -> list[str]:
    names = dict(zip(parts, numbered([part.name for part in parts]), strict=True))
    dropped = [names[part] for part in parts if part not in (sung, played) and part.has_notes]
    return [f"the melody is part {names[sung]}; left out: {first_few(dropped)}"] if dropped else []


def _fifths(semitones: int) -> int:
    """The shortest move on the line of fifths that transposes by so much."""
    return (7 * semitones + 5) % 12 - 5


def _bar_length(measures: Sequence[Measure], meter: Meter | None) -> Fraction:
    """That of the longest part. A lone rest counts last, since a whole rest may stand in a bar of any length."""
    measures = [measure for measure in measures if measure.meter == meter]  # A piano may have 12/8 against 4/4.
    filled = [m.length for m in measures if len(m.notes) > 1 or (m.notes and m.notes[0].xml.find("rest") is None)]
    full = meter.quarters if meter else Fraction(4)
    length = max(filled or [min(measure.length, full) for measure in measures]) or full
    return full if abs(length - full) < ROUNDING else length


def _guess_minor(bars: Sequence[WrittenBar], report: list[str]) -> None:
    """For files that give signatures but no modes, as MuseScore's do: a tune ends on its tonic."""
    last = next((bar for bar in reversed(bars) if bar.vocal), None)
    if last is None:
        return
    major, minor = last.key, pitch.key_with(pitch.SHARPS[last.key], minor=True)
    if last.vocal[-1].pitch % 12 == pitch.tonic(minor):
        for bar in bars:
            bar.key = minor if bar.key == major else bar.key
            bar.key_changes = [(offset, minor if key == major else key) for offset, key in bar.key_changes]
        report.append(f"no mode is given; going by the last note, the key is {minor} and not {major}")
