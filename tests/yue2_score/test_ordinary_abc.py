from contextlib import suppress

import pytest
from hypothesis import given, settings, strategies as st

from tests.yue2_score.samples import notes
from tests.yue2_score.strategies import scores
from yue2_score import Score, ScoreError, chords

CHOIR = """X:1
T:Évening
M:3/4
L:1/4
Q:3/8=60
V:B clef=bass
V:S name="Soprano"
K:F
[V:B] C, | "F"F,3 | "C9"C,2 |]
[V:S] c | (A B) c | g2 |]
w: 1.~The eve-* ning, caf\\'e
w: 2.~A-noth-er verse here
"""


def tune(music, fields="M:1/4\nL:1/4\nK:C"):
    return Score.from_abc(f"X:1\nT:Tune\n{fields}\n{music}\n")


def letters(score):
    return "".join("C.D.EF.G.A.B"[note.pitch % 12] for note in score.vocal)


@pytest.mark.parametrize(
    ("music", "played"),
    [
        ("C|:D|E:|F|]", "CDEDEF"),
        ("C|D:|E|F:|", "CDCDEFEF"),
        ("C::D:||:E:|", "CCDDEE"),
        ("C||D:|", "CDD"),
        ("|:C||D:|", "CDCD"),
        ("|:C|1D:|2E||F|", "CDCEF"),
        ("|:C|[1D|E:|[2F|G|:A:|", "CDECFGAA"),
        ("|:C|[1,2D:|[3E|]", "CDCDCE"),
        ("|:C|[1D:|[2E||F|[1G:|[2A||", "CDCEFGFA"),
        ("|:C|[1D:|[2E|F|G:|", "CDCEFGFG"),
        ("|:C|[1D:|[2E|F|[1G:|[2A|]", "CDCEFGFA"),
        ('C|"^Fine"D||E|!D.C.!F|]', "CDEFCD"),
        ("|::C::|D|", "CCCD"),
        ("|:C:|D!fine!||E!D.C.!|]", "CCDECD"),
        ('C|!segno!D|E!coda!|F"^D.S. al Coda"||!coda!G|]', "CDEFDEG"),
    ],
)
def test_repeats_endings_and_jumps_are_played_out(music, played):
    assert letters(tune(music)) == played


def test_parts_follow_the_order_in_the_header():
    score = tune("P:A\nC:|\nP:B\nK:G\nD|", "P:A(BA)2\nM:1/4\nL:1/4\nK:C")
    assert letters(score) == "CCDCCDCC"
    assert [key.name for key in score.keys] == ["C", "G", "C", "G", "C"]


def test_an_upbeat_is_padded_and_a_bar_split_by_a_repeat_is_whole_again():
    score = tune("G|c2:|e|g2|]", "M:3/4\nL:1/4\nK:C")
    assert [note.onset for note in score.vocal] == [2, 3, 5, 6, 8, 9]
    assert list(map(str, score.meters)) == ["3/4"] * 4


def test_a_bar_that_does_not_fit_keeps_its_notes_and_is_reported():
    score = tune("C4|D4E|F4|", "M:C\nL:1/4\nK:C")
    assert list(map(str, score.meters)) == ["4/4", "5/4", "4/4"]
    assert "a meter of its own: 2" in score.report[-1]


def test_bars_that_all_miss_their_meter_keep_their_downbeats():
    score = tune("CDEF|GABc|cBAG|FEDC|", "M:4/4\nL:1/8\nK:C")
    assert (list(map(str, score.meters)), score.vocal[0].onset) == (["2/4"] * 4, 0)
    assert "check the note lengths" in score.report[1]


@pytest.mark.parametrize(("field", "tempo"), [("120", 120), ("♩=100", 100), ("C=120", 60), ('"Slow" 1/2=40', 80)])
def test_a_tempo_is_read_as_people_mean_it(field, tempo):
    assert tune("C8|", f"M:4/4\nL:1/8\nQ:{field}\nK:C").tempo == tempo


def test_section_names_in_comments_or_brackets_are_sections_and_not_notes():
    score = tune("[Verse]\nC|D|\n% Chorus\n+ff+E|\nP:pizz\nF|")
    assert (letters(score), score.sections) == ("CDEF", ((0, "verse"), (2, "chorus")))


