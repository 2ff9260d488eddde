"""Song directories that version 0.1.0 wrote with nano must open and resume. Never regenerate them with newer code.

All three have the request in `ARGUMENTS`. `finished` is complete; the others stopped after the stage in their name.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support import assert_within, read_json
from yue2 import SongResult, SymbolicPlan
from yue2.cli import app
from yue2.storage import verify_result

STORED_SONGS = Path(__file__).with_name("stored_songs")
ARGUMENTS = [
    *("generate", "--model", "nano", "--device", "cpu", "--dtype", "float32", "--quiet"),
    *("--config", str(STORED_SONGS / "settings.json"), "--seed", "1"),
    *("--style", "pop", "--lyrics", "[Verse] [Chorus]", "--key", "D", "--bpm", "125"),
]


def resume_stored_song(name, output_directory):
    """Copy a stored song into `output_directory`, let `--resume` find it, and return the printed result."""
    shutil.copytree(STORED_SONGS / name, output_directory / name)
    arguments = [*ARGUMENTS, "--output", str(output_directory), "--resume"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_finished_song_verifies_and_loads():
    result = verify_result(STORED_SONGS / "finished")
    song = SongResult.load(STORED_SONGS / "finished")
    assert song.request_identity == result["identity"]
    assert (song.latents.shape, song.audio.shape) == ((50, 64), (50 * 1920 - 64, 2))


def test_resume_recognizes_finished_song(tmp_path):
    summary = resume_stored_song("finished", tmp_path)
    assert summary["resumed"]
    assert summary["result"] == read_json(STORED_SONGS / "finished/result.json")


@pytest.mark.parametrize("name", ["after_plan", "after_codes"])
def test_unfinished_song_resumes_to_the_finished_song(name, tmp_path):
    summary = resume_stored_song(name, tmp_path)
    assert Path(summary["output"]) == tmp_path / name
    assert verify_result(tmp_path / name, summary["identity"])
    song, expected = SongResult.load(tmp_path / name), SongResult.load(STORED_SONGS / "finished")
    assert song.semantic.plan == SymbolicPlan.load(STORED_SONGS / name)
    assert song.semantic.tokens == expected.semantic.tokens
    assert song.config["origin"] == expected.config["origin"]
    assert_within(song.latents, expected.latents, 1e-3)
    assert_within(song.audio, expected.audio, 1e-3)


def test_resume_reuses_stored_codes(tmp_path):
    resume_stored_song("after_codes", tmp_path)
    song, stored = SongResult.load(tmp_path / "after_codes"), STORED_SONGS / "after_codes"
    assert song.semantic.tokens == np.load(stored / "semantic.npy").tolist()
    assert song.semantic.timing == read_json(stored / "unfinished.json")["semantic"]["timing"]
