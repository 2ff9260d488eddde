import json

import pytest
import torch

from singable import Lyricist, check
from singable.training import STAGES
from singable.training.prepare import prepare, split
from singable.training.works import Line, Work, read_works
from tests.singable.songs import LINES, SUNG, TWINKLE
from tests.training import weights
from yue2_base import InputError
from yue2_score import Score


def test_no_author_tune_or_quoted_line_is_on_two_sides():
    def song(number, author, tune):
        return Work(f"author {author}", f"tune {tune}", [[Line(f"these are the words of song {number}")]])

    works = {str(n): song(n, n // 2, (n + 1) // 2 if n % 8 < 6 else -n) for n in range(200)}
    works["book"] = Work("poet", "", [work.passages[0] for work in works.values()])
    parts = split(works)
    for key in ("author", "tune"):
        sides = [{getattr(work, key) for work in part.values()} for part in parts.values()]
        assert all(sides)
        assert sum(map(len, sides)) == len(set.union(*sides))
    trained = {line for work in parts["train"].values() for (line,) in work.passages}
    assert parts["train"]["book"].passages
    assert trained.isdisjoint(line for work in parts["test"].values() for (line,) in work.passages)


def test_each_sung_tune_of_a_collection_is_read(tmp_path):
    (tmp_path / "book.abc").write_text("\n".join([SUNG, TWINKLE, SUNG.replace("CCGG", "CDEF")]))
    first, last = read_works(tmp_path / "book.abc", "me")
    assert first.tune != last.tune
    assert [line.text for line in last.passages[0]] == LINES


def test_a_motto_in_greek_does_not_cost_its_book(tmp_path):
    (tmp_path / "book.txt").write_text("γνῶθι σεαυτόν\n\n" + "\n".join(LINES), "utf-8")
    assert read_works(tmp_path / "book.txt", "me") == [Work("me", "", [list(map(Line, LINES))])]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("book.txt", "\n", "no verse"),
        ("book.jsonl", '{"stanzas": [[]]}', "no verse"),
        ("book.jsonl", '{"stanzas": [["a line", null]]}', 'line 1 needs "stanzas"'),
        ("book.abc", TWINKLE * 2, "none of its 2 tunes"),
    ],
)
def test_a_file_with_nothing_to_learn_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_works(tmp_path / name, "me")


@pytest.mark.slow
def test_both_stages_learn_from_a_users_folders(bart_dir, tmp_path):
    (mine := tmp_path / "mine" / "me").mkdir(parents=True)
    (mine / "song.abc").write_text(SUNG)
    (mine / "wordless.abc").write_text(TWINKLE)
    (mine / "poem.txt").write_text("\n\n".join(["\n".join(LINES).lower()] * 2), "utf-16")
    (mine / "book.jsonl").write_text(json.dumps({"stanzas": [LINES]}))
    prepared = prepare([mine.parent], tmp_path / "data", progress=False)
    assert prepared["train"] == {"songs": 1, "sung_lines": 2, "verse_lines": 6}
    assert prepared["skipped"] == {"mine/me/wordless.abc": "it has no words under its notes"}

    def train(stage, output, steps, start=None, **settings):
        settings = {f"model.{name}": value for name, value in settings.items()}
        settings |= {"model.min_count": 1, "trainer.max_steps": steps, "trainer.accelerator": "cpu"}
        settings |= {"model.optimisation.learning_rate": 0.01, "model.optimisation.warmup_steps": 1}
        options = {"start": start, "settings": settings, "progress": False}
        return STAGES[stage].train("cpu", tmp_path / "data/train", tmp_path / output, **options)

    first = train("lengths", "lengths", 60, base_model=str(bart_dir))
    second = train("melodies", "melodies", 150, first["model"])
    assert max(second[head] for head in ("stress", "importance", "vowel_length")) < 0.3
    lyrics = Lyricist.from_pretrained(second["model"]).write(score := Score.from_abc(TWINKLE))
    assert check(score, lyrics).measures["line_length"] == 1
    assert lyrics.splitlines()[1] == LINES[0]

    train("melodies", "no-heads", 2, first["model"], heads_weight=0)
    heads = [weights(tmp_path / run)["added.heads.weight"] for run in ("lengths", "no-heads", "melodies")]
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[0], heads[2])
