import os
from datetime import date

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.torch import save_file
from torchmetrics.functional.retrieval import retrieval_average_precision, retrieval_reciprocal_rank
from typer import Exit

from tests.support import read_json
from yue2_base import InputError
from yue2_eval import retrieval
from yue2_eval.commands.covers import covers
from yue2_eval.retrieval import Gallery, Recording, read_embedding

LENGTHS = st.lists(st.integers(1, 14), min_size=1, max_size=5)


def plain_bpwr(first, second):
    pairs = sorted((np.mean((x - y) ** 2), i, j) for i, x in enumerate(first) for j, y in enumerate(second))
    taken = []
    for pair in pairs:
        if all(pair[1] != i and pair[2] != j for _, i, j in taken):
            taken.append(pair)
    return np.mean([distance for distance, _, _ in taken[:10]])


def at(degrees):
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]) * (1 + degrees)


@given(LENGTHS, LENGTHS, st.integers(0, 1000))
def test_bpwr_is_the_mean_of_ten_greedy_pairs_whatever_the_lengths(query_lengths, gallery_lengths, seed):
    random = np.random.default_rng(seed)
    queries, gallery = ([random.normal(size=(n, 6)) for n in each] for each in (query_lengths, gallery_lengths * 2))
    expected = [[plain_bpwr(query, recording) for recording in gallery] for query in queries]
    np.testing.assert_allclose(Gallery(gallery).distances(queries), expected, atol=1e-5)


def test_cosine_ignores_length_in_a_gallery_of_several_blocks():
    degrees = np.linspace(0, 180, 2500)
    distances = Gallery(map(at, degrees), "cosine").distances([at(0)])
    np.testing.assert_allclose(distances[0], 1 - np.cos(np.radians(degrees)), atol=1e-6)


def test_the_four_scores_on_a_known_case():
    assert retrieval.scores([[1, 4], [5, 6, 10], [6], []]) == pytest.approx(
        {
            "map": ((1 + 2 / 4) / 2 + (1 / 5 + 2 / 6 + 3 / 10) / 3 + 1 / 6) / 4,
            "mrr": (1 + 1 / 5 + 1 / 6) / 4,
            "hit_at_1": 1 / 4,
            "hit_at_5": 2 / 4,
        }
    )


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(0, 1000))
def test_precision_and_reciprocal_rank_are_torchmetrics(relevant, seed):
    distances = np.random.default_rng(seed).random(len(relevant))
    ours, theirs = (
        retrieval.scores([retrieval.ranks(relevant, distances)]),
        (torch.tensor(2 - distances), torch.tensor(relevant)),
    )
    assert ours["map"] == pytest.approx(retrieval_average_precision(*theirs).item())
    assert ours["mrr"] == pytest.approx(retrieval_reciprocal_rank(*theirs).item())


def test_a_tie_earns_nothing():
    assert retrieval.ranks([True, False, False], [0.5, 0.5, 0.5]) == [3]


def test_any_function_can_embed_and_the_source_is_never_found():
    gallery = [Recording("source", 0, "work"), Recording("other", 10, "another"), Recording("version", 20, "work")]
    assert retrieval.evaluate(gallery, [Recording("cover", 1, "work", "source")], at, "cosine")["map"] == 0.5
    with pytest.raises(InputError, match="no recording other of the work work"):
        retrieval.evaluate(gallery, [Recording("cover", 1, "work", "other")], at, "cosine")
    with pytest.raises(InputError, match="no other recording"):
        retrieval.evaluate(gallery, [Recording("cover", 1, "another", "other")], at, "cosine")


def test_embedding_files_are_known_by_their_content(tmp_path):
    segments = torch.arange(6.0).reshape(2, 3)
    torch.save(segments[None], tmp_path / "song.mp3")
    np.save(tmp_path / "song.npy", segments.numpy().astype(np.float16))
    save_file({"embedding": segments.bfloat16()}, tmp_path / "song.safetensors")
    assert [read_embedding(path).tolist() for path in tmp_path.iterdir()] == [segments.tolist()] * 3


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda file: torch.save(date(2000, 1, 1), file), "holds only numbers"),
        (lambda file: np.save(file, np.array([{}])), "holds only numbers"),
        (lambda file: file.write(b"0.1,0.2,0.3"), "holds only numbers"),
        (lambda file: torch.save({"a": torch.ones(2), "b": torch.ones(2)}, file), "one array"),
        (lambda file: np.save(file, np.ones((2, 3, 4))), r"not \(2, 3, 4\)"),
        (lambda file: np.save(file, [1, np.nan]), "not finite"),
        (lambda file: np.save(file, [0, 0]), "all zeros"),
    ],
)
def test_other_files_are_refused(tmp_path, save, cause):
    with (tmp_path / "x").open("wb") as file:
        save(file)
    with pytest.raises(InputError, match=cause):
        read_embedding(tmp_path / "x")


