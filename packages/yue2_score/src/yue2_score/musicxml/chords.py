"""MusicXML's <harmony> elements, to and from native chord symbols."""

from xml.etree.ElementTree import Element, SubElement

from music21 import harmony

from yue2_score import chords, pitch
from yue2_score.errors import ScoreError
from yue2_score.musicxml.parts import number

KINDS = {
    "": "major",
    "m": "minor",
    "7": "dominant",
    "m7": "minor-seventh",
    "maj7": "major-seventh",
    "dim": "diminished",
    "aug": "augmented",
    "sus4": "suspended-fourth",
    "sus2": "suspended-second",
    "6": "major-sixth",
    "m6": "minor-sixth",
    "7sus4": "dominant",  # With its third exchanged: programs disagree on the size of an added seventh.
    "m7b5": "half-diminished",
    "dim7": "diminished-seventh",
    "m(maj7)": "major-minor",
}
MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11)


def element(symbol: str | None) -> Element:
    """None is "N.C.". Built here, since music21 drops some basses and names 7sus4 by a kind that MusicXML lacks."""
    result = Element("harmony")
    if symbol is None:
        SubElement(SubElement(result, "root"), "root-step", text="").text = "C"
        SubElement(result, "kind", text="N.C.").text = "none"
        return result
    root, suffix, bass = chords.split(symbol)
    _add_note(result, "root", root)
    SubElement(result, "kind", text=suffix).text = KINDS[suffix]
    if bass:
        _add_note(result, "bass", bass)
    for value, action in (("4", "add"), ("3", "subtract")) if suffix == "7sus4" else ():
        degree = SubElement(result, "degree", {"print-object": "no"})
        for tag, text in (("degree-value", value), ("degree-alter", "0"), ("degree-type", action)):
            SubElement(degree, tag).text = text
    return result


def _add_note(parent: Element, role: str, name: str) -> None:
    letter, alteration = pitch.letter_and_alteration(pitch.fifths(name))
    note = SubElement(parent, role)
    SubElement(note, f"{role}-step").text = letter
    if alteration:
        SubElement(note, f"{role}-alter").text = str(alteration)


def symbol(xml: Element, fifths: int) -> tuple[str | None, str | None]:
    """The native symbol, moved by `fifths`, and the chord's name in the file if that was a different chord.

    The symbol is None for "N.C.", and for what has no root, such as a Roman numeral.
    """
    kind = xml.findtext("kind", "").strip()
    if kind == "none":
        return None, None
    root, bass = _note(xml, "root", fifths), _note(xml, "bass", fifths)
    if root is None:
        return None, "a chord without a root"
    printed = next((child.get("text", "") for child in xml.iterfind("kind")), "")[:20]
    tones = _tones(xml, kind)
    if tones is None:
        _, suffix, _ = chords.split(chords.nearest(f"C {printed or kind[:20]}") or "C")
        same = suffix == (printed or kind)
    else:
        # Ninths and above colour a chord, but do not decide its quality.
        suffix = chords.nearest_suffix([semitones for degree, semitones in tones if degree <= 7])
        same = {semitones % 12 for _, semitones in tones} == chords.INTERVALS[suffix]
    if not printed or (xml.find("degree") is not None and printed == suffix):
        printed = f" {kind:.20}" + " (altered)" * (xml.find("degree") is not None)
    return root + suffix + (f"/{bass}" if bass else ""), None if same else root + printed


def _note(xml: Element, role: str, fifths: int) -> str | None:
    letter = xml.findtext(f"{role}/{role}-step", "").strip()
    if not letter:
        return None
    if letter not in pitch.SEMITONES:
        raise ScoreError(f"the {role} of a chord must be a letter from A to G, not {letter!r:.40}")
    alteration = round(number(xml.findtext(f"{role}/{role}-alter", "0"), f"the alteration of a chord's {role}", -2, 2))
    return pitch.note_name(pitch.fifths(letter) + 7 * alteration + fifths)


def _tones(xml: Element, kind: str) -> list[tuple[int, int]] | None:
    """Each tone's degree and semitones above the root, or None if music21 does not know the kind."""
    kind = {"minor-major": "major-minor"}.get(kind, kind)  # MuseScore 1 wrote it this way round.
    kind = harmony.CHORD_ALIASES.get(kind, kind)
    if kind not in harmony.CHORD_TYPES:
        return None
    names = harmony.getNotationStringGivenChordType(kind).split(",")
    tones = [(int(name.strip("#-")), name.count("#") - name.count("-")) for name in names]
    for change in xml.findall("degree")[:20]:
        degree = int(number(change.findtext("degree-value"), "a chord's degree", 1, 15))
        alteration = round(number(change.findtext("degree-alter") or "0", "the alteration of a degree", -2, 2))
        action = change.findtext("degree-type", "add").strip()
        if action == "alter":
            alteration += dict(tones).get(degree, 0)
        elif degree == 7:
            alteration = max(alteration - 1, -1)  # An added seventh is minor, whether or not the file says flat.
        tones = [tone for tone in tones if tone[0] != degree] + [(degree, alteration)] * (action != "subtract")
    return [(degree, MAJOR_SCALE[(degree - 1) % 7] + alteration) for degree, alteration in tones]
