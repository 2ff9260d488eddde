import json
import shutil

import numpy as np
import pytest

from sheetsage2 import SheetSage2, cli, transcription
from tests.support import SHEETSAGE2, assert_refused, read_json, run
from yue2_base import InputError
from yue2_base.audio import write_audio

SONG = SHEETSAGE2.facts["songs"]["song"]


@pytest.fixture
def transcribe(adapter_dir, mert2_dir, tmp_path):
    model = ["--model", adapter_dir, "--base-model", mert2_dir]
    return lambda *line: run("sheetsage2", "transcribe", *model, *line, cwd=tmp_path)


def statuses(result):
    return [row["status"] for row in json.loads(result.stdout)["results"]]


def test_a_folder_is_transcribed_past_a_bad_file_and_a_second_run_keeps_edits(transcribe, song_file, tmp_path):
    write_audio(tmp_path / "in/quiet.flac", np.zeros((2, 48_000)), 48_000)
    (tmp_path / "in/broken.wav").write_bytes(b"RIFF")
    shutil.copy(song_file, tmp_path / "in/tune.wav")
    result, folder = transcribe("in"), tmp_path / "transcriptions"
    assert (result.returncode, statuses(result)) == (1, ["failed", "complete", "complete"])
    assert "broken.wav" in result.stderr
    assert "silent" in result.stderr
    assert sorted(path.name for path in folder.iterdir()) == ["quiet", "tune"]
    assert not (folder / "quiet/score.abc").exists()
    assert (folder / "tune/chord.lab").read_text() == SONG["files"]["chord.lab"]
    assert statuses(transcribe("in", "--render-score")) == ["failed", "skipped", "skipped"]
    assert "<svg" in (folder / "tune/score.svg").read_text()
    (folder / "tune/score.abc").write_text("my corrections")
    assert_refused(transcribe("in/tune.wav", "--melody-only", "--quiet"), "--overwrite")
    assert (folder / "tune/score.abc").read_text() == "my corrections"


def test_the_wrong_parent_is_one_line(transcribe, song_file, vae_dir):
    assert_refused(transcribe(song_file, "--base-model", vae_dir), "not 'mert2'")


@pytest.fixture
def here(adapter_dir, mert2_dir, song_file, tmp_path):
    """The command, in this process."""
    line = ["transcribe", song_file, "--output", tmp_path, "--model", adapter_dir, "--base-model", mert2_dir]
    return lambda *more: cli.app([*map(str, line), *more], standalone_mode=False)


def test_an_interrupted_recording_goes_on_from_its_last_window(here, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(transcription, "write_json", interrupt)
        assert here() == 130
    assert not (tmp_path / "song").exists()
    monkeypatch.setattr(SheetSage2, "encode", interrupt)
    here()
    assert (tmp_path / "song/chord.lab").read_text() == SONG["files"]["chord.lab"]
    assert [path.name for path in tmp_path.iterdir()] == ["song"]


def test_what_another_command_finished_in_the_meantime_is_not_replaced(here, tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        here("--max-seconds", "1")
        transcription.write_json(*arguments)

    monkeypatch.setattr(transcription, "write_json", overtaken)
    with pytest.raises(InputError, match="--overwrite"):
        here()
    assert read_json(tmp_path / "song/result.json")["duration_seconds"] == 1


def test_a_length_without_end_is_refused(here):
    with pytest.raises(InputError, match="finite"):
        here("--max-seconds", "inf")
