import json
import re

import pytest

from singable import check, default_model
from tests.manual import follow
from tests.singable.songs import LINES, SUNG, TWINKLE
from tests.support import ROOT
from yue2_score import Score

pytestmark = pytest.mark.slow

SCORE = Score.from_abc(TWINKLE)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tune.abc").write_text(TWINKLE)
    return tmp_path


def stand_in(folder, repo, model):
    (folder / repo).parent.mkdir()
    (folder / repo).symlink_to(model, target_is_directory=True)


def test_the_readme_runs_with_the_shipped_adapter_on_the_real_bart(folder):
    followed = follow("packages/singable/README.md", folder, env={"HF_HUB_OFFLINE": "0"})
    lyrics = (folder / "lyrics.txt").read_text()
    assert lyrics == followed.commands[0].stdout
    fit = check(SCORE, lyrics)
    assert fit.measures["line_length"] == 1
    assert not any(line.misstressed for line in fit.lines)
    assert "The lyrics fit." in followed.printed


def test_the_page_on_lyrics_runs(folder, lyricist_dir, chat_dir):
    stand_in(folder, default_model("a topic"), chat_dir)
    changes = {"singable write": f"singable write --model '{lyricist_dir}'", "yue2 generate": r"\g<0> --preset draft"}
    followed = follow("docs/lyrics.md", folder, changes)
    written, _, song, kept = (command.stdout for command in followed.commands)
    assert kept == written
    assert (folder / json.loads(song)["output"] / "audio.flac").is_file()
    assert followed.names["fit"].measures["line_length"] == 1


def test_the_table_on_that_page_is_what_check_prints():
    table = re.search(r"```text\n(.*?)\n```", (ROOT / "docs/lyrics.md").read_text("utf-8"), re.S)[1]
    lines = [row[48:].split("  (")[0] for row in table.splitlines()[1:4]]
    assert str(check(Score.from_abc(TWINKLE + "GGFF|EED2|"), "\n".join(lines))) == table


def test_the_page_on_training_runs(folder, bart_dir):
    stand_in(folder, "facebook/bart-base", bart_dir)
    poem = "\n\n".join(["\n".join(LINES).lower()] * 10)
    for name, text in {"songs/me/song.abc": SUNG, "verse/poem.txt": poem}.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    followed = follow("docs/training/lyricist.md", folder, {"--recipe cpu": r"\g<0> --trainer.max_steps 2"})
    assert json.loads(followed.commands[0].stdout)["train"] == {"songs": 1, "sung_lines": 2, "verse_lines": 20}
    assert check(SCORE, followed.commands[-1].stdout).measures["line_length"] == 1
