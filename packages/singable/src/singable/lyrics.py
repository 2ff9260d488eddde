"""Lyrics as people write them: lines, under section tags or not."""

import re
from typing import NamedTuple

from singable.words import Word, plain, words_of
from yue2_base import InputError

MAX_LINES, MAX_LINE_CHARACTERS = 1_000, 1_000
ROLES = {  # A later one may be part of an earlier one.
    "pre-chorus": r"pre\W?(?:chorus|hook)|导歌|预副歌",
    "post-chorus": r"post\W?chorus",
    "chorus": r"chorus|hook|refrain|副歌",
    "verse": r"verse|主歌",
    "bridge": r"bridge|桥段",
    "intro": r"intro|前奏",
    "outro": r"outro|尾奏",
    "interlude": r"interlude|instrumental|solo|间奏",
}
TAG = re.compile(r"\[([^\[\]]*)\]|【([^【】]*)】")
BARE_TAG = re.compile(rf"\W*(?:{'|'.join(ROLES.values())})[\W\d]*(?:x\d\W*)?", re.IGNORECASE)  # "Verse 2:"
HEADING = re.compile(r"#(?!\d)|```|title\s*:", re.IGNORECASE)
GAP = re.compile(r"[?_.]+")  # A line that is still to be written.


class Line(NamedTuple):
    text: str
    words: list[Word]  # A gap has none.
    role: str = ""  # Of its section's tag, if that is known.


def read_lines(lyrics: str) -> list[Line]:
    """The lines that are sung, and the gaps."""
    lines: list[Line] = []
    role = ""
    for row in lyrics.splitlines():
        if len(row) > MAX_LINE_CHARACTERS:
            raise InputError(f"a line has over {MAX_LINE_CHARACTERS:,} characters; give each sung line its own")
        tags = [row] if BARE_TAG.fullmatch(row) else [tag[0] for tag in TAG.finditer(row)]
        if named := [found for found in map(role_of, tags) if found]:
            role = named[-1]
        text = "" if BARE_TAG.fullmatch(row) else " ".join(TAG.sub(" ", row).replace("\ufeff", "").split())
        if not HEADING.match(text) and ((words := words_of(text)) or GAP.fullmatch(plain(text))):
            lines.append(Line(text, words, role))
    return lines


def sung_lines(lyrics: str) -> list[Line]:
    """As `read_lines`, for one song whose syllables must be counted."""
    lines = read_lines(lyrics)
    if not lines:
        raise InputError("the lyrics have no words")
    if len(lines) > MAX_LINES:
        raise InputError(f"the lyrics have {len(lines):,} lines; the limit is {MAX_LINES:,}")
    words = [word for line in lines for word in line.words if not word.text[0].isdigit()]
    different = {word.text.lower() for word in words}
    unknown = sorted({word.text.lower() for word in words if word.is_guessed})
    # CMUdict has many foreign names, so the lack of "the" and "you" tells more than the unknown words do.
    if len(unknown) >= max(3, len(different) / 6) and sum(not word.is_important for word in words) < len(words) / 5:
        raise InputError(
            f"cannot count these lyrics: only English and Chinese are known, and {len(unknown)} of their "
            f'{len(different)} different words, such as "{max(unknown, key=len)}", are neither'
        )
    return lines


def role_of(label: str) -> str:
    """ "Final Chorus 2" is a chorus. Empty if the label names no known role."""
    return next((role for role, names in ROLES.items() if re.search(names, label, re.IGNORECASE)), "")
