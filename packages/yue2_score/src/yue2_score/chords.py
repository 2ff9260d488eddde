"""Chord symbols: the fifteen native qualities, their spelling, and the nearest of them to any other chord."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from yue2_score.errors import ScoreError, first_few
from yue2_score.pitch import NOTE_NAME, SHARPS, SIGNS, note_name, pitch_class

# Suffix → each tone's distance from the root in fifths. The commoner come first, and win ties.
QUALITIES = {
    "": (0, 4, 1),
    "m": (0, -3, 1),
    "7": (0, 4, 1, -2),
    "m7": (0, -3, 1, -2),
    "maj7": (0, 4, 1, 5),
    "dim": (0, -3, -6),
    "aug": (0, 4, 8),
    "sus4": (0, -1, 1),
    "sus2": (0, 2, 1),
    "6": (0, 4, 1, 3),
    "m6": (0, -3, 1, 3),
    "7sus4": (0, -1, 1, -2),
    "m7b5": (0, -3, -6, -2),
    "dim7": (0, -3, -6, -9),
    "m(maj7)": (0, -3, 1, 5),
}
INTERVALS = {suffix: frozenset(7 * tone % 12 for tone in tones) for suffix, tones in QUALITIES.items()}
NO_CHORD = "N.C."
NATIVE = re.compile(f"({NOTE_NAME})({'|'.join(map(re.escape, QUALITIES))})(?:/({NOTE_NAME}))?")

# A bass outside the chord, by its semitones above the root: m2, M2, m3, M3, 4, ♭5, 5, m6, M6, m7, M7.
BASS_FIFTHS = (0, -5, 2, -3, 4, -1, -6, 1, -4, 3, -2, 5)
# How much each interval says about a chord: the third most, then sevenths and altered fifths.
INTERVAL_WEIGHTS = (1, 1, 1, 4, 4, 1, 2, 1, 2, 1.5, 2, 2)
LOWEST_BASS, LOWEST_TONE = 40, 52  # E2 and E3, which keeps a chord under most melodies.

ORDINARY = re.compile(
    rf"(?P<root>{NOTE_NAME}):?(?P<triad>min|mi|m(?!a(?!dd|lt))|-|dim|d|o|°|ø|aug|a(?!dd|lt)|\+)?"
    r"(?P<rest>(?:(?i:maj|ma|sus|add|alt|dom|aug|dim|omit|no)|[MΔ^#b+\-(), ]|\d|/(?=\d))*)"
    r"(?:/(?P<bass>[A-Ga-g])(?P<alteration>##|#|\+|bb|b|-)?)?"
)


@lru_cache(maxsize=4096)
def split(symbol: str) -> tuple[str, str, str | None]:
    """The root, suffix and bass of a native symbol."""
    match = NATIVE.fullmatch(symbol)
    if not match:
        raise unknown(symbol)
    return match[1], match[2], match[3]


def unknown(symbol: str, line: int | None = None, bar: int | None = None) -> ScoreError:
    hint = f'the nearest is "{near}"' if (near := nearest(symbol)) else "write it like C, F#m7 or Bb/D"
    return ScoreError(f'"{symbol:.40}" is not a chord that YuE2 knows; {hint}', line, bar)


def voicing(symbol: str) -> tuple[int, ...]:
    """The MIDI pitches on which a symbol is played: the bass, then the chord's tones within one octave above it."""
    root, suffix, bass = split(symbol)
    tones = sorted(LOWEST_TONE + (pitch_class(root) + interval - LOWEST_TONE) % 12 for interval in INTERVALS[suffix])
    return LOWEST_BASS + (pitch_class(bass or root) - LOWEST_BASS) % 12, *tones


def spell(root: int, suffix: str, bass: int | None, key: str) -> str:
    """The symbol for pitch classes."""
    return symbol_at(root_place(root, suffix, key), suffix, bass)


