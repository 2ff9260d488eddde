"""The lead sheet."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from yue2_score import edits, files, lyrics, normal_form
from yue2_score.events import Chord, Key, Meter, Note, Section
from yue2_score.native import writer as native_writer


@dataclass(frozen=True)
class Score:
    """Two melodies with chords, keys and sections. It is immutable, and is checked when it is made.

    Times are in quarter notes. Bars and sections are numbered from 1.
    """

    tempo: int  # Quarter notes a minute.
    meters: Sequence[Meter]  # One for each bar.
    keys: Sequence[Key]
    vocal: Sequence[Note] = ()
    instrumental: Sequence[Note] = ()
    chords: Sequence[Chord] = ()
    sections: Sequence[Section] = ()
    unit: int = field(default=0, compare=False)  # The grid is 1/unit of a whole note; it is refined if need be.
    report: Sequence[str] = field(default=(), compare=False)  # What reading the source changed or dropped.

    def __post_init__(self) -> None:
        for name, value in normal_form.fields_of(self).items():
            object.__setattr__(self, name, value)

    @staticmethod
    def from_abc(text: str, *, tune: int | str | None = None, melody: int | str | None = None) -> Score:
        """Read native or ordinary ABC. A cut-off native score keeps its complete groups. See `report`."""
        return files.from_abc(text, tune, melody)

    def to_abc(self) -> str:
        """The native dialect, in its canonical form. It has no place for lyrics."""
        return native_writer.write(self)

    def to_svg(self, width: int = 1200) -> str:
        """The engraving. A narrower one, in pixels, has fewer bars on each line."""
        from yue2_score import engraving

        return engraving.svg(self, width)

    def save(self, path: str | Path) -> None:
        """Write .abc, .mid, .musicxml, .mxl, engraved .svg, lyrics as .txt, or a preview as .flac, .wav or .mp3."""
        files.save(self, Path(path))

    @cached_property
    def barlines(self) -> tuple[Fraction, ...]:
        """Where each bar starts, and then where the score ends."""
        quarters = {meter: Meter(*meter).quarters for meter in set(self.meters)}
        return tuple(accumulate(map(quarters.__getitem__, self.meters), initial=Fraction(0)))

    @property
    def seconds(self) -> float:
        return float(self.barlines[-1] * 60 / self.tempo)

    @property
    def lyrics(self) -> str:
        """The words under the notes as YuE2 takes them, with a tag for each section; empty if there are none."""
        return lyrics.text(self)

    def bar_at(self, time: Fraction) -> int:
        return bisect_right(self.barlines, time)

    def key_at(self, time: Fraction) -> str:
        return self.keys[bisect_right(self.keys, time, key=lambda key: key.onset) - 1].name

    def section_bars(self) -> list[range]:
        """The numbers of each section's bars."""
        starts = [self.bar_at(section.onset) for section in self.sections]
        return list(map(range, starts, [*starts[1:], len(self.meters) + 1]))

    def transpose(self, semitones: int) -> Score:
        """Move notes, chords and keys together."""
        return edits.transpose(self, semitones)

    def in_key(self, key: str) -> Score:
        """Transpose by the shortest way, so that the score starts in `key`."""
        return edits.in_key(self, key)

    def with_tempo(self, tempo: int) -> Score:
        return edits.changed(self, tempo=tempo)

    def replace_notes(self, bar: int, music: str, voice: str = "vocal") -> Score:
        """Replace whole bars of a voice from `bar` on, with ABC such as "c4d4e8|g16|" in the score's unit and key."""
        return edits.replace_notes(self, bar, music, voice)

    def replace_chords(self, bar: int, symbols: str) -> Score:
        """Replace the chords of whole bars from `bar` on, with such as "C | Am F | G . . G7 | N.C."."""
        return edits.replace_chords(self, bar, symbols)

    def reorder(self, sections: Iterable[int | str]) -> Score:
        """Play just these sections, in this order. Each is a number, a label, or "verse 2" for the second verse."""
        return edits.reorder(self, sections)

    def repeat(self, section: int | str, times: int = 2) -> Score:
        """Play a section `times` times in a row. Like `drop` and `rename`, a bare label means all that have it."""
        return edits.repeat(self, [section], times)

    def drop(self, *sections: int | str) -> Score:
        return edits.repeat(self, sections, 0)

    def rename(self, section: int | str, label: str) -> Score:
        return edits.rename(self, section, label)

    def with_sections(self, labels: Mapping[int, str]) -> Score:
        """Start a section at each of these bars, in place of the present sections."""
        return edits.with_sections(self, labels)

    def melody_only(self) -> Score:
        """Without chords, as YuE2's `melody` mode takes it."""
        return edits.changed(self, chords=())

    def to_instrument(self) -> Score:
        """Move the sung tune to the instrument, which keeps its own notes only where the tune rests."""
        return edits.to_instrument(self)
