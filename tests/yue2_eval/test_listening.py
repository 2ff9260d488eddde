from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from statsmodels.regression.linear_model import OLS
from typer import Exit

from tests.support import read_json
from yue2_base import InputError
from yue2_eval.commands.listening import listening
from yue2_eval.listening import Rating, evaluate, failed_batches
from yue2_eval.listening.ratings import read_ratings

HEADER = "listener,song,system_a,system_b,answer\n"


def simulated(seed, rivals, count=400):
    """Listeners and songs have leanings, and some rivals are met far more often than others."""
    random = np.random.default_rng(seed)
    listeners, songs = random.integers(15, size=count), random.integers(40, size=count)
    rival = np.minimum(random.geometric(0.5, count), rivals) - 1
    lean = random.normal(size=15)[listeners] + random.normal(size=40)[songs] + 0.4 * rival + random.normal(size=count)
    scores = np.digitize(lean, [-0.4, 0.4]) / 2
    ratings = [
        Rating(str(who), str(song), *(("ours", str(other), score) if first else (str(other), "ours", 1 - score)))
        for who, song, other, score, first in zip(
            listeners, songs, rival, scores, random.random(count) < 0.5, strict=True
        )
    ]
    return ratings, scores, rival, np.column_stack([listeners, songs])


@pytest.mark.parametrize("two_way", [True, False])
@pytest.mark.parametrize("rivals", [1, 4])
@pytest.mark.parametrize("seed", range(3))
def test_clustered_intervals_agree_with_statsmodels(seed, rivals, two_way):
    ratings, scores, rival, clusters = simulated(seed, rivals)
    unable = Rating("a stranger", "a new song", "ours", "0", None)
    ours = evaluate([*ratings, unable], [("ours", str(index)) for index in range(rivals)], two_way)
    groups = clusters if two_way else clusters[:, 0]
    fit = OLS(scores, np.eye(rivals)[rival]).fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    theirs = fit.t_test((np.full((1, rivals), 1 / rivals), [0.5]))
    assert (ours.unable, ours.degrees_of_freedom) == (1, theirs.df_denom)
    assert [ours.preference, ours.standard_error, ours.low, ours.high, ours.p_value] == pytest.approx(
        [theirs.effect.item(), theirs.sd.item(), *theirs.conf_int()[0], theirs.pvalue.item()], rel=1e-9
    )


RATINGS = st.lists(
    st.builds(Rating, *map(st.sampled_from, ("pqr", "stu", "x", "yz", [1, 0.5, 0, None]))), min_size=1, max_size=20
)


@given(RATINGS)
def test_neither_the_order_of_play_nor_of_naming_matters(ratings):
    swapped = [replace(r, a=r.b, b=r.a, score=r.score_of(r.b)) for r in ratings]
    forward, backward = evaluate(ratings, [("x", "y"), ("x", "z")]), evaluate(ratings, [("y", "x"), ("z", "x")])
    assert evaluate(swapped, [("x", "y"), ("x", "z")]) == forward
    assert (forward.wins, forward.ties, forward.unable) == (backward.losses, backward.ties, backward.unable)
    assert forward.p_value == pytest.approx(backward.p_value)
    if forward.low is not None:
        assert forward.low == pytest.approx(1 - backward.high)
        assert forward.low < forward.preference < forward.high


def test_one_listener_or_unanimity_gives_no_interval():
    alone = evaluate(
        [Rating("me", song, "x", "y", score) for song, score in zip("abc", [1, 1, 0.5], strict=True)], [("x", "y")]
    )
    agreed = evaluate([Rating(name, name, "x", "y", 1) for name in "abc"], [("x", "y")])
    assert (alone.preference, alone.low, agreed.preference, agreed.p_value) == (pytest.approx(5 / 6), None, 1, None)


def test_a_batch_needs_four_of_five_checks():
    def batch(name, *answers):
        first = Rating("me", name, "x", "y", 1, batch=name)
        same, again = replace(first, b="x", is_check=True), replace(first, a="y", b="x", is_check=True)
        return [first, *(replace(check, score=s) for check, s in zip([same] * 3 + [again] * 2, answers, strict=True))]

    ratings = batch("1", 0.5, 0.5, 0.5, 0, 0) + batch("2", 0.5, 0.5, 1, 0, 0) + batch("3", 0.5, 0.5, None, 0, 1)
    assert failed_batches(ratings) == {("me", "3")}


