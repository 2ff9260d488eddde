import json

import numpy as np
import pytest
import torch
import yaml

from oobleck_vae import OobleckVAE
from tests.manual import follow
from tests.oobleck_vae.test_training import chords
from tests.support import VAE
from yue2_base.audio import read_audio, write_audio

pytestmark = pytest.mark.slow

SMALL = {
    "model": {
        "network": {"channels": 1, "c_mults": [1] * 6},
        "crop_frames": 2,
        "discriminator": {"filters": 1, "fft_sizes": [512]},
    },
    "data": {"batch_size": 1, "workers": 0},
    "trainer": {"max_steps": 2, "strategy": "auto", "accelerator": "cpu", "logger": False},
}


def record(path):
    """Four frames. Readers go by the content, not the name."""
    write_audio(path.with_suffix(".wav"), VAE.arrays["audio"][0].numpy(), 48_000)
    path.with_suffix(".wav").rename(path)


def test_the_readme_runs(tmp_path):
    record(tmp_path / "recording.mp3")
    names = follow("packages/oobleck_vae/README.md", tmp_path).names
    assert read_audio(tmp_path / "recording.flac", 48_000).shape == (2, 4 * 1920 - 64)
    assert (names["latents"].shape, names["audio"].shape) == ((1, 64, 25), (1, 2, 47_936))


def test_the_command_and_python_give_the_same_latents(tmp_path):
    record(tmp_path / "recording.m4a")
    names = follow("docs/vae.md", tmp_path).names
    latents = torch.from_numpy(np.load(tmp_path / "latents.npy")).T[None]
    torch.testing.assert_close(latents, names["vae"].encode(names["audio"]))
    assert all(read_audio(tmp_path / name, 48_000).any() for name in ("again.mp3", "again.flac"))


def test_the_training_page_makes_a_vae_a_nano_one_and_a_tuned_decoder(tmp_path):
    chords(tmp_path / "music", range(2))
    record(tmp_path / "song.flac")
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(SMALL))
    changes = {
        "--recipe paper": "--recipe paper --recipe small.yaml",
        "--songs 400": "--songs 1",
        "--recipe nano": "--recipe nano --trainer.max_steps 1 --model.filter_bank_crops 2 --trainer.logger false",
    }
    followed = follow("docs/training/vae.md", tmp_path, changes)
    assert np.load(tmp_path / "latents.npy").shape == (4, 64)
    nano, tuned = (OobleckVAE.from_pretrained(tmp_path / json.loads(x.stdout)["model"]) for x in followed.commands[-2:])
    start = OobleckVAE.from_pretrained("nano")
    assert nano.config.widths == start.config.widths
    torch.testing.assert_close(tuned.encoder.state_dict(), start.encoder.state_dict())
    assert not tuned.decoder.layers[0].bias.equal(start.decoder.layers[0].bias)
