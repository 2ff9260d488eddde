import pytest

import yue2_score
from tests.manual import follow
from tests.yue2_score.samples import SONG
from yue2_score import Score

pytestmark = pytest.mark.slow


def test_the_readme_runs(tmp_path):
    Score.from_abc(SONG).with_tempo(70).save(tmp_path / "tune.mid")
    followed = follow("packages/yue2_score/README.md", tmp_path, {"show tune.abc": "show tune.abc tune.html"})
    assert yue2_score.load(tmp_path / "tune.abc") == Score.from_abc(SONG).in_key("D")
    assert "<audio" in (tmp_path / "tune.html").read_text("utf-8")
    assert "up 2 semitones" in followed.printed
    assert yue2_score.load(tmp_path / "higher.mid").keys[0].name == "A"


def test_the_page_on_scores_runs(tmp_path):
    (tmp_path / "score.abc").write_text(SONG)
    (score := Score.from_abc(SONG)).save(midi := tmp_path / "song.mid")
    midi.write_bytes(midi.read_bytes().replace(b"Vocal Melody", b"Lead Vocal  "))
    followed = follow("docs/scores.md", tmp_path)
    assert yue2_score.load(tmp_path / "song.abc").vocal == score.vocal
    new = yue2_score.load(tmp_path / "new.abc")
    assert (new.keys[0].name, new.tempo, len(new.meters)) == ("D", 100, 15)
    assert "tempo: 96 → 100" in followed.commands[3].stdout
    assert yue2_score.load(tmp_path / "edited.mid") == followed.names["edited"] != score
