import json
import shutil

import pytest

import yue2_score
from sheetsage2 import Prober, SheetSage2
from tests.manual import follow
from tests.support import read_json
from tests.yue2_eval.music import TUNE, record

pytestmark = pytest.mark.slow

FEW_STEPS = {"--recipe nano": "--recipe nano --trainer.max_steps 2 --data.batch_size 1"}


def pitches(score):
    return [note.pitch for note in score.vocal]


def test_the_readme_runs(tmp_path):
    record(tmp_path / "song.wav")
    follow("packages/sheetsage2/README.md", tmp_path)
    assert "<svg" in (tmp_path / "transcriptions/song/score.svg").read_text("utf-8")
    assert pitches(yue2_score.load(tmp_path / "higher.musicxml")) == pitches(TUNE.transpose(2))


def test_transcribing_and_covers(tmp_path):
    record(tmp_path / "song.mp3")
    record(tmp_path / "albums/first/one.flac")
    (tmp_path / "lyrics.txt").write_text("[Verse]\nCarry the morning")
    followed = follow("docs/transcribing.md", tmp_path, {"yue2 cover": "yue2 cover --preset draft"})
    assert pitches(followed.names["result"].score) == pitches(TUNE)
    assert "lost.mp3" in followed.printed
    assert (tmp_path / "transcriptions/song/score.flac").is_file()
    melody = yue2_score.load(tmp_path / "transcriptions/first/one/score.abc")
    assert (pitches(melody), len(melody.chords)) == (pitches(TUNE), 0)
    assert (tmp_path / json.loads(followed.commands[-1].stdout)["output"] / "audio.flac").is_file()
    assert pitches(yue2_score.Score.from_abc(followed.names["song"].abc)) == pitches(TUNE)


def test_training_the_transcriber(tmp_path):
    shutil.copy(record(tmp_path / "songs/one.flac"), tmp_path / "song.flac")
    TUNE.save(tmp_path / "tune.abc")
    small = {"max_steps 2000": "max_steps 2 --trainer.strategy auto --data.workers 0"}
    follow("docs/training/sheetsage2.md", tmp_path, FEW_STEPS | small)
    assert read_json(tmp_path / "transcriptions/song/result.json")["num_events"]
    assert (tmp_path / "songs/tune/beat.lab").read_text().startswith("2.56\t1\t4\t4\n3.2\t2")
    tuned, nano = (SheetSage2.from_pretrained(name) for name in (tmp_path / "runs/mine/model", "nano"))
    assert 0 < (tuned.token_embedding.weight - nano.token_embedding.weight).abs().max() < 1e-3


def test_the_prober(tmp_path):
    record(tmp_path / "annotated/one.flac")
    shutil.copytree(tmp_path / "annotated", tmp_path / "music", ignore=shutil.ignore_patterns("*.abc"))
    shutil.copy(tmp_path / "music/one.flac", tmp_path / "song.flac")
    followed = follow("docs/training/prober.md", tmp_path, FEW_STEPS)
    assert json.loads(followed.commands[-1].stdout)["prepared"] == 1
    assert "chord" in Prober.from_pretrained(tmp_path / "runs/prober/model").trained_heads()
    assert (tmp_path / "song/beat.lab").read_text() == (tmp_path / "labels/one/beat.lab").read_text() != ""
