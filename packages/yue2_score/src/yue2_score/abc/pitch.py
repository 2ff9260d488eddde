"""From an ABC note to its pitch, for the native dialect and ordinary ABC alike."""

from yue2_score.pitch import SEMITONES

NOTE = r"(?P<accidental>\^\^|\^|__|_|=)?(?P<name>[A-Ga-g][,']*)"
ALTERATIONS = {"__": -2, "_": -1, "=": 0, "^": 1, "^^": 2}


class Accidentals:
    """An accidental holds until the barline: by default for its letter in every octave, as in ABC 2.1."""

    def __init__(self, signature: dict[str, int]) -> None:
        self.signature = signature
        self.current: dict[str | int, int] = {}

    def pitch(self, accidental: str | None, name: str, reach: str = "pitch") -> int:
        """`reach` is the setting propagate-accidentals: pitch, octave or not."""
        letter, written = name[0].upper(), natural(name)
        scope = letter if reach == "pitch" else written
        alteration = ALTERATIONS[accidental] if accidental else self.current.get(scope, self.signature[letter])
        if reach != "not":
            self.current[scope] = alteration
        return written + alteration

    def new_bar(self) -> None:
        self.current = {}


def natural(name: str) -> int:
    """The MIDI pitch of a letter with its octave marks."""
    return 60 + SEMITONES[name[0].upper()] + 12 * (name[0].islower() + name.count("'") - name.count(","))
