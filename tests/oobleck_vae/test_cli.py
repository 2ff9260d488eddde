import json

import numpy as np
import pytest

from tests.support import VAE, assert_refused, assert_within, run
from yue2_base.audio import read_audio, write_audio


def test_a_recording_goes_to_latents_and_back(vae_dir, tmp_path):
    write_audio(tmp_path / "in.wav", VAE.arrays["audio"][0].numpy(), 48_000)
    encoded = run("oobleck-vae", "encode", "in.wav", "z.npy", "--model", vae_dir, cwd=tmp_path)
    assert json.loads(encoded.stdout) == {"output": "z.npy", "frames": 4}
    assert_within(np.load(tmp_path / "z.npy"), VAE.arrays["encode.mean"][0].T, 1e-4)
    decoded = run("oobleck-vae", "decode", "z.npy", "out.flac", "--model", vae_dir, cwd=tmp_path)
    assert "seconds/s" in decoded.stderr
    expected = VAE.arrays["round_trip_strided"][0].clamp(-1, 1)
    assert_within(read_audio(tmp_path / "out.flac", 48_000)[:, ::11], expected, 1e-4)


def test_a_seed_samples_the_posterior(vae_dir, tmp_path):
    write_audio(tmp_path / "in.wav", VAE.arrays["audio"][0].numpy(), 48_000)
    run("oobleck-vae", "encode", "in.wav", "z.npy", "--model", vae_dir, "--seed", 2101, cwd=tmp_path)
    assert_within(np.load(tmp_path / "z.npy"), VAE.arrays["encode.sample"][0].T, 1e-4)


def test_a_full_disk_is_named_and_leaves_no_file(vae_dir, tmp_path):
    resource = pytest.importorskip("resource")
    write_audio(tmp_path / "in.wav", np.zeros((2, 48_000), np.float32), 48_000)
    full = {
        "cwd": tmp_path,
        "env": {"PYTHONDONTWRITEBYTECODE": "1"},
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    }
    result = run("oobleck-vae", "encode", "in.wav", "out/z.npy", "--model", vae_dir, "--quiet", **full)
    assert_refused(result, "z.npy", "too large")
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("decode nan.npy out.wav", "not finite"),
        ("decode pickle.npy out.wav", "pickle.npy"),
        ("decode torn.npy out.wav", "torn.npy is cut short"),
        ("decode nan.npy out.ogg", ".flac, .wav, .mp3"),
        ("encode pickle.npy out.npy", "as audio"),
        ("encode pickle.npy nan.npy", "--overwrite"),
        ("encode absent.wav out.npy", "absent.wav"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(vae_dir, tmp_path, arguments, cause):
    np.save(tmp_path / "nan.npy", np.full((3, 64), np.nan))
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    (tmp_path / "torn.npy").write_bytes((tmp_path / "nan.npy").read_bytes().replace(b"}", b"("))
    assert_refused(run("oobleck-vae", *arguments.split(), "--quiet", "--model", vae_dir, cwd=tmp_path), cause)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nan.npy", "pickle.npy", "torn.npy"]
