import json
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sheetsage2 import SheetSage2
from tests.support import SHEETSAGE2, assert_refused, read_json, run
from tests.yue2_eval.speech_models import wav2vec2
from yue2 import SymbolicPlan
from yue2.storage import verify_result
from yue2_base import InputError
from yue2_score import Score

SONG = SHEETSAGE2.facts["songs"]["song"]


@pytest.fixture(scope="module")
def transcriber(adapter_dir, mert2_dir):
    return {"transcriber": adapter_dir, "base_model": mert2_dir}


def without_last_group(abc):
    """Ours lacks the false key change there."""
    return abc.partition("% chorus")[0]


@pytest.mark.parametrize(("keep", "expected"), [("melody", "abc_melody_only"), ("full", "abc")])
def test_a_cover_is_the_song_of_the_transcription(pipe, song_file, transcriber, keep, expected):
    cover = pipe.cover(song_file, "jazz", "la la", keep=keep, seed=3, **transcriber)
    assert without_last_group(cover.abc) == without_last_group(SONG[expected])
    np.testing.assert_array_equal(cover.audio, pipe("jazz", "la la", cot=keep, seed=3, abc=cover.abc).audio)


def test_the_transcriber_has_left_before_the_generator_is_read(make_pipe, song_file, transcriber, monkeypatch):
    pipe, models, transcribe = make_pipe(), [], SheetSage2.transcribe

    def watched(model, *args, **options):
        assert not pipe.load_timing
        models.append(weakref.ref(model.token_embedding.weight))
        return transcribe(model, *args, **options)

    monkeypatch.setattr(SheetSage2, "transcribe", watched)
    alive = []
    pipe.cover(song_file, "jazz", "la", on_token=lambda *_: alive.append(models[0]() is not None), **transcriber)
    assert set(alive) == {False}


def test_a_cover_can_be_cancelled_while_it_is_transcribed(pipe, song_file, transcriber):
    with pytest.raises(InterruptedError, match="transcription"):
        pipe.cover(song_file, "jazz", "la", cancelled=lambda: True, **transcriber)


@pytest.mark.parametrize("keep", ["melody", "full"])
def test_silence_is_not_covered(pipe, transcriber, keep):
    with pytest.raises(InputError, match="silent"):
        pipe.cover(np.zeros(48_000), "jazz", "la", sampling_rate=48_000, keep=keep, **transcriber)


def test_the_command_goes_from_a_recording_to_a_song(model_dir, vae_dir, adapter_dir, mert2_dir, song_file, tmp_path):
    (tmp_path / "short.json").write_text(json.dumps({"semantic": {"min_tokens": 5, "max_tokens": 5}, "ode_steps": 2}))
    (tmp_path / "words.txt").write_text("[Verse]\nla la", encoding="utf-16")
    (tmp_path / "empty.mp3").touch()
    flags = ["--style", "jazz", "--lyrics-file", "words.txt", "--config", "short.json", "--model", model_dir]
    flags += ["--vae", vae_dir, "--transcriber", adapter_dir, "--base-model", mert2_dir]
    folder = tmp_path / json.loads(run("yue2", "cover", song_file, *flags, cwd=tmp_path).stdout)["output"]
    assert verify_result(folder)
    assert without_last_group((folder / "score.abc").read_text()) == without_last_group(SONG["abc_melody_only"])
    assert read_json(folder / "request.json")["lyrics"] == "[Verse]\nla la"
    assert_refused(run("yue2", "cover", "empty.mp3", *flags, cwd=tmp_path), "cannot read empty.mp3")
    assert_refused(run("yue2", "cover", song_file, "--lyrics", "la", cwd=tmp_path), "--style")


@pytest.mark.slow
def test_missing_lyrics_are_heard_and_a_correction_is_used(pipe, transcriber, song_file, tmp_path):
    recogniser = str(wav2vec2(tmp_path))
    heard = pipe.cover(song_file, "jazz", recogniser=recogniser, **transcriber).semantic.plan.request.lyrics
    assert heard.strip()
    flags = ["--style", "jazz", "--stage", "plan", "--recogniser", recogniser, "--model", pipe.model_dir]
    flags += ["--vae", pipe.vae_dir, "--transcriber", transcriber["transcriber"]]
    line = ["yue2", "cover", song_file, *flags, "--base-model", transcriber["base_model"], "--output", tmp_path]
    first = run(*line)
    (file,) = (tmp_path / "lyrics").iterdir()
    assert str(file) in first.stderr
    assert file.read_text() == heard
    file.write_text("[Verse]\ncorrected")
    folder = Path(json.loads(run(*line).stdout)["output"])
    assert SymbolicPlan.load(folder).request.lyrics == "[Verse]\ncorrected"


def test_without_the_transcriber_one_line_says_how_to_install_it(model_dir, vae_dir, song_file, tmp_path):
    script = "import sys; sys.modules['sheetsage2'] = None; from yue2.cli import main; main()"
    line = ["cover", song_file, "--style", "", "--lyrics", "", "--model", model_dir, "--vae", vae_dir]
    result = subprocess.run([sys.executable, "-c", script, *line], cwd=tmp_path, capture_output=True, text=True)
    assert_refused(result, "pip install", "sheetsage2")


def test_a_cover_moves_to_the_nearest_tempo_that_the_model_plays(make_pipe, adapter_dir, mert2_dir, song_file):
    pipe = make_pipe()
    pipe._models.model_config = replace(pipe._models.model_config, tempos=(21, 201))
    song = pipe.cover(song_file, "pop", "", transcriber=adapter_dir, base_model=mert2_dir)
    assert Score.from_abc(song.abc).tempo == 201
