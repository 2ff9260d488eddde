"""Writing MusicXML. Times here are whole units.

music21 encodes one element at a time, since its export of a whole score rounds the shortest notes.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, groupby
from statistics import median
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import music21
from music21.musicxml.m21ToXml import MeasureExporter

from yue2_score import pitch
from yue2_score.choice import INSTRUMENTAL_NAME, VOCAL_NAME
from yue2_score.events import Chord, Meter, Note
from yue2_score.musicxml import chords as musicxml_chords, file as musicxml_file
from yue2_score.musicxml.parts import UNIT_FIELD
from yue2_score.native.writer import Segment, labels_by_bar, segments
from yue2_score.score import Score

PROLOGUE = (
    '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE score-partwise PUBLIC '
    '"-//Recordare//DTD MusicXML 4.0 Partwise//EN" "http://www.musicxml.org/dtds/partwise.dtd">\n'
)
ABBREVIATIONS = {VOCAL_NAME: "Vocal", INSTRUMENTAL_NAME: "Inst."}
FLAGS = {name: flags for flags, name in enumerate(music21.beam.beamableDurationTypes, 1)}
BEAM_KINDS = (("partial", "start"), ("stop", "continue"))  # By whether it joins the note before, and the one after.
NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
LOWEST_TREBLE_MEDIAN = 58  # Halfway between the middle lines of the two clefs is 60; singers prefer the treble.


def write(score: Score, zipped: bool = False) -> bytes:
    root = tree(score, [VOCAL_NAME, INSTRUMENTAL_NAME])
    indent(root)
    text = f"{PROLOGUE}{tostring(root, encoding='unicode')}\n".encode()
    return musicxml_file.zipped(text) if zipped else text


def tree(score: Score, names: Sequence[str]) -> Element:
    """The parts of these names. The first carries the chords, the tempo and the sections."""
    root = Element("score-partwise", version="4.0")
    identification = SubElement(root, "identification")
    SubElement(SubElement(identification, "encoding"), "software").text = "yue2-score"
    fields = SubElement(identification, "miscellaneous")
    SubElement(fields, "miscellaneous-field", name=UNIT_FIELD).text = str(score.unit)
    listing = SubElement(root, "part-list")
    for place, name in enumerate(names, 1):
        entry = SubElement(listing, "score-part", id=f"P{place}")
        SubElement(entry, "part-name").text = name
        SubElement(entry, "part-abbreviation").text = ABBREVIATIONS[name]
        staff = _Staff(score, score.vocal if name == VOCAL_NAME else score.instrumental, leads=place == 1)
        SubElement(root, "part", id=f"P{place}").extend(list(staff.measures()))
    return root


class _Staff:
    """Writes one part, and remembers what its reader has seen so far."""

    def __init__(self, score: Score, notes: Sequence[Note], leads: bool) -> None:
        self.score, self.notes, self.leads = score, notes, leads
        self.chords: Sequence[Chord] = score.chords if leads else ()
        # A chord holds in MusicXML until another, or "N.C.", takes its place.
        self.chord_changes: dict[int, str | None] = {self._units(chord.end): None for chord in self.chords}
        self.chord_changes |= {self._units(chord.onset): chord.symbol for chord in self.chords}
        self.section_starts = {self._units(section.onset) for section in score.sections}
        self.exporter = MeasureExporter()
        self.exporter.currentDivisions = max(score.unit // 4, 1)
        self.key = ""
        self.alterations: dict[tuple[str, int], int | None] = {}  # By letter and octave, since the barline.
        self.in_word = False

    def measures(self) -> Iterator[Element]:
        labels = labels_by_bar(self.score) if self.leads else {}
        for index, bar in enumerate(segments(self.score, self.notes, self.chords)):
            measure = self.exporter.xmlRoot = Element("measure", number=str(index + 1))
            self._start_bar(index, bar[0].key)
            for label in labels.get(index, ()):
                direction = SubElement(measure, "direction", placement="above")
                SubElement(SubElement(direction, "direction-type"), "rehearsal").text = label
            self._fill_bar(bar, self.score.meters[index])
            yield measure
        SubElement(SubElement(measure, "barline", location="right"), "bar-style").text = "light-heavy"

    def _units(self, time: Fraction) -> int:
        return int(time * self.score.unit / 4)

    def _start_bar(self, index: int, key: str) -> None:
        attributes, meter = Element("attributes"), self.score.meters[index]
        self.alterations = {}
        if not index:
            SubElement(attributes, "divisions").text = str(self.exporter.currentDivisions)
        if key != self.key:
            attributes.append(self._key(key))
        if not index or meter != self.score.meters[index - 1]:
            attributes.append(self.exporter.timeSignatureToXml(_time_signature(meter)))
        if not index:
            is_low = self.notes and median(note.pitch for note in self.notes) < LOWEST_TREBLE_MEDIAN
            attributes.append(self.exporter.clefToXml(music21.clef.BassClef() if is_low else music21.clef.TrebleClef()))
        if len(attributes):
            self.exporter.xmlRoot.append(attributes)
        if not index and self.leads:
            mark = music21.tempo.MetronomeMark(number=self.score.tempo)
            self.exporter.tempoIndicationToXml(mark)
            self.exporter.xmlRoot[-1].set("placement", "above")

    def _key(self, key: str) -> Element:
        self.key, self.alterations = key, {}
        signature = music21.key.KeySignature(pitch.SHARPS[key]).asKey("minor" if key.endswith("m") else "major")
        return self.exporter.keySignatureToXml(signature)

    def _fill_bar(self, bar: list[Segment], meter: Meter) -> None:
        measure = self.exporter.xmlRoot
        if len(bar) == 1 and not bar[0].note:
            self._add_chord(bar[0])
            rest = SubElement(measure, "note")
            SubElement(rest, "rest", measure="yes")
            SubElement(rest, "duration").text = str(meter.quarters * self.exporter.currentDivisions)
            return
        pieces = [
            (segment, start, end)
            for segment in bar
            for start, end in _values(segment.start, segment.end, bar[0].start, meter, self.score.unit)
        ]
        symbols = [
            self._symbol(segment, Fraction(4 * (end - start), self.score.unit)) for segment, start, end in pieces
        ]
        _beam(symbols, meter)
        for (segment, start, end), symbol in zip(pieces, symbols, strict=True):
            if start == segment.start:
                if segment.changes_key:
                    SubElement(measure, "attributes").append(self._key(segment.key))
                self._add_chord(segment)
            if isinstance(symbol, music21.note.Rest):
                self.exporter.restToXml(symbol)
            elif segment.note:
                self._add_note(
                    symbol, segment.note, start == self._units(segment.note.onset), end < segment.end or segment.tied
                )

    def _symbol(self, segment: Segment, quarters: Fraction) -> music21.note.Note | music21.note.Rest:
        if not segment.note:
            return music21.note.Rest(quarterLength=quarters)
        # By the key at its start, so that a tie over a change of key stays on its line.
        letter, alteration, octave = pitch.spell(segment.note.pitch, self.score.key_at(segment.note.onset))
        height = music21.pitch.Pitch(step=letter, accidental=alteration, octave=octave)  # type: ignore[arg-type]
        return music21.note.Note(height, quarterLength=quarters)

    def _add_chord(self, segment: Segment) -> None:
        if segment.start in self.chord_changes:
            self.exporter.xmlRoot.append(musicxml_chords.element(self.chord_changes[segment.start]))
        elif segment.chord and segment.start in self.section_starts:  # A reminder.
            self.exporter.xmlRoot.append(musicxml_chords.element(segment.chord))

    def _add_note(self, symbol: music21.note.Note, note: Note, starts: bool, goes_on: bool) -> None:
        """Unlike in the dialect, an accidental holds only for its own octave, and a tied note needs none."""
        place, alteration = (symbol.step, symbol.pitch.implicitOctave), int(symbol.pitch.alter)
        differs = alteration != self.alterations.get(place, pitch.signature(pitch.SHARPS[self.key])[symbol.step])
        if differs:
            self.alterations[place] = alteration if starts else None  # After a tie, either reading needs a sign.
        if symbol.pitch.accidental:
            symbol.pitch.accidental.displayStatus = differs and starts
        if goes_on or not starts:
            symbol.tie = music21.tie.Tie("start" if starts else "continue" if goes_on else "stop")
        xml = self.exporter.noteToXml(symbol)
        if starts and note.lyric.strip():
            xml.append(self._lyric(note.lyric))

    def _lyric(self, lyric: str) -> Element:
        text = NOT_XML.sub(" ", lyric).strip()
        goes_on = text.endswith("-") and text != "-"
        xml = Element("lyric", number="1")
        SubElement(xml, "syllabic").text = (("single", "begin"), ("end", "middle"))[self.in_word][goes_on]
        SubElement(xml, "text").text = text[:-1] if goes_on else text
        if lyric.endswith("\n"):
            SubElement(xml, "end-line")
        self.in_word = goes_on
        return xml


@lru_cache(maxsize=64)
def _time_signature(meter: Meter) -> music21.meter.TimeSignature:
    return music21.meter.TimeSignature(str(meter))


def _beam(symbols: Sequence[music21.note.Note | music21.note.Rest], meter: Meter) -> None:
    """In music21's groups for the meter. Its own beaming tangles fast syncopations, and says so on stderr."""
    offsets = accumulate((Fraction(symbol.quarterLength) for symbol in symbols), initial=Fraction(0))
    ends = list(accumulate(group.duration.quarterLength for group in _time_signature(meter).beamSequence))
    for _, group in groupby(zip(offsets, symbols, strict=False), key=lambda pair: bisect_right(ends, pair[0])):
        members = [symbol for _, symbol in group]
        flags = [0, *(FLAGS.get(symbol.duration.type, 0) if symbol.isNote else 0 for symbol in members), 0]
        for symbol, before, own, after in zip(members, flags, flags[1:], flags[2:], strict=False):
            if isinstance(symbol, music21.note.Note) and (before or after):
                for level in range(1, own + 1):
                    kind = BEAM_KINDS[before >= level][after >= level]
                    symbol.beams.append(kind, ("left" if before else "right") if kind == "partial" else None)


def _values(start: int, end: int, barline: int, meter: Meter, unit: int) -> Iterator[tuple[int, int]]:
    """A stretch of a bar as plain and dotted note values that let the beats be seen."""
    compound = meter.denominator >= 8 and meter.numerator % 3 == 0
    beat = max(unit // meter.denominator, 1) * (3 if compound else 1)
    values = [value for power in range(unit.bit_length()) for value in (2**power, 3 * 2**power) if value < 2 * unit]
    while start < end:
        offset, room = start - barline, end - start
        if offset % beat:
            # Eighth, quarter, eighth is familiar enough to cross a beat.
            familiar = not compound and 2 * (offset % (2 * beat)) == beat and 2 * room in (2 * beat, 3 * beat)
            room = room if familiar else min(room, -offset % beat)
        fitting = [value for value in values if value <= room]
        if room > beat and not offset % beat:
            fitting = [
                value for value in fitting if not value % beat or (not compound and 2 * value == 3 * beat)
            ] or fitting
        yield start, start + max(fitting)
        start += max(fitting)
