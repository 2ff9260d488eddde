import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mert2 import MERT2, CodeHead, load_tokenizer
from mert2.code_head import CodeHeadConfig
from mert2.training import STAGES
from mert2.training.head_songs import prepare
from tests.support import assert_within, command_line
from tests.training import TWO_RANKS, assert_same_weights, finished, weights
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_base.training.shards import Shards
from yue2_base.training.stages import flags

pytestmark = pytest.mark.slow

HEAD, CODES = STAGES["head"], 8
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "window_frames": 32, "codebook_size": 16}
SMALL = {f"model.sizes.{name}": size for name, size in SIZES.items()} | {"trainer.accelerator": "cpu"}


def generate(folder, seed, frames=96):
    """A generator whose codes are pitches, each held for four frames."""
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.arange(frames // 4) % CODES).repeat(4).astype(np.int32)
    audio = 0.2 * np.sin(2 * np.pi * np.cumsum((300 * 1.5**codes).repeat(1920)) / 48_000)[:-64]
    write_audio(folder / "audio.flac", np.stack([audio + 0.003 * rng.normal(size=len(audio))] * 2), 48_000)
    np.save(folder / "semantic.npy", codes)
    (folder / "result.json").write_text("{}")
    return codes


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("songs")
    for seed in range(12):
        generate(folder / str(seed), seed, 96 if seed else 28)  # One is shorter than a window.
    return folder


@pytest.fixture(scope="module")
def prepared(songs, mert2_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    prepare(songs, folder, str(mert2_dir), 1, progress=False)
    return folder


def train(data, output, steps, settings=(), **options):
    settings = SMALL | {"trainer.max_steps": steps} | dict(settings)
    return HEAD.train("nano", data, output, settings=settings, progress=False, **options)


def test_the_head_learns_a_generators_codes_and_its_export_tokenizes_a_new_song(songs, mert2_dir, tmp_path):
    codes = generate(tmp_path / "new/song", 99)
    result = train(songs, tmp_path / "run", 150, start=mert2_dir, held_out=tmp_path / "new")
    head = load_tokenizer(result["model"], progress=False)
    heard = head.tokenize(tmp_path / "new/song/audio.flac")
    assert (head.config.layer, head.config.codebook_size, heard.dtype) == (3, 16, torch.int64)
    assert (heard.numpy() == codes).mean() > 0.6  # Chance is 1 in 8.
    assert result["held_out/accuracy"] > 0.6


def test_a_resumed_run_ends_with_the_same_weights(prepared, tmp_path):
    settings = {"model.dropout": 0.2}
    train(prepared, tmp_path / "whole", 6, settings)
    train(prepared, tmp_path / "parts", 3, settings)
    train(prepared, tmp_path / "parts", 6, settings, resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_two_ranks_match_one_with_twice_the_batch(prepared, tmp_path):
    settings = SMALL | {"trainer.max_steps": 3, "data.batch_size": 16, "model.optimisation.warmup_steps": 0}
    line = command_line("mert2", "train", "head", "--recipe=nano", "--data", prepared, "--output", tmp_path / "two")
    finished(line + flags(settings | TWO_RANKS))
    train(prepared, tmp_path / "one", 3, settings | {"data.batch_size": 32})
    one, two = weights(tmp_path / "one"), weights(tmp_path / "two")
    for state in (one, two):  # The keys' bias has no gradient, and Adam would magnify its rounding errors.
        state["enc.layers.0.self_attn.in_proj_bias"][32:64] = 0
    assert_within(*(torch.cat([x.flatten() for x in state.values()]) for state in (one, two)), 1e-4)


def test_the_communitys_file_can_be_trained_further(mert2_dir, prepared, tmp_path):
    sizes = {"subsampling_channels": [128, 8, 16], "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 24}
    config = MERT2.config_class.from_dict(json.loads((mert2_dir / "config.json").read_text()) | sizes)
    MERT2(config).save_pretrained(tmp_path / "deep")
    start = CodeHead(CodeHeadConfig(input_size=16, **SIZES | {"codebook_size": 9})).state_dict()
    save_file(start, file := tmp_path / "v9.safetensors")
    generate(tmp_path / "song", 0)
    prepare(tmp_path / "song", tmp_path / "data", str(tmp_path / "deep"), progress=False)
    train(tmp_path / "data", tmp_path / "run", 1, start=file)
    assert 0 < (weights(tmp_path / "run")["head.weight"] - start["head.weight"]).abs().max() < 1e-3
    assert load_tokenizer(tmp_path / "run/model", progress=False).config.layer == 21
    with pytest.raises(InputError, match="another encoder or layer"):
        train(prepared, tmp_path / "wrong", 1, start=file)
    with pytest.raises(InputError, match="another encoder or layer"):
        train(prepared, tmp_path / "wrong", 1, start=tmp_path / "deep")


def test_bad_songs_are_listed_and_unfinished_ones_passed_over(songs, mert2_dir, tmp_path):
    for name in ("good", "unfinished", "cut", "pickled", "negative", "silent", "empty"):
        shutil.copytree(songs / "0", tmp_path / "songs" / name)
    (tmp_path / "songs/unfinished/result.json").unlink()
    (tmp_path / "songs/silent/audio.flac").unlink()
    (tmp_path / "songs/empty/semantic.npy").write_bytes(b"")
    for name, codes in {"cut": np.arange(9), "pickled": np.array([{}]), "negative": -np.arange(28)}.items():
        np.save(tmp_path / "songs" / name / "semantic.npy", codes)
    skipped = prepare(tmp_path / "songs", tmp_path / "data", str(mert2_dir), progress=False)["skipped"]
    causes = {"cut": "has 9 codes", "pickled": "plain", "negative": "from 0", "silent": "audio.flac", "empty": "short"}
    assert {name: cause in skipped[name] for name, cause in causes.items()} == dict.fromkeys(skipped, True)
    assert [song.name for song in Shards.open(tmp_path / "data")] == ["good"]


def test_wrong_data_is_refused_before_training(prepared, tmp_path):
    with pytest.raises(InputError, match="has the code 7, but the head has only 4"):
        train(prepared, tmp_path / "run", 1, {"model.sizes.codebook_size": 4})
    with pytest.raises(InputError, match="holds no generated songs"):
        train(tmp_path, tmp_path / "run", 1)


def test_the_full_recipe_builds_the_communitys_sizes(prepared, tmp_path):
    config = HEAD.build("paper", prepared, tmp_path, settings={"trainer.accelerator": "cpu"}).model.head.config
    assert {name: getattr(config, name) for name in SIZES} == {name: getattr(CodeHeadConfig, name) for name in SIZES}
