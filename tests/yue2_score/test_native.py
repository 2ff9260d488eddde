import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import FrozenInstanceError, replace
from fractions import Fraction

import pytest
from hypothesis import given, settings, strategies as st

import yue2_score
from tests.yue2_score.samples import HEADER, SONG, native, notes
from tests.yue2_score.strategies import scores
from yue2_score import Chord, Key, Note, Score, ScoreError, Section, chords


def test_a_canonical_score_is_read_rightly_and_comes_back_byte_for_byte():
    score = Score.from_abc(SONG)
    assert (score.to_abc(), score.report) == (SONG, ())
    assert notes(score.vocal)[:4] == [(8, 1.5, 71), (9.5, 0.5, 69), (10, 4.5, 67), (15, 4.5, 65)]
    assert notes(score.instrumental)[:3] == [(4, 1, 74), (5, 1, 73), (6, 2, 85)]  # The sharp holds in every octave.
    assert (score.chords[0], score.chords[-1]) == (Chord(3, 5, "G"), Chord(26, 1, "C"))
    assert score.keys == (Key(0, "G"), Key(20, "Bb"), Key(24, "C"))
    assert score.sections == (Section(0, "intro"), Section(8, "verse"), Section(20, "chorus"))
    assert score.seconds == 38 * 60 / 96


@settings(max_examples=200)
@given(scores())
def test_any_score_survives_abc(score):
    back = Score.from_abc(score.to_abc())
    assert (back, back.unit, back.report) == (score, score.unit, ())


def test_a_tie_carries_its_accidental_over_the_barline_and_no_further():
    assert notes(Score.from_abc(native("^C16-|C4C12|")).vocal) == [(0, 5, 61), (5, 3, 60)]


def test_a_bar_without_a_symbol_has_no_chord():
    assert Score.from_abc(native('"G"d16|e16|')).chords == (Chord(0, 4, "G"),)


def test_a_score_cut_at_any_character_keeps_its_whole_groups():
    ends = [group.end() for group in re.finditer(r"V: Ins\n(?:[MK]:.*\n)*.*\|", SONG)]
    whole = Score.from_abc(SONG)
    for cut in range(len(SONG)):
        if not (groups := sum(end <= cut for end in ends)):
            with pytest.raises(ScoreError):
                Score.from_abc(SONG[:cut])
            continue
        score = Score.from_abc(SONG[:cut])
        assert len(score.meters) == [2, 5, 7, 10][groups - 1]
        assert score.vocal == whole.vocal[: len(score.vocal)]
        assert bool(score.report) == bool(SONG[ends[groups - 1] : cut].strip())


def test_an_open_tie_at_the_end_is_a_cut():
    score = Score.from_abc(native("d16-|"))
    assert notes(score.vocal) == [(0, 4, 74)]
    assert "cut off" in score.report[0]


@pytest.mark.parametrize(
    "text",
    [SONG.replace("\n", "\r\n"), SONG.strip(), SONG.replace("Z2|z8", "Z|z8 z8 | z8"), SONG.replace("z3|", "z2z1|")],
)
def test_a_legal_score_goes_to_the_model_unchanged(text):
    assert yue2_score.native_text(text)[0] == text


@pytest.mark.parametrize(
    "text",
    [
        f"Here is your score:\n\n```abc\n{SONG}```\nEnjoy | it!",
        re.sub('"(.*?)"', r"“\1”", SONG).replace("'", "’"),
        "\ufeff" + SONG,
        "My song\n" + SONG.replace("T:", "T:Bourrée"),
        SONG.replace("\n", " \n\n"),
        SONG.replace("g8-g2", "g10").replace("V: Ins\nZ2", "% the answer\nV:Ins\nZ2"),
        SONG.removesuffix("|\n") + "\n",
        SONG.replace("B6A2", "(B6A2)").removesuffix("\n") + "] % the end\n",
        SONG + "\nI hope that you like it!",
        f"```\n{SONG.strip()}```",
        "```\n" + SONG.replace("% chorus", "```\nAnd then:\n```\n% chorus") + "```",
        SONG.replace("Z|d4", "Z1|d4"),
        SONG.replace("% verse", "%%MIDI program 1\n% verse"),
    ],
)
def test_a_score_as_people_paste_it_is_tidied_and_that_is_said(text):
    tidied, score = yue2_score.native_text(text)
    assert tidied == SONG
    assert score.report


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "utf-16"])
def test_a_file_is_the_same_in_any_encoding(tmp_path, encoding):
    (tmp_path / "A.ABC").write_text(SONG.replace("T:", "T:Bourrée für Jürgen"), encoding, newline="\r\n")
    assert yue2_score.load(tmp_path / "A.ABC") == Score.from_abc(SONG)


def test_ordinary_signs_in_a_native_score_are_played_out():
    score = Score.from_abc(HEADER + '% verse\nV: Vocal\n|:"G"(d8e8):|\nw: la la\nV: Ins\n|:z8g8:|\n')
    assert score.to_abc() == HEADER + '% verse\nV: Vocal\n"G"d8e8|"G"d8e8|\nV: Ins\nz8g8|z8g8|\n'


