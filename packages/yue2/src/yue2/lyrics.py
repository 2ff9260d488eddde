"""Parsing lyrics into sections, each of which starts with a tag such as [Verse]."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from yue2_base.files import read_text

SECTION_TAG = re.compile(r"\[([^\[\]\n]+)\]")
SECTION_LABEL = re.compile(
    r"(?:(?:pre|post)[- ]?)?chorus|intro|verse|bridge|interlude|instrumental|solo|outro|\brap\b", re.IGNORECASE
)


class LyricsSection(NamedTuple):
    label: str  # Normalized as in a score: "[Final Chorus 2]" gives "chorus". Empty if the tag has no known label.
    text: str  # Includes the tag.


def read_lyrics(path: Path) -> str:
    """Read a lyrics file, removing invisible whitespace that would otherwise become prompt tokens."""
    lines = read_text(path).replace("\xa0", " ").split("\n")
    text = "\n".join(line.rstrip() for line in lines)
    final_newline = "\n" if text.endswith("\n") else ""  # Preserved, so that a clean file is returned unchanged.
    return text.strip("\n") + final_newline


def split_sections(lyrics: str) -> list[LyricsSection]:
    """Split `lyrics` at the section tags. Text before the first tag belongs to the first section."""
    tags = list(SECTION_TAG.finditer(lyrics))
    boundaries = [0, *(tag.start() for tag in tags[1:]), len(lyrics)]
    return [
        LyricsSection(_parse_label(tag[1]), lyrics[boundaries[index] : boundaries[index + 1]].strip())
        for index, tag in enumerate(tags)
    ]


def has_words(lyrics: str) -> bool:
    """Return whether `lyrics` contains anything besides section tags and whitespace."""
    return bool(SECTION_TAG.sub("", lyrics).strip())


def format_section_tags(labels: Iterable[str]) -> str:
    """Return lyrics that consist of one tag per label."""
    return "\n".join(f"[{label.title()}]\n" for label in labels)


def remove_words(lyrics: str) -> str:
    """Return only the normalized tags of `lyrics`, dropping those without a known label."""
    return format_section_tags(section.label for section in split_sections(lyrics) if section.label)


def _parse_label(tag: str) -> str:
    match = SECTION_LABEL.search(tag)
    return re.sub(r"(pre|post)[- ]?", r"\1-", match[0].lower()) if match else ""
