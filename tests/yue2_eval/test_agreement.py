import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from pytest import approx  # noqa: PT013
from rapidfuzz.distance import Levenshtein

from tests.yue2_eval.music import performed, score, song, songs
from yue2_eval import agreement
from yue2_eval.agreement import evaluate
from yue2_eval.agreement.measures import MEASURES
from yue2_eval.agreement.sequences import best_pairs, best_total
from yue2_eval.heard import Heard
from yue2_eval.songs import Song

PERFECT = dict.fromkeys(MEASURES, 1) | {"tempo_log_error": 0}
EVERY_SECOND = [(time, 1) for time in range(40)]


def notes(pitches, starts=None):
    return [(start, start + 0.1, pitch) for start, pitch in zip(starts or range(len(pitches)), pitches, strict=True)]


def spans(labels, length=4):
    return [(length * at, length * (at + 1), label) for at, label in enumerate(labels)]


@settings(max_examples=15)
@given(songs, st.integers(0, 9))
def test_a_perfect_performance_agrees_in_everything_whenever_it_starts(music, count_in):
    assert evaluate(music, performed(music, count_in=count_in)) == approx(PERFECT)


@settings(max_examples=10)
@given(songs, st.integers(-14, 14))
def test_one_song_wide_transposition_is_forgiven_only_when_asked(music, semitones):
    heard = performed(music.transpose(semitones))
    assert agreement.best_shift(music, heard) == semitones
    assert evaluate(music, heard, transposed=True) == approx(PERFECT)
    assert (evaluate(music, heard)["melody"] == 1) == (semitones == 0)


@given(st.lists(st.integers(0, 3), max_size=9), st.lists(st.integers(0, 3), max_size=9))
def test_the_alignment_by_gains_is_the_edit_distance(one, other):
    gains = 1 + np.equal.outer(one, other).astype(int)
    total = len(one) + len(other) - Levenshtein.distance(one, other)
    assert best_total(gains, len(other)) == total == sum(gains[pair] for pair in best_pairs(gains).items())


def test_what_is_not_reported_is_undefined_and_what_is_not_heard_is_zero():
    assert evaluate(song(0), Heard()) == dict.fromkeys(MEASURES)
    assert evaluate(song(0), Heard((), (), (), (), ())) == dict.fromkeys(MEASURES, 0) | {"tempo_log_error": None}
    only_notes = evaluate(song(0), Heard(notes=performed(song(0)).notes))
    assert {name: value for name, value in only_notes.items() if value is not None} == {"melody": 1}


def test_what_the_score_lacks_is_undefined():
    found = evaluate(score(), performed(song(0)), transposed=True)
    assert [name for name in MEASURES if found[name] is None] == ["melody", "chords", "rhythm", "form", "boundaries"]


@pytest.mark.parametrize(
    ("sung", "expected"),
    [([60, 62, 64], 3 / 4), ([60, 60, 62, 76], 3 / 4), ([55, 60, 60, 62, 64, 65], 4 / 6), ([64, 62, 60, 60], 0)],
)
def test_melody_counts_repeats_and_octaves_over_the_longer_length(sung, expected):
    assert evaluate(score([60, 60, 62, 64]), Heard(notes(sung)))["melody"] == approx(expected)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["N", "C#:maj/2", "Db:maj6", "A#:min", "N", "C:dim7", "F:sus4"], 1),
        (["Db:maj", "Bb:min", "C:min", "F:sus2"], 2 / 4),
        (["Db:maj", "X", "what?", "Bb:min", "C:dim", "F:sus4"], 4 / 5),
    ],
)
def test_chords_are_roots_and_triads_with_repeats_merged(labels, expected):
    music = score(chords=["Db", "Dbmaj7/F", "Bbm7", "Cm7b5", "F7sus4"])
    assert evaluate(music, Heard(chords=spans(labels)))["chords"] == approx(expected)


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([1.125, 0.3125, 3.875], 1),
        ([1.13, 0.25, 4], 2 / 3),  # Beyond the absolute limit.
        ([1, 0.32, 4], 2 / 3),  # Beyond a quarter of the interval.
        ([4, 0.25, 1], 1 / 3),  # Out of order.
        ([1, 0.25, 2, 2], 2 * 2 / (3 + 4)),
    ],
)
def test_rhythm_matches_intervals_in_order_and_in_beats(intervals, expected):
    music = score([60, 62, 64, None, 65], [1, 0.25, 1, 3, 1], tempo=133)
    starts = list(np.cumsum([3, *intervals]))
    assert evaluate(music, Heard(notes([70] * len(starts), starts), beats=EVERY_SECOND))["rhythm"] == approx(expected)


@pytest.mark.parametrize(
    ("key", "credit"),
    [("Gb major", 1), ("C# major", 0.5), ("B major", 0), ("Eb minor", 0.3), ("F# minor", 0.2), ("X", 0)],
)
def test_related_keys_get_partial_credit(key, credit):
    found = evaluate(score(keys=[(0, "F#")]), Heard(keys=[(0, 9, key)]))
    assert (found["key_exact"], found["key_weighted"]) == approx((int(credit), credit))


def test_one_key_is_weighted_by_time_with_gaps_as_zero():
    found = evaluate(score(), Heard(keys=[(5, 11, "C major"), (13, 15, "G major")]))
    assert (found["key_exact"], found["key_weighted"]) == approx((0.6, 0.7))


def test_changing_keys_are_judged_at_the_notes_or_else_the_chords():
    keys, heard_keys = [(0, "C"), (4, "G")], [(0, 2, "C major"), (2, 9, "D major")]
    found = evaluate(score([60, 62, 67, 69], [3, 1, 2, 2], keys=keys), Heard(notes([60, 62, 67]), keys=heard_keys))
    assert (found["key_exact"], found["key_weighted"]) == approx((4 / 8, 5 / 8))
    found = evaluate(score(chords="CG", keys=keys), Heard(chords=spans(["C:maj", "G:maj"]), keys=heard_keys))
    assert (found["key_exact"], found["key_weighted"]) == approx((1 / 2, 3 / 4))


