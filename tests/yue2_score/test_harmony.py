import pytest

from yue2_score import ChordLabel, ScoreError, chords, estimate_key, harte, voicing


@pytest.mark.parametrize(
    ("label", "symbol", "intervals"),
    [("C:maj", "C", [0, 4, 7]), ("Bb:7/b7", "Bb7/Ab", [0, 4, 7, 10]), ("A#:min/2", "A#m/B#", [0, 2, 3, 7])],
)
def test_a_chord_label_keeps_its_spelling(label, symbol, intervals):
    chord = ChordLabel.parse(label)
    assert (str(chord), chord.symbol, chord.intervals) == (label, symbol, intervals)
    assert ChordLabel.from_symbol(symbol) == chord


def test_a_chord_label_is_respelled_for_a_key():
    assert str(ChordLabel.parse("D#:maj/3").spelled_in("Cm")) == "Eb:maj/3"


def test_every_native_quality_has_a_label_and_no_other_is_read():
    assert sorted(harte.SUFFIXES.values()) == sorted(chords.QUALITIES)
    with pytest.raises(ScoreError, match="'C:9' is not the label"):
        ChordLabel.parse("C:9")


@pytest.mark.parametrize(
    ("pitches", "key"), [([62, 66, 69, 67, 73, 74], "D"), ([66, 69, 73, 68, 66], "F#m"), ([], "C")]
)
def test_the_key_is_estimated_from_notes(pitches, key):
    assert estimate_key((onset, onset + 1, pitch) for onset, pitch in enumerate(pitches)) == key


@pytest.mark.parametrize("read", [voicing, ChordLabel.from_symbol])
def test_a_symbol_that_is_not_native_is_a_score_error(read):
    with pytest.raises(ScoreError, match='the nearest is "C7"'):
        read("C9")
