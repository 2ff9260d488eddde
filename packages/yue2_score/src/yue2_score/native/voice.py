"""Reading one voice of the native dialect, bar by bar. Times here are whole units."""

import re
from fractions import Fraction

from yue2_score import chords, pitch
from yue2_score.abc.pitch import NOTE, Accidentals, natural
from yue2_score.errors import MAX_NOTES, ScoreError
from yue2_score.events import LENGTHS, Chord, Meter, Note, pieces

TOKEN = re.compile(
    rf'(?:(?:{NOTE}|z)(?P<length>[1-9][0-9]{{0,5}})?\s*(?P<tie>-)?|"(?P<chord>[^"]*)"|\[K:(?P<key>[^\]]*)\]|(?P<other>\S))'
)


def split_bars(line: str) -> list[str]:
    """The bars of a music line, with each of a run of silent ones as "Z"."""
    bars = []
    for text in map(str.strip, line.removesuffix("|").split("|")):
        run = re.fullmatch(r"Z([1-9][0-9]{0,2})?", text)
        bars += ["Z"] * int(run[1] or 1) if run else [text]
    return bars


class Voice:
    def __init__(self, name: str, unit: int, key: str, bar: int = 0, splits_end_chords: bool = True) -> None:
        self.splits_end_chords = splits_end_chords
        self.name, self.unit, self.bar, self.time = name, unit, bar, 0
        self.spans: list[list[int]] = []  # Start, end, pitch.
        self.chord_spans: list[tuple[int, int, str]] = []
        self.keys: dict[int, str] = {}
        self.tied_from: int | None = None  # The written note, without its accidental, that an open tie leaves.
        self.has_odd_lengths = False
        self.line: int | None = None
        self.set_key(key)

    def set_key(self, key: str) -> None:
        if key not in pitch.SHARPS:
            raise self.error(f"{key!r:.20} is not one of the thirty keys, such as Bb or F#m")
        self.key = self.keys[self.time] = key
        self.accidentals = Accidentals(pitch.signature(pitch.SHARPS[key]))

    def error(self, cause: str) -> ScoreError:
        return ScoreError(cause, self.line, self.bar or None)

    def notes(self, shift: Fraction = Fraction(0)) -> list[Note]:
        return [Note(*self._quarters(start, end, shift), pitch) for start, end, pitch in self.spans]

    def chords(self, shift: Fraction = Fraction(0)) -> list[Chord]:
        return [Chord(*self._quarters(start, end, shift), symbol) for start, end, symbol in self.chord_spans]

    def read_bar(self, text: str, meter: Meter) -> None:
        self.bar += 1
        self.accidentals.new_bar()
        full, remainder = divmod(meter.numerator * self.unit, meter.denominator)
        if remainder:
            raise self.error(f"a bar of {meter} is not a whole number of 1/{self.unit} notes")
        start = self.time
        if text == "Z":
            self._rest(full)
        else:
            self._read_tokens(text, start + full)
        if self.time - start != full:
            raise self.error(f"{self.name} has {self.time - start} units of 1/{self.unit}, but {meter} needs {full}")

    def _read_tokens(self, text: str, barline: int) -> None:
        chord: tuple[int, str] | None = None
        run: list[int] = []  # The pieces of the note or rest that is being read.
        resting = False
        for token in TOKEN.finditer(text):
            accidental, name, digits, tie, symbol, key, other = token.groups()
            if other:
                cause = "a chord's closing quote is missing" if other == '"' else f"{other!r} is not music"
                raise self.error(f"{cause}, at {text[token.start() :]!r:.24}")
            if symbol is not None or key is not None or not (self.tied_from is not None if name else resting):
                chord, run = self._after_run(chord, run), []
            if key is not None:
                self.set_key(key.strip())
            elif symbol is not None:
                if not chords.NATIVE.fullmatch(symbol):
                    raise chords.unknown(symbol, self.line, self.bar)
                self._end_chord(chord, self.time)
                chord = self.time, symbol
            else:
                length, resting = int(digits or 1), not name
                self.has_odd_lengths |= length not in LENGTHS
                if self.time + length <= barline:  # Otherwise the bar is refused.
                    run += [length] if length in LENGTHS else pieces(length)
                if name:
                    self._note(accidental, name, length, bool(tie))
                elif tie:
                    raise self.error("a rest cannot be tied")
                else:
                    self._rest(length)
        self._end_chord(self._after_run(chord, run), self.time)

    def _note(self, accidental: str | None, name: str, length: int, tie: bool) -> None:
        if "," in name and "'" in name:
            raise self.error(f"{name!r:.20} has both octave marks")
        sounding = self.accidentals.pitch(accidental, name)
        if self.tied_from is None:
            if not 0 <= sounding < 128 or len(self.spans) >= MAX_NOTES:
                raise self.error(f"{name!r:.20} is outside MIDI's range, or past the limit of {MAX_NOTES:,} notes")
            self.spans.append([self.time, self.time + length, sounding])
        elif sounding == self.spans[-1][2] or (not accidental and natural(name) == self.tied_from):
            self.spans[-1][1] += length
        else:
            raise self.error(f"a tie in {self.name} leads to another pitch, {name!r:.20}")
        self.tied_from = natural(name) if tie else None
        self.time += length

    def _rest(self, length: int) -> None:
        if self.tied_from is not None:
            raise self.error(f"a tie in {self.name} leads to a rest")
        self.time += length

    def _after_run(self, chord: tuple[int, str] | None, run: list[int]) -> tuple[int, str] | None:
        """A chord has no end sign: it ends where a note or rest is split as the writer would not split it otherwise."""
        if self.splits_end_chords and chord and len(run) > 1 and pieces(sum(run)) != run:
            longest = next(at for at, length in enumerate(run) if length != LENGTHS[0])  # No cut shows among those.
            for cut in range(longest + 1, len(run)):
                before, after = run[:cut], run[cut:]
                if pieces(sum(before)) != before:
                    break
                if pieces(sum(after)) == after:
                    self._end_chord(chord, self.time - sum(after))
                    return None
        return chord

    def _end_chord(self, chord: tuple[int, str] | None, end: int) -> None:
        if chord:
            if chord[0] == end:
                raise self.error(f'the chord "{chord[1]}" stands before no note or rest')
            self.chord_spans.append((chord[0], end, chord[1]))

    def _quarters(self, start: int, end: int, shift: Fraction) -> tuple[Fraction, Fraction]:
        onset = Fraction(4 * start, self.unit)
        return onset + shift if shift else onset, Fraction(4 * (end - start), self.unit)
