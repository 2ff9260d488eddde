from random import Random

import pytest

from yue2 import ScoreControls, SongRequest, find_request_conflicts
from yue2.lyrics import split_sections
from yue2.training.synthetic.tunes import compose
from yue2_base import InputError
from yue2_score import Score

SCORE = Score.from_abc("X:1\nM:4/4\nL:1/4\nQ:1/4=120\nK:C\n" + '"C"CDEF|"G"GABc|' * 8)
SCORE = SCORE.with_sections({1: "verse", 5: "chorus", 9: "verse", 13: "outro"})
LYRICS = "[Verse]\none\n\n[Chorus]\ntwo\n\n[Verse 2]\nthree\n\n[Outro]\nfour\n"
REQUEST = SongRequest("folk, 120 BPM", LYRICS, abc=SCORE.to_abc())


def apply_controls(score=SCORE, **controls):
    request = ScoreControls(**controls).apply_to_request(REQUEST, score)
    return request, Score.from_abc(request.abc)


def test_an_instrumental_has_no_vocal_notes_no_words_and_says_so(pipe):
    plan = pipe.plan(request=REQUEST, instrumental=True)
    score = Score.from_abc(plan.abc)
    assert (score.vocal, score.instrumental, score.chords) == ((), SCORE.vocal, SCORE.chords)
    prompt = pipe.tokenizer.decode(plan.prefix)
    assert "Instrumental, folk, 120 BPM, no vocals" in prompt
    assert "[Verse]\n\n[Chorus]\n\n[Verse]\n\n[Outro]\n" in prompt


def test_key_and_tempo_change_the_score_and_the_styles_tempo():
    request, score = apply_controls(key="d major", bpm=90)
    assert (score, request.style) == (SCORE.transpose(2).with_tempo(90), "folk, 90 BPM")


def test_a_plan_in_the_other_mode_is_begun_again_in_the_key_that_was_asked_for():
    assert ScoreControls(key="D").build_replanning_prefix(SCORE) == ""
    assert ScoreControls(key="F# minor").build_replanning_prefix(SCORE).endswith('snm="Inst."\nK:F#m\n')


@pytest.mark.parametrize(("seconds", "words"), [(32, "1234"), (24, "124"), (16, "14"), (48, "123124"), (8, "4")])
def test_lyrics_follow_their_sections_to_a_length(seconds, words):
    request, score = apply_controls(seconds=seconds)
    assert score.seconds == seconds
    assert [block.text.split()[-1] for block in split_sections(request.lyrics)] == [
        ("one", "two", "three", "four")[int(digit) - 1] for digit in words
    ]


def test_a_short_song_loses_its_intro_and_outro_before_its_words_and_lines_with_their_bars():
    music = '"C"z4|' * 16 + '"C"CDEF|' * 8 + '"C"z4|' * 12
    score = Score.from_abc("X:1\nM:4/4\nL:1/4\nQ:1/4=120\nK:C\n" + music).with_sections(
        {1: "intro", 17: "verse", 25: "outro"}
    )
    request = ScoreControls(seconds=12).apply_to_request(SongRequest("", "[Verse]\na\nb\nc\nd"), score)
    assert [len(bars) for bars in Score.from_abc(request.abc).section_bars()] == [1, 4, 1]
    assert request.lyrics == "[Intro]\n\n[Verse]\na\nb\n\n[Outro]\n"


def test_tags_give_their_roles_however_they_are_written():
    tags = "[Pre Chorus] [Final Chorus] [verse 2] [主歌] [PostChorus]"
    assert [block.label for block in split_sections(tags)] == ["pre-chorus", "chorus", "verse", "", "post-chorus"]


@pytest.mark.parametrize("seed", range(30))
def test_any_tune_fits_any_length_and_keeps_its_ending(seed):
    random = Random(seed)
    old, seconds = compose(random), random.uniform(12, 200)
    score = apply_controls(old, seconds=seconds)[1]
    assert score.seconds == pytest.approx(seconds, rel=0.06)
    assert abs(score.tempo / old.tempo - 1) <= 0.16
    ending, before = ((each.vocal or each.instrumental)[-1] for each in (score, old))
    assert (ending.pitch, score.barlines[-1] - ending.onset) == (before.pitch, old.barlines[-1] - before.onset)


@pytest.mark.parametrize(("seconds", "bars"), [(8.7, 4), (9.2, 5)])
def test_at_a_fixed_tempo_the_nearest_whole_bars_will_do_within_a_tenth(seconds, bars):
    score = apply_controls(seconds=seconds, bpm=120)[1]
    assert (score.tempo, len(score.meters)) == (120, bars)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"seconds": 2}, "seconds"),
        ({"seconds": float("nan")}, "seconds"),
        ({"seconds": 4, "bpm": 20, "abc": SCORE.to_abc()}, "cannot last 4 s"),
        ({"key": "H"}, "not a key"),
        ({"key": "Dm", "abc": SCORE.to_abc()}, "cannot turn C into Dm"),
        ({"instrumental": True, "cot": "off"}, "cot cannot be off"),
    ],
)
def test_impossible_controls_are_refused_before_any_sampling(pipe, fields, cause):
    with pytest.raises(InputError, match=cause):
        pipe("folk", "la", on_token=lambda *_: pytest.fail("a token was drawn"), **fields)


def test_texts_that_contradict_the_score_are_named(pipe, caplog):
    assert not list(find_request_conflicts(REQUEST, SCORE))
    assert "no vocal notes" in next(find_request_conflicts(REQUEST, SCORE.to_instrument()))
    assert "sings verse, chorus, verse" in next(find_request_conflicts(SongRequest("", "[Verse]\nla"), SCORE))
    pipe.plan("folk, 90bpm", LYRICS, abc=SCORE.to_abc())
    assert "the style says 90bpm, but the score has 120" in caplog.text