@pytest.fixture
def table(tmp_path):
    def table(text):
        (tmp_path / "ratings.csv").write_text(text, encoding="utf-8")
        return tmp_path / "ratings.csv"

    return table


@pytest.mark.parametrize(
    ("score", "spellings"),
    [
        (1, ["A", " a ", "Left", "A is better", "model_a", "yue2", "A更好"]),
        (0, ["B", "second", "System B", "Suno  V5"]),
        (0.5, ["Tie", "=", "same", "No preference", "tie (bothbad)", "both good", "平局"]),
        (None, ["Unable to judge", "U", "?", "N/A", "can’t judge", "无法判断"]),
    ],
)
def test_answers_are_read_as_people_spell_them(table, score, spellings):
    rows = "".join(f"me;1;YuE2;Suno v5;{answer}\n" for answer in spellings)
    ratings, _ = read_ratings(table("Pilot\nRater ID;Prompt;Model A;Model B;Winner\n" + rows))
    assert [rating.score for rating in ratings] == [score] * len(spellings)


def test_a_column_for_each_criterion_is_the_same_as_a_row_for_each(table):
    wide = read_ratings(table("listener,song,a,b,Overall,Audio quality,Remark\nme,1,x,y,A,tie,ok\nMe,2,Y,X,A,B,n/a\n"))
    rows = "me,1,x,y,overall,A\nme,1,x,y,audio quality,tie\nme,2,y,x,Overall,A\nme,2,y,x,Audio Quality,B\n"
    assert wide == read_ratings(table("listener,song,a,b,criterion,answer\n" + rows))
    assert len(wide[0]) == 4


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (HEADER + "me,1,x,y,1\n", {}, "line 2: answer must be A, B"),
        ("listener,song,a,b,mix\nme,1,x,y,A\nme,2,x,y,B\nme,3,x,y,tei\n", {}, "line 4: mix must be"),
        (HEADER + "me,1,B,A,A\n", {}, "both a system and an answer"),
        (HEADER + ",1,x,y,A\n", {}, "listener is empty"),
        ("listener,a,b,answer\nme,x,y,A\n", {}, "--one-way"),
        (HEADER + "me,1,x,y,A\n", {"first": ["z"]}, "no system 'z'; they are x, y"),
        (HEADER + "me,1,x,y,A\n", {"average": ["x vs y, y vs x"]}, "each pair once"),
        (HEADER + "me,1,x,y,A\n", {"answers": ["vocals"]}, "no column vocals"),
    ],
)
def test_mistakes_are_refused(table, tmp_path, text, options, cause):
    with pytest.raises(InputError, match=cause):
        listening(table(text), output=tmp_path / "results", **options)


def test_the_command_counts_each_pair_weighs_pairs_equally_and_lists_what_it_leaves_out(table, tmp_path):
    rows = ["p,1,ours,x,A", "q,2,x,ours,B", "p,3,x,ours,tie", "q,4,x,ours,A", "q,5,x,ours,unable", "p,1,y,ours,A"]
    rows += ["p,6,ours,y,", "careless,1,ours,y,A", "careless,2,y,y,A,yes", "p,2,y,y,tie,yes"]
    ratings = table(HEADER.replace("\n", ",check\n") + "\n".join(rows))

    def result(**options):
        with pytest.raises(Exit):
            listening(ratings, output=tmp_path / "results", **options)
        written = read_json(tmp_path / "results/listening.json")
        assert list(written["problems"]) == [f"{ratings}, line 8", "careless"]
        return {name: list(each.values())[:5] for name, each in written["summary"]["criteria"]["answer"].items()}

    assert result() == {
        "ours vs x": [2, 1, 1, 1, 0.625],
        "ours vs y": [0, 0, 1, 0, 0],
        "ours vs its 2 rivals": [2, 1, 2, 1, 0.3125],
    }
    assert result(first=["X"], average=["x vs ours, ours vs y"], one_way=True) == {
        "x vs ours": [1, 1, 2, 1, 0.375],
        "ours vs y": [0, 0, 1, 0, 0],
        "x vs ours, ours vs y": [1, 1, 3, 1, 0.1875],
    }
