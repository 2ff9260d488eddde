"""Reading one voice of ordinary ABC into written bars."""

import re
from fractions import Fraction

from yue2_score import chords, pitch
from yue2_score.abc import fields as abc_fields
from yue2_score.abc.pitch import NOTE, Accidentals, natural
from yue2_score.errors import MAX_BARS, MAX_NOTES, ScoreError, on_some_grid
from yue2_score.events import Meter
from yue2_score.repeats import WrittenBar, WrittenNote

LENGTH = r"(?P<top>\d{1,4})?(?P<slashes>/{0,6})(?P<bottom>[1-9]\d{0,3})?"
PASSES = r"[1-9](?:[,-][1-9])*"
SINGLE = re.compile(rf"{NOTE}{LENGTH}(?P<tie>\s*-)?")
TOKEN = re.compile(
    rf"""(?P<sound>(?:{NOTE}|(?P<rest>[zx])|\[(?P<stack>[^\]:|\d][^\]:|]*)\]|\+(?!f+\+)(?P<old_stack>[A-Ga-g^_=,'/\d\s]{{2,}})\+)
        {LENGTH})
    |(?P<barline>(?::*(?:\[?\||\](?=\|))[|\]]*:*|::+)(?P<passes>{PASSES})?)
    |\[(?P<ending>{PASSES}|"{PASSES}")
    |"(?P<text>[^"]*)"
    |\[(?P<field>[A-Za-z]:[^\]]*)\]
    |(?P<tie>-)
    |(?P<broken>>{{1,3}}|<{{1,3}})
    |\((?P<tuplet>[2-9](?::\d?(?::\d{{0,2}})?)?)
    |(?P<silent_bars>[ZX]\d{{0,4}})
    |(?P<grace>\{{[^}}]*\}})
    |(?P<overlay>&[^|:]*)
    |(?P<decoration>![^!\s|]*!|\+[^+\s|]*\+|[OS])
    |(?P<ignored>\([,']|[\s().~HJLMPRTuv`$!\\]|y\d*)
    |(?P<other>.)""",
    re.VERBOSE,
)
SIGNS = {
    "segno": r"S|(?i:segno)",
    "coda": r"O|(?i:coda)",
    "to coda": r"(?i:(?:da|to) ?coda)",
    "fine": r"(?i:fine\.?)",
    "da capo": r"(?i:(?:D\. ?C\.?|da ?capo)(?: ?al ?\w+)?)",
    "dal segno": r"(?i:(?:D\. ?S\.?|dal ?segno)(?: ?al ?\w+)?)",
}
OPENING_SIGNS = {"segno", "coda"}
MAX_VERSES = 99


