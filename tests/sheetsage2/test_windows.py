from itertools import pairwise
from random import Random

import pytest

from sheetsage2.records import window_record
from sheetsage2.transcription import Transcription
from sheetsage2.vocabulary import DEFAULT_PROMPTS, Vocabulary
from sheetsage2.windows import Stitcher, margins
from tests.sheetsage2.composing import MAX_TOKENS, SONGS, VOCABULARY, babble, song_of, stitched
from tests.support import SHEETSAGE2
from yue2_base import InputError
from yue2_score import Score

SHORT = Vocabulary(30.0)


def records(stitcher):
    return [window_record(decoded, VOCABULARY, stitcher.duration) for decoded in stitcher.decoded]


def abc(stitcher):
    return Transcription.from_windows(stitcher)["abc"]


@pytest.mark.parametrize("plan", SHEETSAGE2.facts["window_plans"])
def test_windows_follow_the_official_plan(plan):
    stitcher = Stitcher(VOCABULARY, plan["duration"], DEFAULT_PROMPTS, MAX_TOKENS, plan["overlap"], plan["lookahead"])
    while window := stitcher.next_window():
        stitcher.accept([*window.prefix, VOCABULARY.eos])
    assert [{key: record[key] for key in plan["windows"][0]} for record in records(stitcher)] == plan["windows"]
    assert stitcher.progress == plan["duration"]


@pytest.mark.parametrize("song", SONGS.values(), ids=SONGS)
def test_prefixes_and_accepted_events_are_the_official_ones(song):
    stitcher = Stitcher(VOCABULARY, song["duration"], song["prompts"], MAX_TOKENS, song["overlap"], song["lookahead"])
    for expected in song["windows"]:
        prefix = expected["tokens"][: expected["prefix_tokens"]] or VOCABULARY.prompt(song["prompts"])
        assert stitcher.next_window().prefix == prefix
        stitcher.accept(expected["tokens"])
        assert records(stitcher)[-1] | {"tokens": expected["tokens"]} == expected


def test_margins_follow_the_window():
    assert margins(300.0, None, None) == (200.0, 100.0)
    assert margins(30.0, None, 0.0) == (20.0, 0.0)


@pytest.mark.parametrize(
    ("overlap", "lookahead", "cause"),
    [(300, 0, "overlap"), (-1, 0, "overlap"), (float("nan"), 0, "overlap"), (50, None, "lookahead"), (9, -1, "look")],
)
def test_impossible_margins_are_refused(overlap, lookahead, cause):
    with pytest.raises(InputError, match=f"^the {cause}"):
        margins(300.0, overlap, lookahead)


@pytest.mark.parametrize("seconds", [20, 70], ids=["only window", "several windows"])
@pytest.mark.parametrize("max_tokens", [64, 65, 66, 67, 68, 150])
def test_the_next_window_takes_over_where_the_tokens_ran_out(seconds, max_tokens):
    song = song_of(seconds)
    cramped, roomy = stitched(song, seconds, max_tokens, SHORT), stitched(song, seconds, MAX_TOKENS, SHORT)
    assert len(cramped.decoded) > len(roomy.decoded)
    assert abc(cramped) == abc(roomy)
    assert any("the next one took over" in line for line in cramped.warnings.lines())
    assert not roomy.warnings.lines()


def test_a_prefix_that_would_fill_the_context_is_shortened_together_with_its_audio():
    song = song_of(32)
    stitcher = stitched(song, 32, 340, SHORT, overlap=20.0, lookahead=0.0)
    _, second = (decoded.window for decoded in stitcher.decoded)
    assert (second.start, second.prefix[9]) == (16.0, SHORT.time[0])
    assert abc(stitcher) == abc(stitched(song, 32))
    assert stitcher.warnings.lines() == ["the overlap of two windows held too many tokens; shortened it (at 30.00 s)"]


def test_a_window_that_spends_its_tokens_on_one_moment_is_not_tried_again():
    stitcher = Stitcher(SHORT, 25.0, DEFAULT_PROMPTS, 100)
    opening = [*stitcher.next_window().prefix, SHORT.shift[4], SHORT.time[30]]
    stitcher.accept([*opening, *[SHORT.pitch[60]] * (100 - len(opening)), SHORT.eos])
    assert stitcher.next_window() is None
    assert "music may be missing" in stitcher.warnings.lines()[0]


def test_any_tokens_that_the_grammar_admits_end_in_few_windows_and_a_legal_score():
    scores = 0
    for seed in range(120):
        random = Random(seed)
        duration, overlap = random.uniform(0.1, 70), random.choice([0, 10, 20])
        stitcher = Stitcher(SHORT, duration, DEFAULT_PROMPTS, 200, overlap, random.choice([0, overlap / 2, overlap]))
        windows = list(babble(stitcher, random))
        assert all(one.start <= two.start <= two.accept_start for one, two in pairwise(windows)), seed
        assert len(windows) < 2 + duration, seed
        result = Transcription.from_windows(stitcher)
        assert len(result["warnings"]) < 20, seed
        if result.score:
            scores += 1
            read = Score.from_abc(result["abc"])
            assert (read, read.report) == (result.score, ()), seed
        else:
            assert result["labs"]["beat"].count("\n") < 2 or not result["melody_notes"], seed
    assert scores > 60


@pytest.mark.parametrize("duration", [399.993, 399.997, 400])
def test_a_beat_on_the_seam_survives_a_window_that_starts_between_time_tokens(duration):
    assert len(stitched(song_of(400), duration).events) == 800
