import json
import shutil
import subprocess
import sys

import pytest
import torch

from mert2 import SemanticTokenizer, TokenizerConfig
from oobleck_vae import OobleckVAE
from sheetsage2 import SheetSage2
from tests.support import assert_refused, assert_within, command_line, run
from tests.yue2.training_songs import song
from tests.yue2_eval.speech_models import wav2vec2
from yue2.training.examples import text_of
from yue2.training.preparation import prepare
from yue2_base.audio import read_audio
from yue2_base.training.shards import Shards

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory, vae_dir, adapter_dir, mert2_dir):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"subsampling_channels": (128, 32, 32), "subsampling_depths": (1, 1, 1), "quantizer_layer": 2}
    tokenizer = tmp_path_factory.mktemp("tokenizer")
    SemanticTokenizer(TokenizerConfig(**sizes, codebook_size=64, codebook_dim=8)).save_pretrained(tokenizer)
    hearing = {"transcriber": adapter_dir, "base_model": mert2_dir}
    return {
        "vae": vae_dir,
        "tokenizer": tokenizer,
        "recogniser": str(wav2vec2(tmp_path_factory.mktemp("asr"))),
        **hearing,
    }


@pytest.fixture
def album(tmp_path):
    """Three scored songs of two seconds, with their texts."""
    folder = tmp_path / "album"
    folder.mkdir()
    for number in range(3):
        song(number).score.save(folder / f"{number}.flac")
        (song(number).score if number else song(0).score.melody_only()).save(folder / f"{number}.abc")
        (folder / f"{number}.style.txt").write_text(f"{song(number).style}\r\n", "utf-16", newline="")
        (folder / f"{number}.lyrics.txt").write_text("[Verse]\nla la\n" * number)
    return folder


def test_a_recording_becomes_its_score_codes_and_latents(models, song_file, tmp_path):
    (tmp_path / "songs.jsonl").write_text(json.dumps({"audio": str(song_file), "tags": "jazz", "lyrics": "la"}))
    prepare(tmp_path / "songs.jsonl", tmp_path / "out", **models, progress=False)
    (prepared,) = Shards.open(tmp_path / "out")
    heard = SheetSage2.from_pretrained(models["transcriber"], models["base_model"]).transcribe(song_file)
    texts = [text_of(prepared, field) for field in ("style", "lyrics", "score", "melody")]
    assert texts == ["jazz", "la", heard["abc"], heard.score.melody_only().to_abc()]
    latents = OobleckVAE.from_pretrained(models["vae"]).encode(torch.from_numpy(read_audio(song_file, 48_000))[None])
    assert_within(prepared.read("latents").float(), latents[0].T, 2e-3 * latents.abs().max())
    codes = SemanticTokenizer.from_pretrained(models["tokenizer"]).tokenize(song_file)
    assert prepared.read("codes").tolist() == codes.tolist()


def test_heard_lyrics_are_saved_and_a_correction_redoes_that_song_alone(models, album, tmp_path):
    (album / "1.lyrics.txt").unlink()
    (album / "broken.mp3").write_text("not a sound")
    options = models | {"style": "pop", "progress": False}
    assert list(prepare(album, tmp_path / "out", **options)["skipped"]) == ["broken.mp3"]
    (file,) = (tmp_path / "out/lyrics").iterdir()
    songs = Shards.open(tmp_path / "out")
    assert [text_of(each, "lyrics") for each in songs[:2]] == ["", file.read_text()]
    assert [text_of(each, "style") for each in songs] == ["jazz", "rock", "folk"]
    assert ["score" in each for each in songs] == [False, True, True]
    file.write_text("corrected")
    report = prepare(album, tmp_path / "out", **options)
    assert (report["prepared"], report["already_prepared"]) == (1, 2)
    assert "cannot read" in report["skipped"]["broken.mp3"]
    assert text_of(Shards.open(tmp_path / "out")[1], "lyrics") == "corrected"


def test_two_ranks_prepare_a_folder_and_training_then_needs_no_av(vae_dir, model_dir, album, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--no-python", "--"]
    line = command_line("yue2", "prepare", album, "--output", "out", "--vae", vae_dir)
    subprocess.run([*torchrun, *line], cwd=tmp_path, check=True, capture_output=True)
    assert [each.name for each in Shards.open(tmp_path / "out")] == ["0.flac", "1.flac", "2.flac"]
    shutil.rmtree(album)
    script = "import sys; sys.modules['av'] = None; from yue2.cli import main; main()"
    line = ["train", "lora", "--recipe", "nano", "--data", "out", "--start", model_dir, "--trainer.max_steps", "1"]
    result = subprocess.run([sys.executable, "-c", script, *line], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "only the writing of scores" in result.stderr


def test_a_missing_style_is_refused_before_any_model_is_fetched(album, tmp_path):
    (album / "2.style.txt").unlink()
    assert_refused(run("yue2", "prepare", album, "--output", tmp_path / "out"), "2.style.txt", "--style")
