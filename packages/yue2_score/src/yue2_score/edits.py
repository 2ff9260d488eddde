"""Edits. Each returns a new score; `Score` has a method for each."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from yue2_score import chords, pitch
from yue2_score.choice import listing
from yue2_score.chords import NO_CHORD
from yue2_score.errors import MAX_BARS, ScoreError
from yue2_score.events import Chord, Key, Note, Section
from yue2_score.native.voice import Voice, split_bars

if TYPE_CHECKING:
    from yue2_score.score import Score

VOICES = ("vocal", "instrumental")
SAME_CHORD = "."


def changed(score: Score, **fields: Any) -> Score:
    return replace(score, report=(), **fields)


def transpose(score: Score, semitones: int) -> Score:
    if semitones != int(semitones):
        raise ScoreError(f"a score moves by whole semitones, not {semitones}")
    semitones = int(semitones)

    def moved(key: Key) -> Key:
        return Key(key.onset, pitch.key_on(pitch.tonic(key.name) + semitones, key.name.endswith("m")))

    # Octaves leave the names as they were written.
    return _transposed(score, semitones, [moved(key) if semitones % 12 else key for key in score.keys])


def in_key(score: Score, name: str) -> Score:
    target, first = pitch.parse_key(name), score.keys[0].name
    if target.endswith("m") != first.endswith("m"):
        same_mode = pitch.key_on(pitch.tonic(target), first.endswith("m"))
        raise ScoreError(f"transposing cannot turn {first} into {target}; did you mean {same_mode}?")
    semitones = (pitch.tonic(target) - pitch.tonic(first) + 6) % 12 - 6
    return _transposed(score, semitones, [Key(Fraction(0), target), *transpose(score, semitones).keys[1:]])


def _transposed(score: Score, semitones: int, keys: list[Key]) -> Score:
    def respelled(chord: Chord) -> Chord:
        key = keys[bisect_right(keys, chord.onset + chord.duration / 2, key=attrgetter("onset")) - 1]
        return chord._replace(symbol=chords.transposed(chord.symbol, semitones, key.name))

    voices = {name: [note._replace(pitch=note.pitch + semitones) for note in getattr(score, name)] for name in VOICES}
    harmony = score.chords if keys == list(score.keys) else list(map(respelled, score.chords))
    return changed(score, keys=keys, chords=harmony, **voices)


def replace_notes(score: Score, bar: int, music: str, voice: str) -> Score:
    if voice not in VOICES:
        raise ScoreError(f"the voice must be {' or '.join(VOICES)}, not {voice!r}")
    texts = split_bars(music.strip())
    start, end = _span(score, bar, len(texts))
    reader = Voice("the new music", score.unit, score.key_at(start), bar - 1, splits_end_chords=False)
    for index, text in enumerate(texts, bar - 1):
        reader.set_key(score.key_at(score.barlines[index]))
        reader.read_bar(text, score.meters[index])
    if "[" in music or reader.tied_from is not None:
        raise reader.error("the new music cannot change key, or end in a tie")
    fields: dict[str, Any] = {voice: _outside(getattr(score, voice), [(start, end)]) + reader.notes(start)}
    if reader.chord_spans:
        fields["chords"] = _outside(score.chords, [(start, end)]) + reader.chords(start)
    return changed(score, **fields)


def replace_chords(score: Score, bar: int, symbols: str) -> Score:
    """The symbols of a bar share it equally."""
    bars = [text.replace('"', " ").split() or [NO_CHORD] for text in symbols.strip().strip("|").split("|")]
    span = _span(score, bar, len(bars))
    new: list[Chord] = []
    symbol = next((chord.symbol for chord in score.chords if chord.onset < span[0] <= chord.end), NO_CHORD)
    for number, names in enumerate(bars, bar):
        start, share = score.barlines[number - 1], score.meters[number - 1].quarters / len(names)
        if (share * max(score.unit, 32) / 4).denominator != 1:
            cause = f"{len(names)} chords cannot share {score.meters[number - 1]} equally; hold one on with a dot"
            raise ScoreError(f"{cause}, as in C . F G", bar=number)
        held = [symbol := symbol if name == SAME_CHORD else name for name in names]
        for name, run in groupby(held):
            duration = share * len(list(run))
            if name != NO_CHORD:
                if not chords.NATIVE.fullmatch(name):
                    raise chords.unknown(name, bar=number)
                new.append(Chord(start, duration, name))
            start += duration
    return changed(score, chords=_outside(score.chords, [span]) + new)


def to_instrument(score: Score) -> Score:
    tune = [Note(note.onset, note.duration, note.pitch) for note in score.vocal]
    return changed(score, vocal=(), instrumental=tune + _outside(score.instrumental, [(n.onset, n.end) for n in tune]))


def with_sections(score: Score, labels: Mapping[int, str]) -> Score:
    return changed(score, sections=[Section(_span(score, bar, 1)[0], label) for bar, label in labels.items()])


def rename(score: Score, section: int | str, label: str) -> Score:
    wanted = _find(score, section)
    sections = [old._replace(label=label) if at in wanted else old for at, old in enumerate(score.sections)]
    return changed(score, sections=sections)


def repeat(score: Score, sections: Iterable[int | str], times: int) -> Score:
    if not 0 <= times <= MAX_BARS:
        raise ScoreError(f"a section can be played from 0 to {MAX_BARS:,} times, not {times}")
    wanted = {at for section in sections for at in _find(score, section)}
    return _assembled(score, [at for at in range(len(score.sections)) for _ in range(times if at in wanted else 1)])


def reorder(score: Score, sections: Iterable[int | str]) -> Score:
    """A bare label takes each section that has it in turn, and then the last again."""
    order: list[int] = []
    for section in sections:
        found = _find(score, section)
        order.append(next((at for at in found if at not in order), found[-1]))
    return _assembled(score, order)


def _find(score: Score, section: int | str) -> list[int]:
    """The indices of the sections that a number, a label or a label with a number names."""
    labels, text = [section.label.casefold() for section in score.sections], str(section).strip().casefold()
    found = [at for at, label in enumerate(labels) if label == text]
    if not found and (match := re.fullmatch(r"(.*?)([1-9]\d{0,5})", text)):
        found = [at for at, label in enumerate(labels) if match[1].rstrip() in ("", label)][int(match[2]) - 1 :][:1]
    if not found:
        raise ScoreError(f"there is no section {section!r}; the score has {listing([s.label for s in score.sections])}")
    return found


def _assembled(score: Score, order: list[int]) -> Score:
    """These sections end to end, after any bars that come before the first section."""
    bars = score.section_bars()
    if not score.sections:
        raise ScoreError("the score has no sections")
    if not 0 < bars[0].start - 1 + sum(len(bars[at]) for at in order) <= MAX_BARS:
        raise ScoreError(f"that leaves no bars, or more than the limit of {MAX_BARS:,}")
    fields: dict[str, list[Any]] = {name: [] for name in ("meters", "keys", "sections", "chords", *VOICES)}
    stretches: list[list[Fraction]] = []  # Neighbours that stay neighbours are one, so that their ties hold.
    time = Fraction(0)
    for label, numbers in [(None, range(1, bars[0].start)), *((score.sections[at].label, bars[at]) for at in order)]:
        start, end = score.barlines[numbers.start - 1], score.barlines[numbers.stop - 1]
        fields["meters"] += score.meters[numbers.start - 1 : numbers.stop - 1]
        fields["sections"] += [Section(time, label)] if label else []
        if stretches and stretches[-1][1] == start:
            stretches[-1][1] = end
        elif numbers:
            stretches.append([start, end, time - start])
        time += end - start
    for start, end, shift in stretches:
        fields["keys"].append(Key(start + shift, score.key_at(start)))
        fields["keys"] += [Key(key.onset + shift, key.name) for key in score.keys if start < key.onset < end]
        for name in ("chords", *VOICES):
            fields[name] += [e._replace(onset=e.onset + shift) for e in within(getattr(score, name), start, end)]
    fields["sections"] = [section for section in fields["sections"] if section.onset < time]
    return changed(score, **fields)


def _span(score: Score, bar: int, bars: int) -> tuple[Fraction, Fraction]:
    if not 1 <= bar <= len(score.meters) - bars + 1:
        wanted = f"bar {bar}" if bars == 1 else f"bars {bar} to {bar + bars - 1}"
        raise ScoreError(f"the score has bars 1 to {len(score.meters)}, so not {wanted}")
    return score.barlines[bar - 1], score.barlines[bar - 1 + bars]


def within[Span: (Note, Chord)](events: Sequence[Span], start: Fraction, end: Fraction) -> list[Span]:
    """The parts of a score's notes or chords that lie between two times."""
    first, stop = bisect_right(events, start, key=attrgetter("end")), bisect_left(events, end, key=attrgetter("onset"))
    parts = list(events[first:stop]) if start < end else []
    for at in {0, len(parts) - 1} if parts else ():
        onset = max(parts[at].onset, start)
        # A syllable is sung where its note starts, so only that part keeps it.
        tail = parts[at][2:] if onset == parts[at].onset else parts[at][2:3]
        parts[at] = type(parts[at])(onset, min(parts[at].end, end) - onset, *tail)
    return parts


def _outside[Span: (Note, Chord)](events: Sequence[Span], spans: list[tuple[Fraction, Fraction]]) -> list[Span]:
    edges = [Fraction(0), *(time for span in spans for time in span), events[-1].end if events else Fraction(0)]
    return [part for start, end in zip(edges[::2], edges[1::2], strict=True) for part in within(events, start, end)]
