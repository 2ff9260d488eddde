"""Passages of existing scores, brought to the corpus's tempos and compass."""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from random import Random
from zlib import crc32

from yue2.training.synthetic.tunes import LEAD, MAJOR, MINOR, PHRASE_BARS, TEMPOS, most_bars, tones
from yue2_score import Chord, Key, Meter, Note, Score, ScoreError, Section

METERS = (Meter(4, 4), Meter(3, 4))
FEWEST_BARS, MOST_BARS = 8, 16
OPENING_NOTES = 8


def excerpt(score: Score, random: Random) -> Score:
    """8 to 16 bars of the melody, in a random key. Chords are added if it has none."""
    tempo = random.choice(TEMPOS)
    starts = list(range(len(score.meters) - FEWEST_BARS + 1))
    random.shuffle(starts)
    upbeat_bars = any(note.onset > 0 for note in _melody(score)[:1])
    for first in sorted(starts, key=lambda bar: (bar - upbeat_bars) % PHRASE_BARS):  # Those that start a phrase lead.
        room = min(most_bars(tempo, score.meters[first].numerator), MOST_BARS, len(score.meters) - first)
        bars = random.randrange(FEWEST_BARS, max(room, FEWEST_BARS) + 1, PHRASE_BARS)
        if passage := _passage(score, first, bars, tempo) or _passage(score, first, FEWEST_BARS, tempo):
            passage = passage if passage.chords else _harmonised(passage)
            pitches = [note.pitch for note in passage.vocal]
            return passage.transpose(random.randrange(LEAD.start - min(pitches), LEAD.stop - max(pitches)))
    raise ScoreError(f"it has no {FEWEST_BARS} bars of melody in 4/4 or 3/4, in one key, on a grid of sixteenths")


def identity(score: Score) -> int:
    """The same for all copies of a tune, whatever their key, words or file format."""
    moves = [after.pitch - note.pitch for note, after in pairwise(_melody(score)) if after.pitch != note.pitch]
    return crc32(str(moves[:OPENING_NOTES]).encode())


def _melody(score: Score) -> list[Note]:
    return list(score.vocal or score.instrumental)


def _passage(score: Score, first: int, bars: int, tempo: int) -> Score | None:
    """These bars, counted from 0, if the corpus can play them."""
    start, end = score.barlines[first], score.barlines[first + bars]
    meters = score.meters[first : first + bars]
    if meters[0] not in METERS or len(set(meters)) > 1 or any(start < key.onset < end for key in score.keys):
        return None

    def cut(event: Note | Chord) -> tuple[Fraction, Fraction]:
        return max(event.onset, start) - start, min(event.end, end) - max(event.onset, start)

    notes = [Note(*cut(note), note.pitch) for note in _melody(score) if start <= note.onset < end]
    chords = [Chord(*cut(chord), chord.symbol) for chord in score.chords if chord.end > start and chord.onset < end]
    pitches = [note.pitch for note in notes]
    events: list[Note | Chord] = [*notes, *chords]
    is_on_grid = all(4 % time.denominator == 0 for event in events for time in (event.onset, event.end))
    if not is_on_grid or len(notes) < 2 * bars or max(pitches) - min(pitches) >= len(LEAD):
        return None
    zero = Fraction(0)
    return Score(tempo, meters, [Key(zero, score.key_at(start))], notes, (), chords, [Section(zero, "verse")])


def _harmonised(score: Score) -> Score:
    """Each bar gets the triad of the key that holds most of its melody."""
    mode = MINOR if score.keys[0].name.endswith("m") else MAJOR
    score = score.in_key(mode.tonic)
    triads, chords = (mode.tonic, mode.dominant, *mode.moves), []  # The first of equals wins.
    for start, end in pairwise(score.barlines):
        notes = [note for note in score.vocal if note.end > start and note.onset < end]
        fits = {chord: sum(note.duration for note in notes if note.pitch % 12 in tones(chord)) for chord in triads}
        chords.append(Chord(start, end - start, max(fits, key=fits.__getitem__)))
    return replace(score, chords=chords)