@pytest.mark.parametrize(
    ("tempo", "accurate", "octave"), [(108, 1, 1), (109, 0, 0), (92, 1, 1), (50, 0, 1), (216, 0, 1)]
)
def test_tempo_may_be_eight_percent_off(tempo, accurate, octave):
    found = evaluate(score(tempo=100), performed(score(), tempo))
    assert (found["tempo_accuracy"], found["tempo_accuracy_octave"]) == (accurate, octave)
    assert found["tempo_log_error"] == approx(abs(math.log(tempo / 100)))


def test_form_aligns_roles_by_their_content():
    music = score([60, 62, 64, 65, 67, 69, 71, 72], chords="CG", sections=[(0, "Verse 1"), (4, "chorus")])
    heard = performed(music)

    def form(**changes):
        return evaluate(music, replace(heard, **changes))["form"]

    assert form(sections=[*spans(["verse", "verse", "chorus", "chorus"], 2), (8, 9, "silence")]) == 1
    assert form(sections=spans(["verse", "bridge"])) == approx(1 / 2)
    assert form(sections=spans(["verse", "chorus", "outro"])) == approx(2 / 3)
    assert form(notes=notes([60, 62, 64, 65, 67, 69, 50, 50])) == approx((1 + (1 / 2 + 1) / 2) / 2)
    assert form(notes=notes([60, 62, 64, 65, 67, 69, 50, 50]), chords=None) == approx((1 + 1 / 2) / 2)
    assert evaluate(score([60], sections=[(0, "verse"), (4, "outro")], bars=2), heard)["form"] is None
    unnamed = score([60], sections=[(0, "unknown")])
    assert evaluate(unnamed, performed(unnamed))["form"] == 0


@pytest.mark.parametrize(
    ("starts", "sung", "expected"),
    [
        ([15, 19], [60, 62, 64], 1),
        ([15.5, 21], [60, 62, 64], 1 / 2),
        ([13, 21, 30], [60, 62, 64], 2 * 2 / (2 + 3)),
        ([13, 21], [50, 50, 50], 0),  # Without matching notes, nothing may move.
    ],
)
def test_boundaries_match_within_two_beats_after_the_melodys_offset(starts, sung, expected):
    music = score([60, 62, 64], sections=[(0, "verse"), (8, "chorus"), (16, "outro")], bars=6)
    sections = [(start, start + 1, role) for start, role in zip([0, *starts], "abcd", strict=False)]
    heard = Heard(notes(sung, [5, 6, 12]), sections=sections, beats=EVERY_SECOND)
    assert evaluate(music, heard)["boundaries"] == approx(expected)


def test_of_equal_shifts_the_smallest_wins_and_then_the_lower():
    assert agreement.best_shift(score([60]), Heard(notes([62, 58, 55]))) == -2
    assert agreement.best_shift(score(chords="C"), Heard(chords=spans(["G:maj"]))) == -5
    assert agreement.best_shift(score([60]), Heard(notes=())) == 0


def tables(*entries):
    """Each entry is an id, whose first letter is its prompt, the score's pitches or text, and the sung pitches."""
    texts = [score(abc).to_abc() if isinstance(abc, list) else abc for _, abc, _ in entries]
    listed = [Song(name, None, name[0], abc=text) for (name, _, _), text in zip(entries, texts, strict=True)]
    return agreement.tables(listed, {name: Heard(notes(sung)) for name, _, sung in entries if sung})


def test_prompts_weigh_equally_in_each_condition():
    result = tables(
        ("a1", [60, 62], [60, 62]),
        ("a2", [60, 64], [60, 64]),
        ("a3", None, [70, 62]),
        ("b1", [60, 62], [65, 67]),
        ("b2", [65, 67], [60, 62]),
        ("c1", [60, 62], [60, 61]),
    )
    summary = result.summary
    assert summary["corresponding"]["melody"] == approx((1 + 0 + 1 / 2) / 3)
    assert summary["mismatched"]["melody"] == approx((1 / 2 + 1) / 2)
    assert summary["without_score"]["melody"] == approx((1 / 2 + 0) / 2)
    assert summary["transposed"]["corresponding"]["melody"] == approx((1 + 1 + 1 / 2) / 3)
    assert summary["assignment_accuracy"] == {"melody": 1 / 2, "chords": None}
    assert [counts["melody"] for counts in summary["evaluable"].values()] == [5, 4, 2]
    assert result.problems == {"a3": "it has no score"}  # It was not made in mode off.


def test_the_control_has_another_score_and_says_so_if_it_has_another_prompt():
    result = tables(("a1", [60], [60]), ("a2", [60], [60]), ("b1", [62], [62]))
    assert result.summary["mismatched"]["melody"] == 0
    assert "another prompt" in result.tables[0].note
    assert "mismatched" not in tables(("a1", [60], [60])).summary


def test_scores_that_are_broken_or_cut_off_and_missing_recordings_are_listed():
    cut = song(0).to_abc()[:-40]
    result = tables(("a1", [60], [60]), ("a2", cut, [62]), ("b1", "no music", [60]), ("c1", [60], None))
    assert list(result.problems) == ["a2", "b1", "c1"]
    assert "cut off" in result.problems["a2"]
    assert (result.summary["scores"], result.summary["evaluable"]["corresponding"]["melody"]) == (4, 1)
    assert result.summary["mismatched"]["melody"] == 0  # The recording of a cut-off score is still a control.
