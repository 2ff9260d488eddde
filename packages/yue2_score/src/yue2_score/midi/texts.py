"""Sorting a MIDI file's texts into chord symbols, section labels and lyrics."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from yue2_score import chords
from yue2_score.errors import count
from yue2_score.lyrics import UNSPACED, joined
from yue2_score.midi.file import Text

NO_CHORD_SIGNS = (chords.NO_CHORD, "NC", "N.C", "N")
NEW_LINE = "/\\\r\n"  # The first two are karaoke files' signs for a new line and a new verse.
SUNG_WITHIN = 1  # Quarter notes between a syllable and its note.


class Texts(NamedTuple):
    symbols: list[Text]
    labels: list[Text]
    syllables: list[Text]  # As in `Note.lyric`.


def sort_texts(texts: Sequence[Text], chord_chunks: Collection[int], own: bool) -> Texts:
    """Each kind of event in each track is taken to serve one purpose.

    `chord_chunks` are named as holding chords. Our `own` files have symbols nowhere else.
    """
    series = defaultdict(list)
    for text in texts:
        if text.text and not (text.kind == "text" and text.text.startswith("@")):
            series[text.kind, text.chunk].append(text)
    chord_series = [
        events
        for (_, chunk), events in series.items()
        if (chunk in chord_chunks or not own) and _are_chords(events, chunk in chord_chunks)
    ]
    symbols = max(chord_series, key=len, default=[])
    others = [events for events in series.values() if events is not symbols]
    # A karaoke file has its words in plain text events, and says so in one that starts with "@".
    karaoke = any(re.match("@[KLT]", text.text) for text in texts)
    sung = [events for events in others if events[0].kind == "lyrics"]
    sung += [_from_first_line(events) for events in others if karaoke and events[0].kind == "text"]
    markers = [text for events in others for text in events if text.kind == "marker"]
    labels = [text._replace(text=label) for text in markers if (label := _printable(text.text))]
    return Texts(symbols, sorted(labels, key=lambda text: text.onset), _syllables(max(sung, key=len, default=[])))


def native_symbols(symbols: list[Text], report: list[str]) -> list[tuple[float, str | None]]:
    texts = [(symbol.onset, symbol.text.strip()[:40]) for symbol in symbols]
    native = {text: None if text in NO_CHORD_SIGNS else chords.nearest(text) for _, text in texts}
    report += chords.report({text: near for text, near in native.items() if near and near != text})
    known = [(onset, native[text]) for onset, text in texts if native[text] or text in NO_CHORD_SIGNS]
    if len(known) < len(texts):
        report.append(f"dropped from the chord symbols: {count(len(texts) - len(known), 'other text')}")
    return known


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).strip("% ")


def _are_chords(events: list[Text], named: bool) -> bool:
    """Rehearsal marks and syllables such as "A" look like chords, but the first are sparse and the second few."""
    known = sum(text.text.strip() in NO_CHORD_SIGNS or bool(chords.nearest(text.text[:40])) for text in events)
    gaps = [after.onset - text.onset for text, after in pairwise(events)]
    return known >= 0.8 * len(events) and (named or (len({text.text for text in events}) > 1 and 0 < median(gaps) <= 8))


def _from_first_line(events: list[Text]) -> list[Text]:
    """Without the remarks that stand at the start of a karaoke track, before the sign of its first line."""
    first = next((index for index, text in enumerate(events) if text.text[0] in NEW_LINE or text.onset > 0), 0)
    return events[first:] if events[first].text[0] in NEW_LINE else events


def _syllables(events: list[Text]) -> list[Text]:
    """Files show that a word goes on by a hyphen, or by leaving out the space that they put between words."""
    spaced = sum(text.text != text.text.strip(" ") for text in events) > len(events) / 5
    syllables: list[Text] = []
    gap = ""  # What has stood between the last syllable and the next.
    for event in [*events, Text(0, " end", "", 0)]:
        word = event.text.lstrip(NEW_LINE + " ").rstrip("\r\n ")
        before, _, after = event.text.partition(word) if word else (event.text, "", "")
        gap += before
        if not word.strip("-_"):  # A held syllable.
            gap += after
            continue
        if syllables:
            last = syllables[-1].text
            if set(gap) & set(NEW_LINE):
                last += "\n"
            elif spaced and not gap and not re.search(f"(?:-|{UNSPACED})$", last):
                last += "-"
            syllables[-1] = syllables[-1]._replace(text=last)
        syllables.append(event._replace(text=word))
        gap = after
    return syllables[:-1]


def under_notes(syllables: Sequence[Text], onsets: Sequence[float]) -> tuple[list[str], int]:
    """The lyric of each note, and the number of syllables with no note near. Those that share a note are joined."""
    lyrics, lost = [""] * len(onsets), 0
    for syllable in syllables:
        after = bisect_left(onsets, syllable.onset)
        near = [index for index in (after - 1, after) if 0 <= index < len(onsets)]
        distance, index = min(((abs(onsets[index] - syllable.onset), index) for index in near), default=(0, None))
        if index is None or distance > SUNG_WITHIN:
            lost += 1
        else:
            lyrics[index] = joined(lyrics[index], syllable.text)
    return lyrics, lost
