"""Notation bar by bar, as ABC and MusicXML hold it, and playing it out: repeats, endings, jumps, ties and verses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from yue2_score.errors import MAX_BARS, MAX_NOTES, ScoreError, count, on_some_grid
from yue2_score.events import Key, Meter, Note, Section
from yue2_score.lyrics import joined
from yue2_score.timeline import Timeline


@dataclass
class WrittenNote:
    offset: Fraction  # In quarter notes from the start of its bar.
    duration: Fraction
    pitch: int
    tied: bool = False  # To the next note of this pitch.
    lyrics: dict[int, str] = field(default_factory=dict)  # By verse, from 1, in the form of `Note.lyric`.


@dataclass
class WrittenBar:
    """The pairs are offsets in the bar and what happens there. `key` and `meter` are those in force at its start."""

    length: Fraction = Fraction(0)
    meter: Meter | None = None
    key: str = "C"
    vocal: list[WrittenNote] = field(default_factory=list)
    instrumental: list[WrittenNote] = field(default_factory=list)
    chords: list[tuple[Fraction, str | None]] = field(default_factory=list)  # Native symbols; None is no chord.
    key_changes: list[tuple[Fraction, str]] = field(default_factory=list)
    tempos: list[tuple[Fraction, float]] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)
    starts_repeat: bool = False
    times: int = 1  # Above 1 if a repeat sign closes the bar: how often the passage is played.
    endings: frozenset[int] = frozenset()  # The passes on which a bar under a bracket is played.
    # "segno" and "coda" mark the bar's start; "fine", "to coda", "da capo" and "dal segno" act at its end.
    signs: set[str] = field(default_factory=set)


def play_order(bars: Sequence[WrittenBar]) -> Iterator[int]:
    """The indices of the bars as they are played. After a da capo or dal segno, repeats are not taken again."""
    index, start, turn, jumped = 0, 0, 1, False
    last_turns = _last_turns(bars)
    marks = {sign: at for at, bar in reversed(list(enumerate(bars))) for sign in bar.signs}
    for _ in range(10 * MAX_BARS):
        if index >= len(bars):
            return
        bar = bars[index]
        if index != start and (bar.starts_repeat or (index and bars[index - 1].endings and not bar.endings)):
            start, turn = index, 1
        if bar.endings and (last_turns[index] if jumped else turn) not in bar.endings:
            index += 1
            continue
        yield index
        if bar.times > 1 and not jumped and turn < (last_turns[index] if bar.endings else bar.times):
            index, turn = start, turn + 1
        elif jumped and "fine" in bar.signs:
            return
        elif jumped and "to coda" in bar.signs and marks.get("coda", 0) > index:
            index = start = marks["coda"]
            turn, jumped, marks = 1, False, {"done": 0}
        elif not jumped and bar.signs & {"da capo", "dal segno"} and "done" not in marks:
            index, jumped = marks.get("segno", 0) if "dal segno" in bar.signs else 0, True
        else:
            index += 1
            if bar.times > 1 and not bar.endings:
                start, turn = index, 1
    raise ScoreError(f"the repeats make the music too long: the limit is {MAX_BARS:,} bars")


def _last_turns(bars: Sequence[WrittenBar]) -> dict[int, int]:
    """For each bar under a bracket, the number of passes that its set of endings asks for."""
    turns: dict[int, int] = {}
    run: list[int] = []
    for index, bar in enumerate([*bars, WrittenBar()]):
        if run and (not bar.endings or bar.starts_repeat):
            turns |= dict.fromkeys(run, max(2, *(max(bars[at].endings) for at in run)))
            run = []
        if bar.endings:
            run.append(index)
    return turns


def play(bars: Sequence[WrittenBar], order: Iterator[int], report: list[str]) -> Timeline:
    """The bars in `order`. Each time that a bar comes round, it takes its next verse if it has one."""
    timeline, time, events = Timeline(report=report), Fraction(0), 0
    visits: Counter[int] = Counter()
    ties: tuple[dict[int, int], dict[int, int]] = {}, {}  # For each voice: pitch → the note that is tied onwards.
    for index in order:
        bar = bars[index]
        visits[index] += 1
        events += len([*bar.vocal, *bar.instrumental, *bar.chords, *bar.key_changes, *bar.tempos, *bar.sections])
        if len(timeline.bars) >= MAX_BARS or events > 2 * MAX_NOTES:
            raise ScoreError(f"played out, the music passes the limits of {MAX_BARS:,} bars and {MAX_NOTES:,} notes")
        timeline.bars.append((bar.length, bar.meter))
        timeline.keys += [Key(time + offset, name) for offset, name in [(Fraction(0), bar.key), *bar.key_changes]]
        timeline.chords += [(time + offset, symbol) for offset, symbol in bar.chords]
        timeline.tempos += [(time + offset, tempo) for offset, tempo in bar.tempos]
        timeline.sections += [Section(time, label) for label in bar.sections]
        verses = sorted({verse for note in bar.vocal for verse in note.lyrics}) or [1]
        verse = visits[index] if visits[index] in verses else verses[(visits[index] - 1) % len(verses)]
        _append(timeline.vocal, bar.vocal, time, verse, ties[0])
        _append(timeline.instrumental, bar.instrumental, time, verse, ties[1])
        time = on_some_grid(time + bar.length)
    if skipped := set(range(len(bars))) - set(visits):
        report.append(f"the repeats and jumps never reach {count(len(skipped), 'bar')}, from bar {min(skipped) + 1}")
    if len(timeline.bars) > len(bars):
        report.append(f"the repeats were played out: {count(len(bars), 'bar')} became {len(timeline.bars):,}")
    if any(len({verse for note in bars[index].vocal for verse in note.lyrics}) > visits[index] for index in visits):
        report.append("the lyrics have more verses than the music has repeats; the later ones went")
    return timeline


def _append(notes: list[Note], written: list[WrittenNote], time: Fraction, verse: int, ties: dict[int, int]) -> None:
    for note in written:
        onset, held, lyric = time + note.offset, ties.pop(note.pitch, None), note.lyrics.get(verse, "")
        if held is not None and notes[held].end == onset:
            first = notes[held]
            # A tie may be meant for another verse. Its note stays whole, but the syllable is not lost.
            lyric = joined(first.lyric, lyric) if lyric != first.lyric and any(map(str.isalpha, lyric)) else first.lyric
            notes[held] = first._replace(duration=first.duration + note.duration, lyric=lyric)
        else:
            held = len(notes)
            notes.append(Note(onset, note.duration, note.pitch, lyric))
        if note.tied:
            ties[note.pitch] = held