@pytest.mark.parametrize(
    ("reach", "pitches"), [("pitch", [61, 61, 73]), ("octave", [61, 61, 72]), ("not", [61, 60, 72])]
)
def test_accidentals_reach_as_far_as_the_file_says(reach, pitches):
    assert [note.pitch for note in tune("^CCc|", f"%%propagate-accidentals {reach}\nK:C").vocal] == pitches


def test_lengths_broken_rhythms_ties_and_stacks():
    score = tune("A>B c<d [CEG]2 e/f//g//a-|a3/2z/ {ab}!trill!~b2 x2[C2e2]|", "M:4/4\nK:C")
    assert [note.duration * 8 for note in score.vocal] == [6, 2, 2, 6, 8, 2, 1, 1, 10, 8, 8]
    assert letters(score) == "ABCDGEFGABE"
    assert score.unit == 32


def test_tuplets_move_to_the_nearest_points_and_lose_no_note():
    assert notes(tune("(3CDE F2|", "M:2/4\nL:1/8\nK:C").vocal) == [
        (0, 0.25, 60),
        (0.25, 0.5, 62),
        (0.75, 0.25, 64),
        (1, 1, 65),
    ]
    assert letters(tune("(7:2:7CDEFGAB c2|", "M:2/4\nL:1/8\nK:C")) == "CDEFGABC"


@pytest.mark.parametrize(
    ("key", "name", "pitches"),
    [
        ("Edor", "Em", [66, 73, 71]),
        ("D Mixolydian", "D", [66, 72, 71]),
        ("bb minor", "Bbm", [65, 72, 70]),
        ("D =c _b", "D", [66, 72, 70]),
        ("G clef=treble-8", "G", [54, 60, 59]),
        ("C transpose=2", "D", [67, 74, 73]),
        ("D=c", "D", [66, 72, 71]),
        ("B♭", "Bb", [65, 72, 70]),
        ("none", "C", [65, 72, 71]),
    ],
)
def test_keys_keep_their_tonic_and_their_pitches(key, name, pitches):
    score = tune("FcB|", f"M:3/4\nL:1/4\nK:{key}")
    assert (score.keys[0].name, [note.pitch for note in score.vocal]) == (name, pitches)


def test_the_voice_with_words_is_the_melody_and_another_gives_the_chords():
    score = Score.from_abc(CHOIR)
    assert [note.pitch for note in score.vocal] == [72, 69, 70, 72, 79]
    assert [(chord.onset, chord.symbol) for chord in score.chords] == [(3, "F"), (6, "C7")]
    assert (score.tempo, score.lyrics) == (90, "The evening, café")
    assert all(fact in "\n".join(score.report) for fact in ("Soprano", "C9 → C7", "verses"))
    assert Score.from_abc(CHOIR, melody="b").vocal[0].pitch == 48
    with pytest.raises(ScoreError, match="Soprano"):
        Score.from_abc(CHOIR, melody="alto")


@pytest.mark.parametrize("name", ["Lead", "Gesang", "人声"])
def test_without_words_a_singers_name_marks_the_melody(name):
    assert letters(tune(f'V:1 name="Piano"\nC|\nV:2 name="{name}"\nD|')) == "D"


def test_a_repeat_takes_the_next_verse_under_its_section():
    assert tune("P:verse\n|:C|D:|\nw: one, two,\nw: Three four").lyrics == "[Verse]\none, two,\nThree four"


def test_a_syllable_under_a_tied_note_is_not_lost():
    score = tune("C|D-|D|E-|E|\nw: in the bleak win- ter")
    assert (letters(score), score.lyrics) == ("CDE", "in the bleak winter")


def test_words_without_rests_or_punctuation_break_at_the_held_notes():
    lines = [
        "way down up- on the long riv- er",
        "there is where my heart will turn ev- er",
        "there is where all the old folks will stay",
    ]
    score = tune(f"CDEFGAB2|c8|CDEFGABc|d8|CDEFGABc|d8|\nw: {' '.join(lines)}", "M:4/4\nL:1/8\nK:C")
    assert score.lyrics.splitlines() == [line.replace("- ", "") for line in lines]


