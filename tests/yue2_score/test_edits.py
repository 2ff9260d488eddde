import pytest
from hypothesis import given, strategies as st

from tests.yue2_score.samples import SONG, native, notes
from tests.yue2_score.strategies import scores
from yue2_score import Score, ScoreError, chords, diff, pitch


@pytest.fixture
def song():
    return Score.from_abc(SONG)


def labels(score):
    return [(section.label, len(bars)) for section, bars in zip(score.sections, score.section_bars(), strict=True)]


def pitch_classes(symbol, semitones=0):
    bass, *tones = ((tone + semitones) % 12 for tone in chords.voicing(symbol))
    return chords.split(symbol)[1], bass, set(tones)


@given(scores(), st.integers(-19, 19))
def test_transposing_moves_everything_together_and_back(score, semitones):
    moved = score.transpose(semitones)
    assert [note.pitch - semitones for note in moved.vocal] == [note.pitch for note in score.vocal]
    assert pitch.tonic(moved.keys[0].name) == (pitch.tonic(score.keys[0].name) + semitones) % 12
    assert all(
        pitch_classes(new.symbol) == pitch_classes(old.symbol, semitones)
        for new in moved.chords
        for old in score.chords
        if old.onset == new.onset
    )
    back = moved.transpose(-semitones)
    assert (back.vocal, back.instrumental) == (score.vocal, score.instrumental)


def test_a_new_key_is_reached_by_the_shortest_way_and_spelled_as_asked(song):
    score = song.in_key("gb major")
    assert (score.vocal[0].pitch, [key.name for key in score.keys]) == (70, ["Gb", "A", "B"])
    assert [chord.symbol for chord in score.chords[:5]] == ["Gb", "Ebm", "Cb", "Db7", "Gb7/Bb"]


def test_replacing_notes_changes_those_bars_only(song):
    score = song.replace_notes(4, "f8z8|")
    assert notes(score.vocal)[2:5] == [(10, 2, 67), (12, 2, 78), (16, 3.5, 65)]
    assert (score.chords, score.instrumental, score.vocal[5:]) == (song.chords, song.instrumental, song.vocal[4:])
    assert notes(song.replace_notes(5, "Z|B12", "instrumental").instrumental)[3] == (20, 3, 70)  # B flat, in 3/4.


def test_replacing_chords_shares_each_bar_among_them(song):
    score = song.replace_chords(2, "Am | F . . G7 | N.C.")
    assert [tuple(chord) for chord in score.chords[:5]] == [
        (3, 1, "G"),
        (4, 4, "Am"),
        (8, 3, "F"),
        (11, 1, "G7"),
        (16, 4, "G7/B"),
    ]
    assert score.vocal == song.vocal
    assert song.replace_chords(2, ". D").chords[0] == (3, 3, "G")
    assert song.replace_notes(2, '"D"z8z8').chords[1] == (4, 4, "D")


def test_sections_move_with_their_notes_meters_and_keys(song):
    score = song.reorder(["Chorus", 2, "chorus"])
    assert labels(score) == [("chorus", 5), ("verse", 3), ("chorus", 5)]
    assert [(key.onset, key.name) for key in score.keys] == [(0, "Bb"), (4, "C"), (18, "G"), (30, "Bb"), (34, "C")]
    assert score.drop("chorus 1", "chorus 2") == song.drop("intro", "chorus")
    assert labels(song.repeat("verse", 3).rename(1, "solo")) == [("solo", 2), ("verse", 9), ("chorus", 5)]
    assert labels(song.with_sections({1: "a", 10: "b"})) == [("a", 9), ("b", 1)]


@given(scores())
def test_sections_in_their_own_order_change_nothing(score):
    if score.sections:
        assert score.reorder(range(1, len(score.sections) + 1)) == score


def test_melody_only_is_written_afresh():
    score = Score.from_abc(native('z12"G"z4|"G"z16|"G"d8-"C"d8|'))
    assert "V: Vocal\nZ2|d16|\n" in score.melody_only().to_abc()


def test_the_tune_wins_over_the_instruments_own_notes():
    score = Score.from_abc(native('"G"z4d4z8|', "G16|")).to_instrument()
    assert (score.vocal, len(score.chords)) == ((), 1)
    assert notes(score.instrumental) == [(0, 1, 67), (1, 1, 74), (2, 2, 67)]


@pytest.mark.parametrize(
    ("edit", "arguments", "cause"),
    [
        ("transpose", [60], "MIDI's range"),
        ("in_key", ["Am"], "did you mean A\\?"),
        ("in_key", ["H"], "not a key"),
        ("with_tempo", [0], "tempo"),
        ("replace_notes", [3, "c4"], "bar 3: .* 4 units"),
        ("replace_notes", [10, "Z2"], "bars 1 to 10"),
        ("replace_notes", [1, "Z", "bass"], "vocal or instrumental"),
        ("replace_chords", [2, "C | C13"], "bar 3: .*C7"),
        ("replace_chords", [1, "C F G"], "equally"),
        ("drop", ["bridge"], "'intro'"),
        ("drop", [1, 2, 3], "no bars"),
        ("repeat", ["verse", 10_000], "limit"),
        ("rename", ["verse", " "], "label"),
    ],
)
def test_an_impossible_edit_is_refused(song, edit, arguments, cause):
    with pytest.raises(ScoreError, match=cause):
        getattr(song, edit)(*arguments)


@pytest.mark.parametrize(
    ("edit", "lines"),
    [
        (lambda s: s.transpose(1).transpose(-1), []),
        (lambda s: s.transpose(-12).with_tempo(80), ["tempo: 96 → 80", "transposed down 12 semitones: G → G"]),
        (
            lambda s: s.replace_chords(3, "Am F").transpose(2),
            ["transposed up 2 semitones: G → A", "bar 3 (verse), chords: F#m → Bm G"],
        ),
        (
            lambda s: s.reorder(["chorus"]).transpose(2),
            [
                "transposed up 2 semitones: Bb → C",
                "sections: intro (2), verse (3), chorus (5) → chorus (5)",
                "old bars 1–5 (intro, verse): removed",
            ],
        ),
        (lambda s: s.replace_notes(6, "g4b8"), ["bar 6 (chorus), vocal: G5 F5 → G5 Bb5"]),
        (lambda s: s.replace_notes(6, "g4f8"), ["bar 6 (chorus), vocal: another rhythm"]),
        (
            lambda s: s.melody_only().to_instrument(),
            ["all chords removed", "the tune moved from the voice to the instrument"],
        ),
        (
            lambda s: s.drop("verse"),
            ["sections: intro (2), verse (3), chorus (5) → intro (2), chorus (5)", "old bars 3–5 (verse): removed"],
        ),
    ],
)
def test_diff_speaks_in_musical_terms(song, edit, lines):
    assert diff(song, edit(song)) == lines


@given(scores(4), scores(4))
def test_diff_is_silent_only_if_the_music_is_the_same(old, new):
    assert not diff(old, old)
    new = new.with_tempo(old.tempo)
    assert diff(old, new) or (old.vocal, old.instrumental, old.meters) == (new.vocal, new.instrumental, new.meters)
