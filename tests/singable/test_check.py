import dataclasses
import json
from fractions import Fraction

import pytest
from hypothesis import given, strategies as st

from singable import check, phrases
from singable.words import words_of
from tests.singable.songs import TWINKLE, TWINKLE_WORDS, song
from tests.support import assert_refused, run
from yue2_base import InputError
from yue2_score import Note, Score


def la(*counts):
    return "\n".join(" ".join(["la"] * count) for count in counts)


def table(fit):
    return [(line.syllables, line.notes, line.verdict) for line in fit.lines]


def test_the_labels_are_those_of_the_papers_example():
    words = words_of("The snow glows white on the mountain tonight")
    syllables = [(*syllable, word.is_important) for word in words for syllable in word.readings[0]]
    stresses, vowels, important = zip(*syllables, strict=True)
    assert stresses == (0, 1, 1, 1, 1, 0, 1, 0, 0, 1)
    assert vowels == (0, 2, 2, 2, 1, 0, 2, 0, 0, 2)
    assert important == (0, 1, 1, 1, 0, 0, 1, 1, 1, 1)


def test_the_measures_are_the_means_over_lines_of_equation_6():
    # The long notes are the last of each line, and the only peak is the A.
    score = Score.from_abc(TWINKLE.replace("AAG2", "AGG2"))
    assert check(score, TWINKLE_WORDS).measures == {
        **{"line_count": 1, "line_length": 1, "dur_str": 1, "peak_str": 1},
        **{"dur_imp": 0.5, "peak_imp": 1, "dur_vow": 1},
    }
    worse = check(score, "Today, tonight, a mountain\nHow I wonder what you said")
    assert table(worse) == [(7, 7, "exact")] * 2
    assert worse.lines[0].misstressed == ("Today", "tonight", "mountain")
    assert list(worse.measures.values()) == [1, 1, 0.5, 0, 1, 0, 0]
    assert check(score, TWINKLE_WORDS + " now").measures["dur_str"] == 0.5


def test_lines_are_judged_by_the_ratio_of_syllables_to_notes():
    fit = check(song(("verse", [8, 8, 8, 9])), la(8, 9, 12, 6))
    assert [line.verdict for line in fit.lines] == ["exact", "close", "too many", "too few"]
    assert not fit.ok


def test_phrases_are_joined_and_divided_to_suit_the_lines():
    assert table(check(Score.from_abc(TWINKLE), TWINKLE_WORDS.replace("\n", " "))) == [(14, 14, "exact")]
    score = Score.from_abc(TWINKLE.replace("CCGG|AAG2", "CCG2|AAG2"))
    assert list(map(len, phrases(score))) == [6, 7]
    assert table(check(score, la(3, 3, 7))) == [(3, 3, "exact"), (3, 3, "exact"), (7, 7, "exact")]


def test_tags_send_lines_to_their_section_and_spare_lines_are_named():
    score = song(("verse", [7, 7]), ("chorus", [7, 7]))
    assert [line.verdict for line in check(score, f"[Chorus]\n{la(7, 7)}").lines] == ["no words"] * 2 + ["exact"] * 2
    assert [line.verdict for line in check(score, la(7, 7, 7, 7, 7)).lines] == ["exact"] * 4 + ["no notes"]


def test_a_scores_own_words_mark_its_melismas():
    score = Score.from_abc(TWINKLE + "w: Sing * a song of * spring, Sing a- gain for me * *\n")
    assert table(check(score, score.lyrics)) == [(5, 5, "exact")] * 2


@pytest.mark.parametrize(
    ("line", "syllables", "guessed"),
    [
        ("一闪一闪亮晶晶，", 7, ()),
        ("我的baby在哪里", 7, ()),
        ("Fire, fire, burning bright", 7, ()),
        ("Don’t stop dancin' in the rain", 7, ()),
        ("Sooo glimmerish in 21", 8, ("Sooo", "glimmerish", "21")),
    ],
)
def test_words_are_counted_as_they_are_sung_and_guesses_are_marked(line, syllables, guessed):
    (fit,) = check(song(("verse", [7])), line).lines
    assert (fit.syllables, fit.guessed) == (syllables, guessed)


def test_chinese_lyrics_may_have_unknown_cries_and_a_line_may_start_with_a_number_sign():
    lyrics = "# Title\n一闪一闪亮晶晶 满天都是小星星\n挂在天空放光明 好像许多小眼睛\nWoah nanana ohoh lalala\n#1 star"
    fit = check(song(("verse", [14, 14, 9, 2])), lyrics)
    assert [line.syllables for line in fit.lines] == [14, 14, 9, 2]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.lists(st.integers(1, 30), min_size=1, max_size=6))
def test_every_line_and_every_note_is_reported_once(lengths, counts):
    fit = check(song(("verse", lengths)), la(*counts))
    assert [line.syllables for line in fit.lines if line.text] == counts
    assert sum(line.notes for line in fit.lines) == sum(lengths)


@pytest.mark.parametrize(
    ("notes", "lyrics", "cause"),
    [
        (0, "la", "no vocal notes"),
        (32, "la", "bar 1 has a phrase that is too long to sing"),
        (8, "[Verse]\n?", "no words"),
        (8, "Калинка моя", "only English and Chinese"),
        (8, "きらきら光る", "only English and Chinese"),
        (
            8,
            "Quand nous chanterons le temps des cerises\nEt gai rossignol et merle moqueur",
            "only English and Chinese",
        ),
    ],
)
def test_what_cannot_be_counted_is_refused(notes, lyrics, cause):
    vocal = [Note(Fraction(at, 8), Fraction(1, 8), 60) for at in range(notes)]
    with pytest.raises(InputError, match=cause):
        check(dataclasses.replace(song(("verse", [1])), vocal=vocal), lyrics)


def test_the_command_reads_lyrics_as_people_save_them_and_needs_no_torch(tmp_path):
    (tmp_path / "tune.abc").write_text(TWINKLE)
    (tmp_path / "words.txt").write_text(f"Title: Star\n\nVERSE 1:\n{TWINKLE_WORDS}\n\n", "utf-16", newline="\r\n")
    result = run(
        "singable", "check", "tune.abc", "words.txt", "--json", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert result.returncode == 0
    assert json.loads(result.stdout) == json.loads(json.dumps(check(Score.from_abc(TWINKLE), TWINKLE_WORDS).to_dict()))
    assert "torch" not in result.stderr.split()


@pytest.mark.slow
def test_the_command_tells_a_misfit_from_a_mistake(tmp_path):
    (tmp_path / "tune.abc").write_text(TWINKLE)
    (tmp_path / "words.txt").write_text("Twinkle, twinkle, little zorp")
    result = run("singable", "check", "tune.abc", "words.txt", cwd=tmp_path)
    assert result.returncode == 1
    assert "(guessed: zorp)" in result.stdout
    assert "Lines that do not fit: 1 of 2." in result.stdout
    assert_refused(run("singable", "check", "tune.abc", "none.txt", cwd=tmp_path), "none.txt")
