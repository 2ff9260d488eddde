from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings

from tests.yue2_score.strategies import scores
from yue2_score import Chord, Key, Meter, Note, Score
from yue2_score.preview import BLOCK_SAMPLES, SAMPLE_RATE, blocks


def score_of(bars=2, tempo=60, **voices):
    return Score(tempo, [Meter(4, 4)] * bars, [Key(Fraction(0), "C")], **voices)


def sound_of(score):
    return np.concatenate(list(blocks(score)), axis=1)


def spectrum(sound, second):
    """One second's magnitudes, and the MIDI pitch of each."""
    piece = sound.mean(axis=0)[second * SAMPLE_RATE :][:SAMPLE_RATE]
    magnitudes = np.abs(np.fft.rfft(piece * np.hanning(SAMPLE_RATE), 8 * SAMPLE_RATE))[1:]
    return magnitudes, 69 + 12 * np.log2(np.arange(1, len(magnitudes) + 1) / 8 / 440)


@pytest.mark.parametrize("voice", ["vocal", "instrumental"])
def test_the_loudest_pitch_is_the_melody_note_within_five_cents(voice):
    pitches = [36, 48, 60, 61, 69, 83, 108, 127]
    notes = [Note(second, 1, pitch) for second, pitch in enumerate(pitches)]
    sound = sound_of(score_of(**{voice: notes}, chords=[Chord(0, 8, "Bb7")]))
    heard = [scale[magnitudes.argmax()] for magnitudes, scale in (spectrum(sound, second) for second in range(8))]
    assert heard == pytest.approx(pitches, abs=0.05)


def test_a_chord_sounds_its_tones_over_its_bass():
    magnitudes, scale = spectrum(sound_of(score_of(chords=[Chord(0, 4, "F#m7/B")])), 1)
    heard = np.unique(np.round(scale[magnitudes > magnitudes.max() / 2]).astype(int))
    assert set(heard % 12) == {6, 9, 1, 4, 11}
    assert heard[0] % 12 == 11


def test_rests_are_silent():
    sound = sound_of(score_of(vocal=[Note(1, 1, 60)]))
    assert not sound[:, :SAMPLE_RATE].any()
    assert not sound[:, 2 * SAMPLE_RATE :].any()


def test_there_are_no_clicks_between_notes_or_blocks():
    notes = [Note(0, 3, 57), Note(3, Fraction(1, 64), 60), Note(Fraction(193, 64), 2, 60), Note(7, 1, 55)]
    sound = sound_of(score_of(vocal=notes, instrumental=[Note(1, 7, 50)], chords=[Chord(0, 5, "C"), Chord(5, 3, "G")]))
    # Tones this low bend slowly. A jump or a dropped sample would show as a far sharper bend.
    assert np.abs(np.diff(np.pad(sound, ((0, 0), (2, 2))), 2)).max() < 0.01


@settings(max_examples=15, deadline=None, derandomize=True)
@given(scores(max_bars=4))
def test_any_score_sounds_for_its_length_without_clipping(score):
    sound = sound_of(score)
    assert sound.dtype == np.float32
    assert sound.shape == (2, pytest.approx(score.seconds * SAMPLE_RATE, abs=0.51))
    assert np.abs(sound).max() < 1


def test_a_note_of_days_comes_in_small_blocks():
    score = score_of(bars=2000, tempo=1, vocal=[Note(0, 8000, 60)])
    assert [block.shape for block in islice(blocks(score), 3)] == [(2, BLOCK_SAMPLES)] * 3
