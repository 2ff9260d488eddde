"""Reading a MIDI file as a lead sheet."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from yue2_score import chords
from yue2_score.errors import ScoreError, count
from yue2_score.events import Key, Section
from yue2_score.midi import chords as midi_chords, notes as midi_notes
from yue2_score.midi.beats import find_bars, stated_bars
from yue2_score.midi.file import GRID_MARK, Played, Sequenced, Text, Track, parse
from yue2_score.midi.roles import CHORD_NAME, assign
from yue2_score.midi.texts import native_symbols, sort_texts, under_notes
from yue2_score.normal_form import UNITS
from yue2_score.score import Score
from yue2_score.timeline import Timeline
from yue2_score.tonality import estimate_key, share_in_scale

AUDIBLE_MOVE = 0.04  # Quarter notes.
PLAIN_GAIN = 0.04  # The share of the music that another signature must explain beyond C's.


def read(data: bytes, melody: int | str | None) -> Score:
    song = parse(data)
    own_unit = _own_unit(song)
    if not song.tracks and not own_unit:
        raise ScoreError("there are no notes in it, other than any drums")
    timeline = Timeline(unit=own_unit)
    report = timeline.report
    chord_chunks = {track.chunk for track in song.tracks if CHORD_NAME.search(track.name)}
    symbols, labels, syllables = sort_texts(song.texts, chord_chunks, own=bool(own_unit))
    if syllables and not song.encoding.lower().startswith(("ascii", "utf")):
        report.append(f"the lyrics' encoding was guessed to be {song.encoding}")
    roles = assign(song.tracks, syllables, melody, report)
    dropped: Counter[str] = Counter()
    tune, left_hand = _line(roles.vocal, bool(own_unit), dropped)
    second, _ = _line(roles.instrumental, bool(own_unit), dropped)
    backing = sorted(note for track in roles.backing for note in track.notes)

    if own_unit:
        origin, timeline.bars, keys = 0.0, stated_bars(song.meters, float(song.end)), song.keys
    else:
        origin, timeline.bars = find_bars([*tune, *second], [*backing, *left_hand], song.meters, report)
        keys = _keys(song.keys, [note for track in song.tracks for note in track.notes], report)
    end = sum(length for length, _ in timeline.bars)

    def shifted(notes: Sequence[Played]) -> list[Played]:
        return [Played(note.onset - origin, note.end - origin, note.pitch) for note in notes]

    def on_grid(time: float) -> Fraction:
        step = Fraction(4, own_unit or 16)
        return max(round(time / step), 0) * step

    timeline.keys = [Key(on_grid(onset - origin), name) for onset, name in keys]
    timeline.tempos = [(on_grid(onset - origin), tempo) for onset, tempo in song.tempos]
    timeline.sections = [
        Section(on_grid(text.onset - origin), text.text) for text in labels if text.onset - origin < end
    ]
    syllables = [text._replace(onset=text.onset - origin) for text in syllables]
    _write_voices(timeline, shifted(tune), shifted(second), syllables, dropped)

    if symbols:
        timeline.chords = [(on_grid(onset - origin), symbol) for onset, symbol in native_symbols(symbols, report)]
    elif backing or left_hand:
        named = [track.notes for track in roles.backing if CHORD_NAME.search(track.name)]
        if blocks := next(filter(midi_chords.is_blocks, [backing or left_hand, *named]), None):
            report.append("the chords were named from block chords")
            changes = midi_chords.block_chords(shifted(blocks), float(end))
        else:
            report.append("the chords were estimated from the accompaniment; check them")
            changes = midi_chords.broken_chords(shifted([*backing, *left_hand]), shifted(tune), timeline.bars)
        for onset, harmony in changes:
            in_force = max(bisect_right(timeline.keys, on_grid(onset), key=lambda key: key.onset) - 1, 0)
            timeline.chords.append((on_grid(onset), harmony and chords.spell(*harmony, timeline.keys[in_force].name)))
    return timeline.to_score()


def _own_unit(song: Sequenced) -> int | None:
    """The grid of a file from our writer, which is taken at its word unless notes have been played into it since."""
    marks = (re.fullmatch(rf"{GRID_MARK}(\d{{1,4}})", text.text) for text in song.texts)
    unit = next((int(mark[1]) for mark in marks if mark), None)
    if unit is None or unit not in UNITS or not song.keys:
        return None
    times = (time for track in song.tracks for note in track.notes for time in (note.onset, note.end))
    return unit if all((time * unit / 4).is_integer() for time in times) else None


def _keys(stated: list[Key], notes: Sequence[Played], report: list[str]) -> list[Key]:
    """The file's keys, unless it has none, or only the C that programs write by default and the notes contradict."""
    if not notes or any(key.name != "C" for key in stated):
        return stated
    found = estimate_key(notes)
    if stated and share_in_scale(notes, found) < share_in_scale(notes, "C") + PLAIN_GAIN:
        return stated
    report.append(f"the file gives {'the key as C' if stated else 'no key'}; the notes suggest {found}")
    return [Key(Fraction(0), found)]


def _line(track: Track | None, exact: bool, dropped: Counter[str]) -> tuple[list[Played], list[Played]]:
    """A track's tune, and its own accompaniment if it has one, as a piano's part does."""
    if not track:
        return [], []
    notes = track.notes if exact else midi_notes.without_blips(track.notes)
    line, below = midi_notes.top_line(notes)
    dropped["too short"] += len(track.notes) - len(notes)
    dropped["under a higher one"] += len(below)
    return line, below if midi_notes.is_polyphonic(notes) else []


def _write_voices(
    timeline: Timeline, tune: list[Played], second: list[Played], syllables: list[Text], dropped: Counter[str]
) -> None:
    sung, played = map(midi_notes.as_they_are if timeline.unit else midi_notes.written, (tune, second))
    lyrics, unsung = under_notes(syllables, [source.onset for source, _ in sung])
    timeline.vocal = [note._replace(lyric=lyric) for (_, note), lyric in zip(sung, lyrics, strict=True)]
    timeline.instrumental = [note for _, note in played]

    kept = len(sung) + len(played)
    dropped["too short"] += len(tune) + len(second) - kept
    if moved := sum(abs(note.onset - source.onset) > AUDIBLE_MOVE for source, note in [*sung, *played]):
        timeline.report.append(f"{moved:,} of {count(kept, 'note')}, in tuplets or played freely, moved to the grid")
    if causes := [f"{count(number, 'note')} {cause}" for cause, number in dropped.items() if number]:
        timeline.report.append(f"dropped from the melodies: {', '.join(causes)}")
    if unsung:
        timeline.report.append(f"dropped from the lyrics: {count(unsung, 'syllable')} with no note near")
