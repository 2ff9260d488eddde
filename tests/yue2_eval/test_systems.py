import json

import pytest
from hypothesis import given, strategies as st

from tests.support import assert_refused, run
from yue2_eval import indices, selection, systems
from yue2_eval.songs import Song

PUBLISHED = indices.published()


def candidates(*triples):
    return [dict(zip(selection.BEST_OF_METRICS, triple, strict=True)) for triple in triples]


def test_the_papers_indices_and_front_follow_from_its_two_tables():
    standard, best = (indices.evaluate(PUBLISHED[name]) for name in ("YuE2", "YuE2 (best of 8)"))
    assert list(standard.values()) == pytest.approx([82.82, 84.59, 81.63], abs=0.01)
    assert [best["quality_index"], best["alignment_index"]] == pytest.approx([88.34, 83.89], abs=0.01)
    assert set(indices.front(PUBLISHED)) == {"YuE2 (best of 8)", "Suno v5", "Mureka 9"}


def test_a_new_system_moves_no_published_one_and_gets_only_the_indices_that_it_has_metrics_for():
    better = {name: 1.2 * value for name, value in PUBLISHED["YuE2"].items()}
    rows = {row["system"]: row for row in systems.comparison({"new": better, "half": {"mulan": 0.5}}).rows}
    assert [name for name, row in rows.items() if row["front"]] == ["new"]
    assert rows["new"]["quality_index"] > 90
    assert rows["YuE2 [paper]"]["quality_index"] == pytest.approx(82.82, abs=0.01)
    assert rows["half"]["alignment_index"] is None


@pytest.mark.parametrize(
    ("triples", "chosen"),
    [
        ([(6.0, 5.0, 0.0), (6.2, 3.0, 0.9)], 1),
        ([(6.1, 4.8, 0.5), (6.2, 4.6, 0.1)], 0),
        ([(6.2, 4.8, 0.5), (6.1, 4.7, 0.1), (6.05, 5.0, 0.0)], 1),
        ([(6.15, 4.8, 0.1), (6.2, 4.8, 0.1)], 1),
    ],
)
def test_best_of_n_ranks_musicality_then_adherence_then_lyrics_each_within_a_tenth(triples, chosen):
    assert selection.best_of(candidates(*triples)) == chosen


@given(st.lists(st.tuples(*[st.integers(0, 30).map(lambda n: n / 100)] * 3), min_size=1, max_size=8))
def test_the_best_of_n_is_never_dominated_and_is_near_the_best_musicality(triples):
    music, q3o, per = triples[selection.best_of(candidates(*triples))]
    assert not any(indices.dominates((m, q, -p), (music, q3o, -per)) for m, q, p in triples)
    assert music >= max(triples)[0] - 0.1001


def test_prompts_weigh_the_same_error_rates_pool_and_the_standard_setting_takes_the_better_of_the_first_two():
    songs = [Song(name, None, name[0]) for name in ("a1", "a2", "a3", "b1", "c1")]
    counts = {"a1": (5, 10), "a2": (2, 10), "a3": (0, 10), "b1": (9, 90)}
    values = {
        k: {"per": e / n, "per_edits": e, "per_tokens": n, "pq": 1 + 2 * (k == "b1")} for k, (e, n) in counts.items()
    }
    settings = systems.settings("x", songs, values)
    assert list(settings) == ["x", "x (lower PER of 2)"]
    assert systems.means(settings["x"]) == ({"per": 16 / 120, "pq": 2}, {"per": 4, "pq": 4})
    assert systems.means(settings["x (lower PER of 2)"])[0]["per"] == 11 / 100


def test_a_prompt_without_a_per_stays_in_the_selection_and_gaps_keep_a_system_off_the_front():
    songs = [Song(name, None, name[0]) for name in ("a1", "a2", "b1")]
    values = {"a1": {"per": 0.5, "pq": 1}, "a2": {"per": 0.1, "pq": 8}, "b1": {"pq": 2}}
    assert systems.means(systems.settings("x", songs, values)["x (lower PER of 2)"])[0] == {"per": 0.1, "pq": 5}
    better = {name: 1.2 * value for name, value in PUBLISHED["YuE2"].items()}
    row = systems.comparison({"new": better}, {"new": [191, 192]}).rows[0]
    assert (row["songs"], row["front"]) == ("191 of 192", "")


def test_compare_takes_a_spreadsheet_of_means(tmp_path):
    means = PUBLISHED["YuE2"]
    heading, row = (";".join(map(str, cells)).replace(".", ",") for cells in (means, means.values()))
    (tmp_path / "means.csv").write_text(f"Model;{heading}\nmine;{row}\n")
    printed = json.loads(run("yue2-eval", "compare", "means.csv", cwd=tmp_path).stdout)
    assert printed["indices"]["mine"]["quality_index"] == pytest.approx(82.82, abs=0.01)
    assert_refused(run("yue2-eval", "compare", "means.csv", "means.csv", cwd=tmp_path), "two systems are named mine")
