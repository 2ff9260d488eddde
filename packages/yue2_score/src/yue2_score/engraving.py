"""Engraving a score as one SVG picture, by verovio."""

import re
from bisect import bisect_left
from dataclasses import replace
from importlib.resources import files
from xml.etree.ElementTree import tostring

import verovio

from yue2_score.choice import INSTRUMENTAL_NAME, VOCAL_NAME
from yue2_score.errors import ScoreError
from yue2_score.events import Key
from yue2_score.musicxml import writer as musicxml_writer
from yue2_score.score import Score

HEADING_HEIGHT = 40  # Pixels.
TEXT_SIZE = "350px"  # Of chords and lyrics, in the page's own units.
OPTIONS = {
    "scale": 50,
    "pageHeight": 30000,
    "adjustPageHeight": True,
    "header": "none",
    "footer": "none",
    # Verovio measures text in Times, and the font that stands in for it is often wider.
    "lyricWordSpace": 3.0,
    "svgCss": f"g.syl tspan, g.harm tspan {{font-size: {TEXT_SIZE}}}",
    "smuflTextFont": "none",
    "svgFormatRaw": True,
    "xmlIdSeed": 1,  # Equal scores give equal files.
}
# Verovio sets the accidentals of chords in a music font, which only browsers would load, or as signs few fonts have.
MUSIC_FONT = re.compile(r'<tspan font-family="Leipzig" font-size="\d+px">')
PLAIN_ACCIDENTALS = {"\uea64": "♭", "\uea65": "♮", "\uea66": "♯", "𝄪": "♯♯", "𝄫": "♭♭"}


def svg(score: Score, width: int) -> str:
    """The whole score on one white sheet. A voice without notes gets no staff."""
    toolkit = verovio.toolkit(False)
    toolkit.setResourcePath(str(files("verovio") / "data"))  # The default is known only to the importing thread.
    toolkit.setOptions(OPTIONS | {"pageWidth": 2 * width})
    if not toolkit.loadData(_musicxml(score)):
        raise ScoreError("verovio could not engrave the score")
    pages, height = [], HEADING_HEIGHT
    for number in range(1, toolkit.getPageCount() + 1):
        page = toolkit.renderToSVG(number)
        pages.append(f'<g transform="translate(0 {height})">{_in_plain_text(page)}</g>')
        height += int(re.findall(r'height="(\d+)px"', page[:200])[0])
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
        '<rect width="100%" height="100%" fill="white"/>'
        f'<text x="25" y="{HEADING_HEIGHT}" font-family="Times, serif" font-size="22">♩ = {score.tempo}</text>'
        f"{''.join(pages)}</svg>\n"
    )


def _musicxml(score: Score) -> str:
    # Verovio draws a key signature only at a barline. Moved there, the notes before it get the right accidentals.
    keys = [Key(score.barlines[bisect_left(score.barlines, onset)], name) for onset, name in score.keys]
    names = [VOCAL_NAME] * bool(score.vocal) + [INSTRUMENTAL_NAME] * bool(score.instrumental)
    root = musicxml_writer.tree(replace(score, keys=keys), names or [VOCAL_NAME])
    # It also moves the tempo past silent bars, so that goes in the heading.
    for measure in root.findall("part/measure[@number='1']"):
        for direction in measure.findall("direction[sound]"):
            measure.remove(direction)
    for harmony in root.findall("part/measure/harmony"):
        harmony[:] = [child for child in harmony if child.tag != "degree"]  # The kind's text says it all.
        for kind in harmony.findall("kind"):
            kind.set("text", kind.get("text", "").replace("b", "♭"))
    for rehearsal in root.iter("rehearsal"):
        rehearsal.attrib |= {"enclosure": "none", "halign": "left"}
    return tostring(root, encoding="unicode")


def _in_plain_text(page: str) -> str:
    for sign, plain in PLAIN_ACCIDENTALS.items():
        page = page.replace(sign, plain)
    return MUSIC_FONT.sub(f'<tspan font-size="{TEXT_SIZE}">', page)
