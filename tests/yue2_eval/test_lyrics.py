import pytest
from hypothesis import given, strategies as st

from yue2_base import InputError
from yue2_eval.lyrics import character_error_rate, characters, evaluate, phoneme_error_rate, phonemes
from yue2_eval.lyrics_metric import LyricErrorRate


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The moon", "DH AH0 M UW1 N"),
        ("安静的月光", "an1 j ing4 d e5 y ue4 g uang1"),
        ("绿色", "l v4 s e4"),
        ("音乐，快乐", "y in1 y ue4 k uai4 l e4"),
        ("我love你", "w o3 L AH1 V n i3"),
        ("dreamin'", "D R IY1 M IH0 N"),
        ("moonriver", "M UW1 N R IH1 V ER0"),
        ("사랑 да", "사 랑 д а"),
        ("รัก", "ร ั ก"),
    ],
)
def test_a_text_is_pronounced_script_by_script(text, expected):
    assert phonemes(text) == expected.split()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("their knight", "There night!"),
        ("don’t", "don't"),
        ("café", "cafe"),
        ("goooood, yeahhhh", "good yeah"),
        ("21 guns", "twenty-one guns"),
        ("1,000 miles", "one thousand miles"),
        ("party like 1999", "party like nineteen ninety nine"),
        ("the 4th time", "the fourth time"),
        ("007", "zero zero seven"),
        ("我有25个梦", "我有二十五个梦"),
        ("1999年", "一九九九年"),
        ("我 3 次 love 2 times", "我三次 love two times"),
        ("愛你", "爱你"),
    ],
)
def test_what_sounds_the_same_has_no_phoneme_errors(one, other):
    assert phonemes(one) == phonemes(other)
    assert character_error_rate(one, other) > 0 or one == "don’t"


@pytest.mark.parametrize(
    "text",
    [
        "[Verse 1]\nHold on\n\n[Chorus: both]\n(to me)",
        "Verse 1:\r\nhold on\r\n(Pre-Chorus)\r\nto me\r\n",
        "\ufeff【主歌】ＨＯＬＤ　ＯＮ，ｔｏ ｍｅ！♪ ❤️",
        "\ufeffIntro\rhold on\rOutro\rto me",
    ],
)
def test_tags_punctuation_and_case_count_for_nothing(text):
    assert evaluate(text, "hold on to me") == {
        **{"per": 0, "per_edits": 0, "per_tokens": 10},
        **{"cer": 0, "cer_edits": 0, "cer_tokens": 10},
    }


def test_a_section_name_within_a_line_is_sung():
    assert "".join(characters("over the bridge\nbridge of sighs, 24")) == "overthebridgebridgeofsighs24"


def test_rates_are_edits_over_the_reference_and_are_not_capped():
    assert phoneme_error_rate("cat", "bat") == pytest.approx(1 / 3)
    assert phoneme_error_rate("妈", "马") == 1 / 2  # The tone is part of the final.
    assert phoneme_error_rate("cat", "") == 1
    assert phoneme_error_rate("cat", "cat cat cat") == 2
    assert character_error_rate("kitten", "sitting") == 3 / 6
    assert phoneme_error_rate("cat 사랑", "cat") == character_error_rate("cat 사랑", "cat") == 2 / 5


def test_lyrics_without_words_are_refused():
    with pytest.raises(InputError, match="no lyrics"):
        evaluate("[Instrumental]\n...", "la la")


def test_the_metric_weighs_songs_by_their_length():
    metric, other = LyricErrorRate("cer"), LyricErrorRate("cer")
    metric.update(["x", "abcdef"], ["a", "abcdef"])
    other.update("abcd", "abc")
    metric.merge_state(other)
    assert metric.compute() == pytest.approx(2 / 10)


TEXTS = st.text() | st.text("ab'’ 019,.:st我的嗯〇𠀀兙é٣\n")


@given(TEXTS, TEXTS)
def test_any_two_texts_are_treated_alike(one, other):
    assert bool(phonemes(one)) == bool(characters(one))
    if characters(one) and characters(other):
        assert evaluate(one, one)["per"] == 0
        assert evaluate(one, other)["per_edits"] == evaluate(other, one)["per_edits"]