@pytest.mark.parametrize(
    ("old", "new", "line", "bar", "cause"),
    [
        ("B6A2", "B6A4", 16, 3, "18 units of 1/16, but 4/4 needs 16"),
        ("z8B,8", "z8B,4", 18, 5, "Ins has 12 units"),
        ("B6A2G8-|", "[B6d6]A4G8-|", 16, 3, "4/4 needs 4"),
        ("Z2|z8B,8|", "Z|z8B,8|", 18, 5, "Ins has 2 bars where Vocal has 3"),
        ("V: Ins\nZ2|z8B,8|\n", "", 15, 3, "Ins is missing"),
        ("V: Ins\nZ2|z8", "V: Piano\nZ2|z8", 17, 3, "Ins is missing"),
        ('"D7"', '"D9"', 16, 4, 'the nearest is "D7"'),
        ('"Em"', '"H"', 16, 3, "not a chord"),
        ('"Eb"g8', '"Ebg8', 23, 6, "closing quote"),
        ("z8B,8", '"G"z8B,8', 18, 5, "belong in Vocal"),
        ("G8-G2z2", "A8-A2z2", 16, 4, "another pitch"),
        ("=F2z2", "=F2-z2", 16, 5, "to a rest"),
        ("B6A2", "B6H2", 16, 3, "'H' is not music"),
        ("B6A2", "B,'6A2", 16, 3, "octave marks"),
        ("z4[K:C]z8", "z8[K:C]z4", 27, 7, "change key"),
        ("V: Ins\nM:3/4\n", "V: Ins\n", 24, 6, "same M: and K:"),
        ("V: Ins\nM:4/4\nc16|Z2|\n", "V: Piano\n", 31, 8, "Ins is missing"),
        ("Z2|\nV: Ins\nM:4/4\nc16|Z2|\n", '"F99"z16|\n', 30, 9, "not a chord"),
        ("Z2|\nV: Ins\nM:4/4\nc16|Z2|\n", "Z4|Z4|\n", 30, 8, "Ins are missing"),
        ("z8B,8", '"G"z8[B,D]8', 18, 5, "only Vocal has chords"),
        ("K:G", "K:Gdor", 8, None, "thirty keys"),
        ("L:1/16", "L:1/12", 4, None, "power of two"),
        ("Q:1/4=96\n", "", 7, None, "no Q: line"),
    ],
)
def test_a_broken_score_is_refused_with_line_bar_and_cause(old, new, line, bar, cause):
    with pytest.raises(ScoreError, match=cause) as refusal:
        Score.from_abc(SONG.replace(old, new))
    assert (refusal.value.line, refusal.value.bar) == (line, bar)


@pytest.mark.parametrize("content", [b"", b" \n", b"Dear diary,\nno music today.\n", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"])
def test_a_file_without_music_is_refused_by_name(tmp_path, content):
    (tmp_path / "notes.abc").write_bytes(content)
    with pytest.raises(ScoreError, match=r"notes\.abc"):
        yue2_score.load(tmp_path / "notes.abc")


def test_a_score_past_the_limit_is_refused():
    with pytest.raises(ScoreError, match="at most 20,000 bars"):
        Score.from_abc(native("Z999|" * 1000))


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.integers(0, len(SONG)), st.integers(0, 9), st.text('|:[]"%-/(\n0139zZAcKMV^,>&{w ', max_size=4)),
        max_size=3,
    )
)
def test_damage_gives_a_valid_score_or_a_score_error(changes):
    text = SONG
    for at, removed, inserted in changes:
        text = text[:at] + inserted + text[at + removed :]
    with suppress(ScoreError):
        written = Score.from_abc(text).to_abc()
        assert yue2_score.native_text(written)[0] == written == Score.from_abc(written).to_abc()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"vocal": [Note(0, 2, 60), Note(1, 2, 62)]}, "at once"),
        ({"vocal": [Note(Fraction(1, 3), 1, 60)]}, "no tuplets"),
        ({"vocal": [Note(37, 2, 60)]}, "outside the score"),
        ({"vocal": [Note(0, 1, 128)]}, "MIDI's range"),
        ({"chords": [Chord(0, 1, 'C"')]}, "not a chord"),
        ({"sections": [Section(1, "verse")]}, "start with a bar"),
        ({"keys": []}, "first key"),
        ({"tempo": 96.5}, "whole number"),
    ],
)
def test_an_invalid_score_cannot_be_made(fields, cause):
    with pytest.raises(ScoreError, match=cause):
        replace(Score.from_abc(SONG), **fields)


def test_a_score_is_immutable_and_a_label_stays_a_label():
    score = Score.from_abc(SONG).rename("intro", "a\nV: Ins\n|:")
    assert len({score, Score.from_abc(score.to_abc())}) == 1
    with pytest.raises(FrozenInstanceError):
        score.tempo = 1


@pytest.mark.parametrize(
    ("root", "suffix", "bass", "key", "symbol"),
    [
        (3, "", None, "Cm", "Eb"),
        (8, "7", None, "C", "Ab7"),
        (5, "m7b5", None, "G#m", "E#m7b5"),
        (9, "", 1, "D", "A/C#"),
    ],
)
def test_chords_are_spelled_as_the_model_spells_them(root, suffix, bass, key, symbol):
    assert chords.spell(root, suffix, bass, key) == symbol


def test_importing_the_package_loads_no_heavy_library():
    program = "import sys, yue2_score; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "yue2_score" in loaded
    assert not loaded & {"torch", "numpy", "music21", "mido", "verovio", "av", "typer"}
