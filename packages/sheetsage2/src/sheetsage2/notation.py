"""Annotations → a score. What does not fit the beat grid is mended or left out, and never stops the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import groupby

from sheetsage2.annotations import Annotations, Interval, PlayedNote, spelled
from sheetsage2.beats import continued
from sheetsage2.grid import Grid
from sheetsage2.midi import on_tick
from sheetsage2.notices import Notices
from sheetsage2.timing import SLACK
from sheetsage2.vocabulary import INSTRUMENTAL, KEY_NAMES, NO_CHORD, STEPS_PER_BEAT, VOCAL
from yue2_score import MAX_TEMPO, Chord, ChordLabel, Key, Note, Score, Section, estimate_key

KEY_LABELS = {name: label for label, name in KEY_NAMES.items()}


def tidied(heard: Annotations, diagnostics: Notices) -> Annotations:
    """As a score needs them: beats to the end, intervals within the beats, and one note at a time on each track."""
    beats = continued(heard.beats, heard.duration)

    def clipped(intervals: Sequence[Interval]) -> list[Interval]:
        spans = (Interval(max(start, beats[0].time), min(end, beats[-1].time), text) for start, end, text in intervals)
        return [span for span in spans if span.end > span.start]

    notes = [note for track in (VOCAL, INSTRUMENTAL) for note in _one_at_a_time(heard.track(track), diagnostics)]
    return Annotations(heard.duration, notes, beats, *map(clipped, (heard.chords, heard.keys, heard.sections)))


def notate(music: Annotations, grid: Grid, melody_only: bool, warnings: Notices) -> Score:
    """The score of tidied annotations."""
    if not music.keys:
        music = _with_estimated_key(music, grid.tempo)
        warnings.add(f"the model gave no key; estimated {KEY_NAMES[music.keys[0].label]} from the notes")
    tempo = min(max(grid.tempo, 1), MAX_TEMPO)
    if tempo != grid.tempo:
        warnings.add(f"the beats give a tempo of {grid.tempo:,}; wrote {tempo:,}")
    return Score(
        tempo=tempo,
        meters=[bar.written for bar in grid.bars],
        keys=_keys(music.keys, grid, warnings),
        vocal=list(_notes(music.track(VOCAL), grid, warnings)),
        instrumental=list(_notes(music.track(INSTRUMENTAL), grid, warnings)),
        chords=() if melody_only else list(_chords(music.chords, grid, warnings)),
        sections=list(_sections(music.sections, grid)),
        # A pickup in eighths makes the unit finer although its meter is not written, as in YuE2's training scores.
        unit=STEPS_PER_BEAT * max(meter.denominator for bar in grid.bars for meter in (bar.heard, bar.written)),
    )


def _one_at_a_time(notes: Sequence[PlayedNote], diagnostics: Notices) -> Iterator[PlayedNote]:
    """A note ends where the next starts, so of those that start together the highest stays."""
    ordered = sorted(notes, key=lambda note: (note.start, note.pitch, note.end))
    for note, following in zip(ordered, [*ordered[1:], None], strict=False):
        if following and note.end > following.start + SLACK:
            diagnostics.add("cut a note of the score where the next one starts", note.start)
            note = note._replace(end=following.start)
        if note.end - note.start > SLACK:
            yield note


def _with_estimated_key(music: Annotations, tempo: int) -> Annotations:
    tones = [(start, end, pitch) for start, end, pitch, _ in music.notes]
    tones += [(start, end, chord.root_class + up) for start, end, chord in music.harmony() for up in chord.intervals]
    key = estimate_key((start * tempo / 60, end * tempo / 60, pitch) for start, end, pitch in tones)
    keys = [Interval(0.0, music.duration, KEY_LABELS[key])]
    return replace(music, keys=keys, chords=spelled(music.chords, keys))


def _notes(notes: Sequence[PlayedNote], grid: Grid, warnings: Notices) -> Iterator[Note]:
    # The original goes through a MIDI file here, whose ticks decide the ties between two points.
    starts = [grid.point(on_tick(note.start)) for note in notes]
    for note, start, limit in zip(notes, starts, [*starts[1:], grid.last_point], strict=False):
        end = min(grid.point(on_tick(note.end)), limit)
        if end == start:
            if start == limit or note.end <= grid.bars[0].start:
                warnings.add("a note had no room on the beat grid; left it out of the score", note.start)
                continue
            warnings.add("a note was too short for the beat grid; lengthened it in the score", note.start)
            end += 1
        yield Note(grid.onset(start), grid.onset(end) - grid.onset(start), note.pitch)


def _spans(intervals: Sequence[Interval], kind: str, grid: Grid, warnings: Notices) -> Iterator[tuple[int, int, str]]:
    """Each label from point to point."""
    for start, end, label in intervals:
        if (first := grid.point(start)) < (last := grid.point(end)):
            yield first, last, label
        else:
            warnings.add(f"a {kind} was too short for the beat grid; left it out of the score", start)


def _chords(intervals: Sequence[Interval], grid: Grid, warnings: Notices) -> Iterator[Chord]:
    for label, run in groupby(_spans(intervals, "chord", grid, warnings), key=lambda span: span[2]):
        spans = list(run)
        first, last = spans[0][0], spans[-1][1]
        end = grid.quarters if last == grid.last_point else grid.onset(last)  # It holds over a closing bar's padding.
        if label != NO_CHORD:
            yield Chord(grid.onset(first), end - grid.onset(first), ChordLabel.parse(label).symbol)


def _keys(intervals: Sequence[Interval], grid: Grid, warnings: Notices) -> list[Key]:
    """The first also holds before it was heard, and the last to the end of the score."""
    keys = [Key(grid.onset(first), KEY_NAMES[label]) for first, _, label in _spans(intervals, "key", grid, warnings)]
    return [Key(Fraction(0), keys[0].name if keys else KEY_NAMES[intervals[0].label]), *keys[1:]]


def _sections(intervals: Sequence[Interval], grid: Grid) -> Iterator[Section]:
    for start, _, label in intervals:
        if (point := grid.point(start)) < grid.last_point:
            yield Section(grid.barline(point), label)
