import json
import shutil

import pytest

from tests.manual import follow
from tests.support import assert_refused, read_json, run
from tests.yue2.test_controls import SCORE
from yue2 import SongResult
from yue2.storage import verify_result
from yue2_score import Score

pytestmark = pytest.mark.slow
SHORT = {"abc": {"min_tokens": 8, "max_tokens": 14}, "semantic": {"min_tokens": 10, "max_tokens": 19}, "ode_steps": 2}
DRAFT = {r"^(yue2 (generate|cover|edit|retake|extend) .*)": r"\1 --preset draft"}


@pytest.fixture
def tiny(model_dir, vae_dir, tmp_path):
    """The tiny checkpoints under the released names. Returns the changes that keep their songs short."""
    shutil.copytree(model_dir, tmp_path / "m-a-p/YuE2-3B")
    shutil.copytree(vae_dir, tmp_path / "m-a-p/YuE2-Vae")
    (tmp_path / "short.json").write_text(json.dumps(SHORT))
    (tmp_path / "lyrics.txt").write_text("[Verse]\nCarry the morning down to the sea")
    (tmp_path / "song.json").write_text('{"style": "folk", "lyrics": "la la"}')
    return {
        r"(yue2 (generate|batch))": r"\1 --config short.json",
        r'(from_pretrained\("m-a-p/YuE2-3B")': rf"\1, generation_config=GenerationConfig(**{SHORT})",
        "from yue2 import ": "from yue2 import GenerationConfig, ",
    }


def test_the_packages_readme(tiny, tmp_path):
    followed = follow("packages/yue2/README.md", tmp_path, tiny)
    assert verify_result(tmp_path / json.loads(followed.commands[0].stdout)["output"])
    assert (tmp_path / "morning.flac").is_file()


def test_making_songs(tiny, tmp_path):
    SCORE.save(tmp_path / "edited.abc")
    (tmp_path / "songs.jsonl").write_text('{"id": "one", "style": "folk", "lyrics": "la"}')
    followed = follow("docs/songs.md", tmp_path, tiny)
    _, planned, resumed, supplied = (json.loads(result.stdout)["output"] for result in followed.commands[:4])
    assert planned == resumed != supplied
    assert read_json(tmp_path / "runs/batch/batch.json")["complete"]
    assert followed.names["audio"].shape == followed.names["song"].audio.shape
    assert len(followed.names["songs"]) == 8
    assert ", 2)" in followed.printed


def test_programs_for_the_official_package(tiny, tmp_path):
    SCORE.melody_only().save(tmp_path / "melody.abc")
    followed = follow("docs/official.md", tmp_path, tiny)
    assert SongResult.load(tmp_path / "outputs/cover").abc == SCORE.melody_only().to_abc()
    assert followed.names["audio"].shape == (1920 * len(followed.names["semantic"].tokens) - 64, 2)
    assert json.loads(followed.commands[1].stdout)["resumed"]


def test_nano(tmp_path):
    followed = follow("docs/nano.md", tmp_path, DRAFT)
    first, again, cover = (
        SongResult.load(tmp_path / json.loads(run.stdout)["output"]) for run in followed.commands[:3]
    )
    assert again.abc == first.abc
    assert Score.from_abc(cover.abc).tempo == Score.from_abc(first.abc).tempo
    assert list(tmp_path.glob("heard/**/score.abc"))


def test_directing(tmp_path):
    results = follow("docs/directing.md", tmp_path, DRAFT | {r'\("nano"': '("nano", preset="draft"'}).commands
    assert verify_result(tmp_path / "songs/first")  # Which all the others came from.
    first, longer = (SongResult.load(tmp_path / "songs" / name) for name in ("first", "first-extend"))
    assert Score.from_abc(first.abc).keys[0].name == "D"
    assert len(longer.audio) > len(first.audio) == pytest.approx(15 * 48_000, rel=0.1)
    assert json.loads(results[3].stdout)["changes"] == ["style changed", "transposed up 2 semitones: D → E"]
    selection = read_json(tmp_path / "songs/tries/selection.json")
    assert selection["output"] == max(selection["candidates"], key=lambda each: each["agreement"])["output"]
    assert "Choosing by agreement" in results[-1].stderr
    assert_refused(run("yue2", "edit", "songs/first", "--output", "songs/first", cwd=tmp_path), "never changed")
    assert_refused(run("yue2", "retake", "songs/first", "--from", "1:2", "--to", "9", cwd=tmp_path), "not a time")