@pytest.fixture
def study(tmp_path):
    """Ten degrees apart: two recordings of the work A, then two of B."""
    for name, degrees in {"a1": 0, "a2": 10, "b1": 20, "b2": 30, "near": 1, "far": 31}.items():
        np.save(tmp_path / f"{name}.npy", at(degrees)[None])
    (tmp_path / "gallery.csv").write_text("Embedding;Work\na1.npy;A\na2.npy;A\nb1.npy;B\nb2.npy;B\n")

    def study(*rows, problems=False, **options):
        (tmp_path / "queries.csv").write_text("\n".join(["embedding,work,source,system", *rows]))
        arguments = tmp_path / "queries.csv", tmp_path / "gallery.csv"
        if problems:
            with pytest.raises(Exit):
                covers(*arguments, output=tmp_path / "results", **options)
        else:
            covers(*arguments, output=tmp_path / "results", **options)
        result = read_json(tmp_path / "results/covers.json")
        return {name: each["map"] for name, each in result["summary"]["systems"].items()}, result["problems"]

    return study


def test_each_system_gets_its_scores_however_the_source_is_named(study):
    rows = "near.npy,A,a1.npy,x", "far.npy,a,A1,y", "far.npy,A,./a2.npy,y", "b2.npy,B,,z"
    assert study(*rows) == ({"x": 1, "y": 1 / 3, "z": 1}, {})


def test_a_missing_query_scores_zero_and_a_missing_recording_is_left_out(study, tmp_path):
    (tmp_path / "b1.npy").unlink()
    means, problems = study("near.npy,A,a1", "lost.npy,A,a1", "far.npy,B,b2", problems=True)
    assert means == {"all": 0.5}
    assert {name: problem.split(":")[0] for name, problem in problems.items()} == {
        "b1.npy": "left out of the gallery",
        "lost.npy": "scored as zero",
        "far.npy": "not in the means",
    }


def test_an_odd_name_is_only_a_missing_file(study):
    assert study("near.npy\0,A,a1", "~$near.npy,A,a1", problems=True)[0] == {"all": 0.5}


def test_a_second_run_searches_only_for_what_is_new_or_changed(study, tmp_path, capsys):
    def searched(*rows):
        means, _ = study(*rows)
        lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("retrieval")]
        return means["all"], sum(int(line.split()[1]) for line in lines)

    rows = "near.npy,A,a1", "far.npy,B,b2"
    assert [searched(rows[0]), searched(*rows), searched(*rows)] == [(1, 1), (1, 1), (1, 0)]
    np.save(tmp_path / "near.npy", at(19))
    assert searched(*rows) == (0.75, 1)
    np.save(tmp_path / "a2.npy", at(19))
    assert searched(*rows) == (1, 2)


def test_ranks_share_the_queries(study, monkeypatch):
    rows = "near.npy,A,a1", "far.npy,B,b2"
    monkeypatch.setattr(os, "environ", os.environ | {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "RANK": "1"})
    assert study(*rows)[1] == {"near.npy": "scored as zero: not measured yet"}
    os.environ["RANK"] = "0"
    assert study(*rows) == ({"all": 1}, {})


def test_mistakes_are_refused_before_the_search(study, tmp_path):
    with pytest.raises(InputError, match="no recording a3 of the work a"):
        study("near.npy,A,a3")
    np.save(tmp_path / "near.npy", np.ones(5))
    with pytest.raises(InputError, match=r"near\.npy has 5 dimensions"):
        study("near.npy,A,a1")
    np.save(tmp_path / "near.npy", np.ones((3, 2)))
    with pytest.raises(InputError, match=r"near\.npy has segments"):
        study("near.npy,A,a1", distance="cosine")
