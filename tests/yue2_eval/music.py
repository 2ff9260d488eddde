"""Small scores, and performances of them, for the tests of agreement and of edits."""

import random
from dataclasses import replace
from fractions import Fraction

from hypothesis import strategies as st

from yue2.training.synthetic import band
from yue2_base.audio import write_audio
from yue2_eval.heard import Beat, Heard
from yue2_score import Chord, Key, Note, Score, Section

SCALE = (60, 62, 64, 65, 67, 69, 71, 72, 74, 76)
BAR_RHYTHMS = ((1, 0.5, 0.5, 1, 1), (0.5, 1, 0.5, 2), (1, 1, 0.5, 0.5, 1), (0.5, 0.5, 0.5, 0.5, 1, 1))


def score(pitches=(), lengths=None, chords=(), sections=(), keys=((0, "C"),), bars=None, tempo=60):
    """At 60 a minute, quarter notes are seconds. The notes follow each other; a chord fills a bar of 4/4."""
    notes, time = [], Fraction(0)
    for pitch, length in zip(pitches, lengths or [1] * len(pitches), strict=True):
        notes += [Note(time, Fraction(length), pitch)] if pitch else []
        time += Fraction(length)
    harmony = [Chord(4 * bar, 4, symbol) for bar, symbol in enumerate(chords) if symbol]
    meters = [(4, 4)] * (bars or max(-(-time // 4), len(chords), 1))
    return Score(tempo, meters, [Key(*each) for each in keys], notes, (), harmony, [Section(*s) for s in sections])


def song(seed, tempo=120):
    """A verse, a chorus of six bars, another verse and the chorus again, in C major. Some notes repeat."""
    choose = random.Random(seed).choice

    def section(bars, symbols):
        lengths = [length for _ in range(bars) for length in choose(BAR_RHYTHMS)]
        return [choose(SCALE) for _ in lengths], lengths, symbols.split()

    verse, chorus = section(4, "Am Em Dm7 E7"), section(6, "C G/B Am F Dm G")
    parts = zip(verse, chorus, section(4, "Am Em Dm7 E7"), chorus, strict=True)
    labels = [(0, "verse"), (16, "chorus"), (40, "verse"), (56, "chorus")]
    return score(*([item for part in field for item in part] for field in parts), labels, tempo=tempo)


def performed(music, tempo=None, count_in=0):
    """A perfect performance, after some beats of counting."""
    music = music.with_tempo(tempo or music.tempo)
    heard, beat = Heard.from_score(music), 60 / music.tempo
    delay = count_in * beat
    later = {
        name: [(start + delay, end + delay, value) for start, end, value in getattr(heard, name)]
        for name in ("notes", "chords", "keys", "sections")
    }
    beats = [Beat(count * beat, 1) for count in range(count_in)]
    return replace(heard, beats=beats + [each._replace(time=each.time + delay) for each in heard.beats], **later)


songs = st.builds(song, st.integers(0, 10**6), st.integers(50, 200))
TUNE = score([64, 67, 72, 67, 69, 72, 69, 65, 67, 71, 74, 71, 72], [1] * 12 + [4], "CFGC", [(0, "verse")], tempo=125)


def record(path, tune=TUNE):
    """Played by the band that nano knows, with the score beside it."""
    write_audio(path, band.perform(tune, "pop"), 48_000)
    tune.save(path.with_suffix(".abc"))
    return path
