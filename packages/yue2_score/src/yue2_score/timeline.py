"""Imported music as it is played, and its fitting to the dialect: full bars, a grid, and one note at a time."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, pairwise

from yue2_score.errors import MAX_BARS, MAX_NOTES, MAX_QUARTERS, ScoreError, count, first_few
from yue2_score.events import Chord, Key, Meter, Note, Section
from yue2_score.normal_form import MAX_BEATS, MAX_TEMPO, UNITS
from yue2_score.score import Score

DEFAULT_TEMPO = 120
USUAL_FINEST_UNIT = 32  # The model's own scores go no finer.
LONGEST_FREE_BAR = Fraction(8)  # Quarter notes. A longer bar without a meter is divided.
COMMON_TIME = Meter(4, 4)

Snap = Callable[[Fraction], Fraction]


@dataclass
class Timeline:
    """Times are quarter notes from the start, on no grid. Each bar is its real length and its meter, if it has one."""

    bars: list[tuple[Fraction, Meter | None]] = field(default_factory=list)
    vocal: list[Note] = field(default_factory=list)
    instrumental: list[Note] = field(default_factory=list)
    chords: list[tuple[Fraction, str | None]] = field(default_factory=list)  # Native; each holds until the next.
    keys: list[Key] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    tempos: list[tuple[Fraction, float]] = field(default_factory=list)  # In quarter notes a minute.
    unit: int | None = None  # The grid to use unless it loses a note. Without one, it follows from the notes.
    report: list[str] = field(default_factory=list)

    def to_score(self) -> Score:
        if len(self.bars) > MAX_BARS or sum(length for length, _ in self.bars) > MAX_QUARTERS:
            raise ScoreError(f"the music is too long: the limits are {MAX_BARS:,} bars and {MAX_QUARTERS:,} quarters")
        if max(len(self.vocal), len(self.instrumental)) > MAX_NOTES:
            raise ScoreError(f"a voice may have at most {MAX_NOTES:,} notes")
        report = list(self.report)
        bars = _joined([bar for bar in self.bars if bar[0] > 0], report)
        if not bars or not (self.vocal or self.instrumental or self.chords or self.unit):
            raise ScoreError("there are no notes or chords in it")
        tempo = _mean_tempo(self.tempos, sum((length for length, _ in bars), Fraction(0)), report)
        voices = [_top_line(notes, report) for notes in (self.vocal, self.instrumental)]
        first_length, first_meter = bars[0]
        lead = max(first_meter.quarters - first_length, Fraction(0)) if first_meter and len(bars) > 1 else Fraction(0)
        if lead:
            bars[0] = first_length + lead, first_meter
            report.append("the upbeat was filled to a whole bar with rests")
        unit = self._grid(bars, voices, lead)

        def snap(time: Fraction) -> Fraction:
            return _nearest(time + lead, unit)

        meters = _meters(bars, unit, report)
        barlines = list(accumulate((meter.quarters for meter in meters), initial=Fraction(0)))
        vocal, instrumental = (_snapped(notes, snap, barlines[-1]) for notes in voices)
        if moved := sum(snap(n.onset) != n.onset + lead or snap(n.end) != n.end + lead for v in voices for n in v):
            report.append(f"{count(moved, 'note')} moved to the nearest 1/{unit} note")
        if lost := sum(map(len, voices)) - len(vocal) - len(instrumental):
            report.append(f"{count(lost, 'note')} had no place on the grid, and went")
        keys = [Key(snap(onset) if index else Fraction(0), name) for index, (onset, name) in enumerate(self.keys)]
        chords = _held([(snap(onset), symbol) for onset, symbol in self.chords], barlines[-1], bool(self.unit))
        sections = [
            Section(_nearest_bar(snap(onset), barlines) if onset else onset, label) for onset, label in self.sections
        ]
        return Score(tempo, meters, keys, vocal, instrumental, chords, sections, unit, report)

    def _grid(self, bars: list[tuple[Fraction, Meter | None]], voices: list[list[Note]], lead: Fraction) -> int:
        """A quarter of a beat, or as much finer as the written notes ask for, or as it takes to lose none."""
        notes = [note for voice in voices for note in voice]
        times = [time + lead for note in notes for time in (note.onset, note.end)]
        times += [onset + lead for onset, _ in self.chords] + [length for length, _ in bars]
        needed = [4 * time.denominator for time in times if time.denominator in UNITS]
        needed += [4 * (meter or COMMON_TIME).denominator for _, meter in bars]
        unit = self.unit or min(max(needed), USUAL_FINEST_UNIT)
        unit = max([unit, *(meter.denominator for _, meter in bars if meter and meter.denominator in UNITS)])
        while unit < UNITS[-1] and any(
            _nearest(note.onset + lead, unit) == _nearest(note.end + lead, unit) for note in notes
        ):
            unit *= 2
        return unit


def _nearest(time: Fraction, unit: int) -> Fraction:
    """The nearest point of the grid, and the later of two."""
    return Fraction((time.numerator * unit + 2 * time.denominator) // (4 * time.denominator) * 4, unit)


def _nearest_bar(time: Fraction, barlines: Sequence[Fraction]) -> Fraction:
    after = min(bisect_left(barlines, time), len(barlines) - 2)
    return min(barlines[after], barlines[max(after - 1, 0)], key=lambda start: abs(start - time))


def _joined(bars: list[tuple[Fraction, Meter | None]], report: list[str]) -> list[tuple[Fraction, Meter | None]]:
    """With each bar whole again that a repeat sign or a line end had split."""
    for (length, meter), times in Counter(bars).most_common(1):
        if meter and length != meter.quarters and times > max(2, len(bars) / 2) and length.denominator in UNITS:
            denominator = max(meter.denominator, (length / 4).denominator)
            true = Meter(int(length * denominator / 4), denominator)
            report.append(f"the meter is given as {meter}, but most bars are in {true}; check the note lengths")
            bars = [(each, true if stated == meter else stated) for each, stated in bars]
    joined = bars[:1]
    for length, meter in bars[1:]:
        if meter and len(joined) > 1 and joined[-1] == (meter.quarters - length, meter):
            joined[-1] = meter.quarters, meter
        else:
            joined.append((length, meter))
    if len(joined) < len(bars):
        report.append(f"{count(len(bars) - len(joined), 'pair')} of short bars became one full bar each")
    return joined


def _meters(bars: list[tuple[Fraction, Meter | None]], unit: int, report: list[str]) -> list[Meter]:
    """A bar that does not fill its meter gets one of its own, so that no note moves. The last is filled with rests."""
    meters, odd = [], []
    ends = [_nearest(time, unit) for time in accumulate((length for length, _ in bars), initial=Fraction(0))]
    for index, ((_, meter), (start, end)) in enumerate(zip(bars, pairwise(ends), strict=True)):
        length, usual = end - start, meter or COMMON_TIME
        if usual.denominator not in UNITS:
            usual = COMMON_TIME
        if length == usual.quarters or (index == len(bars) - 1 and length < usual.quarters):
            meters.append(usual)
            continue
        if meter and length:
            odd.append(len(meters) + 1)
        while length > max(LONGEST_FREE_BAR, 2 * usual.quarters):
            meters.append(usual)
            length -= usual.quarters
        while length:
            denominator = max(usual.denominator, (length / 4).denominator)
            meters.append(Meter(min(int(length * denominator / 4), MAX_BEATS), denominator))
            length -= meters[-1].quarters
    if odd:
        report.append(f"{count(len(odd), 'bar')} too long or too short got a meter of its own: {first_few(odd)}")
    return meters


def _top_line(notes: list[Note], report: list[str]) -> list[Note]:
    """The highest of the notes that start together, each ended by the next."""
    highest = {note.onset: note for note in sorted(notes, key=lambda note: note.pitch) if note.duration > 0}
    line = [highest[onset] for onset in sorted(highest)]
    if len(line) < len(notes):
        report.append(f"{count(len(notes) - len(line), 'note')} below the top of a chord went")
    return [
        note._replace(duration=after.onset - note.onset) if after and after.onset < note.end else note
        for note, after in zip(line, [*line[1:], None], strict=False)
    ]


def _snapped(notes: list[Note], snap: Snap, end: Fraction) -> list[Note]:
    spans = [(snap(note.onset), min(snap(note.end), end), note) for note in notes]
    return [note._replace(onset=onset, duration=stop - onset) for onset, stop, note in spans if stop > onset]


def _held(changes: list[tuple[Fraction, str | None]], end: Fraction, restate: bool) -> list[Chord]:
    """Of several chords at one time the first counts, and one that repeats the last counts only with `restate`."""
    starts: list[tuple[Fraction, str | None]] = []
    for onset, symbol in sorted(dict(reversed(changes)).items(), key=lambda change: change[0]):
        if onset < end and (restate or not starts or starts[-1][1] != symbol):
            starts.append((onset, symbol))
    return [
        Chord(onset, stop - onset, symbol) for (onset, symbol), (stop, _) in pairwise([*starts, (end, None)]) if symbol
    ]


def _mean_tempo(tempos: list[tuple[Fraction, float]], end: Fraction, report: list[str]) -> int:
    """The one tempo at which the music lasts as long as it did."""
    marks = sorted((onset, tempo) for onset, tempo in dict(tempos).items() if tempo > 0 and onset < end)
    if not marks:
        report.append(f"no tempo is given, so it is {DEFAULT_TEMPO}")
        return DEFAULT_TEMPO
    starts = [Fraction(0), *(onset for onset, _ in marks[1:]), end]
    minutes = sum(
        float(stop - start) / tempo for (start, stop), (_, tempo) in zip(pairwise(starts), marks, strict=True)
    )
    mean, rounded = min(max(round(end / minutes), 1), MAX_TEMPO), {round(tempo) for _, tempo in marks}
    if rounded != {mean}:
        report.append(f"tempos from {min(rounded)} to {max(rounded)} became one of {mean}")
    return mean
