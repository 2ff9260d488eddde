"""What differs between two scores, in a musician's words."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from fractions import Fraction
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from yue2_score import chords, pitch
from yue2_score.edits import within
from yue2_score.errors import ScoreError, count
from yue2_score.events import Meter
from yue2_score.score import Score

SHOWN = 12  # Notes or chords in one line.


class Bar(NamedTuple):
    """All that sounds in a bar. Events are (offset, duration, value, whether it is held over from the last bar)."""

    meter: Meter
    key: tuple[tuple[Fraction, int, bool], ...]
    vocal: tuple[tuple[Fraction, Fraction, int, bool], ...]
    instrumental: tuple[tuple[Fraction, Fraction, int, bool], ...]
    chords: tuple[tuple[Fraction, Fraction, str], ...]


def diff(old: Score, new: Score) -> list[str]:
    """One line for each change from `old` to `new`: first those of the whole score, then those of single bars."""
    lines = []
    if old.tempo != new.tempo:
        lines.append(f"tempo: {old.tempo} → {new.tempo}")
    if semitones := _transposition(old, new):
        first = new.keys[0].name
        origin = next(
            (k.name for k in old.keys if (pitch.tonic(first) - pitch.tonic(k.name) - semitones) % 12 == 0), ""
        )
        direction = "up" if semitones > 0 else "down"
        lines.append(f"transposed {direction} {count(abs(semitones), 'semitone')}: {origin} → {first}")
        old = old.transpose(semitones)
    if old.chords and not new.chords:
        lines.append("all chords removed")
        old = old.melody_only()
    if old.vocal and not new.vocal and {note[:3] for note in old.vocal} <= {note[:3] for note in new.instrumental}:
        lines.append("the tune moved from the voice to the instrument")
        old = old.to_instrument()
    if (forms := (_form(old), _form(new)))[0] != forms[1]:
        lines.append(f"sections: {forms[0]} → {forms[1]}")
    return lines + list(_bar_changes(old, new))


def _transposition(old: Score, new: Score) -> int:
    """The shift by which the keys and nearly all recognisable bars have moved. Each such bar votes."""
    starts: dict[object, set[int]] = {}
    for shape, first in _shapes(old):
        starts.setdefault(shape, set()).add(first)
    votes = Counter(first - start for shape, first in _shapes(new) for start in starts.get(shape, ()))
    step = (pitch.tonic(new.keys[0].name) - pitch.tonic(old.keys[0].name) + 6) % 12 - 6
    if not (old.vocal or old.instrumental or new.vocal or new.instrumental):
        return step
    before, after = ({pitch.tonic(key.name) for key in score.keys} for score in (old, new))
    fitting = [shift for shift in votes if after <= {(tonic + shift) % 12 for tonic in before}]
    semitones = max(fitting, key=lambda shift: (votes[shift], -abs(shift)), default=0)
    with suppress(ScoreError):
        old.transpose(semitones)  # It may leave the range of pitches.
        return semitones if semitones % 12 or votes[0] < votes[semitones] / 10 else 0
    return 0


def _shapes(score: Score) -> Iterator[tuple[object, int]]:
    """For each bar of each voice, its rhythm and intervals, and its first pitch."""
    for voice in (score.vocal, score.instrumental):
        for start, end in pairwise(score.barlines):
            if notes := within(voice, start, end):
                yield tuple((note.onset - start, note.pitch - notes[0].pitch) for note in notes), notes[0].pitch


def _form(score: Score) -> str:
    spans = zip(score.sections, score.section_bars(), strict=False)
    return ", ".join(f"{section.label} ({len(bars)})" for section, bars in spans) or "none"


def _bars(score: Score) -> list[Bar]:
    onsets = [{note.onset for note in voice} for voice in (score.vocal, score.instrumental)]
    changes = {score.bar_at(key.onset): score.keys for key in score.keys}
    bars = []
    for number, (meter, (start, end)) in enumerate(zip(score.meters, pairwise(score.barlines), strict=True), 1):
        keys = [(start, score.key_at(start)), *(key for key in changes.get(number, ()) if start < key.onset < end)]
        vocal, instrumental = (
            tuple((n.onset - start, n.duration, n.pitch, n.onset not in starts) for n in within(voice, start, end))
            for voice, starts in zip((score.vocal, score.instrumental), onsets, strict=True)
        )
        # Spelling is no musical difference, so chords and keys are compared by their pitch classes.
        harmony = tuple(
            (chord.onset - start, chord.duration, chords.transposed(chord.symbol, 0, "C"))
            for chord in within(score.chords, start, end)
        )
        tonics = tuple((onset - start, pitch.tonic(name), name.endswith("m")) for onset, name in keys)
        bars.append(Bar(meter, tonics, vocal, instrumental, harmony))
    return bars


def _bar_changes(old: Score, new: Score) -> Iterator[str]:
    before, after = _bars(old), _bars(new)
    if len(before) == len(after) and [s.label for s in old.sections] == [s.label for s in new.sections]:
        yield from _changed_in_place(old, new, before, after, range(len(before)), 0)
        return
    for kind, start, stop, new_start, new_stop in SequenceMatcher(None, before, after).get_opcodes():
        if stop - start == new_stop - new_start:
            yield from _changed_in_place(old, new, before, after, range(new_start, new_stop), start - new_start)
            continue
        if kind != "insert":
            yield f"old {_place(old, start, stop)}: removed"
        if kind != "delete":
            yield f"{_place(new, new_start, new_stop)}: added"


def _changed_in_place(
    old: Score, new: Score, before: list[Bar], after: list[Bar], span: range, lag: int
) -> Iterator[str]:
    """Bar `index` of the new score stands for bar `index + lag` of the old."""
    found = []
    for aspect, name in enumerate(Bar._fields):
        differs = {index: before[index + lag][aspect] != after[index][aspect] for index in span}
        for run in (list(run) for is_changed, run in groupby(span, differs.__getitem__) if is_changed):
            start, stop = run[0], run[-1] + 1
            was, now = _describe(old, name, start + lag, stop + lag), _describe(new, name, start, stop)
            found.append((start, f"{_place(new, start, stop)}, {name}: {_change(was, now)}"))
    return (line for _, line in sorted(found, key=lambda entry: entry[0]))


def _change(was: list[str], now: list[str]) -> str:
    if was == now:
        return "another rhythm"
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(was, now, strict=False))))
    first = same - 1 if same > SHOWN // 2 else 0
    shown = (
        "… " * bool(first) + " ".join(names[first:][:SHOWN]) + " …" * (len(names) > first + SHOWN)
        for names in (was, now)
    )
    return " → ".join(text or "none" for text in shown)


def _describe(score: Score, aspect: str, start: int, stop: int) -> list[str]:
    span = score.barlines[start], score.barlines[stop]
    if aspect == "meter":
        names = [str(meter) for meter, _ in groupby(score.meters[start:stop])]
    elif aspect == "key":
        names = [score.key_at(span[0]), *(key.name for key in score.keys if span[0] < key.onset < span[1])]
    elif aspect == "chords":
        names = [chord.symbol for chord in within(score.chords, *span)]
    else:
        names = [
            pitch.pitch_name(note.pitch, score.key_at(note.onset)) for note in within(getattr(score, aspect), *span)
        ]
    return names


def _place(score: Score, start: int, stop: int) -> str:
    spans = zip(score.sections, score.section_bars(), strict=False)
    labels = [section.label for section, bars in spans if bars and bars.start <= stop and start + 1 < bars.stop]
    bars = f"bar {stop}" if stop == start + 1 else f"bars {start + 1}–{stop}"
    return f"{bars} ({', '.join(dict.fromkeys(labels))})" if labels else bars
