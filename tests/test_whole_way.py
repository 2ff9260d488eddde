import json

import pytest

from tests.manual import follow
from tests.training import short_recordings, weights
from yue2.storage import verify_result
from yue2_base.audio import read_audio
from yue2_base.training.shards import Shards

SHORT = {"abc": {"min_tokens": 5, "max_tokens": 20}, "semantic": {"min_tokens": 50, "max_tokens": 50}, "ode_steps": 2}
CHANGES = {
    r" train \w.*": r"\g<0> --trainer.max_steps=2 --data.batch_size=2 --trainer.logger=false",
    "yue2 generate": "yue2 generate --config short.json",
    r"(nodes|node) 8": r"\1 1",
    "HOST:29500": "127.0.0.1:0",
    "--recipe paper": "--recipe paper --trainer.accumulate_grad_batches=1 --data.workers=0 --model.context=500",
}


@pytest.mark.slow
def test_the_manuals_commands_lead_from_a_folder_of_recordings_to_a_song(tmp_path):
    music = short_recordings(tmp_path / "music")
    min(music.glob("*.abc")).unlink()  # The Prober and the transcriber get a recording that has no score.
    (tmp_path / "short.json").write_text(json.dumps(SHORT))
    follow("docs/training/README.md", tmp_path, CHANGES)
    assert len(Shards.open(tmp_path / "data/songs").require("codes", "")) == len(list(music.glob("*.flac")))
    assert verify_result(tmp_path / "songs/song")
    audio = read_audio(tmp_path / "songs/song/audio.flac", 48_000)
    assert audio.shape == (2, 50 * 1920 - 64)
    assert audio.any()
    assert weights(tmp_path / "runs/mine").keys() == weights(tmp_path / "runs/many").keys()