def root_place(root: int, suffix: str, key: str) -> int:
    """Where on the line of fifths a root keeps the chord's tones nearest the key."""
    lowest, tones = SHARPS[key] - 1, QUALITIES[suffix]

    def cost(place: int) -> tuple[int, int]:
        outside = sum(max(lowest - place - tone, place + tone - lowest - 6, 0) for tone in (0, *tones))
        return outside, "CDEFGAB".index(note_name(place)[0])

    return min((place for place in range(-15, 20) if (7 * place - root) % 12 == 0), key=cost)


def symbol_at(place: int, suffix: str, bass: int | None) -> str:
    """The symbol of a root on the line of fifths. The bass, a pitch class, is spelled as its interval above it."""
    if bass is None:
        return note_name(place) + suffix
    above = next(tone for tone in (*QUALITIES[suffix], *BASS_FIFTHS) if (7 * (place + tone) - bass) % 12 == 0)
    return f"{note_name(place)}{suffix}/{note_name(place + above)}"


def transposed(symbol: str, semitones: int, key: str) -> str:
    root, suffix, bass = split(symbol)
    return spell(pitch_class(root) + semitones, suffix, pitch_class(bass) + semitones if bass else None, key)


def nearest_suffix(intervals: Collection[int]) -> str:
    """The native quality nearest to these semitones above a root. Leaving a tone out is better than adding one."""
    tones = {interval % 12 for interval in intervals}
    if {3, 4} <= tones:
        tones.remove(3)  # Beside a major third it is a sharp ninth.

    def distance(suffix: str) -> float:
        lost, added = tones - INTERVALS[suffix], INTERVALS[suffix] - tones
        return sum(INTERVAL_WEIGHTS[tone] for tone in lost) + 1.25 * sum(INTERVAL_WEIGHTS[tone] for tone in added)

    return "" if tones <= {0, 7} else min(QUALITIES, key=distance)


@lru_cache(maxsize=4096)
def nearest(text: str) -> str | None:
    """The native symbol nearest to a chord as people write it ("C9", "Bb-7", "D/f+"), or None if it is no chord."""
    text = re.sub("[∆△]", "Δ", text.strip().translate(SIGNS))
    text = re.sub(r"(?<=m)/(?=maj)|(?<=min|maj)or", "", text)
    if NATIVE.fullmatch(text):
        return text
    match = ORDINARY.fullmatch(re.sub(r"^\((.*)\)$", r"\1", text).replace(" ", ""))
    if not match:
        return None
    bass = match["bass"] and match["bass"].upper() + (match["alteration"] or "").replace("+", "#").replace("-", "b")
    return match["root"] + nearest_suffix(_intervals(match["triad"], match["rest"])) + (f"/{bass}" if bass else "")


def report(changed: Mapping[str, str | None]) -> list[str]:
    """What a reader says of the chords that it could not keep as they were written."""
    changes = [f"{written} → {native or 'none'}" for written, native in changed.items()]
    return [f"chords became the nearest native ones: {first_few(changes)}"] if changes else []


def _intervals(triad: str | None, rest: str) -> set[int]:
    """The third, fifth and sixth or seventh that a symbol names. Higher tones do not decide the native quality."""
    rest = re.sub(r"(?i:add|omit|no)[#b]?\d+", "", rest)
    diminished = triad in ("dim", "d", "o", "°")
    third = 4 if triad in (None, "aug", "a", "+") else 3
    if suspension := re.search(r"(?i:sus)(2|4)?|^(2|4)$", rest):
        third, rest = 2 if "2" in suspension[0] else 5, rest.replace(suspension[0], "")
    fifth = 7
    if diminished or triad == "ø" or re.search("[b-]5|dim", rest):
        fifth = 6
    elif triad in ("aug", "a", "+") or re.search(r"[#+]5|aug|\+$", rest):
        fifth = 8
    tones = {0, third, fifth}
    if re.search("(?<!b)6", rest):
        tones.add(9)
    elif re.search(r"(?:(?i:maj|ma)|M)(?:7|9|11|13)|[Δ^]", rest):
        tones.add(11)
    elif triad == "ø" or re.search("7|9|11|13|alt", rest):
        tones.add(9 if diminished else 10)
    return tones
