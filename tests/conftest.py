import os
import shutil
import tempfile

import pytest
from hypothesis import settings

# Before anything imports the Hub's client: no test may touch the user's cache or the network.
HUB_HOME = tempfile.TemporaryDirectory()
for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN"):
    os.environ.pop(name, None)
os.environ |= {"HF_HOME": HUB_HOME.name, "HF_HUB_OFFLINE": "1"}
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that wait for a busy core would cost more than they give.
    os.environ["OMP_NUM_THREADS"] = "1"

pytest.register_assert_rewrite("tests.engine.support", "tests.support", "tests.training")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

from tests.support import MERT2, SHEETSAGE2, TOKENIZER, VAE, YUE2, repeated  # noqa: E402


@pytest.fixture(scope="session")
def vae_dir(tmp_path_factory):
    return VAE.build(tmp_path_factory.mktemp("vae"))


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = YUE2.build(tmp_path_factory.mktemp("model"))
    shutil.copyfile(TOKENIZER, folder / "qwen.tiktoken")
    return folder


@pytest.fixture(scope="session")
def mert2_dir(tmp_path_factory):
    return MERT2.build(tmp_path_factory.mktemp("mert2"))


@pytest.fixture(scope="session")
def adapter_dir(tmp_path_factory):
    return SHEETSAGE2.build(tmp_path_factory.mktemp("sheetsage2"))


@pytest.fixture(scope="session")
def song_file(tmp_path_factory):
    """The one recording in which the tiny transcriber hears a piece of music."""
    from yue2_base.audio import write_audio  # The CUDA tests run without av.

    path = tmp_path_factory.mktemp("recordings") / "song.wav"
    write_audio(
        path, repeated(SHEETSAGE2.arrays["clip"], SHEETSAGE2.facts["audio"]["song"]).expand(2, -1).numpy(), 24_000
    )
    return path