class Voice:
    """Give it the voice's fields, music and words in order. A `strict` one takes only native chords."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.bars: list[WrittenBar] = []
        self.lines: list[int] = []  # Where each bar starts.
        self.line = 0
        self.dropped: set[str] = set()
        self.respelled: dict[str, str] = {}
        self.meter: Meter | None = None
        self.unit: Fraction | None = None
        self.key, self.accidentals = "C", Accidentals(pitch.signature(0))
        self.reach = "pitch"
        self.shifts: dict[str, int] = {}
        self.bar = WrittenBar()
        self.endings: frozenset[int] = frozenset()
        self.in_repeat = self.leaves_for_coda = False
        self.latest: list[WrittenNote] = []  # The notes of the last sound.
        self.latest_length = Fraction(0)
        self.spelled: dict[int, int] = {}  # Their pitches, by their natural ones.
        self.next_factor, self.tuplet_factor, self.tuplet_left = Fraction(1), Fraction(1), 0
        self.unsung: list[tuple[int, list[WrittenNote]]] = []  # Each sound since the last words, with its bar.
        self.verse = self.note_count = 0

    def error(self, cause: str) -> ScoreError:
        return ScoreError(cause, self.line, len(self.bars) + 1)

    def field(self, name: str, value: str) -> None:
        try:
            self._field(name, value.strip())
        except ValueError as error:
            raise ScoreError(str(error), self.line) from None

    def music(self, text: str) -> None:
        if self.verse:
            self.unsung, self.verse = [], 0
        for token in TOKEN.finditer(text):
            kind = token.lastgroup
            if kind == "sound":
                self._sound(token)
            elif kind == "barline":
                self._barline(token[0].rstrip("0123456789,-"), token["passes"])
            elif kind == "field":
                self.field(token[kind][0], token[kind][2:])
            elif kind == "other":
                cause = "a closing quote is missing" if token[0] == '"' else f"{token[0]!r} is not music"
                raise self.error(f"{cause}, at {text[token.start() :]!r:.24}")
            elif kind and kind != "ignored":
                getattr(self, f"_{kind}")(token[kind])

    def words(self, text: str) -> None:
        """Set a w: line under the music above it. Further lines are further verses."""
        self.verse, at = self.verse + 1, 0
        for syllable in abc_fields.syllables(text) if self.verse <= MAX_VERSES else ():
            if syllable == abc_fields.NEXT_BAR:
                while 0 < at < len(self.unsung) and self.unsung[at][0] == self.unsung[at - 1][0]:
                    at += 1
            elif at < len(self.unsung):
                for note in self.unsung[at][1] if syllable else ():
                    note.lyrics[self.verse] = syllable
                at += 1

    def section(self, label: str) -> None:
        self.close_bar()
        self.bar.sections.append(label)

    def close_bar(self) -> None:
        """A bar with no length stays open, and keeps its marks for the music that follows."""
        if not self.bar.length:
            if self.bars:  # No note came after these signs, so they close the bar before.
                self.bars[-1].signs |= self.bar.signs - OPENING_SIGNS
                self.bar.signs &= OPENING_SIGNS
            return
        self.bar.endings = self.endings
        self.bars.append(self.bar)
        self.bar = WrittenBar(meter=self.meter, key=self.key)

    def _field(self, name: str, value: str) -> None:
        if name == "M":
            self.meter = abc_fields.meter(value)
            self.bar.meter = self.bar.meter if self.bar.length else self.meter
        elif name == "L":
            self.unit = abc_fields.unit(value)
        elif name == "Q" and (tempo := abc_fields.tempo(value, self.default_unit())):
            self.bar.tempos.append((self.bar.length, tempo))
        elif name == "P" and re.fullmatch(f"[A-Z]|{abc_fields.SECTION_NAME}", value):
            self.section(value.lower() if len(value) > 1 else value)
        elif name in "PW" and value:
            self.dropped.add("the words in W: lines" if name == "W" else f'the remark "{value:.20}"')
        elif name == "I" and (reach := re.fullmatch("propagate-accidentals +(not|octave|pitch)", value)):
            self.reach = reach[1]
        if name in "KV":
            self.shifts |= abc_fields.transpositions(value)
        if name == "K" and (key := abc_fields.key(value)):
            self.key, self.accidentals = key[0], Accidentals(key[1])
            if semitones := self.shifts.get("transpose", 0) % 12:
                self.key = pitch.key_on(pitch.tonic(self.key) + semitones, self.key.endswith("m"))
            if self.bar.length:
                self.bar.key_changes.append((self.bar.length, self.key))
            else:
                self.bar.key = self.key

    def default_unit(self) -> Fraction:
        return self.unit or Fraction(1, 4 if self.meter and self.meter.quarters < 3 else 2)

    def _sound(self, token: re.Match[str]) -> None:
        stack = token["stack"] or token["old_stack"]
        members = [] if token["rest"] else [token]
        if stack:
            bare = re.sub(r'![^!]*!|"[^"]*"', "", stack)
            members = list(SINGLE.finditer(bare))
            if not members or re.search("(?![xyzHLTuv])[A-Za-z]", SINGLE.sub("", bare)):
                raise self.error(f"{token[0]!r:.24} is not music")
        factor = self.default_unit() * self.next_factor * (_multiple(token) if stack else 1)
        if self.tuplet_left:
            factor, self.tuplet_left = factor * self.tuplet_factor, self.tuplet_left - 1
        length = factor * _multiple(members[0] if members else token)
        held = {note.pitch for note in self.latest if note.tied}
        notes, spelled, shift = [], {}, sum(self.shifts.values())
        for member in members:
            written = natural(member["name"])
            sounding = self.accidentals.pitch(member["accidental"], member["name"], self.reach) + shift
            if not member["accidental"] and self.spelled.get(written) in held:
                sounding = self.spelled[written]  # A tie carries its accidental over the barline.
            if not 0 <= sounding < 128:
                raise self.error(f"{member['name']!r:.20} is outside MIDI's range")
            spelled[written] = sounding
            is_tied = bool(stack and member["tie"])
            notes.append(WrittenNote(self.bar.length, factor * _multiple(member), sounding, is_tied))
        self.bar.vocal += notes
        self.note_count += len(notes)
        if notes:
            self.unsung.append((len(self.bars), notes))
        self.latest, self.latest_length, self.spelled, self.next_factor = notes, length, spelled, Fraction(1)
        self._advance(length)

    def _advance(self, length: Fraction) -> None:
        if len(self.bars) >= MAX_BARS or self.note_count > MAX_NOTES:
            raise self.error(f"the music passes the limits of {MAX_BARS:,} bars and {MAX_NOTES:,} notes")
        if len(self.lines) == len(self.bars):
            self.lines.append(self.line)
        self.bar.length = on_some_grid(self.bar.length + length)

    def _barline(self, sign: str, passes: str | None) -> None:
        self.close_bar()
        self.accidentals.new_bar()
        opens, closes = sign.endswith(":"), sign.startswith(":")
        if closes and self.bars:
            self.bars[-1].times = 1 + max(1, len(sign) - len(sign.lstrip(":")) if "|" in sign else 1)
        if sign != "|":
            # Without an opening sign, a repeat goes back to the last double bar.
            self.in_repeat = self.in_repeat and not (closes or self.endings)
            self.bar.starts_repeat |= opens or not (closes or self.in_repeat)
            self.in_repeat |= opens
            self.endings = frozenset()
        if passes:
            self._ending(passes)

    def _ending(self, passes: str) -> None:
        self.close_bar()
        self.bar.starts_repeat = False
        spans = [[int(number) for number in span.split("-")] for span in passes.strip('"').split(",")]
        self.endings = frozenset(turn for span in spans for turn in range(span[0], span[-1] + 1))

    def _text(self, text: str) -> None:
        text = text.strip()
        if self.strict and text[:1] not in "^_<>@" and not chords.NATIVE.fullmatch(text):
            raise chords.unknown(text, self.line, len(self.bars) + 1)
        if re.fullmatch(r"N\.? ?C\.?", text):
            self.bar.chords.append((self.bar.length, None))
        elif symbol := chords.nearest(text):
            if self.bar.chords and self.bar.chords[-1][0] == self.bar.length:
                self.dropped.add("the second of two chords on one note")
            semitones = self.shifts.get("transpose", 0) % 12
            sounding = chords.transposed(symbol, semitones, self.key) if semitones else symbol
            self.bar.chords.append((self.bar.length, sounding))
            if symbol != text:
                self.respelled[text] = symbol
        elif text and not self._decoration(text.lstrip("^_<>@")) and text[0] not in "^_<>@":
            self.dropped.add(f'the text "{text:.20}", which is not a known chord')
            if re.match(r"[A-G][#b]?\D{0,4}\d", text):  # It was meant as one, so the last must not sound on.
                self.bar.chords.append((self.bar.length, None))

    def _decoration(self, text: str) -> bool:
        """Note the signs that direct the playing. Returns whether it was one."""
        sign = next((sign for sign, pattern in SIGNS.items() if re.fullmatch(pattern, text.strip("!+"))), None)
        if sign == "coda" and not self.leaves_for_coda:
            sign = "to coda"  # Of two coda signs, the first is where the jump leaves.
        self.leaves_for_coda |= sign == "to coda"
        if sign:
            if sign in OPENING_SIGNS and self.bar.meter and self.bar.length >= self.bar.meter.quarters:
                self.close_bar()
            self.bar.signs.add(sign)
        return bool(sign)

    def _tie(self, _: str) -> None:
        for note in self.latest:
            note.tied = True

    def _broken(self, arrows: str) -> None:
        if not self.bar.length:
            raise self.error(f"{arrows} needs a note before it in the same bar")
        short = Fraction(1, 2 ** len(arrows))
        first, self.next_factor = (2 - short, short) if arrows[0] == ">" else (short, 2 - short)
        for note in self.latest:
            note.duration *= first
        self.bar.length += self.latest_length * (first - 1)

    def _tuplet(self, text: str) -> None:
        notes, time, affected = (int(number or 0) for number in [*text.split(":"), "", ""][:3])
        compound = bool(self.meter and self.meter.numerator in (6, 9, 12))
        time = time or {2: 3, 3: 2, 4: 3, 6: 2, 8: 3}.get(notes, 3 if compound else 2)
        self.tuplet_factor, self.tuplet_left = Fraction(time, notes), affected or notes

    def _silent_bars(self, text: str) -> None:
        self.latest = []
        for index in range(int(text[1:] or 1)):
            if index:
                self.close_bar()
            self._advance(self.meter.quarters if self.meter else Fraction(4))

    def _grace(self, _: str) -> None:
        self.dropped.add("grace notes")

    def _overlay(self, _: str) -> None:
        self.dropped.add("the lower line of overlaid bars")


def _multiple(token: re.Match[str]) -> Fraction:
    """A written length, in units: "3/2", "/", "//", "4"."""
    return Fraction(int(token["top"] or 1), int(token["bottom"] or 2 ** len(token["slashes"])))
