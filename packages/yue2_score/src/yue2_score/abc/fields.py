"""The values of ordinary ABC's fields. Each parser raises ValueError with the cause."""

import re
import unicodedata
from fractions import Fraction

from yue2_score import pitch
from yue2_score.abc.pitch import ALTERATIONS
from yue2_score.errors import MAX_BARS
from yue2_score.events import Meter
from yue2_score.normal_form import UNITS

# The sharps that each mode has beyond the major key on the same note.
MODES = {"lyd": 1, "maj": 0, "ion": 0, "mix": -1, "dor": -2, "m": -3, "min": -3, "aeo": -3, "phr": -4, "loc": -5}
KEY = re.compile(rf"([A-G][#b]?)\s*(?i:({'|'.join(mode for mode in MODES if mode != 'm')})[a-z]*|(m)(?![a-z]))?")
CLEF = (
    r"(?:clef=)?(?:treble|bass|alto|tenor|perc|none)\d?(?:[+-]8)?"
    r"|(?:clef|transpose|octave|middle|stafflines|name|nm|snm|m|t)=(?:\"[^\"]*\"|\S+)"
)
TEX_ACCENTS = dict(zip("`'^~\"", "\u0300\u0301\u0302\u0303\u0308", strict=True))
SECTION_NAME = r"(?i:intro|verse|(?:pre|post)?[- ]?chorus|refrain|bridge|interlude|solo|outro)(?: ?\d{1,2})?"
NEXT_BAR = "|"


def meter(text: str) -> Meter | None:
    text = text.replace(" ", "")
    if text.lower() in ("", "none"):
        return None
    match = re.fullmatch(r"\(?(\d{1,3}(?:\+\d{1,3})*)\)?/([1-9]\d{0,2})", {"C": "4/4", "C|": "2/2"}.get(text, text))
    if not match or not (beats := sum(map(int, match[1].split("+")))):
        raise ValueError(f"M:{text:.20} is not a meter, such as M:3/4")
    if int(match[2]) not in UNITS:
        raise ValueError(f"M:{text:.20} is not a meter that YuE2 knows: its lower number must be a power of two")
    return Meter(beats, int(match[2]))


def unit(text: str) -> Fraction:
    """In quarter notes."""
    if not (match := re.fullmatch(r"([1-9])(?:/([1-9]\d{0,3}))?", text.replace(" ", ""))):
        raise ValueError(f"L:{text:.20} is not a note length, such as L:1/8")
    return Fraction(4 * int(match[1]), int(match[2] or 1))


def tempo(text: str, unit: Fraction) -> float | None:
    """Quarter notes a minute, or None for a tempo in words only."""
    beat, _, rate = re.sub(r'"[^"]*"', "", text).rpartition("=")
    if not (number := re.search(r"\d{1,4}(?:\.\d+)?", rate)):
        return None
    lengths = [Fraction(4 * int(top), int(bottom)) for top, bottom in re.findall(r"(\d{1,3})/([1-9]\d{0,2})", beat)]
    units = re.fullmatch(r"\s*[CL]([1-9])?\s*", beat)
    # The old standard counts a bare number in units, but people and players mean quarter notes.
    length = sum(lengths) or (unit * int(units[1] or 1) if units else Fraction(3, 2) if "♩." in beat else 1)
    return float(number[0]) * float(length)


def key(text: str) -> tuple[str, dict[str, int]] | None:
    """The nearest native key, which keeps the tonic, and the true signature. None if the field only sets a clef."""
    if text.strip().lower() in ("", "none"):
        return "C", pitch.signature(0)
    text = re.sub(r"^H[Pp]\b", "Amix", re.sub(rf"\b(?:{CLEF})", "", text.translate(pitch.SIGNS)).strip())
    if not text:
        return None
    match = KEY.match(text[0].upper() + text[1:])
    rest = text[match.end() :] if match else text
    if not match or not re.fullmatch(r"\s*(?:exp)?(?:\s*(?:\^\^|__|[\^_=])[A-Ga-g])*", rest):
        raise ValueError(f"K:{text:.20} is not a key, such as K:D, K:F#m or K:Edor")
    tonic, mode = pitch.fifths(match[1]), MODES[(match[2] or match[3] or "maj").lower()]
    signature = pitch.signature(0 if "exp" in rest else tonic + mode)
    signature |= {letter.upper(): ALTERATIONS[sign] for sign, letter in re.findall(r"([\^_=]+)([A-Ga-g])", rest)}
    minor = mode <= MODES["dor"]
    return pitch.key_with(tonic - 3 * minor, minor), signature


def transpositions(text: str) -> dict[str, int]:
    """The semitones by which each setting in a K: or V: field moves the sound."""
    found = {name: int(value) for name, value in re.findall(r"\b(transpose|octave)=([+-]?\d{1,2})", text)}
    if "octave" in found:
        found["octave"] *= 12
    if clef := re.search(r"\b(?:treble|bass|alto|tenor)\d?([+-]8)?", text):
        found["clef"] = int(clef[1] or 0) * 12 // 8
    return found


def part_order(text: str) -> str | None:
    """ "A(AB)2" → "AABAB". None if the field is a remark."""
    text = re.sub(r"[\s.]", "", text)
    while match := re.search(r"\(([A-Z]*)\)(?![0-9])|(?:\(([A-Z]*)\)|([A-Z]))(\d{1,6})", text):
        parts, times = "".join(filter(None, match.groups()[:3])), int(match[4] or 1)
        if len(text) + len(parts) * times > MAX_BARS:
            raise ValueError(f"the order of parts is too long: the limit is {MAX_BARS:,} bars")
        text = text[: match.start()] + parts * times + text[match.end() :]
    return text if re.fullmatch("[A-Z]+", text) else None


def syllables(text: str) -> list[str]:
    """A w: line, as one entry for each note ("" where the note has none), with NEXT_BAR where it skips ahead."""
    text = re.sub(r"\\([`'^~\"])([A-Za-z])", lambda accent: accent[2] + TEX_ACCENTS[accent[1]], text)
    text = re.sub(r"^\s*\d+\.[\s~]*", "", unicodedata.normalize("NFC", text)).removesuffix("\\")
    entries: list[str] = []
    last = None  # The place of the syllable that a lone hyphen continues.
    for token in re.findall(r"(?:\\-|[^\s_*|-])+-?|[_*|-]", text):
        if token == "-" and last is not None:
            entries[last] = entries[last].removesuffix("-") + "-"
        elif token not in "_*-":
            last = None if token == NEXT_BAR else len(entries)
        entries.append("" if token in "_*-" else token.replace("~", " ").replace("\\-", "-"))
    return entries
