import json

import pytest

from tests.manual import follow
from tests.training import short_recordings, weights
from yue2 import SongResult
from yue2.training.examples import text_of
from yue2_base.training.shards import Shards

pytestmark = pytest.mark.slow


def test_a_musician_fine_tunes_on_bare_recordings_and_makes_a_song(tmp_path):
    for path in short_recordings(tmp_path / "my-songs").glob("*.txt"):
        path.unlink()
    (tmp_path / "words.txt").write_text("[Verse]")
    changes = {
        "train lora .*": r"\g<0> --trainer.max_steps 2",
        "yue2 generate": "yue2 generate --preset draft --seconds 8",
        "--output data/released": r"\g<0> --lyrics [Verse]",  # The recogniser is too large.
        "--recipe released": r"\g<0> --model.dtype float32 --trainer.logger false",
    }
    commands = follow("docs/training/generator.md", tmp_path, changes).commands
    assert "warning" not in commands[1].stderr
    texts = {(text_of(song, "style"), text_of(song, "lyrics")) for song in Shards.open(tmp_path / "data/nano")}
    assert texts == {("folk", "")}
    for run, has_sound, made in [("my-nano", True, commands[2]), ("mine", False, commands[5])]:
        adapter = weights(tmp_path / "runs" / run, "adapter.safetensors")
        assert any("nar_" in name and "lora_B" in name and x.any() for name, x in adapter.items()) == has_sound
        assert SongResult.load(tmp_path / json.loads(made.stdout)["output"]).audio.any()


def test_the_corpus_is_built_and_enlarged(tmp_path):
    (tmp_path / "hymns").mkdir()
    (tmp_path / "hymns/a.abc").write_text("X:1\nM:4/4\nL:1/4\nK:G\n" + "G G A B|c B A2|D F A c|B A G2|" * 3)
    changes = {"--songs (2000|500)": "--songs 2", "--songs 8000": "--songs 5", "node 4": "node 2 --standalone"}
    follow("docs/training/corpus.md", tmp_path, changes)
    sizes = {folder.name: len(list(folder.glob("*/*.flac"))) for folder in tmp_path.glob("corpus*")}
    assert sizes == {"corpus": 5, "corpus-with-hymns": 2, "corpus-recut": 2}
