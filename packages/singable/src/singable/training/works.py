"""Reading what there is to learn from: scores with words under their notes, and verse."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import yue2_score
from singable.lyrics import read_lines
from singable.melody import Phrase, phrases
from singable.words import read_to_fit, words_of
from yue2_base import InputError
from yue2_base.files import parse_json, read_text

SCORES = (".abc", ".mid", ".midi", ".kar", ".musicxml", ".xml", ".mxl")
VERSE = (".txt", ".jsonl")
TUNE_NOTES = 12
MOST_GUESSED = 0.15  # Of a song's different words. With more, it is not in English.


class Line(NamedTuple):
    text: str
    notes: Phrase = Phrase()


class Work(NamedTuple):
    """A song, a poem or a book."""

    author: str
    tune: str  # The opening's steps in pitch, which arrangements in any key share. Verse has none.
    passages: list[list[Line]]  # Lines that follow each other.


def read_works(path: Path, author: str) -> list[Work]:
    """A file with nothing to learn from is refused."""
    if path.suffix.lower() in SCORES:
        return _songs(path, author)
    books = [_verse(path, author)] if path.suffix.lower() == ".txt" else list(_books(path, author))
    if not any(book.passages for book in books):
        raise InputError("it has no verse in Latin letters")
    return books


def _verse(path: Path, author: str) -> Work:
    stanzas = []
    for part in re.split(r"\n\s*\n", read_text(path)):
        with suppress(InputError):  # A motto in Greek costs its stanza, and not the book.
            stanzas.append([Line(line.text) for line in read_lines(part)])
    return Work(author, "", list(filter(None, stanzas)))


def _books(path: Path, author: str) -> Iterator[Work]:
    for number, row in enumerate(read_text(path).split("\n"), 1):
        if not row.strip():
            continue
        book = parse_json(row, f"line {number}")
        stanzas = book.get("stanzas")
        if not isinstance(stanzas, list) or not all(map(_is_stanza, stanzas)):
            raise InputError(f'line {number} needs "stanzas", a list of lists of lines')
        passages = [list(map(Line, stanza)) for stanza in stanzas if stanza]
        yield Work(str(book.get("author") or author).strip(), "", passages)


def _is_stanza(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(line, str) for line in value)


def _songs(path: Path, author: str) -> list[Work]:
    """Of an ABC collection, each tune that has English words."""
    text = read_text(path) if path.suffix.lower() == ".abc" else ""
    header, *tunes = re.split(r"^(?=[ \t]*X:)", text, flags=re.MULTILINE)
    if len(tunes) < 2:
        return [_song(yue2_score.load(path), author)]
    songs = []
    for tune in (tune for tune in tunes if "w:" in tune):
        with suppress(InputError):
            songs.append(_song(yue2_score.Score.from_abc(header + tune), author))
    if not songs:
        raise InputError(f"none of its {len(tunes):,} tunes has English words under its notes")
    return songs


def _song(score: yue2_score.Score, author: str) -> Work:
    melody = phrases(score)
    lines = [_line(phrase) for phrase in melody]
    words = {word for line in lines for word in words_of(line.text)}
    if not words:
        raise InputError("it has no words under its notes")
    if sum(word.is_guessed or not word.is_english for word in words) > MOST_GUESSED * len(words):
        raise InputError("its words are not English")
    pitches = [note.pitch for phrase in melody for note in phrase][:TUNE_NOTES]
    tune = " ".join(str(after - pitch) for pitch, after in pairwise(pitches))
    return Work(author, tune, [list(run) for fits, run in groupby(lines, _is_one_to_one) if fits])


def _line(phrase: Phrase) -> Line:
    syllables = (re.sub(r"^\d+\.\s*", "", note.lyric.strip()) for note in phrase)  # Hymnals number their verses.
    text = "".join(syllable[:-1] if syllable.endswith("-") else f"{syllable} " for syllable in syllables)
    return Line(" ".join(text.split()), phrase)


def _is_one_to_one(line: Line) -> bool:
    """Whether the dictionary finds a syllable for each note, as the score does."""
    is_whole = all(note.lyric for note in line.notes) and not line.notes[-1].lyric.rstrip().endswith("-")
    return is_whole and sum(map(len, read_to_fit(words_of(line.text), len(line.notes)))) == len(line.notes)
