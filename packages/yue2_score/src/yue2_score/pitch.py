"""Note names and keys, on the line of fifths: … Bb = −2, F = −1, C = 0, G = 1, … F# = 6 …"""

import re

from yue2_score.errors import ScoreError

LETTERS_BY_FIFTHS = "FCGDAEB"
SEMITONES = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9, "B": 11}
SIGNS = str.maketrans("♯♭", "#b")
NOTE_NAME = "[A-G](?:##|#|bb|b)?"

# For each pitch class, the name that the model writes.
MAJOR_KEYS = ("C", "Db", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
MINOR_KEYS = ("Cm", "C#m", "Dm", "D#m", "Em", "Fm", "F#m", "Gm", "G#m", "Am", "Bbm", "Bm")


def fifths(name: str) -> int:
    return LETTERS_BY_FIFTHS.index(name[0]) - 1 + 7 * (name.count("#") - name[1:].count("b"))


def letter_and_alteration(place: int) -> tuple[str, int]:
    alteration, letter = divmod(place + 1, 7)
    return LETTERS_BY_FIFTHS[letter], alteration


def note_name(place: int) -> str:
    letter, alteration = letter_and_alteration(place + 12 * ((place < -15) - (place > 19)))  # No triple accidentals.
    return letter + "#" * alteration + "b" * -alteration


def pitch_class(name: str) -> int:
    return 7 * fifths(name) % 12


def key_with(sharps: int, minor: bool) -> str:
    """The key of a signature. Flats count as negative sharps; beyond seven of either, it is respelled."""
    if abs(sharps) > 7:
        return key_on(7 * (sharps + 3 * minor), minor)
    return note_name(sharps + 3) + "m" if minor else note_name(sharps)


def key_on(tonic: int, minor: bool) -> str:
    return (MINOR_KEYS if minor else MAJOR_KEYS)[tonic % 12]


SHARPS = {key_with(sharps, minor): sharps for minor in (False, True) for sharps in range(-7, 8)}


def tonic(key: str) -> int:
    return pitch_class(key.removesuffix("m"))


def parse_key(text: str) -> str:
    """The native name of a key as people type it: "F#m", "bb major", "E minor"."""
    match = re.fullmatch(
        r"([A-Ga-g])([#b]?) ?(?:(m|(?i:min(?:or)?))|M|(?i:maj(?:or)?))?", text.strip().translate(SIGNS)
    )
    if not match:
        raise ScoreError(f"{text!r} is not a key; write it like D, Bb or F#m")
    return key_with(fifths(match[1].upper() + match[2]) - 3 * bool(match[3]), bool(match[3]))


def signature(sharps: int) -> dict[str, int]:
    """Each letter's alteration in semitones."""
    return dict(map(letter_and_alteration, range(sharps - 1, sharps + 6)))


def spell(pitch: int, key: str) -> tuple[str, int, int]:
    """The letter, alteration and octave (4 is middle C's) of a MIDI pitch, by the dialect's rule."""
    lowest = SHARPS[key] - 2
    letter, alteration = letter_and_alteration(lowest + (7 * pitch - lowest) % 12)
    return letter, alteration, (pitch - alteration) // 12 - 1


def pitch_name(pitch: int, key: str = "C") -> str:
    letter, alteration, octave = spell(pitch, key)
    return f"{letter}{'#' * alteration}{'b' * -alteration}{octave}"
