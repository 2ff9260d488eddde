"""Checking a score, and bringing it to the one form that the native dialect can write and read back."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from fractions import Fraction
from numbers import Integral
from typing import TYPE_CHECKING, Any

from yue2_score import chords
from yue2_score.errors import MAX_BARS, MAX_NOTES, MAX_QUARTERS, ScoreError
from yue2_score.events import Chord, Key, Meter, Note, Section, pieces
from yue2_score.pitch import SHARPS

if TYPE_CHECKING:
    from yue2_score.score import Score

UNITS = tuple(2**power for power in range(11))
TICKS = UNITS[-1] // 4  # In a quarter note. Checks run on whole ticks, since fractions are slow.
MAX_TEMPO, MAX_BEATS = 1000, 128
# What word processors and chat programs put in place of plain characters.
LOOK_ALIKES = str.maketrans(dict.fromkeys("“”„″", '"') | dict.fromkeys("‘’′", "'") | {"\u00a0": " ", "\ufeff": None})


def fields_of(score: Score) -> dict[str, Any]:
    tempo, meters = legal_tempo(score.tempo), _meters(score)
    grid = _Grid(score)
    vocal, instrumental = grid.notes(score.vocal), grid.notes(score.instrumental)
    keys, harmony = _keys(score, grid), grid.spans(score.chords, Chord)
    for chord in harmony:
        if not chords.NATIVE.fullmatch(chord.symbol):
            raise chords.unknown(chord.symbol, bar=score.bar_at(chord.onset))
    usual = min(4 * max(meter.denominator for meter in meters), UNITS[-1])
    unit = max(legal_unit(score.unit or usual), grid.coarsest_unit())
    return {
        "tempo": tempo,
        "meters": meters,
        "keys": keys,
        "vocal": vocal,
        "instrumental": instrumental,
        "chords": _writable_chords(harmony, vocal, keys, grid.barlines, UNITS[-1] // unit),
        "sections": _sections(score, grid),
        "unit": unit,
        "report": tuple(score.report),
    }


def legal_tempo(tempo: int, line: int | None = None) -> int:
    if isinstance(tempo, bool) or not isinstance(tempo, Integral) or not 1 <= tempo <= MAX_TEMPO:
        raise ScoreError(f"the tempo must be a whole number from 1 to {MAX_TEMPO}, not {tempo}", line)
    return int(tempo)


def legal_unit(unit: int, line: int | None = None) -> int:
    if unit not in UNITS:
        raise ScoreError(f"the unit must be a power of two up to {UNITS[-1]}, not {unit}", line)
    return unit


def legal_meter(beats: int, beat: int, line: int | None = None, bar: int | None = None) -> Meter:
    if beats not in range(1, MAX_BEATS + 1) or beat not in UNITS:
        raise ScoreError(f"{beats}/{beat:.6g} is not a meter: up to {MAX_BEATS} beats over a power of two", line, bar)
    return Meter(beats, beat)


def _ticks(time: Fraction) -> int:
    return time.numerator * TICKS // time.denominator


class _Grid:
    """Checks times, and learns how fine a grid they need."""

    def __init__(self, score: Score) -> None:
        self.barlines = [_ticks(time) for time in score.barlines]
        self.bits = 4 * TICKS  # All ticks, or-ed: the lowest bit set is the step that divides them all.
        for tick in self.barlines:
            self.bits |= tick

    def coarsest_unit(self) -> int:
        return UNITS[-1] // (self.bits & -self.bits)

    def tick(self, time: Fraction) -> int:
        if TICKS % time.denominator:
            raise self.error(f"{time} quarter notes is not on a grid of halves: no tuplets", _ticks(time))
        tick = _ticks(time)
        self.bits |= tick
        return tick

    def error(self, cause: str, tick: int) -> ScoreError:
        return ScoreError(cause, bar=bisect_right(self.barlines, tick))

    def spans[Span: (Note, Chord)](self, events: Iterable[Span], kind: type[Span]) -> tuple[Span, ...]:
        """In order of time, once it is known that they lie within the score, one at a time."""
        timed = []
        for event in events:
            if not (type(event) is kind and type(event[0]) is type(event[1]) is Fraction):
                event = kind(Fraction(event[0]), Fraction(event[1]), *event[2:])
            timed.append((self.tick(event.onset), self.tick(event.duration), event))
        if len(timed) > MAX_NOTES:
            raise ScoreError(f"a voice may have at most {MAX_NOTES:,} notes or chords")
        timed.sort()
        end, name = 0, kind.__name__.lower()
        for onset, duration, _ in timed:
            if duration <= 0 or onset < 0 or onset + duration > self.barlines[-1]:
                raise self.error(f"a {name} has no length, or lies outside the score", onset)
            if onset < end:
                raise self.error(f"two {name}s sound at once", onset)
            end = onset + duration
        return tuple(event for _, _, event in timed)

    def notes(self, events: Iterable[Note]) -> tuple[Note, ...]:
        notes = self.spans(events, Note)
        for note in notes:
            if note.pitch not in range(128):
                raise self.error(f"the pitch {note.pitch} is outside MIDI's range of 0 to 127", _ticks(note.onset))
        return tuple(note if type(note.pitch) is int else note._replace(pitch=int(note.pitch)) for note in notes)


def _meters(score: Score) -> tuple[Meter, ...]:
    if not 1 <= len(score.meters) <= MAX_BARS:
        raise ScoreError(f"a score must have from 1 to {MAX_BARS:,} bars, not {len(score.meters):,}")
    meters = tuple(legal_meter(*meter, bar=number) for number, meter in enumerate(score.meters, 1))
    if score.barlines[-1] > MAX_QUARTERS:
        raise ScoreError(f"a score may last at most {MAX_QUARTERS:,} quarter notes")
    return meters


def _keys(score: Score, grid: _Grid) -> tuple[Key, ...]:
    """Of several at one time the last holds, and one that changes nothing is dropped."""
    keys: list[Key] = []
    for onset, name in sorted({Fraction(onset): name for onset, name in score.keys}.items()):
        if name not in SHARPS:
            raise grid.error(f"{name!r} is not one of the thirty keys, such as Bb or F#m", _ticks(onset))
        if (not keys or keys[-1].name != name) and grid.tick(onset) < grid.barlines[-1]:
            keys.append(Key(onset, name))
    if not keys or keys[0].onset != 0:
        raise ScoreError("the first key must start at time 0")
    return tuple(keys)


def _sections(score: Score, grid: _Grid) -> tuple[Section, ...]:
    """Neighbours with the same label are one section."""
    sections: list[Section] = []
    starts = set(score.barlines[:-1])
    for onset, text in sorted(score.sections, key=lambda section: section[0]):
        # Reading ABC would tidy curly quotes and code fences away, even here.
        label = " ".join(text.translate(LOOK_ALIKES).replace("`", "'").split()).strip("% ")
        if onset not in starts or not label or not label.isprintable():
            raise grid.error("a section needs a printable label, and must start with a bar", _ticks(Fraction(onset)))
        if not sections or sections[-1].label != label:
            sections.append(Section(Fraction(onset), label))
    return tuple(sections)


def _writable_chords(
    harmony: tuple[Chord, ...], vocal: tuple[Note, ...], keys: tuple[Key, ...], barlines: list[int], step: int
) -> tuple[Chord, ...]:
    """The chords as they read back from the dialect, which restates them in each bar and has no sign for their end.

    An end inside a bar shows only if it splits a note or rest in an unusual way. Otherwise the chord holds on.
    """
    onsets = [_ticks(chord.onset) for chord in harmony]
    bars, cuts = set(barlines), None
    spans: list[tuple[int, int, str]] = []
    for chord, onset, following in zip(harmony, onsets, [*onsets[1:], barlines[-1]], strict=False):
        end = onset + _ticks(chord.duration)
        if end != following and end not in bars:
            cuts = cuts or sorted(
                {*bars, *onsets, *(_ticks(key.onset) for key in keys)}
                | {_ticks(time) for note in vocal for time in (note.onset, note.end)}
            )
            index = bisect_left(cuts, end)
            before, after = (end - cuts[index - 1]) // step, (cuts[index] - end) // step
            if pieces(before) + pieces(after) == pieces(before + after):
                end = min(following, barlines[bisect_left(barlines, end)])
        if spans and spans[-1][1:] == (onset, chord.symbol) and onset in bars:
            onset = spans.pop()[0]
        spans.append((onset, end, chord.symbol))
    return tuple(Chord(Fraction(onset, TICKS), Fraction(end - onset, TICKS), symbol) for onset, end, symbol in spans)