def test_a_rest_after_a_melisma_ends_the_line():
    assert tune("C|D|E|z|F|G|\nw: sing on _ and on").lyrics == "sing on\nand on"


def test_a_tune_of_a_collection_is_chosen_by_position_or_title():
    book = "L:1/4\n\nX:7\nT:First\nK:C\nC4|\n\nA note on it.\n\nX:8\nT:The Second\nK:C\nD4|\n"
    assert notes(Score.from_abc(book).vocal) == [(0, 4, 60)]
    assert "tune 1 of 2" in "".join(Score.from_abc(book).report)
    assert letters(Score.from_abc(book, tune=2)) == letters(Score.from_abc(book, tune="second")) == "D"


@pytest.mark.parametrize(
    ("written", "nearest"),
    {
        "C9": "C7", "Cadd9": "C", "Cmaj9": "Cmaj7", "CΔ": "Cmaj7", "CM7": "Cmaj7", "C:maj": "C", "Bb-7": "Bbm7",
        "Cm11": "Cm7", "C7b9": "C7", "C7#9": "C7", "Cø": "Cm7b5", "C°7": "Cdim7", "Cd": "Cdim", "C+": "Caug",
        "Csus": "Csus4", "C9sus4": "C7sus4", "C6/9": "C6", "CmM7": "Cm(maj7)", "C5": "C", "D/f+": "D/F#",
        "(E♭7)": "Eb7", "Cmin": "Cm", "Amadd9": "Am", "Cminor": "Cm", "C△7": "Cmaj7", "C7b6": "C7",
        "Fine": None, "Coda": None, "Bass": None, "slow": None,
    }.items(),
)  # fmt: skip
def test_other_chords_become_the_nearest_native_one(written, nearest):
    assert chords.nearest(written) == nearest


@given(scores())
def test_the_ordinary_reader_agrees_with_the_native_one_on_the_notes(score):
    if score.vocal and score.unit <= 32:
        assert Score.from_abc(score.to_abc(), melody="Vocal").vocal == score.vocal


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("X:1\nK:C\nCDEF|GA?c|\n", "line 3, bar 2: '\\?' is not music"),
        ('X:1\nK:C\n"G CDEF|\n', "closing quote"),
        ("X:1\nK:C\n[Am]CDEF|\n", "'.Am.' is not music"),
        ("X:1\nK:C\nA: C4|D4|\nG4|\n", "line 3: A: starts a field"),
        ("X:1\nK:H\nC|\n", "line 2: K:H is not a key"),
        ("X:1\nM:four\nK:C\nC|\n", "line 2: M:four"),
        ("X:1\nCDEF|\n", "K: line"),
        ("X:1\nK:C\nz4|\n", "no notes"),
        ("X:1\nP:((((A99)99)99)99)99\nK:C\nP:A\nC|\n", "limit"),
        ("X:1\nP:A9999\nK:C\nP:A\n|:C|D|E:|\n", "limit"),
        ("X:1\nK:C\nC|" + "Z9999|" * 99, "limit"),
        ("X:1\nK:C\n" + "".join(f"C/{parts}" for parts in range(2, 200)), "too many different ways"),
        ("X:1\nL:9\nK:C\nC9999|", "too long"),
    ],
)
def test_what_cannot_be_read_is_refused(text, cause):
    with pytest.raises(ScoreError, match=cause):
        Score.from_abc(text)


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from(
            [
                *'CcDz|:[]()"/-><&0123,^ \n',
                "|:",
                ":|",
                "[1",
                "(3",
                "Z",
                "\nM:none\n",
                "\nw:a- -_|",
                "\nV:2\n",
                "[K:Bb]",
                '"G"',
                "\nP:A\n",
                "O",
                "!D.C.!",
            ]
        ),
        max_size=25,
    )
)
def test_any_text_gives_a_valid_score_or_a_score_error(tokens):
    with suppress(ScoreError):
        written = tune("".join(tokens), "M:3/4\nK:D").to_abc()
        assert Score.from_abc(written).to_abc() == written
