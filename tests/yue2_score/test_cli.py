import base64
import re
import shlex

import pytest

import yue2_score
from tests.support import assert_refused, run
from tests.yue2_score.samples import SONG
from yue2_base.audio import read_audio
from yue2_score import Score


@pytest.fixture
def command(tmp_path):
    (tmp_path / "song.abc").write_text(SONG)
    (tmp_path / "broken.abc").write_text(SONG.replace("B6A2", "B6A4"))
    return lambda line, **options: run("yue2-score", *shlex.split(line), cwd=tmp_path, **options)


def test_check_sums_a_score_up_whatever_the_consoles_encoding(command):
    assert command("check song.abc", env={"PYTHONIOENCODING": "ascii"}).stdout.splitlines() == [
        "key           G → Bb → C",
        "meter         4/4, 3/4",
        "tempo         96 quarter notes a minute",
        "length        0:24, 10 bars",
        "sections      intro (1–2), verse (3–5), chorus (6–10)",
        "vocal         8 notes, F4 to G5",
        "instrumental  5 notes, B3 to C#6",
        "chords        G Em C D7 G7/B Eb F",
    ]


def test_a_score_converted_and_back_is_the_same(command):
    assert command("convert song.abc '歌 [1].mid'").returncode == 0
    assert command("convert '歌 [1].mid'").stdout == SONG
    assert command("diff song.abc '歌 [1].mid'").stdout == "no musical difference\n"


def test_lyrics_that_the_dialect_cannot_hold_are_not_dropped_in_silence(command, tmp_path):
    (tmp_path / "sung.abc").write_text("X:1\nK:C\nCD|\nw: sing on\n")
    assert "convert the source to .txt" in command("convert sung.abc").stderr


def test_edit_applies_its_flags_and_says_what_changed(command, tmp_path):
    flags = "--notes 6:g4b8 --chords '3:Am F' --repeat chorus:2 --drop intro --rename verse:solo --transpose -2"
    result = command(f"edit song.abc new.abc {flags} --bpm 80")
    expected = Score.from_abc(SONG).replace_notes(6, "g4b8").replace_chords(3, "Am F").repeat("chorus").drop("intro")
    assert yue2_score.load(tmp_path / "new.abc") == expected.rename("verse", "solo").transpose(-2).with_tempo(80)
    assert result.stderr == command("diff song.abc new.abc").stdout
    assert "transposed down 2 semitones" in result.stderr


def test_show_writes_a_page_with_the_engraving_and_the_sound(command, tmp_path):
    (tmp_path / "R&B.abc").write_text(SONG)
    assert command("show R&B.abc page.html").stdout == "page.html\n"
    page = (tmp_path / "page.html").read_text("utf-8")
    audio, engraving = map(base64.b64decode, re.findall('base64,(.*?)"', page))
    (tmp_path / "a.mp3").write_bytes(audio)
    assert read_audio(tmp_path / "a.mp3", 8000).shape[1] / 8000 == pytest.approx(23.75, abs=0.05)
    assert b"<svg" in engraving
    assert "<h1>R&amp;B.abc</h1>" in page


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("check broken.abc", "broken.abc, line 16, bar 3: Vocal has 18 units"),
        ("check absent.mid", "absent.mid"),
        ("convert song.abc out.pdf", ".musicxml"),
        ("convert song.abc out.txt", "no lyrics"),
        ("convert song.abc broken.abc", "--overwrite"),
        ("edit song.abc out.abc --chords Am", "a colon"),
        ("edit song.abc out.abc --repeat verse:twice", "number"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(command, tmp_path, line, cause):
    assert_refused(command(line), cause)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.abc", "song.abc"]
